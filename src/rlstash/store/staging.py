"""Bounded, reused memory between the caller's arrays and the threads that write them."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rlstash.threads import CORES, parallel, spawn

SLAB_BYTES = 32 << 20  # also the bound on a pack
MAX_SLABS = 12
_COPY_BYTES = 2 << 20  # one thread's share at a time
_CACHE_LINE = 64
_PIECE_OVERHEAD = 256  # what the interpreter spends on one small piece
_LEAF_OVERHEAD = 1024  # and on its place in the tree and the manifest, until the commit

Bytes = NDArray[np.uint8]
Piece = tuple[int, int, bytes | memoryview]  # a blob's index, a chunk's, and a copy of the chunks from there on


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
    """One save's copies. They are written after the caller has its state back, unless they do not all fit."""

    def __init__(self, spare: list[Bytes], write: Callable[[list[Piece]], None], streams: int) -> None:
        self._spare = spare
        self._write = write
        self._streams = streams
        self._turns = threading.Semaphore(streams)
        self._full: list[tuple[list[Piece], Bytes | None]] = []
        self._writing: deque[Future[None]] = deque()
        self._pieces: list[Piece] = []
        self._slab: Bytes | None = None
        self._used = 0
        self._copies: list[list[tuple[Bytes, Bytes]]] = [[]]
        self._share = 0  # bytes in the last of `_copies`, each of which is one thread's work
        self._from_windows: list[tuple[Bytes, Range]] = []
        self._leaves = 0

    def add_small(self, pieces: list[Piece], size: int) -> None:
        """Take copies that the caller made, of `size` bytes in all."""
        self._leaves += len(pieces)
        size += len(pieces) * _PIECE_OVERHEAD
        if self._used + size > SLAB_BYTES:
            self._seal()
        if self._full or self._writing:  # loose copies would come on top of the slabs, so only a slab's worth stay so
            slab = self._open_slab().data
            start = self._used
            for blob, chunk, data in pieces:
                target = slab[start : start + len(data)]
                start += len(data)
                target[:] = data
                self._pieces.append((blob, chunk, target))
        else:
            self._pieces += pieces
        self._used += size

    def add(self, blob: int, source: Bytes | Windowed, chunk_size: int, start: int, stop: int) -> None:
        """Stage `source[start:stop]`, which is whole chunks. The copy is complete only after `copy`."""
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
            self._pieces.append((blob, start // chunk_size, target.data))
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
        try:
            parallel(self._write_batch, [*self._full, (self._pieces, self._slab)], self._streams)
        finally:
            self.close()
        for future in self._writing:
            future.result()

    def close(self) -> None:
        """Wait for the writes, and let go of the copies: a `Staging` itself lives until a garbage collection."""
        for future in self._writing:
            future.exception()
        self._full = []
        self._from_windows = []
        self._pieces = []
        self._slab = None

    def _open_slab(self) -> Bytes:
        if self._slab is None:
            self._slab = self._spare.pop() if self._spare else np.empty(SLAB_BYTES, np.uint8)
        return self._slab

    def _seal(self) -> None:
        """Close the open slab. Once all are taken, start writing, and wait until one is free again."""
        self._full.append((self._pieces, self._slab))
        self._pieces = []
        self._slab = None
        self._used = 0
        slabs = max(2, MAX_SLABS - self._leaves * _LEAF_OVERHEAD // SLAB_BYTES)
        if len(self._full) + len(self._writing) >= slabs:
            self.copy()
            while self._full:
                self._writing.append(spawn(partial(self._write_batch, self._full.pop(0))))
            while len(self._writing) >= slabs:
                self._writing[0].result()
                self._writing.popleft()

    def _write_batch(self, batch: tuple[list[Piece], Bytes | None]) -> None:
        pieces, slab = batch
        with self._turns:
            self._write(pieces)
        pieces.clear()
        if slab is not None:
            self._spare.append(slab)


def _copy(pairs: list[tuple[Bytes, Bytes]]) -> None:
    for target, source in pairs:
        target[:] = source
