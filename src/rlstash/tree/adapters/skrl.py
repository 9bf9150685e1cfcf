"""skrl, whose agents and trainers are plain attributes but for where they report."""

from rlstash.tree.adapter import Adapter, Framework
from rlstash.tree.general import Code, methods_of
from rlstash.tree.nodes import class_name


class Agent(Adapter):
    """Its folder's name has the time in it, and only the one that this start has made is sure to exist."""

    skip = frozenset({"experiment_dir"})


class Trainer(Adapter):
    skip = frozenset({"_progress"})


class Skrl(Framework):
    def __init__(self) -> None:
        advice = "Use a StepTrainer: for timestep in run.loop(range(timesteps), every=1000): trainer.train()"
        calls = "base:Trainer.train", "sequential:SequentialTrainer.train", "parallel:ParallelTrainer.train"
        backends = "torch", "jax", "warp"
        self.training_calls = {f"skrl.trainers.{backend}.{call}": advice for backend in backends for call in calls}


FRAMEWORK = Skrl()


def adapter_for(cls: type) -> Adapter | None:
    names = {class_name(base) for base in cls.__mro__}
    if "skrl.utils.tensorboard:SummaryWriter" in names:
        return Code()
    if methods_of(cls):
        return None
    if any(name.startswith("skrl.") and name.endswith((".base:Agent", ".base:MultiAgent")) for name in names):
        return Agent()
    return Trainer() if any(name.startswith("skrl.") and name.endswith(":StepTrainer") for name in names) else None
