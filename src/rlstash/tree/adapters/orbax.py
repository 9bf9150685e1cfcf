"""Orbax's checkpointers, which an agent may hold for saves of its own. They are no part of training."""

from rlstash.tree.adapter import Adapter
from rlstash.tree.general import Code

_SAVERS = ("AbstractCheckpointer", "CheckpointManager")


def adapter_for(cls: type) -> Adapter | None:
    own_names = [base.__name__ for base in cls.__mro__ if base.__module__.startswith("orbax.")]
    return Code() if any(name in _SAVERS for name in own_names) else None
