"""Telling that the newest of a folder's numbered checkpoints is still being written, without reading it whole."""

import pickle

from rlstash.foreign import dcp, experiments, numbered, orbax
from rlstash.foreign.folders import InputFolder
from rlstash.storage import Storage

_GZIP_MAGIC = b"\x1f\x8b"


def is_half_written(storage: Storage, folder: InputFolder, name: experiments.Entry) -> bool:
    """Say whether this lacks one of its files, is an unfinished folder, or is a Trax pickle with no last opcode."""
    if isinstance(name, dict):
        return not all(each in folder for each in name.values())
    if name.endswith("/"):
        inside = folder.folder(name)
        return not inside.names or dcp.is_unfinished(inside) or orbax.is_unfinished(inside)
    if not numbered.TRAX_FILE.fullmatch(name):
        return False
    path = folder.path + name
    try:
        size = storage.stat(path).size
        if size == 0:
            return True
        return storage.read(path, size - 1) != pickle.STOP and storage.read(path, 0, len(_GZIP_MAGIC)) != _GZIP_MAGIC
    except FileNotFoundError:
        return True
