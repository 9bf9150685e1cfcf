"""A blob's bytes in memory, and windows onto the arrays whose bytes cannot be used where they lie."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rlstash.tree.array_adapter import NUMPY, ArrayAdapter
from rlstash.tree.nodes import Fill

WINDOW = 32 << 20
SMALL = 256 << 10  # an array up to this size may be copied freely


class Window:
    """The bytes of a strided or device array in C order, a piece at a time."""

    def __init__(self, array: Any, adapter: ArrayAdapter = NUMPY) -> None:
        self.array = array
        self.adapter = adapter
        self.dtype = adapter.dtype(array)
        self.shape = tuple(array.shape)
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize

    def read(self, start: int, stop: int) -> np.ndarray:
        stop = min(stop, self.nbytes)
        if start >= stop:
            return np.empty(0, np.uint8)
        itemsize = self.dtype.itemsize
        first = start // itemsize
        last = (stop - 1) // itemsize
        raw = self.adapter.scratch((last + 1 - first) * itemsize)
        if self.dtype.names:
            raw[:] = 0  # a copy leaves the padding between fields as it finds it
        for block, out in self._pieces(raw, first):
            self.adapter.read_block(block, out)
        return raw[start - first * itemsize : stop - first * itemsize]

    def fill(self, fill: Fill, blob: int) -> None:
        itemsize = self.dtype.itemsize
        step = max(1, WINDOW // itemsize) * itemsize
        for start in range(0, self.nbytes, step):
            raw = self.adapter.scratch(min(step, self.nbytes - start))
            fill([(blob, start, raw)])
            for block, data in self._pieces(raw, start // itemsize):
                self.adapter.write_block(block, data)

    def _pieces(self, raw: np.ndarray, first: int) -> Iterator[tuple[Any, np.ndarray]]:
        """Yield blocks of the array from element `first` on, each with its part of `raw`."""
        flat = raw.view(self.dtype)
        for index in _blocks(self.shape, first, first + len(flat)):
            block = self.array[index]
            count = math.prod(block.shape)
            yield block, flat[:count].reshape(block.shape)
            flat = flat[count:]


def _blocks(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[object, ...]]:
    """Yield the indices of the rectangular blocks that make up the elements from `start` to `stop`, in C order."""
    if not shape:
        yield (...,)
        return
    row_shape = shape[1:]
    row_size = math.prod(row_shape)
    while start < stop:
        row, within = divmod(start, row_size)
        whole_rows = 0 if within else (stop - start) // row_size
        if whole_rows:
            yield (slice(row, row + whole_rows),)
            start += whole_rows * row_size
        else:
            end = min(row_size, within + stop - start)
            for rest in _blocks(row_shape, within, end):
                yield (row, *rest)
            start += end - within


def flat_bytes(array: np.ndarray) -> np.ndarray:
    """View a C-contiguous array as its bytes."""
    return array.reshape(-1).view(np.uint8)


def to_bytes(data: np.ndarray | Window) -> bytes:
    """Return a copy of a blob's data."""
    if isinstance(data, np.ndarray):
        return data.tobytes()
    return b"".join(data.read(start, start + WINDOW).tobytes() for start in range(0, data.nbytes, WINDOW))


BlobData = bytes | np.ndarray | Window


def fill_from(blobs: Sequence[BlobData] | dict[int, Any]) -> Fill:
    """Return the reader of blobs that are in memory, by index: bytes, C-contiguous arrays or windows."""

    def fill(requests: list[tuple[int, int, np.ndarray]]) -> None:
        for index, offset, out in requests:
            data = blobs[index]
            raw = flat_bytes(out)
            if isinstance(data, Window):
                for start in range(0, len(raw), WINDOW):
                    piece = raw[start : start + WINDOW]
                    piece[:] = data.read(offset + start, offset + start + len(piece))
            elif len(raw) or offset:  # to read nothing at an offset checks the blob's size
                source = flat_bytes(data) if isinstance(data, np.ndarray) else data
                raw[:] = np.frombuffer(source, np.uint8, len(raw), offset)

    return fill
