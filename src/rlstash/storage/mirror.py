"""A local folder's names, kept true by the kernel's reports, so that a large folder need be read only once."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice

from rlstash.storage import inotify
from rlstash.storage.names import Names, Range

_REMEMBERED = 4096  # changes


class Mirror:
    """It serves all threads of one process. Its methods raise `OSError` if the folder cannot be watched or read."""

    def __init__(self, path: str, read_folder: Callable[[], list[str]]) -> None:
        self._path = path
        self._read_folder = read_folder
        self._lock = threading.Lock()
        self._reports: inotify.Reports | None = None
        self._names = Names(())
        self._latest: deque[str] = deque(maxlen=_REMEMBERED)  # the names that changed, newest first
        self._count = 0  # of all changes so far

    def within(self, ranges: Sequence[Range]) -> set[str]:
        with self._lock:
            self._catch_up()
            return self._names.within(ranges)

    def differences(self, known: set[str], count: int | None) -> tuple[dict[str, bool], int]:
        """Return the names that may differ from `known`, each with whether it is there, and a count for next time.

        With the `count` of the call that made `known` true, only what has changed since is looked at.
        """
        with self._lock:
            self._catch_up()
            if count is not None and self._count - count <= len(self._latest):
                changed = set(islice(self._latest, self._count - count))
            else:
                changed = known ^ self._names.all
            return {name: name in self._names.all for name in changed}, self._count

    def _catch_up(self) -> None:
        reports = self._reports
        self._reports = None  # if this is interrupted, reports are lost, and the next call must start anew
        changes = reports.take() if reports else None
        if changes is None:
            reports = inotify.Reports(self._path)  # first, so that what the reading misses is reported
            self._names = Names(self._read_folder())
            self._latest.clear()
            self._count += 1
        for name, is_there in changes or ():
            self._names.put(name, is_there)
            self._latest.appendleft(name)
            self._count += 1
        self._reports = reports
