"""How finely one save cuts its blobs. The same bytes must be cut as they were, or they would share no chunk."""

import math

from rlstash.store.format import MAX_CHUNK, Record
from rlstash.store.inputs import Blob
from rlstash.store.last_save import MIN_CHUNK, LastSave

_CHUNKS_IN_ALL = 1024  # or about that: finer chunks would save more bytes, but each costs time
_CHUNKS_PER_BLOB = 256
_JOINT_SCALE = 4096  # a blob of n times this size gets about the root of n chunks


class ChunkSizes:
    def __init__(self, last: LastSave, total_bytes: int, large_blobs: int) -> None:
        self._last = last
        self._by_size = dict(last.chunk_sizes)
        self._largest = total_bytes // _CHUNKS_IN_ALL
        fair_share = _CHUNKS_IN_ALL // (1 + large_blobs)
        self._chunks_each = min(_CHUNKS_PER_BLOB, max(2, fair_share))

    def choose(self, blob: Blob, size: int, old: Record | None) -> int:
        if blob.ring:
            return _near(min(self._largest, size // _CHUNKS_PER_BLOB), size, old)
        ideal = min(self._largest, size // self._chunks_each)
        if _may_be_growing(blob, size, self._last):
            return _near(ideal, size, old)
        # The items of a list that shifts change their paths, but not their sizes.
        if size not in self._by_size:
            self._by_size[size] = _near(ideal, size, old)
        return self._by_size[size]


class SizesForAllRanks:
    """They go by a blob's own size. The rest of the state differs by rank, and equal blobs must be cut alike."""

    def __init__(self, last: LastSave) -> None:
        self._last = last

    def choose(self, blob: Blob, size: int, old: Record | None) -> int:
        if blob.ring:
            return _near(size // _CHUNKS_PER_BLOB, size, old)
        if old and old.size != size and not _may_be_growing(blob, size, self._last):
            old = None
        return _near(math.isqrt(size * _JOINT_SCALE), size, old)


def _may_be_growing(blob: Blob, size: int, last: LastSave) -> bool:
    """Such a buffer keeps its chunks, even when it reaches another blob's size."""
    return size > MAX_CHUNK and blob.path in last.steady


def _near(ideal: int, size: int, old: Record | None) -> int:
    # A new size shares no chunk with the old one, so it has to be much better.
    if old and (old.size == size or old.chunk_size * 8 > min(ideal, MAX_CHUNK)):
        return old.chunk_size
    power_of_two = 1 << max(0, ideal - 1).bit_length()
    return min(MAX_CHUNK, max(MIN_CHUNK, power_of_two))
