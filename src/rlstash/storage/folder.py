"""Storage on a file system: local, NFS or a mounted bucket."""

import builtins
import errno
import os
import stat
import sys
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import IO

from rlstash.errors import StorageError
from rlstash.storage import lock
from rlstash.storage.base import Buffer, Stat, Storage

_UNSUPPORTED = {errno.EPERM, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EXDEV, errno.EMLINK}
_EAGER_BYTES = 4 << 20
_MAX_VECTORS = 1024  # IOV_MAX
_POLL_SECONDS = 0.014  # a follower is late by half of this, and each wake-up costs about 0.1 ms of CPU
_REMEDIES = {
    errno.ENOSPC: "Free some space, then try again.",
    errno.EDQUOT: "Free some space, then try again.",
    errno.EACCES: "Check the permissions, or choose another location.",
    errno.EROFS: "Choose a location that can be written.",
    errno.ENOTDIR: "A file is where a folder is wanted: move it, or choose another location.",
}


class Folder(Storage):
    streams = 8
    merge_gap = 4096

    def __init__(self, path: str) -> None:
        self.url = os.path.abspath(path)
        self._synced: set[str] = set()  # folders whose own entry is known to be durable

    def __reduce__(self) -> tuple[type["Folder"], tuple[str]]:
        return Folder, (self.url,)

    def create(self, name: str, parts: Sequence[Buffer], *, durable: bool = True) -> None:
        path = self._path(name)
        folder, temporary = os.path.dirname(path), f"{path}.{os.urandom(6).hex()}.tmp"
        with _translated("write", path, passing=FileExistsError):
            self._make(folder)
            try:
                _write(temporary, parts, durable)
                published = _publish(temporary, path, parts)
            finally:
                with suppress(OSError):  # collection clears what is left
                    os.unlink(temporary)
            if durable:  # even if the name was taken: by an earlier try, perhaps, which failed right here
                sync_folder(folder)
            if not published:
                raise FileExistsError(errno.EEXIST, "File exists", path)

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        with _translated("read", self._path(name)), self.open(name) as file:
            left = max(0, os.fstat(file.fileno()).st_size - start)
            if not left:
                return b""
            file.seek(start)
            return file.read(left if size is None else min(size, left))

    def read_into(self, name: str, start: int, targets: Sequence[memoryview]) -> int:
        if not hasattr(os, "readv"):
            return super().read_into(name, start, targets)
        path = self._path(name)
        with _translated("read", path), open(path, "rb", buffering=0) as file:
            file.seek(start)
            return _transfer(lambda views: os.readv(file.fileno(), views), targets)

    def open(self, name: str) -> IO[bytes]:
        with _translated("read", self._path(name)):
            return open(self._path(name), "rb")

    def list(self, folder: str = "") -> list[str]:
        path = self._path(folder)
        try:
            with _translated("list", path), os.scandir(path) as entries:
                return [entry.name + "/" if entry.is_dir() else entry.name for entry in entries]
        except FileNotFoundError:
            return []

    def delete(self, name: str, *, durable: bool = False) -> None:
        path = self._path(name)
        with suppress(FileNotFoundError), _translated("delete", path):
            with suppress(FileNotFoundError):
                os.unlink(path)
            if durable:
                sync_folder(os.path.dirname(path))

    def stat(self, name: str) -> Stat:
        path = self._path(name)
        with _translated("read", path):
            found = os.stat(path)
        if stat.S_ISDIR(found.st_mode):
            raise FileNotFoundError(errno.ENOENT, "A folder, not a file", path)
        return Stat(found.st_size, found.st_mtime)

    def prepare(self) -> None:
        probe = os.path.join(self.url, f"rlstash-probe.{os.urandom(6).hex()}.tmp")
        with _translated("write to", self.url, passing=()):
            self._make(self.url)
            _write(probe, [], durable=False)
            with suppress(OSError):
                os.unlink(probe)

    def watch(self, folder: str) -> Callable[[float], None]:
        path = self._path(folder)

        def changed_at() -> int:
            try:
                return os.stat(path).st_mtime_ns
            except OSError:
                return 0

        seen, settled = changed_at(), False

        def wait(seconds: float) -> None:
            # A second change in the same clock tick leaves the time as it was, so each change is reported twice.
            # NFS caches the time, so the wait is bounded anyway.
            nonlocal seen, settled
            deadline = time.monotonic() + min(seconds, 2.0 if settled else _POLL_SECONDS)
            while (now := changed_at()) == seen and (left := deadline - time.monotonic()) > 0:
                time.sleep(min(left, _POLL_SECONDS))
            seen, settled = now, now == seen

        return wait

    def lock(self) -> Callable[[], None]:
        with _translated("lock", self.url, passing=()):
            return lock.acquire(self.url)

    def _path(self, name: str) -> str:
        return os.path.join(self.url, name) if name else self.url

    def _make(self, folder: str) -> None:
        """Make `folder` and its parents durable, even if a process that was killed made them."""
        if folder in self._synced:
            return
        parent = os.path.dirname(folder)
        if len(folder) > len(self.url) or not os.path.isdir(parent):
            self._make(parent)
        if not os.path.isdir(folder):
            try:
                os.mkdir(folder)
            except FileExistsError:
                if not os.path.isdir(folder):
                    raise NotADirectoryError(errno.ENOTDIR, "Not a directory", folder) from None
        with suppress(PermissionError):  # a parent that may be entered but not read
            sync_folder(parent)
        self._synced.add(folder)


def sync_file(descriptor: int) -> None:
    if sys.platform == "darwin":  # its fsync stops at the drive's cache
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    os.fsync(descriptor)


def sync_folder(path: str) -> None:
    if sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_file(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def _write(path: str, parts: Sequence[Buffer], durable: bool) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o666)
    try:
        views = [memoryview(part) for part in parts]
        written = _transfer(lambda some: _write_some(descriptor, some), views)
        if written != sum(map(len, views)):
            raise OSError(errno.EIO, "Short write")
        if durable and written:  # an empty file is only a name
            sync_file(descriptor)
    except OSError:
        with suppress(OSError):
            os.unlink(path)
        raise
    finally:
        os.close(descriptor)


def _write_some(descriptor: int, views: builtins.list[memoryview]) -> int:
    """Write a few megabytes, and have the disk start on them: left alone, it would idle until the sync."""
    if not hasattr(os, "writev"):
        return os.write(descriptor, views[0])
    last = bisect_left([*accumulate(map(len, views))], _EAGER_BYTES)
    count = os.writev(descriptor, views[: last + 1])
    if count >= _EAGER_BYTES and hasattr(os, "posix_fadvise"):
        # Linux starts writing these pages, and drops only clean ones, so a follower still finds them cached.
        with suppress(OSError):  # it is only advice: the sync reports a failed write
            os.posix_fadvise(descriptor, os.lseek(descriptor, 0, os.SEEK_CUR) - count, count, os.POSIX_FADV_DONTNEED)
    return count


def _transfer(move: Callable[[builtins.list[memoryview]], int], buffers: Sequence[memoryview]) -> int:
    """Repeat a vectored read or write until it has covered `buffers`, or moves nothing."""
    views, first, total = [view for view in buffers if len(view)], 0, 0
    while first < len(views) and (count := move(views[first : first + _MAX_VECTORS])):
        total += count
        while first < len(views) and count >= len(views[first]):
            count -= len(views[first])
            first += 1
        if count:
            views[first] = views[first][count:]
    return total


def _publish(temporary: str, path: str, parts: Sequence[Buffer]) -> bool:
    """Give a finished file its name, and say whether that was free."""
    try:
        os.link(temporary, path)
    except FileExistsError:
        return _same_file(temporary, path)  # NFS can report a failure after it succeeded
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        with _guard(path):
            if os.path.lexists(path):
                return False
            try:
                os.rename(temporary, path)
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                _write(path, parts, durable=True)  # a mount without renames shows a file only once it is closed
    return True


def _same_file(one: str, other: str) -> bool:
    try:
        return os.path.samefile(one, other)
    except FileNotFoundError:
        return False


@contextmanager
def _guard(path: str) -> Iterator[None]:
    """Take turns at a rename, which would overwrite. A guard that stays for seconds was left by a killed process."""
    guard, deadline = f"{path}.{'0' * 12}.tmp", time.monotonic() + 5
    while time.monotonic() < deadline:
        try:
            _write(guard, [], durable=False)
            break
        except FileExistsError:
            time.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        with suppress(OSError):
            os.unlink(guard)


@contextmanager
def _translated(action: str, path: str, passing: type[OSError] | tuple[()] = FileNotFoundError) -> Iterator[None]:
    try:
        yield
    except passing:
        raise
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "Check the location and its file system, then try again.")
        raise StorageError(f"Cannot {action} {path!r}: {error.strerror or error}. {remedy}") from error
