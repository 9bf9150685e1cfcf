"""How a reader tells a publisher of a damaged pack, which the next publish then does without.

A publisher goes on using its packs for many steps, and rereads only a little of them each time.
"""

from collections.abc import Iterable
from contextlib import suppress

from rlstash.errors import StorageError
from rlstash.storage import Storage
from rlstash.store.history import PACK

_FOLDER = "rlstash-damaged"  # it has an empty file with the name of each such pack


def leave(storage: Storage, packs: Iterable[str]) -> None:
    """A reader may have no right to write. The publisher's own checks then find the damage in time."""
    for pack in set(packs):
        if PACK.fullmatch(pack.removeprefix("packs/")):
            with suppress(StorageError, FileExistsError):
                storage.create(_note_on(pack), [], durable=False)


def noted_packs(storage: Storage) -> set[str]:
    return {f"packs/{name}" for name in storage.list(_FOLDER) if PACK.fullmatch(name)}


def clear(storage: Storage, packs: Iterable[str]) -> None:
    for pack in packs:
        with suppress(StorageError):  # the next publish tries again
            storage.delete(_note_on(pack))


def _note_on(pack: str) -> str:
    return f"{_FOLDER}/{pack.removeprefix('packs/')}"
