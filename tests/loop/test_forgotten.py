"""`steps` names what its loop carries outside the state, and nothing else."""

import re
import runpy
import time
from collections import Counter, deque, namedtuple
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import pytest

from rlstash import InexactWarning, Run
from rlstash.run import clocks

Train = namedtuple("Train", "params")
episodes = 0


def end_episode():
    global episodes
    episodes += 1


def test_a_carried_variable_of_any_type_is_named_once(tmp_path):
    def train():
        train_state, name, alpha, mirrored, rng = Train(np.zeros(2)), "a", 1.0, 0, np.random.default_rng(0)
        state = SimpleNamespace(alpha=alpha, mirrored=mirrored)
        for _ in Run(tmp_path).steps(state, 6, every=2):
            train_state, name, alpha = Train(train_state.params + rng.random()), name + "a", alpha / 2
            state.mirrored = mirrored = mirrored + 1
            end_episode()

    with pytest.warns(InexactWarning) as caught:
        train()
    (warning,) = caught
    assert "changes 'alpha', 'mirrored', 'name', 'train_state', 'episodes', 'rng' and" in str(warning.message)


def test_temporaries_clocks_and_what_a_resume_brings_back_are_not_named(tmp_path):
    def train(location, stop):
        state = SimpleNamespace(count=0, obs=np.zeros(2), rng=np.random.default_rng(0))
        obs, rng, loss, last_log, seen = state.obs, state.rng, None, time.time(), []
        steps = Run(location).steps(state, stop, every=1)
        count = state.count
        for step in steps:
            loss = rng.random()
            obs = state.obs = obs + loss
            state.count = count = count + 1
            last_log = max(last_log, time.time())
            seen.append(step)
        return obs.tolist(), count, loss

    train(tmp_path / "resumed", 3)
    assert train(tmp_path / "resumed", 6) == train(tmp_path / "unbroken", 6)


def test_a_count_from_a_constant_and_a_result_of_some_turns_are_named(tmp_path):
    def train():
        best, began, nanoseconds = None, datetime.now(), time.time_ns()
        steps = Run(tmp_path).steps({}, 3)
        count = 0
        for step in steps:
            count += step
            began, nanoseconds = max(began, datetime.now()), max(nanoseconds, time.time_ns())
            if step == 1:
                best = step
        return best

    with pytest.warns(InexactWarning, match="changes 'best', 'count' and carries"):
        train()


class Storage:
    def __init__(self):
        self.rows, self.count = np.zeros(100), 0

    def add(self, value):
        self.rows[self.count] = value
        self.count += 1


def test_what_changes_in_place_is_named_unless_each_step_sets_it_anew(tmp_path):
    import gymnasium

    def train():
        env, eval_env = gymnasium.make("CartPole-v1"), gymnasium.make("CartPole-v1")
        env.reset(seed=0)
        eval_env.reset(seed=0)
        replay, rollout, recent = Storage(), Storage(), deque(maxlen=10)
        visits, totals, rewards = Counter(), np.zeros(2), np.zeros(2)
        for step in Run(tmp_path).steps({}, 3, every=1):
            if step == 0:
                late = 0
            late += 1
            env.step(0)
            eval_env.reset(seed=1)
            eval_env.step(step % 2)
            rollout.count = 0
            rollout.add(step)
            replay.add(step)
            recent.append(step)
            visits[step] += 1
            totals[0] += 1
            rewards[0] = step + 1

    with pytest.warns(InexactWarning) as caught:
        train()
    names = [re.findall(r"'(\w+)'", str(each.message).partition(" and carries")[0]) for each in caught]
    assert list(map(sorted, names)) == [["env", "late", "totals", "visits"], ["recent", "replay"]]


def test_a_fraction_is_no_clock_reading_on_a_machine_that_has_just_started(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: 20.123456)
        is_clock_reading = runpy.run_path(clocks.__file__)["is_clock_reading"]
    assert is_clock_reading(19.123456)
    assert not is_clock_reading(0.123456)


def test_a_trainer_that_adds_into_its_state_is_not_named(tmp_path):
    class Trainer:
        def __init__(self):
            self.rng, self.table = np.random.default_rng(0), np.zeros((2, 2))
            self.state = SimpleNamespace(count=0, table=self.table, rng=self.rng)

        def train(self, location, stop):
            row = self.table[1]
            for _ in Run(location).steps(self.state, stop, every=1):
                self.state.count += 1
                self.table[0] += self.rng.random()
                row[0] += 1
            return self.state.count, self.table.tolist()

    Trainer().train(tmp_path / "resumed", 3)
    assert Trainer().train(tmp_path / "resumed", 6) == Trainer().train(tmp_path / "unbroken", 6)
