"""What the files hold. docs/format.md is the specification."""

import operator
import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec
import zstandard
from xxhash import xxh3_128_digest

from rlstash.errors import CorruptCheckpoint, StorageError, UnsupportedFormat
from rlstash.storage import Storage

VERSION = 1
MAX_CHUNK = 1 << 20
_MAGIC = b"RLSTASH\n"
_FRAME = struct.Struct("<8s16sIQ")  # magic, checksum of all that follows it, version, payload size
_CHECKED_FROM = 24
_MAX_BODY = 1 << 30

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
    name: Annotated[str, msgspec.Meta(pattern=r"\Apacks/[\w.-]+\.pack\Z")]
    size: Count
    number: Count


class Contents(msgspec.Struct):
    packs: list[Pack]
    blobs: list[Record]

    def digest(self) -> str:
        return xxh3_128_digest(b"".join(chunk.digest for blob in self.blobs for chunk in blob.chunks)).hex()


@dataclass(frozen=True)
class Keep:
    """Which checkpoints a run keeps: the union of these rules. The newest, tagged and held ones always stay.

    Args:
        last: the newest this many.
        every: those whose step is a multiple of this.
        best: this many with the best value of the metric `by`. NaN never wins, and a tie goes to the earlier one.
        by: the metric's name.
        mode: whether the best is the "max" or the "min".
        unscored: the newest this many that still lack `by`, for an evaluator that has not started.
    """

    last: int = 1
    every: int | None = None
    best: int = 0
    by: str | None = None
    mode: str = "max"
    unscored: int = 0

    def __post_init__(self) -> None:
        for name in ("last", "best", "unscored"):
            object.__setattr__(self, name, whole_number(f"Keep's {name}", getattr(self, name)))
        if self.every is not None:
            object.__setattr__(self, "every", whole_number("Keep's every", self.every, least=1))
        if self.mode not in ("max", "min"):
            raise ValueError(f"Keep's mode must be 'max' or 'min', not {self.mode!r}.")
        if self.by is not None and not isinstance(self.by, str):
            raise TypeError(f"Keep's by must be a metric's name, not {self.by!r}.")
        if self.by is None and (self.best or self.unscored):
            raise ValueError("Keep's best and unscored need a metric, as in Keep(best=1, by='return').")


class Base(msgspec.Struct):
    """Where an epoch starts from."""

    lineage: list[Id]  # the last checkpoint that counts in each earlier epoch
    keep: Keep | None


class Head(msgspec.Struct):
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


class Tree(msgspec.Struct):
    structure: Any
    first_blob: Count


class Body(msgspec.Struct):
    trees: dict[str, Tree]  # "state", and perhaps "config" and "rng"
    environment: dict[str, str]
    parent: str | None
    contents: Contents
    trail: dict[Count, dict[str, float]]


def whole_number(what: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or getattr(value, "ndim", 0) != 0:
        raise TypeError(f"{what} must be an integer, not {value!r}.")
    number = operator.index(value)
    if not least <= number < 1 << 63:
        raise ValueError(f"{what} must be at least {least} and below 2**63, not {number}.")
    return number


def real_numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    if not isinstance(metrics, Mapping):
        raise TypeError(f"Metrics are a dict of names to real numbers, such as {{'return': 1.0}}, not {metrics!r}.")
    numbers = {}
    for name, value in metrics.items():
        if not isinstance(name, str):
            raise TypeError(f"A metric's name must be a str, not {name!r}.")
        name.encode()  # a lone surrogate fails here, as a ValueError, and not in the background
        try:
            number = value.item() if hasattr(value, "item") else value
            if isinstance(number, str | bytes):
                raise TypeError
            numbers[str.__str__(name)] = float(number)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise TypeError(f"The metric {name!r} must be one real number, not {value!r}.") from None
    return numbers


def encode(value: Any) -> bytes:
    """Return `value` as a control file."""
    return _frame(msgspec.msgpack.encode(value))


def decode(data: bytes, kind: type[T], where: str) -> T:
    return _parse(_payload(data, where), kind, where)


def encode_manifest(head: Head, body: Body) -> list[bytes]:
    return [encode(head), _frame(zstandard.compress(msgspec.msgpack.encode(body), 1))]


def read_head(storage: Storage, name: str) -> Head:
    data = storage.read(name, 0, 4096)
    size = _frame_size(data)
    if size > len(data) == 4096:
        data += storage.read(name, len(data), min(size, _MAX_BODY) - len(data))
    return decode(data[:size], Head, f"{storage.url}/{name}")


def read_body(storage: Storage, name: str) -> Body:
    data, where = storage.read(name), f"{storage.url}/{name}"
    size = _frame_size(data)
    _payload(data[:size], where)
    body = bytearray()
    try:
        with zstandard.ZstdDecompressor().stream_reader(_payload(data[size:], where)) as stream:
            while piece := stream.read(1 << 20):
                body += piece
                if len(body) > _MAX_BODY:
                    raise _damaged(where, "it unpacks to more than 1 GiB")
    except zstandard.ZstdError as error:
        raise _damaged(where, str(error)) from None
    return _parse(body, Body, where)


def mark(storage: Storage, kind: str) -> None:
    """Make sure that `storage` can be written, and that it is marked as a "run" or a "pool"."""
    storage.prepare()
    found = kind_of(storage)
    if found not in (None, kind):
        raise StorageError(f"{storage.url!r} holds a {found}, so it cannot hold a {kind}. Choose another location.")
    if found is None:
        with suppress(FileExistsError):
            storage.create(f"rlstash-{kind}", [encode(kind)])


def kind_of(storage: Storage) -> str | None:
    """Return "run" or "pool" if `storage` is marked as one."""
    for kind in ("run", "pool"):
        try:
            decode(storage.read(f"rlstash-{kind}"), str, storage.url)
        except FileNotFoundError:
            continue
        except CorruptCheckpoint:
            pass  # the name says enough, and `verify` reports it
        return kind
    return "run" if any(re.match(r"(?!0+-)\d{6,}-\d{8,}\.", name) for name in storage.list("control")) else None


def _frame(payload: bytes) -> bytes:
    checked = struct.pack("<IQ", VERSION, len(payload)) + payload
    return _MAGIC + xxh3_128_digest(checked) + checked


def _frame_size(data: bytes) -> int:
    return _FRAME.size + (_FRAME.unpack_from(data)[3] if len(data) >= _FRAME.size else 0)


def _payload(data: bytes, where: str) -> bytes:
    if len(data) != _frame_size(data):
        raise _damaged(where, "it is cut off, or of the wrong length")
    magic, checksum, version, _ = _FRAME.unpack_from(data)
    if magic != _MAGIC or checksum != xxh3_128_digest(memoryview(data)[_CHECKED_FROM:]):
        raise _damaged(where, "it fails its checksum")
    if version != VERSION:
        raise UnsupportedFormat(
            f"{where} has format version {version}, and this rlstash reads version {VERSION}. Upgrade rlstash."
        )
    return data[_FRAME.size :]


def _parse(payload: bytes | bytearray, kind: type[T], where: str) -> T:
    try:
        return msgspec.msgpack.decode(payload, type=kind)
    except (msgspec.MsgspecError, ValueError, TypeError, OverflowError, RecursionError, MemoryError) as error:
        raise _damaged(where, str(error)) from None


def _damaged(where: str, why: str) -> CorruptCheckpoint:
    return CorruptCheckpoint(f"{where} is damaged: {why}. `rlstash verify` lists what is still sound.")
