"""What the files hold. docs/format.md is the specification."""

import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
import zstandard
from xxhash import xxh3_128_digest

from rlstash.errors import CorruptCheckpoint, UnsupportedFormat, where_on
from rlstash.storage import Storage
from rlstash.store.keep import Keep

VERSION = 2  # the newest. A frame is written with the lowest that it needs.
MAX_CHUNK = 1 << 20
MAX_RANKS = 1 << 16
_MAGIC = b"RLSTASH\n"
_FRAME = struct.Struct("<8s16sIQ")  # magic, checksum of all that follows it, version, payload size
_CHECKED_FROM = 24
_MAX_BODY = 1 << 30
_USUAL_HEAD = 4096  # one request of this size nearly always gets a manifest's head
_USUAL_MANIFEST = 1 << 20
_USUAL_FIRST_BODY = 64 << 10

ORIGIN = "copy of"  # a key among a copy's versions
PUBLISHED = "published"  # and among those of a checkpoint that `publish` made
SHORT_DIGEST = 4  # bytes. They only choose a patch: its result is checked against a whole digest.
_MAX_LINKS = 64  # in a chain; each costs a reader a pass over the chunk

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0)]
Id = tuple[int, int]  # (epoch, sequence): a checkpoint's identity, which its step is not


class Chunk(msgspec.Struct, array_like=True, frozen=True, gc=False):
    digest: bytes  # of the bytes before compression
    pack: Count
    offset: Count
    length: Count  # 0: all zeros, unless it has a chain; the chunk's own size: as it is; otherwise zstd


class Link(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """What one publish changed in a chunk."""

    before: bytes  # the start of the chunk's digest until then
    patch: Chunk


class Chain(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A chunk as a base and patches. Each patch is stored like a chunk, as it is."""

    base: Chunk
    merged: Chunk | None = None  # one patch for all that changed between the base and `links[first]`
    links: Annotated[tuple[Link, ...], msgspec.Meta(max_length=_MAX_LINKS)] = ()  # oldest first
    first: Count = 0  # the links before this one serve only readers that have an earlier chunk

    def patches(self) -> list[Chunk]:
        return self._after_merged(self.links)

    def patches_from_base(self) -> list[Chunk]:
        return self._after_merged(self.links[self.first :])

    def patches_from(self, digest: bytes) -> list[Chunk] | None:
        """Return those that lead on from an earlier chunk, or None if the links do not reach back to it."""
        for number in reversed(range(len(self.links))):
            if self.links[number].before == digest[:SHORT_DIGEST]:
                return [link.patch for link in self.links[number:]]
        return self.patches_from_base() if digest == self.base.digest else None

    def moved(self, move: Callable[[Chunk], Chunk]) -> "Chain":
        links = tuple(Link(link.before, move(link.patch)) for link in self.links)
        return Chain(move(self.base), self.merged and move(self.merged), links, self.first)

    def _after_merged(self, links: Sequence[Link]) -> list[Chunk]:
        patches = [link.patch for link in links]
        return [self.merged, *patches] if self.merged else patches


class Record(msgspec.Struct, array_like=True, gc=False):
    """Where one blob lies."""

    path: str
    size: Count
    chunk_size: Annotated[int, msgspec.Meta(gt=0, le=MAX_CHUNK)]
    chunks: list[Chunk]

    def size_of(self, chunk: int) -> int:
        return min(self.chunk_size, self.size - chunk * self.chunk_size)

    def check_covered(self, where: str) -> None:
        if len(self.chunks) != count_chunks(self.size, self.chunk_size):
            raise CorruptCheckpoint(f"{where}: the array {self.path!r} is damaged: its chunks do not cover it.")


class Pack(msgspec.Struct, array_like=True, frozen=True, gc=False):
    name: Annotated[str, msgspec.Meta(pattern=r"\A(packs/[\w.-]+\.pack|control/[\d.-]+\.manifest)\Z")]
    size: Count
    number: Count


class Contents(msgspec.Struct, omit_defaults=True):
    packs: list[Pack]
    blobs: list[Record]
    chains: dict[bytes, Chain] = {}  # by the digest of the chunk that each gives

    def pack_names(self) -> dict[int, str]:
        return {pack.number: pack.name for pack in self.packs}

    def chain_of(self, chunk: Chunk) -> Chain | None:
        return None if chunk.length else self.chains.get(chunk.digest)

    def in_packs(self) -> Iterator[Chunk]:
        """Yield each use of a chunk, a base or a patch that takes room in a pack."""
        for blob in self.blobs:
            for chunk in blob.chunks:
                if chunk.length:
                    yield chunk
                elif chain := self.chain_of(chunk):
                    yield from (each for each in (chain.base, *chain.patches()) if each.length)

    def moved(self, move: Callable[[Chunk], Chunk], packs: Iterable[Pack]) -> "Contents":
        """Return them with all that takes room where `move` puts it, and with those of `packs` that are then in use."""

        def placed(chunk: Chunk) -> Chunk:
            return move(chunk) if chunk.length else chunk

        blobs = [msgspec.structs.replace(blob, chunks=list(map(placed, blob.chunks))) for blob in self.blobs]
        chunks = (chunk for blob in self.blobs for chunk in blob.chunks)
        chains = {chunk.digest: chain.moved(placed) for chunk in chunks if (chain := self.chain_of(chunk))}
        return Contents.using(packs, blobs, chains)

    @classmethod
    def using(cls, packs: Iterable[Pack], blobs: list[Record], chains: dict[bytes, Chain]) -> "Contents":
        """List only those of `packs` that are in use."""
        used = {chunk.pack for chunk in cls([], blobs, chains).in_packs()}
        listed = sorted((pack for pack in packs if pack.number in used), key=lambda pack: pack.number)
        return cls(listed, blobs, chains)


class Base(msgspec.Struct, omit_defaults=True):
    """Where an epoch starts from."""

    epoch_ends: list[Id] = msgspec.field(name="lineage")  # the last checkpoint that counts in each earlier epoch
    keep: Keep | None
    reuses: Id | None = None  # the checkpoint of an earlier epoch whose packs this one may go on using

    @property
    def drop(self) -> Sequence[str]:
        return self.keep.drop if self.keep else ()

    def version(self) -> int:
        """Version 1 would ignore `drop`, and take reused packs for dead if it cannot read the manifests with them."""
        return 2 if self.reuses is not None or self.drop else 1


class Head(msgspec.Struct, omit_defaults=True):
    """The front of a manifest: all that listing and collection need."""

    id: Id
    step: Count
    time: float
    metrics: dict[str, float]
    previous: Id | None
    base: Base  # a copy, so that the loss of the epoch's own file loses nothing
    packs: list[str]
    new_bytes: Count  # in the packs that this save wrote
    total_bytes: Count  # of all blobs, before compression
    drop: list[str] = []  # the names in `Keep.drop` that have been applied to it
    dropped: list[str] = []  # those of them that matched
    inside: Count = 0  # the bytes of chunks that lie between the head and the body
    ranks: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)] = 1  # how many saved it together: each has a Body

    def version(self) -> int:
        return 2 if self.drop or self.inside or self.ranks > 1 else self.base.version()


class Tree(msgspec.Struct):
    structure: Any
    first_blob: Count


class Body(msgspec.Struct):
    trees: dict[str, Tree]  # "state", and perhaps "config" and "rng"
    versions: dict[str, str] = msgspec.field(name="environment")  # of libraries, and facts of the machine
    parent: str | None
    contents: Contents
    metric_history: dict[Count, dict[str, float]] = msgspec.field(name="trail")

    def blob_numbers(self, tree: str) -> range:
        """Return which of the checkpoint's blobs are that tree's."""
        count = len(self.contents.blobs)
        starts = [*(each.first_blob for each in self.trees.values()), count]
        first, end = starts[list(self.trees).index(tree) :][:2]
        return range(first, min(end, count))


def count_chunks(size: int, chunk_size: int) -> int:
    return (size + chunk_size - 1) // chunk_size


def encode(value: Any, version: int = 1) -> bytes:
    """Return `value` as a control file."""
    return _frame(msgspec.msgpack.encode(value), version)


def decode(data: bytes, kind: type[T], where: str) -> T:
    return _parse(_payload(data, where), kind, where)


def encode_manifest(head: Head, body: Body, *others: Body) -> list[bytes]:
    """Return its frames. `body` is rank 0's, and `others` are those of the further ranks."""
    version = max((_version_of(tree.structure) for tree in body.trees.values()), default=1)
    if body.contents.chains:
        version = 2
    head_version = max(version, head.version())  # collection reads no Body, and must not act on a newer one
    first = msgspec.msgpack.encode(body)
    frames = [encode(head, head_version), _frame(zstandard.compress(first, 1), version)]
    if others:
        compressor = zstandard.ZstdCompressor(level=3, dict_data=_dictionary(first))
        further = [_frame(compressor.compress(msgspec.msgpack.encode(other)), 2) for other in others]
        frames += [encode([len(frame) for frame in further], 2), *further]
    return frames


def _dictionary(first_body: bytes) -> zstandard.ZstdCompressionDict:
    """Ranks are much alike, so what a Body has in common with rank 0's takes next to no room."""
    return zstandard.ZstdCompressionDict(first_body, dict_type=zstandard.DICT_TYPE_RAWCONTENT)


def _version_of(structure: Any) -> int:
    return 2 if isinstance(structure, dict) and structure.get("version") == 2 else 1


def read_head(storage: Storage, name: str) -> Head:
    data = storage.read(name, 0, _USUAL_HEAD)
    size = _frame_size(data)
    if len(data) == _USUAL_HEAD and size > _USUAL_HEAD:
        data += storage.read(name, len(data), min(size, _MAX_BODY) - len(data))
    return decode(data[:size], Head, f"{storage.url}/{name}")


def read_body(storage: Storage, name: str, rank: int = 0) -> Body:
    return Bodies(storage, name, rank).of(rank)


def read_bodies(storage: Storage, name: str) -> list[Body]:
    return Bodies(storage, name).all()


class Bodies:
    """A manifest's bodies, one for each rank. Rank 0's bytes are read at once, and another's when it is asked for.

    Args:
        rank: the one that will be asked for first. A thousand ranks should not each read a thousand bodies.
    """

    def __init__(self, storage: Storage, name: str, rank: int = 0) -> None:
        self._storage = storage
        self._name = name
        self._where = f"{storage.url}/{name}"
        wanted = _USUAL_FIRST_BODY if rank else _USUAL_MANIFEST
        self._front = storage.read(name, 0, wanted)
        self._has_all = len(self._front) < wanted
        head_frame = self._frame_at(0)
        head = decode(head_frame, Head, self._where)
        self.ranks = head.ranks
        start = len(head_frame) + min(head.inside, _MAX_BODY)
        frame = self._read(start) if self.ranks == 1 else self._frame_at(start)
        self._first = _unpack(frame, self._where)
        # Here, so that nobody goes by a count of ranks that the file does not bear out.
        self._bounds = self._read_bounds(start + len(frame)) if self.ranks > 1 else []

    def of(self, rank: int) -> Body:
        if rank == 0:
            return _parse(self._first, Body, self._where)
        if not 0 < rank < self.ranks:
            raise _damaged(self._where, f"it lacks rank {rank}")
        start, stop = self._bounds[rank - 1 : rank + 1]
        return self._further(rank, self._read(start, stop - start))

    def all(self) -> list[Body]:
        """Read them with one request, which also shows whether the file ends where it should."""
        bodies = [self.of(0)]
        if self.ranks > 1:
            first, *_, end = self._bounds
            data = self._read(first)
            if first + len(data) != end:
                raise _damaged(self._where, "it is cut off, or of the wrong length")
            for rank, (start, stop) in enumerate(itertools.pairwise(self._bounds), 1):
                bodies.append(self._further(rank, data[start - first : stop - first]))
        return bodies

    def _read_bounds(self, start: int) -> list[int]:
        """Return where the body of each rank above 0 starts, and where the last one ends."""
        frame = self._frame_at(start)
        sizes = decode(frame, list[Annotated[int, msgspec.Meta(gt=0, le=_MAX_BODY)]], self._where)
        if len(sizes) != self.ranks - 1:
            raise _damaged(self._where, "it lacks some ranks")
        return list(itertools.accumulate(sizes, initial=start + len(frame)))

    def _further(self, rank: int, frame: bytes) -> Body:
        where = where_on(self._where, rank)
        return _parse(_unpack(frame, where, _dictionary(self._first)), Body, where)

    def _frame_at(self, start: int) -> bytes:
        size = _frame_size(self._read(start, _FRAME.size))
        return self._read(start, min(size, _MAX_BODY))

    def _read(self, start: int, size: int | None = None) -> bytes:
        data = self._front[start:][:size]
        if self._has_all or len(data) == size:
            return data
        return data + self._storage.read(self._name, start + len(data), None if size is None else size - len(data))


def _unpack(frame: bytes, where: str, dictionary: zstandard.ZstdCompressionDict | None = None) -> bytes:
    body = bytearray()
    try:
        with zstandard.ZstdDecompressor(dictionary).stream_reader(_payload(frame, where)) as stream:
            while piece := stream.read(1 << 20):
                body += piece
                if len(body) > _MAX_BODY:
                    raise _damaged(where, "it unpacks to more than 1 GiB")
    except zstandard.ZstdError as error:
        raise _damaged(where, str(error)) from None
    return bytes(body)


def _frame(payload: bytes, version: int = 1) -> bytes:
    checked = struct.pack("<IQ", version, len(payload)) + payload
    return _MAGIC + xxh3_128_digest(checked) + checked


def _frame_size(data: bytes) -> int:
    if len(data) < _FRAME.size:
        return _FRAME.size
    _magic, _checksum, _version, payload_size = _FRAME.unpack_from(data)
    return _FRAME.size + int(payload_size)


def _payload(data: bytes, where: str) -> bytes:
    if len(data) != _frame_size(data):
        raise _damaged(where, "it is cut off, or of the wrong length")
    magic, checksum, version, _ = _FRAME.unpack_from(data)
    if magic != _MAGIC or checksum != xxh3_128_digest(memoryview(data)[_CHECKED_FROM:]):
        raise _damaged(where, "it fails its checksum")
    if not 1 <= version <= VERSION:
        raise UnsupportedFormat(
            f"{where} has format version {version}, and this rlstash reads up to version {VERSION}. Upgrade rlstash."
        )
    return data[_FRAME.size :]


def _parse(payload: bytes, kind: type[T], where: str) -> T:
    try:
        return msgspec.msgpack.decode(payload, type=kind)
    except (msgspec.MsgspecError, ValueError, TypeError, OverflowError, RecursionError, MemoryError) as error:
        raise _damaged(where, str(error)) from None


def _damaged(where: str, why: str) -> CorruptCheckpoint:
    return CorruptCheckpoint(f"{where} is damaged: {why}. `rlstash verify` shows what else is affected.")
