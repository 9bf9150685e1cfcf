"""A ring whose rows lie along axis 1, beside one of the same size along axis 0."""

import statistics
from functools import partial

import numpy as np

import rlstash
from common import Row, milliseconds, number
from limits import megabytes_added
from saves import race

ENVS = 1024
WIDTH = 16


def _buffer(rows, axis):
    """A full buffer of noise, which does not compress."""
    shape = (ENVS, rows, WIDTH) if axis else (rows, ENVS, WIDTH)
    return {"obs": np.random.default_rng(0).random(shape, np.float32), "added": rows}


def _play(buffer, axis):
    by_row = np.moveaxis(buffer["obs"], axis, 0)
    count = len(by_row) // 100
    start = buffer["added"] % len(by_row)
    by_row[start : start + count] = np.random.default_rng(buffer["added"]).random((count, ENVS, WIDTH), np.float32)
    buffer["added"] += count


def _restore(folder, buffer):
    rlstash.open(folder).restore(buffer)


def _rows(folder, rows, rounds):
    name = f"`[{ENVS}, {rows}, {WIDTH}]` with `ring(axis=1)`"
    across = rlstash.ring(_buffer(rows, 1), "obs", added="added", axis=1)
    along = rlstash.ring(_buffer(rows, 0), "obs", added="added")

    def play():
        _play(across, 1)
        _play(along, 0)

    stall, _, written = race(folder, {"across": across, "along": along}, {}, play, rounds)
    shares = [1e8 * megabytes / across["obs"].nbytes for megabytes in written["across"]]
    note = f"mean {number(statistics.mean(shares))}"
    yield Row(f"{name}: most written by a save, of the buffer", "%", [max(shares)], target=3, note=note)
    yield Row(f"{name}: stall", "ms", stall["across"], "itself along axis 0", stall["along"])

    restore = partial(_restore, folder / "across", across)
    note = f"memory added: {number(megabytes_added(restore))} MB"
    ours, theirs = [], []
    for _ in range(7):
        ours.append(milliseconds(restore))
        theirs.append(milliseconds(partial(_restore, folder / "along", along)))
    yield Row(f"{name}: restore in place", "ms", ours, "itself along axis 0", theirs, note=note)


def axis(folder):
    yield from _rows(folder / "small", 1000, rounds=100)
    yield from _rows(folder / "large", 10_000, rounds=15)
