"""One view of a file, whether it lies in a storage, in an archive or inside compression."""

import io
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np

from rlstash.errors import CorruptCheckpoint
from rlstash.foreign.compression import CODECS
from rlstash.foreign.limits import MAX_LAYERS, Budget, OverLimit, reading
from rlstash.storage import Storage

Stream = IO[bytes]
_SMALL = 8 << 20  # read at once, so that it outlives its deletion and costs a bucket one request
_CHUNK = 4 << 20
_MAX_HELD = 1 << 30


@dataclass(frozen=True)
class File:
    name: str
    where: str  # for messages
    size: int | None  # unknown inside compression
    opener: Callable[[], AbstractContextManager[Stream]]
    budget: Budget
    layers: int = 0
    seeks_fast: bool = True
    size_hint: int | None = None  # the size modulo 2**32, as a gzip's last bytes give it

    @contextmanager
    def open(self) -> Iterator[Stream]:
        with reading(self.where), self.opener() as stream:
            yield stream

    def inner(self, opener: Callable[[], AbstractContextManager[Stream]], size: int | None, **changes: Any) -> "File":
        """Return a file that lies inside this one."""
        if self.layers >= MAX_LAYERS:
            raise OverLimit(f"its archives and compression are nested deeper than the limit of {MAX_LAYERS}")
        return replace(
            self,
            **{"seeks_fast": False, "size_hint": None, **changes},
            opener=opener,
            size=size,
            layers=self.layers + 1,
        )

    def holding(self, data: bytes) -> "File":
        return self.inner(lambda: io.BytesIO(data), len(data), seeks_fast=True)

    def head(self, size: int = 600) -> bytes:
        with self.open() as stream:
            return stream.read(size)

    def tail(self, size: int) -> bytes:
        with self.open() as stream:
            stream.seek(max(0, (self.size or 0) - size))
            return stream.read(size)

    def measure(self, limit: int | None = None) -> int:
        """Return the size. Finding it takes a pass over a compressed file, but no memory."""
        with self.open() as stream:
            size = self.size or 0
            while self.size is None and (limit is None or size <= limit) and (chunk := stream.read(_CHUNK)):
                size += len(chunk)
                self.budget.check(size)
            if limit is not None and size > limit:
                raise OverLimit(f"it holds more than the limit of {limit:,} bytes for a file of its kind")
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
                raise ValueError(f"its JSON is cut off or malformed ({error})") from None

    def seekable(self) -> "File":
        """Return the same file, with a known size and, unless it is huge, cheap seeks."""
        if self.seeks_fast:
            return self
        sized = replace(self, size=self.measure())
        if sized.measure() > _MAX_HELD:
            return sized
        data = sized.read()
        return replace(sized, opener=lambda: io.BytesIO(data), seeks_fast=True)

    def expect(self, end: int, what: str) -> None:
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
            result, done = np.empty(size, np.uint8), 0
            while done < size:
                count = stream.readinto(result[done : done + _CHUNK].data)  # type: ignore[attr-defined]
                if not count:
                    raise EOFError("it ends in the middle of an array")
                done += count
            stream.read(1)  # at the end of a compressed stream, this runs its checksum
            return result

    def decompressed(self, codec: str) -> "File":
        if self.size is None:  # compressed data that itself compresses well may be an endless run of nothing
            self.measure(self.budget.max_nodes)

        @contextmanager
        def opener() -> Iterator[Stream]:
            with self.opener() as raw, CODECS[codec](raw) as stream:
                yield stream

        hint = int.from_bytes(self.tail(4), "little") if codec == "gzip" and self.seeks_fast else None
        return self.inner(opener, None, name=self.name.removesuffix(".gz"), size_hint=hint)


def stored_file(storage: Storage, name: str) -> File:
    where = f"{storage.url.rstrip('/')}/{name}"
    with reading(where):
        seen = storage.stat(name)
    base = name.rpartition("/")[2]
    if seen.size <= _SMALL:
        with reading(where):
            data = storage.read(name) if seen.size else b""  # a pipe has no size, and might never answer
        return File(base, where, len(data), lambda: io.BytesIO(data), Budget(len(data)))

    def opener() -> Stream:
        if storage.stat(name) != seen:
            raise CorruptCheckpoint(f"{where} has changed since it was opened. Open it again once it is written.")
        return storage.open(name)

    return File(base, where, seen.size, opener, Budget(seen.size))
