"""Where an array lies in memory."""

from collections.abc import Sequence
from typing import NamedTuple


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
