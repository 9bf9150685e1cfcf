"""A writer's part in a run's history: it claims an epoch, creates manifests, and deletes old files after them."""

import logging
import os
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from rlstash.errors import CorruptCheckpoint, Error, StorageError, WriterConflict
from rlstash.storage import Folder, Storage
from rlstash.store import lost_manifests, metric_history, reuse
from rlstash.store.collection import Collector
from rlstash.store.format import Base, Body, Head, encode, encode_manifest, read_body
from rlstash.store.history import PACK, ControlFile, History, control_file, stem
from rlstash.store.keep import Keep
from rlstash.store.pins import deleted, protect, token
from rlstash.store.saver import Notes
from rlstash.store.stored import StoredCheckpoint
from rlstash.store.thin_manifest import Cutter

log = logging.getLogger("rlstash")


class State(Enum):
    """Where a writer stands with its epoch. It begins as CLAIMED.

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
    next_claim_path: str | None  # in a folder: the file that a takeover would create
    base: Base | None = None
    saves: int = 0
    may_have_orphans: bool = False  # a save or a cleanup has not ended well, so the next save cleans up
    had_orphans: bool = False  # when the save in flight began
    replaced_a_step: bool = False  # the last commit has the step of the one before, or a lower one


class Draft(NamedTuple):
    """A manifest that has yet to be created."""

    file: ControlFile
    frames: list[bytes]
    metric_history: metric_history.MetricHistory  # with its own metrics


class Epochs:
    """Claims an epoch when it is made. Then `reload` lists the run, and `start` says which checkpoints count.

    A save goes through `begin_save`, `draft`, `check_epoch`, `commit` and `clean_up_after`, and only one is under way
    at a time. `State` has the table of what may follow what.

    Args:
        cutter: carries out `keep.drop` on a state's structure.

    Attributes:
        history: the run's files, as far as the latest listings and this writer's own work show them.
        newest: the manifest that the next save follows.
        metric_history: the metrics of earlier steps, which each manifest carries on.
        unlock: lets another process of this host write. It also runs when this is freed.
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
        """Return the run as it now is."""
        if self._state in (State.UNCERTAIN, State.REPLACED):
            self._renew()
        if self._state is not State.CLAIMED:  # a claim has just listed the run
            self.history.refresh()
        self.check_epoch()
        self._check_manifests()
        return self.history

    def start(self, latest_kept: ControlFile | None = None, resumed: StoredCheckpoint | None = None) -> bool:
        """Be ready to save. What `reload` showed after `latest_kept` is set aside.

        Args:
            resumed: `latest_kept`, if it has just been restored.

        Return whether a new epoch has begun, whose first save may use the packs of `resumed`.
        """
        if self._needs_new_epoch(latest_kept):
            self._renew()
        if self._state is State.CLAIMED:
            return self._write_base(latest_kept, resumed)
        if self._state is State.FINISHED:
            self.storage.delete(self._own_file("done").name, durable=True)
            self._enter(State.WRITING)
        return False

    def rewind(self, latest_kept: ControlFile) -> None:
        """`start` from `latest_kept`, unless a cleanup is about to delete it. The claim serves as the pin."""
        if latest_kept != self.history.lineage[-1]:
            in_time = protect(self.storage, latest_kept, pin=self._renew)
            if not in_time or latest_kept not in self.history.lineage:
                raise deleted(self.storage, latest_kept)
        self.start(latest_kept)

    def check_takeover(self) -> None:
        """Raise `WriterConflict` for a takeover that shows at no cost. The commit checks properly."""
        path = self._epoch.next_claim_path
        if self._state is State.REPLACED or (path is not None and os.access(path, os.F_OK)):
            self.check_epoch()

    def finish(self) -> None:
        """Tell followers that nothing more comes."""
        self.reload()
        self.start()
        done = self._own_file("done")
        self._enter(State.FINISHED)
        self.storage.create(done.name, [encode(None)])
        # Late scores may have freed some checkpoints since the last save.
        self._clean_up(done, retain=self._epoch.saves > 0 and not self._epoch.may_have_orphans)

    # A save

    def begin_save(self, step: int) -> ControlFile:
        """Return the manifest that it is to have."""
        self.start()
        epoch = self._epoch
        if self.newest is None:  # each try at a first checkpoint is save 1, so that a later number proves a commit
            epoch.saves = 0
        epoch.saves += 1
        epoch.had_orphans = epoch.may_have_orphans
        epoch.may_have_orphans = True  # it counts as failed until its commit says otherwise
        return control_file((epoch.number, epoch.saves), "manifest", step)

    def draft(self, manifest: ControlFile, notes: Notes, bodies: list[Body], new_bytes: int) -> Draft:
        """`bodies` has one for each rank, and `new_bytes` counts the packs that this save wrote."""
        assert self._epoch.base is not None
        head = Head(
            id=manifest.id,
            step=manifest.number,
            time=time.time() if notes.time is None else notes.time,
            metrics=notes.metrics,
            previous=self.newest.id if self.newest else None,
            base=self._epoch.base,
            packs=list(dict.fromkeys(pack.name for body in bodies for pack in body.contents.packs)),
            new_bytes=new_bytes,
            total_bytes=sum(blob.size for body in bodies for blob in body.contents.blobs),
            drop=notes.original.drop if notes.original else [],
            dropped=notes.original.dropped if notes.original else [],
            ranks=len(bodies),
        )
        earlier = metric_history.before(self._inherited_metrics() | self.metric_history, head.step)
        frames = encode_manifest(head, replace(bodies[0], metric_history=earlier), *bodies[1:])
        return Draft(manifest, frames, earlier | {head.step: head.metrics})

    def check_epoch(self) -> None:
        """Raise `WriterConflict` if another writer has taken over."""
        if self._state is not State.REPLACED and self._has_successor():
            self._enter(State.REPLACED)
        if self._state is State.REPLACED:
            raise WriterConflict(
                f"Another writer has taken over {self.storage.url!r}, so this Run saves no more. Use the newer Run, "
                "or make a new one to take the run back."
            )

    def commit(self, draft: Draft) -> None:
        """Create the manifest. Its packs must be durable. If this raises, it may have been committed or not."""
        try:
            self.storage.create(draft.file.name, draft.frames)
            self.check_epoch()
        except BaseException as error:
            self._enter(State.UNCERTAIN)
            self._raise_if_taken_over(error)
            raise
        self.metric_history = draft.metric_history
        self._epoch.replaced_a_step = self.newest is not None and self.newest.number >= draft.file.number
        self._epoch.may_have_orphans = False
        self.newest = draft.file

    def clean_up_after(self, manifest: ControlFile) -> None:
        epoch = self._epoch
        if self._keep is not None or epoch.replaced_a_step or epoch.had_orphans:
            self._clean_up(manifest, retain=True, thorough=self._keep is None or epoch.had_orphans)

    def discard_packs(self, manifest: ControlFile) -> None:
        """Free the space of a failed save, whichever rank wrote it, unless it may have been committed after all."""
        if self._state is State.WRITING and self.newest != manifest:
            with suppress(StorageError):  # collection tries again
                for name in self.storage.list_within("packs", [(stem(manifest.id), f"{stem(manifest.id)}.")]):
                    self.storage.delete(f"packs/{name}")

    def explain_unsaved(self, error: BaseException, step: int) -> None:
        """Call it with the error of a save that has not come as far as `commit`."""
        self._raise_if_taken_over(error)
        error.add_note(f"Step {step} was not saved. Earlier checkpoints are unharmed.")

    def _inherited_metrics(self) -> metric_history.MetricHistory:
        """The newest checkpoint's metric history, for a writer that saves on top of it without having resumed it."""
        if self.newest is not None and self.newest.number not in self.metric_history:
            try:
                own = {self.newest.number: self.history.head(self.newest).metrics}
                return read_body(self.storage, self.newest.name).metric_history | own
            except (CorruptCheckpoint, StorageError, FileNotFoundError) as error:
                log.warning("Reports will lack the metrics of the checkpoints deleted so far. %s", error)
        return {}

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

    # From one epoch to the next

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
            self.check_epoch()  # the packs may be those of a writer that has taken over since the listing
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
        return _Epoch(number, next_claim_path)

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
        self.check_epoch()

    def _write_base(self, latest_kept: ControlFile | None, resumed: StoredCheckpoint | None) -> bool:
        """Return whether the epoch may use the packs of `resumed`."""
        self._check_manifests()  # a base would make the loss look like a new run
        lineage = [each for each in self.history.lineage if latest_kept is None or each.id <= latest_kept.id]
        last_save_by_epoch = dict(each.id for each in lineage)
        base = Base(list(last_save_by_epoch.items()), self._keep)
        if resumed is not None and resumed.head.packs and reuse.is_safe(self.history, resumed.manifest, self.epoch):
            base.reuses = resumed.manifest.id
        file = self._own_file("base")
        self.check_epoch()
        self._enter(State.UNCERTAIN)  # if the write fails, the base may have landed or not
        self.storage.create(file.name, [encode(base, base.version())])
        self._epoch.base = base
        self.newest = lineage[-1] if lineage else None
        self._enter(State.WRITING)
        self.check_epoch()
        self._clean_up(file, retain=False)
        if resumed is None or base.reuses is None:
            return False
        self.history.refresh()  # an old writer's last file may have landed just before the base
        return reuse.is_safe(self.history, resumed.manifest, self.epoch)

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
                self.check_epoch()


def _claim_name(epoch: int) -> str:
    return control_file((epoch, 0), "claim").name
