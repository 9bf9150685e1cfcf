"""What an argument names. Nothing here creates anything."""

import os
from typing import TYPE_CHECKING

from rlstash import sources
from rlstash.checkpoint import Checkpoint
from rlstash.errors import CheckpointNotFound, UnsupportedFormat
from rlstash.storage import Folder, Location, locate
from rlstash.store import kind_of

if TYPE_CHECKING:
    from rlstash.pool import Pool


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
