"""`dopamine.discrete_domains.checkpointer`, without TensorFlow. Each reads what the other writes."""

import os
import pickle
import re
from functools import partial
from typing import Any

from rlstash.compat import _reading, _writing
from rlstash.errors import CheckpointNotFound, UnsupportedState
from rlstash.storage import Folder, Location, locate

__all__ = ["CHECKPOINT_DURATION", "Checkpointer", "get_latest_checkpoint_number"]

CHECKPOINT_DURATION = 4


def get_latest_checkpoint_number(
    base_directory: Location, override_number: int | None = None, sentinel_file_identifier: str = "checkpoint"
) -> int:
    """Return the number of the newest complete checkpoint, or -1 if there is none."""
    if override_number is not None:
        return override_number
    storage = locate(base_directory or os.curdir)
    if isinstance(storage, Folder) and not os.path.isdir(storage.url):
        return -1
    sentinel = re.compile(rf"sentinel_{re.escape(sentinel_file_identifier)}_complete\.([0-9]+)")
    newest = -1
    for name in storage.list():
        if found := sentinel.fullmatch(name):
            newest = max(newest, int(found[1]))
    return newest


class Checkpointer:
    """Writes `ckpt.N`, then a sentinel that marks it complete, then removes the checkpoint that has become stale.

    Args:
        base_directory: a folder, which is made if need be, or a bucket's URL.
        checkpoint_file_prefix: the name before `.N`.
        sentinel_file_identifier: the middle of the sentinel's name. A number here is `checkpoint_frequency`, which
            had this place up to Dopamine 2.0.5.
        checkpoint_frequency: only iterations that are multiples of it are saved.
        checkpoint_duration: how many checkpoints to keep.
        keep_every: also keep every checkpoint of this many.
        trust: read with Python's own unpickler, which runs whatever code the file names.
    """

    def __init__(
        self,
        base_directory: Location,
        checkpoint_file_prefix: str = "ckpt",
        sentinel_file_identifier: str | int = "checkpoint",
        checkpoint_frequency: int = 1,
        checkpoint_duration: int = CHECKPOINT_DURATION,
        keep_every: int | None = None,
        *,
        trust: bool = False,
    ) -> None:
        if not base_directory:
            raise ValueError("No path provided to Checkpointer.")
        if isinstance(sentinel_file_identifier, int):
            checkpoint_frequency = sentinel_file_identifier
            sentinel_file_identifier = "checkpoint"
        if checkpoint_frequency < 1 or checkpoint_duration < 1 or (keep_every is not None and keep_every < 1):
            raise ValueError("checkpoint_frequency, checkpoint_duration and keep_every must each be 1 or more.")
        self._storage = locate(base_directory)
        self._trust = trust
        # Dopamine's own names, which subclasses and tests read.
        self._base_directory = base_directory
        self._checkpoint_file_prefix = checkpoint_file_prefix
        self._sentinel_file_prefix = f"sentinel_{sentinel_file_identifier}_complete"
        self._checkpoint_frequency = checkpoint_frequency
        self._checkpoint_duration = checkpoint_duration
        self._keep_every = keep_every
        try:
            if isinstance(self._storage, Folder):
                _writing.make_folder(self._storage.url)
        except OSError as error:
            raise ValueError(f"Unable to create checkpoint path: {base_directory}.") from error

    def save_checkpoint(self, iteration_number: int, data: Any) -> None:
        """Save any picklable `data`, if the iteration is due. It is durable on return."""
        if iteration_number % self._checkpoint_frequency:
            return
        _writing.write(self._storage, self._data_name(iteration_number), partial(pickle.dump, data))
        _writing.write(self._storage, self._sentinel_name(iteration_number), lambda file: file.write(b"done"))
        stale = iteration_number - self._checkpoint_frequency * self._checkpoint_duration
        if stale >= 0 and not self._is_kept_for_good(stale):
            _writing.remove(self._storage, self._sentinel_name(stale))  # first, so that it never outlives its data
            _writing.remove(self._storage, self._data_name(stale))

    def _data_name(self, iteration_number: int) -> str:
        return f"{self._checkpoint_file_prefix}.{iteration_number}"

    def _sentinel_name(self, iteration_number: int) -> str:
        return f"{self._sentinel_file_prefix}.{iteration_number}"

    def _is_kept_for_good(self, iteration_number: int) -> bool:
        if self._keep_every is None:
            return False
        return iteration_number % (self._keep_every * self._checkpoint_frequency) == 0

    def load_checkpoint(self, iteration_number: int, *, trust: bool = False) -> Any:
        """Return the data that was saved at an iteration, or None if its file does not exist."""
        name = self._data_name(iteration_number)
        try:
            data, unknown = _reading.load(self._storage, name, trust or self._trust)
        except CheckpointNotFound:
            return None
        if unknown:
            raise UnsupportedState(
                f"{self._storage.url}/{name} holds {', '.join(unknown)}, which cannot be rebuilt without running code "
                "that the file names. Allow your own classes with rlstash.register(cls), or pass trust=True if you "
                "wrote the file. rlstash.open reads the rest of it, with placeholders for these."
            )
        return data
