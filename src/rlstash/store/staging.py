"""Bounded, reused memory between the caller's arrays and the threads that write them."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rlstash.threads import CORES, parallel, spawn

SLAB_BYTES = 32 << 20  # also the bound on a pack
MAX_SLABS = 12
_COPY_BYTES = 2 << 20  # one thread's share at a time
_CACHE_LINE = 64
_PIECE_OVERHEAD = 256  # what the interpreter spends on one small blob while it is written
_LEAF_OVERHEAD = 3072  # and on any blob's place in the tree, in this manifest and in the last

Bytes = NDArray[np.uint8]
Piece = tuple[int, int, memoryview]  # a blob's index, a chunk's, and a copy of the chunks from there on


class SmallBlobs(NamedTuple):
    """Copies of blobs that are one chunk each, one after the other."""

    indexes: list[int]
    sizes: list[int]
    data: memoryview


@dataclass
class Batch:
    """One slab, and what lies in it."""

    slab: Bytes | None = None
    small: list[SmallBlobs] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    count: int | None = None  # of a save's batches, if this is its last


class Windowed(Protocol):
    """An array whose bytes are not laid out in host memory."""

    @property
    def nbytes(self) -> int: ...

    def identity(self) -> object:
        """Return a value that stays equal for as long as the array has the same memory."""

    @staticmethod
    def read_all(ranges: Iterable[tuple[Any, int, int]]) -> Iterator[NDArray[Any]]:
        """Yield the bytes of each (window of this class, start, stop), which are good until the next is asked for."""


Range = tuple[Windowed, int, int]


def read_windows(ranges: Iterable[Range]) -> Iterator[NDArray[Any]]:
    """Yield the bytes of each range. Ask for many at once: each transfer from a device takes its time."""
    for cls, alike in itertools.groupby(ranges, lambda each: type(each[0])):
        yield from cls.read_all(alike)


class Staging:
    """One save's copies. They are written after the caller has its state back, unless they do not all fit.

    Args:
        spare: slabs to use, and to give back.
        leaves: how many the state has. Each takes memory that the slabs must leave to it.
        is_copied: whether what is added is a private copy already, and small. It then needs no slab.
    """

    def __init__(
        self, spare: list[Bytes], write: Callable[[Batch], None], streams: int, leaves: int, is_copied: bool
    ) -> None:
        self._spare = spare
        self._most_slabs = max(2, MAX_SLABS - leaves * _LEAF_OVERHEAD // SLAB_BYTES)
        del spare[self._most_slabs :]
        self._is_copied = is_copied
        self._write = write
        self._streams = streams
        self._turns = threading.Semaphore(streams)
        self._full: list[Batch] = []
        self._writing: deque[Future[None]] = deque()
        self._open = Batch()
        self._sealed = 0
        self._used = 0
        self._copies: list[list[tuple[Bytes, Bytes]]] = [[]]
        self._share = 0  # bytes in the last of `_copies`, each of which is one thread's work
        self._from_windows: list[tuple[Bytes, Range]] = []

    def add_small(self, indexes: list[int], sizes: list[int], joined: bytes) -> None:
        """Stage the bytes of some blobs that are one chunk each."""
        if self._is_copied:
            self._open.small.append(SmallBlobs(indexes, sizes, memoryview(joined)))
            return
        cost = len(joined) + len(indexes) * _PIECE_OVERHEAD
        if self._used + cost > SLAB_BYTES:
            self._seal()
        target = self._open_slab()[self._used : self._used + len(joined)].data
        target[:] = joined
        self._open.small.append(SmallBlobs(indexes, sizes, target))
        self._used += cost

    def add(self, blob: int, source: Bytes | Windowed, chunk_size: int, start: int, stop: int) -> None:
        """Stage `source[start:stop]`, which is whole chunks. The copy is complete only after `copy`."""
        if self._is_copied and isinstance(source, np.ndarray):
            self._open.pieces.append((blob, start // chunk_size, source[start:stop].data))
            return
        while start < stop:
            size = min(stop - start, _COPY_BYTES)  # a multiple of every chunk size
            self._used += -self._used % _CACHE_LINE
            if self._used + size > SLAB_BYTES:
                self._seal()
            target = self._open_slab()[self._used : self._used + size]
            self._used += size
            if isinstance(source, np.ndarray):
                self._copies[-1].append((target, source if size == len(source) else source[start : start + size]))
                self._share += size
                if self._share >= _COPY_BYTES:
                    self._copies.append([])
                    self._share = 0
            else:
                self._from_windows.append((target, (source, start, start + size)))
            self._open.pieces.append((blob, start // chunk_size, target.data))
            start += size

    def copy(self) -> None:
        shares = self._copies
        self._copies = [[]]
        parallel(_copy, shares, min(CORES, len(shares) // 2))
        if self._from_windows:
            targets, ranges = zip(*self._from_windows, strict=True)
            self._from_windows = []
            for target, data in zip(targets, read_windows(ranges), strict=True):
                target[:] = data

    def write(self) -> None:
        """Write what is left, and wait for all of it."""
        self._open.count = self._sealed + 1
        try:
            parallel(self._write_batch, [*self._full, self._open], self._streams)
        finally:
            self.close()
        for future in self._writing:
            future.result()

    def close(self) -> None:
        """Wait for the writes, and let go of the copies."""
        for future in self._writing:
            future.exception()
        self._full = []
        self._from_windows = []
        self._open = Batch()

    def _open_slab(self) -> Bytes:
        if self._open.slab is None:
            self._open.slab = self._spare.pop() if self._spare else np.empty(SLAB_BYTES, np.uint8)
        return self._open.slab

    def _seal(self) -> None:
        """Close the open slab. Once all are taken, start writing, and wait until one is free again."""
        self._full.append(self._open)
        self._sealed += 1
        self._open = Batch()
        self._used = 0
        if len(self._full) + len(self._writing) >= self._most_slabs:
            self.copy()
            while self._full:
                self._writing.append(spawn(partial(self._write_batch, self._full.pop(0))))
            while len(self._writing) >= self._most_slabs:
                self._writing[0].result()
                self._writing.popleft()

    def _write_batch(self, batch: Batch) -> None:
        with self._turns:
            self._write(batch)
        batch.small.clear()
        batch.pieces.clear()
        if batch.slab is not None:
            self._spare.append(batch.slab)


def _copy(pairs: list[tuple[Bytes, Bytes]]) -> None:
    for target, source in pairs:
        target[:] = source
