"""Small states, and states of many small arrays."""

import gc
import os

import numpy as np
import pytest

import rlstash
from rlstash.store import last_save, packing


def new_bytes(run):
    run.flush()
    return rlstash.open(run)._reader.stored.head.new_bytes


def test_only_the_changed_leaves_and_rows_of_a_small_state_are_written(tmp_path):
    rng = np.random.default_rng(0)
    leaves = {f"leaf{index}": rng.integers(256, size=16 + index % 300, dtype=np.uint8) for index in range(1500)}
    state = {"leaves": leaves, "table": rng.integers(256, size=(32, 8192), dtype=np.uint8)}
    with rlstash.Run(tmp_path, global_rng=False) as run:
        for step in range(4):
            changed = [leaves[f"leaf{index}"] for index in range(step, 1500, 100)]
            for array in (*changed, state["table"][step]):
                array += 1
            run.save(step, state)
            assert step == 0 or new_bytes(run) == sum(map(len, changed)) + 8192
    np.testing.assert_equal(rlstash.open(run).load(), state)


@pytest.mark.parametrize("size", [2_000, 20_000])
def test_arrays_that_shrink_are_compressed_after_many_that_do_not(tmp_path, size):
    rng = np.random.default_rng(0)
    half = 2_000_000 // size
    state = {f"a{index}": rng.integers(256 if index < half else 2, size=size, dtype="u1") for index in range(2 * half)}
    with rlstash.Run(tmp_path, global_rng=False) as run:
        run.save(0, state)
        assert new_bytes(run) < 2_900_000
    np.testing.assert_equal(rlstash.open(run).load(), state)


def test_a_small_saves_files_are_all_written_before_any_is_synced(tmp_path, monkeypatch):
    calls = []
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"weights": np.random.default_rng(0).random(1000)})
        run.flush()
        for name in "writev", "fsync":
            call = getattr(os, name)
            monkeypatch.setattr(os, name, lambda *args, name=name, call=call: calls.append(name) or call(*args))
        run.save(1, {"weights": np.random.default_rng(1).random(1000)})
    assert calls == ["writev"] * 2 + ["fsync"] * calls.count("fsync")


def test_a_saves_bookkeeping_is_freed_without_a_garbage_collection(tmp_path):
    def alive(kind):
        return sum(type(each) is kind for each in gc.get_objects())

    gc.collect()
    before = alive(packing.Save), alive(last_save.LastSave)
    gc.disable()
    try:
        with rlstash.Run(tmp_path) as run:
            for step in range(3):
                run.save(step, {"weights": np.full(1000, step)})
            run.flush()
            assert (alive(packing.Save), alive(last_save.LastSave)) == (before[0], before[1] + 1)
    finally:
        gc.enable()
