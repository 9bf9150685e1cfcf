"""JAX: arrays, typed keys, registered pytrees, and flax's nnx objects."""

import dataclasses
import itertools
from typing import Any

import jax
import numpy as np

from rlstash.errors import UnsupportedState
from rlstash.tree import memory
from rlstash.tree.adapter import Adapter, Code, Frozen

_SETTINGS = {"Device", "Mesh", "AbstractMesh", "Sharding", "PartitionSpec", "P", "PyTreeDef", "AbstractValue"}


def _is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _data(array: Any) -> Any:
    return jax.random.key_data(array) if _is_key(array) else array


class Arrays(memory.Arrays):
    """They are immutable, so a restore reads into NumPy and hands that to JAX."""

    kind = "jax"
    immutable = True

    def dtype(self, array: Any) -> np.dtype[Any]:
        return np.dtype(np.uint32 if _is_key(array) else array.dtype)

    def shape(self, array: Any) -> tuple[int, ...]:
        return tuple(jax.eval_shape(jax.random.key_data, array).shape if _is_key(array) else array.shape)

    def flags(self, array: Any) -> dict[str, Any]:
        if isinstance(array, jax.core.Tracer):
            raise UnsupportedState("it is a tracer. Save outside jit, grad and vmap")
        if array.is_deleted():
            raise UnsupportedState("this array was donated or deleted. Put the function's result back into the state")
        if _is_key(array):
            return {"kind": "jax", "key": str(jax.random.key_impl(array))}
        if not array.is_fully_addressable:
            raise UnsupportedState("this array spans several hosts. Gather it first")
        return {"kind": "jax", "weak": True} if array.weak_type else {"kind": "jax"}

    def host(self, array: Any) -> Any:
        array = _data(array) if _is_key(array) else array
        if array.nbytes > memory.WINDOW and [device.platform for device in array.devices()] != ["cpu"]:
            return None  # a whole copy on the host would stay cached on the array
        return np.asarray(array)

    def contiguous(self, array: Any) -> bool:
        return False

    def span(self, array: Any) -> None:
        return None

    def writable(self, array: Any) -> bool:
        return False

    def empty(self, dtype: np.dtype[Any], shape: tuple[int, ...], flags: dict[str, Any], target: Any) -> Any:
        if jax.dtypes.canonicalize_dtype(dtype) != dtype and flags.get("kind") == "jax":
            raise UnsupportedState(
                f"JAX would narrow a stored {dtype} array. Turn on jax_enable_x64, as when it was saved"
            )
        if "axes" in flags:
            return super().empty(dtype, shape, flags, target)
        # On the CPU, JAX adopts memory that is aligned like this, and copies any other.
        size = int(np.prod(shape)) * dtype.itemsize
        raw = np.empty(size + 64, np.uint8)
        start = -raw.ctypes.data % 64
        return raw[start : start + size].view(dtype).reshape(shape)

    def finish(self, array: Any, flags: dict[str, Any], target: Any, grad: Any) -> Any:
        placed = getattr(target, "committed", isinstance(target, jax.ShapeDtypeStruct))
        if "key" in flags or (target is not None and _is_key(target) and "kind" not in flags):
            array = jax.random.wrap_key_data(array, impl=flags.get("key") or jax.random.key_impl(target))
        elif flags.get("weak"):
            array = _weak(array) if array.ndim else jax.numpy.asarray(array.item())
        return jax.device_put(array, target.sharding if placed and target.shape == array.shape else None)


def _weak(array: np.ndarray) -> Any:
    from jax._src.lax.lax import _convert_element_type  # no public function makes a weakly typed array from data

    return _convert_element_type(array, array.dtype, weak_type=True)


ARRAYS = Arrays()


class Pytree(Adapter):
    """A registered node. The target supplies the static part."""

    kind = "pytree"
    immutable = strict = True

    def flatten(self, obj: Any) -> tuple[dict[Any, Any], Any]:
        calls = itertools.count()  # the first is for `obj` itself, and all that lies below counts as a leaf
        pairs, treedef = jax.tree_util.tree_flatten_with_path(obj, lambda _: next(calls) > 0)
        return {_name(path[0]): child for path, child in pairs}, treedef

    def get(self, obj: Any) -> Any:
        return {name: child for name, child in self.flatten(obj)[0].items() if name not in self.skip}

    def set(self, obj: Any, state: Any) -> Any:
        if self.rebuilds and dataclasses.is_dataclass(obj) and not getattr(obj, "__dict__", True):
            return Frozen().set(obj, state)  # a blank instance, which cannot be flattened
        children, treedef = self.flatten(obj)
        return treedef.unflatten([state.get(name, child) for name, child in children.items()])


def _name(key: Any) -> Any:
    return next((getattr(key, field) for field in ("name", "key", "idx") if hasattr(key, field)), str(key))


class Nnx(Adapter):
    """A module, optimizer or stream of keys. They are mutable and share variables, so they are refilled in place."""

    kind = "flax.nnx"

    def skips(self, key: str) -> bool:
        return key in self.skip or key.startswith(("_pytree__", "_object__"))

    def get(self, obj: Any) -> Any:
        return {name: value for name, value in super().get(obj).items() if not self.skips(name)}


class Variable(Adapter):
    kind = "flax.Variable"
    strict = True

    def get(self, obj: Any) -> Any:
        return obj.get_raw_value() if hasattr(type(obj), "get_raw_value") else obj.raw_value

    def set(self, obj: Any, state: Any) -> None:
        if hasattr(type(obj), "set_raw_value"):
            obj.set_raw_value(state)
        else:
            obj.raw_value = state


def adapter_for(cls: type) -> Adapter | None:
    names = {(base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__}
    if names & {("jax", "Array"), ("jaxlib", "ArrayImpl"), ("jax", "PRNGKeyArray"), ("jax", "Tracer")}:
        return ARRAYS
    if cls is jax.ShapeDtypeStruct:
        return ARRAYS
    nnx = any(base.__module__.startswith("flax.nnx") for base in cls.__mro__)
    if nnx and ("flax", "Variable") in names:
        return Variable()
    if nnx and names & {("flax", "Pytree"), ("flax", "Object")}:
        return Nnx()
    if ("flax", "Module") in names:  # a linen module holds settings only
        return Code()
    params = getattr(cls, "__dataclass_params__", None)
    if jax.tree_util.is_tree_node(cls) and not (params and not params.frozen):
        return Pytree()
    own = {name for package, name in names if package in ("jax", "jaxlib")}
    return Code() if own & _SETTINGS or (own and any("__call__" in vars(base) for base in cls.__mro__)) else None
