"""TorchRL: which adapter serves which class. Its `state_dict`s leave too much out, so most go by their attributes."""

from torchrl.collectors import BaseCollector, Collector
from torchrl.data import ReplayBuffer, TensorSpec
from torchrl.data.replay_buffers import samplers, storages, writers
from torchrl.envs import EnvBase, EnvCreator, ParallelEnv, SerialEnv, Transform
from torchrl.modules import MLP, Conv3dNet, ConvNet
from torchrl.objectives import LossModule

from rlstash.tree.adapter import Adapter
from rlstash.tree.adapters.torchrl import collectors, envs, modules, replay
from rlstash.tree.general import Code

_REPLAY_PARTS = ReplayBuffer, storages.Storage, samplers.Sampler, writers.Writer


def adapter_for(cls: type) -> Adapter | None:
    if issubclass(cls, MLP | ConvNet | Conv3dNet):
        return modules.Network(cls)
    if issubclass(cls, LossModule):
        return modules.Loss(cls)
    if issubclass(cls, Transform):
        return modules.Transform(cls)
    if issubclass(cls, TensorSpec):
        return envs.Spec()
    if issubclass(cls, EnvBase):
        return _for_env(cls)
    if issubclass(cls, EnvCreator):
        return Code()
    if issubclass(cls, BaseCollector):
        return collectors.Collector() if issubclass(cls, Collector) else collectors.InWorkers()
    if issubclass(cls, _REPLAY_PARTS) and _has_torchrls_methods(cls):
        return _for_replay(cls)
    return replay.Priorities() if "SegmentTree" in cls.__name__ else None


def _for_env(cls: type) -> Adapter:
    if issubclass(cls, ParallelEnv):
        return envs.Parallel(cls)
    return envs.Serial(cls) if issubclass(cls, SerialEnv) else envs.Env(cls)


def _has_torchrls_methods(cls: type) -> bool:
    """A user's own `state_dict` may reach what the attributes do not, and so does that of a buffer in Ray."""
    module = cls.state_dict.__module__  # type: ignore[attr-defined]
    return bool(module.startswith("torchrl.") and not module.endswith((".ray_buffer", ".store")))


def _for_replay(cls: type) -> Adapter:
    if issubclass(cls, ReplayBuffer):
        return replay.Buffer()
    if issubclass(cls, storages.LazyMemmapStorage):
        return replay.MappedRows()
    return replay.Rows() if issubclass(cls, storages.TensorStorage) else replay.Part()
