"""The errors and warnings of rlstash. A wrong argument is a plain `ValueError` or `TypeError`."""

import functools
import importlib
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class Error(Exception):
    """The base of every rlstash error."""

    _checkpoint: str | None = None  # see `about`


class CheckpointNotFound(Error):
    """There is no such checkpoint, or it has been deleted."""


class DroppedPart(CheckpointNotFound):
    """The checkpoint is there, but `Keep(drop=)` has deleted a part that is needed."""

    @classmethod
    def of(cls, names: list[str], advice: str = "", where: str = "it") -> "DroppedPart":
        advice = advice or "Its other parts can still be read, one `part` at a time. `rlstash show` lists them."
        return cls(f"{where} has lost {', '.join(map(repr, names))} to the run's Keep(drop=...) rule. {advice}")


class CorruptCheckpoint(Error):
    """Stored bytes are missing or fail their check."""


class StateMismatch(Error):
    """The stored state does not fit the target."""


class UnsupportedState(Error):
    """Part of the state cannot be saved or rebuilt."""


class UnsupportedFormat(Error):
    """The file is of an unknown kind, or of a newer format version."""


class WriterConflict(Error):
    """Another writer owns the run."""


class StorageError(Error):
    """The folder or bucket failed. It does not mean that anything stored is damaged."""


class RankError(Error, RuntimeError):
    """Another rank of the job has failed, or is lost."""


class RanksDisagree(RankError, ValueError):
    """The ranks of a job make different calls, or do not share a location."""


class StashWarning(UserWarning):
    """The base of every rlstash warning."""


class InexactWarning(StashWarning):
    """A resume or a restore may not give back exactly what was saved."""


class DamageWarning(StashWarning):
    """Stored data is damaged or missing, and rlstash goes on without it."""


# One checkpoint cannot be read, though its storage works. It may be half written.
UNREADABLE = CheckpointNotFound, CorruptCheckpoint, UnsupportedFormat

_PACKAGE = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED_COMMANDS = os.path.dirname(sys.executable or "") + os.sep


@contextmanager
def about(where: str) -> Iterator[None]:
    """Name the checkpoint `where` in every rlstash error that is raised inside."""
    try:
        yield
    except Error as error:
        if error.args and where not in str(error.args[0]):
            error.args = (f"{where}: {error.args[0]}", *error.args[1:])
        if error._checkpoint is None:
            error._checkpoint = where
        raise


def where_on(where: str, rank: int) -> str:
    """Name one rank's share of a checkpoint. Rank 0's is what the checkpoint's own name opens."""
    return f"{where} (rank {rank})" if rank else where


def is_about(error: Error, where: str) -> bool:
    """Say whether the error came from reading any rank of the checkpoint `where`, and not some other."""
    about = error._checkpoint or ""
    return about == where or about.startswith(f"{where} (rank ")


def warn(message: str, category: type[StashWarning] = StashWarning) -> None:
    """Warn at the user's own line, also when a library such as SB3 or tqdm stands between it and rlstash."""
    files = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        files.append(frame.f_code.co_filename)
        frame = frame.f_back
    callers = [level for level, file in enumerate(files, 1) if not _is_ours_or_pythons(file)]
    own_code = [level for level in callers if not _is_installed(files[level - 1])]
    # A user's code may be installed too. A background thread has no caller, so it names the line that warned.
    level = (own_code or callers or [2])[0]
    warnings.warn(message, category, stacklevel=level)


@functools.lru_cache(maxsize=1024)
def is_users_file(file: str) -> bool:
    """Say whether a source file is the user's own, and not installed."""
    return not _is_ours_or_pythons(file) and not _is_installed(file)


def _is_ours_or_pythons(file: str) -> bool:
    if file.startswith((_PACKAGE, "<frozen ")):
        return True
    return file.startswith(_STANDARD_LIBRARY) and not _is_installed(file)


def _is_installed(file: str) -> bool:
    folders = file.split(os.sep)
    return "site-packages" in folders or "dist-packages" in folders or file == _INSTALLED_COMMANDS + folders[-1]


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}, which comes with rlstash's {extra!r} extra. "
            f'Install it with: pip install "rlstash[{extra}]"'
        ) from error
