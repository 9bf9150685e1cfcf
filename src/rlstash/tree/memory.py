"""Arrays as memory: layouts, overlaps, and windows onto those whose bytes cannot be used where they lie."""

import math
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rlstash.tree.adapter import Adapter
from rlstash.tree.nodes import Fill

T = TypeVar("T")

WINDOW = 32 << 20
SMALL = 256 << 10  # an array up to this size may be copied freely

_scratch = threading.local()


class Span(NamedTuple):
    """Where an array lies."""

    low: int
    high: int
    address: int
    strides: list[int]  # in bytes; 0 for an axis of length 1


class Arrays(Adapter):
    """NumPy's arrays. A framework's adapter overrides what differs."""

    kind = "numpy"
    rebuilds = True

    def dtype(self, array: Any) -> np.dtype[Any]:
        dtype: np.dtype[Any] = array.dtype
        return dtype

    def shape(self, array: Any) -> tuple[int, ...]:
        return tuple(array.shape)

    def flags(self, array: Any) -> dict[str, Any]:
        """What to store besides dtype, shape and bytes."""
        return {"as": type(array).__name__} if isinstance(array, np.recarray | np.matrix) else {}

    def grad(self, array: Any) -> Any:
        return None

    def host(self, array: Any) -> Any:
        """A NumPy view of the array's own memory, or None if that is on a device."""
        return np.asarray(array)

    def contiguous(self, array: Any) -> bool:
        return bool(array.flags.c_contiguous)

    def address(self, array: Any) -> int:
        return int(array.__array_interface__["data"][0])

    def span(self, array: Any) -> Span | None:
        return span(self.address(array), array.shape, array.strides, array.itemsize)

    def writable(self, array: Any) -> bool:
        return bool(array.flags.writeable)

    def is_parameter(self, array: Any) -> bool:
        """Whether others count on its identity, so that it must be filled and never replaced."""
        return False

    def scratch(self, size: int) -> np.ndarray:
        if len(getattr(_scratch, "bytes", ())) < size:
            _scratch.bytes = np.empty(size, np.uint8)
        return np.asarray(_scratch.bytes[:size])

    def read_block(self, block: Any, out: np.ndarray) -> None:
        out[...] = block

    def write_block(self, block: Any, data: np.ndarray) -> None:
        block[...] = data

    def empty(self, dtype: np.dtype[Any], shape: tuple[int, ...], flags: dict[str, Any], target: Any) -> Any:
        """A new array in the stored layout, to be filled."""
        axes = flags.get("axes")
        if axes is None:
            return np.empty(shape, dtype)
        return np.empty([shape[axis] for axis in axes], dtype).transpose(np.argsort(axes))

    def finish(self, array: Any, flags: dict[str, Any], target: Any, grad: Any) -> Any:
        """The value to hand back for a filled array, which is `target` or came from `empty`."""
        if array is not target and "as" in flags:
            return array.view({"recarray": np.recarray, "matrix": np.matrix}[flags["as"]])
        return array


NUMPY = Arrays()


def span(address: int, shape: Any, strides: Any, itemsize: int) -> Span | None:
    low, high, steps = address, address + itemsize, []
    for length, stride in zip(shape, strides, strict=True):
        if length == 0:
            return None
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
        steps.append(stride if length > 1 else 0)
    return Span(low, high, address, steps)


def overlaps(items: list[tuple[Arrays, Any, T]]) -> list[list[tuple[Span, T]]]:
    """Of (adapter, array, label), the groups of two or more whose memory overlaps, each in order of address."""
    owners = [array if type(array) is not np.ndarray or array.base is None else array.base for _, array, _ in items]
    if len(set(map(id, owners))) == len(owners) and all(type(o) is np.ndarray and o.base is None for o in owners):
        return []
    bounds = [
        (low := arrays.address(array), low + array.nbytes) if arrays.contiguous(array) else arrays.span(array)
        for arrays, array, _ in items
    ]
    groups: list[list[int]] = []
    end = 0
    for low, high, index in sorted(
        (each[0], each[1], i) for i, each in enumerate(bounds) if each and each[0] < each[1]
    ):
        if not groups or low >= end:
            groups.append([])
        groups[-1].append(index)
        end = max(end, high)
    shared = ([items[index] for index in group] for group in groups if len(group) > 1)
    return [[(span, label) for arrays, array, label in group if (span := arrays.span(array))] for group in shared]


def dense_axes(span: Span, shape: tuple[int, ...], itemsize: int) -> list[int] | None:
    """The order of axes in which an array is C-contiguous, if there is one."""
    axes = sorted(range(len(shape)), key=lambda axis: -span.strides[axis])
    for axis in reversed(axes):
        if shape[axis] > 1 and span.strides[axis] != itemsize:
            return None
        itemsize *= shape[axis]
    return axes


def _blocks(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[Any, ...]]:
    """Indices of the rectangular blocks that make up the elements from `start` to `stop`, in C order."""
    if not shape:
        yield (...,)
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        rows = 0 if within else (stop - start) // row
        if rows:
            yield (slice(index, index + rows),)
            start += rows * row
        else:
            end = min(row, within + stop - start)
            yield from ((index, *rest) for rest in _blocks(shape[1:], within, end))
            start += end - within


class Window:
    """The bytes of a strided or device array in C order, a piece at a time."""

    def __init__(self, array: Any, arrays: Arrays = NUMPY) -> None:
        self.array, self.arrays = array, arrays
        self.dtype, self.shape = arrays.dtype(array), tuple(array.shape)
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize

    def pieces(self, raw: np.ndarray, first: int) -> Iterator[tuple[Any, np.ndarray]]:
        """Blocks of the array from element `first` on, each with its part of `raw`."""
        flat = raw.view(self.dtype)
        for index in _blocks(self.shape, first, first + len(flat)):
            block = self.array[index]
            count = math.prod(block.shape)
            yield block, flat[:count].reshape(block.shape)
            flat = flat[count:]

    def read(self, start: int, stop: int) -> np.ndarray:
        size, stop = self.dtype.itemsize, min(stop, self.nbytes)
        if start >= stop:
            return np.empty(0, np.uint8)
        first = start // size
        raw = self.arrays.scratch((-(-stop // size) - first) * size)
        if self.dtype.names:
            raw[:] = 0  # a copy leaves the padding between fields as it finds it
        for block, out in self.pieces(raw, first):
            self.arrays.read_block(block, out)
        return raw[start - first * size : stop - first * size]

    def fill(self, fill: Fill, blob: int) -> None:
        size = self.dtype.itemsize
        step = max(1, WINDOW // size) * size
        for start in range(0, self.nbytes, step):
            raw = self.arrays.scratch(min(step, self.nbytes - start))
            fill([(blob, start, raw)])
            for block, data in self.pieces(raw, start // size):
                self.arrays.write_block(block, data)


def to_bytes(data: Any) -> bytes:
    """A copy of a blob's data."""
    if isinstance(data, np.ndarray):
        return data.tobytes()
    return b"".join(data.read(at, at + WINDOW).tobytes() for at in range(0, data.nbytes, WINDOW))


def fill_from(blobs: Any) -> Fill:
    """The reader of blobs that are in memory, by index: bytes, C-contiguous arrays or windows."""

    def fill(requests: list[tuple[int, int, np.ndarray]]) -> None:
        for index, offset, out in requests:
            data, raw = blobs[index], out.reshape(-1).view(np.uint8)
            if isinstance(data, Window):
                for start in range(0, len(raw), WINDOW):
                    piece = raw[start : start + WINDOW]
                    piece[:] = data.read(offset + start, offset + start + len(piece))
            elif len(raw) or offset:  # to read nothing at an offset checks the blob's size
                source = data.reshape(-1).view(np.uint8) if isinstance(data, np.ndarray) else data
                raw[:] = np.frombuffer(source, np.uint8, len(raw), offset)

    return fill
