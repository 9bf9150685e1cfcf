"""Columns of small arrays. They are written last, once it is known which of them share their memory."""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from rlstash.errors import UnsupportedState
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.dtypes import DType, encode_dtype
from rlstash.tree.nodes import Flags
from rlstash.tree.records import pages
from rlstash.tree.records.writing import Stored, Values, Writer
from rlstash.tree.spans import dense_axes

LARGEST_ITEM = 64 << 10  # a larger one is worth a blob of its own


class Look(NamedTuple):
    """What all arrays of one `ArrayAdapter.likeness` have in common."""

    dtype: DType
    shape: tuple[int, ...]
    flags: Flags
    low: int  # where its memory begins and ends, counted from its first element
    high: int

    def column_key(self) -> str:
        """Arrays that differ only in their lengths share a column."""
        return repr((self.dtype, len(self.shape), self.flags))


def look_of(adapter: ArrayAdapter, array: Any) -> Look | None:
    """Return None for an array that needs a node of its own."""
    if adapter.likeness(array) is None or (isinstance(array, np.ndarray) and type(array) is not np.ndarray):
        return None
    try:
        flags = adapter.flags(array)
        dtype = adapter.dtype(array)
        encode_dtype(dtype)
    except UnsupportedState:
        return None
    shape = adapter.shape(array)
    if dtype.hasobject or dtype.names or not dtype.itemsize or math.prod(shape) * dtype.itemsize > LARGEST_ITEM:
        return None
    span = adapter.span(array)
    if span is None:
        return Look(dtype, shape, flags, 0, 0)
    axes = None if adapter.contiguous(array) else dense_axes(span, shape, dtype.itemsize)
    if axes:
        flags["axes"] = axes
    return Look(dtype, shape, flags, span.low - span.address, span.high - span.address)


class Waiting(NamedTuple):
    """A column of arrays that has its number, and is yet to be written."""

    number: int
    path: str
    adapter: ArrayAdapter
    values: Values
    looks: list[Look]
    picks: np.ndarray  # each array's look

    def subset(self, indices: np.ndarray) -> "Waiting":
        return self._replace(values=self.values.subset(indices), picks=self.picks[indices])

    def of_each(self, by_look: Iterable[Any]) -> np.ndarray:
        numbers: np.ndarray = np.array(list(by_look), np.int64)[self.picks]
        return numbers

    def written(self, writer: Writer) -> Stored:
        dtype, shape, flags, _, _ = self.looks[0]
        shapes = self.of_each(look.shape for look in self.looks)
        sizes = shapes.prod(axis=1) * dtype.itemsize
        to_bytes = functools.partial(self.adapter.bytes_of_each, axes=flags.get("axes"))
        stored_shapes = writer.integers(shapes.reshape(-1))
        data = writer.stream(dtype, pages.of_items(pages.Items(self.values.items, sizes, to_bytes)))
        return ["arrays", len(sizes), [], len(shape), stored_shapes, data, flags]
