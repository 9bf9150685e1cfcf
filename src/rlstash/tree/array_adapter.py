"""The interface through which the engine knows a framework's arrays, and NumPy's own adapter."""

import itertools
import math
import operator
import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from rlstash.tree import strided
from rlstash.tree.adapter import Adapter
from rlstash.tree.dtypes import DType
from rlstash.tree.nodes import Flags
from rlstash.tree.spans import Span, Stretch, blocks_of, inverse, span_of

if TYPE_CHECKING:
    from rlstash.tree.sharded import Sharded

T = TypeVar("T")
Usual = tuple[np.ndarray, int, Flags, Any]  # what `host`, `address`, `flags` and `grad` give
Bounds = tuple[int, int]

_scratch = threading.local()


class ArrayAdapter(Adapter):
    """Arrays whose memory NumPy can view need only `kind`, `host` and `empty`.

    A restore fills the target's array if it is `writable` and fits, or else one from `empty`, and then calls `finish`.
    If the arrays are `immutable`, `empty` gives a NumPy array, and `finish` converts it.
    """

    rebuilds = True
    training_flags: tuple[str, ...] = ()  # those of `flags` that a pool's member goes without
    held_by_models = False  # in a strict adapter's state, even one that is no parameter must be filled in place
    scalars_change_dtype = False  # in training, so a strict adapter lets that pass
    is_sharded = False  # all its arrays are: see `ShardedAdapter`

    def host(self, array: Any) -> np.ndarray | None:
        """Return a NumPy view of the array's own memory, or None if that is on a device.

        A restore writes through it, so it must be no copy, unless the arrays are `immutable`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `host`")

    def empty(self, dtype: DType, shape: tuple[int, ...], flags: Flags, target: Any) -> Any:
        """Return a new array to be filled, in the order in memory that `flags["axes"]` gives, if it can be."""
        raise NotImplementedError(f"{type(self).__name__} must define `empty`")

    def finish(self, array: Any, flags: Flags, target: Any, grad: Any) -> Any:
        """Return the value to hand back for a filled array, which is `target` or came from `empty`."""
        return array

    def make_room(self, error: Exception, target: Any) -> bool:
        """If `finish` failed for want of device memory, free the array that it replaces. Say whether that was done."""
        return False

    def usual(self, array: Any) -> Usual | None:
        """Optional, for speed: answer all of a save's questions at once, or return None to be asked one by one.

        Only for a C-contiguous array in host memory that is neither computed nor a view of a larger one.
        """
        return None

    def dtype(self, array: Any) -> DType:
        return self._view(array).dtype

    def shape(self, array: Any) -> tuple[int, ...]:
        return self._view(array).shape

    def flags(self, array: Any) -> Flags:
        """Return what to store besides dtype, shape and bytes. Without "kind", it comes back as a NumPy array."""
        return {"kind": self.kind}

    def grad(self, array: Any) -> Any:
        return None

    def is_computed(self, array: Any) -> bool:
        """Say whether it remembers how it was computed, which is not stored."""
        return False

    def awaits_backward(self, array: Any) -> bool:
        """For such an array: say whether gradients may yet flow through it."""
        return False

    def holds_objects(self, array: Any) -> bool:
        return False

    def is_parameter(self, array: Any) -> bool:
        """Say whether others count on its identity, so that it must be filled and never replaced."""
        return False

    def why_no_values(self, array: Any) -> str | None:
        """Say why the array cannot take weights, in words that follow its name."""
        return None

    def outline(self, array: Any) -> object:
        """Return its shape, also if it has no values."""
        return self.shape(array)

    def has_plain_memory(self, array: Any) -> bool:
        """Say whether the methods below can be called on it, whatever kind of array it is."""
        return not (self.immutable or self.prepare or self.holds_objects(array))

    # Arrays that lie on several processes.

    def sharded(self, array: Any) -> "Sharded | None":
        """Return the pieces that this process holds, or None for an ordinary array.

        If the arrays are `immutable`, `empty` may give a `Sharded` with NumPy pieces, and only those are read.
        """
        return None

    def pattern(self, relative: Any, shape: tuple[int, ...], flags: Flags, is_owner: bool) -> Any:
        """For a stored array that the target lacks: return what stands in as its target, or None to get it whole.

        `relative` is the array that `Adapter.owners` names, or else one that was stored with the same `flags["mesh"]`.
        """
        return None

    # Its memory.

    def device(self, array: Any) -> str | None:
        """Return its device as `flags["device"]` names it, or None for the CPU."""
        return None

    def placement(self, array: Any) -> str | None:
        """Return a text that differs between arrays on other devices, or cut otherwise over them."""
        return self.device(array)

    def lies_as_saved(self, array: Any, flags: Flags) -> bool:
        return self.device(array) == flags.get("device")

    def is_placed(self, array: Any) -> bool:
        """Say whether it stays where it is. If not, the framework moves it to wherever it is first used."""
        return True

    def identity(self, array: Any) -> object:
        """Return a value that stays equal for as long as the array has the same memory. It keeps no memory alive."""
        return self.address(array)

    def edit_count(self, array: Any) -> int:
        """Return how often it has been changed in place, as far as its framework counts that."""
        return 0

    def offset_in_larger(self, array: Any) -> int | None:
        """Return where it starts in a larger array that it is a view of, or None if it is no such view."""
        return None

    def is_borrowed(self, array: Any) -> bool:
        """Say whether its memory may be another array's, even one of another framework."""
        return self.offset_in_larger(array) is not None

    def view_of(self, base: Any, place: Span, dtype: DType, shape: tuple[int, ...]) -> Any:
        """Return a view into the dense array `base`, or None if this kind of array cannot look into that one."""
        return None

    def contiguous(self, array: Any) -> bool:
        return self._view(array).flags.c_contiguous

    def writable(self, array: Any) -> bool:
        return self._view(array).flags.writeable

    def address(self, array: Any) -> int:
        address, _ = self._view(array).__array_interface__["data"]
        return int(address)

    def span(self, array: Any) -> Span | None:
        view = self._view(array)
        return span_of(self.address(array), view.shape, view.strides, view.itemsize)

    def bounds(self, array: Any) -> Bounds:
        """Return the start and the end of its span, which are equal if it has none."""
        if self.contiguous(array):
            low = self.address(array)
            return low, low + self.nbytes(array)
        span = self.span(array)
        return (span.low, span.high) if span else (0, 0)

    def nbytes(self, array: Any) -> int:
        return self._view(array).nbytes

    # Copying. A block is an array, or a slice of one.

    def scratch(self, size: int) -> np.ndarray:
        """Return bytes for blocks to pass through, which are good until this thread's next call."""
        if len(getattr(_scratch, "bytes", ())) < size:
            _scratch.bytes = np.empty(size, np.uint8)
        return np.asarray(_scratch.bytes[:size])

    def read_block(self, block: Any, out: np.ndarray) -> None:
        out[...] = self._view(block)

    def write_block(self, block: Any, data: np.ndarray) -> None:
        self._view(block)[...] = data

    def read_stretches(self, stretches: list[Stretch], out: np.ndarray) -> None:
        """Copy them end to end into the flat array `out`, in as few transfers as can be. They share a device.

        If `out` has another dtype, they are cast to it.
        """
        for array, block, share in blocks_of(stretches, out):
            self.read_block(array[*block, ...], share)

    def write_stretches(self, stretches: list[Stretch], data: np.ndarray) -> None:
        """The reverse of `read_stretches`."""
        for array, block, share in blocks_of(stretches, data):
            self.write_block(array[*block, ...], share)

    # Many small arrays at once, for records.

    def likeness(self, array: Any) -> Hashable:
        """Return a value that is equal for arrays with the same dtype, shape, strides and `flags`.

        None keeps it out of records' columns. It is called for each of very many arrays.
        """
        return None

    def bytes_of_each(self, arrays: list[Any], axes: Sequence[int] | None) -> Iterable[Any]:
        """Return the bytes of each in the C order of its `transpose(axes)`. They share a dtype and a device."""
        sizes = [math.prod(array.shape) for array in arrays]
        flat = np.empty(sum(sizes), self.dtype(arrays[0]))
        if flat.size:
            self.read_stretches(_whole(arrays, sizes, axes), flat)
        data = flat.view(np.uint8).data
        bounds = itertools.accumulate((size * flat.itemsize for size in sizes), initial=0)
        return [data[start:stop] for start, stop in itertools.pairwise(bounds)]

    def each_from(self, flat: np.ndarray, shapes: np.ndarray, flags: Flags) -> list[Any]:
        """Return new arrays, one for each row of `shapes`, whose elements lie end to end in `flat`."""
        arrays = [self.empty(flat.dtype, tuple(shape), flags, None) for shape in shapes.tolist()]
        if flat.size:
            stretches = _whole(arrays, shapes.prod(axis=1).tolist(), flags.get("axes"))
            (NUMPY if self.immutable else self).write_stretches(stretches, flat)
        return [self.finish(array, flags, None, None) for array in arrays]

    def sample(self, array: Any, count: int) -> np.ndarray | None:
        """Return about `count` elements from all over the array, or None if that takes long."""
        host = self.host(array)
        return None if host is None else np.asarray(host.flat[:: max(1, host.size // count) | 1])

    def to_numpy(self, array: Any) -> np.ndarray:
        """Return a copy."""
        host = self.host(array)
        if host is not None:
            return np.array(host)
        copy = np.empty(self.shape(array), self.dtype(array))
        self.read_block(array, copy)
        return copy

    def host_copy(self, array: Any) -> Any:
        """Return a copy off the device, in the form that `write_all` takes."""
        return self.to_numpy(array)

    def write_all(self, arrays: list[Any], copies: list[Any]) -> None:
        for array, copy in zip(arrays, copies, strict=True):
            self.write_block(array, copy)

    def _view(self, array: Any) -> np.ndarray:
        host = self.host(array)
        if host is None:
            raise NotImplementedError(f"{type(self).__name__} must override this method for arrays on a device")
        return host


def _whole(arrays: list[Any], sizes: list[int], axes: Sequence[int] | None) -> list[Stretch]:
    return [Stretch(array, 0, size, axes) for array, size in zip(arrays, sizes, strict=True) if size]


class NumpyArrays(ArrayAdapter):
    kind = "numpy"
    _SUBCLASSES = {"recarray": np.recarray, "matrix": np.matrix}  # noqa: RUF012
    _view: Any = staticmethod(np.asarray)  # no Python call, since a state may have very many arrays
    likeness: Any = operator.attrgetter("dtype", "shape", "strides")

    def host(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def bytes_of_each(self, arrays: list[Any], axes: Sequence[int] | None) -> Iterable[Any]:
        return map(np.ndarray.tobytes, map(operator.methodcaller("transpose", axes), arrays) if axes else arrays)

    def each_from(self, flat: np.ndarray, shapes: np.ndarray, flags: Flags) -> list[Any]:
        axes = flags.get("axes")
        stored_shapes = shapes[:, axes] if axes else shapes
        views: Iterable[np.ndarray]
        if shapes.size and (shapes == shapes[0]).all():
            views = flat.reshape(len(shapes), *stored_shapes[0])
        else:
            bounds = [0, *shapes.prod(axis=1).cumsum().tolist()]
            pieces = map(flat.__getitem__, map(slice, bounds, bounds[1:]))
            views = map(np.ndarray.reshape, pieces, stored_shapes.tolist())
        arrays = map(np.ndarray.copy, views)  # each owns its memory, and so frees it when it leaves the replay
        return list(map(operator.methodcaller("transpose", inverse(axes)), arrays) if axes else arrays)

    def empty(self, dtype: DType, shape: tuple[int, ...], flags: Flags, target: Any) -> np.ndarray:
        axes = flags.get("axes")
        if axes is None:
            return np.empty(shape, dtype)
        return np.empty([shape[axis] for axis in axes], dtype).transpose(np.argsort(axes))

    def finish(self, array: Any, flags: Flags, target: Any, grad: Any) -> Any:
        if array is not target and "as" in flags:
            return array.view(self._SUBCLASSES[flags["as"]])
        return array

    def flags(self, array: Any) -> Flags:
        return {"as": type(array).__name__} if isinstance(array, np.recarray | np.matrix) else {}

    def holds_objects(self, array: Any) -> bool:
        return bool(array.dtype.kind == "O")

    def is_borrowed(self, array: Any) -> bool:
        return hasattr(array.base, "data_ptr") or self.offset_in_larger(array) is not None

    def offset_in_larger(self, array: Any) -> int | None:
        whole = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if whole.base is not None and not hasattr(whole.base, "nbytes") and hasattr(whole.base, "__array_interface__"):
            return 0  # as `sliding_window_view` makes them
        if whole.nbytes <= array.nbytes or not array.size:
            return None
        return self.address(array) - self.address(whole)

    def view_of(self, base: Any, place: Span, dtype: DType, shape: tuple[int, ...]) -> Any:
        if not isinstance(base, np.ndarray) or not base.flags.c_contiguous:
            return None
        return np.ndarray(shape, dtype, base.reshape(-1).view(np.uint8), place.address, place.strides)

    def read_stretches(self, stretches: list[Stretch], out: np.ndarray) -> None:
        for array, block, share in blocks_of(stretches, out):
            strided.copy(share, self._view(array)[*block, ...])

    def write_stretches(self, stretches: list[Stretch], data: np.ndarray) -> None:
        for array, block, share in blocks_of(stretches, data):
            strided.copy(self._view(array)[*block, ...], share)


NUMPY = NumpyArrays()


def overlaps(
    items: list[tuple[ArrayAdapter, Any, T]], known: Mapping[int, Bounds] = MappingProxyType({})
) -> list[list[tuple[Span, T]]]:
    """Of (adapter, array, label), return the groups of two or more whose memory overlaps, each in order of address.

    `known` has the bounds of some of the arrays, by id.
    """
    if _have_separate_owners([array for _, array, _ in items]):
        return []
    found = []
    for indices in _overlapping([known.get(id(array)) or adapter.bounds(array) for adapter, array, _ in items]):
        members = [items[index] for index in indices]
        found.append([(span, label) for adapter, array, label in members if (span := adapter.span(array))])
    return found


def _have_separate_owners(arrays: list[Any]) -> bool:
    """The usual case, which needs no addresses: each is, or is a view of, another NumPy array that owns its memory."""
    owners = set()
    for array in arrays:
        if type(array) is np.ndarray and array.base is not None:
            array = array.base
        if type(array) is not np.ndarray or array.base is not None:
            return False
        owners.add(id(array))
    return len(owners) == len(arrays)


def _overlapping(bounds: list[Bounds]) -> list[list[int]]:
    ordered = sorted(bounds)
    if all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(ordered)):  # the usual case
        return []
    groups: list[list[int]] = []
    end = 0
    for low, high, index in sorted((low, high, index) for index, (low, high) in enumerate(bounds) if low < high):
        if not groups or low >= end:
            groups.append([])
        groups[-1].append(index)
        end = max(end, high)
    return [group for group in groups if len(group) > 1]
