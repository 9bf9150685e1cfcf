"""From whatever names a checkpoint to the `Checkpoint`. Nothing here writes."""

import itertools
import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol

from rlstash import tree
from rlstash.checkpoint import Checkpoint, Config, RunCheckpoint, as_config
from rlstash.errors import UNREADABLE, CheckpointNotFound, UnsupportedFormat
from rlstash.storage import Folder, Location, Storage, locate, locate_file
from rlstash.store import kind_of, retention
from rlstash.store.format import Keep, whole_number
from rlstash.store.history import File, History, key
from rlstash.store.pins import exists
from rlstash.threads import lazy

if TYPE_CHECKING:
    from rlstash.foreign import Foreign

_RETRY_SECONDS = 1.0
_RELISTS = 20  # a live run may collect a checkpoint between our listing and our read


class HasSource(Protocol):
    def __rlstash_source__(self) -> Location | Checkpoint: ...


Source = Location | Checkpoint | HasSource


def is_source(value: object) -> bool:
    return isinstance(value, str | os.PathLike | Checkpoint) or hasattr(type(value), "__rlstash_source__")


def open(source: Source, at: int | str | None = None, *, retries: int = 0) -> Checkpoint:
    """Return a checkpoint of a run, a pool's member, or a file or folder that another tool wrote.

    Args:
        source: a path, a URL, a `Run`, a member or a `Checkpoint`. A run means its newest checkpoint, unless it is
            followed by `@best`, `@1200` (a step) or `@a-tag`.
        at: what would follow the `@`.
        retries: how many more times to try, a second apart, for another tool's file that is still being written.
    """
    retries, source = whole_number("retries", retries), _unwrap(source)
    if at is not None and not isinstance(at, str):
        at = whole_number("at", at)
    if isinstance(source, Checkpoint):
        if at is not None:
            raise ValueError(f"{source._where} is one checkpoint already, so `at` has nothing to choose from.")
        return source
    for _ in range(retries):
        try:
            checkpoint = _open(source, at)
            if isinstance(checkpoint, ForeignCheckpoint):
                checkpoint._outline()
            return checkpoint
        except UNREADABLE:
            time.sleep(_RETRY_SECONDS)
    return _open(source, at)


def checkpoints(location: Source) -> list[Checkpoint]:
    """Return the checkpoints of a run, or of a Dopamine or Trax folder, oldest first. [] if there are none yet."""
    location = _unwrap(location)
    if isinstance(location, Checkpoint):
        return [location]
    with suppress(*UNREADABLE):  # its writer may have begun between two of our looks
        return _checkpoints(location)
    return _checkpoints(location)


def location_of(source: Source) -> Location:
    location = _unwrap(source)
    if isinstance(location, Checkpoint):
        raise TypeError(f"This needs a run's location, not the single checkpoint {location._where}.")
    return location


def run_at(location: Location) -> Storage | None:
    """Return the storage of the run at `location`, if there is one."""
    storage = locate(location)
    if isinstance(storage, Folder) and not os.path.isdir(storage.url):
        return None
    kind = kind_of(storage)
    if kind == "pool":
        raise UnsupportedFormat(f"{storage.url!r} is a pool, not a run. Open a member: rlstash.Pool(location)[name].")
    return storage if kind else None


def _unwrap(source: Source) -> Location | Checkpoint:
    if not is_source(source):
        raise TypeError(
            f"A source is a path, a URL, a Run, a Checkpoint or a pool member, not {type(source).__name__}."
        )
    return source if isinstance(source, str | os.PathLike | Checkpoint) else source.__rlstash_source__()


def _checkpoints(location: Location) -> list[Checkpoint]:
    if run := run_at(location):
        history = History(run)
        if not history.current:  # one listing of a live run can miss both the old checkpoint and the new one
            history = history.again()
        return [RunCheckpoint(run, manifest, history) for manifest in history.current]
    if _split(location):
        return [_open(location, None)]
    from rlstash import foreign

    storage, name = locate_file(location)
    if (steps := foreign.steps(storage, name, warn=True)) is not None:
        return [ForeignCheckpoint(storage, name, step) for step in steps]
    try:
        return [_open_foreign(location, None)]
    except CheckpointNotFound:
        if foreign.is_bare(storage, name):
            return []
        raise


def _open(location: Location, at: int | str | None) -> Checkpoint:
    if at is None and (split := _split(location)):
        location, at = split
    if isinstance(at, str) and at.isascii() and at.isdecimal():
        at = int(at)
    if at == "latest":
        at = None
    if run := run_at(location):
        return _open_in_run(run, at)
    try:
        return _open_foreign(location, at)
    except UNREADABLE:
        if not (run := run_at(location)):  # a run may have been created there meanwhile
            raise
    return _open_in_run(run, at)


def _open_foreign(location: Location, at: int | str | None) -> Checkpoint:
    storage, name = locate_file(location)
    if isinstance(at, str):
        raise CheckpointNotFound(f"There is no rlstash run at {os.fspath(location)!r}, so there is no @{at} either.")
    checkpoint = ForeignCheckpoint(storage, name, at)
    checkpoint.step = checkpoint._file.step
    return checkpoint


def _split(location: Location) -> tuple[str, str] | None:
    """Split off an `@`, unless it is part of a name that exists."""
    text = os.fspath(location)
    if "@" not in text or _exists(text):
        return None
    for index in reversed(range(1, len(text))):
        if text[index] == "@" and not text[:index].endswith("/") and _exists(text[:index]):
            return text[:index], text[index + 1 :].rstrip("/")
    return None


def _exists(location: Location) -> bool:
    storage = locate(location)
    if isinstance(storage, Folder):  # a follower that starts before its run leaves "control/"
        return os.path.isfile(storage.url) or (os.path.isdir(storage.url) and bool({*storage.list()} - {"control/"}))
    parent, name = locate_file(location)
    return bool({*storage.list()} - {"control/"}) or (bool(name) and exists(parent, name))


def _open_in_run(storage: Storage, at: int | str | None) -> Checkpoint:
    history = History(storage)
    for attempt in range(_RELISTS):
        try:
            manifest = _choose(history, at)
            history.head(manifest)
            return RunCheckpoint(storage, manifest, history)
        except FileNotFoundError:
            pass
        except CheckpointNotFound:
            if attempt:  # one listing of a live run can miss both the old checkpoint and the new one
                raise
        history = history.again()
    raise CheckpointNotFound(f"{storage.url!r} collects checkpoints faster than they open. Use rlstash.follow.")


def _choose(history: History, at: int | str | None) -> File:
    where, current = repr(history.storage.url), history.current
    if isinstance(at, str) and at != "best":
        if tag := history.tags().get(key(at)):
            return history.manifests[tag.id]
        tags = ", ".join(repr(history.read(each, str)) for each in history.tags().values()) or "none"
        raise CheckpointNotFound(f"The run {where} has no tag {at!r}. Its tags: {tags}.")
    if not current:
        raise CheckpointNotFound(f"The run {where} has no checkpoint yet.")
    if at is None:
        return current[-1]
    if at == "best":
        # A later writer that keeps everything does not take back what "best" means.
        rules = itertools.chain([history.start[1].keep], (history.head(each).base.keep for each in reversed(current)))
        keep = next((each for each in rules if each and each.by is not None), None)
        if keep is None:
            raise CheckpointNotFound(
                f"The run {where} has no best: it needs a metric, as in Keep(best=1, by='return')."
            )
        steps = {each.id: each.number for each in current}
        metrics = {each.id: history.metrics(each) for each in current}
        for id, rule in retention.apply(Keep(best=1, by=keep.by, mode=keep.mode), steps, metrics):
            if rule == "best":
                return history.manifests[id]
        names = ", ".join(map(repr, sorted({name for each in metrics.values() for name in each}))) or "none"
        raise CheckpointNotFound(
            f"The run {where} has no best yet: no checkpoint has a number for {keep.by!r}. Its metrics: {names}."
        )
    for manifest in current:
        if manifest.number == at:
            return manifest
    raise CheckpointNotFound(f"The run {where} has no step {at}. Its steps: {history.steps()}.")


class ForeignCheckpoint(Checkpoint):
    """What another tool wrote. It reads nothing until it is asked."""

    def __init__(self, storage: Storage, name: str, step: int | None = None) -> None:
        self.step = self._at = step
        self._storage, self._name = storage, name
        self._where = f"{storage.url.rstrip('/')}/{name}" + ("" if step is None else f"@{step}")

    def __getstate__(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in ("step", "_at", "_storage", "_name", "_where")}
        if self._at is None and self.step is not None:
            from rlstash import foreign

            if self.step in (foreign.steps(self._storage, self._name) or ()):  # the folder may gain a newer one
                state["_at"] = self.step
        return state

    @lazy
    def _file(self) -> "Foreign":
        from rlstash import foreign

        return foreign.read(self._storage, self._name, self._at)

    @lazy
    def format(self) -> str:
        return self._file.format

    @lazy
    def metrics(self) -> dict[str, float]:
        return dict(self._file.metrics)

    @lazy
    def config(self) -> Config:
        return as_config(self._file.config)

    def load(self, part: str | None = None) -> Any:
        with self._named_in_errors():
            return self._file.load(part)

    def restore(self, target: Any, part: str | None = None) -> Any:
        with self._named_in_errors():
            return self._file.restore(target, part)

    def _outline(self, part: str | None = None) -> list[tree.Entry]:
        with self._named_in_errors():
            return self._file.outline(part)
