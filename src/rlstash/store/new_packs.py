"""Chunks on their way into new packs: hashed, compressed where that pays, and laid one after the other."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from itertools import accumulate, pairwise

import zstandard
from xxhash import xxh3_128_digest

from rlstash.storage import Buffer
from rlstash.store.format import Chunk
from rlstash.store.reading import zeros_digest
from rlstash.store.staging import SmallBlobs

_PROBE_BYTES = 4096
_BLOBS_PER_PROBE = 64  # of those that are one chunk each
_PATIENCE = 8  # after this many probes in a row have failed, the next is made only after `_UNPROBED_BYTES`
_UNPROBED_BYTES = 256 << 10
_SMALLEST_COMPRESSED = 1024
_WORTH_COMPRESSING = 0.8
_TINY = 512  # bytes this few are quicker to copy than to point at
_SKEWED_FROM = 256 << 10
_PAGE_BYTES = 4096
_SKEW_BYTES = 32
_SECTORS = 4

_Part = bytes | memoryview


class Stretch:
    """Staged bytes, cut into chunks. One sample of them decides whether they are compressed.

    Args:
        bounds: where each chunk starts, and where the last one ends.
        long_lived: whether the new ones among them are likely to stay as they are.
        sectors: for each chunk of a ring, the part of the ring that it lies in.
    """

    def __init__(self, data: memoryview, bounds: list[int], long_lived: bool, sectors: Sequence[int] = ()) -> None:
        self.data = data
        self.sectors = sectors
        self.long_lived = long_lived
        source = data.tobytes() if len(data) < _TINY * (len(bounds) - 1) else data
        self.parts: list[_Part] = [source[start:stop] for start, stop in pairwise(bounds)]
        self.digests = list(map(xxh3_128_digest, self.parts))


def cut_piece(data: memoryview, chunk_size: int, long_lived: bool) -> Stretch:
    return Stretch(data, [*range(0, len(data), chunk_size), len(data)], long_lived)


def cut_ring_piece(data: memoryview, chunk_size: int, first_chunk: int, ring_bytes: int) -> Stretch:
    starts = range(0, len(data), chunk_size)
    offset = first_chunk * chunk_size
    sectors = [(offset + start) * _SECTORS // ring_bytes for start in starts]
    return Stretch(data, [*starts, len(data)], long_lived=True, sectors=sectors)


def cut_small_blobs(blobs: SmallBlobs) -> Iterator[Stretch]:
    start = 0
    for first in range(0, len(blobs.sizes), _BLOBS_PER_PROBE):
        bounds = [0, *accumulate(blobs.sizes[first : first + _BLOBS_PER_PROBE])]
        stop = start + bounds[-1]
        yield Stretch(blobs.data[start:stop], bounds, long_lived=False)
        start = stop


class _PackSet:
    """Two packs, since weights are dead by the next save, and would stay on disk as long as replay rows beside them.

    Rings have a pack for each sector, so that their packs die one by one as they turn, and none need be rewritten.
    """

    def __init__(self, numbers: Iterator[int]) -> None:
        self.short_lived = NewPack(next(numbers))
        self.long_lived = NewPack(next(numbers))
        self.by_sector: dict[int, NewPack] = defaultdict(lambda: NewPack(next(numbers)))


class NewPacks:
    """The parts in `Keep.drop` have a set of packs to themselves, which a drop frees whole.

    Args:
        known: the chunks of the last commit, by digest.
        unusable: the numbers of its packs that must not be built on.
        lent: the digests of chunks that another rank stores. Like zeros, they get no place here.
    """

    def __init__(
        self, numbers: Iterator[int], known: dict[bytes, Chunk], unusable: set[int], lent: Container[bytes]
    ) -> None:
        self._sets: dict[bool, _PackSet] = defaultdict(lambda: _PackSet(numbers))  # by whether a drop frees it
        self._known = known
        self._unusable = unusable
        self._lent = lent
        self._compressor = _Compressor()

    def place(self, stretch: Stretch, to_drop: Iterator[bool]) -> list[Chunk]:
        """Find each chunk a place: the one that it had in the last commit, or one in a new pack.

        `to_drop` says for one chunk after another whether it belongs to a part in `Keep.drop`.
        """
        compressible = None
        chunks = []
        for index, (digest, part) in enumerate(zip(stretch.digests, stretch.parts, strict=True)):
            packs = self._sets[next(to_drop)]
            old = self._known.get(digest)
            if old is not None and old.pack not in self._unusable:
                chunks.append(old)
            elif digest == zeros_digest(len(part)) or digest in self._lent:
                chunks.append(Chunk(digest, 0, 0, 0))
            else:
                pack = packs.short_lived if old is None and not stretch.long_lived else packs.long_lived
                if stretch.sectors:
                    pack = packs.by_sector[stretch.sectors[index]]
                if len(part) >= _SMALLEST_COMPRESSED and digest not in pack.chunks:
                    if compressible is None:
                        compressible = self._compressor.is_worth_trying(stretch.data)
                    if compressible:
                        part = self._compressor.compress(part)
                chunks.append(pack.add(digest, part))
        return chunks

    def filled(self) -> list["NewPack"]:
        found = []
        for packs in self._sets.values():
            found += [packs.short_lived, packs.long_lived, *packs.by_sector.values()]
        return [pack for pack in found if pack.size]

    def short_lived_numbers(self) -> list[int]:
        return [packs.short_lived.number for packs in self._sets.values()]


class _Compressor:
    def __init__(self) -> None:
        self._zstd = zstandard.ZstdCompressor(level=1)
        self._failed_probes = 0  # in a row
        self._unprobed_bytes = 0

    def is_worth_trying(self, data: memoryview) -> bool:
        """Try a sample from two places: float weights gain too little to be worth the time."""
        if len(data) <= _PROBE_BYTES:
            return True
        self._unprobed_bytes += len(data)
        if self._failed_probes >= _PATIENCE and self._unprobed_bytes < _UNPROBED_BYTES:
            return False
        half = _PROBE_BYTES // 2
        third = len(data) // 3
        sample = b"".join((data[third : third + half], data[-half:]))
        shrinks = len(self._zstd.compress(sample)) < _WORTH_COMPRESSING * len(sample)
        self._failed_probes = 0 if shrinks else self._failed_probes + 1
        self._unprobed_bytes = 0
        return shrinks

    def compress(self, data: _Part) -> _Part:
        packed = self._zstd.compress(data)
        if len(packed) >= _WORTH_COMPRESSING * len(data):
            return data
        if isinstance(data, bytes) or data.readonly:
            return packed
        data[: len(packed)] = packed  # back into staging, so that memory stays bounded
        return data[: len(packed)]


class NewPack:
    def __init__(self, number: int) -> None:
        self.number = number
        self.size = 0
        self.chunks: dict[bytes, Chunk] = {}  # by digest
        self._parts: list[Buffer] = []

    def add(self, digest: bytes, data: Buffer) -> Chunk:
        if digest in self.chunks:
            return self.chunks[digest]
        length = len(data)
        # A large NumPy array starts 16 bytes into a page. AMD's Zen 3 copies three times more slowly to an address
        # that is just past the source's place in its page, so a read from a page's start would crawl.
        if length >= _SKEWED_FROM and self.size % _PAGE_BYTES == 0:
            self._parts.append(bytes(_SKEW_BYTES))
            self.size += _SKEW_BYTES
        chunk = Chunk(digest, self.number, self.size, length)
        self.chunks[digest] = chunk
        self._parts.append(data)
        self.size += length
        return chunk

    def parts(self) -> list[Buffer]:
        return [b"".join(self._parts)] if self.size < _TINY * len(self._parts) else self._parts
