"""What differs between the releases of Gymnasium that tests/envs runs on."""

import gymnasium as gym
import pytest

RELEASE = tuple(map(int, gym.__version__.split(".")[:2]))
BEFORE_1 = RELEASE < (1, 0)

if BEFORE_1:
    from gymnasium.experimental.wrappers import StickyActionV0 as StickyAction
    from gymnasium.wrappers import FrameStack
else:
    from gymnasium.wrappers import FrameStackObservation as FrameStack
    from gymnasium.wrappers import StickyAction

__all__ = ["BEFORE_1", "FrameStack", "StickyAction", "autoreset", "newest"]


def newest(name):
    """The id of the newest version of an env."""
    return max(key for key, spec in gym.registry.items() if (spec.namespace, spec.name) == (None, name))


def autoreset(mode):
    """The options for a vector env that resets in this way."""
    if RELEASE >= (1, 1):
        return {"autoreset_mode": mode}
    if mode != ("SameStep" if BEFORE_1 else "NextStep"):
        pytest.skip(f"Gymnasium {gym.__version__} has no {mode} autoreset")
    return {}
