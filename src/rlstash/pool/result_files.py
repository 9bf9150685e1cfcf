"""The files in a pool's results folder."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rlstash import store
from rlstash.errors import CorruptCheckpoint
from rlstash.pool.results import Batch
from rlstash.storage import Storage

_NAME = re.compile(r"(?P<writer>[0-9a-f]{16})-(?P<first>[0-9]+)-(?P<stop>[0-9]+)")


class ResultFile(NamedTuple):
    """One writer's results, with the sequence numbers from `first` up to, not including, `stop`."""

    writer: int
    first: int
    stop: int

    @property
    def name(self) -> str:
        return f"results/{self.writer:016x}-{self.first}-{self.stop}"


def list_files(storage: Storage) -> set[ResultFile]:
    """A listing that a merge cuts across can miss both the old files and the new one. The union of two cannot."""
    matches = filter(None, map(_NAME.fullmatch, storage.list("results")))
    return {ResultFile(int(match["writer"], 16), int(match["first"]), int(match["stop"])) for match in matches}


def uncovered(files: Iterable[ResultFile]) -> list[ResultFile]:
    """Drop the files that lie within a merged one."""
    kept: list[ResultFile] = []
    for file in sorted(files, key=lambda file: (file.writer, file.first, -file.stop)):
        covered = kept and kept[-1].writer == file.writer and kept[-1].stop >= file.stop
        if not covered:
            kept.append(file)
    return kept


def read_batch(storage: Storage, file: ResultFile) -> Batch | None:
    """Return None for a file that its writer has merged away."""
    where = f"{storage.url}/{file.name}"
    try:
        batch = store.decode(storage.read(file.name), Batch, where)
        if not _is_consistent(batch, file):
            raise CorruptCheckpoint(f"{where} does not hold the results that its name promises.")
    except FileNotFoundError:
        return None
    except CorruptCheckpoint as error:
        remedy = f"Moving the file out of the pool lets it go on without these {file.stop - file.first} results."
        raise CorruptCheckpoint(f"{error} {remedy}") from error
    return batch


def _is_consistent(batch: Batch, file: ResultFile) -> bool:
    if ResultFile(batch.writer, batch.first, batch.stop) != file or not batch.has_whole_columns():
        return False
    seats = batch.column("seats")
    return len(seats) > 0 and int(np.max(seats)) < len(batch.names)
