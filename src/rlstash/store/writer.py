"""A run's one writer: it claims an epoch, commits saves in the background, and collects after them."""

import logging
import os
import time
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple, Protocol

from rlstash.errors import CorruptCheckpoint, DamageWarning, Error, StorageError, WriterConflict, warn
from rlstash.storage import Folder, Storage
from rlstash.store import metric_history
from rlstash.store.changes import Blob
from rlstash.store.collection import PACK, collect
from rlstash.store.format import Base, Body, Head, Tree, encode, encode_manifest, read_body
from rlstash.store.history import ControlFile, History, control_file, stem
from rlstash.store.keep import Keep
from rlstash.store.packing import Packer, Save
from rlstash.store.pins import deleted, protect, token
from rlstash.threads import at_exit, spawn

log = logging.getLogger("rlstash")
Placed = dict[str, tuple[object, int]]  # each tree's structure, and its first blob

_unreported: set[Future[None]] = set()  # saves in flight, and failures that nobody has been told of
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unreported.clear)


def join_all() -> None:
    """Wait for every save of this process, and log the failures: it is about to end."""
    for future in list(_unreported):
        if (error := future.exception()) is not None:
            log.error("A checkpoint was not saved.", exc_info=error)
        _unreported.discard(future)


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


class Writer:
    """Claim, then list, then `start`. At most one save is in flight."""

    def __init__(self, storage: Storage, keep: Keep | None) -> None:
        self.storage, self._keep = storage, keep
        self.unlock = weakref.finalize(self, storage.lock())
        self.unlock.atexit = False  # a save may still be in flight then
        at_exit(join_all)
        self._pending: Future[None] | None = None
        self._notices: list[str] = []
        self.metric_history: metric_history.MetricHistory = {}
        self._lost, self._token = False, token()
        try:
            self.history = History(storage)
            # A claim comes before any pack, so packs without one are not litter: the history is lost.
            orphans = not self.history.last_claim and any(map(PACK.fullmatch, storage.list("packs")))
            if orphans and not self.history.again().last_claim:
                raise CorruptCheckpoint(
                    f"The run {storage.url!r} has data but has lost its control folder, so it is not started afresh. "
                    "Restore it from a copy, or use a new location."
                )
            epoch = self.history.last_claim + 1
            while not self._claim(epoch):
                epoch += 1
        except BaseException:
            self.unlock()
            raise

    def _claim(self, epoch: int) -> bool:
        try:
            self.storage.create(control_file((epoch, 0), "claim").name, [encode(self._token)])
        except FileExistsError:
            if not self._owns(epoch):
                return False
        self.history = self.history.again()
        self.newest: ControlFile | None = self.history.lineage[-1] if self.history.lineage else None
        self.epoch, self._sequence = epoch, 0
        local = isinstance(self.storage, Folder)
        self._successor = f"{self.storage.url}/{control_file((epoch + 1, 0), 'claim').name}" if local else None
        self._base: Base | None = None
        self._packer = Packer(self.storage)  # shares nothing with other epochs, so no old writer can delete from it
        self._trust_hints = self._untidy = self._finished = self._spent = False
        return True

    def _owns(self, epoch: int) -> bool:
        """Say whether the claim is this writer's own, from a try that seemed to fail."""
        try:
            return self.storage.read(control_file((epoch, 0), "claim").name) == encode(self._token)
        except FileNotFoundError:
            return False

    def _renew(self) -> None:
        """Move on to the next epoch, unless another writer has."""
        self._spent = True
        self._lost = self._lost or not self._claim(self.epoch + 1)
        self._check_epoch()

    def reload(self) -> History:
        """Wait for the save in flight, and return the run as it now is."""
        self.wait()
        if self._spent:
            self._renew()
        if self._base is not None:
            self.history = self.history.again()
        self._check_epoch()
        self._trust_hints = False  # the caller is about to restore
        return self.history

    def start(self, last: ControlFile | None = None) -> None:
        """Be ready to save. What `reload` showed after `last` is set aside."""
        if self._lost or self._spent or (self._base is not None and last and last != self.history.lineage[-1]):
            self._renew()
        if self._base is None:
            lineage = [each for each in self.history.lineage if last is None or each.id <= last.id]
            base = Base(list(dict(each.id for each in lineage).items()), self._keep)
            written = control_file((self.epoch, 0), "base")
            self._check_epoch()
            self._spent = True  # if this fails, the base may have landed or not
            self.storage.create(written.name, [encode(base)])
            self._base, self._spent, self.newest = base, False, lineage[-1] if lineage else None
            self._check_epoch()
            self._collect(written, retain=False)
        if self._finished:
            self.storage.delete(control_file((self.epoch, 0), "done").name, durable=True)
            self._finished = False

    def rewind(self, last: ControlFile) -> None:
        """`start` from `last`, unless a collector is about to take it. The claim serves as the pin."""
        if last != self.history.lineage[-1]:
            in_time = protect(self.history, last, pin=self._renew)
            if not in_time or last not in self.history.lineage:
                raise deleted(self.storage, last)
        self.start(last)

    def save(self, step: int, trees: Mapping[str, Snapshot], notes: Notes, *, scan: bool = False) -> None:
        """Copy the trees' blobs, and commit them in the background. `scan` ignores ring hints."""
        self.wait()
        self.start()
        blobs: list[Blob] = []
        placed = {}
        for name, tree in trees.items():
            placed[name] = tree.structure, len(blobs)
            blobs += tree.blobs
        self._sequence += 1
        id = self.epoch, self._sequence
        trust, self._trust_hints = self._trust_hints and not scan, False
        untidy, self._untidy = self._untidy, True
        save = self._packer.stage(stem(id), blobs, trust)
        self._pending = spawn(lambda: self._commit(control_file(id, "manifest", step), save, placed, notes, untidy))
        _unreported.add(self._pending)
        self._pending.add_done_callback(lambda future: None if future.exception() else _unreported.discard(future))

    def wait(self, block: bool = True) -> None:
        """Raise the failure of the save in flight, once."""
        pending = self._pending
        if pending is not None and (block or pending.done()):
            error = pending.exception()
            self._pending = None
            _unreported.discard(pending)
            if error is not None:
                raise error
        while self._notices:
            warn(self._notices.pop(0), DamageWarning)

    def check_takeover(self) -> None:
        """Raise `WriterConflict` for a takeover that shows at no cost. The commit checks properly."""
        if self._lost or (self._successor and os.access(self._successor, os.F_OK)):
            self._check_epoch()

    def join(self) -> None:
        """Wait for the save in flight, and leave its failure to `wait`."""
        if (pending := self._pending) is not None:
            pending.exception()

    def finish(self) -> None:
        self.reload()
        self.start()
        done, self._finished = control_file((self.epoch, 0), "done"), True
        self.storage.create(done.name, [encode(None)])
        self._collect(done, retain=self._sequence > 0 and not self._untidy)  # late scores may have freed some

    def _commit(self, manifest: ControlFile, save: Save, placed: Placed, notes: Notes, untidy: bool) -> None:
        assert self._base is not None
        try:
            trees = {name: Tree(tree() if callable(tree) else tree, first) for name, (tree, first) in placed.items()}
            contents = save.write()
            self._check_epoch()  # as late as can be: a successor takes these packs for litter
            head = Head(
                id=manifest.id,
                step=manifest.number,
                time=time.time() if notes.time is None else notes.time,
                metrics=notes.metrics,
                previous=self.newest.id if self.newest else None,
                base=self._base,
                packs=[pack.name for pack in contents.packs],
                new_bytes=sum(pack.size for pack in save.written.values()),
                total_bytes=sum(blob.size for blob in contents.blobs),
            )
            earlier = metric_history.before(self._inherited_metrics() | self.metric_history, head.step)
            parts = encode_manifest(head, Body(trees, notes.versions, notes.parent, contents, earlier))
        except BaseException as error:
            save.discard()
            self._blame_takeover(error)
            error.add_note(f"Step {manifest.number} was not saved. Earlier checkpoints are unharmed.")
            raise
        try:
            self.storage.create(manifest.name, parts)
            self._check_epoch()
        except BaseException as error:
            self._spent = True  # it may have landed, or land yet: the next epoch's base settles whether it counts
            self._blame_takeover(error)
            raise
        replacing = self.newest is not None and self.newest.number >= manifest.number
        self.newest, self.metric_history = manifest, earlier | {head.step: head.metrics}
        self._packer.remember(save, contents)
        self._trust_hints, self._untidy = True, False
        self._notices += [
            f"{self.storage.url}/{name} is damaged, and so are the checkpoints that share it. What they shared is "
            "being written anew from the live state. `rlstash verify` lists the sound checkpoints."
            for name in save.damaged.values()
        ]
        if self._keep is not None or replacing or untidy:
            self._collect(manifest, retain=True)

    def _inherited_metrics(self) -> metric_history.MetricHistory:
        """The newest checkpoint's metric history, for a writer that saves on top of it without having resumed it."""
        if self.newest is not None and self.newest.number not in self.metric_history:
            try:
                own = {self.newest.number: self.history.head(self.newest).metrics}
                return read_body(self.storage, self.newest.name).metric_history | own
            except (CorruptCheckpoint, StorageError, FileNotFoundError) as error:
                log.warning("Reports will lack the metrics of the checkpoints collected so far. %s", error)
        return {}

    def _collect(self, written: ControlFile, retain: bool) -> None:
        try:
            self.history = self.history.again()
            done = collect(self.history, self.epoch, written, retain=retain)
            self.metric_history |= done.metrics
            failures: Sequence[Exception] = done.failures
        except (Error, FileNotFoundError) as error:
            failures = [error]
        if failures:
            self._untidy = True
            log.warning("Could not clear old files; the next save tries again. %s", failures[0])

    def _blame_takeover(self, error: BaseException) -> None:
        """A write fails when a successor clears its half-written file, and then the takeover is the news."""
        if isinstance(error, StorageError):
            with suppress(StorageError):
                self._check_epoch()

    def _check_epoch(self) -> None:
        successor = control_file((self.epoch + 1, 0), "claim")
        if not self._lost and (self.history.last_claim > self.epoch or self.storage.exists(successor.name)):
            self._lost = not (self._spent and self._owns(self.epoch + 1))
        if self._lost:
            raise WriterConflict(
                f"Another writer has taken over {self.storage.url!r}, so this Run saves no more. Use the newer Run, "
                "or make a new one to take the run back."
            )
