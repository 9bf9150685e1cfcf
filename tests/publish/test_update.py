"""What an actor reads to keep up, and what ends up in its target."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import rlstash
from publishing import BFLOAT16, Learner, assert_same_bits, link_of, pack_reads
from rlstash.store.linking import MERGE_EVERY
from rlstash.weights import updating
from runs import flip, manifest_of, place_of


@pytest.fixture(autouse=True)
def several_batches(monkeypatch):
    monkeypatch.setattr(updating, "_BATCH_ELEMENTS", 100)


@pytest.mark.parametrize("every", [1, 3, MERGE_EVERY])
def test_an_actor_reads_only_the_links_also_past_merges_and_fresh_bases(tmp_path, every):
    learner = Learner({"wide": (300, 400)})
    target, follower = learner.blank(), rlstash.follow(tmp_path)
    with rlstash.Run(tmp_path, keep=rlstash.Keep(last=1)) as run:
        learner.publish(run, 0)
        first_base, _ = place_of(tmp_path, 0, "wide")
        follower.update(target)
        for step in range(every, 70, every):
            learner.publish(run, *range(step - every + 1, step + 1), rate=3e-4)
            with pack_reads() as sizes:
                assert follower.update(target).step == step
            assert 0 < sum(sizes) < every * learner.nbytes / 25
            assert_same_bits(target, learner.cast())
    assert not first_base.exists()


def test_with_nothing_new_it_gives_none_and_reads_nothing(tmp_path):
    learner, follower = Learner(), rlstash.follow(tmp_path / "run")
    target = learner.blank()
    assert follower.update(target) is None
    learner.publish(rlstash.Run(tmp_path / "run"), 0)
    checkpoint = follower.update(target)
    with pack_reads() as sizes:
        assert follower.update(target) is None
        assert follower.update(dict(target)) is None
    assert sizes == []
    assert checkpoint == rlstash.open(tmp_path / "run")


def test_each_target_and_part_is_brought_up_to_date(tmp_path):
    weights = {"actor": {"w": np.ones(3)}, "critic": {"w": np.full(3, 2.0)}}
    with rlstash.Run(tmp_path) as run:
        run.publish(0, weights)
    follower, one, other = rlstash.follow(tmp_path), {"w": np.zeros(3)}, {"w": np.zeros(3)}
    assert follower.poll().step == 0
    with pytest.raises(rlstash.StateMismatch, match="Choose one"):
        follower.update(one)
    for target, part in (one, "actor"), (other, "critic"), (one, "critic"), (one, "actor"):
        assert follower.update(target, part).step == 0
        assert_same_bits(target, weights[part])
        assert follower.update(target, part) is None


def test_on_an_ordinary_run_it_finds_the_model_and_reads_only_what_differs(tmp_path):
    learner, follower = Learner(), rlstash.follow(tmp_path)
    target = learner.blank(np.float32)
    with rlstash.Run(tmp_path) as run:
        for step in range(3):
            run.save(step, {"model": learner.step(only=["narrow"]), "replay": learner.rng.random(100_000)})
            run.flush()
            with pack_reads() as sizes:
                assert follower.update(target).step == step
            assert_same_bits(target, learner.weights)
            assert step == 0 or sum(sizes) < 1.2 * learner.weights["narrow"].nbytes


def test_a_named_follower_goes_to_the_newest_too(tmp_path):
    learner = Learner()
    learner.publish(rlstash.Run(tmp_path), 0, 1, 2)
    target = learner.blank()
    assert rlstash.follow(tmp_path, name="actor").update(target).step == 2
    assert_same_bits(target, learner.cast())


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_target_of_another_dtype_gets_the_cast_and_costs_no_more(tmp_path, dtype):
    learner, follower = Learner(), rlstash.follow(tmp_path)
    target = learner.blank(dtype)
    with rlstash.Run(tmp_path) as run:
        for step in range(3):
            learner.publish(run, step)
            with pack_reads() as sizes:
                follower.update(target)
            assert_same_bits(target, {name: value.astype(dtype) for name, value in learner.cast().items()})
    assert sum(sizes) < learner.nbytes / 50


def test_after_damage_the_target_is_untouched_and_the_next_publish_reaches_it(tmp_path):
    learner, follower = Learner(), rlstash.follow(tmp_path)
    target = learner.blank()
    with rlstash.Run(tmp_path) as run:
        learner.publish(run, 0, 1)
        follower.update(target)
        before = learner.cast()
        learner.publish(run, 2)
        pack, offset = link_of(tmp_path, 2)
        flip(pack, offset + 9)
        for _ in range(2):
            with pytest.raises(rlstash.CorruptCheckpoint, match=f"'wide' is damaged: packs/{pack.name}"):
                follower.update(target)
            assert_same_bits(target, before)
        with pytest.warns(rlstash.DamageWarning):
            learner.publish(run, 3)
    assert follower.update(target).step == 3
    assert_same_bits(target, learner.cast())


def test_a_copy_that_has_gone_bad_in_memory_is_noticed(tmp_path):
    learner, follower = Learner(), rlstash.follow(tmp_path)
    target = learner.blank()
    with rlstash.Run(tmp_path) as run:
        learner.publish(run, 0)
        follower.update(target)
        follower._updater._shadows._by_rank[0]["wide", 0].data[7] ^= 1
        learner.publish(run, 1)
    follower.update(target)
    assert_same_bits(target, learner.cast())


@pytest.mark.parametrize("last", [np.ones(4, "f4"), np.full(3, 1e9, "f4")], ids=["shape", "range"])
def test_weights_that_do_not_fit_leave_the_target_untouched(tmp_path, last):
    with rlstash.Run(tmp_path) as run:
        run.publish(0, {"first": np.ones(300, "f4"), "middle": last, "last": np.ones(300, "f4")})
    target = {"first": np.zeros(300, "f2"), "middle": np.zeros(3, "f2"), "last": np.zeros(300, "f2")}
    with pytest.raises(rlstash.StateMismatch, match="'middle'"):
        rlstash.follow(tmp_path).update(target)
    assert not any(value.any() for value in target.values())


def test_a_target_that_fails_midway_is_said_to_be_a_mixture_and_is_filled_again(tmp_path):
    class Engine:
        weights, is_busy = np.zeros(3), True

        def get_weights(self):
            return self.weights

        def set_weights(self, weights):
            if self.is_busy:
                raise RuntimeError("busy")
            self.weights = weights

    with rlstash.Run(tmp_path) as run:
        run.publish(0, {"head": np.ones(2), "engine": np.ones(3)})
    follower, target = rlstash.follow(tmp_path), SimpleNamespace(head=np.zeros(2), engine=Engine())
    with pytest.raises(RuntimeError, match="some old weights and some new"):
        follower.update(target)
    target.engine.is_busy = False
    assert follower.update(target).step == 0
    assert target.engine.weights.tolist() == [1, 1, 1]


def test_a_table_gains_and_loses_keys(tmp_path):
    follower, table = rlstash.follow(tmp_path / "out"), {}
    with rlstash.Run(tmp_path / "out") as run:
        for step, values in enumerate([{(0, 1): 0.5, (1, 1): 2.0}, {(1, 1): 3.0, (2, 2): 1.0}]):
            run.publish(step, values)
            run.flush()
            assert follower.update(table).step == step
            assert table == values
            assert follower.update(table) is None
    with rlstash.Run(tmp_path / "run") as run:
        run.save(0, {"q": {1: 2.0}, "episodes": 3})
    with pytest.raises(rlstash.StateMismatch, match="part="):
        rlstash.follow(tmp_path / "run").update(table)
    rlstash.follow(tmp_path / "run").update(table, "q")
    assert table == {1: 2.0}


@pytest.mark.parametrize("target", [None, "runs/x", len])
def test_what_is_no_model_is_refused(tmp_path, target):
    Learner().publish(rlstash.Run(tmp_path), 0)
    with pytest.raises(TypeError):
        rlstash.follow(tmp_path).update(target)


def test_through_a_bucket(s3):
    learner = Learner()
    target = learner.blank()
    with rlstash.Run(s3, keep=rlstash.Keep(last=1)) as run, rlstash.follow(s3) as follower:
        for step in range(MERGE_EVERY + 3):
            learner.publish(run, step)
            assert follower.update(target).step == step
            assert_same_bits(target, learner.cast())
    assert rlstash.open(s3).load("wide").dtype == BFLOAT16
    assert_same_bits(rlstash.open(s3).load(), learner.cast())


def test_a_restarted_named_actor_gets_the_weights_that_it_had(tmp_path):
    learner = Learner()
    learner.publish(rlstash.Run(tmp_path), 0, 1)
    for _ in range(2):
        with rlstash.follow(tmp_path, name="actor") as follower:
            target = learner.blank()
            assert follower.update(target).step == 1
            assert follower.update(target) is None
            assert follower.poll() is None
        assert_same_bits(target, learner.cast())


@pytest.mark.parametrize("steps_anew", [1, 3], ids=["fewer", "as many"])
def test_it_follows_a_rewind_and_a_run_that_is_made_anew(tmp_path, steps_anew):
    location, learner = tmp_path / "run", Learner()
    follower, target = rlstash.follow(location), learner.blank()
    with rlstash.Run(location) as run:
        learner.publish(run, 0, 1, 2)
        assert follower.update(target).step == 2
    os.utime(manifest_of(location, 2), (0, 0))  # so that the test does not rest on the clock
    assert follower.update(target).step == 2
    shutil.rmtree(location)
    with rlstash.Run(location) as run:
        learner.publish(run, *range(steps_anew))
        assert follower.update(target).step == steps_anew - 1
        assert_same_bits(target, learner.cast())
        learner.publish(run, 5)
        assert follower.update(target).step == 5
        run.rewind(0)
        assert follower.update(target).step == 0
        assert_same_bits(target, rlstash.open(location, 0).load())


def test_a_checkpoint_that_is_deleted_under_it_gives_way_to_the_next(tmp_path, monkeypatch):
    learner, fill = Learner(), updating._fill

    def overtaken(*arguments):
        monkeypatch.setattr(updating, "_fill", fill)
        for hold in tmp_path.glob("control/*.hold"):
            hold.unlink()
        learner.publish(run, 1, rate=1)
        return fill(*arguments)

    with rlstash.Run(tmp_path, keep=rlstash.Keep(last=1)) as run:
        learner.publish(run, 0)
        monkeypatch.setattr(updating, "_fill", overtaken)
        target = learner.blank()
        assert rlstash.follow(tmp_path).update(target).step == 1
    assert_same_bits(target, learner.cast())


def test_threads_may_share_a_follower(tmp_path):
    learner, follower = Learner(), rlstash.follow(tmp_path)
    targets = [learner.blank() for _ in range(3)]
    with rlstash.Run(tmp_path) as run, ThreadPoolExecutor(3) as threads:
        for step in range(10):
            learner.publish(run, step)
            assert [each.step for each in threads.map(follower.update, targets)] == [step] * 3
            for target in targets:
                assert_same_bits(target, learner.cast())


class Tabular:
    def __init__(self, q):
        self.q = q


class WithMethods(Tabular):
    def get_weights(self):
        return dict(self.q)

    def set_weights(self, q):
        self.q = q


@pytest.mark.parametrize(
    "holder", [Tabular, WithMethods, lambda q: Tabular({"table": q, "w": np.ones(2)})], ids=["bare", "methods", "mixed"]
)
def test_a_table_inside_an_agent_gains_and_loses_keys_too(tmp_path, holder):
    follower, actor = rlstash.follow(tmp_path), holder({})
    with rlstash.Run(tmp_path) as run:
        for step, values in enumerate([{(0, 1): 0.5, (1, 1): 2.0}, {(1, 1): 3.0, (2, 2): 1.0}, {}]):
            run.publish(step, holder(values))
            run.flush()
            assert follower.update(actor).step == step
            np.testing.assert_equal(actor.q, holder(values).q)


def test_weights_by_the_number_of_an_agent_are_filled_in_place(tmp_path):
    with rlstash.Run(tmp_path) as run:
        run.publish(0, {0: {"w": np.ones(2)}, 1: {"w": np.full(2, 2.0)}}, dtype="bfloat16")
    arrays = np.zeros((2, 2))
    rlstash.follow(tmp_path).update({0: {"w": arrays[0]}, 1: {"w": arrays[1]}})
    assert arrays.tolist() == [[1, 1], [2, 2]]


def test_each_list_of_numbers_is_a_target_of_its_own(tmp_path):
    with rlstash.Run(tmp_path) as run:
        run.publish(0, [0.25, 0.75])
    follower, targets = rlstash.follow(tmp_path), [[0.0, 0.0], [0.0, 0.0]]
    for target in targets:
        follower.update(target)
    assert targets == [[0.25, 0.75]] * 2
