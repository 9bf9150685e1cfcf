"""`diff`: two states, leaf by leaf and bit for bit."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rlstash import tree
from rlstash.cli import output
from rlstash.compare import ABSENT, differences
from rlstash.readers import Reader

_LARGE = 32 << 20  # a stored array above this many bytes is never in memory at once
_BLOCK = 1 << 20  # elements


class _Side:
    """A state's leaves by path. Large arrays are left unfilled, which takes no memory, until `blocks` reads them."""

    def __init__(self, checkpoint: Reader, part: str | None) -> None:
        self._unread: dict[int, tuple[int, np.ndarray]] = {}  # by address
        self.heard: Callable[[int], None] = lambda done: None  # of the elements yielded so far
        self._done = 0
        if encoded := checkpoint.encoded():
            structure, self._fill = encoded
            self._arrays = {each.blob for each in checkpoint.outline(part) if each.kind != "bytes"}
            data = tree.load(structure, self._fill_small, part)
        else:
            data = checkpoint.load(part)
        self.leaves = tree.leaves(data)

    def _fill_small(self, requests: list[tuple[int, int, np.ndarray]]) -> None:
        small = []
        for blob, start, array in requests:
            if array.nbytes > _LARGE and not start and blob in self._arrays:
                self._unread[array.ctypes.data] = blob, array
            else:
                small.append((blob, start, array))
        self._fill(small)

    def blocks(self, array: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the elements in C order."""
        blob, whole = self._unread.get(array.ctypes.data, (None, array))
        if blob is not None and not array.flags.c_contiguous:
            self._fill([(blob, 0, whole)])
            blob = None
        flat = array.reshape(-1)
        for start in range(0, flat.size, _BLOCK):
            block = flat[start : start + _BLOCK]
            if blob is not None:
                self._fill([(blob, start * array.itemsize, block := np.empty_like(block))])
            self._done += block.size
            self.heard(self._done)
            yield block


def diff(one: Reader, one_part: str | None, other: Reader, other_part: str | None, json: bool) -> int:
    found, same = [], 0
    with output.progress("Comparing") as progress:
        old, new = _Side(one, one_part), _Side(other, other_part)
        every = old.leaves | new.leaves
        total = sum(each.size for each in old.leaves.values() if isinstance(each, np.ndarray))
        old.heard = lambda done: progress(done, total)
        for path in every:
            changes = list(_changes(path, old, new))
            found += changes
            same += not changes
    groups = {kind: [each for each in found if each["change"] == kind] for kind in ("added", "removed", "changed")}
    if json:
        output.as_json({**groups, "unchanged": same})
    elif found:
        lines = [(each["change"], each["path"] or "(root)", _how(each)) for each in found]
        output.table(["", "", ""], lines, left=(0, 1, 2))
        output.say(", ".join(f"{len(group):,} {kind}" for kind, group in groups.items()) + f", {same:,} the same.")
    else:
        output.say(f"Identical: {output.count(same, 'value')}, bit for bit.")
    return int(bool(found))


def _changes(path: str, old: _Side, new: _Side) -> Iterator[dict[str, Any]]:
    one, other = old.leaves.get(path, ABSENT), new.leaves.get(path, ABSENT)
    arrays = all(isinstance(each, np.ndarray) and not each.dtype.hasobject for each in (one, other))
    if arrays and one.shape == other.shape:
        amounts = _measure(old.blocks(one), new.blocks(other))
        if amounts["differing"] or one.dtype != other.dtype:
            yield _change(path, one, other) | {"elements": one.size} | amounts
    else:
        yield from (_change(*each) for each in differences(one, other, path))


def _change(path: str, one: Any, other: Any) -> dict[str, Any]:
    kind = "added" if one is ABSENT else "removed" if other is ABSENT else "changed"
    sides = {name: value for name, value in (("old", one), ("new", other)) if value is not ABSENT}
    shown = {
        name: f"{value.dtype} {value.shape}" if isinstance(value, np.ndarray) else output.brief(value)
        for name, value in sides.items()
    }
    if type(one) is not type(other) and shown.get("old") == shown.get("new"):
        shown = {name: f"{type(value).__name__} {shown[name]}" for name, value in sides.items()}
    return {"change": kind, "path": path} | shown


def _measure(old: Iterator[np.ndarray], new: Iterator[np.ndarray]) -> dict[str, Any]:
    """Count the elements that differ. For numbers, also give the largest change, and its norm over the old norm."""
    differing, largest, change, norm, numeric = 0, 0.0, 0.0, 0.0, True
    for one, other in zip(old, new, strict=True):
        numeric = all(each.dtype.kind in "biufc" or each.dtype.isbuiltin == 2 for each in (one, other))
        if one.dtype == other.dtype and not one.dtype.names and one.dtype.char not in "gG":  # those have padding
            bits = f"u{one.itemsize}" if one.itemsize in (1, 2, 4, 8) else f"V{one.itemsize}"
            unequal = one.view(bits) != other.view(bits)
        elif numeric:
            unequal = (one.astype(complex) != other.astype(complex)) & ((one == one) | (other == other))
        else:
            unequal = np.array([repr(a) != repr(b) for a, b in zip(one.tolist(), other.tolist(), strict=True)])
        differing += int(np.count_nonzero(unequal))
        if numeric:
            real = np.float32 if one.itemsize == other.itemsize == 1 else float  # enough for frames, and quicker
            wide = complex if "c" in (one.dtype.kind, other.dtype.kind) else real
            with np.errstate(all="ignore"):
                before = one.astype(wide)
                delta = np.abs(other[unequal].astype(wide) - before[unequal])
                largest = float(np.maximum(largest, delta.max(initial=0)))
                change, norm = change + float(delta @ delta), norm + float(np.vdot(before, before).real)
    relative = math.sqrt(change / norm) if norm else math.nan
    return {"differing": differing} | ({"max_abs": largest, "relative": relative} if numeric else {})


def _how(change: dict[str, Any]) -> str:
    words = [" -> ".join(dict.fromkeys(change[side] for side in ("old", "new") if side in change))]
    if "differing" in change:
        words.append(f"{change['differing']:,} of {change['elements']:,} differ")
    if change.get("differing") and "max_abs" in change:
        words.append(f"by at most {change['max_abs']:.3g}")
        if math.isfinite(change["relative"]):
            words.append(f"{100 * change['relative']:.3g}% in norm")
    return ", ".join(words)
