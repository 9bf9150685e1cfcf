"""An array that lies in pieces on several processes, in terms that no framework owns. `shards/` stores and reads it."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from rlstash.errors import UnsupportedState
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.dtypes import DType
from rlstash.tree.nodes import Flags
from rlstash.tree.spans import Block, block_at


class Piece(NamedTuple):
    """A box of the array that this process holds."""

    start: tuple[int, ...]  # its corner in the whole array
    array: Any  # an ordinary one, with the box's shape
    adapter: ArrayAdapter  # of that
    twin: int | None = None  # the lowest rank that holds this box, if several do

    @property
    def block(self) -> Block:
        return block_at(self.start, self.adapter.shape(self.array))


class Sharded:
    """The whole array's dtype and shape, and this process's pieces: none, one or several.

    Args:
        flags: stored with the array, beside its adapter's.
        group: the same on all ranks whose pieces make up one array. With another, an array at that path is another.
    """

    def __init__(
        self, dtype: DType, shape: Iterable[int], pieces: Iterable[Piece], flags: Flags | None = None, group: str = ""
    ) -> None:
        self.dtype = dtype
        self.shape = tuple(shape)
        self.pieces = list(pieces)
        self.flags = flags or {}
        self.group = group

    def filled_pieces(self) -> list[Piece]:
        """Return those that have any elements."""
        return [piece for piece in self.pieces if 0 not in piece.adapter.shape(piece.array)]


class ShardedAdapter(ArrayAdapter):
    """For arrays that always lie in pieces. A subclass defines `sharded` and `empty`."""

    is_sharded = True

    def sharded(self, array: Any) -> Sharded:
        raise NotImplementedError

    def host(self, array: Any) -> None:
        return None

    def dtype(self, array: Any) -> DType:
        return self.sharded(array).dtype

    def shape(self, array: Any) -> tuple[int, ...]:
        return tuple(array.shape)

    def nbytes(self, array: Any) -> int:
        return math.prod(self.shape(array)) * self.dtype(array).itemsize

    def has_plain_memory(self, array: Any) -> bool:
        return False

    def contiguous(self, array: Any) -> bool:
        return False

    def writable(self, array: Any) -> bool:
        return all(piece.adapter.writable(piece.array) for piece in self.sharded(array).pieces)

    def can_take(self, array: Any, flags: Flags) -> bool:
        """Say whether it may be filled in place from a stored array with these flags, if dtype and shape agree."""
        return True

    def identity(self, array: Any) -> object:
        return [piece.adapter.identity(piece.array) for piece in self.sharded(array).pieces]

    def span(self, array: Any) -> Any:
        """Return that of its piece, if it has just one."""
        pieces = self.sharded(array).pieces
        return pieces[0].adapter.span(pieces[0].array) if len(pieces) == 1 else None

    def read_block(self, block: Any, out: np.ndarray) -> None:
        raise UnsupportedState("this process holds only a part of a sharded array. Gather it first")

    def write_block(self, block: Any, data: np.ndarray) -> None:
        write_pieces(self.sharded(block), data)


class BareArrays(ShardedAdapter):
    """For a `Sharded` that is itself in a state. Where the target lacks it, it comes back whole."""

    kind = "sharded"

    def sharded(self, array: Sharded) -> Sharded:
        return array

    def flags(self, array: Sharded) -> Flags:
        return {}

    def empty(self, dtype: DType, shape: tuple[int, ...], flags: Flags, target: Sharded) -> Sharded:
        if target.pieces and target.shape != shape:
            raise UnsupportedState(f"the target does not say how to cut an array of shape {shape}")
        pieces = []
        for piece in target.pieces:
            array = piece.adapter.empty(dtype, piece.adapter.shape(piece.array), {}, piece.array)
            pieces.append(piece._replace(array=array))
        return Sharded(dtype, shape, pieces, target.flags, target.group)

    def pattern(self, relative: Sharded, shape: tuple[int, ...], flags: Flags, is_owner: bool) -> Sharded | None:
        return relative if is_owner and (relative.shape == shape or not relative.pieces) else None


BARE = BareArrays()


def write_pieces(sharded: Sharded, whole: np.ndarray) -> None:
    for piece in sharded.filled_pieces():
        piece.adapter.write_block(piece.array, np.asarray(whole[piece.block]))
