"""Proof that a folder's writer still lives on this host.

A POSIX record lock fits exactly: it dies with its process, a forked child does not inherit it, and a process never
conflicts with itself. Each host locks its own byte, so a lock that NFS keeps for a lost host refuses nobody.
"""

import errno
import os
import sys
import time
import zlib
from collections.abc import Callable
from contextlib import suppress

from rlstash.errors import WriterConflict

NAME = "rlstash-lock"
_PATIENCE_SECONDS = 2  # a killed process frees its memory before its locks
_POLL_SECONDS = 0.05

# By process, device and inode. Closing any descriptor of a file drops the process's locks on it, so all are closed
# with the last holder's.
_descriptors: dict[tuple[int, int, int], list[int]] = {}
_holders: dict[tuple[int, int, int], int] = {}


def acquire(folder: str) -> Callable[[], None]:
    """Lock `folder` for this process, and return the release."""
    if sys.platform == "win32":
        return lambda: None
    descriptor = os.open(os.path.join(folder, NAME), os.O_RDWR | os.O_CREAT, 0o666)
    found = os.fstat(descriptor)
    key = os.getpid(), found.st_dev, found.st_ino
    _descriptors.setdefault(key, []).append(descriptor)
    _holders[key] = _holders.get(key, 0) + 1

    def release() -> None:
        _holders[key] -= 1
        if not _holders[key]:
            for each in _descriptors.pop(key):
                os.close(each)

    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _is_held_by_another(descriptor):
        if time.monotonic() > deadline:
            release()
            raise WriterConflict(
                f"Another process on this host is writing the run {folder!r}. Stop it, or choose another location. "
                "To read a live run, use rlstash.open or rlstash.follow."
            )
        time.sleep(_POLL_SECONDS)
    return release


def _is_held_by_another(descriptor: int) -> bool:
    """Take the lock, unless another process on this host has it."""
    import fcntl

    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _byte_of_this_host())
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN)  # a file system without locks proves nothing
    return False


def _byte_of_this_host() -> int:
    host = os.uname().nodename.encode()
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as boot:
        host += boot.read()
    return zlib.crc32(host) >> 2  # it fits a signed 32-bit offset
