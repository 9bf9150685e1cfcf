"""The geometry of boxes: rectangular pieces of an array."""

import math
from collections.abc import Sequence

from rlstash.tree.spans import Block


def whole(shape: Sequence[int]) -> Block:
    return tuple(slice(0, length) for length in shape)


def shape_of(box: Block) -> tuple[int, ...]:
    return tuple(axis.stop - axis.start for axis in box)


def size_of(box: Block) -> int:
    return math.prod(shape_of(box))


def common(one: Block, other: Block) -> Block | None:
    """Return None if they share no element."""
    box = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))
    return box if all(axis.start < axis.stop for axis in box) else None


def within(box: Block, outer: Block) -> Block:
    """Return a box as counted from the corner of another."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))


def with_axis(box: Block, axis: int, start: int, stop: int) -> Block:
    return (*box[:axis], slice(start, stop), *box[axis + 1 :])


def without(box: Block, inner: Block) -> list[Block]:
    """Return boxes that make up the rest of a box, once another that lies in it is taken out."""
    rest = []
    for axis, taken in enumerate(inner):
        if box[axis].start < taken.start:
            rest.append(with_axis(box, axis, box[axis].start, taken.start))
        if taken.stop < box[axis].stop:
            rest.append(with_axis(box, axis, taken.stop, box[axis].stop))
        box = with_axis(box, axis, taken.start, taken.stop)
    return rest
