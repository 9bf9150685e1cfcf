"""Comparing plain data, bit for bit."""

from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping
from queue import Queue
from types import SimpleNamespace
from typing import Any

import numpy as np


class _Absent:
    def __repr__(self) -> str:
        return "(absent)"


ABSENT = _Absent()


def differences(one: Any, other: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield (path, one's value, the other's) wherever two trees differ. A side that lacks the path gives `ABSENT`."""
    todo, seen = [(path, one, other)], {}
    while todo:
        path, one, other = todo.pop()
        ours, theirs = _children(one), _children(other)
        if ours is None or theirs is None:
            if not _same(one, other):
                yield path, one, other
        elif (id(one), id(other)) not in seen:
            seen[id(one), id(other)] = one, other
            for key in reversed(ours | theirs):
                todo.append((f"{path}/{key}" if path else str(key), ours.get(key, ABSENT), theirs.get(key, ABSENT)))


def _children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return {key if key == key else repr(key): item for key, item in value.items()}
    if isinstance(value, SimpleNamespace | Namespace):
        return vars(value)
    if isinstance(value, Queue):
        return dict(enumerate(value.queue))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return dict(enumerate(value.ravel().tolist()))
    if isinstance(value, np.random.Generator):
        return dict(value.bit_generator.state)
    if isinstance(value, np.random.BitGenerator):
        return dict(value.state)
    if isinstance(value, np.random.RandomState):
        return dict(value.get_state(legacy=False))
    return dict(enumerate(value.getstate())) if hasattr(value, "getstate") else None


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray | np.generic) and isinstance(other, np.ndarray | np.generic):
        if (one.dtype, one.shape) != (other.dtype, other.shape):
            return False
        if one.dtype.names or one.dtype.char in "gG":  # their padding is arbitrary
            return repr(one.tolist()) == repr(other.tolist())
        return np.array_equal(np.ravel(one).view(np.uint8), np.ravel(other).view(np.uint8))
    if type(one) is not type(other):
        return False
    return repr(one) == repr(other) if isinstance(one, float | complex) else bool(one == other)
