"""Orbax's checkpointers, which an agent may hold for saves of its own. They are no part of training."""

from rlstash.tree.adapter import Adapter
from rlstash.tree.adapters import is_a
from rlstash.tree.general import Code


def adapter_for(cls: type) -> Adapter | None:
    return Code() if is_a(cls, "orbax", "AbstractCheckpointer", "CheckpointManager") else None
