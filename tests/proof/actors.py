"""Processes on separate hosts, as threads that run one at a time and can be stopped at any system call."""

import os
import threading
from random import Random

from proof.disk import WRITES, dead
from rlstash.storage import inotify

_here = threading.local()


def hook(call, path, do):
    """For `Disk.hook`. The test's own thread sees the folder as it truly is."""
    return _here.actor.perform(call, path, do) if hasattr(_here, "actor") else do()


def is_local(path, truly=inotify.is_local):
    """For `inotify.is_local`. An actor that caches is on NFS, and the others are on its server."""
    return truly(path) and not (hasattr(_here, "actor") and _here.actor.caching)


class Actor:
    """One process. With `caching`, it remembers listings and lookups as NFS does, until it writes in that folder."""

    def __init__(self, caching):
        self.busy = self.killed = False
        self.cache = {}
        self.caching, self._random = caching, Random(0)
        self._go, self._stopped = threading.Semaphore(0), threading.Semaphore(0)

    def start(self, task):
        def run():
            _here.actor = self
            self._go.acquire()
            try:
                task()
            except BaseException as error:
                self._error = error
            self.busy = False
            self._stopped.release()

        self.busy, self._error = True, None
        threading.Thread(target=run, daemon=True).start()

    def advance(self, stop=None):
        """Run to the task's end, or stop after so many of the calls that other processes could notice."""
        self._stop = stop
        self._go.release()
        assert self._stopped.acquire(timeout=20), "It waits for a lock that a paused actor holds."
        if not self.busy and self._error is not None:
            raise self._error

    def perform(self, call, path, do):
        if call in ("link", "list", "stat", "read", "create") or (call == "unlink" and not path.endswith(".tmp")):
            self._pause()
        if self.killed:
            return dead(call, path, do)
        if call in WRITES - {"fsync"}:
            folder = os.path.dirname(path)
            for key in [key for key in self.cache if folder in (key[1], os.path.dirname(key[1]))]:
                del self.cache[key]
        if call not in ("list", "stat"):
            return do()
        if (call, path) not in self.cache or not self.caching:
            try:
                self.cache[call, path] = self._list(path, do) if call == "list" else do()
            except FileNotFoundError:
                self.cache[call, path] = None
        if self.cache[call, path] is None:
            raise FileNotFoundError(path)
        return self.cache[call, path]

    def _list(self, path, do):
        """A listing takes time, and may or may not show what changes meanwhile."""
        before = {entry.name: entry for entry in do()}
        self._pause()
        after = {entry.name: entry for entry in do()}
        both = before | after
        return [both[name] for name in both if (name in before and name in after) or self._random.random() < 0.5]

    def _pause(self):
        if self._stop == 0:
            self._stopped.release()
            self._go.acquire()
        elif self._stop is not None:
            self._stop -= 1
