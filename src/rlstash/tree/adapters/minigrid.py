"""MiniGrid and BabyAI. Their environments and wrappers are Gymnasium's."""

from rlstash.tree.adapter import Adapter
from rlstash.tree.adapters import packages


class Part(Adapter):
    """A grid, a door, an instruction and the like, which `reset` makes."""

    rebuilds = True
    rebinds = True
    holds_weights = False


def adapter_for(cls: type) -> Adapter | None:
    return Part() if set(packages(cls)) <= {"minigrid", "abc", "builtins"} else None
