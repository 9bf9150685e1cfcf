"""What an argument names. Nothing here writes, but for holds."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from rlstash import sources
from rlstash.checkpoint import Checkpoint, RunCheckpoint
from rlstash.errors import CheckpointNotFound, UnsupportedFormat
from rlstash.storage import Folder, Location, Storage, locate
from rlstash.store import kind_of, pins
from rlstash.store.history import File

if TYPE_CHECKING:
    from rlstash.pool import Pool

_TRIES = 20


def kind(location: Location) -> str | None:
    """Return "run" or "pool" if the location itself is one."""
    storage = locate(location)
    return None if isinstance(storage, Folder) and not os.path.isdir(storage.url) else kind_of(storage)


def pool(location: Location) -> "Pool":
    from rlstash.pool import Pool

    if (found := kind(location)) != "pool":
        also = " It is a run: try `rlstash ls`." * (found == "run")
        raise CheckpointNotFound(f"There is no pool at {os.fspath(location)!r}.{also}")
    return Pool(location, cache_bytes=0)


def checkpoint(source: Location) -> Checkpoint:
    """Open a source. On the command line, a pool's member is `POOL@NAME`."""
    text = os.fspath(source)
    if kind(text) == "pool":
        raise UnsupportedFormat(f"{text!r} is a pool. Name one member, as in {text + '@NAME'!r}; see `rlstash pool`.")
    return _member(text) or sources.open(text)


@contextmanager
def held(source: Location | Checkpoint) -> Iterator[Checkpoint]:
    """Open a source, and keep a live run from collecting it while it is read."""
    for _ in range(_TRIES):
        found = source if isinstance(source, Checkpoint) else checkpoint(source)
        if not isinstance(found, RunCheckpoint) or found._listing().finished:
            yield found
            return
        with holding(found._storage, [found._manifest]):
            if pins.survives(found._listing(), found._manifest):
                yield found
                return
    raise CheckpointNotFound(f"{found._where} was collected before it could be held. Try again, or tag it.")


@contextmanager
def holding(storage: Storage, manifests: list[File]) -> Iterator[None]:
    with ExitStack() as stack:
        with warnings.catch_warnings(action="ignore"):  # without write access there is no hold, which seldom matters
            for manifest in reversed(manifests):
                lease = pins.Lease(storage, None)
                stack.callback(lease.close)
                lease.move(manifest.id)
        yield


def checkpoints(source: Location) -> list[Checkpoint]:
    """Return those of a run or a numbered folder, or else the one that the source names. None at all is an error."""
    if kind(source) != "pool" and not _member(os.fspath(source)) and (found := sources.checkpoints(source)):
        return found
    return [checkpoint(source)]


def _member(text: str) -> Checkpoint | None:
    for index, letter in enumerate(text):
        if letter == "@" and text[:index].strip() and not os.path.exists(text) and kind(text[:index]) == "pool":
            return sources.open(pool(text[:index])[text[index + 1 :]])
    return None
