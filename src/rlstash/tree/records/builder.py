"""Planning a container of records, so that making.py makes whole columns at once.

Where the target has an item of its own that is in use, the planner fills that as it would any other, and the column
takes the result.
"""

import itertools
import operator
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from rlstash.tree.adapter import slots
from rlstash.tree.nodes import (
    MAPS,
    SCALARS,
    ArrayNode,
    BytesNode,
    EnumNode,
    ItemsNode,
    MapNode,
    NamedTupleNode,
    Node,
    NumpyScalarNode,
    ObjectNode,
    ValueNode,
    distrust,
    has_tag,
    join,
    no_gc,
)
from rlstash.tree.plan import Later, Mode, as_list, now
from rlstash.tree.records import cells, making
from rlstash.tree.records.cells import Cells
from rlstash.tree.records.columns import Arrays, Choice, Groups, Nodes, Numbers, Repeats, Rows, Strings
from rlstash.tree.records.in_use import items_in_use
from rlstash.tree.registry import adapter_for, key_label
from rlstash.tree.targets import ABSENT, is_blank, live_parts

if TYPE_CHECKING:
    from rlstash.tree.planner import Planner

Make = Callable[[], list[Any]]  # a column's values

_NEED_NO_TARGET = ArrayNode, BytesNode, EnumNode, NumpyScalarNode, ValueNode
_ANY_INDEX = "*"  # in a path


class Builder:
    """It serves one planner.

    Attributes:
        planned: each column's values to come, by its number.
        lent: the columns that have only gone, as copies, to objects' own methods.
    """

    def __init__(self, planner: "Planner") -> None:
        self.planned: dict[int, Later] = {}
        self.lent: set[int] = set()
        self._planner: Planner = weakref.proxy(planner)  # a cycle would keep all that was restored alive
        self._structure = planner.structure
        self._results = planner.results
        self._columns = planner.structure.columns
        self._makeable: dict[int, bool] = {}

    def carry_on_from(self, earlier: "Builder") -> None:
        self.planned = {number: values for number, values in earlier.planned.items() if number not in earlier.lent}

    # Containers

    def items(self, node: ItemsNode, own: list[Any], path: str, mode: Mode) -> Later | None:
        """Return the items to come, or None if they must be planned one by one. `own` are the target's."""
        stored = node.items
        if not self._suits(stored, mode):
            return None
        indices = self._to_fill(own)
        to_fill = {index: (index, own[index]) for index in indices if index < len(stored)}
        if len(to_fill) == len(stored):
            return None
        for index in indices[len(to_fill) :]:
            self._planner.drop(own[index], join(path, index))
        return self._values(stored, to_fill, path, mode)

    def entries(self, node: MapNode, own: Mapping[Any, Any], path: str, mode: Mode) -> tuple[Later | None, Any]:
        """Like `items`. Return the dict to come, and the entries of `own` that it lacks."""
        if not (self._suits(node.values, mode) and self._suits(node.keys, mode)):
            return None, {}
        keys = self._values(node.keys, {}, path, mode)
        own_keys = list(own)
        keys_to_fill = {own_keys[index]: index for index in self._to_fill(own.values())}
        has_other_keys = bool(own) and keys() != own_keys
        indices = dict(zip(keys(), itertools.count(), strict=False)) if has_other_keys else keys_to_fill
        to_fill = {indices[key]: (key, own[key]) for key in keys_to_fill if key in indices}
        if len(to_fill) == len(node.values):
            return None, {}
        unstored = self._planner.unstored(own, indices, path, mode) if has_other_keys else {}
        values = self._values(node.values, to_fill, path, mode)
        return _later(lambda: dict(zip(keys(), values(), strict=True))), unstored

    def _suits(self, stored: object, mode: Mode) -> bool:
        if type(stored) is not Cells or mode.strict:
            return False
        is_a_part = self._planner.loading and len(stored) < self._columns[stored.column].count
        return not is_a_part and self._can_make(stored.column)

    def _to_fill(self, own: Collection[Any]) -> list[int]:
        """Return the indices of the target's own values that new ones may not replace."""
        if SCALARS.issuperset(map(type, own)):
            return []
        if self._planner.is_later_round and not _ends_have_live_parts(list(own)):
            return []  # nobody holds what an object's loading method has just made
        in_use = items_in_use(own)
        # The first stands for all, so that a resume names a shape or an entry that the script has changed.
        return in_use if 0 in in_use or is_blank(next(iter(own))) else [0, *in_use]

    def _values(self, stored: Any, to_fill: dict[int, tuple[Any, Any]], path: str, mode: Mode) -> Later:
        """`to_fill` has the target's own values with their keys, by index."""
        planner = self._planner
        filled = {
            index: planner.visit(stored[index], own, join(path, key_label(key)), mode)
            for index, (key, own) in to_fill.items()
        }
        reached = set(self._columns.reached([stored.column]))
        if mode.opaque:
            self.lent |= reached - self.planned.keys()
        else:
            self.lent -= reached
        column = self._column(stored.column, join(path, _ANY_INDEX), mode)

        def make() -> list[Any]:
            values: list[Any] = column()[stored.start : stored.stop]
            for index, value in zip(filled, as_list(list(filled.values())), strict=True):
                values[index] = value
            return values

        return _later(make)

    # What can be made by columns

    def _can_make(self, number: int) -> bool:
        if number not in self._makeable:
            columns = map(self._columns.__getitem__, self._columns.reached([number]))
            self._makeable[number] = all(map(self._can_make_own, columns))
        return self._makeable[number]

    def _can_make_own(self, column: object) -> bool:
        if isinstance(column, Nodes):
            return all(map(self._needs_no_target, column.values))
        return not (isinstance(column, Rows) and column.tag == "object") or self._class_of(column) is not None

    def _needs_no_target(self, encoded: Any) -> bool:
        """Say whether it may be planned before the target's own value for it is seen. A link waits for that."""
        if type(encoded) in SCALARS or has_tag(encoded, "shared"):
            return True
        return isinstance(self._structure.read(encoded), _NEED_NO_TARGET)

    def _example(self, column: Rows) -> Any:
        """Return the node of a row whose fields are all None."""
        return self._structure.read_anew(cells.row(column, [None] * len(column.fields)))

    def _class_of(self, column: Rows) -> type | None:
        cls = self._planner.record_class(cast(ObjectNode, self._example(column)))
        if cls is None or cls is dict:
            return cls
        if adapter_for(cls).skip.intersection(column.names):
            return None
        return cls if cls.__dictoffset__ or slots(cls).keys() >= set(column.names) else None

    # Columns

    def _column(self, number: int, path: str, mode: Mode) -> Later:
        if number not in self.planned:
            links = {index: self._node(node, path, mode) for index, node in self._columns[number].links}
            make = self._maker(number, path, mode)
            self.planned[number] = _later(lambda: self._with_nodes(number, make(), links))
        return self.planned[number]

    def _node(self, encoded: Any, path: str, mode: Mode) -> Any:
        """One that others hold too is never merely lent: a column that is made again must get the same object."""
        is_lent = mode.opaque and not has_tag(encoded, "shared")
        return self._planner.visit(encoded, ABSENT, path, mode._replace(opaque=is_lent))

    def _with_nodes(self, number: int, values: list[Any], links: dict[int, Any]) -> list[Any]:
        """A value that was planned as a node too, here or at another place, is that node's."""
        for index, encoded in self._structure.cells.made.get(number, {}).items():
            node = self._structure.read(encoded)
            if isinstance(node, Node) and node in self._results:
                values[index] = now(self._results[node])
        for index, planned in links.items():
            values[index] = now(planned)
        return values

    def _maker(self, number: int, path: str, mode: Mode) -> Make:
        reader = self._columns
        match column := reader[number]:
            case Numbers():
                return self._reading(lambda: making.numbers(reader, column))
            case Strings():
                return self._reading(lambda: making.strings(reader, column))
            case Arrays():
                # An empty one is planned like any array, which settles their framework and their device.
                empty = ArrayNode("array", 0, column.data.dtype, (0,) * max(1, column.ndim), column.flags)
                self._planner.array(empty, ABSENT, path, mode)
                model = self._planner.plan.places[empty]
                return self._reading(lambda: making.arrays(reader, column, model))
            case Rows():
                return self._rows(column, path, mode)
            case Groups():
                children = [self._column(child, join(path, _ANY_INDEX), mode) for child in column.children()]
                starts = reader.starts(column)
                return lambda: making.groups(column, starts, *as_list(children))
            case Choice():
                constants = [self._node(node, path, mode) for node in column.constants]
                variants = [self._column(variant, path, mode) for variant in column.variants]
                picks = reader.picks(column)
                return lambda: making.chosen(picks, as_list(constants), as_list(variants))
            case Repeats():
                return self._repeats(column, path, mode)
            case Nodes():
                planned = [self._node(node, path, mode) for node in column.values]
                return lambda: list(as_list(planned))

    def _reading(self, make: Make) -> Make:
        """It runs before any step does, so that damage shows while the target is untouched."""
        reading = _later(make)
        self._planner.plan.readings.append(reading)
        return reading

    def _repeats(self, column: Repeats, path: str, mode: Mode) -> Make:
        source = self._column(column.source, path, mode)
        indices = self._columns.sources(column)
        if not column.are_views:
            return lambda: making.picked(source(), indices)
        another = np.array if self._planner.loading else operator.itemgetter(...)
        return lambda: list(map(another, making.picked(source(), indices)))

    def _rows(self, column: Rows, path: str, mode: Mode) -> Make:
        labels = column.names or range(len(column.fields))
        fields = [
            self._column(field, join(path, label), mode) for field, label in zip(column.fields, labels, strict=True)
        ]
        if column.tag == "tuple":
            return lambda: making.tuples(tuple, as_list(fields))
        if column.tag == "namedtuple":
            cls = self._planner.namedtuple_class(cast(NamedTupleNode, self._example(column)), ABSENT, path)
            return lambda: making.tuples(cls, as_list(fields))
        cls = self._class_of(column) if column.tag == "object" else MAPS[column.tag]
        return lambda: making.with_fields(cls, column.names, as_list(fields))


def _ends_have_live_parts(own: list[Any]) -> bool:
    return any(live_parts([own[0], own[-1]], "", ()))


def _later(make: Callable[[], Any]) -> Later:
    def guarded() -> Any:
        with distrust(), no_gc():
            return make()

    return Later(guarded)
