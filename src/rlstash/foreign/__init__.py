"""Checkpoints that other tools wrote, read without those tools and without running anything that they name."""

from contextlib import suppress

from rlstash.errors import CheckpointNotFound
from rlstash.foreign import detect, numbered
from rlstash.foreign.folders import Folder, stored_folder
from rlstash.foreign.result import Foreign
from rlstash.foreign.values import Placeholder, type_name
from rlstash.storage import Storage

__all__ = ["Foreign", "Placeholder", "read", "steps", "type_name"]


def read(storage: Storage, name: str, step: int | None = None) -> Foreign:
    """Open the file, folder or TensorFlow prefix `name`. `step` picks one of a folder's numbered checkpoints."""
    parent, _, base = name.rstrip("/").rpartition("/")
    folder = stored_folder(storage, parent)
    result = detect.read_entry(folder, base, step) if base else detect.read_folder(folder, step)
    if step is not None and result.step != step:
        holds = "has no step" if result.step is None else f"is of step {result.step}"
        raise CheckpointNotFound(f"{result.where} {holds}, and there is no step {step}. Open it without one.")
    return result


def steps(storage: Storage, name: str) -> list[int] | None:
    """Return the steps of a folder's complete checkpoints, ascending, or None if it is no folder of numbered ones."""
    with suppress(FileNotFoundError):
        storage.stat(name)
        return None
    folder = stored_folder(storage, name.rstrip("/"))
    if "checkpoints/" in folder and not numbered.series(folder):
        folder = folder.folder("checkpoints")
    if detect.is_whole(folder):
        return None
    if numbered.is_dopamine(folder):
        return numbered.sentinels(folder)
    series = numbered.series(folder)
    found = list(series)
    while found and numbered.TRAX_FILE.fullmatch(series[found[-1]]) and not _ends(storage, folder, series[found[-1]]):
        found.pop()
    return found if series else None


def _ends(storage: Storage, folder: Folder, name: str) -> bool:
    """Say whether a pickle that is written in place has its last opcode yet."""
    path = folder.path + name
    try:
        size = storage.stat(path).size
        return size > 0 and (storage.read(path, size - 1) == b"." or storage.read(path, 0, 2) == b"\x1f\x8b")
    except FileNotFoundError:
        return False
