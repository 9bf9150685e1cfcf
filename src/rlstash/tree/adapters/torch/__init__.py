"""torch: which adapter serves which class."""

from typing import Any

import torch

from rlstash.tree.adapter import Adapter, Framework
from rlstash.tree.adapters import is_a
from rlstash.tree.adapters.torch import ddp, devices, fsdp, generators
from rlstash.tree.adapters.torch.modules import Module
from rlstash.tree.adapters.torch.optimizers import Optimizer, Scaler
from rlstash.tree.adapters.torch.tensors import ARRAYS, LazyTensors, PendingTensors, dtype_name, is_pending, torch_dtype
from rlstash.tree.adapters.torch.zero import Zero
from rlstash.tree.general import Code, Refuse, Value, methods_of
from rlstash.tree.nodes import class_name


class Distribution(Adapter):
    """Policies keep their last one as an attribute, which a fresh policy lacks."""

    kind = "torch.Distribution"
    rebuilds = True
    accepts_dict = True
    holds_weights = False


class Loader(Adapter):
    caveat = (
        "is a DataLoader, whose place in an epoch lies in its iterator, so a resume begins the epoch again. Use "
        "torchdata's StatefulDataLoader. If each step takes whole epochs, leave it out of the state"
    )


class Torch(Framework):
    optional_code = ("RemovableHandle", "SummaryWriter")  # a script may make its writer when it first logs

    def why_inexact(self) -> str | None:
        return ddp.why_unsaved_matters()

    def get_global_rng(self) -> dict[str, Any]:
        return generators.get_global_rng()

    def set_global_rng(self, state: dict[str, Any]) -> None:
        generators.set_global_rng(state)

    def lacks_device(self, name: str) -> bool:
        return devices.is_missing(name)

    def is_model_state(self, entries: dict[Any, Any]) -> bool:
        return hasattr(entries, "_metadata")

    def serves_training(self, obj: object) -> bool:
        schedulers = torch.optim.lr_scheduler
        classes = torch.optim.Optimizer, schedulers.LRScheduler, schedulers.ReduceLROnPlateau, _SCALER
        return isinstance(obj, classes) or ddp.is_hook_state(obj)  # hooks that are out of step hang the job


FRAMEWORK = Torch()

_VALUES: dict[type, Adapter] = {
    torch.Size: Value("torch.Size", tuple, lambda sizes, _: torch.Size(sizes)),
    torch.dtype: Value("torch.dtype", dtype_name, lambda name, _: torch_dtype(name)),
    # Where things run is the target's choice.
    torch.device: Value("torch.device", str, lambda name, own: torch.device(name) if own is None else own),
}
_SCALER = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)  # it moved in 2.3
_SUMMARY_WRITER = "torch.utils.tensorboard.writer:SummaryWriter"  # by name, since its import needs TensorBoard
# They lay a job out, and hold no state. They go by name, since not every build of torch has them.
_OF_THE_JOB = "DeviceMesh", "ProcessGroup", "Placement", "Reducer", "Logger"
_CODE = (
    torch.utils.hooks.RemovableHandle,
    torch.jit.ScriptFunction,
    torch.layout,
    torch.memory_format,
    torch.distributions.constraints.Constraint,
)


def adapter_for(cls: type) -> Adapter | None:
    if cls in _VALUES:
        return _VALUES[cls]
    if issubclass(cls, torch.nn.parameter.UninitializedTensorMixin):
        return LazyTensors()
    if issubclass(cls, torch.Tensor):
        return ARRAYS if cls in (torch.Tensor, torch.nn.Parameter) else _for_tensor_subclass(cls)
    if issubclass(cls, torch.nn.Module):
        return Module(cls)
    if issubclass(cls, torch.optim.Optimizer):
        return Zero(cls) if is_a(cls, "torch", "ZeroRedundancyOptimizer") else Optimizer(cls)
    if issubclass(cls, _SCALER):
        return Scaler()
    if issubclass(cls, torch.Generator):
        return generators.Generator()
    if issubclass(cls, torch.distributions.Distribution | torch.distributions.Transform):
        return Distribution()
    return Code() if _is_code(cls) else _for_data(cls)


def _for_data(cls: type) -> Adapter | None:
    if methods_of(cls):
        return None
    if issubclass(cls, torch.utils.data.DataLoader):
        return Loader()
    return ddp.Sampler() if issubclass(cls, torch.utils.data.DistributedSampler) else None


def _for_tensor_subclass(cls: type) -> Adapter:
    if "torch.distributed.tensor:DTensor" in map(class_name, cls.__mro__):
        from rlstash.tree.adapters.torch.dtensors import DTENSORS  # it would import what only such a job needs

        return DTENSORS
    if is_a(cls, "torch", "DTensor", "ShardedTensorBase"):
        return Refuse(
            f"this {cls.__name__} lies on several ranks. Use the DTensors or fully_shard of torch 2.6 or later"
        )
    return PendingTensors() if is_pending(cls) else ARRAYS


def _is_code(cls: type) -> bool:
    if is_a(cls, "torch", *_OF_THE_JOB) or fsdp.is_machinery(cls):
        return True
    return issubclass(cls, _CODE) or _SUMMARY_WRITER in map(class_name, cls.__mro__)
