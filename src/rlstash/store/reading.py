"""Checked reads of chunks, straight into their targets where they can be."""

from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
import zstandard
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from rlstash.errors import CorruptCheckpoint
from rlstash.storage import Storage
from rlstash.store.format import MAX_CHUNK, Chunk, Record, count_chunks
from rlstash.text import quoted
from rlstash.threads import CORES, lazy, parallel

Request = tuple[int, int, NDArray[Any]]  # a blob, an offset in it, and the array to fill from there
Fill = Callable[[list[Request]], None]
Stored = dict[Chunk, memoryview]
_READ_BYTES = 2 << 20  # small enough to be hashed while it is still in the cache
_IMPOSSIBLE_OFFSET = 1 << 40  # only a damaged manifest names one


class Wanted(msgspec.Struct, gc=False):
    chunk: Chunk
    size: int
    path: str
    target: memoryview | None = None  # None: only check it
    skip: int = 0  # bytes of the chunk that come before the target


class Damage(NamedTuple):
    wanted: Wanted
    pack: str
    why: str


def raw(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Return the bytes of a C-contiguous array, uncopied."""
    if not array.flags.c_contiguous:
        raise ValueError("The store takes only C-contiguous arrays.")
    if array.dtype.kind in "fiub":  # quicker, but other dtypes may have no buffer
        return np.frombuffer(array, np.uint8)
    return array.reshape(-1).view(np.uint8)


@lru_cache(8192)  # the sizes of small blobs
def zeros_digest(size: int) -> bytes:
    return xxh3_128_digest(bytes(size))


def as_it_is(patch: Chunk, path: str) -> Wanted:
    return Wanted(patch, min(patch.length, MAX_CHUNK), path)


def damaged(where: str, damage: list[Damage]) -> CorruptCheckpoint:
    first, *others = dict.fromkeys(each.wanted.path for each in damage)
    also = f" Also damaged: {quoted(others, 5)}." if others else ""
    return CorruptCheckpoint(
        f"{where}: the array {first!r} is damaged: {damage[0].pack} {damage[0].why}.{also} "
        "Use another checkpoint; `rlstash verify` lists the undamaged ones."
    )


def chunks_of(blob: Record, where: str, start: int = 0, target: memoryview | None = None) -> list[Wanted]:
    """Return the chunks that fill `target` from `start` on; without a target, all of them."""
    step = blob.chunk_size
    if len(blob.chunks) == 1 and 0 < blob.size <= step:  # a state may have very many of these
        return [Wanted(blob.chunks[0], blob.size, blob.path, target, start)]
    stop = blob.size if target is None else start + len(target)
    blob.check_covered(where)
    wanted = []
    for index in range(start // step, count_chunks(stop, step)):
        offset = index * step - start  # in the target; negative if the chunk starts before it
        part = None if target is None else target[max(offset, 0) : offset + step]
        wanted.append(Wanted(blob.chunks[index], blob.size_of(index), blob.path, part, max(-offset, 0)))
    return wanted


def fetch(storage: Storage, packs: dict[int, str], wanted: list[Wanted], stored: Stored | None = None) -> list[Damage]:
    """Read and check chunks, and return those that are damaged. Any `stored` gets their bytes as they lie there."""
    request_bytes = max(_READ_BYTES, 8 * storage.merge_gap)
    if request_bytes > _READ_BYTES:  # a bucket
        threads = storage.streams
    else:  # local reads are bound by the cores, and small ones by the interpreter
        threads = min(max(2, CORES), count_chunks(sum(each.size for each in wanted), _READ_BYTES))

    def read(neighbours: list[Wanted]) -> list[Damage]:
        return _read(storage, packs.get(neighbours[0].chunk.pack), neighbours, stored)

    found = parallel(read, _neighbours(wanted, storage.merge_gap, request_bytes), threads)
    return [damage for some in found for damage in some]


def _neighbours(wanted: list[Wanted], merge_gap: int, request_bytes: int) -> list[list[Wanted]]:
    """Group the chunks that one request can fetch."""
    groups: list[list[Wanted]] = []
    previous = None
    start = end = unpacked = 0
    for each in sorted(wanted, key=attrgetter("chunk.pack", "chunk.offset")):
        chunk = each.chunk
        same_pack = previous is not None and chunk.pack == previous.pack
        near = same_pack and (0 <= chunk.offset - end <= merge_gap or chunk == previous)
        full = end - start >= request_bytes or unpacked >= 4 * request_bytes
        if full or not near:
            groups.append([])
            start = chunk.offset
            unpacked = 0
        groups[-1].append(each)
        previous = chunk
        end = chunk.offset + chunk.length
        unpacked += each.size
    return groups


def _read(storage: Storage, pack: str | None, wanted: list[Wanted], kept: Stored | None) -> list[Damage]:
    """Fetch neighbours in one pack with one request."""
    start = wanted[0].chunk.offset
    buffers, stored, stop = _buffers(wanted)
    end = start  # of what was read
    short = "is cut off"
    if pack and start < stop < _IMPOSSIBLE_OFFSET:
        try:
            end += storage.read_into(pack, start, buffers)
        except FileNotFoundError:
            short = "is missing"
    if kept is not None:
        kept.update(zip((each.chunk for each in wanted), stored, strict=True))
    name = pack or "its pack"
    checker = Checker()
    damage = []
    for each, data in zip(wanted, stored, strict=True):
        chunk = each.chunk
        if chunk.length and chunk.offset + chunk.length > end:
            damage.append(Damage(each, name, short))
        elif not checker.deliver(each, data):
            damage.append(Damage(each, name, "fails its checksum"))
    return damage


def _buffers(wanted: list[Wanted]) -> tuple[list[memoryview], list[memoryview], int]:
    """Return the buffers of one request, gaps included; the one that holds each chunk; and the offset of their end."""
    buffers: list[memoryview] = []
    stored: list[memoryview] = []
    end = wanted[0].chunk.offset
    for each in wanted:
        chunk = each.chunk
        target = each.target
        if chunk.offset < end:  # the same chunk again
            stored.append(stored[-1])
            continue
        if chunk.offset > end:
            buffers.append(memoryview(bytearray(chunk.offset - end)))
        if target is None or not chunk.length == each.size == len(target):  # compressed, or only partly wanted
            target = memoryview(bytearray(min(chunk.length, each.size)))
        buffers.append(target)
        stored.append(target)
        end = chunk.offset + len(target)
    return buffers, stored, end


class Checker:
    @lazy
    def _decompressor(self) -> zstandard.ZstdDecompressor:
        return zstandard.ZstdDecompressor(max_window_size=1 << 23)

    def deliver(self, wanted: Wanted, data: memoryview) -> bool:
        """Put a chunk's stored bytes into its target, and say whether they are undamaged."""
        chunk = wanted.chunk
        size = wanted.size
        target = wanted.target
        if not chunk.length:
            _fill_with_zeros(target)
            return chunk.digest == zeros_digest(size)
        if chunk.length != size:
            whole = target if target is not None and len(target) == size else memoryview(bytearray(size))
            data = _unpack(self._decompressor, data, whole)
        if xxh3_128_digest(data) != chunk.digest or len(data) != size:
            return False
        if target is not None and data is not target:
            target[:] = data[wanted.skip : wanted.skip + len(target)]
        return True


def _fill_with_zeros(target: memoryview | None) -> None:
    # Untouched pages of a new buffer cost no memory until they are written.
    if target is not None and xxh3_128_digest(target) != zeros_digest(len(target)):
        np.frombuffer(target, np.uint8).fill(0)


def _unpack(decompressor: zstandard.ZstdDecompressor, data: memoryview, target: memoryview) -> memoryview:
    try:
        count = decompressor.stream_reader(data).readinto(target)
    except zstandard.ZstdError:
        count = 0
    return target if count == len(target) else target[:0]
