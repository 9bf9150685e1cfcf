"""Copying checkpoints into a run, through its ordinary writer. A copy that is killed goes on when it is run again.

A copy keeps its original's time, and notes its origin among its versions. By these a later copy finds where to go on.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Self

from msgspec.structs import replace

from rlstash.errors import CheckpointNotFound, CorruptCheckpoint, WriterConflict, warn
from rlstash.storage import Storage
from rlstash.store import pins, retention
from rlstash.store.format import ORIGIN, Base, Body, Id
from rlstash.store.history import ControlFile, History, control_file, stem
from rlstash.store.keep import Keep
from rlstash.store.marks import kind_at, mark
from rlstash.store.pack_copier import PackCopier
from rlstash.store.races import StaleListing, despite_races
from rlstash.store.saver import Notes, Snapshot
from rlstash.store.stored import StoredCheckpoint
from rlstash.store.thin_manifest import Cutter
from rlstash.store.writer import Writer

Progress = Callable[[int, int], None]  # hears of how much is done, and how much there is in all

_MAX_HOLDS = 64
_LASTING_REASONS = frozenset({"all", "every", "tagged"})  # a checkpoint kept for one of these needs no hold


class Destination:
    """The run that is copied into. It is made, and its writer's place is taken, only once there is something to write.

    Attributes:
        present: its checkpoints by step.
        copied: the steps that were added.
        keep: the rule that its writer will apply.
    """

    def __init__(self, storage: Storage, cutter: Cutter) -> None:
        self.storage = storage
        self._cutter = cutter
        self.present: dict[int, StoredCheckpoint] = {}
        self.copied: list[int] = []
        self.keep: Keep | None = None
        self.finished = False
        self._writer: Writer | None = None
        self._copier = PackCopier(storage)
        if kind_at(storage) == "run":
            history = History(storage)
            self.present = {each.number: StoredCheckpoint(storage, each, history) for each in history.current}
            self.keep = history.base.keep
            self.finished = history.finished
        self.newest = self.present[max(self.present)] if self.present else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._writer is not None:
            try:
                self._writer.join()
            finally:
                self._writer.unlock()

    def adopt(self, keep: Keep | None) -> None:
        """Take the source's rule, unless that could delete what this run's own would not."""
        if self.present and keep != self.keep:
            keep = None
        self.keep = keep

    def writer(self) -> Writer:
        if self._writer is None:
            mark(self.storage, "run")
            self._writer = Writer(self.storage, self.keep, self._cutter)
            expected = self.newest.manifest if self.newest else None
            if self._writer.newest != expected:
                raise WriterConflict(f"{self.storage.url!r} gained a checkpoint just now: something else writes to it.")
        return self._writer

    def save(self, step: int, trees: Mapping[str, Snapshot], notes: Notes) -> StoredCheckpoint:
        writer = self.writer()
        writer.save(step, trees, notes)
        writer.wait()
        assert writer.newest is not None
        return self._add(writer.newest)

    def copy(
        self, step: int, original: StoredCheckpoint, bodies: list[Body], notes: Notes, report: Callable[[float], None]
    ) -> StoredCheckpoint:
        """Save `bodies`, whose chunks lie where `original` does. `report` hears what share of those is copied."""
        epochs = self.writer().epochs
        manifest = epochs.begin_save(step)
        try:
            ranks = [body.contents for body in bodies]
            copied = self._copier.copy(original.storage, ranks, original.where, stem(manifest.id), report)
            bodies = [replace(body, contents=each) for body, each in zip(bodies, copied.ranks, strict=True)]
            draft = epochs.draft(manifest, notes, bodies, copied.new_bytes)
            epochs.check_epoch()
        except BaseException as error:
            epochs.discard_packs(manifest)
            epochs.explain_unsaved(error, step)
            raise
        epochs.commit(draft)
        self._copier.build_on(copied.ranks)
        epochs.clean_up_after(manifest)
        return self._add(manifest)

    def check_room(self, step: int, what: str, related: bool = False) -> None:
        """A copy must come after the newest step. One from another run may not make a Keep rule delete anything."""
        if self.newest is None:
            return
        if step <= self.newest.step:
            raise self.refuse(what, f"it is at step {self.newest.step} already", ", or give a later --step")
        if self.keep is not None and not related:
            raise self.refuse(what, "its retention would delete its own checkpoints to make room")

    def warn_if_lacking(self, earlier_steps: list[int]) -> None:
        lacking = [step for step in earlier_steps if step not in self.present]
        if lacking:
            warn(f"The copy is past steps {lacking}, so they cannot be added to it.")

    def refuse(self, what: str, why: str, otherwise: str = "") -> ValueError:
        return ValueError(f"Cannot copy {what} into {self.storage.url!r}: {why}. Copy to a new location{otherwise}.")

    def _add(self, manifest: ControlFile) -> StoredCheckpoint:
        self.newest = StoredCheckpoint(self.storage, manifest)
        self.present[manifest.number] = self.newest
        self.copied.append(manifest.number)
        self.finished = False
        return self.newest


def copy_run(source: Storage, destination: Destination, progress: Progress) -> None:
    """Bring `destination` up to date with a run, which may be live."""
    damage = despite_races(lambda: _copy_listed(History(source), destination, progress), source.url)
    if damage:
        raise CorruptCheckpoint(f"{len(damage)} damaged checkpoint(s) were not copied; the rest were. {damage[0]}")


def copy_checkpoint(original: StoredCheckpoint, destination: Destination, step: int, progress: Progress) -> None:
    """Add one checkpoint to `destination`, as `step`."""
    there = destination.present.get(step)
    if there is not None and _is_copy(there, original):
        _copy_pins(original, there)
        return
    related = destination.newest is None or _reached(original.history, destination.newest) is not None
    destination.check_room(step, original.where, related)
    destination.keep = None if destination.present else original.history.base.keep
    total = original.head.total_bytes
    _copy(original, destination, step, lambda done: progress(done, total), related)


def _copy_listed(history: History, destination: Destination, progress: Progress) -> list[CorruptCheckpoint]:
    """Copy what one listing shows, and return the errors of the damaged checkpoints."""
    if not history.current:
        raise StaleListing
    earlier = _copied_before(history, destination)
    new = history.current[len(earlier) :]
    destination.adopt(history.base.keep)
    reasons = retention.reasons(history, lambda _: float("inf"))
    _update_pins(history, earlier, destination)
    destination.warn_if_lacking([each.number for each in earlier if reasons[each.id]])
    short_lived = [each for each in new if _LASTING_REASONS.isdisjoint(reasons[each.id])]
    with pins.holding(history, short_lived[-_MAX_HOLDS:]):
        damage = _copy_each(history, new, destination, progress)
    if history.finished and not damage and not destination.finished:
        destination.writer().finish()
    return damage


def _copied_before(history: History, destination: Destination) -> list[ControlFile]:
    """Return the checkpoints that an earlier copy has got past."""
    if destination.newest is None:
        return []
    reached = _reached(history, destination.newest)
    if reached is None:
        why = f"its step {destination.newest.step} is not from this run's history"
        raise destination.refuse(repr(history.storage.url), why)
    return [each for each in history.current if each.id <= reached]


def _copy_each(
    history: History, manifests: list[ControlFile], destination: Destination, progress: Progress
) -> list[CorruptCheckpoint]:
    heads = [history.head_or_none(each) for each in manifests]
    sizes = [head.total_bytes if head else 0 for head in heads]
    total = sum(sizes)
    finished_bytes = 0

    def report(done: int) -> None:
        progress(finished_bytes + done, total)

    damage = []
    for manifest, size in zip(manifests, sizes, strict=True):
        try:
            _copy(StoredCheckpoint(history.storage, manifest, history), destination, manifest.number, report)
        except CorruptCheckpoint as error:
            damage.append(error)
        except CheckpointNotFound:  # the source's Keep rule has deleted it
            if manifest == manifests[-1] and not damage:
                raise StaleListing from None
        finished_bytes += size
    return damage


def _copy(
    original: StoredCheckpoint, destination: Destination, step: int, report: Callable[[int], None], related: bool = True
) -> None:
    origin = {ORIGIN: _origin(original.history, original.manifest.id)}
    bodies = [replace(body, versions=body.versions | origin) for body in original.bodies()]
    head = original.head  # after the bodies, whose reading may find it thinned
    notes = Notes(original.metrics(), {}, time=head.time, original=head)
    if related and step == original.step:
        destination.writer().epochs.metric_history |= bodies[0].metric_history
    try:
        copy = destination.copy(step, original, bodies, notes, lambda share: report(int(share * head.total_bytes)))
    except CorruptCheckpoint:
        if not original.follow_thinning():
            raise
        return _copy(original, destination, step, report, related)
    _copy_pins(original, copy)  # while it is the newest, which no Keep rule deletes


def _is_copy(copy: StoredCheckpoint, original: StoredCheckpoint) -> bool:
    return copy.head.time == original.head.time


def _update_pins(history: History, manifests: list[ControlFile], destination: Destination) -> None:
    for manifest in manifests:
        original = StoredCheckpoint(history.storage, manifest, history)
        copy = destination.present.get(manifest.number)
        with suppress(CheckpointNotFound, CorruptCheckpoint):  # the copy keeps the scores and tags that it has
            if copy is not None and _is_copy(copy, original):
                _copy_pins(original, copy)


def _copy_pins(original: StoredCheckpoint, copy: StoredCheckpoint) -> None:
    """Give a copy the late scores and tags that its original has gained."""
    copied = copy.metrics()
    # By their text, so that NaN is the same as NaN.
    scores = {name: value for name, value in original.metrics().items() if repr(value) != repr(copied.get(name))}
    if scores:
        copy.add_score(scores)
    for name in original.tags():
        if not copy.history.has_tag(copy.manifest, name):
            copy.add_tag(name)


def _origin(history: History, id: Id) -> str:
    """Name a checkpoint for good, wherever its run lies: an epoch's claim holds a random token, and stays."""
    epoch, sequence = id
    try:
        token = history.read(control_file((epoch, 0), "claim"), str)
    except (CorruptCheckpoint, FileNotFoundError):
        return "unknown"
    return f"{token}-{epoch}-{sequence}"


def _reached(history: History, copy: StoredCheckpoint) -> Id | None:
    """Return the original of `copy`, deleted or not, if it is in the lineage that `history` shows."""
    for manifest in reversed(history.lineage):
        head = history.head_or_none(manifest) if manifest.number == copy.step else None
        if head is not None and head.time == copy.head.time:
            return manifest.id
    return _deleted_original(history, copy)


def _deleted_original(history: History, copy: StoredCheckpoint) -> Id | None:
    origin = copy.body.versions.get(ORIGIN, "")
    _token, *numbers = origin.split("-")
    if len(numbers) != 2 or not all(map(str.isdecimal, numbers)):
        return None
    id = int(numbers[0]), int(numbers[1])
    renumbered = any(each.id >= id and each.number < copy.step for each in history.current)
    if not renumbered and origin == _origin(history, id) and _led_here(history, id):
        return id
    return None


def _led_here(history: History, id: Id) -> bool:
    """Go back from restart to restart: a base lists only the checkpoints that were left when its epoch began."""
    epoch, sequence = id
    if epoch == history.epoch:
        return True
    last_epoch, last_sequence = max(history.base.epoch_ends, default=(0, 0))
    with suppress(CorruptCheckpoint, FileNotFoundError):
        while last_epoch > epoch:
            base = history.read(control_file((last_epoch, 0), "base"), Base)
            earlier = [end for end in base.epoch_ends if end < (last_epoch, 0)]
            last_epoch, last_sequence = max(earlier, default=(0, 0))
    return last_epoch == epoch and last_sequence >= sequence
