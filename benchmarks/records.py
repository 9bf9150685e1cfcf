"""Deques of transitions and Q-tables, beside pickle. CPU time is that of the whole process, background included."""

import gc
import os
import pickle
import shutil
import time
from collections import deque, namedtuple

import numpy as np

import common
import rlstash
from common import Row
from limits import in_new_process, megabytes_added

Transition = namedtuple("Transition", "obs action reward next_obs done")


class Player:
    """Episodes of about 100 steps. Each observation is the one before's `next_obs`, and the last is None."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.obs = self.observe()

    def observe(self):
        return self.rng.standard_normal(8, np.float32)

    def play(self, replay, steps):
        for _ in range(steps):
            done = self.rng.random() < 0.01
            next_obs = None if done else self.observe()
            replay.append(Transition(self.obs, int(self.rng.integers(4)), self.rng.random(), next_obs, done))
            self.obs = self.observe() if done else next_obs


def replay_state(rows):
    """Return a full state, a function that makes 1% of it new, and one that builds it as the script does."""
    player = Player()
    state = {"replay": deque(maxlen=rows), "obs": None}

    def change(steps=rows // 100):
        player.play(state["replay"], steps)
        state["obs"] = player.obs

    change(rows)
    return state, change, lambda: {"replay": deque(maxlen=rows), "obs": None}


def table_state(rows):
    rng = np.random.default_rng(0)
    keys = [(index % 100, index // 100 % 100, index // 10_000) for index in rng.permutation(rows).tolist()]
    state = {"q": dict(zip(keys, rng.random(rows).tolist(), strict=True))}

    def change():
        for index in rng.integers(rows, size=rows // 100):
            state["q"][keys[index]] += 0.1

    return state, change, lambda: {"q": {}}


def cpu_milliseconds(function):
    """What it returns is freed only afterwards."""
    gc.collect()
    start = time.process_time()
    result = function()  # noqa: F841
    return (time.process_time() - start) * 1e3


def contest(folder, state, change, fresh, rounds):
    """Return, for rlstash and pickle, the CPU to save, the CPU to restore, and the megabytes written."""
    saves, restores, written = ({"rlstash": [], "pickle": []} for _ in range(3))
    place = folder / "run"
    pickled = folder / "state.pkl"

    def save_pickle():
        with open(pickled, "wb") as file:
            pickle.dump(state, file, protocol=5)
        common.on_each([pickled], os.fsync)

    def load_pickle():
        with open(pickled, "rb") as file:
            return pickle.load(file)

    def resume():
        with rlstash.Run(place) as run:
            return run.resume(fresh())

    with rlstash.Run(place, keep=rlstash.Keep(last=2)) as run:
        run.save(0, state)
        run.flush()
        for step in range(1, rounds + 1):
            change()
            before = set(common.files(place))
            saves["rlstash"].append(cpu_milliseconds(lambda step=step: run.save(step, state) or run.flush()))
            saves["pickle"].append(cpu_milliseconds(save_pickle))
            written["rlstash"].append(sum(path.stat().st_size for path in set(common.files(place)) - before) / 1e6)
            written["pickle"].append(pickled.stat().st_size / 1e6)
    for _ in range(rounds):
        restores["rlstash"].append(cpu_milliseconds(resume))
        restores["pickle"].append(cpu_milliseconds(load_pickle))
    shutil.rmtree(place)
    return saves, restores, written


def beside_pickle(figure, unit, results, target):
    return Row(figure, unit, results["rlstash"], "pickle 5", results["pickle"], target)


def _memory(folder, rows):
    """Return the megabytes that two saves add, and those of the deque itself."""
    with rlstash.Run(folder / "warm") as run:  # the imports and threads that any save needs
        run.save(0, replay_state(1000)[0])
    made = []
    own = megabytes_added(lambda: made.extend(replay_state(rows)))
    state, change, _ = made

    def save_twice():
        with rlstash.Run(folder / str(rows), keep=rlstash.Keep(last=1)) as run:
            run.save(0, state)
            change()
            run.save(1, state)

    return megabytes_added(save_twice), own


def transitions(folder):
    for rows, rounds in (100_000, 9), (1_000_000, 3):
        saves, restores, written = contest(folder, *replay_state(rows), rounds)
        name = f"deque of {rows:,} transitions"
        yield beside_pickle(f"{name}: CPU to save", "ms", saves, 0.5)
        yield beside_pickle(f"{name}: CPU to restore", "ms", restores, 0.5)
        yield beside_pickle(f"{name}: written per save", "MB", written, 1 / 30)
        added, own = in_new_process(_memory, folder / f"memory {rows}", rows)
        yield Row(f"{name}: memory added by saves", "MB", [added], "itself", [own], 1)


def q_table(folder):
    for rows, rounds in (300_000, 9), (3_000_000, 3):
        saves, restores, _ = contest(folder, *table_state(rows), rounds)
        yield beside_pickle(f"Q-table of {rows:,} tuple keys: CPU to save", "ms", saves, 2)
        yield beside_pickle(f"Q-table of {rows:,} tuple keys: CPU to restore", "ms", restores, 2)
