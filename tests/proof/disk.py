"""A stand-in for `os` under the folder back end, so that a proof can fail, pause or record each system call."""

import builtins
import errno
import os
import random
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest import mock

from rlstash.pool import outbox
from rlstash.storage import Folder, atomic, folder
from rlstash.store import in_flight, pins, publishing, saver

SOAK = bool(os.environ.get("RLSTASH_SOAK"))
WRITES = {"mkdir", "create", "write", "fsync", "link", "rename", "unlink"}


def directly(call, path, do):
    return do()


def dead(call, path, do):
    raise OSError(errno.EIO, "This process was killed")


def kind(path):
    """What a file or folder is, without its numbers: "manifest", "pack", "control" and so on."""
    parent, name = os.path.split(path)
    name = name[: -len(".0123456789ab.tmp")] if name.endswith(".tmp") else name
    return os.path.basename(parent) if os.path.basename(parent) in ("members", "results") else name.rpartition(".")[2]


class Disk:
    """Each call goes through `hook(call, path, do)`, and each change that happens joins `trace`."""

    def __init__(self, links=True, seed=0):
        self.hook, self.trace = directly, []
        self._links, self._paths, self._random = links, {}, random.Random(seed)

    def __getattr__(self, name):
        return getattr(os, name)

    def _change(self, call, path, do, detail=None):
        def traced():
            result = do()
            self.trace.append((call, path, detail))
            return result

        return self.hook(call, path, traced)

    def urandom(self, size):
        return self._random.randbytes(size)

    def mkdir(self, path):
        self._change("mkdir", path, partial(os.mkdir, path))

    def open(self, path, flags, mode=0o777):
        if flags & os.O_CREAT:
            self._change("create", path, lambda: os.close(os.open(path, flags, mode)))
        descriptor = os.open(path, flags & ~(os.O_CREAT | os.O_EXCL))
        self._paths[descriptor] = path
        return descriptor

    def writev(self, descriptor, views):
        return self._change("write", self._paths[descriptor], partial(os.writev, descriptor, views), b"".join(views))

    def fsync(self, descriptor):
        self._change("fsync", self._paths[descriptor], lambda: None)  # only the trace is asked what is durable

    def link(self, source, path):
        if not self._links:
            raise OSError(errno.EPERM, "This file system has no hard links")
        self._change("link", path, partial(os.link, source, path), source)

    def rename(self, source, path):
        self._change("rename", path, partial(os.rename, source, path), source)

    def unlink(self, path):
        self._change("unlink", path, partial(os.unlink, path))

    def stat(self, path):
        return self.hook("stat", path, partial(os.stat, path))

    def scandir(self, path):
        return nullcontext(self.hook("list", path, lambda: sorted(os.scandir(path), key=lambda entry: entry.name)))

    def reader(self, path, *arguments, **options):
        return self.hook("read", path, partial(builtins.open, path, *arguments, **options))


class _Clock:
    """Any patience runs out after a few looks, and no time passes."""

    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += 3


def _inline(task):
    future = Future()
    try:
        future.set_result(task())
    except Exception as error:
        future.set_exception(error)
    return future


@contextmanager
def mounted(disk):
    """Put `disk` under every folder. Background work runs in the caller's thread, so that each case repeats exactly."""
    with ExitStack() as stack:
        for owner, name, value in [
            (folder, "os", disk),
            (folder, "open", disk.reader),
            (atomic, "os", disk),
            (atomic, "sync_file", disk.fsync),
            (atomic, "time", _Clock()),
            (folder, "time", _Clock()),
            (Folder, "streams", 1),
            (pins, "os", disk),
            (pins, "time", _Clock()),
            (saver, "spawn", _inline),
            (publishing, "spawn", _inline),
            (in_flight, "_unreported", set()),
            (in_flight, "_last_saves", {}),
            (outbox.Outbox, "schedule", lambda self: None),
            (outbox, "_unflushed", set()),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value, create=name == "open"))
        yield disk
