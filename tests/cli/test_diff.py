import math
import pickle
import random
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import rlstash
from rlstash.store.stored import StoredCheckpoint


def save(*states):
    with rlstash.Run("run", global_rng=False) as run:
        for step, state in enumerate(states):
            run.save(step, state)


def test_what_is_added_removed_and_changed(cli):
    save(
        {"w": np.array([3.0, 4.0]), "grown": np.ones(2), "gone": 1, "same": np.array([math.nan]), "lr": 0.1},
        {"w": np.array([3.0, 3.5]), "grown": np.ones(3), "new": "x", "same": np.array([math.nan]), "lr": 0.2},
    )
    found = cli.json("diff", "run@0", "run@1", exit=1)
    assert found["added"] == [{"change": "added", "path": "new", "new": "'x'"}]
    assert found["removed"] == [{"change": "removed", "path": "gone", "old": "1"}]
    amounts = {"elements": 2, "differing": 1, "max_abs": 0.5, "relative": 0.1}
    assert amounts.items() <= found["changed"][0].items()
    assert [" ".join(row) for row in cli("diff", "run@0", "run@1", exit=1).rows] == [
        "changed w float64 (2,), 1 of 2 differ, by at most 0.5, 10% in norm",
        "changed grown float64 (2,) -> float64 (3,)",
        "removed gone 1",
        "changed lr 0.1 -> 0.2",
        "added new 'x'",
        "1 added, 1 removed, 3 changed, 1 the same.",
    ]
    assert cli("diff", "run@0", "run@0").out == "Identical: 5 values, bit for bit.\n"
    assert cli.json("diff", "run@0", "run@1", "--part", "same")["unchanged"] == 1


def advanced(generator):
    generator.random()
    return generator


@pytest.mark.parametrize(
    ("one", "other", "says"),
    [
        (np.array([0.0]), np.array([-0.0]), "1 of 1 differ"),
        (np.array([1.0]), np.array([math.nan]), "1 of 1 differ, with NaN among them"),
        (np.array([1], np.uint8), np.array([0], np.uint8), "by at most 1,"),
        (np.array([2**62]), np.array([2**62 + 1]), "1 of 1 differ"),
        (np.ones(2, np.float32), np.ones(2), "float32 (2,) -> float64 (2,), 0 of 2 differ"),
        (np.ones(2, ml_dtypes.bfloat16), np.full(2, 3, ml_dtypes.bfloat16), "by at most 2,"),
        (np.array(1j), np.array(2j), "by at most 1,"),
        (np.array([True]), np.array([False]), "1 of 1 differ"),
        (np.array(["abc", "b"]), np.array(["abd", "b"]), "1 of 2 differ"),
        (np.array([(1, 2.0)], "i1,f8"), np.array([(1, 3.0)], "i1,f8"), "1 of 1 differ"),
        (np.array([{"a": 1}]), np.array([{"a": 2}]), "x/0/a  1 -> 2"),
        (np.float32("nan"), np.float32(1), "nan -> 1.0"),
        (np.float32(1), 1.0, "float32 1.0 -> float 1.0"),
        (1, True, "1 -> True"),
        (None, np.ones(1), "None -> float64 (1,)"),
        ([], [1], "added"),
        (deque([1, 2]), deque([1]), "removed"),
        ({1}, {2}, "[1] -> [2]"),
        (SimpleNamespace(a=1), SimpleNamespace(a=2), "x/a  1 -> 2"),
        (np.random.default_rng(0), advanced(np.random.default_rng(0)), "x/state/state"),
        (random.Random(0), advanced(random.Random(0)), "changed"),
    ],
)
def test_every_kind_of_value(cli, one, other, says):
    save({"x": one}, {"x": other})
    assert says in cli("diff", "run@0", "run@1", exit=1).out
    cli.json("diff", "run@1", "run@0", exit=1)
    cli("diff", "run@1", "run@1")


def test_a_part_against_another_tools_file(cli):
    save({"agent": {"w": np.arange(3.0)}, "other": 1})
    Path("old.pkl").write_bytes(pickle.dumps({"policy": {"w": np.arange(3.0)}}))
    cli("diff", "old.pkl", "run", "--part", "policy", "--part", "agent")
    cli("diff", "old.pkl", "run", exit=1)
    assert "no part 'agent'" in cli.error("diff", "old.pkl", "run", "--part", "agent")


@pytest.mark.parametrize("order", "CF")
def test_a_change_in_the_last_block_of_a_large_array(cli, order):
    frames = np.zeros((3000, 3000), np.float32, order)
    with rlstash.Run("run") as run:
        run.save(0, {"replay": SimpleNamespace(frames=frames)})
        frames[-1, -2] = 7
        run.save(1, {"replay": SimpleNamespace(frames=frames)})
    (change,) = cli.json("diff", "run@0", "run@1", exit=1)["changed"]
    assert (change["path"], change["differing"], change["max_abs"]) == ("replay/frames", 1, 7)


def test_a_ring_is_compared_a_block_at_a_time_and_equals_itself_without_the_hint(cli, monkeypatch):
    state = {"obs": np.arange(9_000_000, dtype=np.float32).reshape(300, 3000, 10), "added": 0}
    with rlstash.Run("run", global_rng=False) as run:
        run.save(0, state)
        run.save(1, rlstash.ring(state, "obs", added="added", axis=1))
        state["obs"][7, 0, 3] += 2
        run.save(2, state)
    assert (
        cli("diff", "run@0", "run@1").out == cli("diff", "run@1", "run@0").out == "Identical: 2 values, bit for bit.\n"
    )

    sizes, fill = [], StoredCheckpoint.fill

    def counting_fill(checkpoint, requests):
        sizes.extend(array.nbytes for _, _, array in requests)
        fill(checkpoint, requests)

    monkeypatch.setattr(StoredCheckpoint, "fill", counting_fill)
    (change,) = cli.json("diff", "run@1", "run@2", exit=1)["changed"]
    assert (change["differing"], change["max_abs"]) == (1, 2)
    assert max(sizes) <= 4 << 20
