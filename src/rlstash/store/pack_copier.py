"""Copying checkpoints' chunks into another run as they are stored: checked, but not cut or compressed anew.

So a copy shares what its original does, between checkpoints and between ranks. And each chunk stays in a pack of the
rank that wrote it, which a job that resumes from the copy builds on.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from rlstash.containers import in_groups
from rlstash.storage import Storage
from rlstash.store.format import Chunk, Contents, Pack
from rlstash.store.history import pack_name, rank_of_pack
from rlstash.store.new_packs import NewPack
from rlstash.store.places import Place, read_stored, stored_chunks
from rlstash.store.reading import Wanted
from rlstash.store.staging import SLAB_BYTES
from rlstash.threads import parallel

_BYTES_AT_ONCE = 256 << 20  # all in memory

_Key = tuple[int, bytes]  # the rank that wrote a chunk, and its digest
_Load = dict[Place, Wanted]  # what one new pack takes from one of the original's


class Copied(NamedTuple):
    """A checkpoint whose packs are durable."""

    ranks: list[Contents]
    new_bytes: int


class PackCopier:
    """Copies one checkpoint after another, each sharing the chunks of the one that it last heard to `build_on`."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._numbers = itertools.count(1)
        self._chunks: dict[_Key, Chunk] = {}
        self._packs: dict[int, Pack] = {}

    def copy(
        self, source: Storage, ranks: list[Contents], where: str, prefix: str, report: Callable[[float], None]
    ) -> Copied:
        """Write the packs of the save `prefix`, or raise `CorruptCheckpoint`. `report` hears what share is done."""
        loads = self._loads(ranks, where)
        total = sum(map(_size_of, loads))
        done = 0
        chunks = dict(self._chunks)
        new: dict[int, Pack] = {}
        for batch in in_groups(loads, _size_of, _BYTES_AT_ONCE):
            report(done / total)
            new |= self._write(source, batch, where, prefix, chunks)
            done += sum(map(_size_of, batch))
        report(1)
        packs = self._packs | new
        copies = [_pointing_at(chunks, packs, contents) for contents in ranks]
        return Copied(copies, sum(pack.size for pack in new.values()))

    def build_on(self, committed: list[Contents]) -> None:
        """Take the checkpoint that the next one follows, which is the only one whose packs it may use."""
        self._packs = {pack.number: pack for contents in committed for pack in contents.packs}
        writers = {number: rank_of_pack(pack.name) for number, pack in self._packs.items()}
        chunks = (chunk for contents in committed for chunk in contents.in_packs())
        self._chunks = {(writers[chunk.pack], chunk.digest): chunk for chunk in chunks}

    def _write(
        self, source: Storage, loads: list[_Load], where: str, prefix: str, chunks: dict[_Key, Chunk]
    ) -> dict[int, Pack]:
        """Return the new packs, and add what lies in them to `chunks`."""
        stored = read_stored(source, {place: each for load in loads for place, each in load.items()}, where)
        parts = {}
        for load in loads:
            rank = rank_of_pack(next(iter(load)).pack)
            new = NewPack(next(self._numbers))
            for place in load:
                chunks[rank, place.digest] = new.add(place.digest, stored[place])
            parts[Pack(pack_name(prefix, new.number, rank), new.size, new.number)] = new.parts()
        parallel(lambda pack: self._storage.create(pack.name, parts[pack]), list(parts), self._storage.streams)
        return {pack.number: pack for pack in parts}

    def _loads(self, ranks: list[Contents], where: str) -> list[_Load]:
        """Group the chunks that are not there yet as the original does, which keeps apart those that die apart."""
        seen = set(self._chunks)
        by_pack: dict[str, _Load] = defaultdict(dict)
        for contents in ranks:
            writers = _writers(contents)
            for place, each in stored_chunks(contents, where):
                key = writers[each.chunk.pack], place.digest
                if key not in seen:
                    seen.add(key)
                    by_pack[place.pack][place] = each
        loads = []
        for wanted in by_pack.values():  # a thin manifest may hold more than one pack can
            for places in in_groups(sorted(wanted), attrgetter("length"), SLAB_BYTES):
                loads.append({place: wanted[place] for place in places})
        return loads


def _writers(contents: Contents) -> dict[int, int]:
    """Return the rank that wrote each pack, by its number."""
    return defaultdict(int, {pack.number: rank_of_pack(pack.name) for pack in contents.packs})


def _size_of(load: _Load) -> int:
    return sum(place.length for place in load)


def _pointing_at(chunks: dict[_Key, Chunk], packs: dict[int, Pack], original: Contents) -> Contents:
    writers = _writers(original)
    return original.moved(lambda chunk: chunks[writers[chunk.pack], chunk.digest], packs.values())
