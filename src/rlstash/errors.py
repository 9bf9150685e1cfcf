"""The errors that rlstash raises. A wrong argument is a plain `ValueError` or `TypeError`."""

import importlib
from typing import Any


class Error(Exception):
    """The base of every rlstash error."""


class CheckpointNotFound(Error):
    """There is no such checkpoint, or it has been collected."""


class CorruptCheckpoint(Error):
    """Stored bytes are missing or fail their check."""


class StateMismatch(Error):
    """The stored state does not fit the target."""


class UnsupportedState(Error):
    """Part of the state cannot be captured or rebuilt."""


class UnsupportedFormat(Error):
    """The file is of an unknown kind, or of a newer format version."""


class WriterConflict(Error):
    """Another writer owns the run."""


class StorageError(Error):
    """The folder or bucket failed. It says nothing about the soundness of what is stored."""


# One checkpoint cannot be read, though its storage works. It may be half written.
UNREADABLE = CheckpointNotFound, CorruptCheckpoint, UnsupportedFormat


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}, which comes with rlstash's {extra!r} extra. "
            f'Install it with: pip install "rlstash[{extra}]" (in a clone: pip install ".[{extra}]")'
        ) from error
