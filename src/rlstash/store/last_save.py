"""What the last commit left. A save may reuse its chunks, and no others."""

import itertools
from bisect import bisect_right
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from rlstash.store.format import Chunk, Contents, Pack, Record

if TYPE_CHECKING:
    from rlstash.store.shadow import LastPublish

MIN_CHUNK = 8 << 10
_LIVE_SHARE = 0.55  # a pack with less than this in use is abandoned, which keeps the disk within 2x
_DEAD_PER_LIVE = 0.7  # but one with a ring's rows only once all packs together have more dead bytes than this
_PRESUMED_STEADY = 16 << 20  # a new blob this large is more likely a buffer than weights
AUDIT_BYTES = 4 << 20  # of what a save reuses, it rereads this much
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
    is_just_restored: bool = False  # the rings have been read from it, and not saved since
    steady: set[str] = field(default_factory=set)  # blobs that mostly stay as they are
    chunk_sizes: dict[int, int] = field(default_factory=dict)  # by the size of the blob; rings have their own
    chunks: dict[bytes, Chunk] = field(default_factory=dict)  # by digest
    packs: dict[int, Pack] = field(default_factory=dict)
    live_bytes: dict[int, int] = field(default_factory=dict)  # by pack
    residents: dict[int, list[ChunkPlace]] = field(default_factory=dict)  # the chunks of steady blobs, by pack
    damaged: set[int] = field(default_factory=set)  # packs
    mostly_dead: set[int] = field(default_factory=set)
    audit: dict[Chunk, ChunkPlace] = field(default_factory=dict)  # the chunks that the next save rereads
    audit_by_path: dict[str, list[int]] = field(default_factory=dict)  # the same, as indexes within each blob
    audit_cursor: int = 0  # where the audit after that starts, among all the blobs' chunks
    unowned: list[ChunkPlace] = field(default_factory=list)  # lent by a rank that no longer has them
    published: "LastPublish | None" = None  # if it was a publish, which leaves nothing else

    def is_mostly_dead(self, pack: int, dying_bytes: int = 0) -> bool:
        return self.live_bytes[pack] - dying_bytes < _LIVE_SHARE * self.packs[pack].size

    def left_to_die(self, mostly_dead: set[int], ring_paths: set[str], dying_bytes: Mapping[int, int]) -> set[int]:
        """Return those of the packs that need no rewriting, since a ring will soon overwrite the rest of them.

        If the disk has no room for all, those that would cost the most to rewrite come first.
        """
        with_rows = [
            pack for pack in mostly_dead if any(path in ring_paths for path, _ in self.residents.get(pack, ()))
        ]
        if not with_rows:
            return set()
        live = {pack: size - dying_bytes.get(pack, 0) for pack, size in self.live_bytes.items()}
        dead = {pack: self.packs[pack].size - size for pack, size in live.items()}
        room = _DEAD_PER_LIVE * sum(self.live_bytes.values()) - sum(dead[pack] for pack in dead.keys() - mostly_dead)
        left = set()
        for pack in sorted(with_rows, key=live.__getitem__, reverse=True):
            if dead[pack] <= room:
                room -= dead[pack]
                left.add(pack)
        return left

    def followed_by(
        self,
        contents: Contents,
        paths: list[str],
        rings: dict[str, Ring],
        damaged_packs: Iterable[int],
        short_lived_packs: Container[int] = (),
    ) -> "LastSave":
        """Return what the next commit leaves. `paths` are its blobs', as the state spells them."""
        new = LastSave(self.number + 1, rings=rings, audit_cursor=self.audit_cursor)
        chunks = [chunk for blob in contents.blobs for chunk in blob.chunks]
        new.chunks = {chunk.digest: chunk for chunk in chunks}
        for path, blob in zip(paths, contents.blobs, strict=True):
            if path in new.blobs:  # keys with slashes can spell one path twice
                new.rings.pop(path, None)
                continue
            new.blobs[path] = blob
            if blob.size > MIN_CHUNK:  # a smaller one is staged whatever it did before
                new._add_large_blob(path, blob, self.blobs.get(path))
        # Two packs of one save may both hold a chunk.
        new._add_packs(contents.packs, chunks if len(new.chunks) == len(chunks) else set(chunks), set(damaged_packs))
        new._choose_audit(short_lived_packs)
        return new

    def replace_rings(self, rings: dict[str, Ring]) -> None:
        """Take these for the rings that it saved: they have been restored from it."""
        for path in rings.keys() - self.steady - self.rings.keys():
            self._add_residents(path)
        self.rings = rings
        self.is_just_restored = True

    def stop_borrowing(self, digests: set[bytes]) -> None:
        """Have the next save write those of its chunks that have these digests."""
        own = digests & self.chunks.keys()
        if not own:
            return
        for digest in own:
            del self.chunks[digest]
        for path, blob in self.blobs.items():
            self.unowned += [(path, index) for index, chunk in enumerate(blob.chunks) if chunk.digest in own]

    def _add_large_blob(self, path: str, blob: Record, old: Record | None) -> None:
        if old is None:
            is_steady = blob.size >= _PRESUMED_STEADY
        else:
            unchanged = sum(a.digest == b.digest for a, b in zip(blob.chunks, old.chunks, strict=False))
            is_steady = unchanged >= len(blob.chunks) / 2
        if is_steady:
            self.steady.add(path)
        if path not in self.rings:
            self.chunk_sizes.setdefault(blob.size, blob.chunk_size)
        if is_steady or path in self.rings:
            self._add_residents(path)

    def _add_residents(self, path: str) -> None:
        for index, chunk in enumerate(self.blobs[path].chunks):
            self.residents.setdefault(chunk.pack, []).append((path, index))

    def _add_packs(self, packs: list[Pack], distinct_chunks: Iterable[Chunk], damaged: set[int]) -> None:
        self.packs = {pack.number: pack for pack in packs}
        self.live_bytes = dict.fromkeys(self.packs, 0)
        for chunk in distinct_chunks:
            if chunk.length:
                self.live_bytes[chunk.pack] += chunk.length
        self.damaged = damaged & self.packs.keys()
        self.mostly_dead = set(filter(self.is_mostly_dead, self.packs))

    def _choose_audit(self, short_lived_packs: Container[int]) -> None:
        """Take the next slice of the long-lived chunks, and fill up with the others. A chunk of zeros is not stored."""
        paths = list(self.blobs)
        chunks = [chunk for blob in self.blobs.values() for chunk in blob.chunks]
        firsts = [0, *itertools.accumulate([len(blob.chunks) for blob in self.blobs.values()])]
        start = self.audit_cursor if self.audit_cursor < len(chunks) else 0
        in_turn = [*range(start, len(chunks)), *range(start)]
        long_lived = (at for at in in_turn if chunks[at].pack not in short_lived_packs and chunks[at].length)
        short_lived = (at for at, chunk in enumerate(chunks) if chunk.pack in short_lived_packs)
        size = 0
        for at in itertools.chain(long_lived, short_lived):
            if size >= AUDIT_BYTES or len(self.audit) >= _AUDIT_CHUNKS:
                break
            blob = bisect_right(firsts, at) - 1
            index = at - firsts[blob]
            self.audit[chunks[at]] = paths[blob], index
            size += self.blobs[paths[blob]].size_of(index)
            if chunks[at].pack not in short_lived_packs:
                self.audit_cursor = at + 1
        for path, index in self.audit.values():
            self.audit_by_path.setdefault(path, []).append(index)
