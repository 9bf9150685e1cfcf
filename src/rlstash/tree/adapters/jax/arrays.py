"""JAX's arrays and typed keys."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from rlstash.errors import UnsupportedState
from rlstash.tree import memory
from rlstash.tree.adapters.jax import devices, shardings
from rlstash.tree.array_adapter import NUMPY, ArrayAdapter
from rlstash.tree.dtypes import DType
from rlstash.tree.nodes import Flags
from rlstash.tree.sharded import Piece, Sharded
from rlstash.tree.spans import Stretch

_ALIGNMENT = 64  # on the CPU, JAX adopts memory that is aligned like this, and copies any other


def _is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _data_of(array: Any) -> Any:
    return jax.random.key_data(array) if _is_key(array) else array


def _key_kind(key: Any) -> str:
    return str(key.dtype._impl.name)  # `key_impl` takes no abstract key, and older releases give no name with it


class JaxArrays(ArrayAdapter):
    """They are immutable, so a restore reads into NumPy and hands that to JAX."""

    kind = "jax"
    immutable = True
    training_flags = shardings.FLAGS
    scalars_change_dtype = True  # in the first step, when a weak type meets a strong one

    def dtype(self, array: Any) -> DType:
        return np.dtype(np.uint32 if _is_key(array) else array.dtype)

    def shape(self, array: Any) -> tuple[int, ...]:
        return tuple(jax.eval_shape(jax.random.key_data, array).shape if _is_key(array) else array.shape)

    def flags(self, array: Any) -> Flags:
        if isinstance(array, jax.core.Tracer):
            raise UnsupportedState("it is a tracer. Save outside jit, grad and vmap")
        if isinstance(array, jax.ShapeDtypeStruct):
            raise UnsupportedState("it is a shape with no values, which can only be the target of a restore")
        if array.is_deleted():
            raise UnsupportedState("this array was donated or deleted. Put the function's result back into the state")
        flags = {"kind": "jax", **shardings.described(shardings.chosen(array))}
        if "spec" in flags and getattr(array.sharding.spec, "unreduced", None):
            raise UnsupportedState("each device holds only a summand of this array. Reduce it first, with jax.reshard")
        if _is_key(array):
            flags["key"] = _key_kind(array)
        elif array.weak_type:
            flags["weak"] = True
        return flags

    def sharded(self, array: Any) -> Sharded | None:
        if shardings.is_whole_here(shardings.chosen(array)):
            return None
        if isinstance(array, jax.ShapeDtypeStruct) or array.is_deleted():  # a target, of which only the layout counts
            return Sharded(self.dtype(array), self.shape(array), [])
        data = _data_of(array)
        on_device = {shard.device: shard.data for shard in devices.local_shards(data)}
        boxes = shardings.local_boxes(data.sharding, data.shape)
        pieces = [Piece(box.start, on_device[box.device], self, box.twin) for box in boxes]
        return Sharded(self.dtype(data), data.shape, pieces, group=shardings.group(data.sharding))

    def pattern(self, relative: Any, shape: tuple[int, ...], flags: Flags, is_owner: bool) -> Any:
        sharding = shardings.like(shardings.chosen(relative), flags, shape)
        return jax.ShapeDtypeStruct(shape, np.uint8, sharding=sharding)

    def is_placed(self, array: Any) -> bool:
        return shardings.chosen(array) is not None

    def lies_as_saved(self, array: Any, flags: Flags) -> bool:
        return shardings.is_as_saved(shardings.chosen(array), flags)

    def placement(self, array: Any) -> str | None:
        return shardings.text_of(shardings.chosen(array))

    def host(self, array: Any) -> Any:
        if _is_key(array):
            devices.check_whole(array)
            return np.asarray(_data_of(array))
        return np.asarray(array) if devices.is_in_host_memory(array) else None

    def identity(self, array: Any) -> object:
        """Each step makes a new array. One that was donated passes its buffers on."""
        return [shard.data.unsafe_buffer_pointer() for shard in devices.local_shards(_data_of(array))]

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
        sharding = shardings.chosen(array)
        if _is_key(array) or not shardings.is_whole_here(sharding):
            return None
        return array.dtype, array.shape, array.weak_type, sharding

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
        sharding = self._destination(shape, flags, target)
        if not shardings.is_whole_here(sharding):
            boxes = shardings.local_boxes(sharding, shape)
            return Sharded(dtype, shape, [Piece(box.start, _aligned(dtype, box.shape), NUMPY) for box in boxes])
        return NUMPY.empty(dtype, shape, flags, target) if "axes" in flags else _aligned(dtype, shape)

    def finish(self, array: Any, flags: Flags, target: Any, grad: Any) -> Any:
        sharding = self._destination(array.shape, flags, target)
        is_spread = sharding is not None and not sharding.is_fully_addressable
        is_key = "key" in flags or (target is not None and _is_key(target) and "kind" not in flags)
        # On a mesh of one device, a key tells its data's sharding, which `device_put` refuses for the key itself.
        is_placed_first = is_spread or (is_key and isinstance(sharding, jax.sharding.NamedSharding))
        with devices.without_mesh():
            if is_placed_first:
                array = _spread(array, sharding) if is_spread else jax.device_put(array, sharding)
            if is_key:
                array = jax.random.wrap_key_data(array, impl=flags.get("key") or _key_kind(target))
            elif flags.get("weak"):
                array = _weak(array) if array.ndim or is_spread else jax.numpy.asarray(array.item())
            placed = array if is_placed_first else jax.device_put(array, sharding)
        if array.size > memory.SMALL:
            placed.block_until_ready()  # so that a full device shows now
        return placed

    def _destination(self, shape: tuple[int, ...], flags: Flags, target: Any) -> Any:
        """Return the sharding for a restored array, or None to leave that to JAX."""
        own = shardings.chosen(target)
        if own is None:  # in one process, a target that was put nowhere is taken at its word
            follows_target = "mesh" not in flags or (target is not None and jax.process_count() == 1)
            return None if follows_target else shardings.as_saved(flags, shape)
        if self.shape(target) != shape:
            return shardings.like(own, flags, shape)
        if own.is_fully_addressable or isinstance(own, jax.sharding.NamedSharding):
            return own
        return _data_of(target).sharding  # other kinds count the axes, and a key's data has more

    def make_room(self, error: Exception, target: Any) -> bool:
        """Only as a last resort: the script may still hold the old array under another name."""
        if "RESOURCE_EXHAUSTED" not in str(error) or not isinstance(target, jax.Array) or target.is_deleted():
            return False
        target.delete()
        return True


def _aligned(dtype: DType, shape: tuple[int, ...]) -> np.ndarray:
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def _spread(values: Sharded | np.ndarray, sharding: Any) -> Any:
    """Make an array over several processes from this one's share. `device_put` would compare all their values."""
    if isinstance(values, Sharded):
        by_corner = {piece.start: piece.array for piece in values.pieces}
    else:
        by_corner = {(0,) * values.ndim: values}
    if not by_corner:  # this process has none of the mesh's devices
        return jax.make_array_from_single_device_arrays(values.shape, sharding, [], dtype=values.dtype)
    return jax.make_array_from_callback(values.shape, sharding, lambda index: by_corner[shardings.corner(index)])


def _weak(array: Any) -> Any:
    from jax._src.lax.lax import _convert_element_type  # no public function makes a weakly typed array from data

    return _convert_element_type(array, array.dtype, weak_type=True)
