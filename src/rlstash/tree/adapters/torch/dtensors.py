"""DTensors. This works on their local tensors, since each operation on a DTensor is slow, and may be a collective."""

import itertools
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from rlstash.errors import StateMismatch, UnsupportedState
from rlstash.tree.adapters.torch import layouts
from rlstash.tree.adapters.torch.layouts import Layout, Placements
from rlstash.tree.adapters.torch.tensors import ARRAYS, Tensors, awaited, torch_dtype
from rlstash.tree.dtypes import DType
from rlstash.tree.nodes import Flags
from rlstash.tree.sharded import Piece, Sharded, ShardedAdapter
from rlstash.tree.spans import Span


class DTensors(ShardedAdapter, Tensors):
    def sharded(self, array: Any) -> Sharded:
        layout = _layout(array)
        local = _local(array)
        if layout.local_shape is not None and local.shape != layout.local_shape:
            raise UnsupportedState(
                f"this DTensor's shard has shape {tuple(local.shape)}, where its placements give {layout.local_shape}. "
                "Cut it as torch.chunk does, and give DTensor.from_local the whole shape= and stride="
            )
        pieces = []
        for start, block in layout.boxes:
            view = local if len(layout.boxes) == 1 else local[block]
            pieces.append(Piece(start, view[None] if "partial" in layout.flags else view, ARRAYS, layout.twin))
        return Sharded(self.dtype(array), layout.shape, pieces, layout.flags, layout.group)

    def dtype(self, array: Any) -> DType:
        return ARRAYS.dtype(array)

    def shape(self, array: Any) -> tuple[int, ...]:
        return _layout(array).shape if any(map(_is_partial, array.placements)) else tuple(array.shape)

    def placement(self, array: Any) -> str:
        return f"{array.device} {layouts.mesh_name(array.device_mesh)} {array.placements}"

    def lies_as_saved(self, array: Any, flags: Flags) -> bool:
        return self.device(array) == flags.get("device") and _is_cut_as(array, flags)

    def writable(self, array: Any) -> bool:
        return array.grad_fn is None and ARRAYS.writable(_local(array))

    def span(self, array: Any) -> Any:
        return ARRAYS.span(_local(array))

    def bounds(self, array: Any) -> tuple[int, int]:
        return ARRAYS.bounds(_local(array))

    def view_of(self, base: Any, place: Span, dtype: DType, shape: tuple[int, ...]) -> Any:
        return base.detach()  # only a whole one is asked for

    def pattern(self, relative: Any, shape: tuple[int, ...], flags: Flags, is_owner: bool) -> Any:
        mesh = relative.device_mesh
        if "placements" not in flags:  # it was saved beside a plain parameter. A count of steps stays plain.
            return relative if shape else None
        is_same_mesh = flags.get("mesh") == layouts.mesh_name(mesh)
        if "partial" in flags:
            return relative if is_same_mesh or is_owner else None  # a plain tensor gets the result
        if (is_owner and shape == relative.shape) or not (is_same_mesh or len(flags["placements"]) == mesh.ndim == 1):
            return relative
        nothing = torch.empty(0, dtype=relative.dtype, device=relative.device)  # only the layout of a pattern counts
        return _made_of(nothing, mesh, _stored_placements(flags), shape)

    def empty(self, dtype: DType, shape: tuple[int, ...], flags: Flags, target: Any) -> Any:
        mesh = target.device_mesh
        if "partial" not in flags:
            placements = _fitted(target, shape)
        elif flags.get("mesh") == layouts.mesh_name(mesh):
            placements = _stored_placements(flags)
            shape = shape[1:]
        else:
            raise StateMismatch(_AWAITS_REDUCTION)
        local_shape = layouts.layout_of(mesh, placements, shape).local_shape
        device = mesh.device_type if target.is_meta else target.device
        local = torch.empty((0,) if local_shape is None else local_shape, dtype=torch_dtype(dtype.name), device=device)
        return _made_of(local, mesh, placements, shape)

    def can_take(self, array: Any, flags: Flags) -> bool:
        return _is_cut_as(array, flags) or not ("partial" in flags or "partial" in _layout(array).flags)


_AWAITS_REDUCTION = (
    "a Partial DTensor holds each rank's share of a result, so it fits only the mesh that it was saved from. Resume "
    "with that mesh, and redistribute it before the next save; if it is a gradient, call zero_grad() first"
)

DTENSORS = DTensors()


def _local(array: Any) -> Any:
    local = awaited(array._local_tensor)
    if type(local) not in (torch.Tensor, torch.nn.Parameter):
        raise UnsupportedState(f"this DTensor's shard is a {type(local).__name__}, which has no stored form")
    return local.detach() if local.requires_grad else local


def _layout(array: Any) -> Layout:
    spec = array._spec
    for entry in getattr(spec, "shard_order", None) or ():
        if any(earlier > later for earlier, later in itertools.pairwise(entry.mesh_dims)):
            raise UnsupportedState("this DTensor is not cut in the order of its mesh's axes. Redistribute it first")
    return layouts.layout_of(spec.mesh, spec.placements, array.shape)


def _is_cut_as(array: Any, flags: Flags) -> bool:
    own = _layout(array).flags
    return all(own[name] == flags.get(name) for name in ("mesh", "placements"))


def _is_partial(placement: Any) -> bool:
    return isinstance(placement, Partial)


def _stored_placements(flags: Flags) -> Placements:
    return tuple(map(layouts.decoded, flags["placements"]))


def _fitted(like: Any, shape: tuple[int, ...]) -> Placements:
    """Return another's placements, as far as they suit whole values of this shape."""
    placements = []
    for placement in like.placements:
        axis = layouts.sharded_axis(placement)
        if axis is None or axis >= len(shape):
            placements.append(Replicate())
        else:
            placements.append(placement if shape == like.shape else Shard(axis))
    return tuple(placements)


def _made_of(local: Any, mesh: Any, placements: Placements, shape: tuple[int, ...]) -> Any:
    """Unlike `DTensor.from_local`, this leaves an offloaded shard on the CPU."""
    whole = torch.empty(shape, device="meta")
    spec = DTensorSpec(mesh, placements, tensor_meta=TensorMeta(whole.shape, whole.stride(), local.dtype))
    return DTensor(local, spec, requires_grad=False)
