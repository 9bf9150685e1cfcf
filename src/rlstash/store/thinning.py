"""The first half of dropping a checkpoint's parts: writing its thin manifest.

That counts only once the manifest before it is gone. So the second half is a deletion like any other, which
collection.py does under a delete marker, and which a tag or a hold prevents in the same way.
"""

from contextlib import suppress
from functools import partial

from rlstash.errors import CorruptCheckpoint, StorageError
from rlstash.store import thin_manifest
from rlstash.store.format import Head
from rlstash.store.history import THINNING, ControlFile, History, control_file, thinner
from rlstash.store.pins import protect, token
from rlstash.store.thin_manifest import Cutter
from rlstash.store.verify import verify

PER_SAVE = 32  # checkpoints, so that a long backlog does not hold up the next save


class Thinner:
    """Writes thin manifests for one collection.

    Attributes:
        ready: each manifest whose successor is durable, with that one's head.
        new_bytes: the size of those that it wrote, or in a dry run would write.
        failures: why some are not ready.
    """

    def __init__(self, history: History, cutter: Cutter, dry_run: bool) -> None:
        self.ready: dict[ControlFile, Head] = {}
        self.new_bytes = 0
        self.failures: list[StorageError] = []
        self._history = history
        self._storage = history.storage
        self._cutter = cutter
        self._dry_run = dry_run

    def prepare(self, manifest: ControlFile) -> None:
        """One that fails stays whole, and the collection goes on: on a full disk, its deletions are what helps."""
        try:
            if thinner(manifest) in self._history.pinned("manifest", manifest.id):
                self._adopt(manifest)
            else:
                self._write(manifest)
        except StorageError as error:
            self.failures.append(error)
        except (CorruptCheckpoint, FileNotFoundError):
            pass  # `verify` reports it, or another collector was quicker

    def _write(self, manifest: ControlFile) -> None:
        thin = thin_manifest.make(self._history, manifest, self._cutter)
        try:
            if not self._dry_run and not self._create(manifest, thin):
                return
        except FileExistsError:
            self._adopt(manifest)
            return
        self.new_bytes += sum(map(len, thin.parts))
        self.ready[manifest] = thin.head

    def _create(self, manifest: ControlFile, thin: thin_manifest.ThinManifest) -> bool:
        """Pin, then look: a thin manifest that landed after its checkpoint's deletion would bring it back, damaged."""
        storage = self._storage
        pin = control_file(manifest.id, THINNING, token())
        next_claim = control_file((self._history.last_claim + 1, 0), "claim")  # that writer may have another rule
        may_land_yet = False
        try:
            is_pinned = protect(storage, manifest, partial(storage.create, pin.name, [], durable=False), patience=0)
            if not is_pinned or storage.exists(next_claim.name):
                return False
            try:
                storage.create(thin.file.name, thin.parts)
            except StorageError:
                may_land_yet = True  # so the pin stays until it lapses
                raise
            return True
        finally:
            if not may_land_yet:
                with suppress(StorageError):  # it lapses
                    storage.delete(pin.name)

    def _adopt(self, manifest: ControlFile) -> None:
        """Take up one that another collector wrote. It may have lain there long, and its folder may be unsynced."""
        thin = thinner(manifest)
        if any(finding.file == thin.name for finding in verify(self._history, [thin])):
            raise StorageError(
                f"{self._storage.url}/{thin.name} is damaged, so its step stays whole. Delete that file."
            )
        head = self._history.head(thin)
        if not self._dry_run:
            self._storage.delete(control_file(thin.id, THINNING, 0).name, durable=True)  # syncs the folder
        self.ready[manifest] = head
