"""Deleting what nothing needs: manifests first, and their packs once that is durable."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache

from rlstash.errors import CorruptCheckpoint, StorageError, WriterConflict
from rlstash.storage import Storage
from rlstash.store import lost_manifests
from rlstash.store.format import Id
from rlstash.store.history import DELETE_MARKER, PACK, ControlFile, History, control_file
from rlstash.store.pins import HOLD_SECONDS, token
from rlstash.store.retention import DAMAGED, SET_ASIDE, reasons
from rlstash.threads import lazy, parallel

_UNFINISHED_IN_ROOT = re.compile(r"rlstash-(run|probe)\.[0-9a-f]{12}\.tmp")
_PROBE = (0, 0)  # no checkpoint has this id


@dataclass
class Collected:
    """What a collection deleted, or would."""

    manifests: list[ControlFile] = field(default_factory=list)
    metrics: dict[int, dict[str, float]] = field(default_factory=dict)  # theirs, by step, with late scores
    files: list[str] = field(default_factory=list)  # the manifests' too
    sizes: list[int] = field(default_factory=list)  # measured only by `gc`
    failures: list[StorageError] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(self.sizes)


def ages(storage: Storage, now: Callable[[], float] = time.time) -> Callable[[ControlFile], float]:
    """Return a function that gives a file's age. `now` should be by the store's clock before anything is deleted."""
    now = cache(now)

    @cache
    def age(each: ControlFile) -> float:
        try:
            return now() - storage.stat(each.name).time
        except FileNotFoundError:
            return 0  # renewed under another name, perhaps

    return age


def gc(storage: Storage, *, set_aside: bool = False, dry_run: bool = False) -> Collected:
    """Collect a run from outside its writer. It claims no epoch, so it is safe beside a live one."""
    if dry_run:
        return _Collection(History(storage), ages(storage), set_aside, dry_run=True, measure=True).run()
    # This write tells the store's time, refreshes an NFS listing, and makes a killed writer's last manifest durable.
    # It is empty, so that it fits on a full disk.
    history = History(storage)
    probe = control_file(_PROBE, DELETE_MARKER, token())
    storage.create(probe.name, [])
    try:
        age = ages(storage, lambda: storage.stat(probe.name).time)
        return _Collection(history, age, set_aside, measure=True).run(relist=True)
    finally:
        with suppress(StorageError):
            storage.delete(probe.name)


def collect(history: History, epoch: int, written: ControlFile, *, retain: bool) -> Collected:
    """Collect for the writer of `epoch`, which has `written` a file just before listing `history`."""
    age = ages(history.storage, lambda: history.storage.stat(written.name).time)
    return _Collection(history, age, writer=epoch, retain=retain).run()


@dataclass
class _Collection:
    """One pass: mark, list again, delete manifests, then their packs, then orphans."""

    first: History
    age: Callable[[ControlFile], float]
    set_aside: bool = False
    dry_run: bool = False
    measure: bool = False
    writer: int | None = None
    retain: bool = True  # False: delete no checkpoint, only orphaned files
    done: Collected = field(default_factory=Collected)

    @property
    def storage(self) -> Storage:
        return self.first.storage

    def run(self, relist: bool = False) -> Collected:
        lost_manifests.check_despite_races(self.first)
        unwanted = self._unwanted(self.first)
        second = self.first
        with self._marked(unwanted) as marked:
            if marked or relist:  # this listing shows every pin whose reader may have missed the markers
                second = self.first.again()
                unwanted &= self._unwanted(second)
            self._check_writer(second)
            self._note_metrics(second, unwanted)
            for id in sorted(unwanted):
                manifest = self.first.manifests[id]
                if self._delete(manifest.name):
                    self.done.manifests.append(manifest)
        deleted = {each.id for each in self.done.manifests}
        self._delete_packs(self._unneeded_packs(second, deleted))
        for orphan in self._orphans(second.manifests.keys() - deleted):
            self._delete(orphan.name)
        return self.done

    def _unwanted(self, history: History) -> set[Id]:
        why = reasons(history, self.age)  # also refuses a format that this version does not know
        if not self.retain:
            return set()
        no_reason = {SET_ASIDE, DAMAGED} if self.set_aside else set()
        return {id for id, rules in why.items() if no_reason.issuperset(rules)}

    @contextmanager
    def _marked(self, ids: set[Id]) -> Iterator[bool]:
        """Keep delete markers on these checkpoints, and say whether there are any."""
        markers = [] if self.dry_run else [control_file(id, DELETE_MARKER, token()) for id in sorted(ids)]
        try:
            for marker in markers:
                self.storage.create(marker.name, [], durable=False)
            yield bool(markers)
        finally:
            for marker in markers:
                with suppress(StorageError):  # it expires
                    self.storage.delete(marker.name)

    def _check_writer(self, second: History) -> None:
        if self.writer is not None and second.last_claim != self.writer:
            raise WriterConflict(f"Another writer has taken over {self.storage.url!r}.")
        if (second.epoch, second.last_claim) != (self.first.epoch, self.first.last_claim):
            raise WriterConflict(f"A writer is starting on {self.storage.url!r}. Nothing was deleted: try again.")

    def _note_metrics(self, history: History, unwanted: set[Id]) -> None:
        if not unwanted:
            return
        for manifest in history.current:
            if manifest.id in unwanted:
                with suppress(CorruptCheckpoint, FileNotFoundError):
                    self.done.metrics[manifest.number] = history.metrics(manifest)

    @lazy
    def _last_commit(self) -> Id:
        """The latest save that is known to be over. The files of a later one may be in flight."""
        epoch = self.first.epoch
        return max((id for id in self.first.manifests if (epoch, 0) <= id < (epoch + 1, 0)), default=(epoch, 0))

    def _unneeded_packs(self, second: History, deleted: set[Id]) -> list[str]:
        # A pack of an earlier save that one in flight uses, the last commit uses too. So it is for a successor's.
        needed, unreadable = self._packs_in_use(second, deleted)
        if self._last_commit in deleted:  # it was damaged, and its writer may go on using its packs
            unreadable.append(self._last_commit)
        reused = self.first.base.reuses
        has_saved = self._last_commit > (self.first.epoch, 0)
        if reused is not None and not has_saved and (reused in deleted or reused not in self.first.manifests):
            unreadable.append(reused)  # it stands in for the last commit, and the listing missed that one too
        spared_up_to = max(unreadable, default=_PROBE)  # an unreadable manifest may need any pack so far
        unneeded = []
        for name in self.storage.list("packs"):
            match = PACK.fullmatch(name)
            if match and f"packs/{name}" not in needed:
                save = int(match["epoch"]), int(match["sequence"])
                if spared_up_to < save <= self._last_commit:
                    unneeded.append(f"packs/{name}")
        return unneeded

    def _packs_in_use(self, second: History, deleted: set[Id]) -> tuple[set[str], list[Id]]:
        """Return the packs that the remaining manifests name, and the manifests that cannot be read."""
        needed: set[str] = set()
        unreadable = []
        for history in (self.first, second):
            for id, manifest in history.manifests.items():
                if id in deleted:
                    continue
                head = history.head_or_none(manifest)
                if head is None:
                    unreadable.append(id)
                else:
                    needed.update(head.packs)
        return needed, unreadable

    def _delete_packs(self, packs: list[str]) -> None:
        if packs and not self.dry_run:  # syncs the folder, so that no power cut brings a manifest back without them
            self.storage.delete(control_file(_PROBE, DELETE_MARKER, 0).name, durable=True)
        # Freeing a large file takes a while, and so does a request; a few small files are not worth a thread.
        parallel(self._delete, packs, min(self.storage.streams, len(packs) // 2))

    def _orphans(self, alive: set[Id]) -> list[ControlFile]:
        """Return the pins of deleted checkpoints, and the control files that killed processes left."""

        def lost_its_manifest(pin: ControlFile) -> bool:  # a listing can show a pin, and miss its still newer manifest
            return _PROBE < pin.id <= self._last_commit and pin.id not in alive

        files = self.first.files
        unfinished = self._unfinished()
        orphans = [pin for pin in (*files["score"], *files["tag"]) if lost_its_manifest(pin)]
        for pin in (*files["hold"], *files[DELETE_MARKER]):
            if lost_its_manifest(pin) or self.age(pin) > HOLD_SECONDS:
                orphans.append(pin)
        for file in unfinished:
            of_an_earlier_writer = ".manifest." in file.name and file.id < (self.first.epoch, 0)
            if of_an_earlier_writer or self.age(file) > HOLD_SECONDS:
                orphans.append(file)
        return orphans

    def _unfinished(self) -> list[ControlFile]:
        unfinished = list(self.first.files["tmp"])
        if self.writer is None or not self.retain:  # the root is not worth a listing after every save
            for name in filter(_UNFINISHED_IN_ROOT.fullmatch, self.storage.list()):
                unfinished.append(ControlFile(_PROBE, "tmp", (), name))
        return unfinished

    def _delete(self, name: str) -> bool:
        try:
            size = self.storage.stat(name).size if self.measure else 0
            if not self.dry_run:
                self.storage.delete(name)
        except FileNotFoundError:
            return True
        except StorageError as error:
            self.done.failures.append(error)
            return False
        self.done.files.append(name)
        self.done.sizes.append(size)
        return True
