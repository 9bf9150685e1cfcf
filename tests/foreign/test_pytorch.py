import io
import pickle
import re
import struct
import tarfile
import warnings
import zipfile
from argparse import Namespace

import numpy as np
import pytest
import torch
from torch import nn

import rlstash

both_containers = pytest.mark.parametrize("zipped", [True, False])


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4))
        self.log_std, self.size = nn.Parameter(torch.randn(4)), 4
        self.register_buffer("scratch", torch.ones(1), persistent=False)

    def forward(self, x):
        return self.body(x)


def saved(folder, value, zipped=True, name="model.pt", **options):
    with warnings.catch_warnings(action="ignore"):
        torch.save(value, folder / name, _use_new_zipfile_serialization=zipped, **options)
    return folder / name


def assert_same(arrays, tensors):
    assert list(arrays) == list(tensors)
    for name, tensor in tensors.items():
        assert arrays[name].dtype.name == str(tensor.dtype).removeprefix("torch."), name
        assert (arrays[name].shape, arrays[name].tolist()) == (tensor.shape, tensor.tolist()), name


def rezipped(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            if data is not None:
                archive.writestr(name, data)
    return path


@both_containers
@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_tensors_of_every_kind(tmp_path, zipped, protocol):
    base = torch.arange(24.0).reshape(2, 3, 4)
    names = ["half", "bfloat16", "double", "bool", "int8", "uint8", "int16", "int64", "complex64"]
    tensors = {name: base.to(getattr(torch, name)) for name in names + ["uint16", "float8_e4m3fn"] * zipped}
    tensors |= {"base": base, "turned": base.permute(2, 0, 1), "cut": base[1, :, 1:3], "flat": base.view(-1)}
    tensors |= {"spread": torch.ones(1).expand(5), "one": torch.tensor(2), "none": torch.zeros(0, 3)}
    tensors |= {"parameter": nn.Parameter(torch.ones(2)), "conjugate": torch.tensor([1j]).conj()}
    arrays = rlstash.open(saved(tmp_path, tensors, zipped, pickle_protocol=protocol)).load()
    assert_same(arrays, tensors)
    assert not np.shares_memory(arrays["base"], arrays["flat"])


@both_containers
def test_a_whole_module_gives_its_state_dict(tmp_path, zipped):
    policy = Policy()
    checkpoint = rlstash.open(saved(tmp_path, policy, zipped))
    assert_same(checkpoint.load(), policy.state_dict())
    assert (checkpoint.load().size, checkpoint.load().scratch.tolist()) == (4, [1])
    assert list(checkpoint.load("body.0")) == ["weight"]
    assert torch.equal(rlstash.load_weights(Policy(), checkpoint).target.log_std, policy.log_std)
    assert torch.equal(checkpoint.restore(Policy()).log_std, policy.log_std)


def test_torchscript_and_ordinary_pickles(tmp_path):
    policy = Policy().body
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.script(policy), tmp_path / "script")
    (tmp_path / "pickle").write_bytes(pickle.dumps(policy.state_dict()))
    for name in ("script", "pickle"):
        assert_same(rlstash.open(tmp_path / name).load(), policy.state_dict())


def test_step_config_and_other_values(tmp_path):
    optimizer = torch.optim.Adam([weight := nn.Parameter(torch.ones(2))])
    weight.sum().backward()
    optimizer.step()
    args = Namespace(device=torch.device("cuda:1"), shape=torch.Size([2]))
    content = {"global_step": 9, "args": args, "best": np.float64(1.5), "optimizer": optimizer}
    checkpoint = rlstash.open(saved(tmp_path, content, name="tmp_model_3.tmp"))
    assert (checkpoint.step, checkpoint.config, checkpoint.load("best")) == (
        9,
        {"device": "cuda:1", "shape": (2,)},
        1.5,
    )
    assert checkpoint.arrays()["optimizer/state/#0/exp_avg"] == pytest.approx(0.1)


@pytest.mark.parametrize("core", [b"numpy.core", b"numpy._core"])
def test_a_scalar_of_either_numpy_and_an_object_of_an_absent_module(tmp_path, core):
    def rewrite(name, data):
        return re.sub(rb"numpy\._?core", core, data).replace(b"argparse\nNamespace", b"absent\nTrainer")

    content = {"w": torch.ones(2), "best": np.float64(1.5), "trainer": Namespace(lr=0.1)}
    data = rlstash.open(rezipped(saved(tmp_path, content), rewrite)).load()
    assert (data["w"].tolist(), type(data["best"]), data["best"]) == ([1, 1], np.float64, 1.5)
    assert data["trainer"] == {"__type__": "absent.Trainer", "lr": 0.1}


def test_big_endian_and_no_checksums(tmp_path):
    def swap(name, data):
        return np.frombuffer(data, "f4").byteswap().tobytes() if "/data/" in name else data.replace(b"little", b"big")

    assert rlstash.open(rezipped(saved(tmp_path, torch.arange(3.0)), swap)).load().tolist() == [0, 1, 2]
    torch.serialization.set_crc32_options(False)
    try:
        assert rlstash.open(saved(tmp_path, torch.arange(3.0))).load().tolist() == [0, 1, 2]
    finally:
        torch.serialization.set_crc32_options(True)


def test_the_tar_format(tmp_path):
    def pickles(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    members = {
        "sys_info": pickles({}),
        "storages": pickles(1, (7, "cpu", torch.FloatStorage)) + struct.pack("<q4f", 4, 0, 1, 2, 3) + pickles([]),
        "tensors": pickles(1, (8, 7, torch.FloatTensor)) + struct.pack("<q5q", 2, 2, 2, 1, 2, 0),
        "pickle": b"\x80\x02}Vw\nV8\nQs.",
    }
    with tarfile.open(tmp_path / "old", "w") as archive:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    assert rlstash.open(tmp_path / "old").load("w").tolist() == [[0, 2], [1, 3]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda name, data: data.replace(b"QK\x00K\x05", b"QK\x01K\x05"), "outside its storage"),
        (lambda name, data: data[:8] if name.endswith("data/0") else data, "cut off"),
        (lambda name, data: None if name.endswith("data/0") else data, "'0' is missing"),
    ],
)
def test_sizes_are_checked_when_it_opens(tmp_path, change, cause):
    with pytest.raises(rlstash.CorruptCheckpoint, match=cause):
        rlstash.open(rezipped(saved(tmp_path, torch.ones(5)), change))


def test_a_tiny_file_cannot_ask_for_a_huge_tensor(tmp_path):
    with pytest.raises(rlstash.UnsupportedFormat, match="limit"):
        rlstash.open(saved(tmp_path, torch.ones(1).expand(1 << 40)))


def test_a_part_reads_only_its_bytes_and_checks_them(tmp_path):
    path = saved(tmp_path, {"small": torch.arange(3), "big": torch.zeros(3 << 20)})
    with path.open("r+b") as file:
        file.seek(1 << 20)
        file.write(b"\1")
    checkpoint = rlstash.open(path)
    assert checkpoint.load("small").tolist() == [0, 1, 2]
    with pytest.raises(rlstash.CorruptCheckpoint, match="CRC"):
        checkpoint.load("big")
    saved(tmp_path, {"small": torch.ones(4)})
    with pytest.raises(rlstash.CorruptCheckpoint, match="changed since it was opened"):
        checkpoint.load("small")
