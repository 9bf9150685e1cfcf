"""A whole column's values, made from its bytes or from those of other columns. No Python code runs for each."""

import collections
import functools
import itertools
import operator
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np

from rlstash.tree.adapter import slots
from rlstash.tree.nodes import FACTORIES, MAPS, SEQUENCES
from rlstash.tree.placement import Place
from rlstash.tree.records import pages
from rlstash.tree.records.columns import Arrays, Groups, Numbers, Strings
from rlstash.tree.records.reader import ColumnReader, Picks

_SET_ATTRIBUTE: Any = object.__setattr__  # past the class's own
_SET_ITEM: Any = operator.setitem


def numbers(reader: ColumnReader, column: Numbers) -> list[Any]:
    values = reader.numbers(column)
    return list(values) if column.are_numpy else values.tolist()


def strings(reader: ColumnReader, column: Strings) -> list[Any]:
    starts = reader.starts(column)
    made: list[Any] = []
    for first, end in pages.batches(np.diff(starts)):
        data = reader.streams.read(column.data, int(starts[first]), int(starts[end])).tobytes()
        bounds = starts[first : end + 1] - starts[first]
        if not column.are_text:
            made += _pieces(data, bounds)
        elif data.isascii():
            made += _pieces(data.decode(), bounds)
        else:
            made += [piece.decode(errors="surrogatepass") for piece in _pieces(data, bounds)]
    return made


def arrays(reader: ColumnReader, column: Arrays, model: Place) -> list[Any]:
    """They take the framework and the device of `model`."""
    shapes, starts = reader.shapes(column)
    made = []
    for first, end in pages.batches(np.diff(starts)):
        data = reader.streams.read(column.data, int(starts[first]), int(starts[end]))
        made += model.adapter.each_from(data.view(model.dtype), shapes[first:end], model.flags)
    return made


def tuples(cls: Any, fields: list[list[Any]]) -> list[Any]:
    rows = zip(*fields, strict=True)
    return list(rows if cls is tuple else map(tuple.__new__, itertools.repeat(cls), rows))


def with_fields(cls: Any, names: list[str], fields: list[list[Any]]) -> list[Any]:
    """Make dicts, or instances. No code of the user's class runs."""
    is_plain = cls in MAPS.values()
    made: list[Any] = list(map(operator.call if is_plain else object.__new__, itertools.repeat(cls, len(fields[0]))))
    own_slots = {} if is_plain else slots(cls)
    for name, values in zip(names, fields, strict=True):
        if name in own_slots:
            _exhaust(map(own_slots[name].__set__, made, values))
        elif issubclass(cls, dict):
            _exhaust(map(_SET_ITEM, made, itertools.repeat(name), values))
        elif cls is SimpleNamespace or hasattr(cls, name):  # which may be a property
            _exhaust(map(_SET_ITEM, map(vars, made), itertools.repeat(name), values))
        else:
            _exhaust(map(_SET_ATTRIBUTE, made, itertools.repeat(name), values))
    return made


def groups(column: Groups, starts: np.ndarray, items: list[Any], keys: list[Any] | None = None) -> list[Any]:
    contents = _pieces(items, starts)
    if keys is not None:
        contents = map(zip, _pieces(keys, starts), contents)
    cls: Any = SEQUENCES[column.tag] if keys is None else MAPS[column.tag]
    if cls is collections.deque:
        cls = functools.partial(cls, maxlen=column.setting)
    elif cls is collections.defaultdict:
        cls = functools.partial(cls, FACTORIES.get(str(column.setting)))
    return list(contents if cls is list else map(cls, contents))


def chosen(choice: Picks, constants: list[Any], variants: list[list[Any]]) -> list[Any]:
    pool = constants.copy()
    firsts = list(range(len(constants)))
    for variant in variants:
        firsts.append(len(pool))
        pool += variant
    positions = np.array(firsts)[choice.picks] + np.where(choice.picks < len(constants), 0, choice.indices)
    return picked(pool, positions)


def picked(values: list[Any], indices: np.ndarray) -> list[Any]:
    return list(map(values.__getitem__, indices.tolist()))


def _pieces(whole: Any, starts: np.ndarray) -> Iterable[Any]:
    bounds = starts.tolist()
    return map(whole.__getitem__, map(slice, bounds, bounds[1:]))


def _exhaust(calls: Iterable[object]) -> None:
    collections.deque(calls, maxlen=0)
