"""PettingZoo's environments, turn-based and parallel, where their state is in Python."""

from typing import Any

from pettingzoo import AECEnv, ParallelEnv

from rlstash.tree.adapter import Adapter, Extra
from rlstash.tree.adapters.gymnasium import Walked


class Env(Walked):
    has_episodes = True

    def info(self, obj: Any) -> Any:
        return super().info(obj) if obj.unwrapped is obj else None

    def extra(self, obj: Any) -> Extra | None:
        found = super().extra(obj) or {}
        # Spaces hold generators, and are often kept in the `lru_cache` of a method, not in an attribute.
        if obj.unwrapped is obj or hasattr(type(obj).action_space, "cache_info"):
            found["action_spaces"] = [obj.action_space(agent) for agent in getattr(obj, "possible_agents", ())]
        return found


class Part(Adapter):
    """A board, a turn order and the like, which `reset` makes."""

    rebuilds = True
    rebinds = True


def adapter_for(cls: type) -> Adapter | None:
    if issubclass(cls, AECEnv | ParallelEnv):
        return Env(cls)
    plain = all(base is object or base.__module__.startswith("pettingzoo.") for base in cls.__mro__)
    return Part() if plain else None
