"""JAX's arrays and typed keys."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from rlstash.errors import UnsupportedState
from rlstash.tree import memory
from rlstash.tree.adapters.jax import devices
from rlstash.tree.array_adapter import NUMPY, ArrayAdapter
from rlstash.tree.dtypes import DType
from rlstash.tree.nodes import Flags
from rlstash.tree.spans import Stretch

_ALIGNMENT = 64  # on the CPU, JAX adopts memory that is aligned like this, and copies any other


def _is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _key_kind(key: Any) -> str:
    return str(key.dtype._impl.name)  # `key_impl` takes no abstract key, and older releases give no name with it


class JaxArrays(ArrayAdapter):
    """They are immutable, so a restore reads into NumPy and hands that to JAX."""

    kind = "jax"
    immutable = True
    scalars_change_dtype = True  # in the first step, when a weak type meets a strong one

    def dtype(self, array: Any) -> DType:
        return np.dtype(np.uint32 if _is_key(array) else array.dtype)

    def shape(self, array: Any) -> tuple[int, ...]:
        return tuple(jax.eval_shape(jax.random.key_data, array).shape if _is_key(array) else array.shape)

    def flags(self, array: Any) -> Flags:
        if isinstance(array, jax.core.Tracer):
            raise UnsupportedState("it is a tracer. Save outside jit, grad and vmap")
        if array.is_deleted():
            raise UnsupportedState("this array was donated or deleted. Put the function's result back into the state")
        if _is_key(array):
            return {"kind": "jax", "key": _key_kind(array)}
        if not array.is_fully_addressable:
            raise UnsupportedState("this array spans several hosts. Gather it first")
        return {"kind": "jax", "weak": True} if array.weak_type else {"kind": "jax"}

    def host(self, array: Any) -> Any:
        if _is_key(array):
            return np.asarray(jax.random.key_data(array))
        return np.asarray(array) if devices.is_in_host_memory(array) else None

    def identity(self, array: Any) -> object:
        """Each step makes a new array. One that was donated passes its buffers on."""
        return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]

    def outline(self, array: Any) -> object:
        return array.shape

    def contiguous(self, array: Any) -> bool:
        return False

    def span(self, array: Any) -> None:
        return None

    def writable(self, array: Any) -> bool:
        return False

    def read_block(self, block: Any, out: np.ndarray) -> None:
        devices.download([Stretch(block, 0, block.size)], out.reshape(-1))

    def read_stretches(self, stretches: list[Stretch], out: np.ndarray) -> None:
        devices.download(stretches, out)

    def likeness(self, array: Any) -> Hashable:
        if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer) or array.is_deleted():
            return None
        return None if _is_key(array) else (array.dtype, array.shape, array.weak_type, array.is_fully_addressable)

    def bytes_of_each(self, arrays: list[Any], axes: Sequence[int] | None) -> Iterable[Any]:
        return NUMPY.bytes_of_each(jax.device_get(arrays), axes)

    def to_numpy(self, array: Any) -> np.ndarray:
        if isinstance(array, jax.ShapeDtypeStruct):  # it has no values
            return np.zeros(array.shape, self.dtype(array))
        return super().to_numpy(array)

    def empty(self, dtype: DType, shape: tuple[int, ...], flags: Flags, target: Any) -> Any:
        if jax.dtypes.canonicalize_dtype(dtype) != dtype and flags.get("kind") == "jax":
            raise UnsupportedState(
                f"JAX would narrow a stored {dtype} array. Turn on jax_enable_x64, as when it was saved"
            )
        if "axes" in flags:
            return NUMPY.empty(dtype, shape, flags, target)
        size = int(np.prod(shape)) * dtype.itemsize
        raw = np.empty(size + _ALIGNMENT, np.uint8)
        start = -raw.ctypes.data % _ALIGNMENT
        return raw[start : start + size].view(dtype).reshape(shape)

    def finish(self, array: Any, flags: Flags, target: Any, grad: Any) -> Any:
        if "key" in flags or (target is not None and _is_key(target) and "kind" not in flags):
            array = jax.random.wrap_key_data(array, impl=flags.get("key") or _key_kind(target))
        elif flags.get("weak"):
            array = _weak(array) if array.ndim else jax.numpy.asarray(array.item())
        placed = jax.device_put(array, _chosen_sharding(target, array.shape))
        if array.size > memory.SMALL:
            placed.block_until_ready()  # so that a full device shows now
        return placed

    def make_room(self, error: Exception, target: Any) -> bool:
        """Only as a last resort: the script may still hold the old array under another name."""
        if "RESOURCE_EXHAUSTED" not in str(error) or not isinstance(target, jax.Array) or target.is_deleted():
            return False
        target.delete()
        return True


def _chosen_sharding(target: Any, shape: tuple[int, ...]) -> Any:
    """Return None unless the target was put somewhere on purpose."""
    placed = getattr(target, "_committed", isinstance(target, jax.ShapeDtypeStruct))
    return target.sharding if placed and target.shape == shape else None


def _weak(array: np.ndarray) -> Any:
    from jax._src.lax.lax import _convert_element_type  # no public function makes a weakly typed array from data

    return _convert_element_type(array, array.dtype, weak_type=True)
