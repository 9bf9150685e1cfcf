"""Whatever a file holds is read, shown as it is stored, or named in a warning. A sound file is never called damaged."""

import base64
import gzip
import io
import json
import pickle
import struct
import tarfile
import warnings
import zlib
from argparse import Namespace
from datetime import UTC

import h5py
import msgspec
import numpy as np
import pytest
import safetensors.numpy
import torch
from flax import serialization

import rlstash
from foreign_files import W, npy, torch_bytes, write, zipped

INNER = {
    "torch": lambda: torch_bytes({"w": torch.tensor(W)}),
    "legacy torch": lambda: torch_bytes({"w": torch.tensor(W)}, _use_new_zipfile_serialization=False),
    "pickle": lambda: pickle.dumps({"w": W}),
    "text pickle": lambda: pickle.dumps({"w": W}, 0),
    "compressed": lambda: zlib.compress(pickle.dumps({"w": W})),
    "flax": lambda: serialization.to_bytes({"w": W}),
    "npz": lambda: zipped({"w.npy": npy(W)}),
    "safetensors": lambda: safetensors.numpy.save({"w": W}),
}


@pytest.mark.parametrize("kind", INNER)
def test_a_file_inside_another_is_read(tmp_path, kind):
    inner = INNER[kind]()
    outer = {"a": inner, "b": (1, [bytearray(inner)]), "c": Namespace(d=inner[:]), "e": pickle.dumps({"f": inner})}
    write(tmp_path, {"pickle": outer, "torch": torch_bytes(outer), "msgpack": msgspec.msgpack.encode({"a": inner})})
    np.savez(tmp_path / "outer.npz", a=np.array({"b": inner}))
    with h5py.File(tmp_path / "hdf5", "w") as file:
        file["a"] = np.void(inner)
    for name in ("pickle", "torch"):
        data = rlstash.open(tmp_path / name).load()
        np.testing.assert_equal([data["a"], data["b"][1][0], data["c"].d, data["e"]["f"]], [{"w": W}] * 4)
    for name, path in [("msgpack", "a/w"), ("outer.npz", "a/b/w"), ("hdf5", "a/w")]:
        np.testing.assert_equal(rlstash.open(tmp_path / name).arrays(), {path: W})


def test_other_bytes_stay_as_they_are(tmp_path):
    noise = np.random.default_rng(0).bytes(50)
    values = [pickle.dumps(list(range(50))), zlib.compress(noise), b"\x80\x03" + noise, b"\x81\xa1a" + noise, b""]
    values.append(base64.b64encode(zlib.compress(noise)).decode())
    assert rlstash.open(write(tmp_path, {"sound": values})).load() == values
    cut_off = INNER["torch"]()[:-50]
    with pytest.warns(rlstash.StashWarning, match="left as bytes, at 'a/0'.*cut off"):
        assert rlstash.open(write(tmp_path, {"cut": {"a": [cut_off]}})).load() == {"a": [cut_off]}


def test_d3rlpy(tmp_path):
    old, new = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    modules = torch_bytes({"targ_policy": new.state_dict(), "policy": old.state_dict()})
    write(tmp_path, {"model_40.d3": {"torch": modules, "config": '{"action_size": 2}', "version": "2.8.1"}})
    rlstash.load_weights(new, checkpoint := rlstash.open(tmp_path))
    assert (checkpoint.step, checkpoint.config.action_size, len(checkpoint.arrays())) == (40, 2, 4)
    assert torch.equal(new.weight, old.weight)


def test_every_file_of_an_rllib_folder(tmp_path):
    packed = base64.b64encode(zlib.compress(npy(W))).decode()
    files = {
        "algorithm_state.pkl": {"training_iteration": 1},
        "class_and_ctor_args.pkl": {"ctor_args_and_kwargs": (({"gamma": 0.9},), {})},
        "rllib_checkpoint.json": b"{}",
        "env_runner/state.pkl": {"weights_seq_no": 3},
        "env_runner/env_to_module_connector/state.pkl": {},
        "env_runner/env_to_module_connector/MeanStdFilter/state.pkl": {None: {"mean_array": packed}},
        "learner_group/learner/rl_module/p/module_state.pkl": {"w": W},
        "learner_group/learner/learner_connector/state.pkl": {"x": W},
    }
    write(tmp_path, files)
    checkpoint = rlstash.open(tmp_path)
    assert (checkpoint.config.gamma, checkpoint.load("env_runner/state/weights_seq_no")) == (0.9, 3)
    paths = ["policies/p/weights/w", "env_runner/env_to_module_connector/MeanStdFilter/state/None/mean_array"]
    paths.append("learner_group/learner/learner_connector/state/x")
    np.testing.assert_equal(checkpoint.arrays(), dict.fromkeys(paths, W))
    write(tmp_path, {"env_runner/state.pkl": b"", "env_runner/rows": b"PAR1" + bytes(20)})
    with pytest.warns(rlstash.StashWarning, match="left out.*Parquet"), pytest.warns(match="state.pkl is empty"):
        assert list(rlstash.open(tmp_path).arrays()) == paths


def test_what_else_lies_in_a_zip_or_a_folder(tmp_path):
    members = {"data": "{}", "policy.pth": pickle.dumps({"w": W}), "system_info.txt": "", "buffer.pkl": pickle.dumps(W)}
    write(tmp_path, {"model.zip": zipped(members), "replay_buffer.pkl": W})
    with pytest.warns(rlstash.StashWarning, match=r"only 'model.zip' is read, and not 'replay_buffer.pkl'"):
        assert list(rlstash.open(tmp_path).arrays()) == ["policy/w", "buffer"]
    (tmp_path / "again.zip").hardlink_to(tmp_path / "model.zip")
    with tarfile.open(tmp_path / "both.tar", "w") as archive:
        for name in ("model.zip", "again.zip"):
            archive.add(tmp_path / name, name)
    with pytest.warns(rlstash.StashWarning, match="hard links.*'again.zip'"):
        assert rlstash.open(tmp_path / "both.tar").format == "sb3"


@pytest.mark.parametrize("start", [INNER["pickle"], INNER["text pickle"], INNER["legacy torch"], lambda: npy(W, W)])
def test_what_follows_the_end_is_named(tmp_path, start):
    with pytest.warns(rlstash.StashWarning, match="Only the start.*more state"):
        assert rlstash.open(write(tmp_path, {"more": start() + b"more state"})).arrays()
    assert rlstash.open(write(tmp_path, {"padded": start() + b"\n\0\0"})).arrays()


def test_the_constants_of_torchscript(tmp_path):
    layer, scale = torch.nn.Linear(3, 2).eval(), torch.tensor([2.0, 3.0])
    layer_and_scale = torch.nn.Sequential(layer)
    layer_and_scale.register_forward_hook(lambda module, args, output: output * scale)
    with warnings.catch_warnings(action="ignore"):  # it is deprecated
        torch.jit.freeze(torch.jit.script(layer)).save(tmp_path / "frozen")
        torch.jit.trace(layer_and_scale, torch.ones(3)).save(tmp_path / "traced")
    assert sorted(array.size for array in rlstash.open(tmp_path / "frozen").arrays().values()) == [2, 6]
    with pytest.warns(rlstash.StashWarning, match="tensors in its TorchScript code"):
        data = rlstash.open(tmp_path / "traced").load()
    assert (list(data), data.CONSTANTS[0].tolist()) == (["0.weight", "0.bias"], [2, 3])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_equinox_with_a_line_of_settings(tmp_path, pack):
    whole = b'{"width": 16}\n' + npy(W, W.T)
    checkpoint = rlstash.open(write(tmp_path, {"model.eqx": pack(whole)}))
    assert checkpoint.config.width == 16
    np.testing.assert_equal(checkpoint.load(), [W, W.T])
    with pytest.raises(rlstash.CorruptCheckpoint, match="cut off"):
        rlstash.open(write(tmp_path, {"model.eqx": pack(whole[:-3])}))


def test_an_unknown_extension_of_msgpack_is_a_placeholder(tmp_path):
    path = write(tmp_path, {"file": msgspec.msgpack.encode({"a": msgspec.msgpack.Ext(42, b"xyz")})})
    assert rlstash.open(path).load("a") == {"__type__": "msgpack.ExtType", "code": 42, "data": b"xyz"}


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_rare_values_do_not_spoil_a_pickle(tmp_path, protocol):
    odd = torch.zeros(4, dtype=torch.uint8).view(torch.bits8)
    path = write(tmp_path, {"file": pickle.dumps({"w": torch.tensor(W), "odd": odd, "zone": UTC}, protocol)})
    checkpoint = rlstash.open(path)
    np.testing.assert_equal(checkpoint.arrays(), {"w": W, "odd/0": np.zeros(4, "u1")})
    assert (checkpoint.load("odd/6"), checkpoint.load("zone")) == ({"__type__": "torch.bits8"}, UTC)
    assert "w" in [entry.path for entry in checkpoint._reader.outline()]


def test_hdf5_after_a_block_of_the_user_and_inside_keras(tmp_path):
    with h5py.File(tmp_path / "weights", "w", userblock_size=2048) as file:
        file["w"] = W
    np.testing.assert_equal(rlstash.open(tmp_path / "weights").arrays(), {"w": W})
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file["w"] = W
    members = {"config.json": '{"class_name": "Sequential"}', "model.weights.h5": buffer.getvalue()}
    assert rlstash.open(write(tmp_path, {"a.keras": zipped(members)})).config.class_name == "Sequential"


def safetensors_of(dtype):
    header = json.dumps({"w": {"dtype": dtype, "shape": [4], "data_offsets": [0, 2]}}).encode()
    return struct.pack("<Q", len(header)) + header + b"ab"


def tar_of_text():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("notes.txt"))
    return buffer.getvalue()


SOUND = {
    "GGUF": b"GGUF\3\0\0\0" + bytes(16),
    "TensorFlow Lite": b"\x1c\0\0\0TFL3" + bytes(16),
    "Parquet": b"PAR1\x15\x04" + bytes(16) + b"PAR1",
    "Zstandard.*zstd -d": b"\x28\xb5\x2f\xfd" + bytes(16),
    "LZ4.*lz4 -d": b"\x04\x22\x4d\x18" + bytes(16),
    "MATLAB": gzip.compress(b"MATLAB 5.0 MAT-file"),
    "torch.export": zipped({"model/archive_format": "pt2", "model/data/weights/weight_0": W.tobytes()}),
    "JSON Lines": b'{"a": 1}\n{"a": 2}\n',
    "unknown format": b"cartpole\npendulum\nacrobot\n",
    "starts as msgpack": msgspec.msgpack.encode({"a": 1}) * 5,
    "several zips": zipped({"a.npy": npy(W)}) * 2,
    "dtype F4": safetensors_of("F4"),
    "dtype float5_e2m2": safetensors_of("F5_E2M2"),
    "holds no checkpoint.*notes.txt": tar_of_text(),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_file_of_another_format_is_refused_by_name(tmp_path, name):
    with pytest.raises(rlstash.UnsupportedFormat, match=name):
        rlstash.open(write(tmp_path, {"model": SOUND[name]}))
