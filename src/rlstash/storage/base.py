"""Bytes at names: the interface that folders and buckets share."""

import io
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import IO, NamedTuple

Buffer = bytes | bytearray | memoryview


class Stat(NamedTuple):
    size: int
    time: float  # by the store's clock: compare it only with other times of the same store


class Storage(ABC):
    """Files that never change, at `/`-separated names under one root.

    A missing file is a `FileNotFoundError`, a taken name a `FileExistsError`, and any other failure a `StorageError`.
    Instances are thread-safe, and pickle as their `url`.
    """

    url: str
    streams: int  # how many transfers are worth running at once
    merge_gap: int  # unwanted bytes that are cheaper to read than to skip

    @abstractmethod
    def create(self, name: str, parts: Sequence[Buffer], *, durable: bool = True) -> None:
        """Make a file of the joined `parts` if the name is free. It appears whole, and is durable on return."""

    @abstractmethod
    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        """Return a range of a file: fewer bytes than asked for only where the file ends."""

    @abstractmethod
    def list(self, folder: str = "") -> list[str]:
        """Return the names directly in `folder`, in any order, with `/` after those of folders; [] if it is absent."""

    @abstractmethod
    def delete(self, name: str, *, durable: bool = False) -> None:
        """Remove a file, if it is there."""

    @abstractmethod
    def stat(self, name: str) -> Stat:
        """Return a file's size and time. A folder counts as missing."""

    @abstractmethod
    def prepare(self) -> None:
        """Make the root if need be, and raise `StorageError` unless files can be created in it."""

    def exists(self, name: str) -> bool:
        try:
            self.stat(name)
        except FileNotFoundError:
            return False
        return True

    def read_into(self, name: str, start: int, targets: Sequence[memoryview]) -> int:
        """Fill `targets` in order from `start` on, and return the number of bytes read."""
        data = memoryview(self.read(name, start, sum(map(len, targets))))
        done = 0
        for target in targets:
            part = data[done : done + len(target)]
            target[: len(part)] = part
            done += len(part)
        return done

    def open(self, name: str) -> IO[bytes]:
        """Return a seekable reader."""
        return io.BufferedReader(_Ranges(self, name), 1 << 20)

    def watch(self, folder: str) -> Callable[[float], None]:
        """Return `wait(seconds)`, which sleeps at most that long, and less if `folder` may have changed."""
        return lambda seconds: time.sleep(min(seconds, 0.5))

    def lock(self) -> Callable[[], None]:
        """Raise `WriterConflict` if another process provably writes here; else return the lock's release.

        It is a courtesy to a user who starts a job twice. Safety rests on epochs.
        """
        return lambda: None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url!r})"


class _Ranges(io.RawIOBase):
    def __init__(self, storage: Storage, name: str) -> None:
        self.storage, self.file, self.size, self.position = storage, name, storage.stat(name).size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self.position, self.size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self.position = position
        return position

    def readall(self) -> bytes:
        data = self.storage.read(self.file, self.position) if self.position < self.size else b""
        self.position += len(data)
        return data

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        target = memoryview(buffer).cast("B")[: max(0, self.size - self.position)]
        count = self.storage.read_into(self.file, self.position, [target]) if len(target) else 0
        self.position += count
        return count
