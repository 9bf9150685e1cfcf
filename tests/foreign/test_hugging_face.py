"""The layouts of Hugging Face's folders, whole and broken. tests/stacks has those that the real tools write."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import rlstash
from rlstash import CheckpointNotFound, CorruptCheckpoint, DamageWarning, StashWarning
from rlstash.storage import locate

SHARDS = {"a.weight": "model-00001-of-00002.safetensors", "b.weight": "model-00002-of-00002.safetensors"}
INDEX = "model.safetensors.index.json"


def sharded(folder, value=1):
    folder.mkdir(parents=True, exist_ok=True)
    for name, file in SHARDS.items():
        save_file({name: np.full(3, value, "f4")}, folder / file, {"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"weight_map": SHARDS}))
    (folder / "config.json").write_text('{"model_type": "toy", "width": 3}')
    return folder


def values(source):
    return {name: array[0] for name, array in rlstash.open(source).arrays().items()}


def test_shards_are_one_checkpoint_wherever_they_lie(tmp_path):
    folder = sharded(tmp_path / "model")
    snapshot = tmp_path / "snapshots" / "0a1b"
    snapshot.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(folder.iterdir()):
        shutil.copy(file, tmp_path / "blobs" / str(number))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    for source in folder, folder / INDEX, snapshot, snapshot / INDEX, shutil.make_archive(folder, "zip", folder):
        assert values(source) == {"a.weight": 1, "b.weight": 1}
        assert (rlstash.open(source).config.width, rlstash.open(source).format) == (3, "safetensors")
    assert values(folder / SHARDS["a.weight"]) == {"a.weight": 1}
    assert len(rlstash.checkpoints(folder)) == 1


def test_a_folder_in_a_bucket(tmp_path, s3):
    for file in sharded(tmp_path).iterdir():
        locate(s3).create(f"checkpoint-4/{file.name}", [file.read_bytes()])
    for source in s3, f"{s3}@4", f"{s3}/checkpoint-4", f"{s3}/checkpoint-4/{INDEX}":
        assert values(source) == {"a.weight": 1, "b.weight": 1}


@pytest.mark.parametrize("gone", [[SHARDS["b.weight"]], [INDEX], [INDEX, SHARDS["b.weight"], "config.json"]])
def test_a_missing_file_is_named(tmp_path, gone):
    sharded(tmp_path)
    for name in gone:
        (tmp_path / name).unlink()
    with pytest.raises(CorruptCheckpoint, match=f"incomplete: '{gone[0]}' is missing"):
        rlstash.open(tmp_path)


@pytest.mark.parametrize(
    ("places", "says"),
    [
        (SHARDS | {"c.weight": SHARDS["a.weight"]}, r"00001-of-00002\.safetensors lacks 'c\.weight'"),
        ({"a.weight": f"../other/{SHARDS['a.weight']}"}, "not the name of a file beside it"),
        ({"a.weight": "/absent/model.safetensors"}, "not the name of a file beside it"),
        ({"a.weight": ".."}, "is missing"),
        ({"a.weight": 7}, "not the name of a file"),
        ({"a.weight": INDEX}, "is missing"),
        ({}, "lists no tensors"),
        ([], "lists no tensors"),
    ],
)
def test_a_bad_index(tmp_path, places, says):
    sharded(tmp_path / "other")
    (sharded(tmp_path / "model") / INDEX).write_text(json.dumps({"weight_map": places}))
    with pytest.raises(CorruptCheckpoint, match=says):
        rlstash.open(tmp_path / "model")


def test_a_trainers_checkpoints_go_by_their_numbers(tmp_path):
    for step in 9, 10:
        folder = sharded(tmp_path / f"checkpoint-{step}", step)
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
        (folder / f"global_step{step}").mkdir()
        for rank in 0, 1:
            (folder / f"rng_state_{rank}.pth").write_bytes(b"")
    sharded(tmp_path, 10)
    assert [each.step for each in rlstash.checkpoints(tmp_path)] == [9, 10]
    assert (values(tmp_path)["a.weight"], values(f"{tmp_path}@9")["a.weight"]) == (10, 9)

    sharded(tmp_path, 9)  # as `load_best_model_at_end` leaves it
    with pytest.warns(StashWarning, match=f"is another: for that, open .*/{INDEX}"):
        assert rlstash.open(tmp_path).step == 10
    assert values(tmp_path / INDEX)["a.weight"] == 9


def test_a_checkpoint_that_is_still_being_written_is_passed_over(tmp_path):
    sharded(tmp_path / "checkpoint-1")
    (sharded(tmp_path / "checkpoint-2") / INDEX).unlink()
    (tmp_path / "checkpoint-3").mkdir()
    (tmp_path / "checkpoint-3" / "generation_config.json").write_text("{}")
    with pytest.warns(DamageWarning, match="Using step 1"):
        assert rlstash.open(tmp_path).step == 1


def test_folders_that_only_look_alike(tmp_path):
    save_file({"w": np.ones(1)}, tmp_path / "model.safetensors", {"step": "5"})
    (tmp_path / "config.json").write_text("lr: 0.1")
    with pytest.warns(DamageWarning, match="config.json"):
        assert rlstash.open(tmp_path).config == {"step": "5"}
    shutil.copy(tmp_path / "model.safetensors", tmp_path / "adapter_model.safetensors")
    with pytest.raises(CheckpointNotFound, match="several things"):
        rlstash.open(tmp_path)
    save_file({"w": np.zeros(1)}, tmp_path / "step_7.safetensors")
    assert values(tmp_path) == {"w": 0}
