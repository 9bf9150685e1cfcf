"""From staged copies to packs: hash, reuse, compress, write. All but `Packer.stage` runs in the background."""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import zstandard
from xxhash import xxh3_128_digest

from rlstash.errors import StorageError
from rlstash.storage import Buffer, Storage
from rlstash.store.changes import Blob, Changes, Memory, Plan, copy_if_small
from rlstash.store.format import Chunk, Contents, Pack, Record
from rlstash.store.reading import Wanted, fetch, zeros_digest
from rlstash.store.staging import Bytes, Piece, Staging
from rlstash.threads import lazy, parallel

_AUDIT_BYTES, _AUDIT_CHUNKS, _AUDIT_PACKS = 4 << 20, 1024, 4  # of what a save reuses, it rereads this much
_PROBE_BYTES = 4096
_WORTH_COMPRESSING = 0.8
_SKEWED_FROM = 256 << 10
_PRESUMED_STEADY = 16 << 20  # a new blob this large is more likely a buffer than weights


class Packer:
    """Writes one save after another, each sharing the unchanged chunks of the one before."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.memory = Memory()
        self.numbers = itertools.count(1)
        self._spare: list[Bytes] = []
        self._wrong_hints: set[str] = set()
        self._turn = self._audit_cursor = 0

    def stage(self, prefix: str, blobs: Sequence[Blob], trust_hints: bool = False) -> "Save":
        """Copy what is needed of `blobs`. The caller may change them once this returns."""
        save = Save(self, prefix, Changes(self.memory, self._wrong_hints, self._turn), self._spare, trust_hints)
        try:
            save.take(blobs)
        except BaseException:
            save.discard()
            raise
        return save

    def remember(self, save: "Save", contents: Contents) -> None:
        """Make a committed save the one that the next builds on."""
        memory = Memory(packs={pack.number: pack for pack in contents.packs}, rings=save.changes.rings)
        memory.live = dict.fromkeys(memory.packs, 0)
        lasting: list[tuple[str, Record]] = []
        passing: list[tuple[str, Record]] = []
        for plan, blob in zip(save.plans, contents.blobs, strict=True):
            path, old = plan.path, self.memory.blobs.get(plan.path)
            if path in memory.blobs:  # keys with slashes can spell one path twice
                memory.rings.pop(path, None)
                for chunk in blob.chunks:
                    memory.chunks[chunk.digest] = chunk
                continue
            same = sum(a.digest == b.digest for a, b in zip(blob.chunks, old.chunks, strict=False)) if old else 0
            if 2 * same >= len(blob.chunks) if old else blob.size >= _PRESUMED_STEADY:
                memory.steady.add(path)
            memory.blobs[path] = blob
            (lasting if same or not old else passing).append((path, blob))
            stays = path in memory.steady or path in memory.rings
            for index, chunk in enumerate(blob.chunks):
                memory.chunks[chunk.digest] = chunk
                if stays:
                    memory.residents.setdefault(chunk.pack, []).append((path, index))
        for chunk in {chunk for blob in contents.blobs for chunk in blob.chunks if chunk.length}:
            memory.live[chunk.pack] += chunk.length
        memory.abandoned = {pack for pack in memory.packs if pack in save.damaged or memory.mostly_dead(pack)}
        self._choose_audit(memory, lasting, passing)
        self.memory = memory
        self._turn += 1

    def _choose_audit(self, memory: Memory, *groups: list[tuple[str, Record]]) -> None:
        """Take the next slice of the first group's chunks, and fill up from the second."""
        size = 0
        for rotating, group in zip((True, False), groups, strict=True):
            places = [(path, blob, at) for path, blob in group for at, chunk in enumerate(blob.chunks) if chunk.length]
            start = self._audit_cursor if rotating and self._audit_cursor < len(places) else 0
            for turn, (path, blob, index) in enumerate(itertools.chain(places[start:], places[:start]), start):
                if size >= _AUDIT_BYTES or len(memory.audit) >= _AUDIT_CHUNKS:
                    return
                memory.audit[blob.chunks[index]] = path, index
                size += blob.size_of(index)
                if rotating:
                    self._audit_cursor = (turn + 1) % len(places)

    def cut_packs(self, count: int) -> dict[int, str]:
        """Check the size of some packs: a lost or cut file is found long before its chunks come up for rereading."""

        def is_cut(pack: Pack) -> bool:
            try:
                return self.storage.stat(pack.name).size < pack.size
            except FileNotFoundError:
                return True

        packs = list(self.memory.packs.values())
        due = [packs[(self._turn * count + turn) % len(packs)] for turn in range(min(count, len(packs)))]
        found = parallel(is_cut, due, self.storage.streams if len(due) > _AUDIT_PACKS else 1)
        return {pack.number: pack.name for pack in itertools.compress(due, found)}


class Save:
    """One save's blobs, on their way from staging to packs."""

    def __init__(self, packer: Packer, prefix: str, changes: Changes, spare: list[Bytes], trust_hints: bool) -> None:
        self.changes = changes
        self.plans: list[Plan] = []  # made in the background
        self.written: dict[int, Pack] = {}
        self.damaged: dict[int, str] = {}  # packs of the last commit that turned out bad
        self._packer, self._prefix, self._memory = packer, prefix, packer.memory
        self._placed: list[tuple[int, int, Chunk]] = []
        self._spare, self._trust_hints = spare, trust_hints
        self._copied: Iterable[Blob] | None = None

    @lazy
    def staging(self) -> Staging:
        return Staging(self._spare, self._write, self._packer.storage.streams)

    def take(self, blobs: Sequence[Blob]) -> None:
        self._copied = copy_if_small(blobs)
        if self._copied is None:
            self._stage(blobs)

    def write(self) -> Contents:
        """Make the packs durable, and return where everything lies."""
        if self._copied is not None:
            self._stage(list(self._copied))
        self.damaged.update(self._packer.cut_packs(_AUDIT_PACKS))
        self.staging.write()
        self.plans = list(self.changes.plans())
        tables: list[list[Any]] = []
        for _, size, chunk_size, kept in self.plans:
            count = -(-size // chunk_size)
            table = kept.chunks[:count] if kept else []
            tables.append(table + [None] * (count - len(table)))
        for blob, index, chunk in self._placed:
            tables[blob][index] = chunk
        blobs = [
            Record(path if path.isascii() else path.encode(errors="backslashreplace").decode(), size, chunk_size, table)
            for (path, size, chunk_size, _), table in zip(self.plans, tables, strict=True)
        ]
        packs = self._memory.packs | self.written
        used = {chunk.pack for table in tables for chunk in table if chunk.length}
        return Contents([packs[number] for number in sorted(used)], blobs)

    def discard(self) -> None:
        """Free the space of a save that no manifest names."""
        self.staging.wait()
        for pack in self.written.values():
            with suppress(StorageError):  # collection tries again
                self._packer.storage.delete(pack.name)

    def _stage(self, blobs: Sequence[Blob]) -> None:
        if not self._trust_hints:  # this may be the last save, so a lost pack cannot be left for the next to mend
            self.damaged.update(self._packer.cut_packs(len(self._memory.packs)))
            self.changes.abandoned.update(self.damaged)
        self.changes.stage(blobs, self.staging, self._trust_hints)

    def _write(self, pieces: list[Piece]) -> None:
        known, hashed = self._memory.chunks, []
        for blob, first, data in pieces:
            _, _, step, kept = self.changes.plan(blob)
            cut = [data] if len(data) <= step else [data[at : at + step] for at in range(0, len(data), step)]
            hashed.append((blob, first, data, kept, [(part, xxh3_128_digest(part)) for part in cut]))
        self._audit({digest: len(part) for *_, parts in hashed for part, digest in parts})
        # Weights are dead by the next save, and would stay on disk as long as the replay rows beside them.
        passing, lasting = (_PackBuilder(next(self._packer.numbers)) for _ in range(2))
        compressor = zstandard.ZstdCompressor(level=1)
        for blob, first, data, kept, parts in hashed:
            compressible = None
            for index, (part, digest) in enumerate(parts, first):
                chunk = old = known.get(digest)
                if old is None and digest == zeros_digest(len(part)):
                    chunk = Chunk(digest, 0, 0, 0)
                if chunk is None or chunk.pack in self.changes.abandoned or chunk.pack in self.damaged:
                    if compressible is None:
                        compressible = _compressible(compressor, data)
                    pack = lasting if old or kept else passing
                    chunk = pack.add(digest, _compress(compressor, part) if compressible else part)
                self._placed.append((blob, index, chunk))
        for pack in (passing, lasting):
            if pack.size:
                name = f"packs/{self._prefix}-{pack.number}.pack"
                self.written[pack.number] = Pack(name, pack.size, pack.number)
                self._packer.storage.create(name, pack.parts)

    def _audit(self, sizes: dict[bytes, int]) -> None:
        """Reread those of these staged chunks that are due, so that a bad one is written anew."""
        memory = self._memory
        due = [Wanted(chunk, sizes[chunk.digest], "") for chunk in memory.audit if chunk.digest in sizes]
        due = [each for each in due if each.chunk.pack not in self.changes.abandoned]
        for damage in fetch(self._packer.storage, {n: pack.name for n, pack in memory.packs.items()}, due):
            self.damaged[damage.wanted.chunk.pack] = damage.pack


class _PackBuilder:
    def __init__(self, number: int) -> None:
        self.number, self.size = number, 0
        self.parts: list[Buffer] = []
        self._chunks: dict[bytes, Chunk] = {}

    def add(self, digest: bytes, data: Buffer) -> Chunk:
        if digest not in self._chunks:
            # A large NumPy array starts 16 bytes into a page. AMD's Zen 3 copies three times more slowly to an address
            # that is just past the source's place in its page, so a read from a page's start would crawl.
            if len(data) >= _SKEWED_FROM and self.size % 4096 == 0:
                self.parts.append(bytes(32))
                self.size += 32
            self._chunks[digest] = Chunk(digest, self.number, self.size, len(data))
            self.parts.append(data)
            self.size += len(data)
        return self._chunks[digest]


def _compressible(compressor: zstandard.ZstdCompressor, data: bytes | memoryview) -> bool:
    """Try a sample from two places: float weights gain too little to be worth the time."""
    if len(data) <= _PROBE_BYTES:
        return len(data) >= 1024
    sample = b"".join((data[len(data) // 3 :][: _PROBE_BYTES // 2], data[-_PROBE_BYTES // 2 :]))
    return len(compressor.compress(sample)) < _WORTH_COMPRESSING * len(sample)


def _compress(compressor: zstandard.ZstdCompressor, data: bytes | memoryview) -> bytes | memoryview:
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
