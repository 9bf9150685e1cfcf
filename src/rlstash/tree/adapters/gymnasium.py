"""Gymnasium's spaces, and environments and wrappers whose state is in their attributes."""

from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from rlstash.tree.adapter import Adapter, Code, Methods, attributes, methods_of, set_attributes

# How the environment was made and is shown, not where it stands.
SETTINGS = frozenset(
    {"spec", "_cached_spec", "metadata", "_metadata", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"}
    | {"render_mode", "screen", "surf", "clock", "window", "window_surface", "isopen"}
)


class Space(Adapter):
    kind = "gymnasium.Space"
    rebuilds = rebinds = True


class Env(Adapter):
    rebinds = True

    def __init__(self, cls: type) -> None:
        own = any(base.__module__.startswith("gymnasium.envs.") for base in cls.__mro__)
        # Names such as `clock`, `window` and `P` (a table of transitions) may be real state in a user's class.
        self.skip = SETTINGS | {"P"} if own else SETTINGS - {"screen", "surf", "clock", "window", "isopen"}


class EnvWithMethods(Methods):
    """An environment with its own `get_state` and `set_state`. These seldom cover what Gymnasium keeps for it."""

    BASE = ("_np_random", "_np_random_seed", "action_space", "observation_space", "env")

    def extra(self, obj: Any) -> dict[str, Any] | None:
        return {name: value for name, value in attributes(obj, self.skip).items() if name in self.BASE}

    def set_extra(self, obj: Any, extra: dict[str, Any]) -> None:
        set_attributes(obj, extra)


def adapter_for(cls: type) -> Adapter | None:
    if issubclass(cls, gymnasium.Space):
        return Space()
    if issubclass(cls, EnvSpec | WrapperSpec):
        return Code()
    if issubclass(cls, gymnasium.Env | gymnasium.vector.VectorEnv):
        own = methods_of(cls)
        return EnvWithMethods(own.kind, own.read, own.write) if own else Env(cls)
    return None
