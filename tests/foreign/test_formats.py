"""Array formats, layouts, folders and bad input."""

import base64
import gzip
import json
import lzma
import pickle
import shutil
import struct
import tracemalloc
import warnings
import zipfile
import zlib

import ml_dtypes
import msgspec
import numpy as np
import pytest
import safetensors.numpy

import rlstash
from foreign_files import W, npy, npy_header, write, zipped


def test_npy_and_npz(tmp_path):
    arrays = {"a//b:0": W.T, "step": np.array(12), "records": np.ones(2, [("π", "i2")]), "none": np.zeros((0, 2))}
    with pytest.warns(UserWarning, match="format 3.0"):
        np.savez_compressed(tmp_path / "z.npz", **arrays, config={"lr": 0.1}, boxed={"w": W})
    checkpoint = rlstash.open(tmp_path / "z.npz")
    assert (checkpoint.format, checkpoint.step, checkpoint.config) == ("npz", 12, {"lr": 0.1})
    np.testing.assert_equal(checkpoint.arrays(), {**arrays, "boxed/w": W})
    assert np.array_equal(rlstash.open(write(tmp_path, {"one": npy(W)})).load(), W)
    np.testing.assert_equal(rlstash.open(write(tmp_path, {"two": gzip.compress(npy(W, W.T))})).load(), [W, W.T])


@pytest.mark.parametrize("padding", [0, 4, 200_000])
def test_xz_streams_in_a_row_are_one_file(tmp_path, padding):
    noise = np.random.default_rng(0).random(30_000)
    data = b"".join(lzma.compress(npy(array), preset=0) + bytes(padding) for array in (noise, W, noise * 0))
    np.testing.assert_equal(rlstash.open(write(tmp_path, {"three": data})).load(), [noise, W, noise * 0])


def test_safetensors(tmp_path):
    arrays = {"params,dense,kernel": W, "half": W.astype(ml_dtypes.bfloat16), "flag": W > 2, "n": np.array(3)}
    checkpoint = rlstash.open(write(tmp_path, {"f": safetensors.numpy.save(arrays, {"env": "Pong", "step": "5"})}))
    assert (checkpoint.format, checkpoint.step, checkpoint.config.env) == ("safetensors", 5, "Pong")
    for name, array in arrays.items():
        np.testing.assert_array_equal(checkpoint.load(name), array, strict=True)
    assert list(checkpoint.load("params/dense")) == ["kernel"]


def test_flax_and_jax(tmp_path, monkeypatch):
    import flax
    import jax.numpy as jnp
    import optax

    monkeypatch.setattr(flax.serialization, "MAX_CHUNK_SIZE", 16)
    params = {"kernel": jnp.asarray(W), "bias": jnp.ones(2, jnp.bfloat16)}
    state = {"step": np.int32(3), "params": flax.core.freeze(params), "opt": optax.adam(1).init(params), "z": 2j}
    write(tmp_path, {"flax": flax.serialization.to_bytes(state), "pickle": state})
    for format, moment in (("flax", "opt/0/mu/kernel"), ("pickle", "opt/0/1/kernel")):
        checkpoint = rlstash.open(tmp_path / format)
        assert (checkpoint.format, checkpoint.step, checkpoint.load("z")) == (format, 3, 2j)
        np.testing.assert_equal(checkpoint.load("params"), {name: np.asarray(each) for name, each in params.items()})
        assert checkpoint.arrays()[moment].shape == (2, 3)
    for root in (W[0], [W[0], 1], [{"w": W[0]}], {0: {"w": W[0]}}):
        path = write(tmp_path, {"root": flax.serialization.msgpack_serialize(root)})
        np.testing.assert_equal(rlstash.open(path).load(), root)


def test_trax_with_arrays_beside_the_pickle(tmp_path):
    bits = W.astype(ml_dtypes.bfloat16).view("u2")
    main = pickle.dumps({"step": 7, "flat_weights": 2, "flat_state": [], "slots_per_task": 2})
    files = {"model.pkl.gz": main, "model.weights.npy.gz": npy(W, bits), "model.opt_slots0.npy.gz": npy(W.T)}
    write(tmp_path, {name: gzip.compress(data) for name, data in files.items()})
    checkpoint = rlstash.open(tmp_path)
    assert (checkpoint.format, checkpoint.step, checkpoint.load("flat_weights/1").dtype) == ("trax", 7, "bfloat16")
    np.testing.assert_equal(checkpoint.arrays(), {"flat_weights/0": W, "flat_weights/1": W, "slots_per_task/0/0": W.T})


POLICY = {"weights": {"fc.weight": W}, "global_timestep": 90, "_optimizer_variables": []}
PACKED = {b"nd": True, b"type": "<f4", b"kind": b"", b"shape": [2, 3], b"data": W.tobytes()}
MODULES = "learner_group/learner/rl_module"
RLLIB = {
    "2020": {
        "checkpoint-4": {"worker": pickle.dumps({"state": {"p": POLICY["weights"]}})},
        "checkpoint-4.tune_metadata": {},
    },
    "2022": {"checkpoint-4": {"worker": pickle.dumps({"filters": {}, "state": {"p": POLICY}})}, ".is_checkpoint": b""},
    "1.x": {"algorithm_state.pkl": {"config": {}}, "policies/p/policy_state.pkl": POLICY},
    "1.x msgpack": {
        "algorithm_state.msgpck": msgspec.msgpack.encode({"config": {}}),
        "policies/p/policy_state.msgpck": msgspec.msgpack.encode({**POLICY, "weights": {"fc.weight": PACKED}}),
    },
    "2.x": {
        "algorithm_state.pkl": {"training_iteration": 4},
        "learner_group/learner/state.pkl": {"optimizer": {}},
        f"{MODULES}/module_state.pkl": {},
        f"{MODULES}/p/module_state.pkl": POLICY["weights"],
        f"{MODULES}/p/class_and_ctor_args.pkl": {"ctor_args_and_kwargs": ((), {"inference_only": False})},
    },
}


@pytest.mark.parametrize("layout", RLLIB)
def test_rllib(tmp_path, layout):
    write(tmp_path / "checkpoint_000004", RLLIB[layout])
    write(tmp_path, {"params.pkl": {}, "progress.csv": b"a,b"})
    checkpoint = rlstash.open(tmp_path)
    assert (checkpoint.format, checkpoint.step, checkpoint._reader.weights_part()) == ("rllib", 4, "policies/p/weights")
    np.testing.assert_equal(checkpoint.arrays(), {"policies/p/weights/fc.weight": W})


@pytest.mark.parametrize("inside", ["learner_group", "learner_group/learner", MODULES, f"{MODULES}/p"])
def test_a_folder_inside_an_rllib_checkpoint(tmp_path, inside):
    write(tmp_path, RLLIB["2.x"])
    checkpoint = rlstash.open(tmp_path / inside)
    assert (list(checkpoint.load(checkpoint._reader.weights_part())), checkpoint.config.inference_only) == (
        ["fc.weight"],
        False,
    )


def test_rllib_spaces(tmp_path):
    bound = base64.b64encode(zlib.compress(npy(W))).decode()
    space = {"space": "dict", "spaces": {"x": {"space": "box", "low": bound, "high": bound, "shape": (2, 3)}}}
    path = write(tmp_path, {"policy_state.pkl": {**POLICY, "policy_spec": {"observation_space": {"space": space}}}})
    assert np.array_equal(rlstash.open(path).config.observation_space.spaces["x"].low, W)


def test_dopamine_with_jax(tmp_path):
    def packed(array, dtype):
        return {"shape": array.shape, "data": array.tobytes(), "dtype": repr(dtype), "order": "C"}

    records = np.ones(2, [("reward", "f4")])
    replay = {"rows": packed(records, records.dtype.descr), "w": packed(W, "<f4"), "rng": {"integer": str(2**99)}}
    bundle = {
        "online_params": {"w": W},
        "training_steps": 1,
        "current_iteration": 3,
        "logs": {"iteration_3": {"r": [1, 2]}},
    }
    files = {"ckpt.3": bundle, "sentinel_checkpoint_complete.3": b"done", "ckpt.4": b"\x80\4"}
    write(tmp_path / "checkpoints", {**files, "3/replay/checkpoint.msgpack": msgspec.msgpack.encode(replay)})
    (checkpoint,) = rlstash.checkpoints(tmp_path)
    assert (checkpoint.step, checkpoint.metrics, checkpoint._reader.weights_part()) == (
        3,
        {"r": 1.5},
        "bundle/online_params",
    )
    np.testing.assert_equal(checkpoint.load("replay"), {"rows": records, "w": W, "rng": 2**99})


def test_a_dopamine_folder_with_no_sentinel_is_never_called_empty(tmp_path):
    write(tmp_path, {"tf_ckpt-199.index": b"", "tf_ckpt-199.data-00000-of-00001": b""})
    message = r"found tf_ckpt-199.data.*missing ckpt.199 and sentinel_checkpoint_complete.199"
    with pytest.raises(rlstash.CheckpointNotFound, match=message):
        rlstash.open(tmp_path)
    with pytest.warns(rlstash.StashWarning, match=message) as caught:
        assert rlstash.checkpoints(tmp_path) == []
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"), rlstash.follow(tmp_path) as follower:
        assert follower.poll() is None


def test_a_half_written_trax_file(tmp_path):
    whole = pickle.dumps((([W], [], {}), [], 5))
    write(tmp_path, {"model-000001.pkl": whole, "model-000002.pkl": whole[:-9], "model-000003.pkl": b""})
    assert [each.step for each in rlstash.checkpoints(tmp_path)] == [1]
    with pytest.warns(rlstash.DamageWarning, match="Using step 1"):
        assert rlstash.open(tmp_path).format == "trax"
    for step in (2, 3):
        with pytest.raises(rlstash.CorruptCheckpoint):
            rlstash.open(tmp_path, step)
    with pytest.raises(rlstash.CheckpointNotFound, match="Its steps are 1, 2, 3"):
        rlstash.open(tmp_path, 4)


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        (["checkpoint_10", "checkpoint_9", "checkpoint_tmp"], [9, 10]),
        (["ppo2_500_steps.zip", "ppo2_vecnormalize_500_steps.pkl", "0.monitor.csv"], [500]),
        (["agent100.h5", "agent200.h5", "notes.txt"], [100, 200]),
        (["CartPole-v1.zip", "evaluations.npz"], [None]),
        (["seed_1.pt", "seed_2.pt"], None),
        (["actor_1.pt", "actor_2.pt", "critic_1.pt", "critic_2.pt"], None),
    ],
)
def test_which_numbers_are_steps(tmp_path, names, steps):
    write(tmp_path, dict.fromkeys(names, npy(W)))
    if steps:
        assert [each.step for each in rlstash.checkpoints(tmp_path)] == steps
    else:
        with pytest.raises(rlstash.CheckpointNotFound, match=f"several.*{names[0]}"):
            rlstash.open(tmp_path)


def test_a_normaliser_beside_an_sb3_model(tmp_path):
    model = zipped({"data": json.dumps({"num_timesteps": 8}), "policy.pth": pickle.dumps({"w": W})})
    write(tmp_path, {"Pong-v4.zip": model, "Pong-v4/vecnormalize.pkl": {"clip_obs": 10}})
    assert rlstash.open(tmp_path).load("normalizer") == {"clip_obs": 10}


@pytest.mark.parametrize("format", ["zip", "gztar"])
def test_an_archive_of_a_folder(tmp_path, format):
    write(tmp_path / "run", {"model-000001.pkl": W, "model-000002.pkl": W.T})
    archive = shutil.make_archive(tmp_path / "packed", format, tmp_path, "run")
    assert [rlstash.open(archive, step).load().shape for step in (None, 1)] == [(3, 2), (2, 3)]


def test_a_name_without_its_extension(tmp_path):
    write(tmp_path, {"model.zip": npy(W)})
    with pytest.raises(rlstash.CheckpointNotFound, match=r"Did you mean 'model\.zip'"):
        rlstash.open(tmp_path / "model")


@pytest.mark.parametrize(("stored", "step"), [(1e6, 10**6), (0.5, None), (np.inf, None), (-1, None), (True, None)])
def test_which_values_are_steps(tmp_path, stored, step):
    assert rlstash.open(write(tmp_path, {"file": {"step": stored}})).step == step


def test_awkward_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write(tmp_path, {"é [1]@2/a b@3": npy(W)})
    for path in ("~/é [1]@2/a b@3", "~/é [1]@2/a b@3/", "~/é [1]@2/"):
        assert np.array_equal(rlstash.open(path).load(), W)


def safetensors_with(offsets):
    header = json.dumps({"w": {"dtype": "U8", "shape": [4], "data_offsets": offsets}}).encode()
    return struct.pack("<Q", len(header)) + header + b"abcd"


CORRUPT, UNSUPPORTED = rlstash.CorruptCheckpoint, rlstash.UnsupportedFormat
BAD_INPUT = {
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", UNSUPPORTED, "Git LFS pointer"),
    "page": (b"\n<!DOCTYPE html><title>404</title>", UNSUPPORTED, "HTML"),
    "nothing": (b"", CORRUPT, "is empty"),
    "text": (b"checkpoint saved at noon\nand again later\n", UNSUPPORTED, "unknown format"),
    "json": (b'{"lr": 0.1}', UNSUPPORTED, "JSON"),
    "zeros": (gzip.compress(bytes(1 << 20)), CORRUPT, "zeros"),
    "other zip": (zipped({"a.txt": "a", "b.txt": "b"}), UNSUPPORTED, "holds no checkpoint"),
    "zip slip": (zipped({"../w.npy": npy(W)}), CORRUPT, "outside the archive"),
    "short zip": (b"PK", CORRUPT, "cut off"),
    "cut after an inner zip": (zipped({"a": zipped({"w.npy": npy(W)})}, zipfile.ZIP_STORED)[:-30], CORRUPT, "cut off"),
    "short npy": (npy(W)[:-1], CORRUPT, "cut off"),
    "short inside gzip": (gzip.compress(npy(W)[:-1]), CORRUPT, "cut off"),
    "short gzip": (gzip.compress(npy(W))[:-9], CORRUPT, "cut off"),
    "huge npy": (npy_header((1 << 50,)), CORRUPT, "cut off"),
    "short xz": (lzma.compress(npy(W))[:-9], CORRUPT, "cut off"),
    "huge xz dictionary": (b"]\0\0\0\x40" + lzma.compress(npy(W), lzma.FORMAT_ALONE)[5:], UNSUPPORTED, "limit"),
    "huge inside gzip": (gzip.compress(npy_header((1 << 40,))), UNSUPPORTED, "limit"),
    "offsets before": (safetensors_with([-4, 0]), CORRUPT, "offsets"),
    "offsets after": (safetensors_with([2, 6]), CORRUPT, "cut off"),
    "deep msgpack": (b"\x81\xa1a" * 5000 + b"\0", UNSUPPORTED, "limit"),
}


@pytest.mark.parametrize("case", BAD_INPUT)
def test_bad_input_gets_an_error_that_names_the_cause(tmp_path, case):
    data, error, cause = BAD_INPUT[case]
    with pytest.raises(error, match=rf"model\.zip.*{cause}"):
        rlstash.open(write(tmp_path, {"model.zip": data}))


@pytest.mark.parametrize("frames", [10_000, pytest.param(1_000_000, marks=pytest.mark.large)])
def test_a_replay_buffer_opens_without_unpacking_and_loads_without_a_copy(tmp_path, frames):
    with gzip.open(tmp_path / "$store$_observation_ckpt.0.gz", "wb") as file:
        file.write(npy_header((frames, 84, 84)))
        for _ in range(frames // 1000):
            file.write(bytes(1000 * 84 * 84 - 1) + b"\7")
    write(tmp_path, {"ckpt.0": {}, "sentinel_checkpoint_complete.0": b"done"})
    tracemalloc.start()
    try:
        checkpoint = rlstash.open(tmp_path)
        assert checkpoint._reader.outline("replay")[0].shape == (frames, 84, 84)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
        array = checkpoint.load("replay/observation")
        assert tracemalloc.get_traced_memory()[1] < array.nbytes + (40 << 20)
    finally:
        tracemalloc.stop()
    assert array[-1, -1, -2:].tolist() == [0, 7]
