"""A copy in memory of a run's newest blobs, which both a publisher and an updating follower keep."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rlstash.store.format import Contents, count_chunks
from rlstash.store.staging import Bytes

BlobKey = tuple[str, int]  # a path, and how many blobs before it have that too


class ShadowBlob:
    """One blob's chunks. Those that have never been filled take no memory.

    Attributes:
        digests: of what each chunk holds, or None where that is unknown.
    """

    def __init__(self, size: int, chunk_size: int) -> None:
        self.data = np.empty(size, np.uint8)
        self.chunk_size = chunk_size
        self.digests: list[bytes | None] = [None] * count_chunks(size, chunk_size)

    def chunk(self, index: int) -> Bytes:
        return self.data[index * self.chunk_size : (index + 1) * self.chunk_size]

    def fits(self, size: int, chunk_size: int) -> bool:
        return (len(self.data), self.chunk_size) == (size, chunk_size)


class LastPublish(NamedTuple):
    """What the next publish builds on. A copy may be of a later one that failed, as its digests show."""

    number: int
    contents: Contents
    copies: dict[BlobKey, ShadowBlob]


def keys_of(paths: Iterable[str]) -> list[BlobKey]:
    """Return what tells a blob from one checkpoint to the next. Keys with slashes can spell one path twice."""
    seen: Counter[str] = Counter()
    keys = []
    for path in paths:
        keys.append((path, seen[path]))
        seen[path] += 1
    return keys
