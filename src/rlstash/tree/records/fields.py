"""How to read each field of like rows. No code of the user's class runs, and for most fields no Python code at all."""

import functools
import operator
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

from rlstash.tree.adapter import NOT_ATTRIBUTES, slots
from rlstash.tree.registry import adapter_for

MOST_FIELDS = 64


Getters = dict[Any, Callable[[Any], Any]]  # by name. There are none for values that cannot be rows.


def are_names(names: Collection[Any]) -> bool:
    return 0 < len(names) <= MOST_FIELDS and all(type(name) is str and name.isascii() for name in names)


def of_tuple(example: tuple[Any, ...]) -> Getters:
    return {index: operator.itemgetter(index) for index in range(len(example))}


def of_namedtuples(rows: list[Any]) -> Getters:
    cls = type(rows[0])
    reads_plainly = cls.__getitem__ is tuple.__getitem__ and cls.__len__ is tuple.__len__
    if not reads_plainly or set(map(len, rows)) != {len(cls._fields)}:
        return {}
    return {name: operator.itemgetter(index) for index, name in enumerate(cls._fields)}


def of_dict(example: dict[Any, Any]) -> Getters:
    names = tuple(example)
    return {name: operator.itemgetter(name) for name in names} if are_names(names) else {}


def of_object(example: object) -> Getters:
    cls: type = type(example)
    names = list(vars(example)) if cls.__dictoffset__ else []
    getters = {name: _getter(cls, name) for name in names}
    getters |= {name: slot.__get__ for name, slot in slots(cls).items()}
    left_out = NOT_ATTRIBUTES if cls is SimpleNamespace else NOT_ATTRIBUTES | adapter_for(cls).skip
    getters = {name: get for name, get in getters.items() if name not in left_out}
    return getters if are_names(getters) else {}


def _getter(cls: Any, name: object) -> Callable[[Any], Any]:
    has_plain_access = cls is SimpleNamespace or cls.__getattribute__ is object.__getattribute__
    if has_plain_access and type(name) is str and "." not in name and not hasattr(cls, name):
        return operator.attrgetter(name)
    return functools.partial(_attribute, name)


def _attribute(name: Any, obj: object) -> Any:
    return vars(obj)[name]
