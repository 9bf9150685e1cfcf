"""`steps` in a `zip` with a generator of batches."""

import itertools

import pytest

import rlstash


def batches(state):
    while True:
        state["made"] += 1
        yield state["made"]


def test_batches_before_the_steps_are_named(tmp_path):
    state = {"made": 0}
    steps = rlstash.Run(tmp_path).steps(state, 3, every=1)
    with pytest.warns(rlstash.InexactWarning, match="Put the steps first"):
        list(zip(batches(state), steps, strict=False))


def test_with_the_steps_first_no_batch_is_lost(tmp_path):
    seen = []
    for stop in 2, 4:
        state = {"made": 0}
        steps = rlstash.Run(tmp_path).steps(state, stop, every=1)
        seen += [batch for _, _, batch in zip(itertools.count(), steps, batches(state), strict=False)]
    assert seen == [1, 2, 3, 4]
