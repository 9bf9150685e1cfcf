"""A publish: from staged copies to patches against the last one. All but `take` runs in the background."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from rlstash.containers import in_groups
from rlstash.storage import Folder
from rlstash.store import damage_notes
from rlstash.store.format import MAX_CHUNK, Chain, Chunk, Contents, Pack, Record, count_chunks
from rlstash.store.history import rank_of_pack
from rlstash.store.inputs import Blob
from rlstash.store.last_save import AUDIT_BYTES, LastSave
from rlstash.store.linking import MERGE_EVERY, Change, Linker
from rlstash.store.new_packs import NewPack, NewPacks, Stretch, cut_piece
from rlstash.store.outgoing import FEW_PACKS, Hashed, Outgoing, Partners
from rlstash.store.packing import Packer
from rlstash.store.patches import WIDTHS
from rlstash.store.places import stored_chunks
from rlstash.store.reading import Stored, Wanted, as_it_is, fetch, raw, zeros_digest
from rlstash.store.shadow import LastPublish, ShadowBlob, keys_of
from rlstash.store.staging import SLAB_BYTES, Batch, Staging
from rlstash.text import encodable
from rlstash.threads import parallel, spawn

_NOT_TO_DROP = itertools.repeat(False)


class _Staged(NamedTuple):
    """One chunk."""

    blob: int
    index_in_blob: int
    stretch: Stretch

    @property
    def digest(self) -> bytes:
        return self.stretch.digests[0]


class Publication(Outgoing):
    def __init__(self, packer: Packer, name_pack: Callable[[int], str], partners: Partners | None) -> None:
        super().__init__(packer.storage, name_pack)
        self._packer = packer
        self._partners = partners
        self._last = packer.last.published or LastPublish(0, Contents([], []), {})
        self._records: list[Record] = []
        self._old_records: list[Record | None] = []
        self._copies: list[ShadowBlob] = []
        self._widths: list[int] = []
        self._chains: dict[tuple[int, int], Chain] = {}  # by the index of a blob, and that of its chunk
        self._links = _PatchPacks(packer.pack_numbers)
        self._merged = _PatchPacks(packer.pack_numbers)  # apart, since a reader that keeps up skips them
        self._wasteful: set[int] = set()
        self._noted: set[str] = set()
        self._audit: Future[None] = spawn(self._check_last)

    def take(self, blobs: Sequence[Blob]) -> None:
        if self._partners is not None:
            self._partners.begin(blobs)
        self._match(blobs)
        self.staging = Staging(self._packer.spare_slabs, self._write_batch, self.storage.streams, len(blobs), False)
        for index, blob in enumerate(blobs):
            source = raw(blob.data) if isinstance(blob.data, np.ndarray) else blob.data
            self.staging.add(index, source, MAX_CHUNK, 0, source.nbytes)
        self.staging.copy()

    def write(self) -> Contents:
        self.write_staged()
        self._write_packs([*self._links.take_all(), *self._merged.take_all()])
        chains: dict[bytes, Chain] = {}
        for (blob, index), chain in sorted(self._chains.items()):  # of equal chunks, always the same one's counts
            chains.setdefault(self._records[blob].chunks[index].digest, chain)
        return Contents.using([*self._last.contents.packs, *self.written.values()], self._records, chains)

    def as_last_save(self, contents: Contents) -> LastSave:
        copies = dict(zip(keys_of(record.path for record in self._records), self._copies, strict=True))
        return LastSave(published=LastPublish(self._last.number + 1, contents, copies))

    def make_durable(self) -> None:
        super().make_durable()
        damage_notes.clear(self.storage, self._noted)

    def discard(self) -> None:
        self._audit.exception()
        super().discard()

    def _match(self, blobs: Sequence[Blob]) -> None:
        """Find what the last publish had in each blob's place."""
        old_blobs = self._last.contents.blobs
        old_records = dict(zip(keys_of(blob.path for blob in old_blobs), old_blobs, strict=True))
        paths = [encodable(blob.path) for blob in blobs]
        for key, path, blob in zip(keys_of(paths), paths, blobs, strict=True):
            size = blob.data.nbytes
            copy = self._last.copies.get(key)
            is_alike = copy is not None and copy.fits(size, MAX_CHUNK)
            self._copies.append(copy if copy and is_alike else ShadowBlob(size, MAX_CHUNK))
            self._old_records.append(old_records[key] if is_alike else None)
            self._records.append(Record(path, size, MAX_CHUNK, [_unstored(b"")] * count_chunks(size, MAX_CHUNK)))
            self._widths.append(_item_width(blob))

    # Each batch

    def _write_batch(self, batch: Batch) -> None:
        staged = []
        for blob, first, data in batch.pieces:
            for index, start in enumerate(range(0, len(data), MAX_CHUNK), first):
                staged.append(_Staged(blob, index, cut_piece(data[start : start + MAX_CHUNK], MAX_CHUNK, False)))
        lent = self._lent(staged, batch.count)
        self._audit.result()
        is_merging = self._last.number % MERGE_EVERY == 0
        to_merge = self._read_patches(staged) if is_merging else None
        linker = Linker(self._links.add, self._merged.add, self._is_usable, to_merge)
        packs = NewPacks(self._packer.pack_numbers, {}, set(), ())
        for each in staged:
            chunk = _unstored(each.digest) if each.digest in lent else self._store(each, linker, packs)
            self._records[each.blob].chunks[each.index_in_blob] = chunk
        self._write_packs([*packs.filled(), *self._links.take_full(), *self._merged.take_full()])

    def _write_packs(self, packs: list[NewPack]) -> None:
        parallel(partial(self.write_pack, at_once=True), packs, self.storage.streams)

    def _lent(self, staged: list[_Staged], batch_count: int | None) -> Container[bytes]:
        if self._partners is None:
            return ()
        hashed = [Hashed(each.blob, each.index_in_blob, [each.digest]) for each in staged]
        return self._partners.lent(hashed, batch_count, ())

    def _store(self, staged: _Staged, linker: Linker, packs: NewPacks) -> Chunk:
        blob, index, stretch = staged
        copy = self._copies[blob]
        data = np.asarray(stretch.data)

        if copy.digests[index] is not None and xxh3_128_digest(copy.chunk(index).data) != copy.digests[index]:
            copy.digests[index] = None  # memory has failed, and a patch against it would be wrong

        def keep_copy() -> None:
            if copy.digests[index] != staged.digest:
                copy.digests[index] = None
                copy.chunk(index)[:] = data
                copy.digests[index] = staged.digest

        def store_whole() -> Chunk:
            keep_copy()  # first, since it may be compressed where it lies
            return packs.place(stretch, _NOT_TO_DROP)[0]

        old = self._old_chain(staged)
        old_digest = copy.digests[index]
        if old is None or old_digest is None or staged.digest == zeros_digest(len(data)):
            return store_whole()
        change = Change(old, old_digest, copy.chunk(index), staged.digest, data, self._widths[blob])
        chain = linker.next_chain(change, store_whole)
        keep_copy()
        if not chain.patches():
            return chain.base
        self._chains[blob, index] = chain
        return _unstored(staged.digest)

    def _old_chain(self, staged: _Staged) -> Chain | None:
        """Return how the last publish stored this chunk, if that can be built on."""
        blob, index, _ = staged
        record = self._old_records[blob]
        if record is None or record.chunks[index].digest != self._copies[blob].digests[index]:
            return None
        chunk = record.chunks[index]
        if chunk.length or chunk.digest == zeros_digest(record.size_of(index)):
            return Chain(chunk)
        return self._last.contents.chain_of(chunk)  # None if it was lent

    def _is_usable(self, stored: Chunk) -> bool:
        return not stored.length or not (stored.pack in self.damaged or stored.pack in self._wasteful)

    def _read_patches(self, staged: list[_Staged]) -> Stored:
        chains = filter(None, map(self._old_chain, staged))
        patches: Stored = {}
        self._reread([as_it_is(patch, "") for chain in chains for patch in chain.patches_from_base()], patches)
        return patches

    # The last publish

    def _check_last(self) -> None:
        """Find the packs that must not be built on."""
        contents = self._last.contents
        noted = damage_notes.noted_packs(self.storage)
        self._noted = {name for name in noted if rank_of_pack(name) == self._packer.rank}
        self.damaged.update({pack.number: pack.name for pack in contents.packs if pack.name in noted})
        self.check_sizes(contents.packs if isinstance(self.storage, Folder) else self._few_of(contents.packs))
        patches = {patch for chain in contents.chains.values() for patch in chain.patches()}
        stored = [each for _, each in stored_chunks(contents, self.storage.url)]
        due = self._due([each for each in stored if each.chunk in patches])
        self._reread(due + self._due([each for each in stored if each.chunk not in patches]))
        self._wasteful = _wasteful_packs(contents)

    def _few_of(self, packs: list[Pack]) -> list[Pack]:
        """Return this publish's turn of them. In a bucket, each costs a request."""
        turns = count_chunks(len(packs), FEW_PACKS) or 1
        return packs[self._last.number % turns :: turns]

    def _due(self, stored: list[Wanted]) -> list[Wanted]:
        """Return this publish's turn of them."""
        in_order = sorted(stored, key=attrgetter("chunk.pack", "chunk.offset"))
        turns = list(in_groups(in_order, attrgetter("size"), AUDIT_BYTES))
        return turns[self._last.number % len(turns)] if turns else []

    def _reread(self, wanted: list[Wanted], kept: Stored | None = None) -> None:
        for damage in fetch(self.storage, self._last.contents.pack_names(), wanted, kept):
            self.damaged[damage.wanted.chunk.pack] = damage.pack


class _PatchPacks:
    """All batches share them, since one batch's patches would make a very small file."""

    def __init__(self, numbers: Iterator[int]) -> None:
        self._numbers = numbers
        self._lock = threading.Lock()
        self._packs: list[NewPack] = []  # the last one is being filled

    def add(self, patch: bytes) -> Chunk:
        with self._lock:
            if not self._packs or self._packs[-1].size + len(patch) > SLAB_BYTES:
                self._packs.append(NewPack(next(self._numbers)))
            return self._packs[-1].add(xxh3_128_digest(patch), patch)

    def take_full(self) -> list[NewPack]:
        with self._lock:
            full, self._packs = self._packs[:-1], self._packs[-1:]
        return full

    def take_all(self) -> list[NewPack]:
        packs, self._packs = self._packs, []
        return packs


def _unstored(digest: bytes) -> Chunk:
    """It has a chain, or is lent."""
    return Chunk(digest, 0, 0, 0)


def _item_width(blob: Blob) -> int:
    itemsize = getattr(blob.data, "dtype", np.dtype(np.uint8)).itemsize
    return max(width for width in WIDTHS if itemsize % width == 0)


def _wasteful_packs(contents: Contents) -> set[int]:
    """Once more than half of the packs' bytes are unused, return the packs of which that is true."""
    live: Counter[int] = Counter()
    for chunk in set(contents.in_packs()):
        live[chunk.pack] += chunk.length
    if sum(pack.size for pack in contents.packs) <= 2 * live.total():
        return set()
    return {pack.number for pack in contents.packs if pack.size > 2 * live[pack.number]}
