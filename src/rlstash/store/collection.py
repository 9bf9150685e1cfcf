"""Deleting what nothing needs: manifests first, and their packs once that is durable."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

from rlstash.errors import CorruptCheckpoint, StorageError, WriterConflict
from rlstash.storage import Storage
from rlstash.store.format import Id
from rlstash.store.history import DELETE_MARKER, ControlFile, History, control_file
from rlstash.store.pins import HOLD_SECONDS, token
from rlstash.store.retention import DAMAGED, SET_ASIDE, reasons
from rlstash.threads import parallel

PACK = re.compile(r"(\d{6,19})-(\d{8,19})-\d+\.pack(\.[0-9a-f]{12}\.tmp)?", re.ASCII)
_ROOT_LITTER = re.compile(r"rlstash-(run|probe)\.[0-9a-f]{12}\.tmp")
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
    history, probe = History(storage), control_file(_PROBE, DELETE_MARKER, token())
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
    first: History
    age: Callable[[ControlFile], float]
    set_aside: bool = False
    dry_run: bool = False
    measure: bool = False
    writer: int | None = None
    retain: bool = True  # False: only clear litter
    done: Collected = field(default_factory=Collected)

    def run(self, relist: bool = False) -> Collected:
        first = second = self.first
        storage, unwanted = first.storage, self._unwanted(first)
        markers = [] if self.dry_run else [control_file(id, DELETE_MARKER, token()) for id in sorted(unwanted)]
        try:
            for marker in markers:
                storage.create(marker.name, [], durable=False)
            if markers or relist:
                second = first.again()
                unwanted &= self._unwanted(second)
            if self.writer is not None and second.last_claim != self.writer:
                raise WriterConflict(f"Another writer has taken over {storage.url!r}.")
            if (second.epoch, second.last_claim) != (first.epoch, first.last_claim):
                raise WriterConflict(f"A writer is starting on {storage.url!r}. Nothing was deleted: try again.")
            for each in second.current if unwanted else ():
                if each.id in unwanted:
                    with suppress(CorruptCheckpoint, FileNotFoundError):
                        self.done.metrics[each.number] = second.metrics(each)
            self.done.manifests = [first.manifests[id] for id in sorted(unwanted) if self._delete(first.manifests[id])]
        finally:
            for marker in markers:
                with suppress(StorageError):  # it expires
                    storage.delete(marker.name)
        self._sweep(second, {each.id for each in self.done.manifests})
        return self.done

    def _unwanted(self, history: History) -> set[Id]:
        dropped = {SET_ASIDE, DAMAGED} if self.set_aside else set()
        why = reasons(history, self.age)  # also refuses a format that this version does not know
        return {id for id, rules in why.items() if self.retain and dropped.issuperset(rules)}

    def _sweep(self, second: History, deleted: set[Id]) -> None:
        first, storage = self.first, self.first.storage
        # A pack of a later save than this may be in flight. An earlier one that a later save uses, this one uses too.
        settled = max([(first.epoch, 0), *(id for id in first.manifests if id[0] == first.epoch)])
        needed: set[str] = set()
        unknown: dict[int, int] = {}  # a manifest that cannot be read may need any pack of its epoch so far
        for history in (first, second):
            for id, manifest in history.manifests.items():
                try:
                    needed.update(() if id in deleted else history.head(manifest).packs)
                except (CorruptCheckpoint, FileNotFoundError):
                    unknown[id[0]] = max(id[1], unknown.get(id[0], 0))
        if settled in deleted:  # it was damaged, and its writer may go on using its packs
            unknown[settled[0]] = settled[1]
        packs = []
        for name in storage.list("packs"):
            if (match := PACK.fullmatch(name)) and f"packs/{name}" not in needed:
                epoch, sequence = int(match[1]), int(match[2])
                if (epoch, sequence) <= settled and sequence > unknown.get(epoch, 0):
                    packs.append(f"packs/{name}")
        if packs and not self.dry_run:  # syncs the folder, so that no power cut brings a manifest back without them
            storage.delete(control_file(_PROBE, DELETE_MARKER, 0).name, durable=True)
        # Freeing a large file takes a while, and so does a request; a few small files are not worth a thread.
        parallel(self._delete, packs, min(storage.streams, len(packs) // 2))
        for each in self._litter(second.manifests.keys() - deleted, settled):
            self._delete(each)

    def _litter(self, alive: set[Id], settled: Id) -> list[ControlFile]:
        def orphaned(pin: ControlFile) -> bool:  # a listing can show a pin, and miss its still newer manifest
            return _PROBE < pin.id <= settled and pin.id not in alive

        files, unfinished = self.first.files, self.first.files["tmp"]
        if self.writer is None or not self.retain:  # it is not worth a listing after every save
            names = filter(_ROOT_LITTER.fullmatch, self.first.storage.list())
            unfinished = [*unfinished, *(ControlFile(_PROBE, "tmp", (), name) for name in names)]
        litter = [each for each in (*files["score"], *files["tag"]) if orphaned(each)]
        litter += [
            each for each in (*files["hold"], *files[DELETE_MARKER]) if orphaned(each) or self.age(each) > HOLD_SECONDS
        ]
        for each in unfinished:
            if (".manifest." in each.name and each.id[0] < self.first.epoch) or self.age(each) > HOLD_SECONDS:
                litter.append(each)
        return litter

    def _delete(self, target: ControlFile | str) -> bool:
        name, storage = target if isinstance(target, str) else target.name, self.first.storage
        try:
            size = storage.stat(name).size if self.measure else 0
            if not self.dry_run:
                storage.delete(name)
        except FileNotFoundError:
            return True
        except StorageError as error:
            self.done.failures.append(error)
            return False
        self.done.files.append(name)
        self.done.sizes.append(size)
        return True
