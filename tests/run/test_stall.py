"""What a save does, and does not do, while training waits."""

import weakref

import numpy as np
import pytest

import rlstash
from rlstash.store import saver


@pytest.mark.parametrize("size", [10, 2_000_000], ids=["copied whole", "staged"])
def test_a_save_frees_its_arrays_before_the_background_starts(tmp_path, monkeypatch, size):
    given, alive = [], []

    class Agent:
        def state_dict(self):
            weights = np.ones(size)
            given.append(weakref.ref(weights))
            return {"weights": weights}

        def load_state_dict(self, state):
            pass

    def spawn(task, spawn=saver.spawn):
        alive.extend(each() is not None for each in given)
        return spawn(task)

    monkeypatch.setattr(saver, "spawn", spawn)
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"agent": Agent()})
    assert alive == [False]
    assert rlstash.open(tmp_path).load("agent")["weights"].sum() == size
