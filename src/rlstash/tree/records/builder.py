"""Planning a container of records. Whole columns are made at once, with no Python code for each value.

Where the target has an item of its own, the planner fills that as it would any other, and the column takes the result.
"""

import collections
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from rlstash.tree.adapter import slots
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.nodes import (
    FACTORIES,
    MAPS,
    SCALARS,
    SEQUENCES,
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
from rlstash.tree.placement import COPY_BUDGET, Place
from rlstash.tree.plan import Later, Mode, as_list, now
from rlstash.tree.records import cells, pages
from rlstash.tree.records.cells import Cells
from rlstash.tree.records.columns import Arrays, Choice, Groups, Nodes, Numbers, Repeats, Rows, Strings
from rlstash.tree.registry import adapter_for, key_label
from rlstash.tree.targets import ABSENT, is_blank, live_parts

if TYPE_CHECKING:
    from rlstash.tree.planner import Planner

Make = Callable[[], list[Any]]  # a column's values

_NEED_NO_TARGET = ArrayNode, BytesNode, EnumNode, NumpyScalarNode, ValueNode
_ANY_INDEX = "*"  # in a path
_SET_ATTRIBUTE: Any = object.__setattr__  # past the class's own


class Builder:
    """It serves one planner.

    Attributes:
        planned: each column's values to come, by its number.
        lent: the columns that have only gone, as copies, to objects' own methods.
    """

    def __init__(self, planner: "Planner") -> None:
        self.planned: dict[int, Later] = {}
        self.lent: set[int] = set()
        self._planner = planner
        self._columns = planner.structure.columns
        self._can_make = functools.cache(self._can_make_all_of)

    def carry_on_from(self, earlier: "Builder") -> None:
        self.planned = {number: values for number, values in earlier.planned.items() if number not in earlier.lent}

    # Containers

    def items(self, node: ItemsNode, own: list[Any], path: str, mode: Mode) -> Later | None:
        """Return the items to come, or None if they must be planned one by one. `own` are the target's."""
        stored = node.items
        if not self._suits(stored, mode):
            return None
        if self._is_made_anew(node, own) or _nobody_holds(own):
            own = []
        to_fill = {index: item for index, item in enumerate(own[: len(stored)]) if not is_blank(item)}
        if len(to_fill) == len(stored):
            return None
        for index in range(len(stored), len(own)):
            self._planner.drop(own[index], join(path, index))
        return self._values(stored, {index: (index, item) for index, item in to_fill.items()}, path, mode)

    def entries(self, node: MapNode, own: Mapping[Any, Any], path: str, mode: Mode) -> tuple[Later | None, Any]:
        """Like `items`. Return the dict to come, and the entries of `own` that it lacks."""
        if not (self._suits(node.values, mode) and self._suits(node.keys, mode)):
            return None, {}
        keys = self._values(node.keys, {}, path, mode)
        to_fill = {}
        unstored = {}
        needs_filling = not _nobody_holds(own.values())
        if own and (needs_filling or keys() != list(own)):
            indices = dict(zip(keys(), itertools.count(), strict=False))
            if needs_filling:
                to_fill = {indices[key]: (key, value) for key, value in own.items() if key in indices}
            if len(to_fill) == len(node.values):
                return None, {}
            unstored = self._planner.unstored(own, indices, path, mode)
        values = self._values(node.values, to_fill, path, mode)
        return _later(lambda: dict(zip(keys(), values(), strict=True))), unstored

    def _suits(self, stored: object, mode: Mode) -> bool:
        if type(stored) is not Cells or mode.strict:
            return False
        is_a_part = self._planner.loading and len(stored) < self._columns[stored.column].count
        return not is_a_part and self._can_make(stored.column)

    def _is_made_anew(self, node: ItemsNode, own: list[Any]) -> bool:
        """A place in a deque means nothing, and nobody holds what an object's loading method has just made."""
        if node.tag != "deque" and not self._planner.is_later_round:
            return False
        return not any(live_parts([*own[:1], *own[-1:]], "", ()))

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

    def _can_make_all_of(self, number: int) -> bool:
        return all(self._can_make_own(self._columns[each]) for each in self._columns.reached([number]))

    def _can_make_own(self, column: object) -> bool:
        if isinstance(column, Nodes):
            return all(map(self._needs_no_target, column.values))
        return not (isinstance(column, Rows) and column.tag == "object") or self._class_of(column) is not None

    def _needs_no_target(self, encoded: Any) -> bool:
        """Say whether it may be planned before the target's own value for it is seen. A link waits for that."""
        if type(encoded) in SCALARS or has_tag(encoded, "shared"):
            return True
        return isinstance(self._planner.structure.read(encoded), _NEED_NO_TARGET)

    def _example(self, column: Rows) -> Any:
        """Return the node of a row whose fields are all None."""
        return self._planner.structure.read_anew(cells.row(column, [None] * len(column.fields)))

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
            column = self._columns[number]
            links = {index: self._node(node, path, mode) for index, node in column.links}
            make = self._maker(number, path, mode)
            self.planned[number] = _later(lambda: self._with_nodes(number, make(), links))
            if isinstance(column, Numbers | Strings | Arrays):
                self._planner.plan.readings.append(make)
        return self.planned[number]

    def _node(self, encoded: Any, path: str, mode: Mode) -> Any:
        """One that others hold too is never merely lent: a column that is made again must get the same object."""
        is_lent = mode.opaque and not has_tag(encoded, "shared")
        return self._planner.visit(encoded, ABSENT, path, mode._replace(opaque=is_lent))

    def _with_nodes(self, number: int, values: list[Any], links: dict[int, Any]) -> list[Any]:
        """A value that was planned as a node too, here or at another place, is that node's."""
        structure = self._planner.structure
        results = self._planner.results
        for index, encoded in structure.cells.made.get(number, {}).items():
            node = structure.read(encoded)
            if isinstance(node, Node) and node in results:
                values[index] = now(results[node])
        for index, planned in links.items():
            values[index] = now(planned)
        return values

    def _maker(self, number: int, path: str, mode: Mode) -> Make:
        columns = self._columns
        match column := columns[number]:
            case Numbers():
                return _later(lambda: (list if column.are_numpy else np.ndarray.tolist)(columns.numbers(column)))
            case Strings():
                return _later(lambda: self._strings(column))
            case Arrays():
                # An empty one is planned like any array, which settles their framework and their device.
                empty = ArrayNode("array", 0, column.data.dtype, (0,) * max(1, column.ndim), column.flags)
                self._planner.array(empty, ABSENT, path, mode)
                return _later(functools.partial(self._arrays, column, self._planner.plan.places[empty]))
            case Rows():
                return self._rows(column, path, mode)
            case Groups():
                children = [self._column(child, join(path, _ANY_INDEX), mode) for child in column.children()]
                return functools.partial(_groups, column, columns.starts(column), children)
            case Choice():
                constants = [self._node(node, path, mode) for node in column.constants]
                variants = [self._column(variant, path, mode) for variant in column.variants]
                return functools.partial(_chosen, *columns.picks(column), constants, variants)
            case Repeats():
                return self._repeats(column, path, mode)
            case Nodes():
                planned = [self._node(node, path, mode) for node in column.values]
                return lambda: list(as_list(planned))

    def _strings(self, column: Strings) -> list[Any]:
        starts = self._columns.starts(column)
        strings: list[Any] = []
        for first, end in pages.batches(np.diff(starts)):
            data = self._columns.streams.read(column.data, int(starts[first]), int(starts[end])).tobytes()
            bounds = starts[first : end + 1] - starts[first]
            if not column.are_text:
                strings += _pieces(data, bounds)
            elif data.isascii():
                strings += _pieces(data.decode(), bounds)
            else:
                strings += [piece.decode(errors="surrogatepass") for piece in _pieces(data, bounds)]
        return strings

    def _arrays(self, column: Arrays, place: Place) -> list[Any]:
        shapes, starts = self._columns.shapes(column)
        adapter: ArrayAdapter = place.adapter
        arrays = []
        for first, end in pages.batches(np.diff(starts)):
            data = self._columns.streams.read(column.data, int(starts[first]), int(starts[end]))
            arrays += adapter.each_from(data.view(place.dtype), shapes[first:end], place.flags)
        return arrays

    def _repeats(self, column: Repeats, path: str, mode: Mode) -> Make:
        source = self._column(column.source, path, mode)
        indices = self._columns.sources(column)
        another = np.array if self._planner.loading else operator.itemgetter(...)

        def make() -> list[Any]:
            values = map(source().__getitem__, indices.tolist())
            return list(map(another, values) if column.are_views else values)

        return make

    def _rows(self, column: Rows, path: str, mode: Mode) -> Make:
        labels = column.names or range(len(column.fields))
        fields = [
            self._column(field, join(path, label), mode) for field, label in zip(column.fields, labels, strict=True)
        ]

        def tuples() -> Iterable[tuple[Any, ...]]:
            return zip(*(field() for field in fields), strict=True)

        if column.tag == "tuple":
            return lambda: list(tuples())
        if column.tag == "namedtuple":
            cls = self._planner.namedtuple_class(cast(NamedTupleNode, self._example(column)), ABSENT, path)
            return lambda: list(map(tuple.__new__, itertools.repeat(cls), tuples()))
        cls = self._class_of(column) if column.tag == "object" else MAPS[column.tag]
        return lambda: _with_fields(cls, column.count, dict(zip(column.names, fields, strict=True)))


def _most_references(values: Iterable[Any]) -> int:
    return max(map(sys.getrefcount, values))


_ONE_HOLDER = _most_references(list(_probe := [object()]))


def _nobody_holds(own: Collection[Any]) -> bool:
    """Say whether new values may replace these, the copy of a container's, unnoticed. A fresh Q-table's may."""
    types = set(map(type, own))
    if types <= SCALARS:
        return True
    if types == {np.ndarray}:
        size = sum(map(operator.attrgetter("nbytes"), own))
        is_plain = size <= COPY_BUDGET and all(array.base is None and not array.dtype.hasobject for array in own)
    else:
        is_plain = types == {list} and SCALARS.issuperset(map(type, itertools.chain.from_iterable(own)))
    return is_plain and _most_references(own) <= _ONE_HOLDER


def _later(make: Callable[[], Any]) -> Later:
    def guarded() -> Any:
        with distrust(), no_gc():
            return make()

    return Later(guarded)


def _pieces(whole: Any, starts: np.ndarray) -> Iterable[Any]:
    bounds = starts.tolist()
    return map(whole.__getitem__, map(slice, bounds, bounds[1:]))


def _with_fields(cls: Any, count: int, fields: dict[str, Later]) -> list[Any]:
    """Make dicts, or instances. No code of the user's class runs."""
    is_plain = cls in MAPS.values()
    made = list(map(operator.call if is_plain else object.__new__, itertools.repeat(cls, count)))
    own_slots = {} if is_plain else slots(cls)
    for name, values in fields.items():
        if name in own_slots:
            _exhaust(map(own_slots[name].__set__, made, values()))
        elif issubclass(cls, dict):
            _exhaust(map(operator.setitem, made, itertools.repeat(name), values()))
        elif cls is SimpleNamespace or hasattr(cls, name):  # which may be a property
            _exhaust(map(operator.setitem, map(vars, made), itertools.repeat(name), values()))
        else:
            _exhaust(map(_SET_ATTRIBUTE, made, itertools.repeat(name), values()))
    return made


def _exhaust(calls: Iterable[object]) -> None:
    collections.deque(calls, maxlen=0)


def _groups(column: Groups, starts: np.ndarray, children: list[Later]) -> list[Any]:
    contents = _pieces(children[0](), starts)
    if column.keys is not None:
        contents = map(zip, _pieces(children[1](), starts), contents)
    cls: Any = SEQUENCES[column.tag] if column.keys is None else MAPS[column.tag]
    if cls is collections.deque:
        cls = functools.partial(cls, maxlen=column.setting)
    elif cls is collections.defaultdict:
        cls = functools.partial(cls, FACTORIES.get(str(column.setting)))
    return list(contents if cls is list else map(cls, contents))


def _chosen(picks: np.ndarray, indices: np.ndarray, constants: list[Any], variants: list[Later]) -> list[Any]:
    pool = list(as_list(constants))
    firsts = list(range(len(constants)))
    for variant in variants:
        firsts.append(len(pool))
        pool += variant()
    positions = np.array(firsts)[picks] + np.where(picks < len(constants), 0, indices)
    return list(map(pool.__getitem__, positions.tolist()))
