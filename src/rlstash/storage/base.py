"""Bytes at names: the interface that folders and buckets share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import IO, NamedTuple

from rlstash.storage.mirror import Mirror
from rlstash.storage.names import Range

Buffer = bytes | bytearray | memoryview

_POLL_SECONDS = 0.5  # where each look for a change costs a request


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
    def open(self, name: str) -> IO[bytes]:
        """Return a seekable reader."""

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

    def writing_ahead(self, name: str, parts: Sequence[Buffer]) -> AbstractContextManager[None]:
        """Start on a file that the block may go on to `create`, with the same parts. Nothing appears before that."""
        return nullcontext()

    def exists(self, name: str) -> bool:
        try:
            self.stat(name)
        except FileNotFoundError:
            return False
        return True

    def read_into(self, name: str, start: int, targets: Sequence[memoryview]) -> int:
        """Fill `targets` in order from `start` on, and return the number of bytes read."""
        size = sum(map(len, targets))
        return scatter(memoryview(self.read(name, start, size)), targets)

    def list_within(self, folder: str, ranges: Sequence[Range]) -> set[str]:
        """Return the names in `folder` that lie in any of `ranges`."""
        names = self.list(folder)
        return {name for start, stop in ranges for name in names if start < name < stop}

    def mirror(self, folder: str) -> Mirror | None:
        """Return a copy of the names in `folder` that is always true, if this store can keep one."""
        return None

    def watch(self, folder: str) -> Callable[[float], None]:
        """Return `wait(seconds)`, which sleeps at most that long, and less if `folder` may have changed."""
        return lambda seconds: time.sleep(min(seconds, _POLL_SECONDS))

    def lock(self) -> Callable[[], None]:
        """Raise `WriterConflict` if another process provably writes here; else return the lock's release.

        It is a courtesy to a user who starts a job twice. Safety rests on epochs.
        """
        return lambda: None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url!r})"


def scatter(data: memoryview, targets: Sequence[memoryview]) -> int:
    """Copy `data` into `targets` in order, as far as it reaches. Return the number of bytes copied."""
    done = 0
    for target in targets:
        part = data[done : done + len(target)]
        target[: len(part)] = part
        done += len(part)
    return done
