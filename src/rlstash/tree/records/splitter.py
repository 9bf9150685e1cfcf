"""From a container's items to columns. There may be millions, so no Python code runs for each."""

import collections
import enum
import itertools
import operator
from collections.abc import Callable, Hashable, KeysView
from dataclasses import dataclass
from types import NoneType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.nodes import SCALARS, Encoded, class_name, factory_name
from rlstash.tree.records import arrays, fields, scalars
from rlstash.tree.records.numbering import Numbering
from rlstash.tree.records.writing import Values, Writer, by_pick, classify
from rlstash.tree.registry import adapter_for, data_tag, is_record_class

_DEEPEST = 12
_MOST_COLUMNS = 2000  # of one container
_MOST_FORMS = 16  # of the dicts at one place; with more, their keys are data
_MOST_LENGTHS = 4  # of the tuples at one place; with more, their lengths are data
_KEY_TAGS = frozenset({"", "scalar", "enum", "tuple", "namedtuple", "frozenset"})
_SEQUENCES = list, tuple, collections.deque, set, frozenset
_DICTS = dict, collections.OrderedDict, collections.defaultdict

Split = Callable[[Values], int]  # returns the column's number


class Unsuitable(Exception):
    """The items are no records."""


class Tangled(Unsuitable):
    """They point at each other, nest deeply or have little in common, as the nodes of a search tree do."""


@dataclass
class Source:
    """Objects that were seen for the first time. Others may repeat them."""

    first: int  # the number of its first object
    values: Values
    column: int | None = None  # None while their parts are being split


class Others(NamedTuple):
    """Values that the walk has yet to give nodes."""

    nodes: list[Encoded]
    values: Values


class LastItem(NamedTuple):
    """Of a mutable sequence or a set. It stands for the others in a warning."""

    item: object
    tag: str  # of the container
    path: str


class Splitter:
    """It serves one container, and changes only `writer`.

    Args:
        seen: the objects in all columns so far, and `sources`, where those lie. It works on copies.
        known: the ids of the objects that need nodes, since the rest of the state or the script holds them.
        constant: gives the node of an enum's member.
    """

    def __init__(
        self,
        writer: Writer,
        seen: Numbering,
        sources: list[Source],
        known: list[KeysView[int]],
        constant: Callable[[Any], Encoded],
    ) -> None:
        self.seen = seen.copy()
        self.sources = sources.copy()
        self.top: list[int] = []  # the columns of the container's items, and of its keys
        self.others: list[Others] = []
        self.waiting: list[arrays.Waiting] = []
        self.objects: list[Values] = []  # each of one class
        self.last_items: list[LastItem] = []
        self._writer = writer
        self._known = known
        self._constant = constant
        self._last_column = len(writer.columns) + _MOST_COLUMNS
        self._depth = 0
        self._in_keys = False
        self._items_with_nodes = 0

    def split(self, container: object, items: list[Any], keys: list[Any] | None, path_of: Callable[[int], str]) -> None:
        key_columns = [] if keys is None else [self._keys(Values(keys, path_of))]
        split = self._keys if isinstance(container, set) else self._column
        self.top = [split(Values(items, path_of)), *key_columns]
        if 2 * self._items_with_nodes > len(items):
            raise Unsuitable

    def _column(self, values: Values) -> int:
        if self._depth > _DEEPEST or len(self._writer.columns) > self._last_column:
            raise Tangled
        if not values.items:
            return self._nodes(values)
        self._depth += 1
        types = set(map(type, values.items))
        if len(types) == 1 and NoneType not in types:
            number = self._of_one_type(values)
        else:
            number = self._of_several_types(values)
        self._depth -= 1
        return number

    def _keys(self, values: Values) -> int:
        """Like `_column`, for keys or a set's items. They must be plain values, which a restore can make at once."""
        was_in_keys = self._in_keys
        self._in_keys = True
        number = self._column(values)
        self._in_keys = was_in_keys
        return number

    # Sorting values into like ones

    def _of_several_types(self, values: Values) -> int:
        examples, picks = classify(values.items, type)
        constants = [None] if NoneType in examples else []
        types = list(examples)
        variants: list[int] = []
        choices = np.zeros(len(picks), np.intp)
        for pick, indices in by_pick(picks):
            if types[pick] is not NoneType:
                choices[indices] = len(constants) + len(variants)
                variants.append(self._of_one_type(values.subset(indices)))
        return self._writer.choice(choices, variants, constants)

    def _either(self, values: Values, tests: np.ndarray, if_false: Split, if_true: Split) -> int:
        splits = if_false, if_true
        variants = [splits[test](values.subset(indices)) for test, indices in by_pick(tests)]
        return self._writer.choice(tests, variants)

    def _by_form(self, values: Values, picks: np.ndarray, split: Split) -> int:
        return self._writer.choice(picks, [split(values.subset(indices)) for _, indices in by_pick(picks)])

    def _of_one_type(self, values: Values) -> int:
        first = values.items[0]
        cls = type(first)
        tag = data_tag(cls)
        if self._in_keys and tag not in _KEY_TAGS:
            raise Unsuitable
        if cls is str or (cls is bytes and self._in_keys):
            return self._strings(values)
        if tag in ("", "scalar") and scalars.is_number(first):
            number = scalars.numbers(self._writer, values.items)
            return self._nodes(values) if number is None else number
        if tag == "enum":
            return self._members(values)
        split = self._split_for(cls)
        if split is None:
            return self._nodes(values)
        if self._in_keys or (cls is tuple and SCALARS.issuperset(map(type, first))):  # Python shares those by chance
            return split(values)
        return self._once_each(values, split)

    def _split_for(self, cls: type) -> Split | None:
        """For the objects that have an identity."""
        if cls is bytes:
            return self._strings
        if cls in _SEQUENCES:
            return self._sequences
        if cls in _DICTS:
            return self._dicts
        if cls is SimpleNamespace:
            return self._objects
        if tag := data_tag(cls):
            return self._namedtuples if tag == "namedtuple" else None
        if isinstance(adapter_for(cls), ArrayAdapter):
            return self._arrays
        return self._objects if is_record_class(cls) else None

    def _once_each(self, values: Values, split: Split) -> int:
        """Split the objects that are in no column yet, and refer to the others."""
        source = Source(self.seen.count, values)
        numbers, is_new = self.seen.add(values.ids())
        variants = []
        if is_new.any():
            source.values = values.subset(np.flatnonzero(is_new))
            self.sources.append(source)
            source.column = self._unless_known(source.values, split)
            variants.append(source.column)
        if not is_new.all():
            variants.append(self._repeats(numbers[~is_new]))
        return self._writer.choice(~is_new, variants)

    def _repeats(self, numbers: np.ndarray) -> int:
        firsts = np.array([source.first for source in self.sources])
        used = [self.sources[index] for index in np.unique(firsts.searchsorted(numbers, "right") - 1)]
        columns = [source.column for source in used if source.column is not None]
        if len(columns) < len(used):  # a value lies inside one of its own kind
            raise Tangled
        return self._writer.repeats(numbers, np.array([source.first for source in used]), columns, are_views=False)

    def _unless_known(self, values: Values, split: Split) -> int:
        held = [each for known in self._known if known for each in known & map(id, values.items)]
        if not held:
            return split(values)
        return self._either(values, np.isin(values.ids(), held), split, self._nodes)

    # Leaves

    def _nodes(self, values: Values) -> int:
        if self._depth == 1 and not self._in_keys:
            self._items_with_nodes += len(values.items)
        nodes: list[Encoded] = []
        self.others.append(Others(nodes, values))
        return self._writer.add(["nodes", len(values.items), [], nodes])

    def _strings(self, values: Values) -> int:
        sizes = scalars.sizes_of(values.items)
        is_long = sizes > arrays.LARGEST_ITEM
        if is_long.any():
            return self._either(values, is_long, self._strings, self._nodes)
        return scalars.strings(self._writer, values.items, sizes)

    def _members(self, values: Values) -> int:
        examples, picks = classify(values.items, _member_key)
        return self._writer.choice(picks, [], list(map(self._constant, examples.values())))

    def _arrays(self, values: Values) -> int:
        adapter = adapter_for(type(values.items[0]))
        assert isinstance(adapter, ArrayAdapter)
        examples, picks = classify(values.items, adapter.likeness)
        looks = [arrays.look_of(adapter, example) for example in examples.values()]
        _, column_of_look = classify(looks, lambda look: look and look.column_key())
        column_picks = column_of_look[picks]
        variants = []
        for _, indices in by_pick(column_picks):
            used = np.flatnonzero(np.bincount(picks[indices]))
            own_picks = used.searchsorted(picks[indices]).astype(picks.dtype)
            own_looks = [look for index in used if (look := looks[index])]
            if own_looks:
                number = self._writer.add([])
                own = values.subset(indices)
                self.waiting.append(arrays.Waiting(number, self._writer.path, adapter, own, own_looks, own_picks))
            else:
                number = self._nodes(values.subset(indices))
            variants.append(number)
        return self._writer.choice(column_picks, variants)

    # Values with the same fields

    def _rows(self, values: Values, tag: str, cls: type | None, getters: fields.Getters) -> int:
        columns = []
        for name, get in getters.items():
            try:
                field = values.field(name, get)
            except (AttributeError, KeyError):  # a slot is empty, or another thread has removed an entry
                raise Unsuitable from None
            columns.append(self._column(field))
        names = [] if tag == "tuple" else list(getters)
        return self._writer.add(["rows", len(values.items), [], tag, cls and class_name(cls), names, columns])

    def _namedtuples(self, values: Values) -> int:
        getters = fields.of_namedtuples(values.items)
        return self._rows(values, "namedtuple", type(values.items[0]), getters) if getters else self._nodes(values)

    def _objects(self, values: Values) -> int:
        cls = type(values.items[0])
        if not cls.__dictoffset__:
            return self._objects_alike(values)
        _, picks = classify(list(map(vars, values.items)), tuple)
        return self._by_form(values, picks, self._objects_alike)

    def _objects_alike(self, values: Values) -> int:
        cls = type(values.items[0])
        getters = fields.of_object(values.items[0])
        if not getters:
            return self._nodes(values)
        if cls is SimpleNamespace:
            return self._rows(values, cls.__name__, None, getters)
        self.objects.append(values)
        return self._rows(values, "object", cls, getters)

    # Containers

    def _sequences(self, values: Values) -> int:
        cls = type(values.items[0])
        if cls is collections.deque:
            _, picks = classify(values.items, operator.attrgetter("maxlen"))
            return self._by_form(values, picks, self._sequences_alike)
        if cls is tuple:
            examples, picks = classify(values.items, len)
            if len(examples) <= _MOST_LENGTHS and max(examples) <= fields.MOST_FIELDS:
                return self._by_form(values, picks, self._tuples_alike)
        return self._sequences_alike(values)

    def _tuples_alike(self, values: Values) -> int:
        getters = fields.of_tuple(values.items[0])
        return self._rows(values, "tuple", None, getters) if getters else self._sequences_alike(values)

    def _sequences_alike(self, values: Values) -> int:
        first = values.items[0]
        copies = list(map(tuple, values.items))  # each in one go, since another thread may be adding to it
        lengths = np.fromiter(map(len, copies), np.int64, len(copies))
        items = Values(list(itertools.chain.from_iterable(copies)), values.paths_inside(lengths, None))
        if items.items and type(first) is not tuple:
            last_path = values.path_of(int(np.flatnonzero(lengths)[-1]))
            self.last_items.append(LastItem(items.items[-1], type(first).__name__, last_path))
        column = self._keys(items) if isinstance(first, set | frozenset) else self._column(items)
        return self._groups(type(first), getattr(first, "maxlen", None), lengths, column, None)

    def _dicts(self, values: Values) -> int:
        cls = type(values.items[0])
        if cls is collections.defaultdict:
            _, picks = classify(values.items, lambda table: factory_name(table.default_factory))
            return self._by_form(values, picks, self._dicts_with_any_keys)
        if cls is collections.OrderedDict and any(map(vars, values.items)):
            return self._nodes(values)
        forms = set(map(tuple, values.items))
        if len(forms) > _MOST_FORMS or not all(fields.are_names(names) for names in forms if names):
            return self._dicts_with_any_keys(values)
        if len(forms) == 1:
            return self._dicts_alike(values)
        _, picks = classify(values.items, tuple)
        return self._by_form(values, picks, self._dicts_alike)

    def _dicts_alike(self, values: Values) -> int:
        getters = fields.of_dict(values.items[0])
        tag = type(values.items[0]).__name__
        return self._rows(values, tag, None, getters) if getters else self._dicts_with_any_keys(values)

    def _dicts_with_any_keys(self, values: Values) -> int:
        first = values.items[0]
        factory = factory_name(getattr(first, "default_factory", None))
        if factory == "code":  # only the target can give it
            return self._nodes(values)
        copies = list(map(dict if type(first) is collections.OrderedDict else dict.copy, values.items))
        lengths = np.fromiter(map(len, copies), np.int64, len(copies))
        keys = list(itertools.chain.from_iterable(copies))
        if keys and self._is_an_id(keys[0]):  # the walk warns of those
            return self._nodes(values)
        path_of = values.paths_inside(lengths, keys)
        items = list(itertools.chain.from_iterable(map(dict.values, copies)))
        del copies
        key_column = self._keys(Values(keys, path_of))
        return self._groups(type(first), factory, lengths, self._column(Values(items, path_of)), key_column)

    def _is_an_id(self, key: object) -> bool:
        return key in self.seen or any(key in ids for ids in self._known)

    def _groups(self, cls: type, setting: object, lengths: np.ndarray, items: int, keys: int | None) -> int:
        stored_lengths = self._writer.integers(lengths)
        return self._writer.add(["groups", len(lengths), [], cls.__name__, setting, stored_lengths, items, keys])


def _member_key(member: enum.Enum) -> Hashable:
    return member._name_ or repr(member._value_)
