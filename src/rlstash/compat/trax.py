"""The checkpoint functions of PPO in Trax and Tensor2Tensor, without either. Each reads what the other writes."""

import os
import pickle
import re
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from rlstash.compat import _reading, _writing
from rlstash.errors import CheckpointNotFound, CorruptCheckpoint, DamageWarning, InexactWarning, UnsupportedFormat, warn
from rlstash.foreign.numbered import TRAX_FILE
from rlstash.storage import Location, locate
from rlstash.tree.nodes import imported_class

__all__ = [
    "get_epoch_from_policy_model_file",
    "get_newer_policy_model_file",
    "get_policy_model_file_from_epoch",
    "get_policy_model_files",
    "maybe_restore_opt_state",
    "save_opt_state",
]

_OLDER_FILES_KEPT = 5
_NO_HISTORY: Any = object()


def get_policy_model_files(output_dir: Location) -> list[str]:
    """Return the paths of the policy files, newest first."""
    names = filter(TRAX_FILE.fullmatch, locate(output_dir).list())
    oldest_first = sorted(names, key=get_epoch_from_policy_model_file)
    return [os.path.join(output_dir, name) for name in reversed(oldest_first)]


def get_policy_model_file_from_epoch(output_dir: Location, epoch: int) -> str:
    return os.path.join(output_dir, f"model-{epoch:06d}.pkl")


class _NotAPolicyFile(ValueError, AttributeError):
    """Trax raises an AttributeError, which callers may catch."""


def get_epoch_from_policy_model_file(policy_model_file: Location) -> int:
    found = re.match(r"model-(\d+)\.pkl", os.path.basename(policy_model_file))
    if not found:
        raise _NotAPolicyFile(f"{os.fspath(policy_model_file)!r} is not named like a policy file, model-000100.pkl.")
    return int(found[1])


def get_newer_policy_model_file(
    output_dir: Location,
    min_epoch: int = -1,
    sleep_time_secs: float = 0.1,
    max_sleep_time_secs: float = 1.0,
    max_tries: int = 1,
    wait_forever: bool = False,
) -> tuple[str, int] | None:
    """Return the newest file and its epoch once that exceeds `min_epoch`, or None after `max_tries` looks."""
    while max_tries or wait_forever:
        max_tries -= 1
        if paths := get_policy_model_files(output_dir):
            newest = paths[0]
            epoch = get_epoch_from_policy_model_file(newest)
            if epoch > min_epoch:
                return newest, epoch
        time.sleep(sleep_time_secs)
        sleep_time_secs = min(2 * sleep_time_secs, max_sleep_time_secs)
    return None


def save_opt_state(
    output_dir: Location,
    policy_and_value_opt_state: Any,
    policy_and_value_state: Any,
    epoch: int,
    total_opt_step: int,
    history: Any = _NO_HISTORY,
) -> None:
    """Write an epoch's file, durably, and keep the five newest that were there before it."""
    storage = locate(output_dir)
    older = get_policy_model_files(output_dir)
    name = get_policy_model_file_from_epoch("", epoch)
    content = [policy_and_value_opt_state, policy_and_value_state, total_opt_step]
    if history is not _NO_HISTORY:
        content.append(history)
    _writing.write(storage, name, partial(pickle.dump, tuple(content)))
    for stale in map(os.path.basename, older[_OLDER_FILES_KEPT:]):
        if stale != name:
            _writing.remove(storage, stale)


def maybe_restore_opt_state(
    output_dir: Location,
    policy_and_value_opt_state: Any = None,
    policy_and_value_state: Any = None,
    *,
    history: Any = _NO_HISTORY,
    trust: bool = False,
) -> tuple[Any, ...]:
    """Return `(opt_state, state, epoch, total_opt_step)` from the newest whole file; else the defaults, 0 and 0.

    A history follows if the file has one, as from Trax 1.2.4, or else if a default `history` is given. With no file,
    a program that has imported that Trax gets an empty one. `trust` reads with Python's own unpickler, which runs
    whatever code the file names.
    """
    default_history = [] if history is _NO_HISTORY else [history]
    for path in get_policy_model_files(output_dir):
        try:
            content = _read_policy_file(output_dir, path, trust)
        except (CorruptCheckpoint, CheckpointNotFound) as error:
            warn(f"Unable to load model from: {path} with {error}", DamageWarning)
            continue
        opt_state, state, total_opt_step, *stored_history = content
        epoch = get_epoch_from_policy_model_file(path)
        return opt_state, state, epoch, total_opt_step, *(stored_history or default_history)
    history_class = imported_class("trax.history:History")
    if history_class and not default_history:
        default_history = [history_class()]
    return policy_and_value_opt_state, policy_and_value_state, 0, 0, *default_history


def _read_policy_file(output_dir: Location, path: str, trust: bool) -> Sequence[Any]:
    content, unknown = _reading.load(locate(output_dir), os.path.basename(path), trust)
    if not isinstance(content, tuple | list) or len(content) not in (3, 4):  # the fourth is a history
        raise UnsupportedFormat(f"{path} does not hold (opt_state, state, total_opt_step). Use rlstash.open.")
    if unknown:
        warn(
            f"{path} holds {', '.join(unknown)}, which came back as placeholders. For the real objects, allow "
            "their classes with rlstash.register(cls), or pass trust=True if you wrote the file.",
            InexactWarning,
        )
    return content
