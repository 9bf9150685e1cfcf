"""What the files hold. docs/format.md is the specification."""

import struct
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

import msgspec
import zstandard
from xxhash import xxh3_128_digest

from rlstash.errors import CorruptCheckpoint, UnsupportedFormat
from rlstash.storage import Storage
from rlstash.store.keep import Keep

VERSION = 2  # the newest. A frame is written with the lowest that it needs.
MAX_CHUNK = 1 << 20
_MAGIC = b"RLSTASH\n"
_FRAME = struct.Struct("<8s16sIQ")  # magic, checksum of all that follows it, version, payload size
_CHECKED_FROM = 24
_MAX_BODY = 1 << 30
_USUAL_HEAD = 4096  # one request of this size nearly always gets a manifest's head
_USUAL_MANIFEST = 1 << 20

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0)]
Id = tuple[int, int]  # (epoch, sequence): a checkpoint's identity, which its step is not


class Chunk(msgspec.Struct, array_like=True, frozen=True, gc=False):
    digest: bytes  # of the bytes before compression
    pack: Count
    offset: Count
    length: Count  # 0: all zeros; the chunk's own size: as it is; otherwise zstd


class Record(msgspec.Struct, array_like=True, gc=False):
    """Where one blob lies."""

    path: str
    size: Count
    chunk_size: Annotated[int, msgspec.Meta(gt=0, le=MAX_CHUNK)]
    chunks: list[Chunk]

    def size_of(self, chunk: int) -> int:
        return min(self.chunk_size, self.size - chunk * self.chunk_size)


class Pack(msgspec.Struct, array_like=True, frozen=True, gc=False):
    name: Annotated[str, msgspec.Meta(pattern=r"\A(packs/[\w.-]+\.pack|control/[\d.-]+\.manifest)\Z")]
    size: Count
    number: Count


class Contents(msgspec.Struct):
    packs: list[Pack]
    blobs: list[Record]

    def pack_names(self) -> dict[int, str]:
        return {pack.number: pack.name for pack in self.packs}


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

    def version(self) -> int:
        return 2 if self.drop or self.inside else self.base.version()


class Tree(msgspec.Struct):
    structure: Any
    first_blob: Count


class Body(msgspec.Struct):
    trees: dict[str, Tree]  # "state", and perhaps "config" and "rng"
    versions: dict[str, str] = msgspec.field(name="environment")  # of libraries, and facts of the machine
    parent: str | None
    contents: Contents
    metric_history: dict[Count, dict[str, float]] = msgspec.field(name="trail")


def count_chunks(size: int, chunk_size: int) -> int:
    return (size + chunk_size - 1) // chunk_size


def encode(value: Any, version: int = 1) -> bytes:
    """Return `value` as a control file."""
    return _frame(msgspec.msgpack.encode(value), version)


def decode(data: bytes, kind: type[T], where: str) -> T:
    return _parse(_payload(data, where), kind, where)


def encode_manifest(head: Head, body: Body) -> list[bytes]:
    version = max((_version_of(tree.structure) for tree in body.trees.values()), default=1)
    head_version = max(version, head.version())  # collection reads no Body, and must not act on a newer one
    return [encode(head, head_version), _frame(zstandard.compress(msgspec.msgpack.encode(body), 1), version)]


def _version_of(structure: Any) -> int:
    return 2 if isinstance(structure, dict) and structure.get("version") == 2 else 1


def read_head(storage: Storage, name: str) -> Head:
    data = storage.read(name, 0, _USUAL_HEAD)
    size = _frame_size(data)
    if len(data) == _USUAL_HEAD and size > _USUAL_HEAD:
        data += storage.read(name, len(data), min(size, _MAX_BODY) - len(data))
    return decode(data[:size], Head, f"{storage.url}/{name}")


def read_body(storage: Storage, name: str) -> Body:
    where = f"{storage.url}/{name}"
    frame = _body_frame(storage, name, where)
    body = bytearray()
    try:
        with zstandard.ZstdDecompressor().stream_reader(_payload(frame, where)) as stream:
            while piece := stream.read(1 << 20):
                body += piece
                if len(body) > _MAX_BODY:
                    raise _damaged(where, "it unpacks to more than 1 GiB")
    except zstandard.ZstdError as error:
        raise _damaged(where, str(error)) from None
    return _parse(body, Body, where)


def _body_frame(storage: Storage, name: str, where: str) -> bytes:
    """Return what follows a manifest's head and the chunks inside it."""
    data = storage.read(name, 0, _USUAL_MANIFEST)
    size = _frame_size(data)
    head = decode(data[:size], Head, where) if size <= len(data) else read_head(storage, name)
    start = size + min(head.inside, _MAX_BODY)
    if len(data) < _USUAL_MANIFEST:
        return data[start:]
    return data[start:] + storage.read(name, max(start, len(data)))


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


def _parse(payload: bytes | bytearray, kind: type[T], where: str) -> T:
    try:
        return msgspec.msgpack.decode(payload, type=kind)
    except (msgspec.MsgspecError, ValueError, TypeError, OverflowError, RecursionError, MemoryError) as error:
        raise _damaged(where, str(error)) from None


def _damaged(where: str, why: str) -> CorruptCheckpoint:
    return CorruptCheckpoint(f"{where} is damaged: {why}. `rlstash verify` shows what else is affected.")
