"""The checkpoint functions of PPO in Trax and Tensor2Tensor, without either. Each reads what the other writes."""

import os
import pickle
import re
import time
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
    return [os.path.join(output_dir, name) for name in sorted(names, key=get_epoch_from_policy_model_file)[::-1]]


def get_policy_model_file_from_epoch(output_dir: Location, epoch: int) -> str:
    return os.path.join(output_dir, f"model-{epoch:06d}.pkl")


class _NotAPolicyFile(ValueError, AttributeError):
    """Trax raises an AttributeError, which callers may catch."""


def get_epoch_from_policy_model_file(policy_model_file: Location) -> int:
    if not (found := re.match(r"model-(\d+)\.pkl", os.path.basename(policy_model_file))):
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
        for path in get_policy_model_files(output_dir)[:1]:
            if (epoch := get_epoch_from_policy_model_file(path)) > min_epoch:
                return path, epoch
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
    storage, older = locate(output_dir), get_policy_model_files(output_dir)
    name = get_policy_model_file_from_epoch("", epoch)
    content = (policy_and_value_opt_state, policy_and_value_state, total_opt_step, history)
    _writing.write(storage, name, partial(pickle.dump, content[:3] if history is _NO_HISTORY else content))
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
    default = () if history is _NO_HISTORY else (history,)
    for path in get_policy_model_files(output_dir):
        try:
            content, unknown = _reading.load(locate(output_dir), os.path.basename(path), trust)
        except (CorruptCheckpoint, CheckpointNotFound) as error:
            warn(f"Unable to load model from: {path} with {error}", DamageWarning)
            continue
        if not isinstance(content, tuple | list) or len(content) not in (3, 4):
            raise UnsupportedFormat(f"{path} does not hold (opt_state, state, total_opt_step). Use rlstash.open.")
        if unknown:
            warn(
                f"{path} holds {', '.join(unknown)}, which came back as placeholders. For the real objects, allow "
                "their classes with rlstash.register(cls), or pass trust=True if you wrote the file.",
                InexactWarning,
            )
        return content[0], content[1], get_epoch_from_policy_model_file(path), content[2], *(content[3:] or default)
    if not default and (empty := imported_class("trax.history:History")):
        default = (empty(),)
    return policy_and_value_opt_state, policy_and_value_state, 0, 0, *default
