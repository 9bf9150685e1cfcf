"""Making the manifest that takes a whole one's place, without the parts that `Keep(drop=)` names."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from rlstash.errors import CorruptCheckpoint
from rlstash.storage import Buffer, Storage
from rlstash.store.format import Body, Chunk, Contents, Head, Pack, Record, Tree, encode, encode_manifest, read_body
from rlstash.store.history import PACK, ControlFile, History, thinner
from rlstash.store.reading import Checker, Wanted, chunks_of

_WORTH_KEEPING = 0.9  # a pack stays if the kept parts fill this share of it
_MOST_MOVED = 256 << 20  # bytes, which are all in memory at once
_NO_BLOB = Record("", 0, 1, [])  # blobs go by number, so a dropped one leaves an empty one in its place


class Remains(Protocol):
    """What is left of a state's structure."""

    @property
    def structure(self) -> object: ...
    @property
    def dropped(self) -> list[str]: ...  # the names that matched
    @property
    def blobs(self) -> set[int]: ...  # those that it still needs


Cutter = Callable[[Any, Sequence[str]], Remains]  # cuts parts out of a structure, which the store cannot read


class ThinManifest(NamedTuple):
    file: ControlFile
    head: Head
    parts: list[Buffer]


def make(history: History, manifest: ControlFile, cutter: Cutter) -> ThinManifest:
    """Return the successor of `manifest`, unwritten."""
    storage = history.storage
    head = history.head(manifest)
    body = read_body(storage, manifest.name)
    names = [name for name in history.base.drop if name not in head.drop]
    remains = cutter(body.trees["state"].structure, names)
    blobs = _kept_blobs(body, remains.blobs)

    wanted: dict[int, dict[Chunk, Wanted]] = defaultdict(dict)  # by pack
    for blob in blobs:
        for each in chunks_of(blob, manifest.name):
            if each.chunk.length:
                wanted[each.chunk.pack][each.chunk] = each
    packs = [pack for pack in body.contents.packs if pack.number in wanted]
    moved: dict[Chunk, bytes] = {}
    used = {pack: sum(chunk.length for chunk in wanted[pack.number]) for pack in packs}
    for pack in _packs_to_leave(history, manifest, used, frees_nothing=not remains.dropped):
        if chunks := _read_undamaged(storage, pack, list(wanted[pack.number].values())):
            moved |= chunks
            packs.remove(pack)
        elif pack.name == manifest.name:
            raise CorruptCheckpoint(f"{storage.url}/{manifest.name} is damaged.")

    file = thinner(manifest)
    head = replace(
        head,
        packs=[pack.name for pack in packs],
        total_bytes=sum(blob.size for blob in blobs),
        drop=[*head.drop, *names],
        dropped=[*head.dropped, *remains.dropped],
        inside=sum(map(len, moved.values())),
    )
    contents = Contents(packs, blobs)
    if moved:
        start = len(encode(head))
        number = 1 + max(pack.number for pack in body.contents.packs)
        contents = _with_moved(contents, list(moved), Pack(file.name, start + head.inside, number), start)
    state = Tree(remains.structure, body.trees["state"].first_blob)
    first, last = encode_manifest(head, replace(body, trees=body.trees | {"state": state}, contents=contents))
    return ThinManifest(file, head, [first, *moved.values(), last])


def _kept_blobs(body: Body, needed: set[int]) -> list[Record]:
    """`needed` are the state's, counted from its first. The other trees' stay too."""
    blobs = list(body.contents.blobs)
    trees = list(body.trees)
    starts = [*(tree.first_blob for tree in body.trees.values()), len(blobs)]
    first, end = starts[trees.index("state") :][:2]
    for index in range(first, min(end, len(blobs))):
        if index - first not in needed:
            blobs[index] = _NO_BLOB
    return blobs


def _packs_to_leave(history: History, manifest: ControlFile, used: dict[Pack, int], frees_nothing: bool) -> list[Pack]:
    """Choose the packs whose kept chunks move into the new manifest: the old one, and those with the most to gain."""
    chosen = [pack for pack in used if pack.name == manifest.name]
    if frees_nothing:
        return chosen
    room = _MOST_MOVED - sum(used[pack] for pack in chosen)
    wasteful = [pack for pack in used if _is_wasteful(history, manifest, pack, used[pack])]
    for pack in sorted(wasteful, key=lambda pack: used[pack] / pack.size):
        if used[pack] <= room:
            chosen.append(pack)
            room -= used[pack]
    return chosen


def _is_wasteful(history: History, manifest: ControlFile, pack: Pack, used: int) -> bool:
    """Frozen weights would be copied for every milestone. So that stops once the copies outweigh what they free."""
    match = PACK.fullmatch(pack.name.removeprefix("packs/"))
    if match is None or used >= _WORTH_KEEPING * pack.size:
        return False
    written = int(match["epoch"]), int(match["sequence"])
    first_user, this_one = (bisect_left(history.current, id, key=attrgetter("id")) for id in (written, manifest.id))
    earlier_copies = this_one - first_user
    return earlier_copies * used < pack.size - used


def _read_undamaged(storage: Storage, pack: Pack, wanted: list[Wanted]) -> dict[Chunk, bytes] | None:
    """Return chunks as they are stored. None if one is damaged: their pack then stays, for `verify` to report."""
    start = min(each.chunk.offset for each in wanted)
    stop = max(each.chunk.offset + each.chunk.length for each in wanted)
    try:
        data = storage.read(pack.name, start, stop - start)
    except FileNotFoundError:
        return None
    checker = Checker()
    chunks = {}
    for each in wanted:
        offset = each.chunk.offset - start
        stored = data[offset : offset + each.chunk.length]
        if len(stored) != each.chunk.length or not checker.deliver(each, memoryview(stored)):
            return None
        chunks[each.chunk] = stored
    return chunks


def _with_moved(contents: Contents, moved: list[Chunk], own: Pack, offset: int) -> Contents:
    """Point at the new places of the `moved` chunks, which follow each other in the manifest from `offset` on."""
    places = {}
    for chunk in moved:
        places[chunk] = Chunk(chunk.digest, own.number, offset, chunk.length)
        offset += chunk.length
    blobs = [replace(blob, chunks=[places.get(chunk, chunk) for chunk in blob.chunks]) for blob in contents.blobs]
    return Contents([*contents.packs, own], blobs)
