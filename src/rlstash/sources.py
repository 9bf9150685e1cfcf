"""What a source names: a run's checkpoint, a pool's member, or what another tool wrote. It writes only holds."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple, Protocol, TypeGuard

from rlstash.arguments import whole_number
from rlstash.checkpoint import Checkpoint, checkpoint_of, reader_of
from rlstash.errors import UNREADABLE, CheckpointNotFound, CorruptCheckpoint, StorageError, UnsupportedFormat, warn
from rlstash.members.roster import Roster
from rlstash.readers import ForeignReader, MemberReader, Reader, RunReader, foreign_readers
from rlstash.storage import Folder, Location, Storage, locate, locate_file
from rlstash.store import kind_at, lookup, pins, walk
from rlstash.store.races import StaleListing, despite_races
from rlstash.text import quoted

_RETRY_SECONDS = 1.0
# How many folders of each level are searched for runs, where something else could be read, and where nothing could.
_BRIEF_SEARCH = 4
_WIDE_SEARCH = 64


class HasSource(Protocol):
    def __rlstash_source__(self) -> Location | Checkpoint: ...


Source = Location | Checkpoint | HasSource


class HoldsRuns(CheckpointNotFound):
    """The location is no checkpoint, but a folder with runs or pools below it."""


class _Address(NamedTuple):
    location: str
    at: int | str | None = None  # what follows the @


def open(source: Source, at: int | str | None = None, *, retries: int = 0, rank: int | None = None) -> Checkpoint:
    """Return a checkpoint of a run, a pool's member, or a file or folder that another tool wrote.

    Args:
        source: a path, a URL, a `Run`, a member or a `Checkpoint`.
        at: what would follow the `@`.
        retries: how many more times to try, a second apart, for another tool's file that is still being written.
        rank: whose state to read, if several ranks saved it together. By default rank 0's. Sharded arrays come whole.

    Example:
        rlstash.open("runs/ppo")         # the newest; also "runs/ppo@best", "runs/ppo@1200" and "runs/ppo@a-tag"
        rlstash.open("league@main-12")   # a pool's member
        rlstash.open("old/model.pt")
    """
    retries = whole_number("retries", retries)
    rank = None if rank is None else whole_number("rank", rank)
    named = _unwrap(source)
    if at is not None and not isinstance(at, str):
        at = whole_number("at", at)
    if isinstance(named, Checkpoint):
        if at is not None:
            raise ValueError(f"{reader_of(named).where} is one checkpoint already, so `at` has nothing to choose from.")
        view = of_rank(reader_of(named), rank)
        return named if view is reader_of(named) else checkpoint_of(view, holder=named)
    return checkpoint_of(of_rank(_reader_once_written(named, at, retries), rank))


def checkpoints(location: Source) -> list[Checkpoint]:
    """Return the checkpoints of a run, or of another tool's folder, oldest first. [] if there are none yet.

    Example:
        for checkpoint in rlstash.checkpoints("runs/ppo"):
            print(checkpoint.step, checkpoint.metrics)
    """
    named = _unwrap(location)
    if isinstance(named, Checkpoint):
        return [named]
    return [checkpoint_of(each) for each in readers(named)]


def reader(source: Source, at: int | str | None = None) -> Reader:
    """`open`, for rlstash's own use."""
    named = _unwrap(source)
    if isinstance(named, Checkpoint):
        return reader_of(named)
    return despite_races(lambda: _find(named, at), named)


def of_rank(found: Reader, rank: int | None) -> Reader:
    """Return the same checkpoint as `rank` saved it, or with None as it is. What one process saved has only rank 0."""
    stored = found.stored
    if rank is None or rank == (stored.rank if stored else 0):
        return found
    if stored is None:
        raise CheckpointNotFound(f"{found.where} has no rank {rank}: only the checkpoints of a run have ranks.")
    if rank >= stored.ranks:
        savers = f"ranks 0 to {stored.ranks - 1}" if stored.ranks > 1 else "one process alone, as rank 0"
        raise CheckpointNotFound(f"{stored.of_rank(0).where} has no rank {rank}: it was saved by {savers}.")
    return RunReader(stored.of_rank(rank))


def readers(source: Source, *, required: bool = False) -> list[Reader]:
    """`checkpoints`, for rlstash's own use. If they are `required`, none at all is an error that says why."""
    named = _unwrap(source)
    if isinstance(named, Checkpoint):
        return [reader_of(named)]
    try:
        found = despite_races(lambda: _find_all(named), named)
    except lookup.EmptyRun:
        found = []
    if required and not found:
        return [reader(named)]
    return found


@contextmanager
def held(source: Source, rank: int | None = None) -> Iterator[Reader]:
    """Open a source, and keep a live run from deleting it while it is read."""
    named = _unwrap(source)
    with ExitStack() as holds:

        def find_and_hold() -> Reader:
            found = reader_of(named) if isinstance(named, Checkpoint) else _find(named, None)
            if found.stored is not None:
                holds.enter_context(pins.holding(found.stored.own_files, [found.stored.manifest]))
            return found

        yield of_rank(despite_races(find_and_hold, named), rank)


def is_source(value: object) -> TypeGuard[Source]:
    return isinstance(value, str | os.PathLike | Checkpoint) or hasattr(type(value), "__rlstash_source__")


def is_run(storage: Storage) -> bool:
    """Say whether there is a run there. A pool is refused."""
    kind = kind_at(storage)
    if kind == "pool":
        raise UnsupportedFormat(
            f"{storage.url!r} is a pool, not a run. Name one member, as in {storage.url + '@NAME'!r}. "
            "pool.members() and `rlstash pool members` list them."
        )
    return kind == "run"


def location_of(source: Source) -> Location:
    location = _unwrap(source)
    if isinstance(location, Checkpoint):
        raise TypeError(f"This needs a run's location, not the single checkpoint {reader_of(location).where}.")
    return location


def whole_run(source: Source) -> Location:
    """Like `location_of`, but it refuses the address of one checkpoint, which a follower would wait on for ever.

    Any other text after an @ may be part of the name of a run that has not started yet.
    """
    location = location_of(source)
    before, at = _parse(location)
    if at is None:
        return location
    if kind_at(locate(before)) == "pool":
        if Roster(locate(before)).has(str(at)):
            raise ValueError(f"A follower takes a whole run, but {os.fspath(location)!r} is a pool's member.")
    elif at == "best" or isinstance(_in_run(at), int):
        raise ValueError(f"A follower takes a whole run, {before!r}. To start later, pass after=STEP.")
    return location


def _unwrap(source: object) -> Location | Checkpoint:
    if not is_source(source):
        raise TypeError(
            f"A source is a path, a URL, a Run, a Checkpoint or a pool member, not {type(source).__name__}."
        )
    if isinstance(source, str | os.PathLike | Checkpoint):
        return source
    return source.__rlstash_source__()


def _reader_once_written(location: Location, at: int | str | None, retries: int) -> Reader:
    for _ in range(retries):
        try:
            found = reader(location, at)
            if found.format() != "rlstash":  # a file that is written in place may be cut off further on
                found.outline()
            return found
        except UNREADABLE:
            time.sleep(_RETRY_SECONDS)
    return reader(location, at)


def _find(location: Location, at: int | str | None) -> Reader:
    if at is None:
        location, at = _parse(location)
    storage = locate(location)
    if at is not None and kind_at(storage) == "pool":
        return MemberReader.named(storage, str(at))
    at = _in_run(at)
    if is_run(storage):
        return RunReader(lookup.find(storage, at))
    with _unless_it_is_ours(storage):
        if at == "best":
            return ForeignReader.opened(*locate_file(location), best=True)
        if isinstance(at, str):
            raise CheckpointNotFound(
                f"There is no rlstash run or pool at {os.fspath(location)!r}, so there is no @{at} either."
            )
        found = ForeignReader.opened(*locate_file(location), at)
        _mention_runs(storage, found)
        return found


def _find_all(location: Location) -> list[Reader]:
    storage = locate(location)
    if is_run(storage):
        return [RunReader(stored) for stored in lookup.every(storage)]
    address = _parse(location)
    if address.at is not None:
        return [_find(*address)]
    with _unless_it_is_ours(storage):
        found = foreign_readers(*locate_file(location))
        if found:
            _mention_runs(storage, found[-1])
        return list(found)


@contextmanager
def _unless_it_is_ours(storage: Storage) -> Iterator[None]:
    """The files that could not be read may be those of a run that was created just now, or of runs further down."""
    try:
        yield
    except UNREADABLE as error:
        if kind_at(storage) == "run":
            raise StaleListing from None
        _refuse_runs(storage, error)
        raise
    except StorageError as error:
        if isinstance(storage, Folder):  # a link that leads to itself, say
            _refuse_runs(storage, error)
        raise


def _refuse_runs(storage: Storage, error: Exception) -> None:
    found = runs_below(storage, _WIDE_SEARCH)
    is_about_a_run = any(each.url in str(error) for each in found)
    if found and (is_about_a_run or not isinstance(error, CorruptCheckpoint)):  # other damage must not be hidden
        raise HoldsRuns(f"{storage.url!r} is not a checkpoint: it holds {_some_of(found)}") from None


def _mention_runs(storage: Storage, newest: ForeignReader) -> None:
    """Another tool's file may be a stray one among runs, and folders that are numbered like steps may hold runs."""
    if found := runs_below(storage, _BRIEF_SEARCH):
        try:
            newest.format()
        except UNREADABLE as error:
            _refuse_runs(storage, error)
        warn(f"Reading another tool's checkpoint in {storage.url!r}, which also holds {_some_of(found)}")


def runs_below(storage: Storage, sample: int) -> list[walk.Found]:
    with suppress(StorageError):  # one may have the right to read files, and not to list them
        return [each for each in walk.below(storage, sample) if each.kind]
    return []


def _some_of(found: list[walk.Found]) -> str:
    runs = [each for each in found if each.kind == "run"]
    some = (runs or found)[:3]
    return (
        f"{some[0].kind}s, such as {quoted(each.name for each in some)}. Name one, as in {some[0].url!r}. "
        "`rlstash ls` on the folder lists them all."
    )


def _parse(location: Location) -> _Address:
    """Split at the last @ that follows something that exists. An @ in a name that exists is part of that name."""
    text = os.fspath(location)
    if "@" not in text or _exists(text):
        return _Address(text)
    for index in reversed(range(1, len(text))):
        before, after = text[:index], text[index + 1 :]
        if text[index] != "@" or not before.strip() or not _exists(before):
            continue
        if kind_at(locate(before)) == "pool":  # a shell completes it to "POOL/", and a name may end in a slash too
            return _Address(before, after)
        if not before.endswith("/"):  # else the @ starts the name of something in that folder
            return _Address(before, after.rstrip("/"))
    return _Address(text)


def _in_run(at: int | str | None) -> int | str | None:
    """Return what follows an @ as a step, as "best" or a tag, or as None for the newest."""
    if not isinstance(at, str):
        return at
    if at == "latest":
        return None
    if at.isascii() and at.isdecimal():
        return int(at)
    return at


def _exists(location: Location) -> bool:
    storage = locate(location)
    if isinstance(storage, Folder) and not os.path.isdir(storage.url):
        return os.path.isfile(storage.url)
    if set(storage.list()) - {"control/"}:  # a follower that starts before its run leaves that folder
        return True
    parent, name = locate_file(location)
    return bool(name) and parent.exists(name)
