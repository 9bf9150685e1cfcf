"""What the last commit left. A save may reuse its chunks, and no others."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from rlstash.store.format import Chunk, Contents, Pack, Record

_LIVE_SHARE = 0.55  # a pack with less than this in use is abandoned, which keeps the disk within 2x
_PRESUMED_STEADY = 16 << 20  # a new blob this large is more likely a buffer than weights
_AUDIT_BYTES = 4 << 20  # of what a save reuses, it rereads this much
_AUDIT_CHUNKS = 1024

ChunkPlace = tuple[str, int]  # a blob's path, and the index of one of its chunks


class Ring(NamedTuple):
    """Where a ring buffer stood at a save."""

    rows: int
    added: int
    memory: object  # another array at the same path has another history
    tail: bytes  # and so has one whose newest old rows differ, as after a restore in place


@dataclass
class LastSave:
    number: int = 0  # counts the commits, so that checks can go round in turns
    blobs: dict[str, Record] = field(default_factory=dict)
    rings: dict[str, Ring] = field(default_factory=dict)
    steady: set[str] = field(default_factory=set)  # blobs that mostly stay as they are
    chunks: dict[bytes, Chunk] = field(default_factory=dict)  # by digest
    packs: dict[int, Pack] = field(default_factory=dict)
    live_bytes: dict[int, int] = field(default_factory=dict)  # by pack
    residents: dict[int, list[ChunkPlace]] = field(default_factory=dict)  # the chunks of steady blobs, by pack
    abandoned: set[int] = field(default_factory=set)  # packs that are damaged or mostly dead
    audit: dict[Chunk, ChunkPlace] = field(default_factory=dict)  # the chunks that the next save rereads
    audit_by_path: dict[str, list[int]] = field(default_factory=dict)  # the same, as indexes within each blob
    audit_cursor: int = 0  # where the audit after that starts

    def is_mostly_dead(self, pack: int, dying_bytes: int = 0) -> bool:
        return self.live_bytes[pack] - dying_bytes < _LIVE_SHARE * self.packs[pack].size

    def followed_by(
        self, contents: Contents, paths: list[str], rings: dict[str, Ring], damaged_packs: Iterable[int]
    ) -> "LastSave":
        """Return what the next commit leaves. `paths` are its blobs', as the state spells them."""
        new = LastSave(self.number + 1, rings=rings, audit_cursor=self.audit_cursor)
        long_lived: list[str] = []
        short_lived: list[str] = []
        for path, blob in zip(paths, contents.blobs, strict=True):
            for chunk in blob.chunks:
                new.chunks[chunk.digest] = chunk
            if path in new.blobs:  # keys with slashes can spell one path twice
                new.rings.pop(path, None)
                continue
            old = self.blobs.get(path)
            if old is None:
                new._add_blob(path, blob, steady=blob.size >= _PRESUMED_STEADY)
                long_lived.append(path)
            else:
                unchanged = sum(a.digest == b.digest for a, b in zip(blob.chunks, old.chunks, strict=False))
                new._add_blob(path, blob, steady=unchanged >= len(blob.chunks) / 2)
                (long_lived if unchanged else short_lived).append(path)
        new._add_packs(contents, set(damaged_packs))
        new._choose_audit(long_lived, short_lived)
        return new

    def _add_blob(self, path: str, blob: Record, steady: bool) -> None:
        self.blobs[path] = blob
        if steady:
            self.steady.add(path)
        if steady or path in self.rings:
            for index, chunk in enumerate(blob.chunks):
                self.residents.setdefault(chunk.pack, []).append((path, index))

    def _add_packs(self, contents: Contents, damaged: set[int]) -> None:
        self.packs = {pack.number: pack for pack in contents.packs}
        self.live_bytes = dict.fromkeys(self.packs, 0)
        for chunk in {chunk for blob in contents.blobs for chunk in blob.chunks if chunk.length}:
            self.live_bytes[chunk.pack] += chunk.length
        self.abandoned = {pack for pack in self.packs if pack in damaged or self.is_mostly_dead(pack)}

    def _choose_audit(self, long_lived: list[str], short_lived: list[str]) -> None:
        """Take the next slice of the long-lived blobs' chunks, and fill up with those of the others."""
        in_turn = list(self._stored_chunks(long_lived))
        start = self.audit_cursor if self.audit_cursor < len(in_turn) else 0
        size = 0
        taken = 0
        for path, index in itertools.chain(in_turn[start:], in_turn[:start], self._stored_chunks(short_lived)):
            if size >= _AUDIT_BYTES or len(self.audit) >= _AUDIT_CHUNKS:
                break
            blob = self.blobs[path]
            self.audit[blob.chunks[index]] = path, index
            size += blob.size_of(index)
            taken += 1
        for path, index in self.audit.values():
            self.audit_by_path.setdefault(path, []).append(index)
        if in_turn:
            self.audit_cursor = (start + min(taken, len(in_turn))) % len(in_turn)

    def _stored_chunks(self, paths: list[str]) -> Iterable[ChunkPlace]:
        """A chunk of zeros is not stored."""
        for path in paths:
            for index, chunk in enumerate(self.blobs[path].chunks):
                if chunk.length:
                    yield path, index
