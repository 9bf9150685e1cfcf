"""Collectors. Iterating over one goes on from where its state stands."""

from typing import Any

from torchrl.envs import ParallelEnv, SerialEnv

from rlstash.errors import InexactWarning, warn
from rlstash.tree.adapter import Adapter, set_attributes
from rlstash.tree.general import STATE_DICT, OwnMethods

_NEW_EPISODES = (
    "The Collector begins new episodes: it was saved with a ParallelEnv, or after it had closed its SerialEnv."
)


class ByStateDict(OwnMethods):
    """For checkpoints that have only a collector's `state_dict`."""

    def __init__(self) -> None:
        super().__init__("state_dict", "load_state_dict")

    def set(self, obj: Any, state: Any) -> Any:
        warn("The Collector begins new episodes: an older rlstash saved it without its environment.", InexactWarning)
        return super().set(obj, state)


class Collector(Adapter):
    """Its `state_dict` has neither the environment nor the observation that it acts on next."""

    former = ByStateDict()
    when_registered = "never"
    keeps_its_place = True
    skip = frozenset({"_iterator", "_iteration_started", "_traj_assembly", "closed", "policy_weights"})
    skip |= {"_thread", "_stop"}
    skip |= {"_policy_output_keys"}  # the constructor's, in an order that differs between processes
    skip |= {"_weight_update_lock", "_weight_sync_schemes", "_weight_updater", "_orig_policy_ref"}
    skip |= {"total_frames", "frames_per_batch", "requested_frames_per_batch"}  # the script may raise its budget

    def get(self, obj: Any) -> Any:
        state = super().get(obj)
        if any(map(_loses_its_episodes, obj.env.modules())):
            state["_carrier"] = None
        if not obj.return_same_td:
            state.pop("_final_rollout", None)  # each batch overwrites it, and the script gets a copy
        return state

    def why_inexact(self, obj: Any) -> str | None:
        if "_thread" in vars(obj) and obj._thread.is_alive():
            return "is a Collector that runs in a thread, in the middle of a batch. Iterate over it, with no start()"
        if obj.trajs_per_batch is None and obj.replay_write_mode != "trajectory":
            return None
        return (
            "is a Collector of whole trajectories, and a resume loses those that it has not handed over yet. For an "
            "exact resume, collect by frames_per_batch alone"
        )

    def set(self, obj: Any, state: Any) -> None:
        if state["_carrier"] is None:
            state["_carrier"] = obj._carrier
            if state["_frames"] < obj.total_frames:
                warn(_NEW_EPISODES, InexactWarning)
        super().set(obj, state)
        obj._iterator = None  # that of `next()`, which may have ended


def _loses_its_episodes(env: Any) -> bool:
    return isinstance(env, ParallelEnv) or (isinstance(env, SerialEnv) and env.is_closed)


class InWorkers(Adapter):
    """Only its counters are stored. Its workers may be busy, and then to ask them for their state would hang."""

    kind = "torchrl.Workers"
    former: Adapter | None = STATE_DICT
    when_registered = "never"
    keeps_its_place = True

    def get(self, obj: Any) -> Any:
        return {name: value for name, value in vars(obj).items() if name in ("_frames", "_iter")}

    def set(self, obj: Any, state: Any) -> None:
        set_attributes(obj, state)

    def why_inexact(self, obj: Any) -> str | None:
        return (
            f"is a {type(obj).__name__}, whose environments live in other processes, so a resume begins new episodes. "
            "A Collector over a SerialEnv is exact"
        )


class InIdleWorkers(InWorkers):
    """They wait between batches, so its own methods can bring back their policies and transforms."""

    opaque = True

    def __init__(self) -> None:
        self.kind = STATE_DICT.kind
        self.former = None

    def get(self, obj: Any) -> Any:
        return obj.state_dict()

    def set(self, obj: Any, state: Any) -> None:
        obj.load_state_dict(state)
