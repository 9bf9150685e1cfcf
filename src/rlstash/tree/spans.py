"""Where an array lies in memory, and where a stretch of its elements lies in the array."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Span(NamedTuple):
    low: int
    high: int
    address: int  # of the first element
    strides: list[int]  # in bytes; 0 for an axis of length 1

    @property
    def size(self) -> int:
        return self.high - self.low


def span_of(address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Span | None:
    """Return None for an empty array."""
    low = address
    high = address + itemsize
    steps = []
    for length, stride in zip(shape, strides, strict=True):
        if length == 0:
            return None
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
        steps.append(stride if length > 1 else 0)
    return Span(low, high, address, steps)


def dense_axes(span: Span, shape: tuple[int, ...], itemsize: int) -> list[int] | None:
    """Return the order of axes in which an array is C-contiguous, if there is one."""
    axes = sorted(range(len(shape)), key=lambda axis: -span.strides[axis])
    dense_stride = itemsize
    for axis in reversed(axes):
        if shape[axis] > 1 and span.strides[axis] != dense_stride:
            return None
        dense_stride *= shape[axis]
    return axes


def permuted(values: Sequence[T], axes: Sequence[int] | None) -> tuple[T, ...]:
    """Take one value for each axis of an array, and return them in the order of `array.transpose(axes)`."""
    return tuple(values) if axes is None else tuple(values[axis] for axis in axes)


def is_permutation(axes: Any, length: int) -> bool:
    return sorted(axes) == list(range(length)) and all(type(axis) is int for axis in axes)


def inverse(axes: Sequence[int] | None) -> list[int] | None:
    """Return the axes that undo a transpose."""
    return None if axes is None else [axes.index(axis) for axis in range(len(axes))]


Block = tuple[slice, ...]  # a rectangular piece of an array, with a start and a stop on each axis


def text_of(block: Block) -> str:
    """Spell it as an index: `[0:3,0:4]`."""
    return f"[{','.join(f'{axis.start}:{axis.stop}' for axis in block)}]"


class Stretch(NamedTuple):
    """The elements of an array from `start` to `stop`, counted in the C order of `array.transpose(axes)`."""

    array: Any
    start: int
    stop: int
    axes: Sequence[int] | None = None

    @property
    def size(self) -> int:
        return self.stop - self.start


def blocks_of(stretches: list[Stretch], flat: Any) -> Iterator[tuple[Any, Block, Any]]:
    """`flat` holds the stretches end to end. Yield each array and block in them, with its share of `flat`."""
    used = 0
    for array, start, stop, axes in stretches:
        back = inverse(axes)
        for block in blocks(permuted(array.shape, axes), start, stop):
            shape = [axis.stop - axis.start for axis in block]
            size = math.prod(shape)
            share = flat[used : used + size].reshape(shape)
            yield array, permuted(block, back), share if back is None else share.transpose(back)
            used += size


def block_at(corner: Sequence[int], shape: Sequence[int]) -> Block:
    return tuple(slice(start, start + length) for start, length in zip(corner, shape, strict=True))


def blocks(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Block]:
    """Yield the blocks that make up the elements from `start` to `stop`, in C order."""
    if not shape:
        yield ()
        return
    row_shape = shape[1:]
    row_size = math.prod(row_shape)
    while start < stop:
        row, within = divmod(start, row_size)
        whole_rows = 0 if within else (stop - start) // row_size
        if whole_rows:
            yield slice(row, row + whole_rows), *[slice(0, length) for length in row_shape]
            start += whole_rows * row_size
        else:
            end = min(row_size, within + stop - start)
            for rest in blocks(row_shape, within, end):
                yield slice(row, row + 1), *rest
            start += end - within
