"""Time to durable beside pickle with an fsync, where the cost is per file and per leaf and not per byte."""

import pickle

import numpy as np

import common
from common import Row
from saves import race, write_limit

DTYPES = ["f4", "f4", "f8", "f2", "i8", "i4", "u1"]


def beside_pickle(folder, figure, state, change, rounds, target, replace=False, note=""):
    def save_pickle(place):
        with open(place / "state", "wb") as file:
            pickle.dump(state, file, protocol=5)

    folder = folder / str(len(list(folder.iterdir())))
    _, durable, _ = race(folder, {"rlstash": state}, {"pickle 5": save_pickle}, change, rounds, replace)
    return Row(figure, "ms", durable["rlstash"], "pickle 5", durable["pickle 5"], target, note)


def small_durable(folder):
    state = common.small()
    contest = state, lambda: common.train(state), 60
    yield beside_pickle(folder, "small: time to durable", *contest, 2, note=write_limit(folder, 1_700_000))
    yield beside_pickle(folder, "small: that, and deleting the previous one", *contest, None, replace=True)


def unequal_leaves(count):
    """Arrays of up to three axes and 216 numbers, of six dtypes."""
    rng = np.random.default_rng(0)
    shapes = [rng.integers(1, 7, rng.integers(1, 4)) for _ in range(count)]
    return [(100 * rng.random(shape)).astype(rng.choice(DTYPES)) for shape in shapes]


def nested(leaves):
    """Agents of 25 layers of 4 arrays."""
    state = {}
    for index, leaf in enumerate(leaves):
        layers = state.setdefault(f"agent{index // 100}", {})
        layers.setdefault(f"layer{index // 4 % 25}", {})["wbmv"[index % 4]] = leaf
    return state


def changing(leaves):
    def change():
        for leaf in leaves:
            leaf += 1

    return change


def leaves_durable(folder):
    for count, rounds in (10_000, 15), (100_000, 3):
        state = common.weights([(16,)] * count)
        figure = f"{count:,} small leaves: time to durable"
        yield beside_pickle(folder, figure, state, changing(state.values()), rounds, 3)
    leaves = unequal_leaves(10_000)
    for figure, changed in ("all", leaves), ("1%", leaves[::100]):
        figure = f"10,000 unequal leaves in nested dicts, {figure} changed: time to durable"
        yield beside_pickle(folder, figure, nested(leaves), changing(changed), 15, 3)
