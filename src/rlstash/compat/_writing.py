"""How the drop-ins write and remove their files."""

import io
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from rlstash.errors import StorageError
from rlstash.storage import Folder, Storage, atomic

log = logging.getLogger("rlstash")


def write(storage: Storage, name: str, dump: Callable[[IO[bytes]], object]) -> None:
    """Write a file that appears whole, replaces any old one, and is durable on return."""
    if not isinstance(storage, Folder):
        buffer = io.BytesIO()
        dump(buffer)
        storage.delete(name)
        storage.create(name, [buffer.getbuffer()])
        return
    for other in storage.list():
        if atomic.is_orphan_of(name, other):
            remove(storage, other)
    path = os.path.join(storage.url, name)
    try:
        make_folder(storage.url)
        with atomic.replacing(path) as temporary, open(temporary, "wb") as file:
            dump(file)
    except OSError as error:
        cause = error.strerror or error
        raise StorageError(f"Cannot write {path!r}: {cause}. Older checkpoints are intact.") from error


def make_folder(path: str) -> None:
    if os.path.isdir(path):
        return
    parent = os.path.dirname(path)
    if parent != path:
        make_folder(parent)
    os.makedirs(path, exist_ok=True)
    with suppress(PermissionError):  # a parent that may be entered but not read
        atomic.sync_folder(parent)


def remove(storage: Storage, name: str) -> None:
    try:
        storage.delete(name, durable=True)
    except StorageError as error:  # training goes on
        log.warning("Unable to remove %s: %s", name, error)
