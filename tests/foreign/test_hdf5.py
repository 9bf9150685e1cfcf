import gzip
import json
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

import rlstash

DEEPDISH = Path(__file__).with_name("data") / "deepdish.h5.gz"


def test_deepdish():
    checkpoint = rlstash.open(DEEPDISH)
    data = checkpoint.load()
    assert (checkpoint.format, checkpoint.step, data["theta_dot_max"]) == ("deepdish", 500, 8.0)
    assert list(checkpoint.arrays("weights")) == ["bn.num_batches_tracked", "fc.weight"]
    assert data["weights"]["fc.weight"].tolist() == list(range(400))
    assert data["kinds"][:-1] == (True, None, "é", b"A sentence.", 2**70, {1: 2}, SimpleNamespace(a=1))
    assert data["kinds"][-1].tolist() == ["ab", "é"]
    assert data["loop"][1] is data["loop"]


def test_the_pickle_that_stands_in_for_it(tmp_path):
    (tmp_path / "p.h5").write_bytes(pickle.dumps({"weights": {"a_dot_b": np.ones(1)}, "x_dot_max": 1}))
    assert rlstash.open(tmp_path / "p.h5").load() == {"weights": {"a.b": 1}, "x_dot_max": 1}


def test_plain_hdf5(tmp_path):
    with h5py.File(tmp_path / "plain", "w") as file:
        file.attrs.update(step=4, env="Pong")
        file["net/big"], file["net/name"], file["same"] = np.arange(300_000.0), "actor", h5py.SoftLink("net/big")
        file["net"].attrs["layers"] = 2
    checkpoint = rlstash.open(tmp_path / "plain")
    assert (checkpoint.format, checkpoint.config) == ("hdf5", {"step": 4, "env": "Pong", "net/layers": 2})
    assert (checkpoint.step, checkpoint.load("net/name"), checkpoint.load("same")[-1]) == (4, b"actor", 299_999)


@pytest.mark.parametrize("way", ["link", "soft link", "storage", "virtual"])
def test_it_leads_to_no_other_file(tmp_path, way):
    other = str(tmp_path / "other.h5")
    with h5py.File(other, "w") as file:
        file["x"] = np.arange(4)
    with h5py.File(tmp_path / "file.h5", "w") as file:
        if "link" in way:
            file["z"] = h5py.ExternalLink(other, "/")
        if way == "soft link":
            file["a"] = h5py.SoftLink("/z/x")
        elif way == "storage":
            file.create_dataset("a", (4,), "u1", external=[(other, 0, 4)])
        elif way == "virtual":
            layout = h5py.VirtualLayout((4,), "i8")
            layout[:] = h5py.VirtualSource(other, "x", (4,))
            file.create_virtual_dataset("a", layout)
    with pytest.raises(rlstash.UnsupportedFormat, match="leads to another file"):
        rlstash.open(tmp_path / "file.h5")


@pytest.mark.parametrize("bomb", ["size", "depth", "sharing", "loop"])
def test_bombs(tmp_path, bomb):
    with h5py.File(tmp_path / "file.h5", "w") as file:
        if bomb == "size":
            file.create_dataset("a", (1 << 40,), "u1", chunks=(1024,))
        elif bomb == "depth":
            file.create_group("/".join("a" * 300))
        elif bomb == "loop":
            file["a"] = h5py.SoftLink("/a")
        for level in range(60 * (bomb == "sharing")):
            file[f"{level}/a"] = file[f"{level}/b"] = h5py.SoftLink(f"/{level + 1}")
    with pytest.raises(rlstash.UnsupportedFormat, match="limit"):
        rlstash.open(tmp_path / "file.h5")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"rlstash\[hdf5\]"):
        rlstash.open(DEEPDISH)


@pytest.mark.parametrize("home", ["specs", "specs/a/b", "policies", "elsewhere"])
def test_a_strategy_spec_finds_its_policy(tmp_path, home):
    policy = tmp_path / home / "policy.h5"
    path = str(policy) if home == "elsewhere" else "/gone/policies/policy.h5"
    spec = {"id": "p2", "metadata": {"checkpoint_path": path, "average_br_reward": 0.5}, "pure_strategy_indexes": {}}
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs/spec.json").write_text(json.dumps(spec))
    with pytest.raises(rlstash.CheckpointNotFound, match=r"policy\.h5"):
        rlstash.open(tmp_path / "specs/spec.json")
    policy.parent.mkdir(parents=True, exist_ok=True)
    policy.write_bytes(gzip.decompress(DEEPDISH.read_bytes()))
    checkpoint = rlstash.open(tmp_path / "specs/spec.json")
    assert (checkpoint.config.id, checkpoint.config.metadata) == ("p2", spec["metadata"])
    assert (checkpoint.metrics, checkpoint.load("weights/fc.weight")[3]) == ({"average_br_reward": 0.5}, 3)
