"""This process's results on their way to storage."""

import logging
import os
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from rlstash import store, threads
from rlstash.errors import StorageError
from rlstash.pool.result_files import ResultFile
from rlstash.pool.results import Batch, Result
from rlstash.storage import Storage

FLUSH_SECONDS = 0.2
_FAN_IN = 8  # so many files of one generation merge into one of the next
_SEALED = 20_000  # a file of so many results is merged no further

log = logging.getLogger("rlstash")


class _Written(NamedTuple):
    file: ResultFile
    generation: int


class Outbox:
    """Writes results in the background. Each new file takes in some of the newest old ones, so that there are few."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.writer = int.from_bytes(os.urandom(8)) >> 1  # 63 bits, to fit a signed column
        self.failure: Exception | None = None  # of a flush in the background
        self._rows: list[Result] = []  # those in `_files`, then those not yet written
        self._first = 0  # the sequence number of `_rows[0]`
        self._unwritten = 0  # that of the first row not yet written
        self._files: list[_Written] = []  # oldest first; sealed files are forgotten
        self._merged: list[ResultFile] = []  # still to be deleted
        self._writing = threading.Lock()
        self._scheduled = threading.Lock()  # held while a flush waits for its time

    def put(self, result: Result) -> None:
        self._rows.append(result)
        self.schedule()

    def schedule(self) -> None:
        _unflushed.add(self)  # even while a flush is scheduled: one in between has taken it out
        if self._scheduled.acquire(blocking=False):
            # Not at import, because a new multiprocessing child drops what was registered before it ran.
            threads.at_exit(_flush_all)
            threads.spawn(self._flush_later)

    def _flush_later(self) -> None:
        time.sleep(FLUSH_SECONDS)
        self._scheduled.release()  # before the flush, so that a result which misses it schedules the next
        try:
            self.flush()
        except Exception as error:
            self.failure = error

    def raise_failure(self) -> None:
        """Raise, once, what went wrong in the background."""
        failure = self.failure
        if failure is None:
            return
        self.failure = None
        self.schedule()
        raise StorageError(
            f"Earlier results could not be written to the pool {self.storage.url!r}. They are kept and will be "
            f"tried again; this call did nothing. {failure}"
        ) from failure

    def flush(self, *, merge_all: bool = False) -> None:
        with self._writing:
            rows = list(self._rows)  # a copy, since `put` takes no lock
            if self._first + len(rows) > self._unwritten or (merge_all and len(self._files) > 1):
                self._write(rows, merge_all)
                self._delete_merged()
            failure = self.failure
            if failure is not None:
                self.failure = None
                log.warning("Results reached %s only at a later attempt. %s", self.storage.url, failure)
            _unflushed.discard(self)  # before the check, so that a result which comes in between is not missed
            if self._first + len(self._rows) > self._unwritten:
                _unflushed.add(self)

    def _write(self, rows: list[Result], merge_all: bool) -> None:
        seal = len(rows) >= _SEALED
        kept, generation = (0, 0) if merge_all or seal else self._plan_merge()
        first = self._files[kept - 1].file.stop if kept else self._first
        file = ResultFile(self.writer, first, self._first + len(rows))
        batch = Batch.of(self.writer, first, rows[first - self._first :])
        with suppress(FileExistsError):  # an earlier attempt landed, and its reply was lost
            self.storage.create(file.name, [store.encode(batch)])

        self._merged += [old.file for old in self._files[kept:]]
        self._files[kept:] = [_Written(file, generation)]
        self._unwritten = file.stop
        if seal:
            self._files = []
            self._first = file.stop
            del self._rows[: len(rows)]

    def _plan_merge(self) -> tuple[int, int]:
        """Return how many of the files stay as they are, and the generation of the new one, which takes in the rest."""
        siblings = _FAN_IN - 1  # the new file makes the number full
        kept = len(self._files)
        generation = 0
        while kept >= siblings and self._files[kept - siblings].generation == generation:
            kept -= siblings
            generation += 1
        return kept, generation

    def _delete_merged(self) -> None:
        try:
            threads.parallel(self.storage.delete, [file.name for file in self._merged], self.storage.streams)
            self._merged = []
        except StorageError as error:  # readers pass over them, and the next flush tries again
            log.warning("Merged results were left in %s. %s", self.storage.url, error)


_unflushed: set[Outbox] = set()


def _flush_all() -> None:
    for outbox in list(_unflushed):
        try:
            outbox.flush(merge_all=True)
        except StorageError as error:  # nobody is left to raise it to, and other pools must still have their turn
            log.error("The last results for the pool %s are lost. %s", outbox.storage.url, error)


def _leave_to_parent() -> None:
    _unflushed.clear()


threads.flushers.add(_flush_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
