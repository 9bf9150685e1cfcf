"""What `rlstash diff` does: compare two states, leaf by leaf and bit for bit."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rlstash import sources
from rlstash.commands import Progress, counting, no_progress
from rlstash.commands.dropped import dropped_paths, warn_of_dropped
from rlstash.commands.leaves import Leaves, stored_order
from rlstash.compare import ABSENT, differences
from rlstash.readers import Reader
from rlstash.tree.dtypes import is_extension
from rlstash.tree.parts import MissingPart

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
    rank: int = 0

    @property
    def kind(self) -> str:
        if self.old is ABSENT:
            return "added"
        if self.new is ABSENT:
            return "removed"
        return "changed"


class Comparison(NamedTuple):
    changes: list[Change]
    unchanged: int  # how many paths are, on every rank that has them
    ranks: tuple[int, int] = 1, 1  # how many of each side were compared


class _Side:
    """One of the two checkpoints. Unless it takes `all_ranks`, the reader's own is the only one."""

    def __init__(self, reader: Reader, part: str | None, all_ranks: bool) -> None:
        self.ranks = reader.stored.ranks if reader.stored and all_ranks else 1
        self._reader = reader
        self._part = part
        self._has_warned = False
        self._first = self._read(reader)

    def leaves(self, rank: int) -> Leaves:
        """Rank 0 stands in for a rank that this side lacks."""
        if not 0 < rank < self.ranks:
            return self._first
        try:
            return self._read(sources.of_rank(self._reader, rank))
        except MissingPart:
            return Leaves(None, None)

    def _read(self, reader: Reader) -> Leaves:
        dropped = dropped_paths(reader, self._part)
        if dropped and not self._has_warned:
            self._has_warned = True
            warn_of_dropped(reader, "Only the rest is compared.")
        return Leaves(reader, self._part, dropped)


def diff(
    old: str,
    new: str,
    old_part: str | None = None,
    new_part: str | None = None,
    progress: Progress = no_progress,
    *,
    old_rank: int | None = None,
    new_rank: int | None = None,
) -> Comparison:
    """Without a rank, all of that side's are compared, each with its like."""
    with sources.held(old, old_rank) as old_reader, sources.held(new, new_rank) as new_reader:
        old_side = _Side(old_reader, old_part, all_ranks=old_rank is None)
        new_side = _Side(new_reader, new_part, all_ranks=new_rank is None)
        return _compare_ranks(old_side, new_side, progress)


def _compare_ranks(old: _Side, new: _Side, progress: Progress) -> Comparison:
    ranks = max(old.ranks, new.ranks)

    def report(rank: int, done: int, total: int) -> None:
        progress(rank * total + done, ranks * total)  # ranks are of much the same size

    changes = []
    is_changed: dict[str, bool] = {}  # by path
    for rank in range(ranks):
        for path, found in _compare(old.leaves(rank), new.leaves(rank), partial(report, rank)):
            changes += [change._replace(rank=rank) for change in found]
            is_changed[path] = is_changed.get(path) or bool(found)
    return Comparison(changes, len(is_changed) - sum(is_changed.values()), (old.ranks, new.ranks))


def _compare(old: Leaves, new: Leaves, progress: Progress) -> Iterator[tuple[str, list[Change]]]:
    skipped = tuple(f"{path}/" for path in old.dropped + new.dropped)
    paths = [path for path in old.leaves | new.leaves if not f"{path}/".startswith(skipped)]
    total = sum(leaf.size for leaf in map(old.leaves.get, paths) if isinstance(leaf, np.ndarray))
    advance = counting(progress, total)
    for path in paths:
        yield path, _changes_at(path, old, new, advance)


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
