"""Storage on a file system: local, NFS or a mounted bucket."""

import errno
import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, TypeVar

from rlstash.errors import StorageError
from rlstash.storage import atomic, inotify, lock
from rlstash.storage.base import Buffer, Stat, Storage
from rlstash.storage.mirror import Mirror
from rlstash.storage.names import Range

T = TypeVar("T")

_POLL_SECONDS = 0.014  # a follower is late by half of this, and each wake-up costs about 0.1 ms of CPU
_LONGEST_WAIT_SECONDS = 2.0  # NFS caches a folder's time, so a change may not show
_REMEDIES = {
    errno.ENOSPC: "Free some space, then try again.",
    errno.EDQUOT: "Free some space, then try again.",
    errno.EACCES: "Check the permissions, or choose another location.",
    errno.EROFS: "Choose a location that can be written.",
    errno.ENOTDIR: "A file is where a folder is wanted: move it, or choose another location.",
    errno.ENODEV: "Connect it, or choose another location.",
    errno.ESTALE: "Another host has removed or replaced a folder above it. Try again, or mount the share again.",
}


class Folder(Storage):
    streams = 8
    merge_gap = 4096

    def __init__(self, path: str) -> None:
        self.url = os.path.abspath(path)
        self._synced: set[str] = set()  # folders whose own entry is known to be durable
        self._drafts: dict[str, atomic.Draft] = {}  # of the files that are written ahead
        self._mirrors: dict[tuple[int, str], Mirror] = {}  # by process, since a child would take its parent's reports

    def __reduce__(self) -> tuple[type["Folder"], tuple[str]]:
        return Folder, (self.url,)

    def create(self, name: str, parts: Sequence[Buffer], *, durable: bool = True) -> None:
        draft = self._drafts.pop(name, None) or self._draft(name, parts, ahead=False)
        with _translated("write", self._path(name), but=FileExistsError):
            draft.publish(durable)

    @contextmanager
    def writing_ahead(self, name: str, parts: Sequence[Buffer]) -> Iterator[None]:
        draft = self._draft(name, parts, ahead=True)
        self._drafts[name] = draft
        try:
            yield
        finally:
            self._drafts.pop(name, None)
            draft.discard()

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        def read_range(path: str) -> bytes:
            with open(path, "rb") as file:
                left = max(0, os.fstat(file.fileno()).st_size - start)
                if not left:
                    return b""
                file.seek(start)
                return file.read(left if size is None else min(size, left))

        return _look("read", self._path(name), read_range)

    def read_into(self, name: str, start: int, targets: Sequence[memoryview]) -> int:
        if not hasattr(os, "readv"):
            return super().read_into(name, start, targets)

        def fill(path: str) -> int:
            with open(path, "rb", buffering=0) as file:
                file.seek(start)
                return atomic.transfer(lambda views: os.readv(file.fileno(), views), targets)

        return _look("read", self._path(name), fill)

    def open(self, name: str) -> IO[bytes]:
        return _look("read", self._path(name), lambda path: open(path, "rb"))

    def list(self, folder: str = "") -> list[str]:
        try:
            return _look("list", self._path(folder), _names)
        except FileNotFoundError:
            return []

    def list_within(self, folder: str, ranges: Sequence[Range]) -> set[str]:
        if mirror := self._mirrors.get((os.getpid(), folder)):
            with suppress(OSError):
                return mirror.within(ranges)
        return super().list_within(folder, ranges)

    def mirror(self, folder: str) -> Mirror | None:
        key = os.getpid(), folder
        path = self._path(folder)
        if key not in self._mirrors and inotify.is_local(path):
            self._mirrors[key] = Mirror(path, partial(_names, path))
        return self._mirrors.get(key)

    def delete(self, name: str, *, durable: bool = False) -> None:
        path = self._path(name)
        with suppress(FileNotFoundError), _translated("delete", path):
            with suppress(FileNotFoundError):
                _look("delete", path, os.unlink)
            if durable:
                atomic.sync_folder(os.path.dirname(path))

    def stat(self, name: str) -> Stat:
        path = self._path(name)
        found = _look("read", path, os.stat)
        if stat.S_ISDIR(found.st_mode):
            raise FileNotFoundError(errno.ENOENT, "A folder, not a file", path)
        return Stat(found.st_size, found.st_mtime)

    def prepare(self) -> None:
        probe = os.path.join(self.url, atomic.temporary_name("rlstash-probe"))
        with _translated("write to", self.url, but=()):
            self._make(self.url)
            atomic.write_new(probe, [], durable=False)
            with suppress(OSError):
                os.unlink(probe)

    def watch(self, folder: str) -> Callable[[float], None]:
        return _Watcher(self._path(folder)).wait

    def lock(self) -> Callable[[], None]:
        with _translated("lock", self.url, but=()):
            return lock.acquire(self.url)

    def _path(self, name: str) -> str:
        return os.path.join(self.url, name) if name else self.url

    def _draft(self, name: str, parts: Sequence[Buffer], ahead: bool) -> atomic.Draft:
        path = self._path(name)
        with _translated("write", path, but=FileExistsError):
            self._make(os.path.dirname(path))
            return atomic.Draft(path, parts, ahead)

    def _make(self, folder: str) -> None:
        """Make `folder` and its parents durable, even if a process that was killed made them."""
        if folder in self._synced:
            return
        parent = os.path.dirname(folder)
        if parent == folder and not os.path.isdir(folder):  # only on Windows
            raise OSError(errno.ENODEV, f"There is no drive or share {folder}")
        is_below_root = len(folder) > len(self.url)
        if is_below_root or not os.path.isdir(parent):
            self._make(parent)
        if not os.path.isdir(folder):
            try:
                os.mkdir(folder)
            except FileExistsError:
                if not os.path.isdir(folder):
                    raise NotADirectoryError(errno.ENOTDIR, "Not a directory", folder) from None
        with suppress(PermissionError):  # a parent that may be entered but not read
            atomic.sync_folder(parent)
        self._synced.add(folder)


class _Watcher:
    """Polls the time at which a folder last changed."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.seen = self.changed_at()
        self.was_quiet = False  # the last wait saw no change

    def changed_at(self) -> int:
        try:
            return os.stat(self.path).st_mtime_ns
        except OSError:
            return 0

    def wait(self, seconds: float) -> None:
        # A second change in the same clock tick leaves the time as it was, so each change is reported twice.
        longest = _LONGEST_WAIT_SECONDS if self.was_quiet else _POLL_SECONDS
        deadline = time.monotonic() + min(seconds, longest)
        while True:
            changed_at = self.changed_at()
            left = deadline - time.monotonic()
            if changed_at != self.seen or left <= 0:
                break
            time.sleep(min(left, _POLL_SECONDS))
        self.was_quiet = changed_at == self.seen
        self.seen = changed_at


def _names(folder: str) -> list[str]:
    with os.scandir(folder) as entries:
        return [entry.name + "/" if _is_folder(entry) else entry.name for entry in entries]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # which raises for a link to itself


def _look(action: str, path: str, call: Callable[[str], T]) -> T:
    """Return `call(path)`, with its errors translated.

    NFS gives ESTALE for a file that another host deleted while it was in use here, but also after a server's failover.
    Only a second try by name tells which: a file that is taken for missing may count as damage.
    """
    with _translated(action, path):
        try:
            return call(path)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        return call(path)


@contextmanager
def _translated(action: str, path: str, but: type[OSError] | tuple[()] = FileNotFoundError) -> Iterator[None]:
    """Turn every `OSError` into a `StorageError`, `but` for the kind that the caller expects."""
    try:
        yield
    except but:
        raise
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "Check the location and its file system, then try again.")
        raise StorageError(f"Cannot {action} {path!r}: {error.strerror or error}. {remedy}") from error
