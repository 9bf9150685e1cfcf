"""Reading a state for a comparison, without holding its large arrays in memory."""

from collections.abc import Iterator, Sequence

import numpy as np

from rlstash import tree
from rlstash.errors import about
from rlstash.readers import Reader
from rlstash.tree.array_adapter import NUMPY
from rlstash.tree.spans import dense_axes

LARGE_BYTES = 32 << 20  # a stored array above this is never in memory at once
_BLOCK_ELEMENTS = 1 << 20


class Leaves:
    """A state's leaves by path. Large arrays are left unfilled, which takes no memory, until `blocks` reads them.

    Args:
        reader: None stands for a rank that lacks the part, and so has no leaves.
        dropped: the paths that the part has lost. Unless they are given, such a part cannot be read.
    """

    def __init__(self, reader: Reader | None, part: str | None, dropped: Sequence[str] = ()) -> None:
        self.dropped = list(dropped)
        self._unread: dict[int, tuple[int, np.ndarray]] = {}  # each one's blob and memory, by its address
        self._array_blobs: set[int | None] = set()
        self._fill: tree.Fill = tree.fill_from([])  # another tool's file is read whole, and has no blobs
        self.leaves = {} if reader is None else tree.leaves(self._load(reader, part))

    def _load(self, reader: Reader, part: str | None) -> object:
        if encoded := reader.encoded():
            structure, self._fill = encoded
            self._array_blobs = {entry.blob for entry in reader.outline(part) if entry.kind != "bytes"}
            with about(reader.where):
                return tree.load(structure, self._fill_small, part, as_stored=True, allow_dropped=bool(self.dropped))
        return reader.load(part)

    def _fill_small(self, requests: list[tuple[int, int, np.ndarray]]) -> None:
        small = []
        for blob, start, array in requests:
            if array.nbytes > LARGE_BYTES and start == 0 and blob in self._array_blobs:
                self._unread[array.ctypes.data] = blob, array
            else:
                small.append((blob, start, array))
        self._fill(small)

    def blocks(self, array: np.ndarray, axes: list[int] | None = None) -> Iterator[np.ndarray]:
        """Yield the elements in the C order of `array.transpose(axes)`, or of the array itself."""
        blob, memory = self._unread.get(array.ctypes.data, (None, array))
        if axes is not None:
            array = array.transpose(axes)
        if blob is not None and not array.flags.c_contiguous:  # stored in another order, so it is read whole
            self._fill([(blob, 0, memory)])
            blob = None
        flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
        for start in range(0, array.size, _BLOCK_ELEMENTS):
            block = flat[start : start + _BLOCK_ELEMENTS]
            if blob is not None:
                block = np.empty_like(block)
                self._fill([(blob, start * array.itemsize, block)])
            yield block


def stored_order(array: np.ndarray) -> list[int] | None:
    """Return the order of axes in which `Leaves.blocks` never has one of its arrays in memory at once."""
    span = NUMPY.span(array)
    return dense_axes(span, array.shape, array.itemsize) if span else None
