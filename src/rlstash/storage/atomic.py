"""The one way to write a file so that it appears whole or not at all, even after a power cut.

1. Write under a temporary name in the same folder, and sync the file.
2. Give it its name: by a link, which never overwrites (`Draft`), or by a rename, which does (`replacing`).
3. Remove the temporary name, and sync the folder.
"""

import errno
import os
import re
import stat
import sys
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate

from rlstash.storage.base import Buffer

_UNSUPPORTED = {errno.EPERM, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EXDEV, errno.EMLINK}
_EAGER_BYTES = 4 << 20
_EAGER_BYTES_AHEAD = 256 << 10
_MAX_VECTORS = 1024  # IOV_MAX
_MAX_STEM_BYTES = 230  # a file's name may have 255, and a temporary's adds 18 to its stem
_GUARD_POLL_SECONDS = 0.014
_GUARD_PATIENCE_SECONDS = 5


class Draft:
    """The joined `parts` under a temporary name, until `publish` or `discard`.

    Args:
        ahead: there is other work before `publish`, so the disk should start at once.
    """

    def __init__(self, path: str, parts: Sequence[Buffer], ahead: bool = False) -> None:
        self._path = path
        self._parts = parts
        self._temporary = temporary_name(path)
        self._is_done = False
        self._descriptor: int | None = None  # it stays open, since a sync through another may miss a failed write
        try:
            self._descriptor = _open_new(self._temporary)
            self._size = _write_all(self._descriptor, parts, ahead)
        except BaseException:
            self.discard()
            raise

    def publish(self, durable: bool) -> None:
        """Give the file its name, or raise `FileExistsError`."""
        assert self._descriptor is not None
        try:
            if durable and self._size:  # an empty file is only a name
                sync_file(self._descriptor)
            self._close()
            name_was_free = _link(self._temporary, self._path, self._parts)
        finally:
            self.discard()
        # The folder is synced even if the name was taken: by an earlier try, perhaps, which failed at that very sync.
        if durable:
            sync_folder(os.path.dirname(self._path))
        if not name_was_free:
            raise FileExistsError(errno.EEXIST, "File exists", self._path)

    def discard(self) -> None:
        """Remove the temporary name."""
        if self._is_done:
            return
        self._is_done = True
        with suppress(OSError):
            self._close()
        with suppress(OSError):  # it is cleared later, as an orphan
            os.unlink(self._temporary)

    def _close(self) -> None:
        descriptor = self._descriptor
        self._descriptor = None
        if descriptor is not None:
            os.close(descriptor)


@contextmanager
def replacing(path: str) -> Iterator[str]:
    """Yield the path of an empty file to fill. It then takes the place of `path`, and the mode of any file there."""
    folder, name = os.path.split(path)
    can_sync = os.access(folder, os.R_OK)  # a folder may allow writing but not reading
    with _temporary(os.path.join(folder, _hidden(name)), sync=can_sync) as temporary:
        write_new(temporary, [], durable=False)
        mode = _mode(path if os.path.exists(path) else temporary)
        yield temporary
        with open(temporary, "rb+") as file:
            if _mode(temporary) != mode:  # also for a new file, since safetensors makes its files private
                os.chmod(temporary, mode)
            sync_file(file.fileno())
        os.replace(temporary, path)


def is_orphan_of(name: str, candidate: str) -> bool:
    """Say whether `candidate` is what a process leaves that is killed while it is `replacing` the file `name`."""
    return re.fullmatch(re.escape(_hidden(name)) + r"\.[0-9a-f]{12}\.tmp", candidate) is not None


def temporary_name(stem: str) -> str:
    """Garbage collection knows orphans by this form."""
    return f"{stem}.{os.urandom(6).hex()}.tmp"


@contextmanager
def _temporary(stem: str, sync: bool) -> Iterator[str]:
    """Yield a temporary path, and remove it afterwards. If all went well, then sync its folder."""
    temporary = temporary_name(stem)
    try:
        yield temporary
    finally:
        with suppress(OSError):  # it is cleared later, as an orphan
            os.unlink(temporary)
    if sync:
        sync_folder(os.path.dirname(temporary))


def _hidden(name: str) -> str:
    """The leading dot keeps a temporary out of the patterns that other tools, such as Dopamine and Trax, look for."""
    return "." + os.fsencode(name)[:_MAX_STEM_BYTES].decode(errors="ignore")


def _mode(path: str) -> int:
    return stat.S_IMODE(os.stat(path).st_mode)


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


def write_new(path: str, parts: Sequence[Buffer], durable: bool) -> None:
    """Write straight to `path`, which must be free."""
    descriptor = _open_new(path)
    try:
        size = _write_all(descriptor, parts, ahead=False)
        if durable and size:
            sync_file(descriptor)
    except OSError:
        with suppress(OSError):
            os.unlink(path)
        raise
    finally:
        os.close(descriptor)


def _open_new(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o666)


def _write_all(descriptor: int, parts: Sequence[Buffer], ahead: bool) -> int:
    views = [memoryview(part) for part in parts]
    written = transfer(lambda some: _write_some(descriptor, some, ahead), views)
    if written != sum(map(len, views)):
        raise OSError(errno.EIO, "Short write")
    return written


def _write_some(descriptor: int, views: list[memoryview], ahead: bool) -> int:
    """Write a share, and have the disk start on it: left alone, it would idle until the sync."""
    if not hasattr(os, "writev"):
        return os.write(descriptor, views[0])
    ends = list(accumulate(map(len, views)))
    last = bisect_left(ends, _EAGER_BYTES_AHEAD if ahead else _EAGER_BYTES)
    count = os.writev(descriptor, views[: last + 1])
    if (ahead or count >= _EAGER_BYTES) and hasattr(os, "posix_fadvise"):
        # Linux starts writing these pages, and drops only clean ones, so a follower still finds them cached.
        with suppress(OSError):  # it is only advice: the sync reports a failed write
            start = os.lseek(descriptor, 0, os.SEEK_CUR) - count
            os.posix_fadvise(descriptor, start, count, os.POSIX_FADV_DONTNEED)
    return count


def transfer(move: Callable[[list[memoryview]], int], buffers: Sequence[memoryview]) -> int:
    """Repeat a vectored read or write until it has covered `buffers`, or moves nothing. Return the bytes moved."""
    views = [view for view in buffers if len(view)]
    first = 0  # the first view that is not done
    total = 0
    while first < len(views) and (count := move(views[first : first + _MAX_VECTORS])):
        total += count
        while first < len(views) and count >= len(views[first]):
            count -= len(views[first])
            first += 1
        if count:
            views[first] = views[first][count:]
    return total


def _link(temporary: str, path: str, parts: Sequence[Buffer]) -> bool:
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
                write_new(path, parts, durable=True)  # a mount without renames shows a file only once it is closed
    return True


def _same_file(one: str, other: str) -> bool:
    try:
        return os.path.samefile(one, other)
    except FileNotFoundError:
        return False


@contextmanager
def _guard(path: str) -> Iterator[None]:
    """Take turns at a rename, which would overwrite. A guard that stays for seconds was left by a killed process."""
    guard = f"{path}.000000000000.tmp"
    deadline = time.monotonic() + _GUARD_PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            write_new(guard, [], durable=False)
            break
        except FileExistsError:
            time.sleep(_GUARD_POLL_SECONDS)
    try:
        yield
    finally:
        with suppress(OSError):
            os.unlink(guard)
