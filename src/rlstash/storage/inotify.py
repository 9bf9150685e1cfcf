"""Linux's reports of the names that come and go in a folder."""

import ctypes
import os
import struct
import sys
import weakref
from functools import cache

# All changes to these pass through this kernel. On any other file system, another host's might go unreported.
_LOCAL_FILE_SYSTEMS = {
    0xEF53: "ext4",
    0x58465342: "xfs",
    0x9123683E: "btrfs",
    0x2FC12FC1: "zfs",
    0xF2F52010: "f2fs",
    0x01021994: "tmpfs",
    0x794C7630: "overlay",
}
_CAME = 0x100 | 0x80  # IN_CREATE, IN_MOVED_TO
_WENT = 0x200 | 0x40  # IN_DELETE, IN_MOVED_FROM
_IS_FOLDER = 0x40000000
_EVENT = struct.Struct("iIII")  # the watch, what happened, a cookie, and the size of the name that follows
_READ_BYTES = 1 << 16


def is_local(path: str) -> bool:
    """Say whether `path` is there, on a file system whose every change is reported."""
    if sys.platform != "linux":
        return False
    facts = (ctypes.c_ulong * 32)()  # room for a struct statfs, which starts with the type
    return _libc().statfs(os.fsencode(path), facts) == 0 and facts[0] in _LOCAL_FILE_SYSTEMS


class Reports:
    """The kernel queues each report before the call that made the change returns, so none is ever late.

    Making one raises `OSError` if the folder is gone, or the user's limit of watches is reached.
    """

    def __init__(self, path: str) -> None:
        if not is_local(path):
            raise OSError(f"{path!r} is not on a local file system")
        self._path = os.fsencode(path)
        self._descriptor = _libc().inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), "Cannot watch", path)
        weakref.finalize(self, os.close, self._descriptor).atexit = False  # a save may still be in flight then
        self._watch = self._watch_path()
        if self._watch < 0:
            raise OSError(ctypes.get_errno(), "Cannot watch", path)

    def take(self) -> list[tuple[str, bool]] | None:
        """Return each name that came (True) or went since the last call, in order. None if some may be missing."""
        if self._watch_path() != self._watch:  # the path leads to another folder now
            return None
        changes = []
        while data := self._read():
            offset = 0
            while offset < len(data):
                _, what, _, size = _EVENT.unpack_from(data, offset)
                if not what & (_CAME | _WENT):  # the queue overflowed, or the watch has ended
                    return None
                offset += _EVENT.size
                name = os.fsdecode(data[offset : offset + size].rstrip(b"\0"))
                changes.append((name + "/" if what & _IS_FOLDER else name, bool(what & _CAME)))
                offset += size
        return changes

    def _watch_path(self) -> int:
        return int(_libc().inotify_add_watch(self._descriptor, self._path, _CAME | _WENT))

    def _read(self) -> bytes:
        try:
            return os.read(self._descriptor, _READ_BYTES)
        except BlockingIOError:
            return b""


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
