"""torch: tensors, modules, optimizers and generators. Schedulers need only their `state_dict`."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Iterator
from operator import methodcaller
from typing import Any

import numpy as np
import torch

from rlstash.errors import InexactWarning, UnsupportedState, warn
from rlstash.tree import memory, registry
from rlstash.tree.adapter import Adapter, Code, Methods, Saved, Value, attributes, set_attributes
from rlstash.tree.nodes import decode_dtype

_MACHINERY = frozenset(vars(torch.nn.Module())) - {"training"} | {"_compiled_call_impl", "_flat_weight_refs"}
_WRAPPERS = ("torch._dynamo", "torch.jit", "torch.nn.parallel", "torch.distributed", "torch.fx", "torch.ao")
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_pinned = threading.local()


@functools.cache
def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    try:
        return decode_dtype(name) if name.startswith(("bfloat", "float8")) else np.dtype(name)
    except (KeyError, TypeError):
        raise UnsupportedState(f"{dtype} has no stored form. Convert the tensor to a plain dtype") from None


def _torch_dtype(name: str) -> Any:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedState(f"this version of torch has no dtype {name!r}")
    return dtype


def as_tensor(array: np.ndarray) -> Any:
    """A tensor on the array's own memory."""
    if array.dtype.isbuiltin == 2:  # one of ml_dtypes
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(_torch_dtype(array.dtype.name))
    return torch.from_numpy(array)


_tensor = as_tensor


def _is_parameter(tensor: Any) -> bool:
    return type(tensor) is not torch.Tensor and isinstance(tensor, torch.nn.Parameter)  # isinstance is slow here


def _device(name: str) -> Any:
    """The stored device, or the CPU if this machine lacks it."""
    kind, _, index = name.partition(":")
    if kind == "cuda" and int(index or 0) < torch.cuda.device_count():
        return torch.device(name)
    return torch.device(name if kind == "mps" and torch.backends.mps.is_available() else "cpu")


class Tensors(memory.Arrays):
    kind = "torch"

    def dtype(self, array: Any) -> np.dtype[Any]:
        return _numpy_dtype(array.dtype)

    def flags(self, array: Any) -> dict[str, Any]:
        if array.layout is not torch.strided or array.is_meta or array.is_nested:
            raise UnsupportedState("only dense tensors that hold data can be stored. Keep tensor.to_dense() instead")
        flags: dict[str, Any] = {"kind": "torch"}
        if not array.is_cpu:
            flags["device"] = str(array.device)
        if array.requires_grad and array.is_leaf:
            flags["requires_grad"] = True
        if _is_parameter(array):
            flags["parameter"] = True
        return flags

    def grad(self, array: Any) -> Any:
        grad = array.grad if array.is_leaf else None
        if grad is not None and grad.is_sparse:  # as an embedding leaves it
            return grad._indices(), grad._values()
        return grad

    def host(self, array: Any) -> Any:
        if not array.is_cpu:
            return None
        dtype = _numpy_dtype(array.dtype)
        if dtype.isbuiltin == 2:
            return array.detach().view(_INTEGERS[dtype.itemsize]).numpy().view(dtype)
        return array.numpy(force=array.requires_grad or array.is_conj() or array.is_neg())

    def contiguous(self, array: Any) -> bool:
        return bool(array.is_contiguous())

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def span(self, array: Any) -> memory.Span | None:
        size = array.element_size()
        return memory.span(array.data_ptr(), array.shape, [step * size for step in array.stride()], size)

    def writable(self, array: Any) -> bool:
        plain = array.layout is torch.strided and not (array.is_meta or array.is_conj() or array.is_neg())
        return plain and array.grad_fn is None

    def is_parameter(self, array: Any) -> bool:
        return _is_parameter(array) or bool(array.requires_grad and array.is_leaf)

    def scratch(self, size: int) -> np.ndarray:
        if len(getattr(_pinned, "bytes", ())) < size:
            length = max(size, memory.WINDOW + 64)
            _pinned.bytes = torch.empty(length, dtype=torch.uint8, pin_memory=torch.cuda.is_available()).numpy()
        return np.asarray(_pinned.bytes[:size])

    def read_block(self, block: Any, out: np.ndarray) -> None:
        as_tensor(out).copy_(block.detach())

    def write_block(self, block: Any, data: np.ndarray) -> None:
        block.detach().copy_(as_tensor(data))

    def empty(self, dtype: np.dtype[Any], shape: tuple[int, ...], flags: dict[str, Any], target: Any) -> Any:
        device = _device(flags.get("device", "cpu")) if target is None or target.is_meta else target.device
        axes = flags.get("axes", range(len(shape)))
        return torch.empty_permuted(shape, list(axes), dtype=_torch_dtype(dtype.name), device=device)

    def finish(self, array: Any, flags: dict[str, Any], target: Any, grad: Any) -> Any:
        wanted = bool(flags.get("requires_grad"))
        if array is not target and flags.get("parameter"):
            array = torch.nn.Parameter(array, wanted)
        elif array is target:
            torch.autograd.graph.increment_version(array)  # it was written behind autograd's back
        # A bare state_dict or another tool's array says nothing of training, so a parameter keeps its own setting.
        if flags.get("parameter") or (flags.get("kind") == "torch" and not _is_parameter(array)):
            array.requires_grad_(wanted)
            if isinstance(grad, tuple):
                grad = torch.sparse_coo_tensor(*grad, array.shape, check_invariants=True)
            array.grad = grad if grad is None else grad.to(array.device)
        return array


ARRAYS = Tensors()


class LazyTensors(Tensors):
    """A lazy module's parameter before its first forward. It takes the stored shape."""

    def flags(self, array: Any) -> dict[str, Any]:
        raise UnsupportedState("this lazy parameter has no value yet. Run one forward pass before the first save")

    def grad(self, array: Any) -> Any:
        return None

    def prepare(self, array: Any, saved: Saved) -> None:
        if torch.nn.parameter.is_lazy(array):  # a tied one is met twice
            array.materialize(saved.info[0])


class Module(Adapter):
    """The `state_dict`, and on the side what that leaves out: modes, other buffers and plain attributes."""

    kind = "torch.Module"
    strict = True

    def get(self, obj: Any) -> Any:
        module = _unwrap(obj)
        try:
            state = module.state_dict(keep_vars=True)  # the parameters themselves, so that sharing shows
        except TypeError:
            state = module.state_dict()
        return {name: value for name, value in state.items() if not self.skips(name)} if self.skip else dict(state)

    def skips(self, name: str) -> bool:
        return name in self.skip or name.partition(".")[0] in self.skip

    def modules(self, obj: Any) -> Iterator[tuple[str, Any]]:
        for name, module in _unwrap(obj).named_modules():
            if not (self.skip and self.skips(name)):
                yield name and name + ".", module

    def extra(self, obj: Any) -> dict[str, Any] | None:
        found = {}
        for prefix, module in self.modules(obj):
            own, cls = vars(module), type(module)
            if cls.__module__.startswith(_WRAPPERS):
                found[prefix + "training"] = module.training
                continue
            skip = registry.adapter_for(cls).skip
            for name, value in own.items():
                if name not in _MACHINERY and name not in skip:
                    found[prefix + name] = value
            for name in sorted(module._non_persistent_buffers_set - skip):
                found[prefix + name] = module._buffers.get(name)
        return found

    def check(self, obj: Any, saved: Saved) -> Iterator[str]:
        if any(parameter.is_meta for parameter in obj.parameters()):
            yield "the module is on the meta device, where it can hold no values. Call to_empty() on it first"

    def expected(self, obj: Any, state: dict[Any, Any], keys: list[Any]) -> dict[Any, Any]:
        if len(state) == len(keys):
            return state
        unset = (prefix + name for prefix, m in self.modules(obj) for name in m._buffers if m._buffers[name] is None)
        return state | {name: None for name in unset if name in keys}

    def set(self, obj: Any, state: Any) -> None:
        module = _unwrap(obj)
        for prefix, child in self.modules(obj):
            for name, value in list(child._buffers.items()):
                if value is None and prefix + name in state:
                    child._buffers[name] = state[prefix + name]
        # Its own tensors are filled already and copy onto themselves for free. This runs its hooks for the rest.
        own = module.state_dict()
        full: Any = OrderedDict(own | state)
        full._metadata = getattr(own, "_metadata", None)
        module.load_state_dict(full)

    def set_extra(self, obj: Any, extra: dict[str, Any]) -> None:
        modules = dict(self.modules(obj))
        for key, value in extra.items():
            name = key.rpartition(".")[2]
            module = modules.get(key.removesuffix(name))
            if module is None or name in _MACHINERY or name in registry.adapter_for(type(module)).skip:
                continue
            if name == "training":
                module.training = value
            elif not type(module).__module__.startswith(_WRAPPERS):
                (module._buffers if name in module._buffers else vars(module))[name] = value


def _unwrap(module: Any) -> Any:
    """Past `torch.compile`, so that compiled and plain models take each other's checkpoints."""
    return module._orig_mod if type(module).__name__ == "OptimizedModule" else module


class Optimizer(Adapter):
    kind = "torch.Optimizer"

    def info(self, obj: Any) -> Any:
        lazy = torch.nn.parameter.is_lazy
        return [[None if lazy(p) else list(p.shape) for p in group["params"]] for group in obj.param_groups]

    def get(self, obj: Any) -> Any:
        return obj.state_dict()

    def extra(self, obj: Any) -> dict[str, Any] | None:
        """The attributes of a home-made optimizer, such as a count of steps."""
        if type(obj).__module__.startswith("torch.") or type(obj).state_dict is not torch.optim.Optimizer.state_dict:
            return None
        own = attributes(obj, self.skip | {"defaults", "state", "param_groups", "step", "_opt_called"})
        return {name: value for name, value in own.items() if not name.startswith("_optimizer_")}

    def check(self, obj: Any, saved: Saved) -> Iterator[str]:
        stored, mine = saved.info, self.info(obj)
        if stored is None:  # a bare state_dict
            if not {"state", "param_groups"} <= set(saved.keys):
                yield f"stored a dict that is no optimizer's state, but the target has a {type(obj).__name__}"
            return
        if list(map(len, stored)) != list(map(len, mine)):
            yield f"stored groups of {list(map(len, stored))} parameters, but the target has {list(map(len, mine))}"
            return
        for group, pair in enumerate(zip(stored, mine, strict=True)):
            for index, (old, new) in enumerate(zip(*pair, strict=True)):
                if old != new and None not in (old, new):
                    yield f"parameter {index} of group {group} had shape {tuple(old)}, not {tuple(new)}"

    def set(self, obj: Any, state: Any) -> None:
        moments = state.get("state", {})
        for entry in moments.values():
            entry.update({name: as_tensor(value) for name, value in entry.items() if isinstance(value, np.ndarray)})
        groups = list(obj.param_groups)
        obj.load_state_dict(state)
        for old, new, stored in zip(groups, list(obj.param_groups), state.get("param_groups", ()), strict=False):
            if old is not new:  # loading makes new groups, but others may hold the old ones
                old.clear()
                old.update(new)
            for index, parameter in zip(stored["params"], new["params"], strict=True):
                for name, value in moments.get(index, {}).items():  # loading casts them to the parameter's dtype
                    loaded = obj.state[parameter].get(name)
                    if torch.is_tensor(value) and torch.is_tensor(loaded) and loaded.dtype != value.dtype:
                        obj.state[parameter][name] = value.to(loaded.device)
        obj.param_groups[:] = groups

    def set_extra(self, obj: Any, extra: dict[str, Any]) -> None:
        set_attributes(obj, extra)


class Generator(Adapter):
    kind = "torch.Generator"
    rebuilds = opaque = True

    def info(self, obj: Any) -> Any:
        return str(obj.device)

    def new(self, cls: Any, info: Any) -> Any:
        return torch.Generator(_device(info))

    def get(self, obj: Any) -> Any:
        return {"device": obj.device.type, "state": obj.get_state().numpy()}

    def set(self, obj: Any, state: Any) -> None:
        if state["device"] == obj.device.type:
            obj.set_state(torch.from_numpy(state["state"]))
        else:
            warn(
                f"The state of a {state['device'].upper()} generator was not used, since this one is on "
                f"{obj.device}: its draws will differ.",
                InexactWarning,
            )


class Scaler(Methods):
    def check(self, obj: Any, saved: Saved) -> Iterator[str]:
        if obj.is_enabled() and not saved.keys:
            yield "stored a disabled GradScaler, but the target's is enabled"


class Distribution(Adapter):
    """Policies keep their last one as an attribute, which a fresh policy lacks."""

    kind = "torch.Distribution"
    rebuilds = True


def get_global_rng() -> dict[str, Any]:
    state: dict[str, Any] = {"torch": torch.get_rng_state().numpy().tobytes()}
    if torch.cuda.is_initialized():
        state["cuda"] = [each.numpy().tobytes() for each in torch.cuda.get_rng_state_all()]
    return state


def set_global_rng(state: dict[str, Any]) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(state["torch"]), dtype=torch.uint8))
    stored = state.get("cuda", [])
    devices = torch.cuda.device_count() if stored else 0
    for index, raw in enumerate(stored[:devices]):
        torch.cuda.set_rng_state(torch.frombuffer(bytearray(raw), dtype=torch.uint8), index)
    if len(stored) > devices:
        warn(
            f"The checkpoint has the generator state of {len(stored)} CUDA device(s), but this machine has {devices}. "
            "The rest is unused, so the run will not go on bit for bit.",
            InexactWarning,
        )


_VALUES: dict[type, Adapter] = {
    torch.Size: Value("torch.Size", tuple, lambda sizes, _: torch.Size(sizes)),
    torch.dtype: Value("torch.dtype", lambda dtype: str(dtype)[6:], lambda name, _: _torch_dtype(name)),
    # Where things run is the target's choice.
    torch.device: Value("torch.device", str, lambda name, own: torch.device(name) if own is None else own),
}


def adapter_for(cls: type) -> Adapter | None:
    if cls in _VALUES:
        return _VALUES[cls]
    if issubclass(cls, torch.nn.parameter.UninitializedTensorMixin):
        return LazyTensors()
    if issubclass(cls, torch.Tensor):
        return ARRAYS
    if issubclass(cls, torch.nn.Module):
        return Module()
    if issubclass(cls, torch.optim.Optimizer):
        return Optimizer()
    if issubclass(cls, torch.amp.GradScaler):
        return Scaler("state_dict", methodcaller("state_dict"), lambda obj, state: obj.load_state_dict(state))
    if issubclass(cls, torch.Generator):
        return Generator()
    if issubclass(cls, torch.distributions.Distribution | torch.distributions.Transform):
        return Distribution()
    code = (torch.utils.hooks.RemovableHandle, torch.jit.ScriptFunction, torch.layout, torch.memory_format)
    return Code() if issubclass(cls, (*code, torch.distributions.constraints.Constraint)) else None
