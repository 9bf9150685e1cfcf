"""Making the manifest that takes a whole one's place, without the parts that `Keep(drop=)` names."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from rlstash.errors import CorruptCheckpoint
from rlstash.storage import Buffer
from rlstash.store.format import Body, Chunk, Contents, Head, Pack, Record, Tree, encode, encode_manifest, read_bodies
from rlstash.store.history import PACK, ControlFile, History, thinner
from rlstash.store.places import Place, place_of, read_stored, stored_chunks
from rlstash.store.reading import Wanted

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
    names = [name for name in history.base.drop if name not in head.drop]
    bodies = []
    dropped: set[str] = set()  # by any rank
    for body in read_bodies(storage, manifest.name):
        if "state" not in body.trees:
            raise CorruptCheckpoint(f"{storage.url}/{manifest.name} is damaged: it holds no state.")
        remains = cutter(body.trees["state"].structure, names)
        bodies.append(_what_remains(body, remains))
        dropped.update(remains.dropped)

    packs, wanted = _in_use(bodies, manifest.name)
    used = {pack: sum(each.chunk.length for each in wanted[name].values()) for name, pack in packs.items()}
    moved: dict[Place, memoryview] = {}
    for pack in _packs_to_leave(history, manifest, used, frees_nothing=not dropped):
        try:
            moved |= read_stored(storage, wanted[pack.name], manifest.name)
            del packs[pack.name]
        except CorruptCheckpoint:  # a damaged pack stays, for `verify` to report
            if pack.name == manifest.name:
                raise

    file = thinner(manifest)
    head = replace(
        head,
        packs=list(packs),
        total_bytes=sum(blob.size for body in bodies for blob in body.contents.blobs),
        drop=[*head.drop, *names],
        dropped=[*head.dropped, *(name for name in names if name in dropped)],
        inside=sum(map(len, moved.values())),
    )
    start = len(encode(head))
    offsets = dict(zip(moved, accumulate(map(len, moved.values()), initial=start), strict=False))
    own = Pack(file.name, start + head.inside, number=0)
    bodies = [replace(body, contents=_with_moved(body.contents, offsets, own)) for body in bodies]
    first, *rest = encode_manifest(head, *bodies)
    return ThinManifest(file, head, [first, *moved.values(), *rest])


def _what_remains(body: Body, remains: Remains) -> Body:
    state = Tree(remains.structure, body.trees["state"].first_blob)
    contents = replace(body.contents, blobs=_kept_blobs(body, remains.blobs))
    return replace(body, trees=body.trees | {"state": state}, contents=contents)


def _in_use(bodies: list[Body], where: str) -> tuple[dict[str, Pack], dict[str, dict[Place, Wanted]]]:
    """Return the packs that any rank needs, and the chunks in each. They go by name, which all ranks have in common."""
    packs: dict[str, Pack] = {}
    wanted: dict[str, dict[Place, Wanted]] = defaultdict(dict)
    for body in bodies:
        for place, each in stored_chunks(body.contents, where):
            wanted[place.pack][place] = each
        packs |= {pack.name: pack for pack in body.contents.packs if pack.name in wanted}
    return packs, wanted


def _kept_blobs(body: Body, needed: set[int]) -> list[Record]:
    """`needed` are the state's, counted from its first. The other trees' stay too."""
    blobs = list(body.contents.blobs)
    for index, number in enumerate(body.blob_numbers("state")):
        if index not in needed:
            blobs[number] = _NO_BLOB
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


def _with_moved(contents: Contents, offsets: dict[Place, int], own: Pack) -> Contents:
    """Point at the `offsets` of the chunks that have moved into the manifest, and list only the packs in use."""
    names = contents.pack_names()
    own = replace(own, number=1 + max(names, default=0))

    def placed(chunk: Chunk) -> Chunk:
        offset = offsets.get(place_of(chunk, names))
        return chunk if offset is None else Chunk(chunk.digest, own.number, offset, chunk.length)

    return contents.moved(placed, (*contents.packs, own))
