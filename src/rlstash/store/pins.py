"""What readers add to a run: late scores, tags, holds and cursors.

A reader writes its pin, then looks for a doom marker, then for the manifest. A collector writes its marker, then
looks for pins. So at least one of them sees the other.
"""

import os
import threading
import time
import warnings
from contextlib import suppress
from typing import Any

from rlstash.errors import CheckpointNotFound, StorageError
from rlstash.storage import Storage
from rlstash.store.format import Id, encode
from rlstash.store.history import File, History, file, key

HOLD_SECONDS = 600  # how long a hold outlives its last renewal
CURSOR_SECONDS = 3600
RENEW_SECONDS = 60
_DOOM_PATIENCE_SECONDS = 5


def token() -> str:
    return os.urandom(8).hex()


def add_score(storage: Storage, manifest: File, metrics: dict[str, float]) -> None:
    _pin(History(storage), manifest, "score", (), metrics)


def add_tag(storage: Storage, manifest: File, name: str) -> None:
    history = History(storage)
    # One that landed just after a takeover may have lost its packs, and must not draw the name from a sound one.
    aside = history.sound_head(manifest) if manifest not in history.lineage else None
    if aside and not all(exists(storage, pack) for pack in aside.packs):
        raise gone(storage, manifest)
    new = _pin(history, manifest, "tag", (key(name),), name)
    if (history := history.again()).tags().get(key(name)) != new:  # the first listing was stale
        new = _pin(history, manifest, "tag", (key(name),), name)
    for old in history.files["tag"]:
        if old.fields[0] == key(name) and (old.number, old.id) < (new.number, new.id):
            storage.delete(old.name, durable=True)


class Lease:
    """A hold or a cursor: a pin that lapses unless its follower renews it."""

    def __init__(self, storage: Storage, name: str | None) -> None:
        self._storage, self._name = storage, name
        self._files: list[File] = []
        self._id: Id | None = None
        self._pid, self._lock, self._closed = os.getpid(), threading.RLock(), threading.Event()
        self._warned = False
        threading.Thread(target=self._renew, name="rlstash-lease", daemon=True).start()

    def adopt(self, files: list[File]) -> None:
        """Take over what an earlier follower of this name left."""
        self._files = files

    def move(self, id: Id | None = None) -> None:
        """Pin `id`, or the same again. Without write access it warns once, and pins nothing.

        A hold on another checkpoint stays until `keep_only`.
        """
        with self._lock:
            self._id = id = id or self._id
            if id is None or self._closed.is_set():
                return
            pin = file(id, "hold", token()) if self._name is None else file(id, "cursor", key(self._name), token())
            try:
                self._storage.create(pin.name, [], durable=self._name is not None)
            except StorageError as error:
                if not self._warned:
                    self._warned = True
                    also = "" if self._name is None else ", and its place is not saved"
                    warnings.warn(f"This follower cannot protect what it reads{also}: {error}", stacklevel=2)
                return
            # A listing in progress could miss both a new file and the one it replaces, so one spare stays.
            old = [each for each in self._files if self._name is not None or each.id == id][:-1]
            self._delete(old)
            self._files = [*(each for each in self._files if each not in old), pin]

    def keep_only(self, id: Id) -> None:
        """Let go of the holds on other checkpoints."""
        with self._lock:
            self._delete([each for each in self._files if each.id != id])
            self._files = [each for each in self._files if each.id == id]
            self._id = id if self._files or self._id == id else None

    def release(self) -> None:
        with self._lock:
            self._delete(self._files)
            self._id, self._files = None, []

    def close(self) -> None:
        """Stop renewing. A hold goes at once; a cursor stays, to be taken up again."""
        if self._pid == os.getpid():
            self._closed.set()
            if self._name is None:
                self.release()

    def _renew(self) -> None:
        while not self._closed.wait(RENEW_SECONDS):
            self.move()

    def _delete(self, files: list[File]) -> None:
        for each in files:
            with suppress(StorageError):  # it lapses
                self._storage.delete(each.name)


def survives(history: History, manifest: File, patience: float = _DOOM_PATIENCE_SECONDS) -> bool:
    """Say whether a checkpoint that was just pinned is safe. `patience` waits for a collector to decide."""
    deadline = time.monotonic() + patience
    while (history := history.again()).pinned("doom", manifest.id):
        if manifest.id not in history.manifests or time.monotonic() >= deadline:
            return False
        time.sleep(0.02)
    return exists(history.storage, manifest.name)


def exists(storage: Storage, name: str) -> bool:
    try:
        storage.stat(name)
    except FileNotFoundError:
        return False
    return True


def gone(storage: Storage, manifest: File) -> CheckpointNotFound:
    return CheckpointNotFound(
        f"{storage.url}@{manifest.number} has been collected. To protect a checkpoint while you use it, "
        "get it from rlstash.follow, or tag it."
    )


def _pin(history: History, manifest: File, kind: str, fields: tuple[str, ...], value: Any) -> File:
    """Write a file that is numbered after all its rivals: a tag's on any checkpoint, or this checkpoint's scores."""
    storage = history.storage
    if not exists(storage, manifest.name):
        raise gone(storage, manifest)
    rivals = history.files[kind] if fields else history.pinned(kind, manifest.id)
    number = max((each.number for each in rivals if each.fields[:-1] == fields), default=0)
    while True:
        number += 1
        pin = file(manifest.id, kind, *fields, number)
        with suppress(FileExistsError):
            storage.create(pin.name, [encode(value)])
            break
    if not survives(history, manifest):
        with suppress(StorageError):  # collection clears it too
            storage.delete(pin.name)
        raise gone(storage, manifest)
    return pin
