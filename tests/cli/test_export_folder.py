"""`export` to a folder. tests/stacks checks that `from_pretrained` loads the result."""

import json
import os
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import rlstash
from rlstash.commands import exporting_folder, safetensors_file
from runs import flip, place_of

INDEX = "model.safetensors.index.json"


@pytest.fixture
def weights(cli, monkeypatch):
    """A run with a model of three shards and no config, and a base folder that has one."""
    monkeypatch.setattr(exporting_folder, "SHARD_BYTES", 300)
    weights = {f"layers.{n}.weight": np.random.default_rng(n).random((5, 7), "f4").T for n in range(6)}
    with rlstash.Run("run") as run:
        run.save(1, {"model": {f"module.{name}": array for name, array in weights.items()}, "step": 1})
    os.mkdir("base")
    Path("base/config.json").write_text('{"model_type": "toy", "torch_dtype": "bfloat16"}')
    Path("base/tokenizer.json").write_text("{}")
    Path("base/README.md").touch()
    return weights


def test_shards_with_an_index(cli, weights):
    assert "Wrote 6 arrays of 'model' to new/out/" in cli("export", "run", "new/out/", "--base", "base").out
    shards = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    assert sorted(os.listdir("new/out")) == ["config.json", *shards, INDEX, "tokenizer.json"]
    index = json.loads(Path("new/out", INDEX).read_text())
    assert index["metadata"] == {"total_size": 6 * 35 * 4}
    np.testing.assert_equal(
        {key: load_file(f"new/out/{file}")[key] for key, file in index["weight_map"].items()}, weights
    )
    assert rlstash.open("new/out").config.torch_dtype == "float32"

    cli("export", "new/out", "again")
    for file in Path("new/out").iterdir():
        assert file.read_bytes() == Path("again", file.name).read_bytes()


def test_into_a_bucket(cli, weights, s3):
    cli("export", "run", f"{s3}/out/", "--base", "base/config.json")
    np.testing.assert_equal(rlstash.open(f"{s3}/out").arrays(), weights)
    assert "Remove those" in cli.error("export", "run", f"{s3}/out/", "--base", "base")


def test_every_dtype_and_shape(tmp_path):
    dtypes = [np.dtype(getattr(ml_dtypes, name, name)) for name in safetensors_file.DTYPES]
    arrays = {f"{dtype} {shape}": np.ones(shape, dtype) for dtype in dtypes for shape in [(), (3,), (0, 2)]}
    arrays["swapped"] = np.arange(3, dtype=">i4")
    tensors = {name: safetensors_file.Tensor(each.dtype.name, each.shape, each.copy) for name, each in arrays.items()}
    safetensors_file.write(tensors, tmp_path / "all")
    read = rlstash.open(tmp_path / "all").arrays()
    assert {name: (each.dtype.name, each.tolist()) for name, each in read.items()} == {
        name: (each.dtype.name, each.tolist()) for name, each in arrays.items()
    }


def test_refusals_write_nothing(cli, weights):
    cli("export", "run", "taken/", "--base", "base")
    Path("plain.json").write_text('{"lr": 0.1}')
    for words, says in [
        ("run out/", "has no config.json for these weights. Give a folder that has it with --base"),
        ("run out/ --base absent", "There is no config or tokenizer at 'absent'"),
        ("run out/ --base plain.json", "no 'model_type'"),
        ("run out/ --base base --part step", "holds no arrays"),
        ("run taken/ --base base", "Remove those"),
        ("taken taken/", "Remove those"),
        ("run run/ --base base", "it is a run"),
        ("run plain.json/ --base base", "plain.json"),
    ]:
        assert says in cli.error("export", *words.split())
    assert "only with a folder" in cli("export", "run", "w.npz", "--base", "base", exit=2).err
    assert not os.path.exists("out")


def test_the_folder_is_no_model_until_it_is_whole(cli, weights, monkeypatch):
    def replace(old, new, replace=os.replace):
        with pytest.raises(rlstash.Error):
            rlstash.open("out")
        replace(old, new)
        named.append(os.path.basename(new))

    named = []
    monkeypatch.setattr(os, "replace", replace)
    cli("export", "run", "out/", "--base", "base")
    assert (len(named), named[-1]) == (6, INDEX)


def test_a_failure_takes_back_what_was_written(cli, weights):
    flip(*place_of("run", 1, "model/module.layers.5.weight"))
    os.mkdir("mine")
    Path("mine/notes.txt").touch()
    for folder in "out", "mine":
        assert "layers.5.weight" in cli.error("export", "run", folder, "--base", "base")
    assert (os.path.exists("out"), os.listdir("mine")) == (False, ["notes.txt"])


def test_only_an_array_at_a_time_is_in_memory(cli, weights, monkeypatch):
    monkeypatch.setattr(exporting_folder, "SHARD_BYTES", 1 << 30)
    large = {f"{n}.weight": np.random.default_rng(n).random(1 << 18, "f4") for n in range(32)}
    with rlstash.Run("large") as run:
        run.save(0, large)
    with rlstash.Pool("pool") as pool:
        pool.add(large, name="large")
    cli("export", "run", "first", "--base", "base")  # for its imports
    for source, folder in ("large", "a"), ("pool@large", "b"), ("a", "c"):
        tracemalloc.start()
        try:
            cli("export", source, folder, "--base", "base")
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert 1 << 20 < peak < 8 << 20
        np.testing.assert_equal(load_file(f"{folder}/model.safetensors"), large)
