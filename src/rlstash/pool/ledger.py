"""Everybody's results: this process records its own, and reads the others' from storage."""

import threading
import time
from contextlib import suppress

import numpy as np

from rlstash import store, threads
from rlstash.errors import CorruptCheckpoint, DamageWarning, StorageError, warn
from rlstash.pool.outbox import Outbox
from rlstash.pool.result_files import ResultFile, list_files, read_batch, uncovered
from rlstash.pool.results import Batch, Result, Results
from rlstash.storage import Storage

_LISTINGS = 5  # after which a file that is still absent is lost, and not being merged


class Ledger:
    """Keeps `results` up to date. Hold `lock` to read them."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.results = Results()
        self.outbox = Outbox(storage)
        self.lock = threading.RLock()
        self._players = 0
        self._last_time = 0  # of this writer's newest result
        self._seen: dict[int, bytearray] = {}  # per writer, 1 for each sequence number that is in `results`
        self._last_listing: set[ResultFile] = set()
        self._warned: set[int] = set()  # the writers whose lost results have been warned of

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
        players = self.players(len(names))
        if players != len(names):
            raise ValueError(
                f"The games in the pool {self.storage.url!r} have {players} players, but this result has "
                f"{len(names)}: {names!r}. Give one name and one payoff per player, or use another pool."
            )
        if symmetric and len(set(names)) < len(names):
            payoffs = _mean_by_name(names, payoffs)
        with self.lock:
            if match_id not in self.results.matches:
                self._last_time = max(time.time_ns(), self._last_time + 1)
                result = Result(names, payoffs, games, symmetric, match_id, self._last_time)
                self.outbox.put(result)
                self.results.append(self.outbox.writer, result)

    def refresh(self, *, thorough: bool) -> None:
        """Read what other processes have written. With `thorough`, not even a merge under way hides any of it."""
        files = list_files(self.storage)
        if thorough and files != self._last_listing:
            files |= list_files(self.storage)
        self._last_listing = files
        for _ in range(_LISTINGS):
            vanished = self._read(files)
            with_gaps = self._writers_with_gaps()
            incomplete = vanished | with_gaps
            if not incomplete:
                return
            files = {file for file in list_files(self.storage) if file.writer in incomplete}
        if vanished:
            raise StorageError(f"Files that are listed in {self.storage.url}/results cannot be found. Try again.")
        self._warned |= with_gaps
        missing = sum(self._seen[writer].count(0) for writer in with_gaps)
        warn(
            f"{missing} results are missing from the pool {self.storage.url!r}: files have been removed from its "
            "results folder. Going on without them.",
            DamageWarning,
        )

    def _read(self, files: set[ResultFile]) -> set[int]:
        """Take in the new results. Return the writers of the files that have vanished since they were listed."""
        wanted = [file for file in uncovered(files) if self._lacks(file)]
        batches = threads.parallel(lambda file: read_batch(self.storage, file), wanted, self.storage.streams)
        vanished = set()
        with self.lock:
            for file, batch in zip(wanted, batches, strict=True):
                if batch is None:
                    vanished.add(file.writer)
                else:
                    self._take(batch)
        return vanished

    def _writers_with_gaps(self) -> set[int]:
        with self.lock:
            return {writer for writer, seen in self._seen.items() if 0 in seen} - self._warned

    def _lacks(self, file: ResultFile) -> bool:
        if file.writer == self.outbox.writer:
            return False
        seen = self._seen.get(file.writer, b"")
        return len(seen) < file.stop or seen.find(0, file.first, file.stop) >= 0

    def _take(self, batch: Batch) -> None:
        if self.results.players not in (0, batch.players):
            raise CorruptCheckpoint(
                f"The pool {self.storage.url!r} holds results for {self.results.players} and for {batch.players} "
                f"players. Move results/{batch.writer:016x}-* to the pool that they came from."
            )
        seen = self._seen.setdefault(batch.writer, bytearray())
        if len(seen) < batch.stop:
            seen.extend(bytes(batch.stop - len(seen)))
        is_new = np.frombuffer(seen[batch.first : batch.stop], np.uint8) == 0
        self.results.extend(batch, is_new)
        seen[batch.first : batch.stop] = b"\1" * len(is_new)


def _mean_by_name(names: tuple[str, ...], payoffs: tuple[float, ...]) -> tuple[float, ...]:
    """In a symmetric game, a name that meets itself sits in each of its seats, and so gets their mean."""
    means = []
    for name in names:
        own = [payoff for other, payoff in zip(names, payoffs, strict=True) if other == name]
        means.append(sum(own) / len(own))
    return tuple(means)
