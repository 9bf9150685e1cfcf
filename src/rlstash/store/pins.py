"""What readers add to a run: late scores, tags, holds and cursors.

A reader writes its pin, then looks for a delete marker, then for the manifest. A collector writes its marker, then
looks for pins. So at least one of them sees the other. `protect` is the reader's half.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from rlstash.errors import CheckpointNotFound, StorageError, warn
from rlstash.storage import Storage
from rlstash.store.format import Id, encode
from rlstash.store.history import DELETE_MARKER, ControlFile, History, control_file, key
from rlstash.store.races import StaleListing

HOLD_SECONDS = 600  # how long a hold outlives its last renewal
CURSOR_SECONDS = 3600
RENEW_SECONDS = 60
_PATIENCE_SECONDS = 5
BRIEF_PATIENCE_SECONDS = 0.5  # for a reader, who loses nothing stored by giving up early


def token() -> str:
    return os.urandom(8).hex()


def protect(
    storage: Storage, manifest: ControlFile, pin: Callable[[], object], patience: float = _PATIENCE_SECONDS
) -> bool:
    """Call `pin`, and then say whether that was in time to keep the checkpoint from being deleted.

    If a collector has marked it, this waits `patience` seconds for the collector to decide.
    """
    pin()
    deadline = time.monotonic() + patience
    while (own := History.of_one(storage, manifest.id)).pinned(DELETE_MARKER, manifest.id):
        if manifest.id not in own.manifests or time.monotonic() >= deadline:
            return False
        time.sleep(0.02)
    return storage.exists(manifest.name)


def deleted(storage: Storage, manifest: ControlFile) -> CheckpointNotFound:
    return CheckpointNotFound(
        f"{storage.url}@{manifest.number} was deleted by the run's Keep rule. To protect a checkpoint while you use "
        "it, get it from rlstash.follow, or tag it."
    )


def _marked(storage: Storage, manifest: ControlFile) -> CheckpointNotFound:
    return CheckpointNotFound(
        f"The run's Keep rule has begun to delete {storage.url}@{manifest.number}, or to drop its parts. If that "
        f"process was killed, wait {HOLD_SECONDS // 60} minutes, run `rlstash gc`, and try again."
    )


@contextmanager
def holding(history: History, manifests: list[ControlFile]) -> Iterator[None]:
    """Hold checkpoints while they are read, or raise `StaleListing` if that comes too late for the last of them.

    Without write access nothing is held, which seldom matters. A finished run needs no holds.
    """
    with ExitStack() as leases:

        def hold_all() -> None:
            for manifest in reversed(manifests):
                lease = Lease(history.storage, None, quiet=True)
                leases.callback(lease.close)
                lease.move(manifest.id)

        if manifests and (history.is_excerpt or not history.finished):
            in_time = protect(history.storage, manifests[-1], hold_all, BRIEF_PATIENCE_SECONDS)
            if not in_time and not history.storage.exists(manifests[-1].name):  # else its collector was killed
                raise StaleListing
        yield


def add_score(storage: Storage, manifest: ControlFile, metrics: dict[str, float]) -> None:
    earlier = History.of_one(storage, manifest.id).pinned("score", manifest.id)
    _add_numbered(storage, manifest, "score", (), metrics, earlier)


def add_tag(storage: Storage, manifest: ControlFile, name: str) -> None:
    def add(history: History) -> ControlFile:
        return _add_numbered(storage, manifest, "tag", (key(name),), name, _tags_named(history, name))

    history = History(storage)
    # One that landed just after a takeover may have lost its packs, and must not draw the name from a whole one.
    if manifest not in history.lineage and _lacks_packs(history, manifest):
        raise deleted(storage, manifest)
    new = add(history)
    history.refresh()
    if history.tags.get(key(name)) != new:  # the first listing missed a tag with a higher number
        new = add(history)
    for old in _tags_named(history, name):
        if (old.number, old.id) < (new.number, new.id):
            storage.delete(old.name, durable=True)


def _tags_named(history: History, name: str) -> list[ControlFile]:
    return [tag for tag in history.files["tag"] if tag.key == key(name)]


def _lacks_packs(history: History, manifest: ControlFile) -> bool:
    head = history.head_or_none(manifest)
    return head is not None and not all(map(history.storage.exists, head.packs))


def _add_numbered(
    storage: Storage, manifest: ControlFile, kind: str, fields: tuple[str, ...], value: Any, earlier: list[ControlFile]
) -> ControlFile:
    """Write a score or a tag, numbered so that it overrides the `earlier` ones."""
    if not storage.exists(manifest.name):
        raise deleted(storage, manifest)
    number = 1 + max((each.number for each in earlier), default=0)
    while True:
        pin = control_file(manifest.id, kind, *fields, number)
        try:
            in_time = protect(storage, manifest, partial(storage.create, pin.name, [encode(value)]))
            break
        except FileExistsError:
            number += 1
    if not in_time:
        with suppress(StorageError):  # collection clears it too
            storage.delete(pin.name)
        raise _marked(storage, manifest) if storage.exists(manifest.name) else deleted(storage, manifest)
    return pin


class Lease:
    """A pin that lapses unless its follower renews it: a cursor if it has a name, and otherwise a hold.

    Without write access it pins nothing, and warns of that once unless it is `quiet`.
    """

    def __init__(self, storage: Storage, name: str | None, quiet: bool = False) -> None:
        self._storage = storage
        self._name = name
        self._quiet = quiet
        self._files: list[ControlFile] = []
        self._id: Id | None = None
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._closed = threading.Event()
        threading.Thread(target=self._keep_renewing, name="rlstash-lease", daemon=True).start()

    def adopt(self, files: list[ControlFile]) -> None:
        """Take over what an earlier follower of this name left."""
        self._files = files

    def move(self, id: Id) -> None:
        """Pin `id`. A hold on another checkpoint stays until `keep_only`."""
        with self._lock:
            self._id = id
            self.renew()

    def renew(self) -> None:
        with self._lock:
            if self._id is None or self._closed.is_set():
                return
            if self._name is None:
                pin = control_file(self._id, "hold", token())
                replaced = [each for each in self._files if each.id == self._id]
            else:
                pin = control_file(self._id, "cursor", key(self._name), token())
                replaced = self._files
            if self._create(pin):
                # A listing in progress could miss both a new file and the one it replaces, so one spare stays.
                self._delete(replaced[:-1])
                self._files.append(pin)

    def keep_only(self, id: Id) -> None:
        """Let go of the holds on other checkpoints."""
        with self._lock:
            self._delete([each for each in self._files if each.id != id])
            self._id = id if self._files or self._id == id else None

    def release(self) -> None:
        with self._lock:
            self._delete(self._files)
            self._id = None

    def close(self) -> None:
        """Stop renewing. A hold goes at once; a cursor stays, to be taken up again."""
        if self._pid == os.getpid():
            self._closed.set()
            if self._name is None:
                self.release()

    def _keep_renewing(self) -> None:
        while not self._closed.wait(RENEW_SECONDS):
            self.renew()

    def _create(self, pin: ControlFile) -> bool:
        try:
            self._storage.create(pin.name, [], durable=self._name is not None)
        except StorageError as error:
            if not self._quiet:
                self._quiet = True
                also = "" if self._name is None else ", and its place is not saved"
                warn(f"This follower cannot protect what it reads{also}: {error}")
            return False
        return True

    def _delete(self, files: list[ControlFile]) -> None:
        for each in files:
            with suppress(StorageError):  # it lapses
                self._storage.delete(each.name)
        self._files = [each for each in self._files if each not in files]
