"""The file that says whether a location holds a run or a pool."""

import os
import re
from contextlib import suppress

from rlstash.errors import CorruptCheckpoint, StorageError
from rlstash.storage import Folder, Storage
from rlstash.store.format import decode, encode

_OF_AN_EPOCH = re.compile(r"(?!0+-)\d{6,}-\d{8,}\.")  # a follower that waits for its run writes only to epoch 0


def mark(storage: Storage, kind: str) -> None:
    """Make sure that `storage` can be written, and that it is marked as a "run" or a "pool"."""
    storage.prepare()
    found = kind_of(storage)
    if found not in (None, kind):
        raise StorageError(f"{storage.url!r} holds a {found}, so it cannot hold a {kind}. Choose another location.")
    if found is None:
        with suppress(FileExistsError):
            storage.create(f"rlstash-{kind}", [encode(kind)])


def kind_of(storage: Storage) -> str | None:
    """Return "run" or "pool" if `storage` is marked as one."""
    for kind in ("run", "pool"):
        try:
            decode(storage.read(f"rlstash-{kind}"), str, storage.url)
        except FileNotFoundError:
            continue
        except CorruptCheckpoint:
            pass  # the name says enough, and `verify` reports it
        return kind
    if any(_OF_AN_EPOCH.match(name) for name in storage.list("control")):  # a run that has lost its mark
        return "run"
    return None


def kind_at(storage: Storage) -> str | None:
    """Like `kind_of`, for a location that may as well be a file, or nothing at all."""
    if isinstance(storage, Folder) and not os.path.isdir(storage.url):
        return None
    return kind_of(storage)
