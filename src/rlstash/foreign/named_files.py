"""The files that a checkpoint's own files name. They are found through listings, so no name leads out of the folder."""

from collections.abc import Iterable, Iterator
from pathlib import PureWindowsPath

from rlstash.foreign.files import InputFile
from rlstash.foreign.folders import InputFolder
from rlstash.foreign.limits import Budget


def checked_parts(path: object) -> list[str]:
    """Split a relative path that was found in a file."""
    if not isinstance(path, str):
        raise ValueError("the name of a file in it is not text")
    any_system = PureWindowsPath(path)  # which knows both kinds of slash
    if any_system.anchor or ".." in any_system.parts or not any_system.parts or "://" in path:
        raise ValueError(f"it names {path!r}, which is not inside its folder")
    return [part for part in path.split("/") if part not in ("", ".")]


def file_at(folder: InputFolder, path: object) -> InputFile:
    *parents, name = checked_parts(path)
    for parent in parents:
        if f"{parent}/" not in folder:
            raise folder.incomplete(f"{parent}/")
        folder = folder.folder(parent)
    return folder.file(name)


def paths_under(folder: InputFolder) -> Iterator[str]:
    """Yield the relative path of each file, at any depth."""
    for name in folder.names:
        if name.endswith("/"):
            yield from (name + path for path in paths_under(folder.folder(name)))
        else:
            yield name


def shared_budget(folder: InputFolder, paths: Iterable[str], weight: int = 1) -> Budget:
    """Return one budget for files that make a whole, each of whose bytes counts `weight` times. It reads none."""
    stored = 0
    for path in paths:
        if folder.storage is None:  # the files of an archive share a budget already
            return folder.getter(folder.path + path).budget
        stored += folder.storage.stat(folder.path + path).size
    return Budget(weight * stored)
