"""A structure's columns, each checked and decoded when it is first needed. Use it inside `distrust`."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rlstash.tree.dtypes import raw_dtype
from rlstash.tree.records import columns, pages
from rlstash.tree.records.columns import AnyColumn, Arrays, Choice, Groups, Numbers, Repeats, Rows, Stream, Strings
from rlstash.tree.records.streams import Fill, Streams

C = TypeVar("C", bound=columns.Column)
T = TypeVar("T")

_LARGEST_ITEM = 1 << 20


class Picks(NamedTuple):
    """Where each value of a `Choice` comes from."""

    picks: np.ndarray
    indices: np.ndarray  # in its variant


class Shapes(NamedTuple):
    shapes: np.ndarray  # a row for each array
    starts: np.ndarray  # in bytes, with the end of the last


def _once(decode: Callable[["ColumnReader", C], T]) -> Callable[["ColumnReader", C], T]:
    @functools.wraps(decode)
    def remembering(reader: "ColumnReader", column: C) -> T:
        if column not in reader.decoded:
            reader.decoded[column] = decode(reader, column)
        decoded: T = reader.decoded[column]
        return decoded

    return remembering


class ColumnReader:
    """Columns go by number, as in a list."""

    def __init__(self, stored: list[Any], fill: Fill) -> None:
        self.streams = Streams(fill)
        self.decoded: dict[columns.Column, Any] = {}
        self._stored = stored
        self._columns: dict[int, AnyColumn] = {}

    def __getitem__(self, number: int) -> AnyColumn:
        if number not in self._columns:
            column = self._columns[number] = columns.read(self._stored[number])
            self._check(column)
        return self._columns[number]

    def _check(self, column: AnyColumn) -> None:
        """So that no column has more values than the stored bytes account for."""
        if isinstance(column, Rows):
            has_names = column.tag == "tuple" or len(column.names) == len(column.fields)
            fits = has_names and all(self[field].count == column.count for field in column.fields)
        elif isinstance(column, columns.Nodes):
            fits = len(column.values) == column.count
        else:
            fits = isinstance(column, Arrays) or self.streams.size(column.streams()[0]) >= column.count
        if not fits or any(index >= column.count for index, _ in column.links):
            raise ValueError("a column does not fit its parts")

    def all_repeats(self) -> list[Repeats]:
        repeats = [self[number] for number, stored in enumerate(self._stored) if stored and stored[0] == "repeats"]
        return [column for column in repeats if isinstance(column, Repeats)]

    def reached(self, numbers: list[int]) -> Iterator[int]:
        """Yield these columns, and those that their values are made from."""
        found = list(dict.fromkeys(numbers))
        seen = set(found)
        for number in found:  # grows as it goes
            yield number
            found += [child for child in dict.fromkeys(self[number].children()) if child not in seen]
            seen.update(self[number].children())

    @_once
    def numbers(self, column: Numbers) -> np.ndarray:
        return self.streams.numbers(column.values, column.count, "biufc" if column.are_numpy else "bif")

    @_once
    def starts(self, column: Strings | Groups) -> np.ndarray:
        """Return where each string's bytes or each group's items begin, and where the last one's end."""
        lengths = self._counts(column.lengths, column.count)
        if isinstance(column, Strings):
            totals = [self.streams.size(column.data)]
        else:
            totals = [self[child].count for child in column.children()]
        return _starts(lengths, totals)

    @_once
    def shapes(self, column: Arrays) -> Shapes:
        itemsize = raw_dtype(column.data.dtype).itemsize
        if (not column.ndim and column.count * itemsize != self.streams.size(column.data)) or not itemsize:
            raise ValueError("a column's arrays do not fit its stream")
        shapes = self._counts(column.shapes, column.count * column.ndim).reshape(column.count, column.ndim)
        if column.ndim and math.prod(shapes[np.argmax(shapes.prod(axis=1, dtype=float))].tolist()) > _LARGEST_ITEM:
            raise ValueError("an array is too large for a column")
        return Shapes(shapes, _starts(shapes.prod(axis=1) * itemsize, [self.streams.size(column.data)]))

    @_once
    def picks(self, column: Choice) -> Picks:
        picks = self._counts(column.picks, column.count)
        if picks.max(initial=-1) >= len(column.constants) + len(column.variants):
            raise ValueError("a column picks a variant that it lacks")
        counts = np.bincount(picks, minlength=len(column.constants) + len(column.variants))
        if counts[len(column.constants) :].tolist() != [self[variant].count for variant in column.variants]:
            raise ValueError("a column does not fit its variants")
        indices = np.empty(column.count, np.int64)
        indices[np.argsort(picks, kind="stable")] = np.arange(column.count)
        return Picks(picks, indices - pages.offsets(counts)[picks])

    @_once
    def sources(self, column: Repeats) -> np.ndarray:
        """Return each value's index in the column that it repeats."""
        indices = np.cumsum(self.streams.numbers(column.steps, column.count, "i"), dtype=np.int64)
        if len(indices) and not 0 <= indices.min() <= indices.max() < self[column.source].count:
            raise ValueError("a column repeats a value that is not there")
        return indices

    def _counts(self, stream: Stream, count: int) -> np.ndarray:
        numbers = self.streams.numbers(stream, count, "i").astype(np.int64)
        if not 0 <= numbers.min(initial=0) <= numbers.max(initial=0) < 1 << 32:
            raise ValueError("a length is out of range")
        return numbers


def _starts(sizes: np.ndarray, totals: list[int]) -> np.ndarray:
    starts = pages.offsets(sizes)
    if any(total != starts[-1] for total in totals):
        raise ValueError("a column's lengths do not add up")
    return starts
