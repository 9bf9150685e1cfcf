"""Match results in storage: this process writes its own, and reads everybody's."""

import logging
import os
import re
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from rlstash import store, threads
from rlstash.errors import CorruptCheckpoint, DamageWarning, StorageError, warn
from rlstash.pool.results import Batch, Result, Results
from rlstash.storage import Storage

FLUSH_SECONDS = 0.2
_FAN_IN = 8  # so many files of one generation merge into one of the next
_SEALED = 20_000  # a file of so many results is merged no further
_LISTINGS = 5

log = logging.getLogger("rlstash")


class File(NamedTuple):
    writer: int
    first: int
    stop: int

    @property
    def name(self) -> str:
        return f"results/{self.writer:016x}-{self.first}-{self.stop}"


def list_files(storage: Storage) -> set[File]:
    matches = (re.fullmatch(r"([0-9a-f]{16})-([0-9]+)-([0-9]+)", name) for name in storage.list("results"))
    return {File(int(match[1], 16), int(match[2]), int(match[3])) for match in matches if match}


def uncovered(files: Iterable[File]) -> list[File]:
    """Drop the files that lie within a merged one."""
    kept: list[File] = []
    for file in sorted(files, key=lambda file: (file.writer, file.first, -file.stop)):
        if not kept or kept[-1].writer != file.writer or kept[-1].stop < file.stop:
            kept.append(file)
    return kept


def read_batch(storage: Storage, file: File) -> Batch | None:
    """Return None for a file that its writer has merged away."""
    where = f"{storage.url}/{file.name}"
    try:
        batch = store.decode(storage.read(file.name), Batch, where)
        count, cells = len(batch.match_ids), len(batch.match_ids) * batch.players
        sizes = [len(column) for column in (batch.seats, batch.payoffs, batch.games, batch.times, batch.symmetric)]
        if (
            (batch.writer, batch.first, batch.first + count) != file
            or sizes != [4 * cells, 8 * cells, 8 * count, 8 * count, count]
            or not cells
            or np.frombuffer(batch.seats, "<u4").max() >= len(batch.names)
        ):
            raise CorruptCheckpoint(f"{where} does not hold the results that its name promises.")
    except FileNotFoundError:
        return None
    except CorruptCheckpoint as error:
        remedy = f"Moving the file out of the pool lets it go on without these {file.stop - file.first} results."
        raise CorruptCheckpoint(f"{error} {remedy}") from error
    return batch


class Outbox:
    """This process's results on their way to storage."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self.writer = storage, int.from_bytes(os.urandom(8)) >> 1
        self.failure: Exception | None = None
        self.rows: list[Result] = []  # those in `files`, then those not yet written
        self.first = self.written = 0  # the sequence numbers of rows[0] and of the first row not yet written
        self.files: list[tuple[File, int]] = []  # with their generations; sealed files are forgotten
        self.stale: list[File] = []
        self.writing, self.scheduled = threading.Lock(), threading.Lock()

    def put(self, result: Result) -> None:
        self.rows.append(result)
        self.schedule()

    def schedule(self) -> None:
        _unflushed.add(self)  # even while a flush is scheduled: one in between has taken it out
        if self.scheduled.acquire(blocking=False):
            if not _registered:  # late, because a new multiprocessing child drops what was registered before it ran
                _registered.append(True)
                threads.at_exit(_flush_all)
            threads.spawn(self._flush_later)

    def _flush_later(self) -> None:
        time.sleep(FLUSH_SECONDS)
        self.scheduled.release()  # before the flush, so that a result which misses it schedules the next
        try:
            self.flush()
        except Exception as error:
            self.failure = error

    def raise_failure(self) -> None:
        if (failure := self.failure) is not None:
            self.failure = None
            self.schedule()
            raise StorageError(
                f"Earlier results could not be written to the pool {self.storage.url!r}. They are kept and will be "
                f"tried again; this call did nothing. {failure}"
            ) from failure

    def flush(self, *, merge_all: bool = False) -> None:
        with self.writing:
            rows = self.rows[:]
            stop = self.first + len(rows)
            if stop > self.written or (merge_all and len(self.files) > 1):
                kept, generation = 0 if merge_all else len(self.files), 0
                while kept >= _FAN_IN - 1 and self.files[kept - _FAN_IN + 1][1] == generation:
                    kept, generation = kept - _FAN_IN + 1, generation + 1
                if len(rows) >= _SEALED:
                    kept = 0
                file = File(self.writer, self.files[kept - 1][0].stop if kept else self.first, stop)
                batch = Batch.of(self.writer, file.first, rows[file.first - self.first :])
                with suppress(FileExistsError):  # an earlier attempt landed, and its reply was lost
                    self.storage.create(file.name, [store.encode(batch)])
                self.stale += [merged for merged, _ in self.files[kept:]]
                self.files[kept:], self.written = [(file, generation)], stop
                if len(rows) >= _SEALED:
                    self.files, self.first = [], stop
                    del self.rows[: len(rows)]
                self._delete_stale()
            if (failure := self.failure) is not None:
                self.failure = None
                log.warning("Results reached %s only at a later attempt. %s", self.storage.url, failure)
            _unflushed.discard(self)
            if self.first + len(self.rows) > self.written:
                _unflushed.add(self)

    def _delete_stale(self) -> None:
        try:
            threads.parallel(self.storage.delete, [file.name for file in self.stale], self.storage.streams)
            self.stale = []
        except StorageError as error:  # readers pass over them, and the next flush tries again
            log.warning("Merged results were left in %s. %s", self.storage.url, error)


_unflushed: set[Outbox] = set()
_registered: list[bool] = []


def _flush_all() -> None:
    for outbox in list(_unflushed):
        try:
            outbox.flush(merge_all=True)
        except StorageError as error:  # nobody is left to raise it to, and other pools must still have their turn
            log.error("The last results for the pool %s are lost. %s", outbox.storage.url, error)


def _leave_to_parent() -> None:
    _unflushed.clear()
    _registered.clear()


threads.flushers.add(_flush_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)


class Ledger:
    """Keeps `results` up to date. Hold `lock` to read them."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self.results, self.outbox = storage, Results(), Outbox(storage)
        self.lock = threading.RLock()
        self._players = self._clock = 0
        self._seen: dict[int, bytearray] = {}  # per writer, 1 for each sequence number that is in `results`
        self._listing: set[File] = set()
        self._warned: set[int] = set()

    def players(self, proposed: int = 0) -> int:
        """Return the number of players, or 0 while it is open. The first result settles it."""
        if not self._players:
            try:
                self._players = store.decode(self.storage.read("players"), int, f"{self.storage.url}/players")
            except FileNotFoundError:
                if proposed:
                    with suppress(FileExistsError):
                        self.storage.create("players", [store.encode(proposed)])
                    return self.players()
        return self._players

    def record(
        self, names: tuple[str, ...], payoffs: tuple[float, ...], games: int, symmetric: bool, match_id: bytes | None
    ) -> None:
        if (players := self.players(len(names))) != len(names):
            raise ValueError(
                f"The games in the pool {self.storage.url!r} have {players} players, but this result has "
                f"{len(names)}: {names!r}. Give one name and one payoff per player, or use another pool."
            )
        if symmetric and len(set(names)) < len(names):  # a name that meets itself sits in each of its seats
            own = [[pay for other, pay in zip(names, payoffs, strict=True) if other == name] for name in names]
            payoffs = tuple(sum(some) / len(some) for some in own)
        with self.lock:
            if match_id not in self.results.matches:
                self._clock = max(time.time_ns(), self._clock + 1)
                result = Result(names, payoffs, games, symmetric, match_id, self._clock)
                self.outbox.put(result)
                self.results.append(self.outbox.writer, result)

    def refresh(self, *, thorough: bool) -> None:
        """Read what other processes have written."""
        files = list_files(self.storage)
        if thorough and files != self._listing:  # a listing that a merge cuts across can miss both the old and the new
            files |= list_files(self.storage)
        self._listing = files
        for _ in range(_LISTINGS):
            wanted = [file for file in uncovered(files) if self._lacks(file)]
            batches = threads.parallel(lambda file: read_batch(self.storage, file), wanted, self.storage.streams)
            with self.lock:
                for batch in filter(None, batches):
                    self._take(batch)
                gaps = {writer for writer, seen in self._seen.items() if 0 in seen} - self._warned
            vanished = {file.writer for file, batch in zip(wanted, batches, strict=True) if batch is None}
            if not gaps and not vanished:
                return
            files = {file for file in list_files(self.storage) if file.writer in gaps or file.writer in vanished}
        if vanished:
            raise StorageError(f"Files that are listed in {self.storage.url}/results cannot be found. Try again.")
        self._warned |= gaps
        warn(
            f"{sum(self._seen[writer].count(0) for writer in gaps)} results are missing from the pool "
            f"{self.storage.url!r}: files have been removed from its results folder. Going on without them.",
            DamageWarning,
        )

    def _lacks(self, file: File) -> bool:
        seen = self._seen.get(file.writer, b"")
        return file.writer != self.outbox.writer and (len(seen) < file.stop or seen.find(0, file.first, file.stop) >= 0)

    def _take(self, batch: Batch) -> None:
        if self.results.players not in (0, batch.players):
            raise CorruptCheckpoint(
                f"The pool {self.storage.url!r} holds results for {self.results.players} and for {batch.players} "
                f"players. Move results/{batch.writer:016x}-* to the pool that they came from."
            )
        seen, count = self._seen.setdefault(batch.writer, bytearray()), len(batch.match_ids)
        seen.extend(bytes(max(0, batch.first + count - len(seen))))
        self.results.extend(batch, np.frombuffer(seen[batch.first : batch.first + count], np.uint8) == 0)
        seen[batch.first : batch.first + count] = b"\1" * count
