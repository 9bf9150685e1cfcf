"""Reading streams. An array in a column has no blob of its own, so it is given a number that stands for its bytes."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from rlstash.tree.dtypes import raw_dtype
from rlstash.tree.records.columns import Stream

Request = tuple[int, int, np.ndarray]  # a blob, an offset in it, and the array to fill
Fill = Callable[[list[Request]], None]

_FIRST_STAND_IN = 1 << 62  # no tree has so many blobs
_BATCH_BYTES = 4 << 20


class Streams:
    def __init__(self, fill: Fill) -> None:
        self._fill = fill
        self._starts: dict[Stream, list[int]] = {}
        self._stand_ins: list[tuple[Stream, int]] = []

    def size(self, stream: Stream) -> int:
        return self._page_starts(stream)[-1]

    def read(self, stream: Stream, start: int, stop: int) -> np.ndarray:
        data = np.empty(stop - start, np.uint8)
        starts = self._page_starts(stream)
        if not 0 <= start <= stop <= starts[-1]:
            raise ValueError("a column is longer than its stream")
        requests = []
        for page in self._pages(stream, start, stop):
            low = max(start, starts[page])
            high = min(stop, starts[page + 1])
            requests.append((stream.first_blob + page, low - starts[page], data[low - start : high - start]))
        if requests:
            self._fill(requests)
        return data

    def numbers(self, stream: Stream, count: int, kinds: str) -> np.ndarray:
        dtype = raw_dtype(stream.dtype)
        if dtype.kind not in kinds or self.size(stream) != count * dtype.itemsize:
            raise ValueError("a stream does not fit its column")
        return self.read(stream, 0, self.size(stream)).view(dtype)

    def stand_in(self, stream: Stream, start: int) -> int:
        """Return a number by which `fill` reads the stream from `start` on, as if that were a blob."""
        self._stand_ins.append((stream, start))
        return _FIRST_STAND_IN + len(self._stand_ins) - 1

    def blobs(self, blob: int, size: int) -> range:
        """Return the real blobs that hold the first `size` bytes of a blob or a stand-in."""
        if blob < _FIRST_STAND_IN:
            return range(blob, blob + 1)
        stream, start = self._stand_ins[blob - _FIRST_STAND_IN]
        pages = self._pages(stream, start, start + size)
        return range(stream.first_blob + pages.start, stream.first_blob + pages.stop)

    def fill(self, requests: list[Request]) -> None:
        """Read blobs and stand-ins. Those of one stream that lie close together are read in one go."""
        if not self._stand_ins:
            self._fill(requests)
            return
        real = []
        batches: dict[tuple[Stream, int], list[tuple[int, np.ndarray]]] = defaultdict(list)
        for blob, offset, array in requests:
            if blob < _FIRST_STAND_IN:
                real.append((blob, offset, array))
            else:
                stream, start = self._stand_ins[blob - _FIRST_STAND_IN]
                batches[stream, (start + offset) // _BATCH_BYTES].append((start + offset, array))
        if real:
            self._fill(real)
        for (stream, _), batch in batches.items():
            low = min(start for start, _ in batch)
            data = self.read(stream, low, max(start + array.nbytes for start, array in batch))
            for start, array in batch:
                array.reshape(-1).view(np.uint8)[:] = data[start - low : start - low + array.nbytes]

    def _pages(self, stream: Stream, start: int, stop: int) -> range:
        starts = self._page_starts(stream)
        return range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop) if start < stop else 0)

    def _page_starts(self, stream: Stream) -> list[int]:
        if stream not in self._starts:
            self._starts[stream] = list(itertools.accumulate(stream.page_sizes, initial=0))
        return self._starts[stream]
