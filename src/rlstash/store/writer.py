"""A run's one writer: it claims an epoch, commits saves in the background, and deletes old files after them."""

import logging
import os
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

from rlstash.errors import CorruptCheckpoint, DamageWarning, Error, StorageError, WriterConflict, warn
from rlstash.storage import Folder, Storage
from rlstash.store import in_flight, lost_manifests, metric_history, reuse
from rlstash.store.collection import Collector
from rlstash.store.format import Base, Body, Contents, Head, Tree, encode, encode_manifest, read_body
from rlstash.store.history import PACK, ControlFile, History, control_file, stem
from rlstash.store.inputs import Blob
from rlstash.store.keep import Keep
from rlstash.store.last_save import LastSave
from rlstash.store.packing import Packer, Save
from rlstash.store.pins import deleted, protect, token
from rlstash.store.stored import StoredCheckpoint
from rlstash.store.thin_manifest import Cutter
from rlstash.threads import at_exit, spawn

log = logging.getLogger("rlstash")


class Snapshot(Protocol):
    @property
    def structure(self) -> object: ...  # or a function that gives it, which is called in the background
    @property
    def blobs(self) -> Sequence[Blob]: ...


class Notes(NamedTuple):
    """What a checkpoint says about itself."""

    metrics: dict[str, float]
    versions: dict[str, str]
    parent: str | None = None
    time: float | None = None  # now, unless it is a copy
    original: Head | None = None  # if it is a copy, which lacks the same parts


class State(Enum):
    """Where a `Writer` stands with its epoch. It begins as CLAIMED.

    State      Meaning
    ---------  ----------------------------------------------------------------------------------------------
    CLAIMED    The epoch has its claim, but no base that says which earlier checkpoints count.
    WRITING    The base is written, so saves may follow.
    FINISHED   The epoch's `done` file may exist.
    UNCERTAIN  A write may have landed, or may land yet. The next epoch's base will decide whether it counts.
    REPLACED   Another writer has claimed a later epoch. No state follows this one.

    From       To         When                                                              Thread
    ---------  ---------  ----------------------------------------------------------------  ----------
    CLAIMED    UNCERTAIN  `start` is about to write the base                                caller
    UNCERTAIN  WRITING    `start` has written it                                            caller
    WRITING    FINISHED   `finish` is about to write `done`                                 caller
    FINISHED   WRITING    `start` has deleted `done`                                        caller
    WRITING    UNCERTAIN  writing a manifest, or checking for a takeover after it, fails    background
    any        UNCERTAIN  `_renew` is about to claim the next epoch, to recover or go back  caller
    UNCERTAIN  CLAIMED    `_renew` has claimed it                                           caller
    any        REPLACED   the next epoch turns out to be another writer's                   either

    The two threads never overlap: the caller waits for the save in flight before it reads or changes the state.
    """

    CLAIMED = auto()
    WRITING = auto()
    FINISHED = auto()
    UNCERTAIN = auto()
    REPLACED = auto()


@dataclass
class _Epoch:
    """What starts anew with each claim."""

    number: int
    packer: Packer  # shares nothing with other epochs, but for the checkpoint that its base `reuses`
    next_claim_path: str | None  # in a folder: the file that a takeover would create
    base: Base | None = None
    saves: int = 0
    hints_apply: bool = False  # the rings are known to have been as the last commit has them, as their hints assume
    may_have_orphans: bool = False  # a save or a cleanup has not ended well, so the next save cleans up


class _Staged(NamedTuple):
    """A save that has been copied, on its way to the background."""

    manifest: ControlFile
    save: Save
    trees: dict[str, tuple[object, int]]  # each tree's structure, and the index of its first blob
    notes: Notes
    clean_up: bool


class Writer:
    """Claims an epoch when it is made. Then `reload` lists the run, and `start` says which checkpoints count.

    At most one save is in flight. `State` has the table of what may follow what.

    Args:
        cutter: carries out `keep.drop` on a state's structure.

    Attributes:
        history: the run's files, as far as the latest listings and this writer's own work show them.
        newest: the manifest that the next save follows.
        metric_history: the metrics of earlier steps, which each manifest carries on.
        unlock: lets another process of this host write. It also runs when the writer is freed.
    """

    def __init__(self, storage: Storage, keep: Keep | None, cutter: Cutter | None = None) -> None:
        self.storage = storage
        self.newest: ControlFile | None = None
        self.metric_history: metric_history.MetricHistory = {}
        self.unlock = weakref.finalize(self, storage.lock())
        self.unlock.atexit = False  # a save may still be in flight then
        self._keep = keep
        self._token = token()
        self._state = State.CLAIMED
        self._pending: Future[None] | None = None
        self._damage_reports: list[str] = []  # found in the background, for the caller's thread to warn of
        at_exit(in_flight.join_at_exit)
        try:
            self.history = History(storage)
            self._collector = Collector(self.history, cutter)
            self._check_control_folder()
            self._epoch = self._claim_first_free()
        except BaseException:
            self.unlock()
            raise

    @property
    def epoch(self) -> int:
        return self._epoch.number

    def reload(self) -> History:
        """Wait for the save in flight, and return the run as it now is."""
        self.wait()
        if self._state in (State.UNCERTAIN, State.REPLACED):
            self._renew()
        if self._state is not State.CLAIMED:  # a claim has just listed the run
            self.history.refresh()
        self._check_epoch()
        self._check_manifests()
        self._epoch.hints_apply = False  # the caller is about to restore
        self.release_staging()  # which takes memory of its own
        return self.history

    def start(self, latest_kept: ControlFile | None = None, *, resumed: StoredCheckpoint | None = None) -> None:
        """Be ready to save. What `reload` showed after `latest_kept` is set aside.

        Args:
            resumed: `latest_kept`, if it has just been restored. The next save reuses its chunks where that is safe.
        """
        if self._needs_new_epoch(latest_kept):
            self._renew()
        if self._state is State.CLAIMED:
            self._write_base(latest_kept, resumed)
        elif self._state is State.FINISHED:
            self.storage.delete(self._own_file("done").name, durable=True)
            self._enter(State.WRITING)

    def go_on_with_rings(self, rings: Iterable[tuple[Blob, bool]]) -> None:
        """Let the next save trust the hints of rings just resumed. Each says whether it surely is as it was read."""
        packer = self._epoch.packer
        if found := reuse.rings_as_saved(packer.last, rings):
            packer.last.replace_rings(found)
            packer.prepare_staging(sum(packer.last.blobs[path].size for path in found))
            self._epoch.hints_apply = True

    def rewind(self, latest_kept: ControlFile) -> None:
        """`start` from `latest_kept`, unless a cleanup is about to delete it. The claim serves as the pin."""
        if latest_kept != self.history.lineage[-1]:
            in_time = protect(self.storage, latest_kept, pin=self._renew)
            if not in_time or latest_kept not in self.history.lineage:
                raise deleted(self.storage, latest_kept)
        self.start(latest_kept)

    def save(
        self,
        step: int,
        trees: Mapping[str, Snapshot],
        notes: Notes,
        *,
        trust_hints: bool = True,
        on_copied: Callable[[], None] | None = None,
    ) -> None:
        """Copy the trees' blobs, and commit them in the background. Without `trust_hints`, rings are scanned.

        `on_copied` runs in between. Free the blobs there: to free a tensor gives up the interpreter's lock, and once
        the background has that, the caller waits to get it back.
        """
        self.wait()
        self.start()
        staged = self._stage(step, trees, notes, trust_hints)
        if on_copied is not None:
            on_copied()
        self._pending = spawn(lambda: self._commit(staged))
        in_flight.add(self._pending, self.storage.url)

    def _stage(self, step: int, trees: Mapping[str, Snapshot], notes: Notes, trust_hints: bool) -> _Staged:
        blobs: list[Blob] = []
        placed = {}
        for name, tree in trees.items():
            placed[name] = tree.structure, len(blobs)
            blobs += tree.blobs

        epoch = self._epoch
        if self.newest is None:  # each try at a first checkpoint is save 1, so that a later number proves a commit
            epoch.saves = 0
        epoch.saves += 1
        manifest = control_file((epoch.number, epoch.saves), "manifest", step)
        trust_hints = trust_hints and epoch.hints_apply
        clean_up = epoch.may_have_orphans
        # It counts as failed until its commit says otherwise.
        epoch.hints_apply = False
        epoch.may_have_orphans = True

        try:
            save = epoch.packer.stage(stem(manifest.id), blobs, trust_hints)  # it writes what staging cannot hold
        except BaseException as error:
            self._explain_unsaved(error, step)
            raise
        return _Staged(manifest, save, placed, notes, clean_up)

    def wait(self) -> None:
        """Wait for the save in flight, and raise its failure, once."""
        pending = self._pending
        if pending is not None:
            error = pending.exception()
            self._pending = None
            in_flight.forget(pending)
            if error is not None:
                raise error
        while self._damage_reports:
            warn(self._damage_reports.pop(0), DamageWarning)

    def join(self) -> None:
        """Wait for the save in flight, and leave its failure to `wait`."""
        pending = self._pending
        if pending is not None:
            pending.exception()

    def release_staging(self) -> None:
        """Give back the memory that saves reuse, once the one in flight is done with it."""
        slabs = self._epoch.packer.spare_slabs
        pending = self._pending
        if pending is None:
            slabs.clear()
        else:
            pending.add_done_callback(lambda _: slabs.clear())

    def check_takeover(self) -> None:
        """Raise `WriterConflict` for a takeover that shows at no cost. The commit checks properly."""
        path = self._epoch.next_claim_path
        if self._state is State.REPLACED or (path is not None and os.access(path, os.F_OK)):
            self._check_epoch()

    def finish(self) -> None:
        """Tell followers that nothing more comes."""
        self.reload()
        self.start()
        done = self._own_file("done")
        self._enter(State.FINISHED)
        self.storage.create(done.name, [encode(None)])
        # Late scores may have freed some checkpoints since the last save.
        self._clean_up(done, retain=self._epoch.saves > 0 and not self._epoch.may_have_orphans)

    # Epochs

    def _enter(self, state: State) -> None:
        if self._state is not State.REPLACED:
            self._state = state

    def _own_file(self, kind: str) -> ControlFile:
        return control_file((self._epoch.number, 0), kind)

    def _check_control_folder(self) -> None:
        """A claim comes before any pack, so packs without one mean that the history is lost."""
        if self.history.last_claim:
            return
        has_packs = any(PACK.fullmatch(name) for name in self.storage.list("packs"))
        if has_packs and not self.history.again().last_claim:
            raise CorruptCheckpoint(
                f"The run {self.storage.url!r} has data but has lost its control folder, so it will not restart from "
                "step 0. Restore it from a copy, or use a new location."
            )

    def _check_manifests(self) -> None:
        try:
            lost_manifests.check(self.history)
        except CorruptCheckpoint:
            self._check_epoch()  # the packs may be those of a writer that has taken over since the listing
            raise

    def _claim_first_free(self) -> _Epoch:
        number = self.history.last_claim + 1
        while (epoch := self._claim(number)) is None:
            number += 1
        return epoch

    def _claim(self, number: int) -> _Epoch | None:
        """Claim an epoch, and then list the run. Return None if another writer has that epoch."""
        try:
            self.storage.create(_claim_name(number), [encode(self._token)])
        except FileExistsError:
            if not self._owns(number):
                return None
        self.history.refresh()
        self.newest = self.history.lineage[-1] if self.history.lineage else None
        next_claim_path = None
        if isinstance(self.storage, Folder):
            next_claim_path = f"{self.storage.url}/{_claim_name(number + 1)}"
        return _Epoch(number, Packer(self.storage, self._keep.drop if self._keep else ()), next_claim_path)

    def _owns(self, number: int) -> bool:
        """Say whether an epoch's claim is this writer's own, from a try that seemed to fail."""
        try:
            return self.storage.read(_claim_name(number)) == encode(self._token)
        except FileNotFoundError:
            return False

    def _needs_new_epoch(self, latest_kept: ControlFile | None) -> bool:
        if self._state in (State.UNCERTAIN, State.REPLACED):
            return True
        if latest_kept is None or self._state is State.CLAIMED:
            return False
        if latest_kept != self.newest:  # the next save would build on the wrong one, even if that has been deleted
            return True
        # Only a base can set checkpoints aside, and each epoch has just one.
        return latest_kept != self.history.lineage[-1]

    def _renew(self) -> None:
        """Move on to the next epoch, or raise `WriterConflict` if another writer has."""
        if self._state is not State.REPLACED:
            self._enter(State.UNCERTAIN)
            epoch = self._claim(self._epoch.number + 1)
            if epoch is None:
                self._enter(State.REPLACED)
            else:
                self._epoch = epoch
                self._enter(State.CLAIMED)
        self._check_epoch()

    def _write_base(self, latest_kept: ControlFile | None, resumed: StoredCheckpoint | None) -> None:
        self._check_manifests()  # a base would make the loss look like a new run
        lineage = [each for each in self.history.lineage if latest_kept is None or each.id <= latest_kept.id]
        last_save_by_epoch = dict(each.id for each in lineage)
        base = Base(list(last_save_by_epoch.items()), self._keep)
        if resumed is not None and resumed.head.packs and reuse.is_safe(self.history, resumed.manifest, self.epoch):
            base.reuses = resumed.manifest.id
        file = self._own_file("base")
        self._check_epoch()
        self._enter(State.UNCERTAIN)  # if the write fails, the base may have landed or not
        self.storage.create(file.name, [encode(base, base.version())])
        self._epoch.base = base
        self.newest = lineage[-1] if lineage else None
        self._enter(State.WRITING)
        self._check_epoch()
        self._clean_up(file, retain=False)
        if resumed is not None and base.reuses is not None:
            self._reuse(resumed)

    def _reuse(self, resumed: StoredCheckpoint) -> None:
        """Decide on a listing made after the base, since an old writer's last file may have landed in between."""
        self.history.refresh()
        if reuse.is_safe(self.history, resumed.manifest, self.epoch):
            self._epoch.packer.go_on_from(reuse.as_last_save(resumed))

    def _check_epoch(self) -> None:
        """Raise `WriterConflict` if another writer has taken over."""
        if self._state is not State.REPLACED and self._has_successor():
            self._enter(State.REPLACED)
        if self._state is State.REPLACED:
            raise WriterConflict(
                f"Another writer has taken over {self.storage.url!r}, so this Run saves no more. Use the newer Run, "
                "or make a new one to take the run back."
            )

    def _has_successor(self) -> bool:
        following = self._epoch.number + 1
        if self.history.last_claim < following and not self.storage.exists(_claim_name(following)):
            return False
        # A `_renew` that failed midway may have left that claim.
        return not (self._state is State.UNCERTAIN and self._owns(following))

    def _raise_if_taken_over(self, error: BaseException) -> None:
        """A new writer deletes half-written files, which fails their writes. Report the takeover, not that failure."""
        if isinstance(error, StorageError):
            with suppress(StorageError):
                self._check_epoch()

    def _explain_unsaved(self, error: BaseException, step: int) -> None:
        self._raise_if_taken_over(error)
        error.add_note(f"Step {step} was not saved. Earlier checkpoints are unharmed.")

    # In the background

    def _commit(self, staged: _Staged) -> None:
        manifest = staged.manifest
        with ExitStack() as draft:
            try:
                trees = _built_trees(staged)
                contents = staged.save.write()
                # The disk works on a small state's packs meanwhile, and takes the manifest's bytes along with them.
                head = self._head(staged, contents)
                earlier = metric_history.before(self._inherited_metrics() | self.metric_history, head.step)
                body = Body(trees, staged.notes.versions, staged.notes.parent, contents, earlier)
                parts = encode_manifest(head, body)
                draft.enter_context(self.storage.writing_ahead(manifest.name, parts))
                last_save = staged.save.as_last_save(contents)
                staged.save.make_durable()
                self._check_epoch()  # as late as can be: a new writer deletes these packs as orphans
            except BaseException as error:
                staged.save.discard()
                self._explain_unsaved(error, manifest.number)
                raise
            self._create_manifest(manifest, parts)
        self.metric_history = earlier | {head.step: head.metrics}
        self._after_commit(staged, last_save)

    def _create_manifest(self, manifest: ControlFile, parts: list[bytes]) -> None:
        try:
            self.storage.create(manifest.name, parts)
            self._check_epoch()
        except BaseException as error:
            self._enter(State.UNCERTAIN)
            self._raise_if_taken_over(error)
            raise

    def _head(self, staged: _Staged, contents: Contents) -> Head:
        assert self._epoch.base is not None
        original = staged.notes.original
        return Head(
            id=staged.manifest.id,
            step=staged.manifest.number,
            time=time.time() if staged.notes.time is None else staged.notes.time,
            metrics=staged.notes.metrics,
            previous=self.newest.id if self.newest else None,
            base=self._epoch.base,
            packs=[pack.name for pack in contents.packs],
            new_bytes=sum(pack.size for pack in staged.save.written.values()),
            total_bytes=sum(blob.size for blob in contents.blobs),
            drop=original.drop if original else [],
            dropped=original.dropped if original else [],
        )

    def _inherited_metrics(self) -> metric_history.MetricHistory:
        """The newest checkpoint's metric history, for a writer that saves on top of it without having resumed it."""
        if self.newest is not None and self.newest.number not in self.metric_history:
            try:
                own = {self.newest.number: self.history.head(self.newest).metrics}
                return read_body(self.storage, self.newest.name).metric_history | own
            except (CorruptCheckpoint, StorageError, FileNotFoundError) as error:
                log.warning("Reports will lack the metrics of the checkpoints deleted so far. %s", error)
        return {}

    def _after_commit(self, staged: _Staged, last_save: LastSave) -> None:
        replaces_a_step = self.newest is not None and self.newest.number >= staged.manifest.number
        self.newest = staged.manifest
        self._epoch.packer.last = last_save
        self._epoch.hints_apply = True
        self._epoch.may_have_orphans = False
        for name in staged.save.damaged.values():
            self._damage_reports.append(
                f"{self.storage.url}/{name} is damaged, and so are the checkpoints that share it. What they shared is "
                "being written anew from the live state. `rlstash verify` lists the undamaged checkpoints."
            )
        if self._keep is not None or replaces_a_step or staged.clean_up:
            self._clean_up(staged.manifest, retain=True, thorough=self._keep is None or staged.clean_up)

    def _clean_up(self, written: ControlFile, retain: bool, thorough: bool = True) -> None:
        """Delete the files that nothing needs, and with `retain` the checkpoints that the Keep rule does not want."""
        try:
            done = self._collector.collect(self._epoch.number, written, retain=retain, thorough=thorough)
            self.metric_history |= done.metrics
            failures: Sequence[Exception] = done.failures
        except (Error, FileNotFoundError) as error:
            failures = [error]
        if failures:
            self._epoch.may_have_orphans = True
            log.warning("Could not clear old files; the next save tries again. %s", failures[0])


def _claim_name(epoch: int) -> str:
    return control_file((epoch, 0), "claim").name


def _built_trees(staged: _Staged) -> dict[str, Tree]:
    trees = {}
    for name, (structure, first_blob) in staged.trees.items():
        trees[name] = Tree(structure() if callable(structure) else structure, first_blob)
    return trees
