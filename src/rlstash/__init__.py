"""Checkpoints for reinforcement learning: exact resume, incremental saves, followers and opponent pools.

These names, and those of `rlstash.sb3`, `.hf`, `.gym`, `.ray` and `.compat`, are the public interface.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rlstash.checkpoint import Checkpoint
from rlstash.errors import (
    CheckpointNotFound,
    CorruptCheckpoint,
    DamageWarning,
    Error,
    InexactWarning,
    StashWarning,
    StateMismatch,
    StorageError,
    UnsupportedFormat,
    UnsupportedState,
    WriterConflict,
)
from rlstash.follow import Follower, evaluate, follow
from rlstash.run import Run
from rlstash.sources import checkpoints, open
from rlstash.store.keep import Keep
from rlstash.tree import register, ring

if TYPE_CHECKING:
    from rlstash.pool import Member, Pool, Slot
    from rlstash.run.check import check_resume
    from rlstash.weights import Report, load_policy, load_weights

__version__ = "0.2.0"
__all__ = [
    "Checkpoint",
    "CheckpointNotFound",
    "CorruptCheckpoint",
    "DamageWarning",
    "Error",
    "Follower",
    "InexactWarning",
    "Keep",
    "Member",
    "Pool",
    "Report",
    "Run",
    "Slot",
    "StashWarning",
    "StateMismatch",
    "StorageError",
    "UnsupportedFormat",
    "UnsupportedState",
    "WriterConflict",
    "check_resume",
    "checkpoints",
    "evaluate",
    "follow",
    "load_policy",
    "load_weights",
    "open",
    "register",
    "ring",
]

_ON_FIRST_USE = {
    **dict.fromkeys(["Member", "Pool", "Slot"], "pool"),
    **dict.fromkeys(["Report", "load_policy", "load_weights"], "weights"),
    "check_resume": "run.check",
}


def __getattr__(name: str) -> Any:
    if name in ("sb3", "hf", "gym", "ray", "compat"):  # they import frameworks
        return importlib.import_module(f"rlstash.{name}")
    if name in _ON_FIRST_USE:
        return getattr(importlib.import_module(f"rlstash.{_ON_FIRST_USE[name]}"), name)
    raise AttributeError(f"module 'rlstash' has no attribute {name!r}")
