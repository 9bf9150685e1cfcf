"""For `rlstash check`: reading the states that it compares, and finding the parts of them that never changed."""

import math
from collections import ChainMap
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from rlstash.checkpoint import Checkpoint, of_each_rank, reader_of
from rlstash.commands.leaves import LARGE_BYTES, Leaves
from rlstash.compare import differences
from rlstash.run.comparison import CheckpointsByStep

_LEAST_ELEMENTS = 100  # from which an inner part is taken for weights or a buffer, and not for settings


@dataclass(frozen=True)
class _LargeArray:
    digest: str
    dtype: str
    shape: tuple[int, ...]

    def __repr__(self) -> str:
        return f"{self.dtype} {self.shape} with digest {self.digest[:8]}"


def flat_state(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the leaves by path. A digest stands for a large array, since two replay buffers may not fit in memory."""
    stored = Leaves(reader_of(checkpoint), None)
    flat = dict(stored.leaves)
    for path, leaf in stored.leaves.items():
        if isinstance(leaf, np.ndarray) and leaf.nbytes > LARGE_BYTES and not leaf.dtype.hasobject:
            hasher = xxhash.xxh3_128()
            for block in stored.blocks(leaf):
                hasher.update(block.tobytes())
            flat[path] = _LargeArray(hasher.hexdigest(), str(leaf.dtype), leaf.shape)
    return flat


def unchanged_parts(saved: CheckpointsByStep) -> list[str]:
    """Return the entries that are the same in all these checkpoints, and the sizable entries of the other entries.

    One that has changed on any rank has changed. If nothing has, return [""].
    """
    first, *later = sorted(saved)
    states = [flat_state(each) for each in of_each_rank(saved[first])]
    elements: dict[str, int] = {}  # of each part that is unchanged so far
    for path, leaf in ChainMap(*states).items():
        for part in _parts_with(path):
            size = math.prod(leaf.shape) if isinstance(leaf, np.ndarray | _LargeArray) else 0
            elements[part] = elements.get(part, 0) + size
    for step in reversed(later):  # the last is the likeliest to differ
        for leaves, checkpoint in zip(states, of_each_rank(saved[step]), strict=False):
            for path, _, _ in differences(leaves, flat_state(checkpoint)):
                for part in _parts_with(path):
                    elements.pop(part, None)
        if not any(_is_worth_naming(part, elements) for part in elements):
            break
    return [part for part in elements if _is_worth_naming(part, elements)]


def _parts_with(path: str) -> list[str]:
    """Return the whole state, the entry, and the entry's entry that hold a path."""
    names = path.split("/")
    return list(dict.fromkeys("/".join(names[:depth]) for depth in range(3)))


def _is_worth_naming(part: str, unchanged: dict[str, int]) -> bool:
    outer, _, name = part.rpartition("/")
    if not part:
        return True
    if outer in unchanged:
        return False
    return not outer or (unchanged[part] >= _LEAST_ELEMENTS and "space" not in name and not name.isdecimal())
