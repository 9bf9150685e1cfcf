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
            if unpacker.needs_input and not (packed := packed or raw.read(_PIECE)):
                raise EOFError("its compressed stream has no end")
            try:
                data, packed = unpacker.decompress(packed, _PIECE), b""
            except lzma.LZMAError as error:
                if "limit" in str(error):
                    raise OverLimit(f"unpacking it takes more than the limit of {_XZ_MEMORY:,} bytes") from None
                raise
            yield data
        packed = unpacker.unused_data.lstrip(b"\0")  # zeros may pad a stream, and another may follow
        while not packed and (more := raw.read(_PIECE)):
            packed = more.lstrip(b"\0")


class _Unpacked(io.RawIOBase):
    def __init__(self, raw: IO[bytes], unpack: Callable[[IO[bytes]], Iterator[bytes]]) -> None:
        self.raw, self.unpack = raw, unpack
        self.start()

    def start(self) -> None:
        self.pieces, self.left, self.position = filter(None, self.unpack(self.raw)), memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        target = offset + self.position * whence  # never from the end
        if target < self.position:
            self.raw.seek(0)
            self.start()
        while self.position < target and self.read(min(_PIECE, target - self.position)):
            pass
        return self.position

    def readinto(self, buffer: Any) -> int:
        left = self.left or memoryview(next(self.pieces, b""))
        count = min(len(left), len(buffer))
        buffer[:count], self.left = left[:count], left[count:]
        self.position += count
        return count


CODECS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gzip": lambda raw: gzip.GzipFile(fileobj=raw, mode="rb"),
    "zlib": lambda raw: io.BufferedReader(_Unpacked(raw, _zlib)),
    "bz2": bz2.BZ2File,
    "xz": lambda raw: io.BufferedReader(_Unpacked(raw, _xz)),
}
