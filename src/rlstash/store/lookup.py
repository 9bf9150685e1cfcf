"""Finding checkpoints in a run. Each function lists it once, so call them through `despite_races`."""

import itertools

from rlstash.errors import UNREADABLE, CheckpointNotFound, warn
from rlstash.storage import Storage
from rlstash.store.history import ControlFile, History, key
from rlstash.store.keep import Keep
from rlstash.store.races import StaleListing
from rlstash.store.rules import Rules
from rlstash.store.stored import StoredCheckpoint
from rlstash.text import quoted

_LISTED = 100  # names in an error


class EmptyRun(CheckpointNotFound):
    """The run has no checkpoint yet."""


def every(storage: Storage) -> list[StoredCheckpoint]:
    """Return a run's checkpoints, oldest first."""
    history = History(storage)
    return [StoredCheckpoint(storage, manifest, history) for manifest in _current(history)]


def find(storage: Storage, at: int | str | None) -> StoredCheckpoint:
    """Return the checkpoint of a step, a tag or "best"; for None, the newest."""
    history = History(storage)
    try:
        if at is None:
            manifest = _current(history)[-1]
        elif isinstance(at, int):
            manifest = _at_step(history, at)
        elif at == "best":
            manifest = _best(history)
        else:
            manifest = _tagged(history, at)
        history.head(manifest)
    except FileNotFoundError:
        raise StaleListing from None
    return StoredCheckpoint(storage, manifest, history)


def _current(history: History) -> list[ControlFile]:
    if not history.current:
        raise EmptyRun(f"The run {history.storage.url!r} has no checkpoint yet.")
    return history.current


def _at_step(history: History, step: int) -> ControlFile:
    for manifest in _current(history):
        if manifest.number == step:
            return manifest
    for manifest in sorted(history.manifests.values(), reverse=True):  # nobody asked for these to be set aside
        if manifest.number == step and _is_published(history, manifest):
            warn(f"Step {step} of {history.storage.url!r} was published before the run went back to an earlier step.")
            return manifest
    raise CheckpointNotFound(f"The run {history.storage.url!r} has no step {step}. Its steps: {history.steps()}.")


def _is_published(history: History, manifest: ControlFile) -> bool:
    try:
        return StoredCheckpoint(history.storage, manifest, history).is_published
    except UNREADABLE:  # a fallback sets damaged checkpoints aside
        return False


def _tagged(history: History, name: str) -> ControlFile:
    tags = history.tags
    if key(name) in tags:
        return history.manifests[tags[key(name)].id]
    names = [history.read(tag, str) for tag in tags.values()]
    raise CheckpointNotFound(
        f"The run {history.storage.url!r} has no tag {name!r}. Its tags: {quoted(names, _LISTED)}."
    )


def _best(history: History) -> ControlFile:
    current = _current(history)
    keep = _ranking(history)
    metrics = {each.id: history.metrics(each) for each in current}
    rules = Rules(Keep(best=1, by=keep.by, mode=keep.mode))
    for each in current:
        rules.add(each, metrics[each.id])
    for each in current:
        if "best" in rules.keeping(each.id):
            return each
    names = sorted({name for each in metrics.values() for name in each})
    raise CheckpointNotFound(
        f"The run {history.storage.url!r} has no best yet: no checkpoint has a number for {keep.by!r}. "
        f"Its metrics: {quoted(names, _LISTED)}."
    )


def _ranking(history: History) -> Keep:
    """Return the latest `Keep` that names a metric. A later writer that keeps everything does not undo it."""
    earlier = (history.head(each).base.keep for each in reversed(history.current))
    for keep in itertools.chain([history.base.keep], earlier):
        if keep is not None and keep.by is not None:
            return keep
    raise CheckpointNotFound(
        f"The run {history.storage.url!r} has no best: it needs a metric, as in Keep(best=1, by='return')."
    )
