"""dm_control's physics. The suite's environments, tasks and wrappers are plain Python around it."""

from typing import Any

from dm_control.mujoco import Physics as LivePhysics

from rlstash.errors import InexactWarning, warn
from rlstash.tree.adapter import Adapter, Extra, Saved
from rlstash.tree.adapters import is_a
from rlstash.tree.general import OwnMethods, Refuse


class Physics(OwnMethods):
    """Its `get_state` has little more than positions and velocities, so MuJoCo's data and model are stored too."""

    holds_weights = False
    when_registered = "never"
    skip = frozenset({"_data", "_named", "_bindings", "_contexts", "_contexts_lock"})
    skip |= {"_warnings", "_warnings_before", "_new_warnings"}

    def __init__(self) -> None:
        super().__init__("get_state", "set_state")

    def extra(self, obj: Any) -> Extra | None:
        return {"model": obj.model.ptr, "data": obj.data.ptr}

    def info(self, obj: Any) -> Any:
        return "whole"

    def needs_preparing(self, obj: Any, saved: Saved) -> bool:
        return saved.info is None

    def prepare(self, obj: Any, saved: Saved) -> None:
        warn("rlstash 0.1 saved only a part of dm_control's physics, so its episode goes on inexactly.", InexactWarning)

    def done(self, obj: Any) -> None:
        """A renderer keeps its own copy of the terrain and the textures. The next picture makes a new one."""
        with obj._contexts_lock:
            if obj._contexts:
                obj._free_rendering_contexts()


class Composer(Refuse):
    suggests_skip = False


def adapter_for(cls: type) -> Adapter | None:
    if issubclass(cls, LivePhysics):
        return Physics()
    if is_a(cls, "dm_control", "_CommonEnvironment"):
        return Composer(
            "a composer environment builds a new model for each episode, so it cannot be saved, only replayed. "
            "Use rlstash.gym.Resumable(shimmy.DmControlCompatibilityV0(env)), or Resumable on a Gymnasium "
            "environment of your own around it"
        )
    return None
