"""From staged copies to packs: hash, reuse, compress, write. All but `Packer.stage` runs in the background."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import zstandard
from xxhash import xxh3_128_digest

from rlstash.errors import StorageError
from rlstash.storage import Buffer, Storage
from rlstash.store.changes import Blob, Changes, copy_if_small
from rlstash.store.format import Chunk, Contents, Pack, Record, count_chunks
from rlstash.store.last_save import LastSave
from rlstash.store.reading import Wanted, fetch, zeros_digest
from rlstash.store.staging import Bytes, Piece, Staging
from rlstash.text import encodable
from rlstash.threads import lazy, parallel

_PACKS_CHECKED = 4  # each save checks the sizes of this many
_PROBE_BYTES = 4096
_SMALLEST_COMPRESSED = 1024
_WORTH_COMPRESSING = 0.8
_SKEWED_FROM = 256 << 10
_PAGE_BYTES = 4096
_SKEW_BYTES = 32

_Part = bytes | memoryview


class Packer:
    """Writes one save after another, each sharing the unchanged chunks of the one before."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.last = LastSave()
        self.pack_numbers = itertools.count(1)
        self.spare_slabs: list[Bytes] = []
        self.wrong_hints: set[str] = set()

    def stage(self, prefix: str, blobs: Sequence[Blob], trust_hints: bool = False) -> "Save":
        """Copy what is needed of `blobs`. The caller may change them once this returns."""
        save = Save(self, prefix, trust_hints)
        try:
            save.take(blobs)
        except BaseException:
            save.discard()
            raise
        return save

    def remember(self, save: "Save", contents: Contents) -> None:
        """Make a committed save the one that the next builds on."""
        self.last = self.last.followed_by(contents, save.changes.paths, save.changes.rings, save.damaged)


class Save:
    """One save's blobs, on their way from staging to packs."""

    def __init__(self, packer: Packer, prefix: str, trust_hints: bool) -> None:
        self.changes = Changes(packer.last, packer.wrong_hints)
        self.written: dict[int, Pack] = {}
        self.damaged: dict[int, str] = {}  # packs of the last commit that turned out bad
        self._packer = packer
        self._storage = packer.storage
        self._last = packer.last
        self._prefix = prefix
        self._trust_hints = trust_hints
        self._placed: list[tuple[int, int, Chunk]] = []  # a blob's index, a chunk's, and where that lies
        self._copied: Iterable[Blob] | None = None

    def take(self, blobs: Sequence[Blob]) -> None:
        self._copied = copy_if_small(blobs)
        if self._copied is None:
            self._stage(blobs)

    def write(self) -> Contents:
        """Make the packs durable, and return where everything lies."""
        if self._copied is not None:
            self._stage(list(self._copied))
            self._copied = None
        self._check_pack_sizes(_PACKS_CHECKED)
        self._staging.write()
        blobs = self._records()
        packs = self._last.packs | self.written
        used = {chunk.pack for blob in blobs for chunk in blob.chunks if chunk.length}
        return Contents([packs[number] for number in sorted(used)], blobs)

    def discard(self) -> None:
        """Free the space of a save that no manifest names."""
        self._staging.close()
        for pack in self.written.values():
            with suppress(StorageError):  # collection tries again
                self._storage.delete(pack.name)

    @lazy
    def _staging(self) -> Staging:
        """Made on first use, which for a small state is in the background."""
        return Staging(self._packer.spare_slabs, self._write_pieces, self._storage.streams)

    def _stage(self, blobs: Sequence[Blob]) -> None:
        if not self._trust_hints:  # this may be the last save, so a lost pack cannot be left for the next to mend
            self._check_pack_sizes(len(self._last.packs))
            self.changes.abandoned.update(self.damaged)
        self.changes.stage(blobs, self._staging, self._trust_hints)

    def _check_pack_sizes(self, count: int) -> None:
        """Check the next `count` packs: a lost or cut file is found long before its chunks come up for rereading."""

        def is_cut(pack: Pack) -> bool:
            try:
                return self._storage.stat(pack.name).size < pack.size
            except FileNotFoundError:
                return True

        packs = list(self._last.packs.values())
        first = self._last.number * count
        due = [packs[(first + offset) % len(packs)] for offset in range(min(count, len(packs)))]
        cut = parallel(is_cut, due, self._storage.streams if len(due) > _PACKS_CHECKED else 1)
        for pack in itertools.compress(due, cut):
            self.damaged[pack.number] = pack.name

    def _records(self) -> list[Record]:
        records = []
        for path, size, chunk_size, kept in self.changes.layouts():
            count = count_chunks(size, chunk_size)
            chunks: list[Any] = kept.chunks[:count] if kept else []
            chunks += [None] * (count - len(chunks))  # each of these was staged
            records.append(Record(encodable(path), size, chunk_size, chunks))
        for blob, index, chunk in self._placed:
            records[blob].chunks[index] = chunk
        return records

    def _write_pieces(self, pieces: list[Piece]) -> None:
        layouts = [self.changes.layout(blob) for blob, _, _ in pieces]
        hashed = [_hash_parts(data, layout.chunk_size) for (_, _, data), layout in zip(pieces, layouts, strict=True)]
        self._audit({digest: len(part) for parts in hashed for part, digest in parts})
        packs = _NewPacks(self._packer.pack_numbers)
        for piece, layout, parts in zip(pieces, layouts, hashed, strict=True):
            self._place(piece, parts, layout.kept is not None, packs)
        for pack in packs.filled():
            name = f"packs/{self._prefix}-{pack.number}.pack"
            self.written[pack.number] = Pack(name, pack.size, pack.number)
            self._storage.create(name, pack.parts)

    def _place(self, piece: Piece, parts: list[tuple[_Part, bytes]], steady: bool, packs: "_NewPacks") -> None:
        """Find each chunk of a piece a place: the one that it had in the last commit, or one in a new pack."""
        blob, first, data = piece
        compressible = None
        for index, (part, digest) in enumerate(parts, first):
            chunk = self._last.chunks.get(digest)
            long_lived = steady or chunk is not None
            if chunk is None and digest == zeros_digest(len(part)):
                chunk = Chunk(digest, 0, 0, 0)
            if chunk is None or chunk.pack in self.changes.abandoned or chunk.pack in self.damaged:
                if compressible is None:
                    compressible = _compressible(packs.compressor, data)
                chunk = packs.add(digest, part, long_lived, compressible)
            self._placed.append((blob, index, chunk))

    def _audit(self, staged_sizes: dict[bytes, int]) -> None:
        """Reread those of the staged chunks that are due, so that a bad one is written anew."""
        due = [
            Wanted(chunk, staged_sizes[chunk.digest], "")
            for chunk in self._last.audit
            if chunk.digest in staged_sizes and chunk.pack not in self.changes.abandoned
        ]
        names = {number: pack.name for number, pack in self._last.packs.items()}
        for damage in fetch(self._storage, names, due):
            self.damaged[damage.wanted.chunk.pack] = damage.pack


class _NewPacks:
    """Two packs, since weights are dead by the next save, and would stay on disk as long as replay rows beside them."""

    def __init__(self, numbers: Iterator[int]) -> None:
        self.compressor = zstandard.ZstdCompressor(level=1)
        self._short_lived = _PackBuilder(next(numbers))
        self._long_lived = _PackBuilder(next(numbers))

    def add(self, digest: bytes, part: _Part, long_lived: bool, compress: bool) -> Chunk:
        pack = self._long_lived if long_lived else self._short_lived
        return pack.add(digest, _compress(self.compressor, part) if compress else part)

    def filled(self) -> list["_PackBuilder"]:
        return [pack for pack in (self._short_lived, self._long_lived) if pack.size]


class _PackBuilder:
    def __init__(self, number: int) -> None:
        self.number = number
        self.size = 0
        self.parts: list[Buffer] = []
        self._chunks: dict[bytes, Chunk] = {}

    def add(self, digest: bytes, data: Buffer) -> Chunk:
        if digest not in self._chunks:
            # A large NumPy array starts 16 bytes into a page. AMD's Zen 3 copies three times more slowly to an address
            # that is just past the source's place in its page, so a read from a page's start would crawl.
            if len(data) >= _SKEWED_FROM and self.size % _PAGE_BYTES == 0:
                self.parts.append(bytes(_SKEW_BYTES))
                self.size += _SKEW_BYTES
            self._chunks[digest] = Chunk(digest, self.number, self.size, len(data))
            self.parts.append(data)
            self.size += len(data)
        return self._chunks[digest]


def _hash_parts(data: _Part, chunk_size: int) -> list[tuple[_Part, bytes]]:
    """Cut a piece into chunks, each with its digest."""
    if len(data) <= chunk_size:
        return [(data, xxh3_128_digest(data))]
    parts = [data[start : start + chunk_size] for start in range(0, len(data), chunk_size)]
    return [(part, xxh3_128_digest(part)) for part in parts]


def _compressible(compressor: zstandard.ZstdCompressor, data: _Part) -> bool:
    """Try a sample from two places: float weights gain too little to be worth the time."""
    if len(data) <= _PROBE_BYTES:
        return len(data) >= _SMALLEST_COMPRESSED
    half = _PROBE_BYTES // 2
    third = len(data) // 3
    sample = b"".join((data[third : third + half], data[-half:]))
    return len(compressor.compress(sample)) < _WORTH_COMPRESSING * len(sample)


def _compress(compressor: zstandard.ZstdCompressor, data: _Part) -> _Part:
    packed = compressor.compress(data)
    if len(packed) >= _WORTH_COMPRESSING * len(data):
        return data
    if isinstance(data, bytes):
        return packed
    data[: len(packed)] = packed  # back into staging, so that memory stays bounded
    return data[: len(packed)]


def write_blobs(storage: Storage, prefix: str, blobs: Sequence[Blob]) -> Contents:
    """Write blobs that share nothing with any others, durably."""
    save = Packer(storage).stage(prefix, blobs)
    try:
        return save.write()
    except BaseException:
        save.discard()
        raise
