"""skrl: its agents, trainers and writer, and its models for JAX."""

import copy
from typing import Any

from rlstash.tree.adapter import Adapter, Framework, Saved
from rlstash.tree.adapters import is_a
from rlstash.tree.general import Code, methods_of


class Agent(Adapter):
    """Its folder's name has the time in it, and only the one that this start has made is sure to exist."""

    skip = frozenset({"experiment_dir"})


class JaxAgent(Agent):
    """Its copy of the best modules has pytrees with static fields, which only the target can supply."""

    def info(self, obj: Any) -> Any:
        return bool(obj.checkpoint_best_modules["modules"])

    def needs_preparing(self, obj: Any, saved: Saved) -> bool:
        return bool(saved.info) and not self.info(obj)

    def prepare(self, obj: Any, saved: Saved) -> None:
        def copy_of(module: Any) -> Any:
            if type(module) is dict:
                return {name: copy_of(each) for name, each in module.items()}
            return copy.deepcopy(obj._get_internal_value(module))

        obj.checkpoint_best_modules["modules"] = copy_of(obj.checkpoint_modules)


class JaxModel(Adapter):
    """Unlike other linen modules, it holds its parameters and the count from which it makes keys."""

    skip = frozenset({"_state", "_id", "_parent_ref", "parent", "scope", "name"})  # linen's own
    when_registered = "never"

    def why_inexact(self, obj: Any) -> str | None:
        if not is_a(type(obj), "skrl", "GaussianMixin", "CategoricalMixin", "MultiCategoricalMixin"):
            return None
        return (
            "skips a random key whenever jit compiles it, so a resumed run samples other actions. All its values come "
            "back. For an exact resume, use skrl's agents for torch"
        )


class Trainer(Adapter):
    skip = frozenset({"_progress"})

    def get(self, obj: Any) -> Any:
        """Its first step puts a lone agent into a list, so a fresh one is shown that way too."""
        agents = obj.agents if isinstance(obj.agents, list | tuple) else [obj.agents]
        return super().get(obj) | {"agents": agents}


class Skrl(Framework):
    def __init__(self) -> None:
        advice = "Use a StepTrainer: for timestep in run.loop(range(timesteps), every=1000): trainer.train()"
        calls = "base:Trainer.train", "sequential:SequentialTrainer.train", "parallel:ParallelTrainer.train"
        backends = "torch", "jax", "warp"
        self.training_calls = {f"skrl.trainers.{backend}.{call}": advice for backend in backends for call in calls}


FRAMEWORK = Skrl()


def adapter_for(cls: type) -> Adapter | None:
    if is_a(cls, "skrl", "SummaryWriter"):
        return Code()
    if methods_of(cls):
        return None
    is_jax = any(base.__module__.startswith("skrl.") and ".jax." in base.__module__ for base in cls.__mro__)
    if is_jax and is_a(cls, "skrl", "Model"):
        return JaxModel()
    if is_a(cls, "skrl", "Agent", "MultiAgent"):
        return JaxAgent() if is_jax else Agent()
    return Trainer() if is_a(cls, "skrl", "StepTrainer") else None
