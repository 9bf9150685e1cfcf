"""Deleting what nothing needs: manifests first, and their packs once that is durable."""

import re
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter

from rlstash.errors import CorruptCheckpoint, StorageError, WriterConflict
from rlstash.storage import Storage
from rlstash.storage.listing import Allowance
from rlstash.storage.names import Range
from rlstash.store import lost_manifests, thinning
from rlstash.store.format import Id
from rlstash.store.history import DELETE_MARKER, PACK, THINNING, ControlFile, History, control_file, files_from, thinner
from rlstash.store.pack_use import PackUse
from rlstash.store.pins import HOLD_SECONDS, token
from rlstash.store.retention import DAMAGED, SET_ASIDE, Age, Retention
from rlstash.store.thin_manifest import Cutter
from rlstash.threads import parallel

_UNFINISHED_IN_ROOT = re.compile(r"rlstash-(run|probe)\.[0-9a-f]{12}\.tmp")
_PROBE = (0, 0)  # no checkpoint has this id
_RECENT = 100  # checkpoints, among which the pins of followers that keep up are found


@dataclass
class Collected:
    """What a collection deleted, or would."""

    manifests: list[ControlFile] = field(default_factory=list)
    metrics: dict[int, dict[str, float]] = field(default_factory=dict)  # theirs, by step, with late scores
    files: list[str] = field(default_factory=list)  # the manifests' too
    sizes: list[int] = field(default_factory=list)  # measured only by `gc`
    failures: list[StorageError] = field(default_factory=list)
    thinned: list[ControlFile] = field(default_factory=list)  # the manifests that thinner ones have replaced
    new_bytes: int = 0  # of those thinner ones

    @property
    def size(self) -> int:
        return max(0, sum(self.sizes) - self.new_bytes)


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


def gc(storage: Storage, *, set_aside: bool = False, dry_run: bool = False, cutter: Cutter | None = None) -> Collected:
    """Collect a run from outside its writer. It claims no epoch, so it is safe beside a live one."""
    if dry_run:
        collector = Collector(History(storage), cutter)
        return _Collection(collector, ages(storage), set_aside, dry_run=True, measure=True).run()
    # This write tells the store's time, refreshes an NFS listing, and makes a killed writer's last manifest durable.
    # It is empty, so that it fits on a full disk.
    history = History(storage)
    probe = control_file(_PROBE, DELETE_MARKER, token())
    storage.create(probe.name, [])
    try:
        age = ages(storage, lambda: storage.stat(probe.name).time)
        return _Collection(Collector(history, cutter), age, set_aside, measure=True).run(relist=True)
    finally:
        with suppress(StorageError):
            storage.delete(probe.name)


class Collector:
    """What a writer remembers from one collection to the next, so that each costs only as much as has changed.

    Args:
        cutter: carries out `Keep.drop` on a state's structure. Without one, no checkpoint loses parts.
    """

    def __init__(self, history: History, cutter: Cutter | None = None) -> None:
        self.history = history
        self.cutter = cutter
        self._sweeps = Allowance()
        self._start_anew()

    def _start_anew(self) -> None:
        self.retention = Retention(self.history)
        self.packs = PackUse(self.history)
        self.maybe_orphaned = self.history.track()  # the ids that may have pins and no manifest
        self._is_torn = False

    def collect(self, epoch: int, written: ControlFile, *, retain: bool, thorough: bool) -> Collected:
        """Collect for the writer of `epoch`, which has just `written` a file.

        Unless it is `thorough`, the history must know the writer's earlier manifests. A large run is then listed only
        if a checkpoint may have to go, and searched for orphaned packs only now and then.
        """
        if self._is_torn:  # the last call was cut short, perhaps by Ctrl-C in the middle of an update
            self._start_anew()
        self._is_torn = True
        done = self._collect(epoch, written, retain, thorough)
        self._is_torn = False
        return done

    def _collect(self, epoch: int, written: ControlFile, retain: bool, thorough: bool) -> Collected:
        storage = self.history.storage
        age = ages(storage, lambda: storage.stat(written.name).time)
        sweep = thorough or self._sweeps.covers(len(self.packs.users))
        self.history.assume([written], are_there=True)
        self.history.refresh(None if sweep else self._near_followers())
        was_complete = self.history.is_complete
        if not (was_complete or self.retention.depends_on_readers()):
            return Collected()
        most_thinned = thinning.PER_SAVE if written.kind == "manifest" else None
        first = _Collection(self, age, writer=epoch, retain=retain, sweep=sweep, most_thinned=most_thinned)
        done = first.run(relist=not was_complete)
        if first.found_more and not was_complete:
            _Collection(self, age, writer=epoch, sweep=False, most_thinned=most_thinned, done=done).run()
        return done

    def _near_followers(self) -> list[Range]:
        """What a follower has let go of since the last listing would otherwise cost a second full one."""
        files = self.history.files
        if not (files["cursor"] or files["hold"]) or not self.retention.depends_on_readers():
            return []
        recent = files["manifest"][-_RECENT:]
        return [files_from(recent[0].id)]


@dataclass
class _Collection:
    """One pass: write thin manifests, mark, list again, delete manifests, then their packs, then orphans."""

    collector: Collector
    age: Age
    set_aside: bool = False
    dry_run: bool = False
    measure: bool = False
    writer: int | None = None
    retain: bool = True  # False: delete no checkpoint, only orphaned files
    sweep: bool = True  # False: of the packs, look only at those of manifests that have gone
    most_thinned: int | None = None
    done: Collected = field(default_factory=Collected)
    found_more: bool = False  # the second listing freed checkpoints, or their parts, that the first did not

    @property
    def history(self) -> History:
        return self.collector.history

    @property
    def storage(self) -> Storage:
        return self.history.storage

    def run(self, relist: bool = False) -> Collected:
        history, packs = self.history, self.collector.packs
        lost_manifests.check_despite_races(history)
        unwanted = self._unwanted()
        # The second listing may miss files that are just coming or going, so these go by the first.
        packs.release_gone()
        epochs = history.epoch, history.last_claim
        last_commit = self._last_commit()
        suspects = self._suspects(unwanted)
        manifests = [history.manifests[id] for id in sorted(unwanted)]
        anchor = self._anchor(last_commit)
        is_anchor_whole = self._is_whole(anchor)
        to_thin = self._to_thin()
        replaced = self._write_thin_manifests(to_thin)
        with self._marked(unwanted | {each.id for each in replaced}) as marked:
            if marked or relist:  # this listing shows every pin whose reader may have missed the markers
                self._list_again()
                still_unwanted = self._unwanted()
                self.found_more = not still_unwanted <= unwanted or not self._to_thin() <= to_thin
                manifests = [each for each in manifests if each.id in still_unwanted]
                replaced = list(filter(self._may_be_replaced, replaced))
                packs.count_new()
            self._check_writer(epochs)
            self._note_metrics(manifests)
            deleted = [file for each in manifests for file in self._delete_checkpoint(each)]
            replaced = [each for each in replaced if self._delete(each.name)]
        ids = {each.id for each in deleted}
        self.done.manifests += [each for each in manifests if each.id in ids]
        self.done.thinned += replaced
        deleted += replaced
        packs.release(deleted)
        has_anchor = is_anchor_whole and anchor not in ids  # a damaged one may go, while its writer uses its packs
        self._delete_packs(self._unneeded_packs(last_commit, self._spared_up_to(anchor, has_anchor)))
        orphans = [each for each in suspects if self._is_orphan(each, last_commit, ids)]
        cleared = [each for each in orphans if self._delete(each.name)]
        history.assume(deleted + cleared, are_there=False)
        return self.done

    def _list_again(self) -> None:
        """`gc` may have missed a checkpoint while it was saved, and may miss it once more while it is thinned."""
        self.history.refresh()
        if self.writer is None and self.history.base.drop:
            self.history.refresh()

    def _unwanted(self) -> set[Id]:
        retention = self.collector.retention
        unwanted = retention.unwanted(self.age)  # also refuses a format that this version does not know
        if self.set_aside:
            why = retention.reasons(self.history.manifests, self.age)
            unwanted = {id for id, rules in why.items() if {SET_ASIDE, DAMAGED}.issuperset(rules)}
        return unwanted if self.retain else set()

    def _to_thin(self) -> set[Id]:
        return set(self.collector.retention.to_thin(self.age, self.most_thinned)) if self.retain else set()

    def _write_thin_manifests(self, ids: set[Id]) -> list[ControlFile]:
        """Return the manifests that they are ready to replace."""
        collector = self.collector
        if collector.cutter is None:
            return []
        work = thinning.Thinner(self.history, collector.cutter, self.dry_run)
        for id in sorted(ids):
            work.prepare(self.history.manifests[id])
        self.done.failures += work.failures
        self.done.new_bytes += work.new_bytes
        if self.dry_run:  # no listing will show them
            collector.packs.users.update(pack for head in work.ready.values() for pack in head.packs)
        return list(work.ready)

    def _may_be_replaced(self, manifest: ControlFile) -> bool:
        listed = self.history.pinned("manifest", manifest.id)
        return (
            manifest in listed
            and thinner(manifest) in listed
            and self.collector.retention.may_thin(manifest.id, self.age)
        )

    def _delete_checkpoint(self, manifest: ControlFile) -> list[ControlFile]:
        """Delete its manifests, and return them. If one stays, the checkpoint is still there, and none is returned."""
        files = {manifest, *self.history.pinned("manifest", manifest.id)}
        if self.history.base.drop:  # the listing may have missed both a thin one and its writer's pin
            files.add(thinner(max(files, key=attrgetter("generation"))))
        in_order = sorted(files, key=attrgetter("generation"))  # no other collector may trust one that is gone
        return in_order if all(self._delete(each.name) for each in in_order) else []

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
            self.history.assume(markers, are_there=False)

    def _check_writer(self, epochs_at_first: tuple[int, int]) -> None:
        history = self.history
        if self.writer is not None and history.last_claim != self.writer:
            raise WriterConflict(f"Another writer has taken over {self.storage.url!r}.")
        if (history.epoch, history.last_claim) != epochs_at_first:
            raise WriterConflict(f"A writer is starting on {self.storage.url!r}. Nothing was deleted: try again.")

    def _note_metrics(self, manifests: list[ControlFile]) -> None:
        for manifest in filter(self.history.is_current, manifests):
            with suppress(CorruptCheckpoint, FileNotFoundError):
                self.done.metrics[manifest.number] = self.history.metrics(manifest)

    def _last_commit(self) -> Id:
        """The latest save that is known to be over. The files of a later one may be in flight."""
        epoch = self.history.epoch
        manifests = self.history.files["manifest"]
        stop = bisect_left(manifests, (epoch + 1, 0), key=attrgetter("id"))
        return max(manifests[stop - 1].id, (epoch, 0)) if stop else (epoch, 0)

    def _anchor(self, last_commit: Id) -> Id:
        """Return the checkpoint that stands for all later ones, which use no earlier pack that it does not."""
        if last_commit > (self.history.epoch, 0):
            return last_commit
        return self.history.base.reuses or _PROBE

    def _is_whole(self, id: Id) -> bool:
        """A listing that misses the newest checkpoints may end with a thin one, or lack the reused one."""
        manifest = self.history.manifests.get(id)
        return manifest is not None and not manifest.generation

    def _spared_up_to(self, anchor: Id, has_anchor: bool) -> Id:
        """Return the latest save whose packs are not known. It may need any pack so far."""
        unknown = [each.id for each in self.collector.packs.unreadable]
        if not has_anchor:
            unknown.append(anchor)
        return max(unknown, default=_PROBE)

    def _unneeded_packs(self, last_commit: Id, spared_up_to: Id) -> list[str]:
        packs = self.collector.packs
        unused = packs.take_freed()
        if self.sweep:
            unused = set(map("packs/".__add__, self.storage.list("packs"))).difference(packs.users)
        unneeded = []
        for name in sorted(unused):
            folder, _, file = name.partition("/")
            match = PACK.fullmatch(file)
            if folder == "packs" and match:
                save = int(match["epoch"]), int(match["sequence"])
                if spared_up_to < save <= last_commit:
                    unneeded.append(name)
        return unneeded

    def _delete_packs(self, packs: list[str]) -> None:
        if packs and not self.dry_run:  # syncs the folder, so that no power cut brings a manifest back without them
            self.storage.delete(control_file(_PROBE, DELETE_MARKER, 0).name, durable=True)
        # Freeing a large file takes a while, and so does a request; a few small files are not worth a thread.
        parallel(self._delete, packs, min(self.storage.streams, len(packs) // 2))

    def _suspects(self, unwanted: set[Id]) -> list[ControlFile]:
        """Return the files that may be orphans by the end of this pass."""
        history = self.history
        ids = self.collector.maybe_orphaned
        pins = []
        for id in sorted(ids | unwanted):
            if id in unwanted or id not in history.manifests:
                pins += history.pinned("score", id) + history.pinned("tag", id)
        ids.clear()
        ids.update(pin.id for pin in pins)
        return (
            pins + history.files["hold"] + history.files[THINNING] + history.files[DELETE_MARKER] + self._unfinished()
        )

    def _is_orphan(self, file: ControlFile, last_commit: Id, deleted: set[Id]) -> bool:
        """Orphans are the pins of deleted checkpoints, and the control files that killed processes left."""
        if file.kind == "tmp":
            of_a_save = ".manifest." in file.name and not file.generation  # a thin one may be a live collector's
            return (of_a_save and file.id < (self.history.epoch, 0)) or self.age(file) > HOLD_SECONDS
        is_gone = file.id in deleted or file.id not in self.history.manifests
        if is_gone and _PROBE < file.id <= last_commit:  # a listing can show a pin, and miss its still newer manifest
            return True
        return file.kind not in ("score", "tag") and self.age(file) > HOLD_SECONDS

    def _unfinished(self) -> list[ControlFile]:
        unfinished = list(self.history.files["tmp"])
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
