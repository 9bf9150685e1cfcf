"""Weights of which this rank holds only pieces. Their values are a `Sharded` with NumPy pieces, and never gathered."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from rlstash.tree.array_adapter import NUMPY, ArrayAdapter
from rlstash.tree.dtypes import DType
from rlstash.tree.sharded import Piece, Sharded


def layout_of(adapter: ArrayAdapter, array: Any) -> Sharded | None:
    """Return the pieces that new values for this array need, or None if it is an ordinary one."""
    sharded = None if adapter.prepare else adapter.sharded(array)
    if sharded is not None and adapter.immutable:  # it may be only a description, which has none
        return cast(Sharded, adapter.empty(sharded.dtype, sharded.shape, {}, array))
    return sharded


def like(layout: Sharded, dtype: DType, values: Callable[[Piece], np.ndarray]) -> Sharded:
    pieces = [Piece(piece.start, values(piece), NUMPY) for piece in layout.filled_pieces()]
    return Sharded(dtype, layout.shape, pieces)


def copy_of(sharded: Sharded) -> Sharded:
    return like(sharded, sharded.dtype, lambda piece: piece.adapter.to_numpy(piece.array))


def cut(whole: np.ndarray, layout: Sharded) -> Sharded:
    return like(layout, whole.dtype, lambda piece: np.array(whole[piece.block], order="C"))


def among_zeros(values: Sharded) -> np.ndarray:
    """Return the whole array, with zeros for the other ranks' pieces."""
    whole = np.zeros(values.shape, values.dtype)
    for piece in values.pieces:
        whole[piece.block] = piece.array
    return whole


def put(adapter: ArrayAdapter, target: Any, values: Sharded, in_place: bool) -> Any:
    """Like `placement.put`."""
    if adapter.immutable:
        return adapter.finish(values, {}, target, None)
    destination = target if in_place else adapter.empty(values.dtype, values.shape, {}, target)
    own = cast(Sharded, adapter.sharded(destination))
    for piece, new in zip(own.filled_pieces(), values.pieces, strict=True):
        piece.adapter.write_block(piece.array, new.array)
    return destination
