import dataclasses
import enum
import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest

import rlstash
from rlstash.compat import dopamine
from rlstash.compat.dopamine import Checkpointer, get_latest_checkpoint_number


def numbers(folder, prefix):
    return sorted(int(path.suffix[1:]) for path in folder.glob(f"{prefix}.*"))


@pytest.mark.parametrize(
    ("args", "options", "kept"),
    [
        ((), {}, [9, 10, 11, 12]),
        ((), {"checkpoint_frequency": 2, "checkpoint_duration": 2}, [10, 12]),
        (("ckpt", 3), {}, [3, 6, 9, 12]),
        ((), {"checkpoint_frequency": 2, "checkpoint_duration": 1, "keep_every": 2}, [0, 4, 8, 12]),
    ],
)
def test_retention(tmp_path, args, options, kept):
    checkpointer = Checkpointer(tmp_path / "a/b", *args, **options)
    for iteration in range(13):
        assert checkpointer.save_checkpoint(iteration, {"n": iteration}) is None
    assert numbers(tmp_path / "a/b", "ckpt") == numbers(tmp_path / "a/b", "sentinel_checkpoint_complete") == kept
    assert len(os.listdir(tmp_path / "a/b")) == 2 * len(kept)
    assert [checkpointer.load_checkpoint(n) for n in (1, 12)] == [None, {"n": 12}]
    assert dopamine.CHECKPOINT_DURATION == 4


def test_files_are_those_of_dopamine(tmp_path):
    checkpointer = Checkpointer(str(tmp_path), "agent", "mine")
    for value in (1, 2):
        checkpointer.save_checkpoint(7, {"value": value})
    assert pickle.loads((tmp_path / "agent.7").read_bytes()) == {"value": 2}
    assert (tmp_path / "sentinel_mine_complete.7").read_bytes() == b"done"
    (tmp_path / "sentinel_mine_complete.9.tmp").touch()
    assert get_latest_checkpoint_number(tmp_path, sentinel_file_identifier="mine") == 7
    assert get_latest_checkpoint_number(tmp_path) == get_latest_checkpoint_number(tmp_path / "absent") == -1
    assert get_latest_checkpoint_number("/ignored", override_number=0) == 0
    assert rlstash.open(tmp_path).load("bundle") == {"value": 2}


def test_it_reads_what_dopamine_wrote(samples):
    folder = samples / "dopamine/gen-dqn-complete"
    bundle = Checkpointer(folder).load_checkpoint(get_latest_checkpoint_number(folder))
    assert (bundle["current_iteration"], bundle["state"].flags.writeable) == (5, True)


def test_on_a_bucket(s3):
    checkpointer = Checkpointer(s3, checkpoint_duration=2)
    for iteration, value in [(0, 0), (1, 1), (2, 2), (2, 3)]:
        checkpointer.save_checkpoint(iteration, {"value": value})
    assert get_latest_checkpoint_number(s3) == 2
    assert [checkpointer.load_checkpoint(n) for n in (0, 2)] == [None, {"value": 3}]
    assert [each.load("bundle/value") for each in rlstash.checkpoints(s3)] == [1, 3]


def test_unusable_paths(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"^No path provided to Checkpointer\.$"):
        Checkpointer("")
    with pytest.raises(ValueError, match=rf"^Unable to create checkpoint path: {tmp_path}/file/a\.$"):
        Checkpointer(f"{tmp_path}/file/a")


def test_own_classes_need_registering_or_trust(tmp_path, monkeypatch):
    classes = {
        "Memory": dataclasses.make_dataclass("Memory", ["rows", "mode"], frozen=True),
        "Slotted": dataclasses.make_dataclass("Slotted", ["x"], slots=True),
        "Mode": enum.Enum("Mode", "FAST"),
    }
    for name, cls in classes.items():
        cls.__module__ = "__main__"
        monkeypatch.setattr(sys.modules["__main__"], name, cls, raising=False)
    data = {"memory": classes["Memory"]([classes["Slotted"](1)], {classes["Mode"].FAST: 2})}
    checkpointer = Checkpointer(tmp_path)
    checkpointer.save_checkpoint(0, data)
    assert checkpointer.load_checkpoint(0, trust=True) == Checkpointer(tmp_path, trust=True).load_checkpoint(0) == data
    for name, cls in classes.items():
        with pytest.raises(rlstash.UnsupportedState, match=rf"__main__\.{name}.*register.*trust=True"):
            checkpointer.load_checkpoint(0)
        rlstash.register(cls)
    assert checkpointer.load_checkpoint(0) == data


def test_the_state_of_jax_and_torch_agents(tmp_path):
    import flax
    import jax
    import optax
    import torch

    params = flax.core.freeze({"w": jax.numpy.ones(2)})
    agent, tensor = {"params": params, "opt": optax.adam(1).init(params)}, torch.arange(3, dtype=torch.bfloat16)
    checkpointer = Checkpointer(tmp_path)
    checkpointer.save_checkpoint(0, (agent, tensor, torch.nn.Linear(2, 2).state_dict()))
    loaded = checkpointer.load_checkpoint(0)
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded[0], agent))
    assert torch.equal(loaded[1], tensor)
    torch.nn.Linear(2, 2).load_state_dict(loaded[2])


def test_a_killed_writer_leaves_the_old_file_whole(tmp_path):
    checkpointer = Checkpointer(tmp_path)
    checkpointer.save_checkpoint(0, "old")
    script = """
import os, sys
from rlstash.compat.dopamine import Checkpointer
class Dies:
    def __reduce__(self):
        os.kill(os.getpid(), 9)
Checkpointer(sys.argv[1]).save_checkpoint(0, [bytes(1 << 20), Dies()])
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    assert (checkpointer.load_checkpoint(0), len(os.listdir(tmp_path))) == ("old", 3)
    checkpointer.save_checkpoint(0, "new")
    assert (checkpointer.load_checkpoint(0), len(os.listdir(tmp_path))) == ("new", 2)


def test_each_file_is_synced_before_it_is_named_and_the_data_before_the_sentinel(tmp_path, monkeypatch):
    checkpointer, events, replace = Checkpointer(tmp_path), [], os.replace
    monkeypatch.setattr("rlstash.storage.atomic.sync_file", lambda descriptor: events.append("file"))
    monkeypatch.setattr("rlstash.storage.atomic.sync_folder", lambda path: events.append("folder"))
    monkeypatch.setattr(os, "replace", lambda old, new: (events.append(os.path.basename(new)), replace(old, new)))
    checkpointer.save_checkpoint(0, 1)
    assert events == ["file", "ckpt.0", "folder", "file", "sentinel_checkpoint_complete.0", "folder"]


@pytest.mark.parametrize("trust", [False, True])
def test_a_cut_off_bundle(tmp_path, trust):
    (tmp_path / "ckpt.0").write_bytes(pickle.dumps(np.ones(99))[:-30])
    with pytest.raises(rlstash.CorruptCheckpoint, match="cut off"):
        Checkpointer(tmp_path).load_checkpoint(0, trust=trust)


def test_it_has_the_attributes_that_a_subclass_reads(tmp_path):
    expected = {
        "_base_directory": tmp_path,
        "_checkpoint_file_prefix": "agent",
        "_sentinel_file_prefix": "sentinel_mine_complete",
        "_checkpoint_frequency": 2,
        "_checkpoint_duration": 3,
        "_keep_every": 5,
    }
    assert expected.items() <= vars(Checkpointer(tmp_path, "agent", "mine", 2, 3, 5)).items()


@pytest.mark.parametrize("bits", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
@pytest.mark.parametrize("cls", [np.random.RandomState, np.random.Generator])
def test_numpys_generators_go_on_where_they_were(tmp_path, cls, bits):
    generator = cls(getattr(np.random, bits)(3))
    generator.standard_normal(3)  # which leaves a RandomState with a spare one
    checkpointer = Checkpointer(tmp_path)
    checkpointer.save_checkpoint(0, [generator, generator])
    loaded, alias = checkpointer.load_checkpoint(0)
    assert (type(loaded), alias) == (cls, loaded)
    assert loaded.standard_normal(700).tolist() == generator.standard_normal(700).tolist()


def test_a_generator_and_its_seeds_spawn_the_same_children(tmp_path):
    seeds = np.random.SeedSequence([1, 2]).spawn(2)[1]
    generator = np.random.default_rng(seeds)
    generator.spawn(3)
    checkpointer = Checkpointer(tmp_path)
    checkpointer.save_checkpoint(0, [generator, seeds])
    loaded, loaded_seeds = checkpointer.load_checkpoint(0)
    assert loaded_seeds.state == seeds.state
    if np.lib.NumpyVersion(np.__version__) >= "2.0.0":  # before that, a generator's pickle has no seeds
        assert loaded.spawn(1)[0].random() == generator.spawn(1)[0].random()


class AsNumpy1:
    """Pickles as NumPy 1 does a generator."""

    def __init__(self, generator, state):
        self.maker, self.state = generator.__reduce__()[0], state

    def __reduce__(self):
        return self.maker, (self.state["bit_generator"], np.random.PCG64().__reduce__()[0]), self.state


def test_generators_that_numpy_1_wrote(tmp_path):
    old, new = np.random.RandomState(1), np.random.default_rng(2)
    checkpointer = Checkpointer(tmp_path)
    checkpointer.save_checkpoint(0, [AsNumpy1(old, old.get_state(False)), AsNumpy1(new, new.bit_generator.state)])
    assert [each.random() for each in checkpointer.load_checkpoint(0)] == [old.random(), new.random()]


def test_a_generator_with_an_impossible_position_is_damaged(tmp_path):
    generator = np.random.RandomState(1)
    state = generator.get_state(legacy=False)
    state["state"]["pos"] = 625
    checkpointer = Checkpointer(tmp_path)
    checkpointer.save_checkpoint(0, AsNumpy1(generator, state))
    with pytest.raises(rlstash.CorruptCheckpoint, match="position is out of range"):
        checkpointer.load_checkpoint(0)
