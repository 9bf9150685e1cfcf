"""Small jobs without a framework, for tests of another number of ranks."""

import random
import re
import warnings
from types import SimpleNamespace

import numpy as np

import rlstash
from jobs import forked


class Env:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.walls = np.ones((3, 3))
        self.position = 0.0
        self.clock = 0

    def reset(self):
        self.clock = 0

    def step(self, action):
        self.clock += 1
        self.position += self.rng.normal()
        return np.full(4, self.position)


class Rows:
    """A buffer that has none of the usual names."""

    def __init__(self):
        self.seen = np.zeros((50, 4))
        self.paid = np.zeros(50)  # the same on all ranks
        self.n = 0

    def write(self, obs):
        self.seen[self.n] = obs
        self.paid[self.n] = 1
        self.n += 1


class Agent:
    def __init__(self, rank, size):
        self.w = np.zeros((4, 2))
        self.updates = 0
        self.world_size = size
        self.simulator = Env(rank)
        self.last = np.full(4, float(rank))
        self.kept = Rows()

    def train(self):
        self.last = self.simulator.step(0)
        self.kept.write(self.last)
        self.w += 1
        self.updates += 1


class WithOwnMethods(Agent):
    def state_dict(self):
        return {"w": self.w, "updates": self.updates, "last": self.last}

    def load_state_dict(self, state):
        vars(self).update(state)


def told_by(work):
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        result = work()
    assert all(each.category is rlstash.InexactWarning for each in told), told
    return result, [str(each.message) for each in told]


def named(message, words):
    """Return the paths in the sentence that has these words."""
    sentence = re.search(rf"{words}[^:]*: (.*?)\.( |$)", message.partition(" was saved by ")[2])
    return set(re.findall(r"'([^']*)'", sentence[1])) if sentence else set()


def job(size, work):
    return forked(lambda group: work(group, group.rank, size), size)


def stepped(folder, size, stop, build, turn, **options):
    """Return each rank's state, first step and warnings."""

    def work(group, rank, size):
        random.seed(0)
        np.random.seed(rank)
        state = build(rank, size)
        steps = []
        with rlstash.Run(folder, ranks=group) as run:
            for step in run.steps(state, stop, **options):
                turn(state, rank)
                steps.append(step)
        return SimpleNamespace(state=state, steps=steps, draws=(random.random(), np.random.rand()))

    results = job(size, lambda *arguments: told_by(lambda: work(*arguments)))
    return [SimpleNamespace(**vars(result), told=told) for result, told in results]


def regrouped(folder, before, now, build, turn):
    """Train for 5 steps, and resume with no step left. Return both jobs' results, and the one warning."""
    saved = stepped(folder, before, 5, build, turn)
    resumed = stepped(folder, now, 5, build, turn)
    (message,) = resumed[0].told
    assert [each.told for each in resumed] == [[message]] * now
    assert f"saved by {before} rank" in message
    assert f"goes on with {now}" in message
    return saved, resumed, message


def train_agent(state, rank):
    state["agent"].train()
    state["frames"] += 10
    random.random()
    np.random.rand()


def with_agent(cls):
    return lambda rank, size: {"agent": cls(rank, size), "frames": 0}
