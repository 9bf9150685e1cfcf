"""TorchRL: which adapter serves which class. Its `state_dict`s leave too much out, so most go by their attributes."""

from collections.abc import Callable
from types import MappingProxyType
from typing import Any

from rlstash.tree.adapter import Adapter, Framework
from rlstash.tree.adapters.torchrl import collectors, envs, modules, replay
from rlstash.tree.general import Code

# By name, since classes move between TorchRL's releases, and a release may lack some.
_MODULES: dict[str, Callable[[type], Adapter]] = {
    "MLP": modules.Network,
    "ConvNet": modules.Network,
    "Conv3dNet": modules.Network,
    "LossModule": modules.Loss,
    "Transform": modules.Transform,
    "EnvBase": envs.Env,
    "SerialEnv": envs.Serial,
    "ParallelEnv": envs.Parallel,
}
_OTHERS: dict[str, Callable[[], Adapter]] = {
    "TensorSpec": envs.Spec,
    "Box": envs.Box,
    "EnvCreator": Code,
    "Collector": collectors.Collector,
    "MultiSyncCollector": collectors.InIdleWorkers,
    "BaseCollector": collectors.InWorkers,
}
_REPLAY: dict[str, Callable[[], Adapter]] = {
    "ReplayBuffer": replay.Buffer,
    "Sampler": replay.Part,
    "Writer": replay.Part,
    "Storage": replay.Part,
    "TensorStorage": replay.Rows,
    "LazyMemmapStorage": replay.MappedRows,
}


class TorchRL(Framework):
    training_calls = MappingProxyType(
        {"torchrl.trainers.trainers:Trainer.train": "Write the loop yourself: for batch in run.loop(collector)"}
    )


FRAMEWORK = TorchRL()


def adapter_for(cls: type) -> Adapter | None:
    for name in [base.__name__ for base in cls.__mro__ if base.__module__.startswith("torchrl.")]:
        if name in _MODULES:
            return _MODULES[name](cls)
        if name in _OTHERS:
            return _OTHERS[name]()
        if name in _REPLAY and not _reaches_further(cls):
            return _REPLAY[name]()
        if "SegmentTree" in name:
            return replay.Priorities()
    return None


def _reaches_further(cls: Any) -> bool:
    """Say whether its `state_dict` may have what its attributes lack: it is the user's own, or asks a server."""
    module = str(cls.state_dict.__module__)
    return not module.startswith("torchrl.") or module.endswith((".ray_buffer", ".store"))
