"""ONNX models, as torch and onnx write them, whole and broken."""

import shutil
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from onnx.numpy_helper import from_array

import rlstash
from rlstash import CorruptCheckpoint, UnsupportedFormat
from rlstash.storage import locate

KERNEL = np.arange(6, dtype="f4").reshape(2, 3)


def graph(tensors, nodes=()):
    return helper.make_graph(nodes, "policy", [], [], [from_array(array, name) for name, array in tensors.items()])


def save(file, tensors, nodes=(), **options):
    file.parent.mkdir(exist_ok=True)
    onnx.save(helper.make_model(graph(tensors, nodes)), file, **options)
    return file


def save_apart(file, tensors):
    return save(file, tensors, save_as_external_data=True, location=f"{file.name}.data", size_threshold=0)


def policy():
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ELU(), torch.nn.Linear(4, 4))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_exported_policy_loads_back_into_its_module(tmp_path):
    exported = policy()
    for layer in exported[0], exported[2]:
        torch.nn.init.zeros_(layer.bias)  # the exporter stores the two once
    names = {"input_names": ["obs"], "output_names": ["actions"], "dynamic_axes": {"obs": {0: "batch"}}}
    torch.onnx.export(exported, (torch.ones(1, 3),), tmp_path / "policy.onnx", opset_version=11, dynamo=False, **names)
    checkpoint = rlstash.open(tmp_path)
    assert (checkpoint.format, checkpoint.config.inputs["obs"]) == ("onnx", ["batch", 3])
    fresh = policy()
    rlstash.load_weights(fresh, checkpoint)
    torch.testing.assert_close(fresh.state_dict(), exported.state_dict(), rtol=0, atol=0)
    torch.save(exported.state_dict(), tmp_path / "policy.pt")
    assert rlstash.open(tmp_path).format == "torch"


def test_every_place_and_kind_of_tensor(tmp_path, s3):
    dtypes = "f2", "i8", "bool", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4
    tensors = {np.dtype(dtype).name: KERNEL.astype(dtype) for dtype in dtypes}
    branches = {"then_branch": graph({"w": KERNEL}), "else_branch": graph({"w": -KERNEL})}
    listed = helper.make_tensor("", onnx.TensorProto.BFLOAT16, [2], [1.0, 2.0])
    nodes = [
        helper.make_node("Constant", [], ["listed"], value=listed),
        helper.make_node("Constant", [], ["axes"], value_ints=[0, 1]),
        helper.make_node("If", ["bool"], ["choice"], **branches),
    ]
    expected = {f"initializers/{name}": array for name, array in tensors.items()}
    expected |= {"constants/listed": np.array([1, 2], ml_dtypes.bfloat16), "constants/axes": np.array([0, 1])}
    expected["subgraphs/choice.then_branch/initializers/w"] = KERNEL
    expected["subgraphs/choice.else_branch/initializers/w"] = -KERNEL
    whole = save(tmp_path / "whole", tensors, nodes)
    options = {"save_as_external_data": True, "location": "policy.onnx.data", "size_threshold": 0}
    apart = save(tmp_path / "apart" / "policy.onnx", tensors, nodes, **options)
    for file in apart.parent.iterdir():
        locate(s3).create(file.name, [file.read_bytes()])
    for source in whole, apart, apart.parent, f"{s3}/policy.onnx", shutil.make_archive(whole, "zip", apart.parent):
        found = rlstash.open(source).arrays()
        assert found.keys() == expected.keys()
        for name, array in expected.items():
            np.testing.assert_array_equal(found[name], array, strict=True)


def test_numbered_exports(tmp_path):
    for step in 5, 10:
        save_apart(tmp_path / f"model_{step}.onnx", {"w": KERNEL * step})
    assert [(each.step, each.load("initializers/w")[0, 1]) for each in rlstash.checkpoints(tmp_path)] == [
        (5, 5),
        (10, 10),
    ]


def test_cut_and_missing_files(tmp_path):
    file = save(tmp_path / "policy.onnx", {"w": KERNEL})
    whole = file.read_bytes()
    for length in range(whole.index(KERNEL.tobytes()) + KERNEL.nbytes):
        file.write_bytes(whole[:length])
        with pytest.raises(CorruptCheckpoint):
            rlstash.open(file)
    save_apart(file, {"w": KERNEL})
    data = tmp_path / "policy.onnx.data"
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(CorruptCheckpoint, match=r"policy\.onnx\.data is cut off"):
        rlstash.open(file)
    data.unlink()
    with pytest.raises(CorruptCheckpoint, match=r"'policy\.onnx\.data' is missing"):
        rlstash.open(file)


@pytest.mark.parametrize(
    ("dims", "error"), [([7], CorruptCheckpoint), ([-1], CorruptCheckpoint), ([1 << 40], UnsupportedFormat)]
)
def test_a_shape_that_does_not_fit(tmp_path, dims, error):
    model = helper.make_model(graph({"w": KERNEL}))
    model.graph.initializer[0].dims[:] = dims
    onnx.save(model, tmp_path / "policy.onnx")
    with pytest.raises(error):
        rlstash.open(tmp_path)


def test_no_data_file_lies_outside_the_folder(tmp_path):
    file = save_apart(tmp_path / "saved" / "policy.onnx", {"w": KERNEL})
    outside = shutil.move(f"{file}.data", tmp_path / "outside")
    model = onnx.load(file, load_external_data=False)

    def load_from(location):
        model.graph.initializer[0].external_data[0].value = location
        file.write_bytes(model.SerializeToString())
        return rlstash.open(file).load("initializers/w")

    for location in "../outside", "data/../../outside", str(outside), outside.as_uri():
        with pytest.raises(CorruptCheckpoint, match="not inside its folder"):
            load_from(location)
    (file.parent / "data").mkdir()
    (file.parent / "data" / "w").symlink_to(outside)  # as in the hub's cache: a link is the user's own
    np.testing.assert_array_equal(load_from("./data/w"), KERNEL)


def test_without_the_extra(tmp_path, monkeypatch):
    file = save(tmp_path / "policy.onnx", {"w": KERNEL})
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"rlstash\[onnx\]"):
        rlstash.open(file)
