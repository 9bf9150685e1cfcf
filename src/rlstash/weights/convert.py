"""Bringing stored values to the target's shapes and dtypes."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import numpy as np

from rlstash import tree
from rlstash.tree.sharded import Sharded
from rlstash.weights import pieces
from rlstash.weights.target import Leaf

Mismatch = str | Callable[[str, np.ndarray, np.ndarray], Any]


class _Cast(Enum):
    EXACT = auto()
    ROUNDED = auto()  # floats that are near
    WRONG = auto()


class Converter:
    """Gathers the new values one by one, and leaves the target as it is.

    Attributes:
        values: by the target's names.
        rounded: a line for each that lost precision.
        problems: a line for each that cannot be loaded.
    """

    def __init__(self, mismatch: Mismatch) -> None:
        self.values: dict[str, Any] = {}
        self.rounded: list[str] = []
        self.problems: list[str] = []
        self._mismatch = mismatch
        self._first_names: dict[int, str] = {}  # by `Leaf.identity`

    def add(self, name: str, leaf: Leaf, value: np.ndarray, reshape: bool) -> None:
        if reshape:
            current = leaf.read()
            if isinstance(current, Sharded):
                self._add_reshaped_pieces(name, leaf, value, current)
                return
            value = _reshape(name, value, current, self._mismatch)
            if value.shape != leaf.shape:
                self.problems.append(
                    f"the mismatch function made {name!r} {value.shape}, but the target's is {leaf.shape}"
                )
                return
        self.values[name], outcome = _cast(value, leaf.dtype)
        self._judge(name, leaf, value.dtype, [outcome])

    def add_pieces(self, name: str, leaf: Leaf, value: Sharded) -> None:
        casts = {piece.start: _cast(piece.array, leaf.dtype) for piece in value.pieces}
        self.values[name] = pieces.like(value, leaf.dtype, lambda piece: casts[piece.start][0])
        self._judge(name, leaf, value.dtype, [outcome for _, outcome in casts.values()])

    def _add_reshaped_pieces(self, name: str, leaf: Leaf, value: np.ndarray, current: Sharded) -> None:
        if callable(self._mismatch):
            self.problems.append(
                f"{name!r} is sharded, so the mismatch function cannot be given its current value. Pass "
                'mismatch="overlap" or "zero", or load the weights before you shard the model'
            )
        else:
            whole = _reshape(name, value, pieces.among_zeros(current), self._mismatch)
            self.add_pieces(name, leaf, pieces.cut(whole, current))

    def _judge(self, name: str, leaf: Leaf, dtype: np.dtype[Any], outcomes: list[_Cast]) -> None:
        if _Cast.WRONG in outcomes:
            self.problems.append(f"dtype: {name!r} holds {dtype} values that the target's {leaf.dtype} cannot hold")
        elif _Cast.ROUNDED in outcomes:
            self.rounded.append(f"{name!r} from {dtype} to {leaf.dtype}")
        self._check_tie(name, leaf.identity)

    def _check_tie(self, name: str, identity: int | None) -> None:
        if identity is None:
            return
        first = self._first_names.setdefault(identity, name)
        if first != name and _bytes(self.values[first]) != _bytes(self.values[name]):
            self.problems.append(
                f"{first!r} and {name!r} are one tied weight in the target, but are stored with different values: "
                "skip= one of them"
            )


def _bytes(value: np.ndarray | Sharded) -> list[bytes]:
    return [piece.array.tobytes() for piece in value.pieces] if isinstance(value, Sharded) else [value.tobytes()]


def _reshape(name: str, stored: np.ndarray, current: np.ndarray, mismatch: Mismatch) -> np.ndarray:
    """`current` is a copy of the target's value, and may be changed."""
    if callable(mismatch):
        return np.asarray(tree.plain(mismatch(name, stored, current)))
    result = current
    if stored.dtype != current.dtype:  # take a dtype that holds both, so that `_cast` sees any loss
        result = current.astype(complex if stored.dtype.kind == "c" else float)
    if mismatch == "zero":
        result[...] = 0
    corner = tuple(slice(min(lengths)) for lengths in zip(stored.shape, current.shape, strict=True))
    result[corner] = stored[corner]
    return result


def _cast(value: np.ndarray, dtype: np.dtype[Any]) -> tuple[np.ndarray, _Cast]:
    if value.dtype == dtype:
        return np.require(value, requirements=["C", "W"]), _Cast.EXACT
    holds_numbers = value.dtype.kind not in "OSU"
    to_complex = dtype.kind == "c"
    if not holds_numbers or (value.dtype.kind == "c" and not to_complex):
        return value, _Cast.WRONG
    if _is_float(value.dtype) and _is_float(dtype):
        return _cast_floats(value, dtype)
    wide = np.complex128 if to_complex else np.float64
    with np.errstate(all="ignore"):
        result = value.astype(dtype, order="C")
        before = value.astype(wide)
        after = result.astype(wide)
    if np.array_equal(before, after, equal_nan=True):
        return result, _Cast.EXACT
    to_floats = _is_float(dtype) or to_complex
    if to_floats and np.array_equal(np.isfinite(before), np.isfinite(after)):
        return result, _Cast.ROUNDED
    return result, _Cast.WRONG


def _cast_floats(value: np.ndarray, dtype: np.dtype[Any]) -> tuple[np.ndarray, _Cast]:
    """A short cut for whole models, which needs no copies in float64."""
    with np.errstate(all="ignore"):
        result = value.astype(dtype, order="C")
        if dtype.itemsize >= max(value.itemsize, 4):  # float32 holds every smaller float
            return result, _Cast.EXACT
        back = result.astype(value.dtype)
        if not np.array_equal(np.isfinite(back), np.isfinite(value)):
            return result, _Cast.WRONG
        is_exact = ((back == value) | (np.isnan(back) & np.isnan(value))).all()
    return result, _Cast.EXACT if is_exact else _Cast.ROUNDED


def _is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name  # by name, since bfloat16 is not of NumPy's kind "f"
