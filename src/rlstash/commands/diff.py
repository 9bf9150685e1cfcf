"""What `rlstash diff` does: compare two states, leaf by leaf and bit for bit."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rlstash import sources
from rlstash.commands import Progress, counting, no_progress
from rlstash.commands.dropped import paths_to_skip
from rlstash.commands.leaves import Leaves, stored_order
from rlstash.compare import ABSENT, differences
from rlstash.tree.dtypes import is_extension

_UNSIGNED_SIZES = (1, 2, 4, 8)


class ArrayType(NamedTuple):
    """Stands for an array in a `Change`."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Amounts(NamedTuple):
    """How two arrays of one shape differ. The last two are None unless both hold numbers."""

    elements: int
    differing: int
    max_abs: float | None = None  # the largest change
    relative: float | None = None  # the norm of the change over the old array's


class Change(NamedTuple):
    """A side that lacks the path has `ABSENT`."""

    path: str
    old: Any
    new: Any
    amounts: Amounts | None = None

    @property
    def kind(self) -> str:
        if self.old is ABSENT:
            return "added"
        if self.new is ABSENT:
            return "removed"
        return "changed"


class Comparison(NamedTuple):
    changes: list[Change]
    unchanged: int  # how many leaves are


def diff(
    old: str, new: str, old_part: str | None = None, new_part: str | None = None, progress: Progress = no_progress
) -> Comparison:
    with sources.held(old) as old_reader, sources.held(new) as new_reader:
        old_dropped = paths_to_skip(old_reader, old_part, "Only the rest is compared.")
        new_dropped = paths_to_skip(new_reader, new_part, "Only the rest is compared.")
        old_leaves = Leaves(old_reader, old_part, allow_dropped=bool(old_dropped))
        new_leaves = Leaves(new_reader, new_part, allow_dropped=bool(new_dropped))
        return _compare(old_leaves, new_leaves, old_dropped + new_dropped, progress)


def _compare(old: Leaves, new: Leaves, dropped: list[str], progress: Progress) -> Comparison:
    skipped = tuple(f"{path}/" for path in dropped)
    paths = [path for path in old.leaves | new.leaves if not f"{path}/".startswith(skipped)]
    total = sum(leaf.size for leaf in map(old.leaves.get, paths) if isinstance(leaf, np.ndarray))
    advance = counting(progress, total)
    changes = []
    unchanged = 0
    for path in paths:
        if found := _changes_at(path, old, new, advance):
            changes += found
        else:
            unchanged += 1
    return Comparison(changes, unchanged)


def _changes_at(path: str, old: Leaves, new: Leaves, advance: Callable[[int], None]) -> list[Change]:
    one = old.leaves.get(path, ABSENT)
    other = new.leaves.get(path, ABSENT)
    if not (_is_plain_array(one) and _is_plain_array(other) and one.shape == other.shape):
        return [Change(at, _summary(before), _summary(after)) for at, before, after in differences(one, other, path)]
    tally = _Tally()
    axes = stored_order(one)
    for before, after in zip(old.blocks(one, axes), new.blocks(other, axes), strict=True):
        tally.add(before, after)
        advance(before.size)
    if not tally.differing and one.dtype == other.dtype:
        return []
    return [Change(path, _summary(one), _summary(other), tally.amounts())]


def _is_plain_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and not value.dtype.hasobject


def _summary(value: Any) -> Any:
    return ArrayType(value.dtype, value.shape) if isinstance(value, np.ndarray) else value


class _Tally:
    """Adds up the differences between two arrays, block by block."""

    def __init__(self) -> None:
        self.differing = 0
        self._elements = 0
        self._numeric = True
        self._largest = 0.0
        self._change_squared = 0.0
        self._old_squared = 0.0

    def add(self, old: np.ndarray, new: np.ndarray) -> None:
        self._numeric = _is_numeric(old.dtype) and _is_numeric(new.dtype)
        unequal = _unequal(old, new, self._numeric)
        self._elements += old.size
        self.differing += int(np.count_nonzero(unequal))
        if not self._numeric:
            return
        wide = _dtype_for_sums(old.dtype, new.dtype)
        with np.errstate(all="ignore"):
            before: np.ndarray = old.astype(wide)
            change = np.abs(new[unequal].astype(wide) - before[unequal])
            self._largest = float(np.maximum(self._largest, change.max(initial=0)))  # unlike `max`, it keeps a NaN
            self._change_squared += float(change @ change)
            self._old_squared += float(np.vdot(before, before).real)

    def amounts(self) -> Amounts:
        if not self._numeric:
            return Amounts(self._elements, self.differing)
        relative = math.sqrt(self._change_squared / self._old_squared) if self._old_squared else math.nan
        return Amounts(self._elements, self.differing, self._largest, relative)


def _is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or is_extension(dtype)


def _unequal(old: np.ndarray, new: np.ndarray, numeric: bool) -> Any:
    """Return a mask. Within one dtype bits are compared; between two, values are, and NaN equals NaN."""
    has_padding = bool(old.dtype.names) or old.dtype.char in "gG"  # records, and long doubles
    if old.dtype == new.dtype and not has_padding:
        bits = f"u{old.itemsize}" if old.itemsize in _UNSIGNED_SIZES else f"V{old.itemsize}"
        return old.view(bits) != new.view(bits)
    if numeric:
        both_nan = (old != old) & (new != new)
        return (old.astype(complex) != new.astype(complex)) & ~both_nan
    return np.array([repr(one) != repr(other) for one, other in zip(old.tolist(), new.tolist(), strict=True)])


def _dtype_for_sums(one: np.dtype[Any], other: np.dtype[Any]) -> type:
    if "c" in (one.kind, other.kind):
        return complex
    if one.itemsize == other.itemsize == 1:
        return np.float32  # enough for frames, and quicker
    return float
