"""What a publish stores, what that costs, and that it is an ordinary checkpoint."""

import gc
import itertools
import weakref

import numpy as np
import pytest
from safetensors.numpy import load_file

import rlstash
from publishing import BFLOAT16, Learner, assert_same_bits, contents_of, link_of
from rlstash.commands import copying, diff, exporting, report
from rlstash.sources import reader
from rlstash.storage import Folder
from rlstash.store.history import History
from rlstash.store.linking import MERGE_EVERY
from rlstash.store.verify import verify
from runs import cut, disk, files, flip, place_of, steps_of


def findings(location):
    return verify(History(Folder(str(location))))


def test_every_step_reads_back_exactly_and_costs_a_small_share(tmp_path):
    learner, expected, sizes = Learner(), [], []
    with rlstash.Run(tmp_path) as run:
        for step in range(20):
            learner.publish(run, step)
            expected.append(learner.cast())
            sizes.append(disk(tmp_path))
    for step, weights in enumerate(expected):
        assert_same_bits(rlstash.open(tmp_path, step).load(), weights)
    assert max(np.diff(sizes)) < learner.nbytes / 20
    assert np.median(np.diff(sizes)) < learner.nbytes / 80
    assert findings(tmp_path) == []


@pytest.mark.parametrize("rate", [2e-5, 3e-4, 2e-3])
def test_chains_and_the_disk_stay_bounded_however_long_it_goes_on(tmp_path, rate):
    learner = Learner({name: (200, 100) for name in "abcdef"})
    with rlstash.Run(tmp_path, keep=rlstash.Keep(last=1)) as run:
        for step in range(80):
            learner.publish(run, step, rate=rate, only=list(learner.weights)[: 6 - step // 16])  # one by one, they stop
            for chain in contents_of(tmp_path).chains.values():
                assert len(chain.patches_from_base()) <= MERGE_EVERY
                assert len(chain.links) < 2 * MERGE_EVERY
                assert sum(patch.length for patch in chain.patches_from_base()) <= 40_000 / 2
            assert disk(tmp_path) < 4 * learner.nbytes
            assert_same_bits(rlstash.open(tmp_path).load(), learner.cast())


def test_weights_that_all_change_cost_no_more_than_saves(tmp_path):
    learner = Learner()
    with rlstash.Run(tmp_path / "saved", global_rng=False) as saved, rlstash.Run(tmp_path / "published") as published:
        for step in range(10):
            saved.save(step, learner.step(rate=1e-2))
            published.publish(step, learner.weights)
    assert disk(tmp_path / "published") <= disk(tmp_path / "saved")
    assert_same_bits(rlstash.open(tmp_path / "published").load(), learner.weights)
    assert contents_of(tmp_path / "published").chains == {}


def test_frozen_weights_are_written_once(tmp_path):
    learner = Learner()
    with rlstash.Run(tmp_path, keep=rlstash.Keep(last=1)) as run:
        learner.publish(run, 0)
        first = place_of(tmp_path, 0, "wide")
        learner.publish(run, *range(1, 20), rate=1, only=["narrow"])
    assert place_of(tmp_path, 19, "wide") == first


def test_the_commands_take_it_as_any_checkpoint(tmp_path):
    learner, location = Learner(), tmp_path / "run"
    with rlstash.Run(location, keep=rlstash.Keep(last=2, best=1, by="reward"), config={"rate": 1}) as run:
        for step in range(12):
            run.publish(step, learner.step(), dtype="bfloat16", metrics={"reward": -abs(step - 3)})
            if step == 3:
                best = learner.cast()
    assert steps_of(location) == [3, 10, 11]
    copying.copy(str(location), tmp_path / "copy")
    copying.copy(f"{location}@11", tmp_path / "one")
    assert disk(tmp_path / "copy") < 1.1 * disk(location)
    for place in location, tmp_path / "copy", tmp_path / "one":
        assert findings(place) == []
        assert_same_bits(rlstash.open(place).load(), learner.cast())
        assert rlstash.open(place).config == {"rate": 1}
    assert_same_bits(rlstash.load_weights(learner.blank(), f"{tmp_path}/copy@best").target, best)
    exporting.export(reader(location), None, str(tmp_path / "out.safetensors"), "safetensors")
    assert_same_bits(load_file(tmp_path / "out.safetensors"), learner.cast())
    assert "wide" in {change.path for change in diff.diff(f"{location}@10", f"{location}@11").changes}
    assert sum(part.stored for part in report.newest_details(str(location)).parts) > learner.nbytes / 2
    with rlstash.Pool(tmp_path / "pool") as pool:
        assert_same_bits(rlstash.open(pool.add(location)).load(), learner.cast())


def test_a_drop_keeps_the_patches_of_what_stays(tmp_path):
    learner, expected = Learner(), {}
    with rlstash.Run(tmp_path, keep=rlstash.Keep(last=1, every=5, drop=["wide"])) as run:
        for step in range(13):
            learner.publish(run, step)
            expected[step] = learner.cast()
    for step in 0, 5, 10:
        assert rlstash.open(tmp_path, step).load("narrow").tobytes() == expected[step]["narrow"].tobytes()
        with pytest.raises(rlstash.CheckpointNotFound, match="has lost 'wide'"):
            rlstash.open(tmp_path, step).load("wide")
    assert findings(tmp_path) == []


HARMS = {"flipped": flip, "cut": lambda pack, _: cut(pack), "deleted": lambda pack, _: pack.unlink()}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("what", ["base", "link"])
def test_a_broken_chain_is_named_and_the_next_publish_heals_the_run(tmp_path, what, harm):
    learner = Learner()
    with rlstash.Run(tmp_path) as run:
        learner.publish(run, *range(4))
        pack, offset = place_of(tmp_path, 0, "wide") if what == "base" else link_of(tmp_path, 2)
        HARMS[harm](pack, offset + 100)
        with pytest.warns(rlstash.DamageWarning, match=pack.name):  # by its own checks: nobody has read it
            learner.publish(run, 4)
    assert_same_bits(rlstash.open(tmp_path).load(), learner.cast())
    with pytest.raises(rlstash.CorruptCheckpoint, match=f"' is damaged: packs/{pack.name}"):
        rlstash.open(tmp_path, 3).load()
    assert {each.manifest.number for each in findings(tmp_path)} == ({0, 1, 2, 3} if what == "base" else {2, 3})


@pytest.mark.parametrize("finder", ["load", "update", "verify"])
def test_damage_that_a_reader_finds_is_healed_before_the_publishers_checks_come_to_it(tmp_path, finder):
    learner = Learner({f"layer{number}": (1 << 20,) for number in range(12)})
    finders = {
        "load": lambda: rlstash.open(tmp_path).load(),
        "update": lambda: rlstash.follow(tmp_path).update(learner.blank()),
    }
    with rlstash.Run(tmp_path) as run:
        learner.publish(run, 0)
        pack, offset = place_of(tmp_path, 0, "layer11")
        flip(pack, offset)
        learner.publish(run, 1)
        if finder == "verify":
            assert findings(tmp_path)
        else:
            with pytest.raises(rlstash.CorruptCheckpoint, match="layer11"):
                finders[finder]()
        with pytest.warns(rlstash.DamageWarning, match=pack.name):
            learner.publish(run, 2)
    assert_same_bits(rlstash.open(tmp_path).load(), learner.cast())
    assert not [name for name in files(tmp_path) if name.startswith("rlstash-damaged")]


def test_a_copy_that_has_gone_bad_in_memory_is_not_built_on(tmp_path):
    learner = Learner()
    with rlstash.Run(tmp_path) as run:
        learner.publish(run, 0)
        run._manager.writer._packer.last.published.copies["wide", 0].data[7] ^= 1
        learner.publish(run, 1)
    assert_same_bits(rlstash.open(tmp_path).load(), learner.cast())


def test_a_restarted_learner_may_go_back(tmp_path):
    learner = Learner()
    with rlstash.Run(tmp_path) as run:
        learner.publish(run, *range(6))
    with rlstash.Run(tmp_path) as run:
        learner.publish(run, 3, 4)
    assert steps_of(tmp_path) == [0, 1, 2, 3, 4]
    assert_same_bits(rlstash.open(tmp_path).load(), learner.cast())


@pytest.mark.parametrize("keep", [None, rlstash.Keep(last=1, every=2), rlstash.Keep(last=2)])
def test_going_back_loses_no_milestone_and_leaves_nothing_else_behind(tmp_path, keep):
    learner = Learner()
    with rlstash.Run(tmp_path, keep=keep) as run:
        learner.publish(run, 0, 1, 2)
        milestone = learner.cast()
        learner.publish(run, 3)
    with rlstash.Run(tmp_path, keep=keep) as run:
        learner.publish(run, 0, 4)
    assert steps_of(tmp_path) == [0, 4]
    assert findings(tmp_path) == []
    if keep == rlstash.Keep(last=2):
        assert disk(tmp_path) < 1.1 * learner.nbytes
    else:
        with pytest.warns(rlstash.StashWarning, match="before the run went back"):
            assert_same_bits(rlstash.open(tmp_path, 2).load(), milestone)


def test_it_never_pushes_out_the_state_of_training(tmp_path):
    weights = {"w": np.ones(3)}
    with rlstash.Run(tmp_path / "saved") as run:
        run.publish(0, weights)
        run.save(5, weights)
        with pytest.raises(ValueError, match="a run of their own"):
            run.publish(6, weights)
    with pytest.raises(ValueError, match="a run of their own"):
        rlstash.Run(tmp_path / "saved").publish(1, weights)
    assert steps_of(tmp_path / "saved") == [0, 5]
    with rlstash.Run(tmp_path / "looping") as run, pytest.raises(ValueError, match="a run of their own"):
        [run.publish(step, weights) for step in run.steps(weights, 3, every=2)]


def test_training_can_go_on_from_it(tmp_path):
    learner = Learner()
    with rlstash.Run(tmp_path) as run:
        learner.publish(run, 0, 1, 2)
    with rlstash.Run(tmp_path, global_rng=False, keep=rlstash.Keep(last=1)) as run:
        state, start = run.resume(learner.blank())
        run.save(start, state)
    assert_same_bits(rlstash.open(tmp_path, 3).load(), learner.cast())


def test_arrays_may_come_go_and_change_their_shape_or_dtype(tmp_path):
    base = np.random.default_rng(0).standard_normal(6000, np.float32)
    nudged = np.where(np.arange(6000) % 500, base, np.float32(1))
    states = [
        {"a": base, "b": base.astype("f2")},
        {"b": nudged.astype("f2"), "a": nudged.reshape(60, 100).T},
        {"a": base.view("i2"), "c": np.zeros(6000, "f4")},
        {"a": base[:5000], "c": nudged - base, "x/y": base, "x": {"y": nudged}},
        {"a": np.zeros(5000, "f4"), "c": np.zeros(6000, "f4"), "x/y": nudged, "x": {"y": base}},
        {"a": np.zeros((0, 3)), "c": np.array(1j), "d": np.ones(2000, "i2,i1")},
    ]
    with rlstash.Run(tmp_path) as run:
        for step, state in enumerate(itertools.chain(states, states[::-1])):
            run.publish(step, state)
            np.testing.assert_equal(rlstash.open(run).load(), state)


def test_only_floats_are_cast(tmp_path):
    weights = {"f8": np.linspace(0, 1, 9), "f2": np.arange(9, dtype="f2"), "count": np.arange(9), "rate": 0.1}
    weights["strided"] = np.linspace(0, 1, 600_000, dtype="f4").reshape(600, 1000)[::2].T
    with rlstash.Run(tmp_path) as run:
        run.publish(0, weights, dtype=BFLOAT16)
    loaded = rlstash.open(tmp_path).load()
    assert loaded.pop("rate") == 0.1
    expected = {name: weights[name].astype(BFLOAT16) for name in ("f8", "f2", "strided")}
    assert_same_bits(loaded, expected | {"count": weights["count"]})


def test_a_cast_that_overflows_is_refused_but_an_infinity_is_kept(tmp_path):
    with rlstash.Run(tmp_path) as run:
        run.publish(0, {"mask": np.array([-np.inf, 1])}, dtype="float16")
        with pytest.raises(rlstash.UnsupportedState, match=r"'mask'.*too large for float16"):
            run.publish(1, {"mask": np.array([-np.inf, 1e5])}, dtype="float16")
    assert rlstash.open(tmp_path).load("mask").tolist() == [-np.inf, 1]


@pytest.mark.parametrize("dtype", ["bf16", "int8", np.int32, 16])
def test_a_dtype_that_is_no_float_is_refused(tmp_path, dtype):
    with pytest.raises(ValueError, match="'bfloat16', 'float16'"):
        rlstash.Run(tmp_path).publish(0, {"w": np.ones(3)}, dtype=dtype)


def test_it_takes_what_a_pool_takes(tmp_path):
    with rlstash.Run(tmp_path / "training", config={"seed": 1}) as run:
        run.save(0, {"model": {"weight": np.ones((2, 2), "f4")}, "optim": {"moment": np.ones(2)}})
    with rlstash.Run(tmp_path / "out") as run:
        run.publish(0, tmp_path / "training", dtype="float16")
        assert_same_bits(rlstash.open(run).load(), {"weight": np.ones((2, 2), "f2")})
        assert rlstash.open(run).config == {"seed": 1}
        with pytest.raises(TypeError, match="A policy is"):
            run.publish(1, lambda obs: 0)


def test_closing_frees_the_copy(tmp_path):
    run = rlstash.Run(tmp_path)
    Learner().publish(run, 0, 1)
    copy = weakref.ref(run._manager.writer._packer.last.published.copies["wide", 0])
    gc.disable()
    try:
        run.close()
        assert copy() is None
    finally:
        gc.enable()
