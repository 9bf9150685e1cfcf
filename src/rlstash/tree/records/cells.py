"""Each value in a column as the stored node that it would have been, made when it is asked for."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlstash.threads import lazy
from rlstash.tree.dtypes import raw_dtype
from rlstash.tree.records.columns import Arrays, Choice, Groups, Nodes, Numbers, Repeats, Rows, Strings
from rlstash.tree.records.reader import ColumnReader


class Cells:
    """It stands in for the list of a container's children: those of one column from `start` to `stop`."""

    def __init__(self, maker: "CellMaker", column: int, start: int, stop: int) -> None:
        self._maker = maker
        self.column = column
        self.start = start
        self.stop = stop

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, index: int) -> Any:
        return self._maker.cell(self.column, range(self.start, self.stop)[index])

    def __iter__(self) -> Iterator[Any]:
        return self._maker.each(self.column, self.start, self.stop)


class CellMaker:
    """It adds to the structure's `shared` nodes.

    Attributes:
        made: by column and index. One object always gets the same node.
    """

    def __init__(self, columns: ColumnReader, shared: list[Any]) -> None:
        self.made: dict[int, dict[int, Any]] = {}
        self._columns = columns
        self._shared = shared
        self._texts: dict[Strings, bytes] = {}

    def cells(self, number: int, span: tuple[int, int] | None) -> Cells:
        count = self._columns[number].count
        start, stop = span or (0, count)
        if not 0 <= start <= stop <= count:
            raise ValueError("records lie outside their column")
        return Cells(self, number, start, stop)

    def each(self, number: int, start: int, stop: int) -> Iterator[Any]:
        column = self._columns[number]
        if isinstance(column, Numbers) and not column.are_numpy:  # they are their own nodes
            numbers: list[Any] = self._columns.numbers(column)[start:stop].tolist()
            return iter(numbers)
        return (self.cell(number, index) for index in range(start, stop))

    def cell(self, number: int, index: int) -> Any:
        made = self.made.get(number)
        if made is None:
            made = self.made[number] = dict(self._columns[number].links)
        if index in made:
            return made[index]
        node = self._node(number, index)
        if type(node) is list:
            if number in self._repeated[False] and node[0] != "shared":
                self._shared.append(node)
                node = ["shared", len(self._shared) - 1]
            made[index] = node
        return node

    @lazy
    def _repeated(self) -> dict[bool, set[int]]:
        """The columns that others repeat, by whether they do so with views."""
        repeated = defaultdict(set)
        for column in self._columns.all_repeats():
            repeated[column.are_views].add(column.source)
        return repeated

    def _node(self, number: int, index: int) -> Any:
        columns = self._columns
        match column := columns[number]:
            case Numbers():
                value = columns.numbers(column)[index]
                return ["scalar", column.values.dtype, value.tobytes()] if column.are_numpy else value.item()
            case Strings():
                return self._string(column, index)
            case Arrays():
                return self._array(column, index, has_views=number in self._repeated[True])
            case Rows():
                return row(column, [self.cell(field, index) for field in column.fields])
            case Groups():
                span = columns.starts(column)[index : index + 2].tolist()
                return ["records", empty(column), column.children(), span]
            case Choice():
                pick, within = (int(each[index]) for each in columns.picks(column))
                variant = pick - len(column.constants)
                return column.constants[pick] if variant < 0 else self.cell(column.variants[variant], within)
            case Repeats():
                node = self.cell(column.source, int(columns.sources(column)[index]))
                return self._view_of(node) if column.are_views else node
            case Nodes():
                return column.values[index]

    def _string(self, column: Strings, index: int) -> Any:
        streams = self._columns.streams
        start, stop = self._columns.starts(column)[index : index + 2].tolist()
        if not column.are_text:
            return ["bytes", streams.stand_in(column.data, start), stop - start]
        if column not in self._texts:
            self._texts[column] = streams.read(column.data, 0, streams.size(column.data)).tobytes()
        return self._texts[column][start:stop].decode(errors="surrogatepass")

    def _array(self, column: Arrays, index: int, has_views: bool) -> list[Any]:
        shapes, starts = self._columns.shapes(column)
        shape = shapes[index].tolist()
        blob = self._columns.streams.stand_in(column.data, int(starts[index]))
        flags = dict(column.flags)
        if has_views:
            axes = flags.get("axes", range(len(shape)))
            dense = np.empty([shape[axis] for axis in axes], raw_dtype(column.data.dtype)).transpose(np.argsort(axes))
            strides = [stride if length > 1 else 0 for stride, length in zip(dense.strides, shape, strict=True)]
            flags["view"] = [blob, 0, strides]
        return ["array", blob, column.data.dtype, shape, flags]

    def _view_of(self, original: list[Any]) -> list[Any]:
        *header, flags = self._shared[original[1]] if original[0] == "shared" else original
        return [*header, flags | {"base": original}]


def row(column: Rows, fields: list[Any]) -> list[Any]:
    """Return the node of a row whose fields have these nodes."""
    if column.tag == "tuple":
        return ["tuple", None, fields]
    if column.tag == "namedtuple":
        return ["namedtuple", column.class_name, fields, column.names]
    if column.tag == "object":
        return ["object", {"kind": "object", "class": column.class_name}, ["dict", None, fields, column.names], None]
    return [column.tag, None, fields, column.names]


def empty(column: Groups) -> list[Any]:
    """Return the node of one of its containers, less the children."""
    return [column.tag, column.setting, *([] for _ in column.children())]
