"""LevelDB's table format, which the index of a TensorFlow bundle has: sorted keys and values, in checked blocks."""

import struct
from collections.abc import Iterator

import google_crc32c
import numpy as np

from rlstash.foreign.files import InputFile
from rlstash.foreign.limits import Budget

MAGIC = bytes.fromhex("57fb808b247547db")  # at the end of the file
_FOOTER_SIZE = 48
_TRAILER = struct.Struct("<BI")  # after each block: whether it is compressed, and its checksum
_CRC_MASK = 0xA282EAD8
_MAX_VARINT_BITS = 70
_KEY_BYTES_PER_VALUE = 64  # what the budget is charged
_UNPACKED_BYTES_PER_VALUE = 10

_LITERAL, _NEAR_COPY, _COPY, _FAR_COPY = range(4)  # Snappy's kinds of element
_LONGEST_INLINE = 59  # a literal's tag above this says how many bytes its length takes


def masked_crc32c(data: bytes | np.ndarray) -> int:
    """Return the CRC-32C, rotated and offset as LevelDB stores it."""
    crc: int = google_crc32c.value(data)
    rotated = (crc >> 15) | (crc << 17)
    return (rotated + _CRC_MASK) & 0xFFFFFFFF


class Cursor:
    """Reads bytes in order, and never past their end. It is true while some are left."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.position = 0

    def __bool__(self) -> bool:
        return self.position < len(self.data)

    def take(self, size: int) -> bytes:
        start = self.position
        if start + size > len(self.data):
            raise ValueError("an entry reaches outside its block")
        self.position += size
        return self.data[start : self.position]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def varint(self) -> int:
        """Each byte gives seven bits, and its top bit says that another follows."""
        value = 0
        for shift in range(0, _MAX_VARINT_BITS, 7):
            (byte,) = self.take(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number has no end")


def read_table(file: InputFile) -> Iterator[tuple[bytes, bytes]]:
    """Yield each key with its value."""
    table = file.read(file.budget.max_text)
    if not table.endswith(MAGIC):
        raise EOFError("the footer of a TensorFlow index is not at its end")
    footer = Cursor(table[-_FOOTER_SIZE:])
    _block_place(footer)  # of the metadata, which TensorFlow leaves empty
    start, size = _block_place(footer)
    list_of_blocks = _read_block(table, start, size, file.budget)
    end = 0
    for _, place in _block_entries(list_of_blocks, file.budget):
        start, size = _block_place(Cursor(place))
        if start < end:
            raise ValueError("its blocks overlap")
        end = start + size + _TRAILER.size
        yield from _block_entries(_read_block(table, start, size, file.budget), file.budget)


def _block_place(cursor: Cursor) -> tuple[int, int]:
    start = cursor.varint()
    size = cursor.varint()
    return start, size


def _read_block(table: bytes, start: int, size: int, budget: Budget) -> bytes:
    end = start + size
    if end + _TRAILER.size > len(table):
        raise ValueError("a block fails its checksum")
    is_compressed, checksum = _TRAILER.unpack_from(table, end)
    if masked_crc32c(table[start : end + 1]) != checksum:  # it covers the flag too
        raise ValueError("a block fails its checksum")
    block = table[start:end]
    return _unsnap(block, budget) if is_compressed else block


def _block_entries(block: bytes, budget: Budget) -> Iterator[tuple[bytes, bytes]]:
    """A key is stored as what it adds to the start of the key before it."""
    # The block ends in 4-byte offsets for seeking, which are not needed here, and their count.
    offsets = int.from_bytes(block[-4:], "little")
    cursor = Cursor(block[: -4 * (offsets + 1)])
    key = b""
    while cursor:
        shared_length = cursor.varint()
        added_length = cursor.varint()
        value_length = cursor.varint()
        key = key[:shared_length] + cursor.take(added_length)
        budget.count(1 + len(key) // _KEY_BYTES_PER_VALUE)
        yield key, cursor.take(value_length)


def _unsnap(data: bytes, budget: Budget) -> bytes:
    """Undo Snappy, which alternates literal bytes with copies of earlier ones."""
    cursor = Cursor(data)
    size = cursor.varint()
    budget.count(size // _UNPACKED_BYTES_PER_VALUE)
    result = bytearray()
    while cursor and len(result) < size:
        tag, kind = divmod(cursor.number(1), 4)
        if kind == _LITERAL:
            length = tag if tag <= _LONGEST_INLINE else cursor.number(tag - _LONGEST_INLINE)
            result += cursor.take(length + 1)
            continue
        if kind == _NEAR_COPY:
            distance = (tag // 8) * 256 + cursor.number(1)
            length = tag % 8 + 4
        else:
            distance = cursor.number(4 if kind == _FAR_COPY else 2)
            length = tag + 1
        if not 0 < distance <= len(result):
            raise ValueError("a compressed block refers to bytes before its start")
        start = len(result) - distance
        repeated = result[start : start + length] * length  # a copy may run into its own output
        result += repeated[:length]
    return bytes(result)
