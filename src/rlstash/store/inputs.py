"""The blobs that a save is given: the caller's own arrays, or one copy of them all if they are small."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rlstash.store.staging import Bytes, Windowed, read_windows
from rlstash.threads import lazy

_SMALL_STATE = 4 << 20
_MOST_ITEMS_COUNTED = 100_000  # so that weights beside a long replay still have room in staging


class Blob(Protocol):
    @property
    def path(self) -> str: ...
    @property
    def data(self) -> NDArray[Any] | Windowed: ...
    @property
    def ring(self) -> tuple[int, int | None] | None: ...  # rows, and rows ever added if that is known
    @property
    def twin(self) -> int | None: ...  # the lowest rank of the job that may have the same bytes at this path


class Live:
    """Blobs that are good only while the caller waits."""

    def __init__(self, blobs: Sequence[Blob]) -> None:
        self.paths = [blob.path for blob in blobs]
        self.sizes = [blob.data.nbytes for blob in blobs]
        self._blobs = blobs

    def blob(self, index: int) -> Blob:
        return self._blobs[index]

    def leaves(self) -> int:
        """Return about how many take memory of their own. A window may be joined from `item_count` of them.

        Those cost half as much as a blob, and mostly in a resume, whose memory the process keeps.
        """
        items = sum(getattr(blob.data, "item_count", 0) for blob in self._blobs if type(blob.data) is not np.ndarray)
        return len(self._blobs) + min(items, _MOST_ITEMS_COUNTED) // 2

    def joined(self, indexes: list[int]) -> bytes:
        arrays = [self._blobs[index].data for index in indexes]
        from_windows = read_windows([(data, 0, data.nbytes) for data in arrays if not isinstance(data, np.ndarray)])
        return b"".join([(data if isinstance(data, np.ndarray) else next(from_windows)).tobytes() for data in arrays])


class _CopiedBlob(NamedTuple):
    path: str
    data: Bytes
    ring: None = None
    twin: None = None


class Copied:
    """Blobs that lie one after the other in a private copy."""

    def __init__(self, paths: list[str], sizes: list[int], copy: bytes) -> None:
        self.paths = paths
        self.sizes = sizes
        self._copy = copy

    def blob(self, index: int) -> Blob:
        data = np.frombuffer(self._copy, np.uint8, self.sizes[index], self._starts[index])
        return _CopiedBlob(self.paths[index], data)

    def leaves(self) -> int:
        return len(self.paths)

    def joined(self, indexes: list[int]) -> bytes:
        starts = self._starts
        return b"".join([self._copy[starts[index] : starts[index + 1]] for index in indexes])

    @lazy
    def _starts(self) -> list[int]:
        return [0, *accumulate(self.sizes)]


def copy_if_small(blobs: Sequence[Blob]) -> Copied | None:
    """Copy a small state in one call, which is quicker than choosing what to copy."""
    arrays: list[Any] = [blob.data for blob in blobs if not blob.ring and isinstance(blob.data, np.ndarray)]
    sizes = [array.nbytes for array in arrays]
    if len(arrays) < len(blobs) or sum(sizes) > _SMALL_STATE:
        return None
    return Copied([blob.path for blob in blobs], sizes, b"".join(arrays))
