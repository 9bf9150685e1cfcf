"""torch: which adapter serves which class."""

from typing import Any

import torch

from rlstash.tree.adapter import Adapter, Framework
from rlstash.tree.adapters import is_a
from rlstash.tree.adapters.torch import ddp, devices, generators
from rlstash.tree.adapters.torch.modules import Module
from rlstash.tree.adapters.torch.optimizers import Optimizer, Scaler
from rlstash.tree.adapters.torch.tensors import ARRAYS, LazyTensors, dtype_name, torch_dtype
from rlstash.tree.adapters.torch.zero import Zero
from rlstash.tree.general import Code, Value, methods_of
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
        return isinstance(obj, (torch.optim.Optimizer, schedulers.LRScheduler, schedulers.ReduceLROnPlateau, _SCALER))


FRAMEWORK = Torch()

_VALUES: dict[type, Adapter] = {
    torch.Size: Value("torch.Size", tuple, lambda sizes, _: torch.Size(sizes)),
    torch.dtype: Value("torch.dtype", dtype_name, lambda name, _: torch_dtype(name)),
    # Where things run is the target's choice.
    torch.device: Value("torch.device", str, lambda name, own: torch.device(name) if own is None else own),
}
_SCALER = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)  # it moved in 2.3
_SUMMARY_WRITER = "torch.utils.tensorboard.writer:SummaryWriter"  # by name, since its import needs TensorBoard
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
        return ARRAYS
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


def _is_code(cls: type) -> bool:
    is_communication = is_a(cls, "torch", "ProcessGroup", "Reducer", "Logger")  # not every build of torch has them
    return is_communication or issubclass(cls, _CODE) or _SUMMARY_WRITER in map(class_name, cls.__mro__)
