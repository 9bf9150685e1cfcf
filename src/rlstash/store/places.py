"""Where chunks lie, in terms that hold beyond one body. A pack's number does not."""

from collections.abc import Iterator
from typing import NamedTuple

from rlstash.storage import Storage
from rlstash.store.format import Chunk, Contents
from rlstash.store.reading import Stored, Wanted, as_it_is, chunks_of, damaged, fetch


class Place(NamedTuple):
    """Equal for one stored chunk, whichever checkpoint or rank names it."""

    pack: str  # "" if the body names no such pack
    offset: int
    length: int
    digest: bytes


def place_of(chunk: Chunk, pack_names: dict[int, str]) -> Place:
    return Place(pack_names.get(chunk.pack, ""), chunk.offset, chunk.length, chunk.digest)


def stored_chunks(contents: Contents, where: str) -> Iterator[tuple[Place, Wanted]]:
    """Yield each use of a chunk or a patch that takes room in a pack, as one of zeros does not."""
    names = contents.pack_names()
    for blob in contents.blobs:
        for each in as_stored(contents, chunks_of(blob, where)):
            if each.chunk.length:
                yield place_of(each.chunk, names), each


def as_stored(contents: Contents, wanted: list[Wanted]) -> Iterator[Wanted]:
    """Yield the chunks, with a base and its patches in the place of each that has a chain."""
    for each in wanted:
        if chain := contents.chain_of(each.chunk):
            yield Wanted(chain.base, each.size, each.path)
            yield from (as_it_is(patch, each.path) for patch in chain.patches())
        else:
            yield each


def read_stored(storage: Storage, wanted: dict[Place, Wanted], where: str) -> dict[Place, memoryview]:
    """Return chunks as they are stored, or raise `CorruptCheckpoint`."""
    names = dict(enumerate({place.pack for place in wanted}))
    numbers = {name: number for number, name in names.items()}
    chunks = {place: Chunk(place.digest, numbers[place.pack], place.offset, place.length) for place in wanted}
    renumbered = [Wanted(chunks[place], each.size, each.path) for place, each in wanted.items()]
    stored: Stored = {}
    if damage := fetch(storage, names, renumbered, stored):
        raise damaged(where, damage)
    return {place: stored[chunk] for place, chunk in chunks.items()}
