"""The Arcade Learning Environment's emulator."""

import weakref
from collections.abc import Iterator
from typing import Any

import ale_py
import numpy as np

from rlstash.errors import UnsupportedState
from rlstash.tree.adapter import Adapter, Saved
from rlstash.tree.general import Refuse, Value

# With sticky actions, the action being held is missing from an emulator's saved state. A replay brings it back.
# These are the episode logs that will see to that, by the id of their emulator.
replayed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _to_array(state: Any) -> np.ndarray:
    raw = state.__getstate__()  # before 0.12 it is a tuple, and `serialize` fails: it takes the bytes for text
    return np.frombuffer(raw[0] if isinstance(raw, tuple) else raw, np.uint8)


def stickiness(ale: Any) -> float:
    return round(float(ale.getFloat("repeat_action_probability")), 6)


class Emulator(Adapter):
    kind = "ale_py.ALEInterface"
    opaque = True
    holds_weights = False
    suggests_skip = False

    def info(self, obj: Any) -> Any:
        return stickiness(obj)

    def check(self, obj: Any, saved: Saved) -> Iterator[str]:
        if saved.info != stickiness(obj):
            yield f"stored with repeat_action_probability={saved.info}, but the target has {stickiness(obj)}"

    def get(self, obj: Any) -> Any:
        if stickiness(obj) and id(obj) not in replayed:
            raise UnsupportedState(
                "with sticky actions, ALE does not reveal all of its state. "
                "Wrap the environment in rlstash.gym.Resumable(env)"
            )
        return _to_array(obj.cloneState(include_rng=True))

    def set(self, obj: Any, state: Any) -> None:
        obj.restoreState(ale_py.ALEState(state.tobytes()))


def adapter_for(cls: type) -> Adapter | None:
    if issubclass(cls, ale_py.ALEInterface):
        return Emulator()
    if issubclass(cls, ale_py.ALEState):
        return Value("ale_py.ALEState", _to_array, lambda raw, _: ale_py.ALEState(raw.tobytes()))
    if issubclass(cls, ale_py.Action):  # from 0.12 it is an Enum, which needs no adapter
        return Value("ale_py.Action", int, lambda number, _: ale_py.Action(number))
    if cls.__name__ in ("AtariVectorEnv", "ALEVectorInterface"):
        return Refuse(
            "ALE's own vector environment cannot save its emulators. Use gymnasium.make_vec(id, n, "
            'vectorization_mode="async", wrappers=[rlstash.gym.Resumable])'
        )
    return None
