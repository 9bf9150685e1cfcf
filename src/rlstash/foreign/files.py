"""One view of a file, whether it lies in a storage, in an archive or inside compression."""

import io
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np

from rlstash.errors import CorruptCheckpoint, warn
from rlstash.foreign.compression import CODECS
from rlstash.foreign.limits import MAX_LAYERS, Budget, NotRead, OverLimit, reading
from rlstash.storage import Storage

Stream = IO[bytes]
Opener = Callable[[], AbstractContextManager[Stream]]

_SMALL = 8 << 20  # read at once, so that it outlives its deletion and costs a bucket one request
_CHUNK = 4 << 20
_MAX_HELD = 1 << 30  # the most that is unpacked into memory for the sake of cheap seeks
_HEAD = 600  # enough for every signature: that of HDF5 may start at 512


@dataclass(frozen=True)
class InputFile:
    """A file that another tool wrote. Nothing in it is trusted, and all that it expands to is charged to `budget`."""

    name: str
    where: str  # for messages
    size: int | None  # unknown inside compression
    opener: Opener
    budget: Budget
    layers: int = 0  # of archives and compression around it
    seeks_fast: bool = True
    size_hint: int | None = None  # the size modulo 2**32, as a gzip's last bytes give it

    @contextmanager
    def open(self) -> Iterator[Stream]:
        with reading(self.where), self.opener() as stream:
            yield stream

    def inner(self, opener: Opener, size: int | None) -> "InputFile":
        """Return a file that lies inside this one, and shares its name and its budget."""
        if self.layers >= MAX_LAYERS:
            raise OverLimit(f"its archives and compression are nested deeper than the limit of {MAX_LAYERS}")
        return InputFile(self.name, self.where, size, opener, self.budget, self.layers + 1, seeks_fast=False)

    def holding(self, data: bytes) -> "InputFile":
        """Return a file of bytes that were found in this one."""
        return replace(self.inner(lambda: io.BytesIO(data), len(data)), seeks_fast=True)

    def head(self, size: int = _HEAD) -> bytes:
        with self.open() as stream:
            return stream.read(size)

    def tail(self, size: int) -> bytes:
        with self.open() as stream:
            stream.seek(max(0, (self.size or 0) - size))
            return stream.read(size)

    def measure(self, limit: int | None = None) -> int:
        """Return the size. Finding it takes a pass over a compressed file, but no memory."""
        with self.open() as stream:
            size = self._count_bytes(stream, limit) if self.size is None else self.size
            if limit is not None and size > limit:
                raise OverLimit(f"it holds more than the limit of {limit:,} bytes for a file of its kind")
            return size

    def _count_bytes(self, stream: Stream, limit: int | None) -> int:
        size = 0
        while chunk := stream.read(_CHUNK):
            size += len(chunk)
            self.budget.check(size)
            if limit is not None and size > limit:
                break
        return size

    def read(self, limit: int | None = None) -> bytes:
        size = self.measure(limit)
        with self.open() as stream:
            self.budget.spend(size)
            return self.take(stream, size)

    def json(self) -> Any:
        with reading(self.where):
            try:
                return json.loads(self.read(self.budget.max_text))
            except json.JSONDecodeError as error:
                if error.msg == "Extra data":
                    raise NotRead("it is JSON with more after it, as in JSON Lines") from None
                raise ValueError(f"its JSON is cut off or malformed ({error})") from None

    def warn_of_rest(self, stream: Stream) -> None:
        """Say so if more than padding follows what has been read."""
        rest = stream.read(_HEAD)
        if rest.strip(b"\0 \r\n"):
            warn(f"Only the start of {self.where} is read. More follows it, which starts with {rest[:16]!r}.")

    def after(self, start: int) -> "InputFile":
        """Return the file of the bytes from `start` on."""
        whole = self.seekable()
        size = whole.measure() - start
        with whole.open() as stream:
            stream.seek(start)
            return self.holding(whole.take(stream, size))

    def seekable(self) -> "InputFile":
        """Return the same file, with a known size and, unless it is huge, cheap seeks."""
        if self.seeks_fast:
            return self
        size = self.measure()
        sized = replace(self, size=size)
        if size > _MAX_HELD:
            return sized
        data = sized.read()
        return replace(sized, opener=lambda: io.BytesIO(data), seeks_fast=True)

    def expect(self, end: int, what: str) -> None:
        """Raise if the file is known to be shorter than `end`."""
        if self.size is not None and end > self.size:
            raise EOFError(f"{what} needs {end:,} bytes, and there are {self.size:,}")

    def take(self, stream: Stream, size: int) -> bytes:
        """Read exactly `size` bytes. Memory is taken only as they turn out to be there."""
        if size < 0:
            raise ValueError("a length is negative")
        if size <= _CHUNK:
            data = stream.read(size)
        else:
            self.expect(size, "a value")
            if not self.seeks_fast:
                self.budget.check(size)
            buffer = io.BytesIO()
            while chunk := stream.read(min(_CHUNK, size - buffer.tell())):
                buffer.write(chunk)
            data = buffer.getvalue()
        if len(data) < size:
            raise EOFError("it ends in the middle of a value")
        return data

    def read_range(self, start: int, size: int) -> np.ndarray:
        """Return bytes as a new array. The caller has checked `size` against the budget."""
        with self.open() as stream:
            self.expect(start + size, "an array")
            stream.seek(start)
            result = np.empty(size, np.uint8)
            done = 0
            while done < size:
                count = stream.readinto(result[done : done + _CHUNK].data)  # type: ignore[attr-defined]
                if not count:
                    raise EOFError("it ends in the middle of an array")
                done += count
            stream.read(1)  # at the end of a compressed stream, this runs its checksum
            return result

    def decompressed(self, codec: str) -> "InputFile":
        if self.size is None:  # compressed data that itself compresses well may be an endless run of nothing
            self.measure(self.budget.max_nodes)

        @contextmanager
        def opener() -> Iterator[Stream]:
            with self.opener() as raw, CODECS[codec](raw) as stream:
                yield stream

        size_hint = None
        if codec == "gzip" and self.seeks_fast:
            size_hint = int.from_bytes(self.tail(4), "little")
        return replace(self.inner(opener, None), name=self.name.removesuffix(".gz"), size_hint=size_hint)


def stored_file(storage: Storage, name: str) -> InputFile:
    where = f"{storage.url.rstrip('/')}/{name}"
    with reading(where):
        seen = storage.stat(name)
    base = name.rpartition("/")[2]
    if seen.size <= _SMALL:
        with reading(where):
            data = storage.read(name) if seen.size else b""  # a pipe has no size, and might never answer
        return InputFile(base, where, len(data), lambda: io.BytesIO(data), Budget(len(data)))

    def opener() -> Stream:
        if storage.stat(name) != seen:
            raise CorruptCheckpoint(f"{where} has changed since it was opened. Open it again once it is written.")
        return storage.open(name)

    return InputFile(base, where, seen.size, opener, Budget(seen.size))
