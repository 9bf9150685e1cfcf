"""A blob's bytes in memory, and windows onto the arrays whose bytes cannot be used where they lie."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlstash.tree.array_adapter import NUMPY, ArrayAdapter
from rlstash.tree.dtypes import DType
from rlstash.tree.nodes import Fill
from rlstash.tree.spans import Stretch

WINDOW = 32 << 20
SMALL = 256 << 10  # an array up to this size may be copied freely
_ALIGNMENT = 64


class Window:
    """The bytes of a strided or device array, a piece at a time, in the C order of `array.transpose(axes)`."""

    def __init__(self, array: Any, adapter: ArrayAdapter = NUMPY, axes: Sequence[int] | None = None) -> None:
        self.array = array
        self.adapter = adapter
        self.axes = axes
        self.dtype = adapter.dtype(array)
        self.shape = tuple(array.shape)
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize

    def identity(self) -> object:
        return self.adapter.identity(self.array), self.shape, self.axes

    def steps(self) -> list[tuple["Window", int, int]]:
        """Return ranges of whole elements that cover it, and that each fit in `WINDOW`."""
        itemsize = self.dtype.itemsize or 1
        step = max(1, WINDOW // itemsize) * itemsize
        return [(self, start, start + step) for start in range(0, self.nbytes, step)]

    def read(self, start: int, stop: int) -> np.ndarray:
        return next(self.read_all([(self, start, stop)]))

    @staticmethod
    def read_all(ranges: Iterable[tuple["Window", int, int]]) -> Iterator[np.ndarray]:
        """Yield the bytes of each (window, start, stop). Those on a device cross together, `WINDOW` at a time.

        Each result is good until the next is asked for, or this thread uses a window again.
        """
        for batch in _batches(ranges):
            shares, transfers = _lay_out(batch)
            for stretches, flat in transfers:
                if flat.dtype.names:
                    flat_bytes(flat)[:] = 0  # a copy leaves the padding between fields as it finds it
                batch[0].window.adapter.read_stretches(stretches, flat)
            yield from shares


class _Range(NamedTuple):
    window: Window
    start: int
    stop: int


def fill_windows(blobs: dict[Window, int], fill: Fill) -> None:
    """Fill each window from its blob. Small ones share a read and a transfer."""
    for batch in _batches(each for window in blobs for each in window.steps()):
        shares, transfers = _lay_out(batch)
        fill([(blobs[window], start, share) for (window, start, _), share in zip(batch, shares, strict=True)])
        for stretches, flat in transfers:
            batch[0].window.adapter.write_stretches(stretches, flat)


def _batches(ranges: Iterable[tuple[Window, int, int]]) -> Iterator[list[_Range]]:
    """Group neighbours of one framework. NumPy's go alone: they gain nothing, and so stay in the processor's cache."""
    batch: list[_Range] = []
    room = 0
    for window, start, stop in ranges:
        stop = max(start, min(stop, window.nbytes))
        needed = window.nbytes if start == 0 and window.nbytes <= WINDOW else stop - start  # so that it stays whole
        if batch and (needed > room or window.adapter is NUMPY or window.adapter.kind != batch[0].window.adapter.kind):
            yield batch
            batch = []
        if not batch:
            room = WINDOW
        batch.append(_Range(window, start, stop))
        room -= stop - start
    if batch:
        yield batch


def _lay_out(batch: list[_Range]) -> tuple[list[np.ndarray], list[tuple[list[Stretch], np.ndarray]]]:
    """Give a batch room in scratch memory. Return the bytes of each range, and a transfer for each device and dtype."""
    adapter = batch[0].window.adapter
    groups: dict[tuple[str | None, DType], list[tuple[int, Stretch]]] = {}
    size = 0
    for index, (window, start, stop) in enumerate(batch):
        if start < stop:
            itemsize = window.dtype.itemsize
            stretch = Stretch(window.array, start // itemsize, (stop - 1) // itemsize + 1, window.axes)
            groups.setdefault((adapter.device(window.array), window.dtype), []).append((index, stretch))
            size += stretch.size * itemsize
    raw = adapter.scratch(size + _ALIGNMENT * (len(groups) - 1)) if groups else np.empty(0, np.uint8)
    shares = [raw[:0]] * len(batch)
    transfers = []
    used = 0
    for (_, dtype), members in groups.items():
        first = used = used + -used % _ALIGNMENT
        for index, stretch in members:
            _, start, stop = batch[index]
            skipped = start % dtype.itemsize
            shares[index] = raw[used + skipped : used + skipped + stop - start]
            used += stretch.size * dtype.itemsize
        transfers.append((_joined([stretch for _, stretch in members]), raw[first:used].view(dtype)))
    return shares, transfers


def _joined(stretches: list[Stretch]) -> list[Stretch]:
    joined = stretches[:1]
    for stretch in stretches[1:]:
        last = joined[-1]
        if stretch.array is last.array and stretch.axes == last.axes and stretch.start == last.stop:
            joined[-1] = last._replace(stop=stretch.stop)
        else:
            joined.append(stretch)
    return joined


def flat_bytes(array: np.ndarray) -> np.ndarray:
    """View a C-contiguous array as its bytes."""
    return array.reshape(-1).view(np.uint8)


def to_bytes(data: bytes | np.ndarray | Window) -> bytes:
    """Return a copy of a blob's data."""
    if isinstance(data, bytes):
        return data
    if isinstance(data, np.ndarray):
        return data.tobytes()
    return b"".join(data.read(start, start + WINDOW).tobytes() for start in range(0, data.nbytes, WINDOW))


BlobData = bytes | np.ndarray | Window


def fill_from(blobs: Sequence[BlobData] | dict[int, Any]) -> Fill:
    """Return the reader of blobs that are in memory, by index: bytes, C-contiguous arrays or windows."""

    def fill(requests: list[tuple[int, int, np.ndarray]]) -> None:
        ranges = []
        pieces = []
        for index, offset, out in requests:
            data = blobs[index]
            raw = flat_bytes(out)
            if isinstance(data, Window):
                for start in range(0, len(raw), WINDOW):
                    pieces.append(raw[start : start + WINDOW])
                    ranges.append((data, offset + start, offset + start + len(pieces[-1])))
            elif len(raw) or offset:  # to read nothing at an offset checks the blob's size
                source = flat_bytes(data) if isinstance(data, np.ndarray) else to_bytes(data)
                raw[:] = np.frombuffer(source, np.uint8, len(raw), offset)
        for piece, read in zip(pieces, Window.read_all(ranges), strict=True):
            piece[:] = read

    return fill
