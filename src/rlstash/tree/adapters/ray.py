"""RLlib's algorithms, on its new API stack.

`get_state` has the weights, the optimizers, the connectors and the counters. The rest of what lives in this process
comes back as left-out parts: envs, episodes under way, coefficients and the replay buffer. Other processes are named.
"""

from collections import defaultdict
from typing import Any, NamedTuple

from rlstash.tree.adapter import Adapter, attributes
from rlstash.tree.general import OwnMethods
from rlstash.tree.nodes import class_name

# These lead to actors and objects of this start's cluster.
_HANDLES = frozenset({"_backend_executor", "_remote_config_obj_ref", "_worker_manager", "_workers"})


class _Remote(NamedTuple):
    method: str  # of the config
    setting: str  # how many processes there are
    lost: str


_REMOTE = (
    _Remote("env_runners", "num_env_runners", "its env runners' envs, episodes and random generators"),
    _Remote("learners", "num_learners", "its learners' random generators and coefficients, such as PPO's for KL"),
    _Remote("evaluation", "evaluation_num_env_runners", "its evaluation runners' envs and random generators"),
)


class Checkpointable(OwnMethods):
    def __init__(self) -> None:
        super().__init__("get_state", "set_state")


class Algorithm(Checkpointable):
    skip = frozenset({"config", "evaluation_config", "spaces", "_aggregator_actor_manager"})

    def set(self, obj: Any, state: Any) -> Any:
        # `set_state` tells the env runners how many steps were sampled before it restores that number.
        if "metrics_logger" in state:
            obj.metrics.set_state(state["metrics_logger"])
        groups = _groups_with_remote_runners(obj)
        # RLlib drops a state that it sends to a runner while another is on its way, as the weights after the filters.
        for group in groups:
            _wait_for_runners(group)
        super().set(obj, state)
        for group in groups:
            _wait_for_runners(group)
            group.sync_weights(from_worker_or_learner_group=obj.learner_group, inference_only=True)
            _wait_for_runners(group)

    def left_out(self, obj: Any) -> dict[str, Any]:
        parts = attributes(obj, self.skip)
        if obj.config.num_env_runners:  # the local one then only passes on what `set_state` gives it
            parts.pop("env_runner_group", None)
        return parts

    def why_inexact(self, obj: Any) -> str | None:
        remote = [each for each in _REMOTE if getattr(obj.config, each.setting)]
        if not remote:
            return None
        lost = ", and ".join(each.lost for each in remote)
        calls = ".".join(f"{each.method}({each.setting}=0)" for each in remote)
        return (
            f"has parts in other processes, which start afresh at a resume: {lost}. Its weights, optimizers, "
            f"connectors and counters come back, so training goes on. For an exact resume, use config.{calls}"
        )


def _groups_with_remote_runners(algorithm: Any) -> list[Any]:
    if not algorithm.config.enable_env_runner_and_connector_v2:  # the old API stack
        return []
    groups = algorithm.env_runner_group, algorithm.eval_env_runner_group
    return [group for group in groups if group is not None and group.num_remote_workers() > 0]


def _wait_for_runners(group: Any) -> None:
    group.fetch_ready_async_reqs(tags="set_state", timeout_seconds=None)


class Learner(Checkpointable):
    skip = frozenset({"_module_spec", "_params", "_optimizer_parameters"})  # these only describe the module


class LearnerGroup(Checkpointable):
    skip = _HANDLES | {"_module_spec"}


class EnvRunnerGroup(Adapter):
    skip = _HANDLES


class MultiAgentEpisode(Adapter):
    """One of its defaultdicts makes a class of RLlib's, which a checkpoint cannot name."""

    def get(self, obj: Any) -> Any:
        return attributes(obj, self.skip) | {"env_t_to_agent_t": dict(obj.env_t_to_agent_t)}

    def set(self, obj: Any, state: Any) -> None:
        from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer

        super().set(obj, state | {"env_t_to_agent_t": defaultdict(InfiniteLookbackBuffer, state["env_t_to_agent_t"])})


# By name, since Ray is often installed without what RLlib needs.
_ADAPTERS = {
    "ray.rllib.algorithms.algorithm:Algorithm": Algorithm,
    "ray.rllib.core.learner.learner:Learner": Learner,
    "ray.rllib.core.learner.learner_group:LearnerGroup": LearnerGroup,
    "ray.rllib.env.env_runner_group:EnvRunnerGroup": EnvRunnerGroup,
    "ray.rllib.env.multi_agent_episode:MultiAgentEpisode": MultiAgentEpisode,
}


def adapter_for(cls: type) -> Adapter | None:
    for name in map(class_name, cls.__mro__):
        if name in _ADAPTERS:
            return _ADAPTERS[name]()
    return None
