"""A patch: which items of a chunk changed, and by how much. docs/format.md has the encoding.

Items count as unsigned integers, so a float that moves to its neighbour changes by 1, and nothing is rounded.
"""

from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from rlstash.storage import Buffer
from rlstash.store.staging import Bytes

Numbers = NDArray[Any]  # unsigned

WIDTHS = 1, 2, 4, 8  # of an item, or of a gap, in bytes
_HEADER_BYTES = 2
_UNSIGNED = {width: np.dtype(f"<u{width}") for width in WIDTHS}


class BadPatch(Exception):
    """It cannot be decoded, or does not fit its chunk."""


class Patcher:
    """For one thread."""

    def __init__(self) -> None:
        self._compressor = zstandard.ZstdCompressor(level=1)
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 23)

    def make(self, old: Bytes, new: Bytes, width: int, most_bytes: float) -> bytes | None:
        """Return the patch between two chunks of one size, or None if it would be larger than `most_bytes`."""
        before, after = old.view(_UNSIGNED[width]), new.view(_UNSIGNED[width])
        is_changed = before != after
        if np.count_nonzero(is_changed) > min(most_bytes, len(after) / 2):  # a change takes about a byte, at the least
            return None
        positions = np.flatnonzero(is_changed)
        gaps = positions.copy()
        gaps[1:] -= positions[:-1]
        gap_width = next(each for each in WIDTHS if gaps.max(initial=0) < 256**each)
        changes = _zigzag(after[positions] - before[positions])
        planes = [*_planes(gaps.astype(_UNSIGNED[gap_width])), *_planes(changes)]
        patch = bytes([width, gap_width]) + self._compressed(planes)
        return patch if len(patch) <= most_bytes else None

    def apply(self, patch: Buffer, chunk: Bytes, backwards: bool = False) -> None:
        """Change the chunk in place, or raise `BadPatch`. Only its digest can tell whether the result is right."""
        try:
            width, gap_width = patch[:_HEADER_BYTES]
            items = chunk.view(_UNSIGNED[width])
            planes = self._decompressed(patch[_HEADER_BYTES:], len(items) * (gap_width + width))
            planes = planes.reshape(gap_width + width, -1)
            positions = _joined(planes[:gap_width]).astype(np.intp)
            np.cumsum(positions, out=positions)
            changes = _unzigzag(_joined(planes[gap_width:]))
            np.add.at(items, positions, -changes if backwards else changes)
        except (zstandard.ZstdError, ValueError, LookupError) as error:
            raise BadPatch(str(error)) from None

    def _compressed(self, planes: list[Bytes]) -> bytes:
        """Each plane is a block of its own, and so gets its own table of codes."""
        stream = self._compressor.compressobj(size=sum(map(len, planes)))
        blocks = [stream.compress(plane.data) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for plane in planes]
        return b"".join([*blocks, stream.flush()])

    def _decompressed(self, frame: Buffer, most_bytes: int) -> Bytes:
        if not 0 <= zstandard.frame_content_size(frame) <= most_bytes:
            raise ValueError("it is longer than its chunk allows")
        return np.frombuffer(self._decompressor.decompress(frame), np.uint8)


def _zigzag(changes: Numbers) -> Numbers:
    """Number them 0, -1, 1, -2, ..., so that a small change has only zeros in its high bytes."""
    one, sign_bit = changes.dtype.type(1), changes.dtype.type(8 * changes.itemsize - 1)
    return np.asarray((changes << one) ^ -(changes >> sign_bit))


def _unzigzag(numbers: Numbers) -> Numbers:
    one = numbers.dtype.type(1)
    return np.asarray((numbers >> one) ^ -(numbers & one))


def _planes(numbers: Numbers) -> list[Bytes]:
    """Return the lowest byte of each number, then the next byte of each, and so on."""
    return [np.ascontiguousarray(plane) for plane in numbers.view(np.uint8).reshape(-1, numbers.itemsize).T]


def _joined(planes: Bytes) -> Numbers:
    numbers: Numbers = planes[-1].astype(_UNSIGNED[len(planes)])
    for plane in planes[-2::-1]:
        numbers <<= 8
        numbers |= plane
    return numbers
