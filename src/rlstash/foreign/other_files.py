"""The files that a format's own reader does not know: each is read by its content, or named in a warning."""

from collections.abc import Callable
from typing import Any

from rlstash.errors import CorruptCheckpoint, DamageWarning, UnsupportedFormat, warn
from rlstash.foreign import dcp, numbered
from rlstash.foreign.folders import InputFolder
from rlstash.foreign.result import FileReader
from rlstash.tree.parts import free_name

# Given a file's folder and its name.
Filter = Callable[[InputFolder, str], bool]


def add(data: dict[str, Any], folder: InputFolder, read_file: FileReader, is_known: Filter) -> None:
    """Put each file below `folder` into `data`, at its path less its extension. Logs and empty ones are left out."""
    for name in folder.names:
        if name.startswith(".") or is_known(folder, name):
            continue
        if name.endswith("/") and not dcp.is_checkpoint(folder.folder(name)):
            _add_folder(data, folder.folder(name), read_file, is_known)
            continue
        value = _read(folder, name, read_file)
        if value is not None and not (isinstance(value, dict | list) and not value):
            stem = name.rpartition(".")[0] or name.rstrip("/")
            data[free_name(stem, data)] = value


def _add_folder(data: dict[str, Any], folder: InputFolder, read_file: FileReader, is_known: Filter) -> None:
    inner = data.get(folder.name)
    if type(inner) is dict:
        add(inner, folder, read_file, is_known)
        return
    inner = {}
    add(inner, folder, read_file, is_known)
    if inner:
        data[free_name(folder.name, data)] = inner


def _read(folder: InputFolder, name: str, read_file: FileReader) -> Any:
    try:
        if name.endswith("/"):
            return dcp.read_folder(folder.folder(name)).data
        if name.endswith(".json"):
            return folder.file(name).json()
        return None if numbered.is_log(name) else read_file(folder.file(name)).data
    except UnsupportedFormat as error:
        warn(f"A part of the checkpoint is left out: {error}")
    except CorruptCheckpoint as error:
        warn(f"A part of the checkpoint is left out: {error}", DamageWarning)
    return None
