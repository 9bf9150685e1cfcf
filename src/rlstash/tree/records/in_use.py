"""Which of a target's own items a restore must fill in place. New ones may replace the others, and nobody can tell."""

import itertools
import operator
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from rlstash.tree.placement import COPY_BUDGET
from rlstash.tree.records.making import picked
from rlstash.tree.records.writing import by_pick, classify
from rlstash.tree.registry import data_tag

_DEEPEST = 6
_WITHOUT_IDENTITY = "", "scalar", "enum"
_PLAIN_CONTAINERS = "tuple", "namedtuple", "list", "dict"


def items_in_use(own: Iterable[Any]) -> list[int]:
    """Return the indices of those that have a part which is not plain data, or which something else holds too.

    Args:
        own: a copy of the container's items, so that each has two holders here.
    """
    parts = list(own)
    items = np.arange(len(parts))  # that each part lies in
    is_in_use = np.zeros(len(parts), bool)
    copies = 1
    array_bytes = 0
    for _ in range(_DEEPEST):
        inner_parts: list[Any] = []
        inner_items = [items[:0]]
        for cls, indices in _by_class(parts):
            if data_tag(cls) in _WITHOUT_IDENTITY:
                continue
            alike, firsts, which = _distinct(parts, indices)
            # Each time that an object occurs, its container holds it, `parts` does, and so do the container's copies.
            is_held = _references(alike) - _NO_HOLDER > np.bincount(which) * (2 + copies)
            if cls is np.ndarray:
                is_held |= _are_not_plain(alike)
                array_bytes += sum(map(operator.attrgetter("nbytes"), alike))
            elif data_tag(cls) in _PLAIN_CONTAINERS:
                inner_parts += itertools.chain.from_iterable(map(dict.values, alike) if cls is dict else alike)
                inner_items.append(np.repeat(items[firsts], list(map(len, alike))))
            else:
                is_held[:] = True
            is_in_use[items[indices[is_held[which]]]] = True
        parts = inner_parts
        items = np.concatenate(inner_items)
        copies = 0
    is_in_use[items] = True  # they go deeper still
    is_in_use |= array_bytes > COPY_BUDGET  # the old and the new ones would be in memory together
    return np.flatnonzero(is_in_use).tolist()


def _by_class(parts: list[Any]) -> list[tuple[type, np.ndarray]]:
    if not parts:
        return []
    examples, picks = classify(parts, type)
    classes = list(examples)
    return [(classes[pick], indices) for pick, indices in by_pick(picks)]


def _distinct(parts: list[Any], indices: np.ndarray) -> tuple[list[Any], np.ndarray, np.ndarray]:
    """Return the distinct objects at these indices, the first index of each, and for each index which it is."""
    ids = np.fromiter(map(id, picked(parts, indices)), np.intp, len(indices))
    _, positions, which = np.unique(ids, return_index=True, return_inverse=True)
    firsts = indices[positions]
    return picked(parts, firsts), firsts, which


def _references(objects: list[Any]) -> np.ndarray:
    return np.fromiter(map(sys.getrefcount, objects), np.intp, len(objects))


_NO_HOLDER = _references([object()])[0]


def _are_not_plain(arrays: list[np.ndarray]) -> np.ndarray:
    return np.array([array.base is not None or array.dtype.hasobject for array in arrays])
