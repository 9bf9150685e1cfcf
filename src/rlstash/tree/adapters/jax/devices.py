"""Copies from JAX's devices.

JAX compiles a program for each shape of slice, gathers a sharded array to slice it, and keeps a host copy of any array
that it has handed over. So this reads shard by shard, in tiles of one shape, through arrays that are then dropped.
"""

import contextlib
import itertools
import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from rlstash.errors import UnsupportedState
from rlstash.tree import memory
from rlstash.tree.adapters.jax import shardings
from rlstash.tree.spans import Block, Stretch, block_at, blocks_of, inverse, permuted

TILE_BYTES = 1 << 20

_cut = jax.jit(jax.lax.dynamic_slice, static_argnums=2)  # the start is no part of the program


class _Tile(NamedTuple):
    shard: Any  # a `jax.Shard`
    corner: tuple[int, ...]  # in the shard
    shape: tuple[int, ...]
    uses: list[tuple[Block, np.ndarray]]  # each block of it that is wanted, and where that goes


def is_in_host_memory(array: Any) -> bool:
    return [device.platform for device in array.devices()] == ["cpu"]


def local_shards(array: Any) -> list[Any]:
    """JAX remembers an array's shards, also those that a `Ref` has since replaced in it."""
    if any(shard.data.is_deleted() for shard in array.addressable_shards[:1]):
        vars(array).pop("addressable_shards", None)
    return list(array.addressable_shards)


def check_whole(array: Any) -> None:
    if not shardings.is_whole_here(array.sharding):
        raise UnsupportedState("this process holds only a part of a sharded array. Gather it first")


def download(stretches: list[Stretch], out: np.ndarray) -> None:
    """Copy the stretches end to end into `out`. Many copies are under way before the first is waited for."""
    under_way: deque[tuple[_Tile, Any]] = deque()
    size = 0
    with jax.transfer_guard("allow"), without_mesh():
        for tile in _tiles(stretches, out):
            piece = _fetch(tile)
            under_way.append((tile, piece))
            size += piece.nbytes
            while size > memory.WINDOW:
                size -= _deliver(*under_way.popleft())
        while under_way:
            _deliver(*under_way.popleft())


def without_mesh() -> Any:
    """Under `jax.set_mesh`, no program may run on a single device."""
    if not hasattr(jax, "set_mesh") or jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return jax.set_mesh(jax.sharding.Mesh(np.empty((), object), ()))  # an empty one, since JAX 0.7 does not take None


def _fetch(tile: _Tile) -> Any:
    data = tile.shard.data
    axes = [axis for axis, index in enumerate(tile.shard.index) if isinstance(index, slice)]  # see `_extent`
    shape = tuple(tile.shape[axis] for axis in axes)
    if shape == data.shape:  # another array on the same buffer
        piece = jax.make_array_from_single_device_arrays(shape, data.sharding, [data])
    else:
        piece = _cut(data, tuple(np.uint32(tile.corner[axis]) for axis in axes), shape)
    piece.copy_to_host_async()
    return piece


def _deliver(tile: _Tile, piece: Any) -> int:
    values = np.asarray(piece).reshape(tile.shape)
    for block, destination in tile.uses:
        destination[...] = values[block]
    return values.nbytes


def _tiles(stretches: list[Stretch], out: np.ndarray) -> list[_Tile]:
    """Return the tiles that the stretches touch, each once."""
    wanted: Counter[int] = Counter()
    for stretch in stretches:
        wanted[id(stretch.array)] += stretch.size
    axes = {id(stretch.array): stretch.axes for stretch in stretches}
    tiles: dict[object, _Tile] = {}
    for array, block, share in blocks_of(stretches, out):
        is_mostly_wanted = 2 * wanted[id(array)] >= array.size
        for number, (shard, place) in enumerate(_shards(array)):
            shard_shape = tuple(axis.stop - axis.start for axis in place)
            shape = shard_shape if is_mostly_wanted else _tile_shape(shard_shape, array.dtype.itemsize, axes[id(array)])
            for corner in _corners(_within(_overlap(block, place), place), shape, shard_shape):
                tile = tiles.setdefault((id(array), number, corner), _Tile(shard, corner, shape, []))
                starts = [axis.start + start for axis, start in zip(place, corner, strict=True)]
                whole = block_at(starts, shape)
                common = _overlap(block, whole)
                tile.uses.append((_within(common, whole), share[*_within(common, block), ...]))
    return list(tiles.values())


def _shards(array: Any) -> Iterator[tuple[Any, Block]]:
    """Yield one replica of each shard, and where it lies in the array."""
    check_whole(array)
    shards = local_shards(array)
    replica = min(shard.replica_id for shard in shards)  # the first may be another process's
    for shard in shards:
        if shard.replica_id == replica:
            yield shard, tuple(map(_extent, shard.index, array.shape))


def _extent(index: slice | int, length: int) -> slice:
    if isinstance(index, int):  # an axis of `pmap` on older releases, which the shard itself lacks
        return slice(index, index + 1)
    start, stop, _ = index.indices(length)
    return slice(start, stop)


def _tile_shape(shard: tuple[int, ...], itemsize: int, axes: Sequence[int] | None) -> tuple[int, ...]:
    """Return the shape of as many whole rows as `TILE_BYTES` hold, or else of a part of one row.

    Rows lie along the first of `axes`.
    """
    shard = permuted(shard, axes)
    room = max(1, TILE_BYTES // itemsize)
    row_sizes = [math.prod(shard[axis + 1 :]) for axis in range(len(shard))]
    tile = [min(length, max(1, room // size)) for length, size in zip(shard, row_sizes, strict=True)]
    return permuted(tile, inverse(axes))


def _corners(block: Block, tile: tuple[int, ...], shard: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Yield where each tile that a block touches starts. The last on an axis is moved back to fit the shard."""
    axes = []
    for axis, step, length in zip(block, tile, shard, strict=True):
        starts = range(axis.start - axis.start % step, axis.stop, step) if axis.start < axis.stop else ()
        axes.append([min(start, length - step) for start in starts])
    return itertools.product(*axes)


def _overlap(one: Block, other: Block) -> Block:
    return tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))


def _within(block: Block, outer: Block) -> Block:
    """Return a block as counted from the corner of another."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(block, outer, strict=True))
