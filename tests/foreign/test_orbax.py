"""Orbax's folders, as Orbax writes them, whole and broken."""

import collections
import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts

import processes
import rlstash
from jax_jobs import Call, JaxJobs
from rlstash import CorruptCheckpoint, DamageWarning, StashWarning, UnsupportedFormat
from rlstash.cli import main
from rlstash.storage import locate

DATA = Path(__file__).parent / "data"
KERNEL = np.arange(6, dtype="f4").reshape(2, 3)
LARGE = np.random.default_rng(0).random((40, 50))  # too large to lie in OCDBT's index
Moments = collections.namedtuple("Moments", "mu nu")


def save(folder, tree, **options):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(folder, tree)
    return folder


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert type(ours) is type(theirs)
        np.testing.assert_array_equal(ours, theirs, strict=True)


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("use_ocdbt", [False, True])
@pytest.mark.parametrize("use_zarr3", [False, True])
def test_every_kind_of_leaf_in_every_kind_of_store(tmp_path, use_ocdbt, use_zarr3):
    tree = {"a.b": {"c/d": KERNEL}, "large": LARGE, "half": np.ones(3, ml_dtypes.bfloat16), "zeros": np.zeros(2, "i1")}
    tree |= {"step": 7, "lr": 0.5, "done": True, "name": "héllo", "none": None, "empty": [{}, [], ()]}
    tree |= {"list": [np.array(number) for number in range(11)]}
    given = tree | {"moments": Moments(KERNEL, (1, 2)), "key": jax.random.key(3)}
    folder = save(tmp_path / "saved", given, use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    expected = tree | {"moments": {"mu": KERNEL, "nu": [1, 2]}, "key": np.array([0, 3], "u4")}
    for source in folder, shutil.make_archive(folder, "zip", folder):
        checkpoint = rlstash.open(source)
        assert (checkpoint.format, checkpoint.step) == ("orbax", 7)
        assert_same(checkpoint.load(), expected)
    assert_same(pickle.loads(pickle.dumps(checkpoint)).load("large"), LARGE)


def test_a_managers_steps_items_and_metrics(tmp_path):
    options = ocp.CheckpointManagerOptions(step_prefix="agent", step_format_fixed_length=6, best_fn=len)
    with ocp.CheckpointManager(tmp_path, options=options, metadata={"env": "Ant"}) as manager:
        for step in 9, 20:
            items = {"state": ocp.args.StandardSave({"w": KERNEL * step}), "args": ocp.args.JsonSave({"lr": 0.5})}
            manager.save(step, args=ocp.args.Composite(**items), metrics={"return": step / 2})
    unfinished = shutil.copytree(tmp_path / "agent_000020", tmp_path / "agent_000030.orbax-checkpoint-tmp")
    (tmp_path / "agent_000040").mkdir()
    found = rlstash.checkpoints(tmp_path)
    assert [(each.step, each.metrics) for each in found] == [(9, {"return": 4.5}), (20, {"return": 10})]
    assert rlstash.open(tmp_path).step == 20
    assert_same(rlstash.open(f"{tmp_path}@9").load(), {"state": {"w": KERNEL * 9}, "args": {"lr": 0.5}})
    assert dict(found[0].config) == dict(rlstash.open(tmp_path / "agent_000009").config) == {"env": "Ant", "lr": 0.5}
    assert_same(rlstash.open(tmp_path / "agent_000009" / "state").load(), {"w": KERNEL * 9})
    with pytest.raises(CorruptCheckpoint, match="has not finished"):
        rlstash.open(unfinished)

    (tmp_path / "agent_000020" / "own").mkdir()
    (tmp_path / "agent_000020" / "own" / "state.bin").write_bytes(b"of a handler of the user's own")
    with pytest.warns(StashWarning, match=r"left out: .*state\.bin"):
        rlstash.open(tmp_path)
    shutil.rmtree(tmp_path / "agent_000020" / "args")
    with pytest.warns(DamageWarning, match="'args/' is missing"):
        assert rlstash.open(tmp_path).step == 9
    for name in "agent_000009", "agent_000020", "agent_000040":
        shutil.rmtree(tmp_path / name)
    assert rlstash.checkpoints(tmp_path) == []


def test_pytrees_that_are_numbered_by_agent_are_no_steps(tmp_path):
    for agent in range(2):
        save(tmp_path / f"agent_{agent}", {"w": KERNEL})
    with pytest.raises(rlstash.CheckpointNotFound, match="several things"):
        rlstash.open(tmp_path)


def test_the_v1_api(tmp_path):
    from orbax.checkpoint import v1

    v1.save(tmp_path / "alone", {"w": KERNEL, "name": "ppo"}, custom_metadata={"seed": 1})
    alone = rlstash.open(tmp_path / "alone")
    assert_same(alone.load(), {"state": {"w": KERNEL, "name": "ppo"}})
    assert alone.config.seed == 1
    with v1.training.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(5, {"w": KERNEL}, metrics={"return": 2.0})
    (found,) = rlstash.checkpoints(tmp_path / "run")
    assert (found.step, found.metrics) == (5, {"return": 2})
    assert_same(rlstash.load_weights({"w": KERNEL * 0}, found).target, {"w": KERNEL})


@pytest.mark.parametrize("release", ["0.4.4", "0.6.4"])
def test_older_releases(tmp_path, release):
    shutil.unpack_archive(DATA / f"orbax-{release}.zip", tmp_path)
    expected = {"kernel": KERNEL, "zeros": np.zeros(2), "step": 3, "none": None, "empty": {}, "name": "ppo"}
    expected |= {"tuple": [np.ones(1), [2.0]], "named": {"first": np.ones(1), "second": 2}}
    for name in "aggregated", "mixed":
        assert_same(rlstash.open(tmp_path / name).load(), expected)
        if release == "0.4.4":  # before it, the aggregate alone described the tree
            (tmp_path / name / "_METADATA").unlink()
            assert_same(rlstash.open(tmp_path / name).load(), expected)
    step = rlstash.open(tmp_path / "manager")
    assert (step.step, step.metrics, step.config.lr) == (4, {"return": 1.5}, 0.5)
    assert_same(step.arrays(), {"state/kernel": KERNEL, "returns/checkpoint": np.arange(3)})


def test_as_brax_and_mujoco_playground_save(tmp_path):
    def network(value):
        return {"params": {"hidden_0": {"kernel": KERNEL * value}}}

    root = tmp_path / "Go1" / "checkpoints"
    for step in 1024, 2048:
        normaliser = {"mean": np.zeros(2), "std": np.ones(2), "summed_variance": np.zeros(2), "count": np.ones(())}
        folder = save(root / f"{step:012d}", (normaliser, network(step), network(-1)))
        (folder / "ppo_network_config.json").write_text('{"action_size": 3}')
    (root / "config.json").write_text('{"ctrl_dt": 0.02}')
    assert [each.step for each in rlstash.checkpoints(root.parent)] == [1024, 2048]
    for source in root.parent, root, folder:
        checkpoint = rlstash.open(source)
        assert (checkpoint.step, dict(checkpoint.config)) == (2048, {"ctrl_dt": 0.02, "action_size": 3})
        assert_same(rlstash.load_weights(network(0), source).target, network(2048))


def save_sharded(folder):
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("rows", "columns"))

    def placed(*axes):
        sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))
        return jax.make_array_from_callback(LARGE.shape, sharding, LARGE.astype("f4").__getitem__)

    with ocp.CheckpointManager(folder) as manager:
        manager.save(1, args=ocp.args.StandardSave({"boxes": placed("rows", "columns"), "replicated": placed()}))


def test_arrays_that_two_processes_saved(tmp_path):
    with JaxJobs(["orbax.checkpoint"]) as jobs:
        jobs.run(Call(__file__, "save_sharded", str(tmp_path)), size=2, devices=2)
    assert_same(rlstash.open(tmp_path).load(), dict.fromkeys(["boxes", "replicated"], LARGE.astype("f4")))
    shutil.rmtree(tmp_path / "1" / "default" / "ocdbt.process_1")
    with pytest.raises(CorruptCheckpoint, match="cannot be read"):
        rlstash.open(tmp_path).load()


@pytest.mark.parametrize("use_ocdbt", [False, True])
def test_a_bucket_is_listed_without_its_arrays(tmp_path, s3, use_ocdbt):
    folder = save(tmp_path / "5", {"w": LARGE, "lr": 0.5}, use_ocdbt=use_ocdbt)
    bucket = locate(s3)
    files = {str(file.relative_to(tmp_path)): file.read_bytes() for file in files_in(folder)}
    largest = max(files, key=lambda name: len(files[name]))
    for name, content in files.items():
        bucket.create(name, [bytes(len(content)) if name == largest else content])
    bucket.create("6/_CHECKPOINT_METADATA", [b'{"commit_timestamp_nsecs": null}'])
    assert [each.step for each in rlstash.checkpoints(s3)] == [5]
    checkpoint = rlstash.open(f"{s3}@5")
    assert checkpoint.load("lr") == 0.5
    bucket.delete(largest)
    bucket.create(largest, [files[largest]])
    assert_same(checkpoint.load("w"), LARGE)


@pytest.mark.parametrize("use_ocdbt", [False, True])
@pytest.mark.parametrize("use_zarr3", [False, True])
def test_a_lost_or_cut_file_never_gives_other_values(tmp_path, use_ocdbt, use_zarr3):
    tree = {"w": LARGE, "name": "ppo"}
    folder = save(tmp_path / "saved", tree, use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    refused = set()
    for file in files_in(folder):
        whole = file.read_bytes()
        for length in None, 0, len(whole) // 2:
            file.unlink() if length is None else file.write_bytes(whole[:length])
            try:
                assert_same(rlstash.open(folder).load(), tree)
            except CorruptCheckpoint:
                refused.add((file, length))
        file.write_bytes(whole)
    largest = max(files_in(folder), key=os.path.getsize)
    assert {(largest, None), (largest, 0), (folder / "_METADATA", None), (folder / "_strings.json", 0)} <= refused


def test_arrays_are_read_when_asked_for_and_not_from_a_later_save(tmp_path, capsys):
    folder = save(tmp_path / "saved", {"w": LARGE}, use_ocdbt=False)
    checkpoint = rlstash.open(folder)
    os.replace(folder, tmp_path / "earlier")
    save(folder, {"w": -LARGE}, use_ocdbt=False)
    with pytest.raises(CorruptCheckpoint, match="has changed since"):
        checkpoint.load()
    (folder / "w" / "0.0").unlink()
    assert main(["show", str(folder), "--json"]) == 0
    assert "float64" in capsys.readouterr().out


@pytest.mark.parametrize("claim", [{"shape": [1 << 20, 1 << 20]}, {"chunks": [1 << 20, 1 << 20]}])
def test_a_small_folder_cannot_ask_for_much(tmp_path, claim):
    folder = save(tmp_path / "saved", {"w": KERNEL}, use_ocdbt=False)
    edit_json(folder / "w" / ".zarray", **claim)
    with pytest.raises(UnsupportedFormat, match="limit"):
        rlstash.open(folder)


def test_no_name_leads_out_of_the_folder(tmp_path):
    folder = save(tmp_path / "saved", {"w": KERNEL}, use_ocdbt=False)
    shutil.move(folder / "w", tmp_path / "outside")
    metadata = (folder / "_METADATA").read_text()
    for name in "../outside", str(tmp_path / "outside"), f"file://{tmp_path}/outside":
        (folder / "_METADATA").write_text(metadata.replace('"w"', json.dumps(name)))
        with pytest.raises(CorruptCheckpoint, match="not inside its folder"):
            rlstash.open(folder)

    (folder / "_METADATA").unlink()
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(tmp_path / "outside")}}
    (folder / "checkpoint").write_bytes(ocp.msgpack_utils.msgpack_serialize({"w": spec}))
    with pytest.raises(CorruptCheckpoint, match="'w' is missing"):
        rlstash.open(folder)
    (folder / "w").symlink_to(tmp_path / "outside")  # as in the hub's cache: a link is the user's own
    assert_same(rlstash.open(folder).load(), {"w": KERNEL})


@pytest.mark.parametrize("prefix", ["inside/", "../outside/", "d/../../outside/", "{root}/outside/"])
def test_no_data_file_of_ocdbt_lies_outside_the_folder(tmp_path, prefix):
    plain = save(tmp_path / "plain", {"w": LARGE}, use_ocdbt=False)
    folder = tmp_path / "saved"
    # In memory, tensorstore writes to any path that it is given.
    spec = {"driver": "ocdbt", "base": "memory://", "value_data_prefix": prefix.format(root=tmp_path)}
    context = ts.Context()
    memory = ts.KvStore.open("memory://", context=context).result()
    store = ts.KvStore.open(spec, context=context).result()
    for file in files_in(plain / "w"):
        store[f"w/{file.name}"] = file.read_bytes()
    (folder / "d").mkdir(parents=True)
    for key in memory.list().result():
        (folder / key.decode()).parent.mkdir(exist_ok=True)
        (folder / key.decode()).write_bytes(memory[key])
    shutil.copy(plain / "_METADATA", folder)
    if prefix == "inside/":
        assert_same(rlstash.open(folder).load("w"), LARGE)
    else:
        assert files_in(tmp_path / "outside")
        with pytest.raises(CorruptCheckpoint, match="cannot be read"):
            rlstash.open(folder).load("w")


def test_it_needs_tensorstore_alone_and_survives_a_fork(tmp_path, monkeypatch):
    folder = save(tmp_path / "saved", {"w": KERNEL})
    code = f"""
import os, sys, rlstash
checkpoint = rlstash.open({str(folder)!r})
print(checkpoint.load("w").sum(), {{"jax", "orbax"}} & set(sys.modules), flush=True)
if os.fork() == 0:
    try:
        checkpoint.load()
    except rlstash.StorageError as error:
        print("spawn" in str(error))
else:
    print(os.wait()[1])
"""
    assert processes.start(code).communicate()[0].split() == ["15.0", "set()", "True", "0"]
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(ImportError, match=r"rlstash\[orbax\]"):
        rlstash.open(folder)
