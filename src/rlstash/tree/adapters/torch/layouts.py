"""Which boxes of a DTensor this rank holds, and who else does. It is worked out once for each mesh and shape."""

import itertools
import weakref
from typing import Any, NamedTuple

import numpy as np
from torch.distributed.tensor import Partial, Replicate, Shard, placement_types
from torch.distributed.tensor._ops._math_ops import _NormPartial
from xxhash import xxh3_64_hexdigest

from rlstash.errors import UnsupportedState
from rlstash.tree.nodes import Flags
from rlstash.tree.spans import Block

Placements = tuple[Any, ...]
Runs = list[range]  # the indices along one axis that a rank holds, in the order in which it has them

_STRIDED: Any = placement_types._StridedShard
_MOST_LAYOUTS = 10_000  # for one mesh


class Box(NamedTuple):
    start: tuple[int, ...]  # in the whole tensor
    block: Block  # in the local one


class Layout(NamedTuple):
    """A `Partial` tensor is stored with one more axis in front, which has a row for each rank's share of the result."""

    shape: tuple[int, ...]  # as stored
    local_shape: tuple[int, ...] | None  # None if this rank is not in the mesh
    boxes: list[Box]
    twin: int | None
    group: str
    flags: Flags


class _Mesh:
    def __init__(self, mesh: Any) -> None:
        self.ranks = np.array(mesh.mesh.tolist())
        self.coordinate = mesh.get_coordinate()
        self.group = xxh3_64_hexdigest(repr(self.ranks.tolist()).encode())
        self.name = f"{'x'.join(map(str, self.ranks.shape))} {self.group}"
        self.first_sibling = _first_sibling(mesh)
        self.layouts: dict[object, Layout] = {}


_meshes: weakref.WeakKeyDictionary[Any, _Mesh] = weakref.WeakKeyDictionary()


def _known(mesh: Any) -> _Mesh:
    known = _meshes.get(mesh)
    if known is None:
        known = _meshes[mesh] = _Mesh(mesh)
    return known


def mesh_name(mesh: Any) -> str:
    """Return `flags["mesh"]`, which is equal for meshes with the same ranks in the same places."""
    return _known(mesh).name


def _first_sibling(mesh: Any) -> np.ndarray | None:
    """For a slice of a larger mesh, return the ranks of the first such slice. The others may hold replicas."""
    root = getattr(mesh, "_root_mesh", None)
    names = mesh.mesh_dim_names
    if root is None or not names or names != tuple(name for name in root.mesh_dim_names or () if name in names):
        return None
    first = tuple(slice(None) if name in names else 0 for name in root.mesh_dim_names)
    return np.array(root.mesh[first].tolist()) if root.size() > mesh.size() else None


def layout_of(mesh: Any, placements: Placements, shape: tuple[int, ...]) -> Layout:
    known = _known(mesh)
    layout = known.layouts.get((shape, placements))
    if layout is None:
        if len(known.layouts) > _MOST_LAYOUTS:
            known.layouts.clear()
        layout = known.layouts[shape, placements] = _work_out(known, placements, tuple(shape))
    return layout


def _work_out(mesh: _Mesh, placements: Placements, shape: tuple[int, ...]) -> Layout:
    flags: Flags = {"mesh": mesh.name, "placements": list(map(_encoded, placements))}
    partial = [dim for dim, placement in enumerate(placements) if isinstance(placement, Partial)]
    shares = [mesh.ranks.shape[dim] for dim in partial]
    stored_shape = (int(np.prod(shares)), *shape) if partial else shape
    if partial:
        flags["partial"] = _reduction([placements[dim] for dim in partial])
    if mesh.coordinate is None:
        return Layout(stored_shape, None, [], None, mesh.group, flags)
    axes = [[range(length)] for length in shape]
    for placement, count, index in zip(placements, mesh.ranks.shape, mesh.coordinate, strict=True):
        if (axis := sharded_axis(placement)) is not None:
            axes[axis] = _shard(axes[axis], count, index, getattr(placement, "split_factor", 1))
    boxes = _boxes(axes)
    if partial:
        row = int(np.ravel_multi_index([mesh.coordinate[dim] for dim in partial], shares))
        boxes = [Box((row, *start), block) for start, block in boxes]
    local_shape = tuple(sum(map(len, runs)) for runs in axes)
    return Layout(stored_shape, local_shape, boxes, _twin(mesh, placements), mesh.group, flags)


def sharded_axis(placement: Any) -> int | None:
    return int(placement.dim) if isinstance(placement, Shard | _STRIDED) else None


def _shard(runs: Runs, count: int, index: int, stripes: int) -> Runs:
    """Return one of `count` shards. A strided one has its share of each of several stripes."""
    shard: Runs = []
    for stripe in range(stripes):
        for run in _chunk(_chunk(runs, stripes, stripe), count, index):
            if shard and shard[-1].stop == run.start:
                run = range(shard.pop().start, run.stop)
            shard.append(run)
    return shard


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """Cut as `torch.chunk` does: by the ceiling, so that the last chunks may be short or empty."""
    size = -(-sum(map(len, runs)) // count)
    start = index * size
    chunk = []
    for run in runs:
        if taken := run[max(start, 0) : max(start + size, 0)]:
            chunk.append(taken)
        start -= len(run)
    return chunk


def _boxes(axes: list[Runs]) -> list[Box]:
    choices = []  # for each axis: where each run starts in the whole tensor, and where it lies in the local one
    for runs in axes:
        ends = itertools.accumulate(map(len, runs))
        choices.append([(run.start, slice(end - len(run), end)) for run, end in zip(runs, ends, strict=True)])
    boxes = []
    for choice in itertools.product(*choices):
        boxes.append(Box(tuple(start for start, _ in choice), tuple(local for _, local in choice)))
    return boxes


def _twin(mesh: _Mesh, placements: Placements) -> int | None:
    same_box = [
        slice(None) if isinstance(placement, Replicate) else index
        for placement, index in zip(placements, mesh.coordinate, strict=True)
    ]
    if mesh.first_sibling is not None:
        return int(mesh.first_sibling[tuple(same_box)].min())
    holders = mesh.ranks[tuple(same_box)]
    return int(holders.min()) if holders.size > 1 else None


# Placements as they are stored.


def _encoded(placement: Any) -> list[Any]:
    cls = type(placement)
    if cls is Replicate:
        return ["replicate"]
    if cls is Shard:
        return ["shard", placement.dim]
    if cls is _STRIDED:
        return ["strided", placement.dim, int(placement.split_factor)]
    if cls is Partial:
        return ["partial", placement.reduce_op]
    if cls is _NormPartial:
        return ["norm", float(placement.norm_type)]
    raise UnsupportedState(f"a DTensor that is placed as {placement!r} has no stored form. Redistribute it first")


def decoded(stored: list[Any]) -> Any:
    match stored:
        case ["replicate"]:
            return Replicate()
        case ["shard", int(axis)]:
            return Shard(axis)
        case ["strided", int(axis), int(stripes)]:
            return _STRIDED(axis, split_factor=stripes)
        case ["partial", str(operation)]:
            return Partial(operation)
        case ["norm", float(order)]:
            return _NormPartial(norm_type=order)
    raise UnsupportedState(f"this version of rlstash does not know the placement {stored!r}")


def _reduction(placements: list[Any]) -> str | float:
    """Return the name of the operation that joins the shares, or the order of their norm."""
    reductions = {reduction for _, reduction in map(_encoded, placements)}
    if len(reductions) > 1:
        raise UnsupportedState("this DTensor awaits several kinds of reduction. Redistribute it first")
    reduction: str | float = reductions.pop()
    return reduction
