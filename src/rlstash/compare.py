"""Comparing plain data, bit for bit."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlstash.containers import children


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
    """The children by key. A random generator is compared by its state."""
    found = children(value)
    if found is not None:
        return {key if key == key else repr(key): item for key, item in found}  # NaN equals no key, itself included
    if isinstance(value, np.ndarray) and value.dtype.hasobject:  # records with Python objects among their fields
        return dict(enumerate(value.ravel().tolist()))
    if isinstance(value, np.random.Generator):
        return dict(value.bit_generator.state)
    if isinstance(value, np.random.BitGenerator):
        return dict(value.state)
    if isinstance(value, np.random.RandomState):
        return dict(value.get_state(legacy=False))
    if hasattr(value, "getstate"):
        return dict(enumerate(value.getstate()))
    return None


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray | np.generic) and isinstance(other, np.ndarray | np.generic):
        if (one.dtype, one.shape) != (other.dtype, other.shape):
            return False
        if one.dtype.names or one.dtype.char in "gG":  # their padding is arbitrary
            return repr(one.tolist()) == repr(other.tolist())
        return np.array_equal(np.ravel(one).view(np.uint8), np.ravel(other).view(np.uint8))
    if type(one) is not type(other):
        return False
    if isinstance(one, float | complex):  # NaN is the same as NaN, and -0.0 is not 0.0
        return repr(one) == repr(other)
    return bool(one == other)
