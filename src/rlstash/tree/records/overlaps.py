"""Which arrays in columns share their memory, with each other or with the rest of the state."""

import operator
from typing import Any, NamedTuple

import numpy as np

from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.records.arrays import Waiting
from rlstash.tree.records.numbering import UNSEEN, Numbering

_MOST_VIEWS = 1000  # a save notes no more offsets than that
_BASE = operator.attrgetter("base")

Outside = list[tuple[ArrayAdapter, Any]]  # the arrays that are in no column


class Overlaps(NamedTuple):
    """Positions count through all the columns."""

    originals: np.ndarray  # for each array, the first that is just the same memory: as a rule, itself
    entangled: np.ndarray  # those that need nodes, which can say how one lies in another


def may_overlap(columns: list[Waiting], outside: Outside, in_columns: Numbering) -> bool:
    """The usual case needs no addresses, which are slow to get: each owns its memory, and nothing looks into it."""
    for column in columns:
        arrays = column.values.items
        if column.adapter.immutable:
            continue
        if type(arrays[0]) is not np.ndarray or set(map(type, map(_BASE, arrays))) != {type(None)}:
            return True
    owners = []
    for adapter, array in outside:
        while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray):
            array = array.base
        if adapter.is_borrowed(array):
            return True
        owners.append(id(array))
    others = [id(array) for _, array in outside]
    bases = np.array([owner for owner, other in zip(owners, others, strict=True) if owner != other], np.intp)
    return bool((in_columns.find(bases) != UNSEEN).any())


def find(columns: list[Waiting], outside: Outside) -> Overlaps:
    count = sum(len(column.picks) for column in columns)
    originals = np.arange(count)
    low, high, kinds = _memory(columns, outside)
    order = np.flatnonzero(low < high)
    order = order[np.argsort(low[order], kind="stable")]
    if not len(order):
        return Overlaps(originals, order)
    low, high, kinds = low[order], high[order], kinds[order]

    # In order of address, a cluster is a run of arrays that overlap.
    begins_cluster = np.append(True, low[1:] >= np.maximum.accumulate(high)[:-1])
    firsts = np.flatnonzero(begins_cluster)
    cluster = np.cumsum(begins_cluster) - 1
    first = firsts[cluster]

    def holds_for_any(test: np.ndarray) -> np.ndarray:
        return np.asarray(np.logical_or.reduceat(test, firsts)[cluster])

    is_outside = order >= count
    are_twins = ~holds_for_any(is_outside | (low != low[first]) | (kinds != kinds[first]))
    originals[order[are_twins]] = order[first[are_twins]]
    # Windows that merely overlap come back as copies, like any views whose base is not in the state.
    covers_cluster = (low == low[first]) & (high == np.maximum.reduceat(high, firsts)[cluster])
    is_entangled = holds_for_any(is_outside | covers_cluster) & ~are_twins & ~is_outside
    return Overlaps(originals, order[is_entangled])


def few_views(columns: list[Waiting], originals: np.ndarray) -> list[int]:
    """Return the positions of the views of larger arrays, in the columns that a fresh state may well have too.

    They need nodes, whose offsets tell a restore whether it may write through the target's views into a data set.
    """
    has_no_twin = np.bincount(originals)[originals] == 1
    views: list[int] = []
    first = 0
    for column in columns:
        arrays = column.values.items
        if len(views) + len(arrays) <= _MOST_VIEWS:
            for position, array in enumerate(arrays, first):
                if has_no_twin[position] and column.adapter.offset_in_larger(array) is not None:
                    views.append(position)
        first += len(arrays)
    return views


def _memory(columns: list[Waiting], outside: Outside) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return where each array's memory begins and ends, and a number that is equal for arrays that look alike."""
    lows, highs, kinds = [], [], []
    numbers: dict[str, int] = {}
    for column in columns:
        address_of = id if column.adapter.immutable else column.adapter.address  # those have no span to overlap
        addresses = np.array(list(map(address_of, column.values.items)), object)
        lows.append(addresses + column.of_each(look.low for look in column.looks))
        highs.append(addresses + column.of_each(look.high for look in column.looks))
        kinds.append(column.of_each(numbers.setdefault(repr(look), len(numbers)) for look in column.looks))
    bounds = np.array([adapter.bounds(array) for adapter, array in outside], object).reshape(-1, 2)
    ends = np.concatenate((*lows, bounds[:, 0], *highs, bounds[:, 1]))
    low, high = np.split(_as_int64(ends), 2)
    return low, high, np.concatenate((*kinds, np.full(len(outside), -1)))


def _as_int64(addresses: np.ndarray) -> np.ndarray:
    """Some devices' addresses are made up, and longer. Only their order counts."""
    try:
        return addresses.astype(np.int64)
    except OverflowError:
        _, ranks = np.unique(addresses, return_inverse=True)
        return ranks
