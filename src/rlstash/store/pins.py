"""What readers add to a run: late scores, tags, holds and cursors.

A reader writes its pin, then looks for a doom marker, then for the manifest. A collector writes its marker, then
looks for pins. So at least one of them sees the other.
"""

import os
import time
from contextlib import suppress
from typing import Any

from rlstash.errors import CheckpointNotFound, StorageError
from rlstash.storage import Storage
from rlstash.store.format import encode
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
    new = _pin(history, manifest, "tag", (key(name),), name)
    for old in history.files["tag"]:
        if old.fields[0] == key(name) and old.number < new.number:
            storage.delete(old.name, durable=True)


def survives(history: History, manifest: File, patience: float = 0) -> bool:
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
        f"Step {manifest.number} of {storage.url!r} has been collected. To protect a checkpoint while you use it, "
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
    if not survives(history, manifest, _DOOM_PATIENCE_SECONDS):
        with suppress(StorageError):  # collection clears it too
            storage.delete(pin.name)
        raise gone(storage, manifest)
    return pin
