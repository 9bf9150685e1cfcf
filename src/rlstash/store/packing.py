"""From staged copies to packs: hash, reuse, compress, write. All but `Packer.stage` runs in the background."""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from rlstash.storage import Storage
from rlstash.store.changes import Changes
from rlstash.store.format import Chunk, Contents, Record, count_chunks
from rlstash.store.history import pack_name
from rlstash.store.inputs import Blob, Copied, Live, copy_if_small
from rlstash.store.last_save import MIN_CHUNK, LastSave
from rlstash.store.new_packs import NewPacks, Stretch, cut_piece, cut_ring_piece, cut_small_blobs
from rlstash.store.outgoing import FEW_PACKS, Hashed, Outgoing, Partners
from rlstash.store.reading import Wanted, fetch
from rlstash.store.staging import SLAB_BYTES, Batch, Bytes, Piece, Staging
from rlstash.text import as_prefix, encodable


class Packer:
    """Writes one save after another, each sharing the unchanged chunks of the one before.

    Args:
        to_drop: the names in `Keep.drop`. Their blobs get packs of their own.
        rank, ranks: which of how many it writes for. Their packs' numbers differ, so a manifest can keep them.
    """

    def __init__(self, storage: Storage, to_drop: Sequence[str] = (), rank: int = 0, ranks: int = 1) -> None:
        self.storage = storage
        self.rank = rank
        self.ranks = ranks
        self.to_drop = tuple(map(as_prefix, to_drop))
        self.last = LastSave()
        self.pack_numbers = self._numbers_after(0)
        self.spare_slabs: list[Bytes] = []
        self.wrong_hints: set[str] = set()

    def go_on_from(self, last: LastSave) -> None:
        """Build on another writer's save. New packs are numbered after its own."""
        self.last = last
        self.pack_numbers = self._numbers_after(max(last.packs, default=0))

    def successor(self) -> "Packer":
        """Return one that builds on nothing. It goes on counting, so no pack gets the name of a failed save's."""
        packer = Packer(self.storage, (), self.rank, self.ranks)
        packer.to_drop = self.to_drop
        packer.pack_numbers = self.pack_numbers
        packer.wrong_hints = self.wrong_hints
        return packer

    def _numbers_after(self, number: int) -> Iterator[int]:
        return itertools.count((number // self.ranks + 1) * self.ranks + self.rank, self.ranks)

    def may_be_dropped(self, path: str) -> bool:
        """A wrong answer costs only disk."""
        return as_prefix(path).startswith(self.to_drop)

    def prepare_staging(self, size: int) -> None:
        """Touch up to a slab's worth of memory now. Its page faults would double the stall of a save of new rows."""
        slab = np.empty(SLAB_BYTES, np.uint8)
        slab[:size] = 0
        self.spare_slabs.append(slab)

    def stage(
        self,
        name_pack: Callable[[int], str],
        blobs: Sequence[Blob],
        trust_hints: bool = False,
        partners: Partners | None = None,
        as_patches: bool = False,
    ) -> Outgoing:
        """Copy what is needed of `blobs`. The caller may change them once this returns."""
        if as_patches:
            from rlstash.store.publishing import Publication  # here, to keep `import rlstash` quick

            save: Outgoing = Publication(self, name_pack, partners)
        else:
            save = Save(self, name_pack, trust_hints, partners)
        try:
            save.take(blobs)
        except BaseException:
            save.discard()
            raise
        return save


class Save(Outgoing):
    """One save's blobs, on their way from staging to packs."""

    def __init__(
        self, packer: Packer, name_pack: Callable[[int], str], trust_hints: bool, partners: Partners | None
    ) -> None:
        super().__init__(packer.storage, name_pack)
        self.changes = Changes(packer.last, packer.wrong_hints, is_joint=packer.ranks > 1)
        self.short_lived: set[int] = set()  # those of `written` that the next save is not likely to use
        self._packer = packer
        self._last = packer.last
        self._partners = partners
        self._trust_hints = trust_hints
        self._placed_small: dict[int, Chunk] = {}  # by the index of the blob
        self._placed_pieces: list[tuple[int, int, list[Chunk]]] = []  # a blob's index, a chunk's, and those from there
        self._copied: Copied | None = None

    def take(self, blobs: Sequence[Blob]) -> None:
        if self._partners is not None:
            self._partners.begin(blobs)
        self._copied = copy_if_small(blobs)
        if self._copied is None:
            self._stage(Live(blobs))

    def write(self) -> Contents:
        if self._copied is not None:
            self._stage(self._copied)
        self._check_pack_sizes(FEW_PACKS)
        self.write_staged()
        return Contents.using((self._last.packs | self.written).values(), self._records(), {})

    def as_last_save(self, contents: Contents) -> LastSave:
        return self._last.followed_by(contents, self.changes.paths, self.changes.rings, self.damaged, self.short_lived)

    def make_durable(self) -> None:
        super().make_durable()
        self._copied = None

    def _stage(self, blobs: Live | Copied) -> None:
        if not self._trust_hints:  # this may be the last save, so a lost pack cannot be left for the next to mend
            self._check_pack_sizes(len(self._last.packs))
            self.changes.damaged.update(self.damaged)
        slabs = self._packer.spare_slabs
        is_copied = isinstance(blobs, Copied)
        self.staging = Staging(slabs, self._write_batch, self.storage.streams, blobs.leaves(), is_copied)
        self.changes.stage(blobs, self.staging, self._trust_hints)

    def _check_pack_sizes(self, count: int) -> None:
        """Check the next `count` packs."""
        packs = list(self._last.packs.values())
        first = self._last.number * count
        self.check_sizes([packs[(first + offset) % len(packs)] for offset in range(min(count, len(packs)))])

    def _records(self) -> list[Record]:
        paths = self.changes.paths
        if not "".join(paths).isascii():
            paths = [encodable(path) for path in paths]
        records = [Record(path, size, MIN_CHUNK, []) for path, size in zip(paths, self.changes.sizes, strict=True)]
        for blob, chunk in self._placed_small.items():
            records[blob].chunks = [chunk]
        for blob, (chunk_size, kept) in self.changes.large.items():
            count = count_chunks(records[blob].size, chunk_size)
            chunks: list[Any] = kept.chunks[:count] if kept else []
            chunks += [None] * (count - len(chunks))  # each of these was staged
            records[blob].chunk_size = chunk_size
            records[blob].chunks = chunks
        for blob, first, placed in self._placed_pieces:
            records[blob].chunks[first : first + len(placed)] = placed
        return records

    def _write_batch(self, batch: Batch) -> None:
        small = [list(cut_small_blobs(blobs)) for blobs in batch.small]
        large = [self._cut(piece) for piece in batch.pieces]
        abandoned = set(self.changes.abandoned)  # if staging overflows, the caller is still working them out
        self._audit([*itertools.chain(*small), *large], abandoned)
        lent = self._lent(batch, small, large)
        packs = NewPacks(self._packer.pack_numbers, self._last.chunks, abandoned.union(self.damaged), lent)
        for blobs, stretches in zip(batch.small, small, strict=True):
            to_drop = self._to_drop(blobs.indexes)
            chunks = itertools.chain(*(packs.place(stretch, to_drop) for stretch in stretches))
            self._placed_small.update(zip(blobs.indexes, chunks, strict=True))
        for (blob, first, _), stretch in zip(batch.pieces, large, strict=True):
            to_drop = itertools.repeat(next(self._to_drop([blob])))
            self._placed_pieces.append((blob, first, packs.place(stretch, to_drop)))
        self.short_lived.update(packs.short_lived_numbers())
        for pack in packs.filled():
            self.write_pack(pack, at_once=self._copied is None)

    def _lent(self, batch: Batch, small: list[list[Stretch]], large: list[Stretch]) -> Container[bytes]:
        if self._partners is None:
            return ()
        hashed = []
        for blobs, stretches in zip(batch.small, small, strict=True):
            digests = itertools.chain(*(stretch.digests for stretch in stretches))
            hashed += [Hashed(blob, 0, [digest]) for blob, digest in zip(blobs.indexes, digests, strict=True)]
        for (blob, first, _), stretch in zip(batch.pieces, large, strict=True):
            hashed.append(Hashed(blob, first, stretch.digests))
        return self._partners.lent(hashed, batch.count, self._last.chunks)

    def _to_drop(self, blobs: Iterable[int]) -> Iterator[bool]:
        """Say for each of these blobs whether it belongs to a part in `Keep.drop`."""
        if not self._packer.to_drop:
            return itertools.repeat(False)
        return (self._packer.may_be_dropped(self.changes.paths[blob]) for blob in blobs)

    def _cut(self, piece: Piece) -> Stretch:
        blob, first, data = piece
        layout = self.changes.large[blob]
        if self.changes.paths[blob] in self.changes.large_rings:
            return cut_ring_piece(data, layout.chunk_size, first, self.changes.sizes[blob])
        return cut_piece(data, layout.chunk_size, long_lived=layout.kept is not None)

    def _audit(self, staged: list[Stretch], abandoned: set[int]) -> None:
        """Reread those of the staged chunks that are due, so that a bad one is written anew."""
        digests = set().union(*(stretch.digests for stretch in staged))
        due = [
            Wanted(chunk, self._last.blobs[path].size_of(index), "")
            for chunk, (path, index) in self._last.audit.items()
            if chunk.digest in digests and chunk.pack not in abandoned
        ]
        if due:
            names = {number: pack.name for number, pack in self._last.packs.items()}
            for damage in fetch(self.storage, names, due):
                self.damaged[damage.wanted.chunk.pack] = damage.pack


def write_blobs(storage: Storage, prefix: str, blobs: Sequence[Blob]) -> Contents:
    """Write blobs that share nothing with any others, durably."""
    save = Packer(storage).stage(partial(pack_name, prefix), blobs)
    try:
        contents = save.write()
        save.make_durable()
    except BaseException:
        save.discard()
        raise
    return contents
