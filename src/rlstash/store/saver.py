"""One process's saves: each is copied while the caller waits, and written in the background."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from rlstash.errors import DamageWarning, warn
from rlstash.storage import Storage
from rlstash.store import in_flight, reuse
from rlstash.store.format import PUBLISHED, Body, Head, Tree
from rlstash.store.history import ControlFile, History
from rlstash.store.inputs import Blob
from rlstash.store.last_save import LastSave
from rlstash.store.metric_history import MetricHistory
from rlstash.store.outgoing import Outgoing, Partners
from rlstash.store.packing import Packer
from rlstash.store.stored import StoredCheckpoint
from rlstash.threads import at_exit, spawn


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
    counts: Mapping[str, int] = {}  # of how many values a metric is the mean, if of several


class Staged(NamedTuple):
    """A save that has been copied, on its way to the background."""

    save: Outgoing
    trees: dict[str, tuple[object, int]]  # each tree's structure, and the index of its first blob
    notes: Notes

    def write(self) -> Body:
        """Start on the packs. Call `save.make_durable` before anything names them."""
        trees = {}
        for name, (structure, first_blob) in self.trees.items():
            trees[name] = Tree(structure() if callable(structure) else structure, first_blob)
        return Body(trees, self.notes.versions, self.notes.parent, self.save.write(), {})


class Saver(ABC):
    """What a process that writes a run alone has in common with one rank of several. At most one save is in flight."""

    def __init__(self, storage: Storage, packer: Packer) -> None:
        self.storage = storage
        self._packer = packer  # shares nothing with other epochs, but for the checkpoint that its base `reuses`
        self._hints_apply = False  # the rings are known to have been as the last commit has them, as their hints assume
        self._pending: Future[None] | None = None
        self._damage_reports: list[str] = []  # found in the background, for the caller's thread to warn of
        at_exit(in_flight.join_at_exit)

    @property
    @abstractmethod
    def newest(self) -> ControlFile | None:
        """The manifest that the next save follows."""

    @abstractmethod
    def reload(self) -> History:
        """Wait for the save in flight, and return the run as it now is."""

    @abstractmethod
    def start(self, latest_kept: ControlFile | None = None, *, resumed: StoredCheckpoint | None = None) -> None:
        """Be ready to save. What `reload` showed after `latest_kept` is set aside.

        Args:
            resumed: `latest_kept`, if it has just been restored. The next save reuses its chunks where that is safe.
        """

    @abstractmethod
    def rewind(self, latest_kept: ControlFile) -> None:
        """`start` from `latest_kept`, unless a cleanup is about to delete it."""

    @abstractmethod
    def go_on_with_metrics(self, earlier: MetricHistory) -> None:
        """Have the next manifests carry on this metric history."""

    @abstractmethod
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

    @abstractmethod
    def check_takeover(self) -> None:
        """Raise `WriterConflict` for a takeover that shows at no cost. The commit checks properly."""

    @abstractmethod
    def finish(self) -> None:
        """Tell followers that nothing more comes."""

    @abstractmethod
    def unlock(self) -> None:
        """Let another process of this host write."""

    def go_on_with_rings(self, rings: Iterable[tuple[Blob, bool]]) -> None:
        """Let the next save trust the hints of rings just resumed. Each says whether it surely is as it was read."""
        packer = self._packer
        if found := reuse.rings_as_saved(packer.last, rings):
            packer.last.replace_rings(found)
            packer.prepare_staging(sum(packer.last.blobs[path].size for path in found))
            self._hints_apply = True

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
        slabs = self._packer.spare_slabs
        pending = self._pending
        if pending is None:
            slabs.clear()
        else:
            pending.add_done_callback(lambda _: slabs.clear())

    def _come_to_rest(self) -> None:
        """The state may be restored next, which takes memory of its own."""
        self.wait()
        self._hints_apply = False
        self.release_staging()

    def _start_anew(self) -> None:
        """Have the next save build on no earlier one."""
        self._packer = self._packer.successor()
        self._hints_apply = False

    def _stage(
        self,
        trees: Mapping[str, Snapshot],
        notes: Notes,
        trust_hints: bool,
        name_pack: Callable[[int], str],
        partners: Partners | None = None,
    ) -> Staged:
        """It writes what staging cannot hold."""
        blobs: list[Blob] = []
        placed = {}
        for name, tree in trees.items():
            placed[name] = tree.structure, len(blobs)
            blobs += tree.blobs
        trust_hints = trust_hints and self._hints_apply
        self._hints_apply = False  # it counts as failed until its commit says otherwise
        save = self._packer.stage(name_pack, blobs, trust_hints, partners, as_patches=PUBLISHED in notes.versions)
        return Staged(save, placed, notes)

    def _in_background(self, commit: Callable[[], None]) -> None:
        self._pending = spawn(commit)
        in_flight.add(self._pending, self.storage.url)

    def _build_on(self, committed: Outgoing, last_save: LastSave) -> None:
        self._packer.last = last_save
        self._hints_apply = True
        for name in committed.damaged.values():
            self._damage_reports.append(
                f"{self.storage.url}/{name} is damaged, and so are the checkpoints that share it. What they shared is "
                "being written anew from the live state. `rlstash verify` lists the undamaged checkpoints."
            )
