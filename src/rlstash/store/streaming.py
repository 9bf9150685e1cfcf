"""A stored checkpoint as the input of another save, read a piece at a time and never whole."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from rlstash.store.staging import Bytes
from rlstash.store.stored import StoredCheckpoint

_BATCH_BYTES = 16 << 20
_SMALL_BLOB = 1 << 20  # blobs up to this size are fetched many at once, since a request is slow


class _Stream:
    def __init__(self, checkpoint: StoredCheckpoint, report: Callable[[int], None]) -> None:
        self._checkpoint = checkpoint
        self._report = report
        self._sizes = [blob.size for blob in checkpoint.body.contents.blobs]
        self._batch: dict[int, Bytes] = {}
        self._bytes_read = 0

    def read(self, blob: int, start: int, stop: int) -> Bytes:
        self._bytes_read += stop - start
        self._report(min(self._bytes_read, self._checkpoint.head.total_bytes))  # the writer may look at bytes twice
        if self._sizes[blob] > _SMALL_BLOB:
            piece = np.empty(min(stop, self._sizes[blob]) - start, np.uint8)
            self._checkpoint.fill([(blob, start, piece)])
            return piece
        if blob not in self._batch:
            self._batch = self._read_small_blobs(blob)
        return self._batch[blob][start:stop]

    def _read_small_blobs(self, first: int) -> dict[int, Bytes]:
        batch = {}
        room = _BATCH_BYTES
        for index in range(first, len(self._sizes)):
            if room <= 0:
                break
            if self._sizes[index] <= _SMALL_BLOB:
                batch[index] = np.empty(self._sizes[index], np.uint8)
                room -= self._sizes[index]
        self._checkpoint.fill([(index, 0, array) for index, array in batch.items()])
        return batch


class _Window(NamedTuple):
    stream: _Stream
    blob: int
    nbytes: int

    def identity(self) -> object:
        return self

    @staticmethod
    def read_all(ranges: Iterable[tuple["_Window", int, int]]) -> Iterator[Bytes]:
        return (window.stream.read(window.blob, start, stop) for window, start, stop in ranges)


class _Blob(NamedTuple):
    path: str
    data: _Window
    ring: None = None
    twin: int | None = 0


class StreamedTree(NamedTuple):
    structure: object
    blobs: list[_Blob]


def stream_trees(checkpoint: StoredCheckpoint, report: Callable[[int], None]) -> dict[str, StreamedTree]:
    """Return a checkpoint's trees as `Writer.save` takes them. `report` hears of the bytes read so far."""
    body = checkpoint.body
    stream = _Stream(checkpoint, report)
    blobs = [_Blob(blob.path, _Window(stream, index, blob.size)) for index, blob in enumerate(body.contents.blobs)]
    starts = [tree.first_blob for tree in body.trees.values()]
    ends = [*starts[1:], len(blobs)]
    trees = {}
    for (name, tree), end in zip(body.trees.items(), ends, strict=True):
        trees[name] = StreamedTree(tree.structure, blobs[tree.first_blob : end])
    return trees
