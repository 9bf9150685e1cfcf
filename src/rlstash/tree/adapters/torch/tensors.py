"""Tensors, on the CPU or on a device."""

import functools
import itertools
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from rlstash.errors import UnsupportedState
from rlstash.tree import releases
from rlstash.tree.adapter import Saved
from rlstash.tree.adapters.torch import devices
from rlstash.tree.array_adapter import NUMPY, ArrayAdapter, Usual
from rlstash.tree.dtypes import DType, decode_dtype, is_extension
from rlstash.tree.nodes import Flags
from rlstash.tree.spans import Span, Stretch, span_of

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size
_USUAL_DTYPES = {torch.float16, torch.float32, torch.float64, torch.int32, torch.int64, torch.uint8, torch.bool}
_REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin}
_MOST_GRAPH_STEPS = 30
_ROOM_FOR_EACH_HANDLE = 1 << 48


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _numpy_dtype(dtype: Any) -> DType:
    name = dtype_name(dtype)
    try:
        return decode_dtype(name) if name.startswith(("bfloat", "float8")) else np.dtype(name)
    except (KeyError, TypeError):
        raise UnsupportedState(f"{dtype} has no stored form. Convert the tensor to a plain dtype") from None


def torch_dtype(name: str) -> Any:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedState(f"this version of torch has no dtype {name!r}")
    return dtype


def as_tensor(array: np.ndarray) -> Any:
    """Return a tensor on the array's own memory."""
    if is_extension(array.dtype):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(torch_dtype(array.dtype.name))
    return torch.from_numpy(array)


def _is_parameter(tensor: Any) -> bool:
    """As `isinstance` would say, which is slow for this class. A subclass of `Tensor` is marked instead."""
    cls = type(tensor)
    return cls is not torch.Tensor and (issubclass(cls, torch.nn.Parameter) or getattr(tensor, "_is_param", False))


def _is_freed(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and bool(tensor.numel()) and not tensor.untyped_storage().nbytes()


class Tensors(ArrayAdapter):
    kind = "torch"
    training_flags = "parameter", "requires_grad"
    held_by_models = True

    def usual(self, array: Any) -> Usual | None:
        cls = type(array)
        is_parameter = cls is torch.nn.Parameter
        if not (is_parameter or cls is torch.Tensor) or not array.is_cpu or not array.is_leaf:
            return None
        if array.dtype not in _USUAL_DTYPES or array.layout is not torch.strided or array.is_nested:
            return None
        if not array.is_contiguous() or array._base is not None or array.storage_offset() or not array.data_ptr():
            return None
        grad = array.grad
        if grad is not None and grad.is_sparse:
            return None
        flags: Flags = {"kind": "torch"}
        if array.requires_grad:
            flags["requires_grad"] = True
        if is_parameter:
            flags["parameter"] = True
        return array.numpy(force=True), array.data_ptr(), flags, grad

    def shape(self, array: Any) -> tuple[int, ...]:
        return tuple(array.shape)

    def dtype(self, array: Any) -> DType:
        return _numpy_dtype(array.dtype)

    def flags(self, array: Any) -> Flags:
        if array.layout is not torch.strided or array.is_meta or array.is_nested:
            raise UnsupportedState("only dense tensors that hold data can be stored. Keep tensor.to_dense() instead")
        flags: Flags = {"kind": "torch"}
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

    def is_computed(self, array: Any) -> bool:
        return array.grad_fn is not None

    def awaits_backward(self, array: Any) -> bool:
        steps = [array.grad_fn]
        for step in itertools.islice(steps, _MOST_GRAPH_STEPS):  # grows as it goes
            try:
                for name in dir(step):
                    if name.startswith("_saved_"):
                        getattr(step, name)
            except RuntimeError:  # a backward pass has freed what it saved
                return False
            steps += [earlier for earlier, _ in step.next_functions if earlier is not None]
        return True

    def host(self, array: Any) -> Any:
        if _is_freed(array):
            raise UnsupportedState("its memory has been freed, as FSDP frees a gathered parameter. Save the model")
        if not array.is_cpu:
            return None
        dtype = _numpy_dtype(array.dtype)
        if is_extension(dtype):
            return array.detach().view(_INTEGERS[dtype.itemsize]).numpy().view(dtype)
        return array.numpy(force=True)  # it copies only what is lazily conjugated or negated

    def contiguous(self, array: Any) -> bool:
        return bool(array.is_contiguous())

    def address(self, array: Any) -> int:
        pointer = int(array.data_ptr())
        if array.is_cpu or array.is_cuda:
            return pointer
        # Elsewhere, as on MPS, a storage's pointer may be that of a small handle, or null. Each gets room of its own.
        offset = int(array.storage_offset() * array.element_size())
        return (pointer - offset or id(array)) * _ROOM_FOR_EACH_HANDLE + offset

    def device(self, array: Any) -> str | None:
        return None if array.is_cpu else str(array.device)

    def lies_as_saved(self, array: Any, flags: Flags) -> bool:
        return "mesh" not in flags and self.device(array) == flags.get("device")

    def identity(self, array: Any) -> object:
        """The address would not do: the allocator hands a freed block to the next tensor of its size."""
        return StorageWeakRef(array.untyped_storage()), self.span(array)

    def edit_count(self, array: Any) -> int:
        return 0 if array.is_inference() else int(array._version)

    def bounds(self, array: Any) -> tuple[int, int]:
        if not array.is_contiguous():
            return super().bounds(array)
        low = array.data_ptr() if array.is_cpu else self.address(array)  # a save asks for those of every tensor
        return low, low + array.nbytes

    def span(self, array: Any) -> Span | None:
        size = array.element_size()
        return span_of(self.address(array), array.shape, [step * size for step in array.stride()], size)

    def offset_in_larger(self, array: Any) -> int | None:
        if type(array) is not torch.Tensor or array.layout is not torch.strided or array.is_nested:
            return None
        offset = array.storage_offset()
        if not offset and (array._base is None or array.untyped_storage().nbytes() <= array.nbytes):
            return None
        return int(offset * array.element_size()) if array.numel() else None

    def is_borrowed(self, array: Any) -> bool:
        if self.offset_in_larger(array) is not None:
            return True
        is_plain = type(array) is torch.Tensor and array.layout is torch.strided and not array.is_nested
        return is_plain and array.is_cpu and not _is_resizable(array.untyped_storage())  # as from `from_numpy`

    def view_of(self, base: Any, place: Span, dtype: DType, shape: tuple[int, ...]) -> Any:
        if isinstance(base, np.ndarray):
            view = NUMPY.view_of(base, place, dtype, shape)
            return None if view is None else as_tensor(view)
        if not isinstance(base, torch.Tensor) or self.dtype(base) != dtype:
            return None
        strides = [stride // dtype.itemsize for stride in place.strides]
        return base.detach().as_strided(shape, strides, base.storage_offset() + place.address // dtype.itemsize)

    def has_plain_memory(self, array: Any) -> bool:
        is_dense = type(array) in (torch.Tensor, torch.nn.Parameter) and array.layout is torch.strided
        return is_dense and not (array.is_meta or array.is_nested or array.is_quantized)

    def outline(self, array: Any) -> object:
        return None if array.is_nested or torch.nn.parameter.is_lazy(array) else array.shape

    def writable(self, array: Any) -> bool:
        plain = array.layout is torch.strided and not (array.is_meta or array.is_conj() or array.is_neg())
        return plain and array.grad_fn is None

    def is_parameter(self, array: Any) -> bool:
        return _is_parameter(array) or bool(array.requires_grad and array.is_leaf)

    def why_no_values(self, array: Any) -> str | None:
        return "is on the meta device. Call to_empty() on the module first" if array.is_meta else None

    def nbytes(self, array: Any) -> int:
        return int(array.nbytes)

    def scratch(self, size: int) -> np.ndarray:
        return devices.scratch(size)

    def read_block(self, block: Any, out: np.ndarray) -> None:
        devices.wait_for(block.device)
        as_tensor(out).copy_(block.detach())

    def write_block(self, block: Any, data: np.ndarray) -> None:
        devices.wait_for(block.device)
        devices.write(block.detach(), as_tensor(data))

    def read_stretches(self, stretches: list[Stretch], out: np.ndarray) -> None:
        devices.download(stretches, as_tensor(out))

    def write_stretches(self, stretches: list[Stretch], data: np.ndarray) -> None:
        devices.upload(stretches, as_tensor(data))

    def likeness(self, array: Any) -> Hashable:
        is_plain = type(array) is torch.Tensor and self.has_plain_memory(array)
        if not is_plain or array.requires_grad or array.grad is not None:
            return None
        return array.dtype, array.shape, array.stride(), array.device

    def sample(self, array: Any, count: int) -> np.ndarray | None:
        if array.is_cpu or not (self.has_plain_memory(array) and array.is_contiguous()):
            return super().sample(array, count)
        return self.to_numpy(array.detach().view(-1)[:: max(1, array.numel() // count) | 1])

    def host_copy(self, array: Any) -> Any:
        return array.to("cpu", copy=True)

    @releases.explained()
    def write_all(self, arrays: list[Any], copies: list[Any]) -> None:
        torch._foreach_copy_(arrays, copies)

    def empty(self, dtype: DType, shape: tuple[int, ...], flags: Flags, target: Any) -> Any:
        has_target = target is not None and not target.is_meta
        device = target.device if has_target else devices.stored_device(flags.get("device", "cpu"))
        axes = flags.get("axes", range(len(shape)))
        return torch.empty_permuted(shape, list(axes), dtype=torch_dtype(dtype.name), device=device)

    def finish(self, array: Any, flags: Flags, target: Any, grad: Any) -> Any:
        wanted = bool(flags.get("requires_grad"))
        if "partial" in flags and not self.is_sharded:
            array = _reduced(array, flags["partial"])
        if array is not target and flags.get("parameter"):
            array = torch.nn.Parameter(array, wanted)
        elif array is target and not array.is_inference():
            torch.autograd.graph.increment_version(array)  # it was written behind autograd's back
        # A bare state_dict or another tool's array says nothing of training, so a parameter keeps its own setting.
        if flags.get("parameter") or (flags.get("kind") == self.kind and not _is_parameter(array)):
            if array.requires_grad != wanted:  # an inference tensor refuses even the setting that it has
                array.requires_grad_(wanted)
            array.grad = None if grad is None else _as_grad(grad, array)
        return array


def _reduced(shares: Any, reduction: str | float) -> Any:
    """Return the value of a `Partial` DTensor, from each rank's share of it."""
    if isinstance(reduction, float):
        return torch.linalg.vector_norm(shares, reduction, 0)
    if reduction not in _REDUCTIONS:
        raise UnsupportedState(f"a DTensor that awaits the reduction {reduction!r} fits only the mesh that saved it")
    return _REDUCTIONS[reduction](shares, 0).to(shares.dtype)


def _is_resizable(storage: Any) -> bool:
    if hasattr(storage, "resizable"):
        return bool(storage.resizable())
    try:
        storage.resize_(-1)  # torch 2.1 tells only by its reason for refusing this
    except RuntimeError as error:
        return "not resizable" not in str(error)
    return True


def _as_grad(stored: Any, tensor: Any) -> Any:
    if isinstance(stored, tuple):
        stored = torch.sparse_coo_tensor(*stored, tensor.shape, device=tensor.device, check_invariants=True)
    return stored.to(tensor.device)


ARRAYS = Tensors()


class PendingTensors(Tensors):
    """The result of a collective, as tensor-parallel layers return it. Its memory is that of the tensor in it."""

    def host(self, array: Any) -> Any:
        return ARRAYS.host(awaited(array))

    def address(self, array: Any) -> int:
        return ARRAYS.address(awaited(array))

    def bounds(self, array: Any) -> tuple[int, int]:
        return ARRAYS.bounds(awaited(array))

    def identity(self, array: Any) -> object:
        return ARRAYS.identity(awaited(array))


def is_pending(cls: type) -> bool:
    return cls.__name__ == "AsyncCollectiveTensor"


def awaited(tensor: Any) -> Any:
    if not is_pending(type(tensor)):
        return tensor
    tensor.trigger_wait()
    return tensor.elem


class LazyTensors(Tensors):
    """A lazy module's parameter before its first forward. It takes the stored shape."""

    def flags(self, array: Any) -> Flags:
        raise UnsupportedState("this lazy parameter has no value yet. Run one forward pass before the first save")

    def grad(self, array: Any) -> Any:
        return None

    def device(self, array: Any) -> str | None:
        return None if array.device.type == "cpu" else str(array.device)  # a lazy one refuses `is_cpu`

    def prepare(self, array: Any, saved: Saved) -> None:
        if torch.nn.parameter.is_lazy(array):  # a tied one is met twice
            shape, _dtype = saved.info
            torch.nn.parameter.UninitializedTensorMixin.materialize(array, shape)  # a subclass may add axes
