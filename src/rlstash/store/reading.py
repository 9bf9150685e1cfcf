"""Checked reads of chunks, straight into their targets where they can be."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import zstandard
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from rlstash.errors import CorruptCheckpoint
from rlstash.storage import Storage
from rlstash.store.format import Chunk, Contents, Record
from rlstash.threads import CORES, parallel

Request = tuple[int, int, NDArray[Any]]  # a blob, an offset in it, and the array to fill from there
Fill = Callable[[list[Request]], None]
_READ_BYTES = 2 << 20  # small enough to be hashed while it is still in the cache


class Wanted(NamedTuple):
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
    return np.frombuffer(array, np.uint8) if array.dtype.kind in "fiub" else array.reshape(-1).view(np.uint8)


@lru_cache(256)
def zeros_digest(size: int) -> bytes:
    return xxh3_128_digest(bytes(size))


def reader(storage: Storage, contents: Contents, where: str) -> Fill:
    """Return a function that fills each (blob, offset, array) in a list, or raises `CorruptCheckpoint`."""
    packs = {pack.number: pack.name for pack in contents.packs}

    def fill(requests: list[Request]) -> None:
        wanted: list[Wanted] = []
        for index, start, array in requests:
            if not 0 <= index < len(contents.blobs) or not 0 <= start <= contents.blobs[index].size - array.nbytes:
                raise CorruptCheckpoint(f"{where} is damaged: an array does not match the size of its stored bytes.")
            if array.nbytes:
                wanted += chunks_of(contents.blobs[index], where, start, raw(array).data)
        if damage := fetch(storage, packs, wanted):
            paths = list(dict.fromkeys(each.wanted.path for each in damage))
            more = f" (and {len(paths) - 1} more: {', '.join(map(repr, paths[1:6]))})" if len(paths) > 1 else ""
            raise CorruptCheckpoint(
                f"{where}: the array {paths[0]!r}{more} is damaged: {damage[0].pack} {damage[0].why}. "
                "Use another checkpoint; `rlstash verify` lists the sound ones."
            )

    return fill


def chunks_of(blob: Record, where: str, start: int = 0, target: memoryview | None = None) -> Iterator[Wanted]:
    """Yield the chunks that fill `target` from `start` on; without a target, all of them."""
    step, stop = blob.chunk_size, blob.size if target is None else start + len(target)
    if len(blob.chunks) != -(-blob.size // step):
        raise CorruptCheckpoint(f"{where}: the array {blob.path!r} is damaged: its chunks do not cover it.")
    for index in range(start // step, -(-stop // step)):
        at = index * step - start
        part = None if target is None else target[max(at, 0) : at + step]
        yield Wanted(blob.chunks[index], blob.size_of(index), blob.path, part, max(-at, 0))


def fetch(storage: Storage, packs: dict[int, str], wanted: list[Wanted]) -> list[Damage]:
    """Read and check chunks, and return those that are damaged."""
    limit = max(_READ_BYTES, 8 * storage.merge_gap)
    reads: list[list[Wanted]] = []
    pack = first = end = unpacked = total = -1
    for each in sorted(wanted, key=lambda each: (each.chunk.pack, each.chunk.offset)):
        chunk = each.chunk
        near = chunk.pack == pack and (0 <= chunk.offset - end <= storage.merge_gap or chunk == reads[-1][-1].chunk)
        if not near or end - first >= limit or unpacked >= 4 * limit:
            reads.append([])
            pack, first, unpacked = chunk.pack, chunk.offset, 0
        reads[-1].append(each)
        end = chunk.offset + chunk.length
        unpacked += each.size
        total += each.size
    # Local reads are bound by the cores, and small ones by the interpreter.
    threads = storage.streams if limit > _READ_BYTES else min(max(2, CORES), 1 + total // _READ_BYTES)
    found = parallel(lambda read: _read(storage, packs.get(read[0].chunk.pack), read), reads, threads)
    return [damage for some in found for damage in some]


def _read(storage: Storage, pack: str | None, wanted: list[Wanted]) -> list[Damage]:
    """Fetch neighbours in one pack with one request."""
    start = end = wanted[0].chunk.offset
    buffers: list[memoryview] = []
    stored: list[memoryview] = []
    for chunk, size, _, target, _ in wanted:
        if chunk.offset < end:  # the same chunk again
            stored.append(stored[-1])
            continue
        if chunk.offset > end:
            buffers.append(memoryview(bytearray(chunk.offset - end)))
        if target is None or not chunk.length == size == len(target):
            target = memoryview(bytearray(min(chunk.length, size)))
        buffers.append(target)
        stored.append(target)
        end = chunk.offset + len(target)
    short = "is cut off"
    try:
        end = start + (storage.read_into(pack, start, buffers) if pack and start < end < 1 << 40 else 0)
    except FileNotFoundError:
        end, short = start, "is missing"
    damage, decompressor = [], None
    for each, data in zip(wanted, stored, strict=True):
        chunk, size, _, target, skip = each
        if chunk.length and chunk.offset + chunk.length > end:
            damage.append(Damage(each, pack or "its pack", short))
            continue
        if not chunk.length:
            sound = chunk.digest == zeros_digest(size)
            # Untouched pages of a new buffer cost no memory until they are written.
            if target is not None and xxh3_128_digest(target) != zeros_digest(len(target)):
                np.frombuffer(target, np.uint8).fill(0)
        else:
            if chunk.length != size:
                decompressor = decompressor or zstandard.ZstdDecompressor(max_window_size=1 << 23)
                whole = target if target is not None and len(target) == size else memoryview(bytearray(size))
                data = _unpack(decompressor, data, whole)
            sound = xxh3_128_digest(data) == chunk.digest and len(data) == size
            if sound and target is not None and data is not target:
                target[:] = data[skip : skip + len(target)]
        if not sound:
            damage.append(Damage(each, pack or "its pack", "fails its checksum"))
    return damage


def _unpack(decompressor: zstandard.ZstdDecompressor, data: memoryview, target: memoryview) -> memoryview:
    try:
        count = decompressor.stream_reader(data).readinto(target)
    except zstandard.ZstdError:
        count = 0
    return target if count == len(target) else target[:0]
