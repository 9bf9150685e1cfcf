"""A quick copy between two NumPy arrays whose axes lie in different orders in memory."""

import itertools
import math

import numpy as np

from rlstash.threads import CORES, parallel

_PLAIN_BYTES = 16 << 10  # a copy up to this size is not worth planning
_TILE_ITEMS = 32 << 10
_TILE_BYTES = 512 << 10
_TILE_WIDTH = 64  # the places in the source that are read in turn, whose cache lines must stay in the cache
_THREAD_BYTES = 1 << 20  # the least that is worth a thread


def copy(target: np.ndarray, source: np.ndarray) -> None:
    """Do `target[...] = source`, for arrays of one shape. On a transpose, NumPy alone is up to 6x slower."""
    if target.nbytes <= _PLAIN_BYTES or target.dtype != source.dtype:
        target[...] = source
        return
    target, source = _with_long_items(target.squeeze(), source.squeeze())
    tiles = _tiles(target, source)

    def copy_tile(tile: tuple[slice, ...]) -> None:
        target[tile] = source[tile]

    parallel(copy_tile, tiles, min(CORES, target.nbytes // _THREAD_BYTES))


def _with_long_items(target: np.ndarray, source: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """View the last axes as one item, as far as both arrays have them dense. NumPy then takes fewer steps."""
    size = target.itemsize
    kept = target.ndim
    while kept and target.strides[kept - 1] == source.strides[kept - 1] == size:
        kept -= 1
        size *= target.shape[kept]
    if kept in (0, target.ndim):
        return target, source
    shape = *target.shape[:kept], -1
    item = np.dtype((np.void, size))
    return target.reshape(shape).view(item)[..., 0], source.reshape(shape).view(item)[..., 0]


def _tiles(target: np.ndarray, source: np.ndarray) -> list[tuple[slice, ...]]:
    """Cut along the two axes on which the target's items, and the source's, lie closest."""
    if target.ndim < 2:
        return [()]
    written = int(np.argmin(np.abs(target.strides)))
    read = int(np.argmin(np.abs(source.strides)))
    if written == read:
        return [()]
    items = min(_TILE_ITEMS, _TILE_BYTES // target.itemsize)
    steps = list(target.shape)
    steps[written] = max(_TILE_WIDTH, items // target.shape[read])
    steps[read] = math.ceil(max(1, items) / min(steps[written], target.shape[written]))
    cuts = []
    for length, step in zip(target.shape, steps, strict=True):
        cuts.append([slice(start, start + step) for start in range(0, length, step)])
    return list(itertools.product(*cuts))
