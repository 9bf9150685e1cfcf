"""Copying checkpoints into a run, through its ordinary writer. A copy that is killed goes on when it is run again."""

import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import msgspec
import numpy as np
import xxhash

from rlstash import sources, tree
from rlstash.checkpoint import Checkpoint, RunCheckpoint
from rlstash.cli import places
from rlstash.errors import CheckpointNotFound, CorruptCheckpoint, WriterConflict
from rlstash.run.context import capture_config
from rlstash.storage import Folder, Location, Storage, locate
from rlstash.store import mark, reader, retention
from rlstash.store.format import Base, Id, Keep, whole_number
from rlstash.store.history import History, file
from rlstash.store.writer import Notes, Writer

Progress = Callable[[int, int], None]

_ORIGIN = "copy of"  # among a copy's versions: what tells a later copy that it carries on
_HOLDS = 64
_RELISTS = 20
_BATCH_BYTES = 16 << 20


def copy(
    source: sources.Source, destination: Location, *, step: int | None = None, progress: Progress = lambda *_: None
) -> list[int]:
    """Copy a run, one checkpoint, or another tool's file or folder, and return the steps that were new.

    `step` renumbers a single checkpoint. `progress` hears of how much is done, and how much there is in all.
    """
    step = None if step is None else whole_number("step", step)
    found = sources._unwrap(source)
    whole_run = not isinstance(found, Checkpoint) and places.kind(found) == "run"
    checkpoints = [found] if isinstance(found, Checkpoint) else places.checkpoints(found)
    if step is not None and len(checkpoints) > 1:
        raise ValueError(f"A step can be given to one checkpoint, but {source!r} holds {len(checkpoints)}.")
    if not isinstance(found, Checkpoint) and _same_place(locate(found), locate(destination)):
        raise ValueError(f"{os.fspath(destination)!r} is the source itself. Copy to another location.")
    with ExitStack() as cleanup:
        target = _Target(locate(destination), cleanup)
        if not isinstance(first := checkpoints[0], RunCheckpoint):
            _copy_files(checkpoints, target, step, progress)
        elif whole_run and step is None:
            _copy_run(first._storage, target, progress)
        else:
            with places.held(found) as one:
                assert isinstance(one, RunCheckpoint)
                _copy_one(one, target, step, progress)
        return target.copied


class _Target:
    """The destination. It is made, and its writer's place is taken, only once there is something to write."""

    def __init__(self, storage: Storage, cleanup: ExitStack) -> None:
        self.storage, self.cleanup = storage, cleanup
        self.copied: list[int] = []
        self.present: dict[int, RunCheckpoint] = {}
        self.keep: Keep | None = None
        self.finished = False
        self._writer: Writer | None = None
        if places.kind(storage.url) == "run":
            history = History(storage)
            self.present = {each.number: RunCheckpoint(storage, each, history) for each in history.current}
            self.keep, self.finished = history.start[1].keep, history.finished
        self.newest = self.present[max(self.present)] if self.present else None

    def adopt(self, keep: Keep | None) -> None:
        """Take the source's retention, unless it could delete what this run's own would not."""
        self.keep = keep if not self.present or keep == self.keep else None

    def writer(self) -> Writer:
        if self._writer is None:
            mark(self.storage, "run")
            self._writer = Writer(self.storage, self.keep)
            self.cleanup.callback(self._writer.unlock)
            self.cleanup.callback(self._writer.settle)
            if self._writer.newest != (self.newest._manifest if self.newest else None):
                raise WriterConflict(f"{self.storage.url!r} gained a checkpoint just now: something else writes to it.")
        return self._writer

    def save(self, step: int, trees: dict[str, tree.Snapshot], notes: Notes) -> None:
        writer = self.writer()
        writer.save(step, trees, notes)
        writer.wait()
        assert writer.newest is not None
        self.newest = self.present[step] = RunCheckpoint(self.storage, writer.newest)
        self.copied.append(step)
        self.finished = False

    def check_room(self, step: int, what: str, related: bool = False) -> None:
        """A stranger may only follow what is there, in a run that deletes nothing."""
        if self.newest and step <= self.newest.step:
            raise self.refuse(what, f"it is at step {self.newest.step} already", ", or give a later --step")
        if self.newest and self.keep is not None and not related:
            raise self.refuse(what, "its retention would delete its own checkpoints to make room")

    def refuse(self, what: str, why: str, otherwise: str = "") -> ValueError:
        return ValueError(f"Cannot copy {what} into {self.storage.url!r}: {why}. Copy to a new location{otherwise}.")


def _copy_run(storage: Storage, target: _Target, progress: Progress) -> None:
    for _ in range(_RELISTS):
        history, damage = History(storage), []
        reached = _reached(history, target)
        if target.newest and reached is None:
            raise target.refuse(repr(storage.url), f"its step {target.newest.step} is not from this run's history")
        target.adopt(history.start[1].keep)
        why = retention.reasons(history, lambda _: float("inf"))
        todo = [each for each in history.current if reached is None or each.id > reached]
        earlier = history.current[: len(history.current) - len(todo)]
        for each in earlier:
            with suppress(CheckpointNotFound, CorruptCheckpoint):  # the copy keeps the scores and tags that it has
                _copy_pins(RunCheckpoint(storage, each, history), target.present.get(each.number))
        if lacking := [each.number for each in earlier if why[each.id] and each.number not in target.present]:
            warnings.warn(f"The copy is past steps {lacking}, so they cannot be added to it.", stacklevel=3)
        sizes = [head.total_bytes if (head := history.sound_head(each)) else 0 for each in todo]
        meter = _Meter(progress, sum(sizes))
        passing = [each for each in todo if not {"all", "every", "tagged"}.intersection(why[each.id])]
        collected = not history.current
        with places.holding(storage, [] if history.finished else passing[-_HOLDS:]):
            for each, size in zip(todo, sizes, strict=True):
                try:
                    _copy_stored(RunCheckpoint(storage, each, history), target, each.number, meter)
                except CheckpointNotFound:
                    collected = each == todo[-1]
                except CorruptCheckpoint as error:
                    damage.append(str(error))
                meter.next(size)
        if damage:
            raise CorruptCheckpoint(f"{len(damage)} damaged checkpoint(s) were not copied; the rest were. {damage[0]}")
        if not collected:
            if history.finished and not target.finished:
                target.writer().finish()
            return
    raise CheckpointNotFound(
        f"{storage.url!r} collects its checkpoints faster than they are copied. With write access, cp holds them."
    )


def _copy_one(checkpoint: RunCheckpoint, target: _Target, step: int | None, progress: Progress) -> None:
    history, step = checkpoint._listing(), checkpoint.step if step is None else step
    if (twin := target.present.get(step)) and twin._head.time == checkpoint._head.time:
        return _copy_pins(checkpoint, twin)
    related = target.newest is None or _reached(history, target) is not None
    target.check_room(step, checkpoint._where, related)
    target.keep = None if target.present else history.start[1].keep
    _copy_stored(checkpoint, target, step, _Meter(progress, checkpoint._head.total_bytes), related)


def _copy_files(checkpoints: list[Checkpoint], target: _Target, step: int | None, progress: Progress) -> None:
    """Each is read whole, as its format demands, and let go before the next."""
    steps = [step if step is not None else each.step or 0 for each in checkpoints]
    if target.newest and target.newest.step in steps:
        index = steps.index(target.newest.step)
        if target.newest._body.environment.get(_ORIGIN) == _digest(tree.capture(checkpoints[index].load())):
            if lacking := [each for each in steps[:index] if each not in target.present]:
                warnings.warn(f"The copy is past steps {lacking}, so they cannot be added to it.", stacklevel=3)
            del checkpoints[: index + 1], steps[: index + 1]
    if steps:
        target.check_room(steps[0], checkpoints[0]._where)
        target.keep = None
    for done, number in enumerate(steps):
        progress(done, len(steps))
        _copy_file(checkpoints.pop(0), target, number)


def _copy_file(checkpoint: Checkpoint, target: _Target, step: int) -> None:
    trees = {"state": tree.capture(checkpoint.load())}
    if checkpoint.config:
        trees["config"] = capture_config(checkpoint.config)
    metrics = {_encodable(name): value for name, value in checkpoint.metrics.items()}
    target.save(step, trees, Notes(metrics, {_ORIGIN: _digest(trees["state"])}, _encodable(checkpoint._where)))


def _copy_stored(checkpoint: RunCheckpoint, target: _Target, step: int, meter: "_Meter", related: bool = True) -> None:
    body, stream = checkpoint._body, _Stream(checkpoint, meter)
    blobs = [tree.Blob(each.path, _Window(stream, index, each.size)) for index, each in enumerate(body.contents.blobs)]
    ends = [*(each.first_blob for each in body.trees.values()), len(blobs)][1:]
    trees = {
        name: tree.Snapshot(each.structure, blobs[each.first_blob : end])
        for (name, each), end in zip(body.trees.items(), ends, strict=True)
    }
    origin = {_ORIGIN: _origin(checkpoint._listing(), checkpoint._manifest.id)}
    if related and step == checkpoint.step:
        target.writer().trail |= body.trail
    target.save(step, trees, Notes(checkpoint.metrics, body.environment | origin, body.parent, checkpoint._head.time))
    _copy_pins(checkpoint, target.newest)  # while it is the newest, and so safe from retention


def _copy_pins(original: RunCheckpoint, twin: RunCheckpoint | None) -> None:
    """Give a copy the late scores and tags that its original has gained."""
    if twin is None or twin._head.time != original._head.time:
        return
    if scores := {name: x for name, x in original.metrics.items() if repr(twin.metrics.get(name)) != repr(x)}:
        twin.record(scores)
    history = original._listing()
    for tag in history.pinned("tag", original._manifest.id):
        had = twin._listing().tags().get(tag.fields[0])
        if history.tags()[tag.fields[0]] == tag and not (had and had.id == twin._manifest.id):
            with suppress(FileNotFoundError):  # it has moved on
                twin.tag(history.read(tag, str))


def _origin(history: History, id: Id) -> str:
    """Name a checkpoint for good, wherever its run lies: an epoch's claim holds a random token, and stays."""
    try:
        return f"{history.read(file((id[0], 0), 'claim'), str)}-{id[0]}-{id[1]}"
    except (CorruptCheckpoint, FileNotFoundError):
        return "unknown"


def _reached(history: History, target: _Target) -> Id | None:
    """Return the checkpoint in the source's lineage, collected or not, that the target's newest is the same as."""
    if (newest := target.newest) is None:
        return None
    for each in reversed(history.lineage):
        if each.number == newest.step and (head := history.sound_head(each)) and head.time == newest._head.time:
            return each.id
    origin = newest._body.environment.get(_ORIGIN, "")
    if len(numbers := origin.split("-")[1:]) == 2 and all(map(str.isdecimal, numbers)):
        id = int(numbers[0]), int(numbers[1])
        renumbered = any(each.id >= id and each.number < newest.step for each in history.current)
        if not renumbered and origin == _origin(history, id) and _led_here(history, id):
            return id
    return None


def _led_here(history: History, id: Id) -> bool:
    """Go back from restart to restart: a base lists only the checkpoints that were left when its epoch began."""
    if id[0] == history.epoch:
        return True
    last = max(history.start[1].lineage, default=(0, 0))
    with suppress(CorruptCheckpoint, FileNotFoundError):
        while last[0] > id[0]:
            earlier = history.read(file((last[0], 0), "base"), Base).lineage
            last = max((each for each in earlier if each[0] < last[0]), default=(0, 0))
    return last[0] == id[0] and last[1] >= id[1]


class _Meter:
    def __init__(self, progress: Progress, total: int) -> None:
        self._progress, self._total, self._before, self._read = progress, total, 0, 0

    def read(self, size: int, limit: int) -> None:
        self._read = min(self._read + size, limit)  # the writer may look at bytes twice
        self._progress(self._before + self._read, self._total)

    def next(self, size: int) -> None:
        self._before, self._read = self._before + size, 0


class _Stream:
    """A checkpoint's blobs, a piece at a time. Small ones are fetched many at once, since a request is slow."""

    def __init__(self, checkpoint: RunCheckpoint, meter: _Meter) -> None:
        self._checkpoint, self._meter = checkpoint, meter
        self._fill = reader(checkpoint._storage, checkpoint._body.contents, checkpoint._where)
        self._sizes = [each.size for each in checkpoint._body.contents.blobs]
        self._batch: dict[int, np.ndarray] = {}

    def read(self, blob: int, start: int, stop: int) -> np.ndarray:
        self._meter.read(stop - start, self._checkpoint._head.total_bytes)
        with self._checkpoint._present():
            if self._sizes[blob] > _BATCH_BYTES // 16:
                self._fill([(blob, start, piece := np.empty(min(stop, self._sizes[blob]) - start, np.uint8))])
                return piece
            if blob not in self._batch:
                batch, room = {}, _BATCH_BYTES
                for index in range(blob, len(self._sizes)):
                    if self._sizes[index] <= _BATCH_BYTES // 16:
                        batch[index] = np.empty(self._sizes[index], np.uint8)
                        if (room := room - self._sizes[index]) <= 0:
                            break
                self._fill([(index, 0, array) for index, array in batch.items()])
                self._batch = batch
        return self._batch[blob][start:stop]


class _Window:
    def __init__(self, stream: _Stream, blob: int, nbytes: int) -> None:
        self._stream, self._blob, self.nbytes = stream, blob, nbytes

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._stream.read(self._blob, start, stop)


def _digest(snapshot: tree.Snapshot) -> str:
    digest = xxhash.xxh3_128(msgspec.msgpack.encode(snapshot.structure))
    for blob in snapshot.blobs:
        data: Any = blob.data
        for start in range(0, data.nbytes, _BATCH_BYTES):
            stop = min(start + _BATCH_BYTES, data.nbytes)
            digest.update(data.read(start, stop) if hasattr(data, "read") else data.reshape(-1).view("u1")[start:stop])
    return digest.hexdigest()


def _same_place(one: Storage, other: Storage) -> bool:
    if isinstance(one, Folder) and isinstance(other, Folder):
        return os.path.realpath(one.url) == os.path.realpath(other.url)
    return one.url == other.url


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
