"""The old side of test_handover.py. It runs in a process of its own, on today's code or on release 0.1's."""

import os
import threading
from contextlib import nullcontext, suppress

import numpy as np

import rlstash
from rlstash.storage import Folder
from rlstash.store.collection import gc

KEEP = rlstash.Keep(last=2, every=1000)  # step 0 stays, so that no listing looks like that of a run without manifests


def state(step):
    """Each step renews one row of four. So each checkpoint has a pack that the next one lacks."""
    rows = [np.random.default_rng([row, (step + row) // 4]).bytes(8 << 10) for row in range(4)]
    return {"replay": np.frombuffer(b"".join(rows), np.uint8).copy(), "step": step}


class Delays:
    """Pauses at one system call, and in each listing of `control` from there on.

    Such a listing shows only the files that outlast it, which is the least that a listing may show.
    """

    def __init__(self, pause):
        self._pause = pause
        self._lock = threading.RLock()
        self.count_down(None, listings_only=True)
        os.fsync = lambda descriptor: None
        Folder.lock = lambda self: lambda: None  # as on another host
        Folder.read = self._delayed(Folder.read)
        for name in ("link", "unlink", "stat"):
            setattr(os, name, self._delayed(getattr(os, name)))
        scandir, listdir = os.scandir, os.listdir
        os.scandir = lambda path: nullcontext(self._list(path, lambda: list(scandir(path)), lambda entry: entry.name))
        os.listdir = lambda path: self._list(path, lambda: listdir(path), str)

    def count_down(self, calls, listings_only):
        self._left, self._listings_only = calls, listings_only

    def _is_due(self, is_listing):
        if self._left is None or (self._listings_only and not is_listing):
            return False
        self._left -= 1
        return self._left == -1 or (self._left < 0 and is_listing)

    def _delayed(self, function):
        def call(*arguments, **options):
            with self._lock:
                if self._is_due(is_listing=False):
                    self._pause()
            return function(*arguments, **options)

        return call

    def _list(self, path, entries, name_of):
        with self._lock:
            before = entries()
            if not self._is_due(is_listing=os.path.basename(path) == "control"):
                return before
            self._pause()
            after = set(map(name_of, entries()))
            return [each for each in before if name_of(each) in after]


def collect(path):
    with suppress(rlstash.WriterConflict, rlstash.UnsupportedFormat):
        gc(Folder(path), set_aside=True)


class Old:
    """A writer that has saved steps 0 to 4. With `restarted`, another made the first three."""

    def __init__(self, path, restarted):
        self.path = path
        self.resume()
        for step in range(5):
            if restarted and step == 3:
                self.resume()
            self.save(step)

    def resume(self):
        self.run = rlstash.Run(self.path, keep=KEEP, global_rng=False)
        self.run.resume(state(0))

    def save(self, step=5):
        self.run.save(step, state(step))
        self.run.flush()

    def save_unresumed(self):
        self.run = rlstash.Run(self.path, keep=KEEP, global_rng=False)
        self.save()

    def rewind(self):
        self.run.rewind(3)

    def finish(self):
        self.run.finish()

    def gc(self):
        collect(self.path)

    def attempt(self, task):
        with suppress(rlstash.Error):  # it is taken over, or finds a format that it does not know
            getattr(self, task)()
