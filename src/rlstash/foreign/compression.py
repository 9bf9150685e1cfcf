"""Seekable streams of what compressed streams hold."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from rlstash.foreign.limits import OverLimit

_PIECE = 1 << 16
_XZ_MEMORY = 256 << 20  # `xz -9` needs 65 MiB


def _zlib(raw: IO[bytes]) -> Iterator[bytes]:
    """The standard library has no stream for zlib, which joblib writes."""
    inflater = zlib.decompressobj()
    while not inflater.eof:
        packed = inflater.unconsumed_tail or raw.read(_PIECE)
        data = inflater.decompress(packed, _PIECE)
        if not packed and not data and not inflater.eof:
            raise EOFError("its compressed stream has no end")
        yield data


def _xz(raw: IO[bytes]) -> Iterator[bytes]:
    """`LZMAFile` allocates whatever dictionary a header asks for."""
    packed = raw.read(_PIECE)
    while packed:
        unpacker = lzma.LZMADecompressor(memlimit=_XZ_MEMORY)
        while not unpacker.eof:
            if unpacker.needs_input and not packed:
                packed = raw.read(_PIECE)
                if not packed:
                    raise EOFError("its compressed stream has no end")
            try:
                data = unpacker.decompress(packed, _PIECE)
            except lzma.LZMAError as error:
                if "limit" in str(error):
                    raise OverLimit(f"unpacking it takes more than the limit of {_XZ_MEMORY:,} bytes") from None
                raise
            packed = b""
            yield data
        packed = _skip_padding(unpacker.unused_data, raw)


def _skip_padding(unused: bytes, raw: IO[bytes]) -> bytes:
    """Return the first bytes of the next xz stream, if one follows. Zeros may lie between the two."""
    packed = unused.lstrip(b"\0")
    while not packed and (more := raw.read(_PIECE)):
        packed = more.lstrip(b"\0")
    return packed


class _Unpacked(io.RawIOBase):
    """A stream of the pieces that `unpack` yields. To seek backwards, it starts again."""

    def __init__(self, raw: IO[bytes], unpack: Callable[[IO[bytes]], Iterator[bytes]]) -> None:
        self.raw = raw
        self.unpack = unpack
        self.pieces = filter(None, unpack(raw))
        self.unread = memoryview(b"")  # of the current piece
        self.position = 0

    def rewind(self) -> None:
        self.raw.seek(0)
        self.pieces = filter(None, self.unpack(self.raw))
        self.unread = memoryview(b"")
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if whence == io.SEEK_END:
            raise io.UnsupportedOperation("the end of a compressed stream is not known")
        target = self.position + offset if whence == io.SEEK_CUR else offset
        if target < self.position:
            self.rewind()
        while self.position < target and self.read(min(_PIECE, target - self.position)):
            pass
        return self.position

    def readinto(self, buffer: Any) -> int:
        piece = self.unread or memoryview(next(self.pieces, b""))
        count = min(len(piece), len(buffer))
        buffer[:count] = piece[:count]
        self.unread = piece[count:]
        self.position += count
        return count


CODECS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gzip": lambda raw: gzip.GzipFile(fileobj=raw, mode="rb"),
    "zlib": lambda raw: io.BufferedReader(_Unpacked(raw, _zlib)),
    "bz2": bz2.BZ2File,
    "xz": lambda raw: io.BufferedReader(_Unpacked(raw, _xz)),
}
