"""The disk that milestones take under `Keep(drop=)`, against the raw bytes of what has to stay."""

from collections import deque

import numpy as np

import common
import kept
import rlstash
from common import Row, number

SAVES = 200
LAST, EVERY = 2, 10
TURNOVER = 10  # saves after which a buffer holds only new rows
WIDTH = 64


class Arrays:
    """Random floats in a preallocated buffer, which do not compress."""

    def __init__(self, rows):
        self.random = np.random.default_rng(0)
        self.data = self.random.standard_normal((rows, WIDTH), np.float32)
        self.new_rows, self.added = rows // TURNOVER, 0
        self.nbytes = self.data.nbytes

    def play(self):
        start = self.added % len(self.data)
        self.data[start : start + self.new_rows] = self.random.standard_normal((self.new_rows, WIDTH), np.float32)
        self.added += self.new_rows


class Floats:
    """Python's own floats in a deque."""

    def __init__(self, rows):
        self.random = np.random.default_rng(0)
        self.data = deque(self.random.random(rows).tolist(), rows)
        self.nbytes = 8 * rows

    def play(self):
        self.data += self.random.random(len(self.data) // TURNOVER).tolist()


def _disk(folder, buffer, weights, keep):
    with rlstash.Run(folder, keep=keep) as run:
        for step in range(1, SAVES + 1):
            buffer.play()
            common.train(weights)
            run.save(step, {"agent": weights, "replay": buffer.data})
    return common.size_of(folder) / 1e6


def drop(folder):
    """What is needed is the weights of every kept step, one buffer, and the rows that only the other last one has."""
    cases = {
        "a buffer of 2.6 MB": (Arrays(10_000), 10_000),
        "a buffer of 26 MB": (Arrays(100_000), 100_000),
        "a deque of 100,000 floats": (Floats(100_000), 10_000),
    }
    for index, (name, (buffer, parameters)) in enumerate(cases.items()):
        weights = common.weights([(parameters // 2,)] * 2)
        steps = SAVES // EVERY + LAST - 1
        needed = (steps * 4 * parameters + buffer.nbytes * (1 + (LAST - 1) / TURNOVER)) / 1e6
        whole = _disk(folder / f"whole{index}", buffer, weights, rlstash.Keep(last=LAST, every=EVERY))
        thin = _disk(folder / f"thin{index}", buffer, weights, rlstash.Keep(last=LAST, every=EVERY, drop=["replay"]))
        figure = f'`Keep(last={LAST}, every={EVERY}, drop=["replay"])`, {name}: disk after {SAVES} saves'
        yield Row(figure, "MB", [thin], "itself, the bytes needed", [needed], 2, f"without `drop` {number(whole)}")

    # Each old manifest says that it has lost the part, so only the new milestones have it to lose.
    keep = rlstash.Keep(last=LAST, every=EVERY, drop=["weights"])
    saves = {"a save under `Keep(last=2, every=10, drop=...)`": kept.saves(lambda count: keep)}
    yield from kept.kept(folder, saves, drop=["weights"], dropped=["weights"])
