"""TensorFlow's tensor bundles: an index in LevelDB's table format, and shards of raw bytes."""

import codecs
import math
import re
import struct
from typing import Any

import numpy as np

from rlstash.errors import CorruptCheckpoint, UnsupportedFormat
from rlstash.foreign import tf_table
from rlstash.foreign.files import InputFile
from rlstash.foreign.folders import InputFolder
from rlstash.foreign.limits import reading
from rlstash.foreign.result import Foreign, as_step
from rlstash.foreign.tf_table import Cursor
from rlstash.foreign.values import Lazy, checked_shape, named_dtype, view_bytes

# TensorFlow's codes for dtypes.
_STRING = 7
_DTYPES = {
    **{1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 8: "complex64", 9: "int64"},
    **{10: "bool", 11: "int8", 12: "uint8", 13: "int32", 14: "bfloat16", 15: "int16", 16: "uint16", 17: "uint16"},
    **{18: "complex128", 19: "float16", 22: "uint32", 23: "uint64", 24: "float8_e5m2", 25: "float8_e4m3fn"},
}
_STEPS = ("global_step", "global_step/.ATTRIBUTES/VARIABLE_VALUE", "step/.ATTRIBUTES/VARIABLE_VALUE")

# The numbers of the fields in TensorFlow's protocol buffers.
_HEADER_SHARDS, _HEADER_BIG_ENDIAN = 1, 2
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CHECKSUM, _SLICES = 1, 2, 3, 4, 5, 6, 7  # of a tensor's entry
_SHAPE_AXES, _AXIS_LENGTH = 2, 1
_SLICE_EXTENTS, _EXTENT_START, _EXTENT_LENGTH = 1, 1, 2
_WHOLE_AXIS = -1  # as an extent's length

# How a protocol buffer spells a field's value.
_VARINT, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}

_Message = dict[int, list[Any]]  # the values of each field
_Extent = tuple[int, int]  # a slice's start and length on one axis


def read_bundle(index: InputFile, folder: InputFolder) -> Foreign:
    """Read the bundle of `index`, whose shards are in `folder`. A missing shard fails only its own arrays."""
    with reading(index.where):
        bundle = _Bundle(index, folder)
        data = bundle.variables()
    step = _find_step(data) if bundle.has_all_shards() else None
    return Foreign("tensorflow", index.where, data, step=step)


def pointed_at(file: InputFile) -> str:
    """Return the base name in TensorFlow's `checkpoint` file, whose paths are those of the training machine."""
    escaped_paths = re.findall(rb'"([^\r\n]*)"', file.read(file.budget.max_text))
    newest, _ = codecs.escape_decode(escaped_paths[0])
    return re.split(r"[/\\]", newest.decode(errors="replace"))[-1]


def _find_step(variables: dict[str, Lazy]) -> int | None:
    for name in _STEPS:
        step = as_step(variables.get(name))
        if step is not None:
            return step
    return None


class _Bundle:
    def __init__(self, index: InputFile, folder: InputFolder) -> None:
        self.folder = folder
        self.prefix = index.name.removesuffix(".index")
        self.entries = {key: _message(value) for key, value in tf_table.read_table(index)}
        header = self.entries.pop(b"")
        _check_header(header, index.where)
        self.shard_count = _field(header, _HEADER_SHARDS)
        self.shards: dict[int, InputFile | None] = {}  # None for one that is missing

    def variables(self) -> dict[str, Lazy]:
        variables = {}
        for key, entry in self.entries.items():
            if key.startswith(b"\0"):  # a slice of a partitioned variable
                continue
            name = key.decode()
            variables[name] = self._joined(name, entry) if _SLICES in entry else self._tensor(name, entry)
        return variables

    def has_all_shards(self) -> bool:
        return all(self._shard(_field(entry, _SHARD)) for entry in self.entries.values())

    def _shard_name(self, number: int) -> str:
        return f"{self.prefix}.data-{number:05d}-of-{self.shard_count:05d}"

    def _shard(self, number: int) -> InputFile | None:
        if number not in self.shards:
            name = self._shard_name(number)
            if name in self.folder:
                self.shards[number] = self.folder.file(name)
            elif f"{name}.gz" in self.folder:
                self.shards[number] = self.folder.file(f"{name}.gz").decompressed("gzip").seekable()
            else:
                self.shards[number] = None
        return self.shards[number]

    def _tensor(self, name: str, entry: _Message) -> Lazy:
        code = _field(entry, _DTYPE)
        offset = _field(entry, _OFFSET)
        size = _field(entry, _SIZE)
        dtype, shape = _dtype_and_shape(name, entry)
        shard = self._shard(_field(entry, _SHARD))
        if shard is None:
            return self._missing(name, entry, dtype, shape)
        with reading(shard.where):
            shard.expect(offset + size, repr(name))
            shard.budget.spend(size)

        def read() -> Any:
            raw = shard.read_range(offset, size)
            if code == _STRING:
                return _strings(raw.tobytes(), shape, _field(entry, _CHECKSUM))
            if code in _DTYPES and tf_table.masked_crc32c(raw) != _field(entry, _CHECKSUM):
                raise CorruptCheckpoint(f"{shard.where} is damaged: {name!r} fails its checksum. Copy it again.")
            return view_bytes(raw, dtype, shape)

        return Lazy(dtype, shape, read)

    def _missing(self, name: str, entry: _Message, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Lazy:
        shard_name = self._shard_name(_field(entry, _SHARD))

        def refuse() -> None:
            raise CorruptCheckpoint(
                f"Cannot load {name!r}: the data shard {shard_name!r} is missing from {self.folder.where}. The index "
                "gives only names and shapes: get the shard from where the checkpoint came from."
            )

        return Lazy(dtype, shape, refuse)

    def _joined(self, name: str, entry: _Message) -> Lazy:
        """Put a partitioned variable together from its slices."""
        shape = _shape(entry)
        slices: dict[tuple[_Extent, ...], Lazy] = {}
        for spec in entry[_SLICES]:
            extents = _extents(spec)
            slices[extents] = self._tensor(name, self.entries[_slice_key(name, extents)])
        parts = tuple(slices.values())
        if sum(math.prod(part.shape) for part in parts) != math.prod(shape):
            raise ValueError(f"the slices of {name!r} do not cover it")
        dtype = parts[0].dtype

        def read(*arrays: np.ndarray) -> np.ndarray:
            whole = np.zeros(shape, dtype)
            for extents, array in zip(slices, arrays, strict=True):
                whole[_as_index(extents)] = array
            return whole

        return Lazy(dtype, shape, read, needs=parts)


def _check_header(header: _Message, where: str) -> None:
    first_value = header.get(_HEADER_SHARDS, [0])[0]
    if type(first_value) is bytes:  # the same kind of table, but it starts with a list of its tensors
        raise UnsupportedFormat(
            f"{where} is a single-file TensorFlow checkpoint (V1), which rlstash does not read. Read it with "
            "tf.train.load_checkpoint, and save its arrays with numpy.savez."
        )
    if _field(header, _HEADER_BIG_ENDIAN):
        raise ValueError("it is big-endian")


def _dtype_and_shape(name: str, entry: _Message) -> tuple[np.dtype[Any], tuple[int, ...]]:
    code = _field(entry, _DTYPE)
    size = _field(entry, _SIZE)
    if code != _STRING and code not in _DTYPES:
        return np.dtype(np.uint8), (size,)  # a variant is left as its bytes
    shape = _shape(entry)
    if code == _STRING:
        dtype = np.dtype(object)
        fits = math.prod(shape) <= size  # each takes a byte at least, for its length
    else:
        dtype = named_dtype(_DTYPES[code])
        fits = math.prod(shape) * dtype.itemsize == size
    if not fits:
        raise ValueError(f"the size of {name!r} does not fit its shape")
    return dtype, shape


def _shape(entry: _Message) -> tuple[int, ...]:
    axes = _message(_field(entry, _SHAPE, b"")).get(_SHAPE_AXES, [])
    return checked_shape(_field(_message(axis), _AXIS_LENGTH) for axis in axes)


def _strings(raw: bytes, shape: tuple[int, ...], checksum: int) -> Any:
    """The layout is every length, a checksum of the lengths, and every string."""
    cursor = Cursor(raw)
    lengths = [cursor.varint() for _ in range(math.prod(shape))]
    checked = struct.pack(f"<{len(lengths)}I", *lengths) + raw[cursor.position :]
    if tf_table.masked_crc32c(checked) != checksum:
        raise ValueError("a string tensor fails its checksum")
    cursor.take(4)  # the checksum of the lengths, which the one above covers
    strings = [cursor.take(length) for length in lengths]
    return np.array(strings, object).reshape(shape)[()]


def _extents(spec: bytes) -> tuple[_Extent, ...]:
    axes = map(_message, _message(spec).get(_SLICE_EXTENTS, []))
    return tuple((_field(axis, _EXTENT_START), _field(axis, _EXTENT_LENGTH, _WHOLE_AXIS)) for axis in axes)


def _as_index(extents: tuple[_Extent, ...]) -> tuple[slice, ...]:
    return tuple(slice(start, None if length == _WHOLE_AXIS else start + length) for start, length in extents)


def _slice_key(name: str, extents: tuple[_Extent, ...]) -> bytes:
    """Return a slice's key in the index, which spells its variable's name, its rank and its extents."""
    rank = bytes([1, len(extents)]) if extents else b"\0"  # the number's length in bytes comes first
    key = b"\0" + name.encode() + b"\0\1" + rank
    for start, length in extents:
        key += _ordered(start) + _ordered(length)
    return key


def _ordered(number: int) -> bytes:
    """Spell a signed number so that bytes sort as numbers do: each byte holds seven bits, after a count in unary."""
    size = max(number, ~number).bit_length() // 7 + 1
    twos_complement = number % (1 << (8 * size))
    unary_size = ((1 << size) - 1) << (7 * size)
    return (twos_complement ^ unary_size).to_bytes(size, "big")


def _message(data: bytes) -> _Message:
    """Decode a protocol buffer, without its schema."""
    cursor = Cursor(data)
    message: _Message = {}
    while cursor:
        number, spelling = divmod(cursor.varint(), 8)
        value: int | bytes
        if spelling == _VARINT:
            value = cursor.varint()
        elif spelling == _BYTES:
            value = cursor.take(cursor.varint())
        else:
            value = cursor.number(_FIXED_SIZES[spelling])
        message.setdefault(number, []).append(value)
    return message


def _field(message: _Message, number: int, default: Any = 0) -> Any:
    """Return a field's first value, which must be of the default's type."""
    value = message[number][0] if number in message else default
    if type(value) is not type(default):
        raise ValueError("an entry has a field of the wrong type")
    return value
