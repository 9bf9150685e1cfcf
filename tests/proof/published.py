"""Weights whose publishes soon come to patches, to a merge and to a fresh base."""

from unittest import mock

import numpy as np

import rlstash

_ITEMS = 1024  # of two bytes: the smallest array that gets patches
_CHANGES = {"frozen": 0, "slow": 3, "fast": 40}  # in each step. Three steps of the last are too many to merge.
_NOISE = np.random.default_rng(0).integers(0, 1 << 16, (len(_CHANGES), _ITEMS), np.uint16)


def merging_often():
    return mock.patch("rlstash.store.publishing.MERGE_EVERY", 3)


def weights(serial):
    found = {"serial": serial}
    for values, (name, count) in zip(_NOISE.copy(), _CHANGES.items(), strict=True):
        for step in range(serial):
            rng = np.random.default_rng([step, count])
            values[rng.choice(_ITEMS, count, replace=False)] += rng.integers(1, 100, count, np.uint16)
        found[name] = values
    return found


def serial_in(found):
    """Return which weights these are, after checking all of them."""
    expected = weights(found["serial"])
    assert found.keys() == expected.keys()
    assert all(np.array_equal(found[name], expected[name]) for name in expected)
    return found["serial"]


def kinds_of_chain(location):
    """Name what the newest publish has come to."""
    kinds = set()
    for chain in rlstash.open(location)._reader.stored.body.contents.chains.values():
        if chain.merged:
            kinds.add("merged")
        elif chain.first:
            kinds.add("fresh base")
        if chain.links[chain.first :]:
            kinds.add("patched")
    return kinds
