"""TensorFlow's tensor bundles: an index in LevelDB's table format, and shards of raw bytes."""

import math
import struct
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from rlstash.errors import CorruptCheckpoint, UnsupportedFormat
from rlstash.foreign.crc32c import masked_crc32c
from rlstash.foreign.files import File
from rlstash.foreign.folders import Folder
from rlstash.foreign.limits import Budget, reading
from rlstash.foreign.result import Foreign, as_step
from rlstash.foreign.values import Lazy, checked_shape, named_dtype, view_bytes

MAGIC = bytes.fromhex("57fb808b247547db")
_STRING = 7
_DTYPES = {
    **{1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 8: "complex64", 9: "int64"},
    **{10: "bool", 11: "int8", 12: "uint8", 13: "int32", 14: "bfloat16", 15: "int16", 16: "uint16", 17: "uint16"},
    **{18: "complex128", 19: "float16", 22: "uint32", 23: "uint64", 24: "float8_e5m2", 25: "float8_e4m3fn"},
}
_STEPS = ("global_step", "global_step/.ATTRIBUTES/VARIABLE_VALUE", "step/.ATTRIBUTES/VARIABLE_VALUE")

Message = dict[int, list[Any]]


def read_bundle(index: File, folder: Folder) -> Foreign:
    """Read the bundle of `index`, whose shards are in `folder`. A missing shard fails only its own arrays."""
    prefix = index.name.removesuffix(".index")
    with reading(index.where):
        entries = {key: _message(value) for key, value in _table(index)}
        header = entries.pop(b"")
        if type(header.get(1, [0])[0]) is bytes:  # the same kind of table, but it starts with a list of its tensors
            raise UnsupportedFormat(
                f"{index.where} is a single-file TensorFlow checkpoint (V1), which rlstash does not read. Read it with "
                "tf.train.load_checkpoint, and save its arrays with numpy.savez."
            )
        if _first(header, 2):
            raise ValueError("it is big-endian")

        @cache
        def shard(number: int) -> File | str:
            name = f"{prefix}.data-{number:05d}-of-{_first(header, 1):05d}"
            found = next((each for each in (name, f"{name}.gz") if each in folder), None)
            if found is None:
                return name
            file = folder.file(found)
            return file if found == name else file.decompressed("gzip").seekable()

        tensor = partial(_tensor, shard, folder.where)
        data = {}
        for key, entry in entries.items():
            if not key.startswith(b"\0"):
                name = key.decode()
                data[name] = _joined(key, entry, entries, tensor) if 7 in entry else tensor(name, entry)
    whole = all(isinstance(shard(_first(entry, 3)), File) for entry in entries.values())
    steps = [as_step(data.get(name)) for name in _STEPS if whole]
    return Foreign("tensorflow", index.where, data, next((step for step in steps if step is not None), None))


def _tensor(shard: Callable[[int], File | str], where: str, name: str, entry: Message) -> Lazy:
    code, offset, size, file = _first(entry, 1), _first(entry, 4), _first(entry, 5), shard(_first(entry, 3))
    shape = _shape(entry) if code == _STRING or code in _DTYPES else (size,)  # a variant is left as its bytes
    dtype = np.dtype(object) if code == _STRING else named_dtype(_DTYPES.get(code, "uint8"))
    count = math.prod(shape)
    if count > size if code == _STRING else count * dtype.itemsize != size:
        raise ValueError(f"the size of {name!r} does not fit its shape")
    if isinstance(file, File):
        with reading(file.where):
            file.expect(offset + size, repr(name))
            file.budget.spend(size)

    def read() -> Any:
        if isinstance(file, str):
            raise CorruptCheckpoint(
                f"Cannot load {name!r}: the data shard {file!r} is missing from {where}. The index gives only names "
                "and shapes: get the shard from where the checkpoint came from."
            )
        raw = file.read_range(offset, size)
        if code == _STRING:
            return _strings(raw.tobytes(), shape, _first(entry, 6))
        if code in _DTYPES and masked_crc32c(raw) != _first(entry, 6):
            raise CorruptCheckpoint(f"{file.where} is damaged: {name!r} fails its checksum. Copy it again.")
        return view_bytes(raw, dtype, shape)

    return Lazy(dtype, shape, read)


def _strings(raw: bytes, shape: tuple[int, ...], checksum: int) -> Any:
    cursor = _Cursor(raw)
    lengths = [cursor.varint() for _ in range(math.prod(shape))]
    if masked_crc32c(struct.pack(f"<{len(lengths)}I", *lengths) + raw[cursor.at :]) != checksum:
        raise ValueError("a string tensor fails its checksum")
    cursor.take(4)
    return np.array([cursor.take(length) for length in lengths], object).reshape(shape)[()]


def _joined(key: bytes, entry: Message, entries: dict[bytes, Message], tensor: Callable[[str, Message], Lazy]) -> Lazy:
    """Put a partitioned variable together from its slices, which lie under keys that spell their extents."""
    name, shape = key.decode(), _shape(entry)
    slices: dict[bytes, tuple[tuple[slice, ...], Lazy]] = {}
    for spec in entry[7]:
        extents = [(_first(extent, 1), _first(extent, 2, -1)) for extent in map(_message, _message(spec).get(1, []))]
        code = b"\0" + key + b"\0\1" + (bytes([1, len(extents)]) if extents else b"\0")
        code += b"".join(_ordered(number) for extent in extents for number in extent)
        index = tuple(slice(start, None if length < 0 else start + length) for start, length in extents)
        slices[code] = index, tensor(name, entries[code])
    parts = tuple(part for _, part in slices.values())
    if sum(math.prod(part.shape) for part in parts) != math.prod(shape):
        raise ValueError(f"the slices of {name!r} do not cover it")

    def read(*arrays: np.ndarray) -> np.ndarray:
        whole = np.zeros(shape, parts[0].dtype)
        for (index, _), array in zip(slices.values(), arrays, strict=True):
            whole[index] = array
        return whole

    return Lazy(parts[0].dtype, shape, read, parts)


def _ordered(number: int) -> bytes:
    """Spell a signed number so that bytes sort as numbers do: each byte holds seven bits, after a count in unary."""
    size = max(number, ~number).bit_length() // 7 + 1
    return (number % (1 << 8 * size) ^ ((1 << size) - 1) << 7 * size).to_bytes(size, "big")


def _shape(entry: Message) -> tuple[int, ...]:
    return checked_shape(_first(_message(axis), 1) for axis in _message(_first(entry, 2, b"")).get(2, []))


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self.data, self.at = memoryview(data), 0

    def __bool__(self) -> bool:
        return self.at < len(self.data)

    def take(self, size: int) -> bytes:
        if self.at + size > len(self.data):
            raise ValueError("an entry reaches outside its block")
        self.at += size
        return bytes(self.data[self.at - size : self.at])

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.number(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number has no end")


def _message(data: bytes) -> Message:
    """Decode a protocol buffer, without its schema."""
    cursor, fields = _Cursor(data), Message()
    while cursor:
        number, kind = divmod(cursor.varint(), 8)
        value = cursor.varint() if kind in (0, 2) else cursor.number({1: 8, 5: 4}[kind])
        fields.setdefault(number, []).append(cursor.take(value) if kind == 2 else value)
    return fields


def _first(message: Message, number: int, default: Any = 0) -> Any:
    value = message.get(number, [default])[0]
    if type(value) is not type(default):
        raise ValueError("an entry has a field of the wrong type")
    return value


def _table(file: File) -> Iterator[tuple[bytes, bytes]]:
    data = file.read(file.budget.max_text)
    if not data.endswith(MAGIC):
        raise EOFError("the footer of a TensorFlow index is not at its end")
    footer = _Cursor(data[-48:])
    footer.varint(), footer.varint()
    end = 0
    for _, handle in _block(data, footer.varint(), footer.varint(), file.budget):
        cursor = _Cursor(handle)
        start, size = cursor.varint(), cursor.varint()
        if start < end:
            raise ValueError("its blocks overlap")
        end = start + size + 5
        yield from _block(data, start, size, file.budget)


def _block(table: bytes, start: int, size: int, budget: Budget) -> Iterator[tuple[bytes, bytes]]:
    block = table[start : start + size + 5]
    if len(block) < size + 5 or masked_crc32c(block[:-4]) != int.from_bytes(block[-4:], "little"):
        raise ValueError("a block fails its checksum")
    block = _unsnap(block[:-5], budget) if block[-5] else block[:-5]
    cursor, key = _Cursor(block[: -4 - 4 * int.from_bytes(block[-4:], "little")]), b""
    while cursor:
        shared, fresh, length = cursor.varint(), cursor.varint(), cursor.varint()
        key = key[:shared] + cursor.take(fresh)
        budget.count(1 + len(key) // 64)
        yield key, cursor.take(length)


def _unsnap(data: bytes, budget: Budget) -> bytes:
    """Undo Snappy, which alternates literal bytes with copies of earlier ones."""
    cursor, result = _Cursor(data), bytearray()
    budget.count((size := cursor.varint()) // 10)
    while cursor and len(result) < size:
        length, kind = divmod(cursor.number(1), 4)
        if kind == 0:
            result += cursor.take(1 + (length if length < 60 else cursor.number(length - 59)))
            continue
        back = cursor.number(1) | length >> 3 << 8 if kind == 1 else cursor.number(2 if kind == 2 else 4)
        length = length % 8 + 4 if kind == 1 else length + 1
        if not 0 < back <= len(result):
            raise ValueError("a compressed block refers to bytes before its start")
        result += (result[len(result) - back : len(result) - back + length] * length)[:length]
    return bytes(result)
