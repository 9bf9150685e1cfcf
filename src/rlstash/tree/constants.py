"""Values that belong to a class or a module, which instances may start from, and which a restore must leave alone."""

import functools
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rlstash.errors import is_users_file
from rlstash.tree import adapters
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.general import Code, Refuse
from rlstash.tree.nodes import SCALARS
from rlstash.tree.registry import data_tag
from rlstash.tree.targets import adapter_outside, children_of

_MOST_INSIDE = 1000  # of the values in a constant table, this many count as constants too
_LEAVES = "", "scalar", "enum", "value"  # by `data_tag`


def of_classes(classes: Iterable[type]) -> dict[int, Any]:
    """Return the constants that instances of these classes may hold, by id."""
    values = [namespace.get(name) for cls in classes for namespace, name in _names(cls)]
    return with_contents(values)


def with_contents(values: Iterable[Any]) -> dict[int, Any]:
    """Return those of the values that can be written to, and those in their containers, by id."""
    found: dict[int, Any] = {}
    for constant in values:
        inside = [constant]
        for value in inside:  # grows as it goes
            if id(value) in found or not _may_change(value):
                continue
            found[id(value)] = value
            if len(inside) < _MOST_INSIDE and not _is_long(value):
                inside += [child for _, child in children_of(value) or () if type(child) not in SCALARS]
    return {key: value for key, value in found.items() if not isinstance(value, tuple)}


def _is_long(value: object) -> bool:
    return isinstance(value, list | dict | tuple | set) and len(value) > _MOST_INSIDE


def _may_change(value: object) -> bool:
    cls = type(value)
    tag = data_tag(cls)
    if tag is not None:
        return tag not in _LEAVES and tag != "frozenset"
    if hasattr(cls, "__get__") or hasattr(cls, "__rlstash_reference__"):  # methods, properties and slots
        return False
    adapter = adapter_outside(value)
    return adapter is not None and not adapter.immutable and not isinstance(adapter, Code | Refuse)


def _is_data(value: object) -> bool:
    return data_tag(type(value)) is not None or isinstance(adapter_outside(value), ArrayAdapter)


@functools.lru_cache(maxsize=1024)
def _names(cls: type) -> list[tuple[Mapping[Any, Any], Any]]:
    """Return where the constants of a class are, each as a namespace and a name in it."""
    found = []
    for base in cls.__mro__:
        package = str(base.__module__).partition(".")[0]
        if package not in sys.stdlib_module_names and not adapters.has_file(package):
            found += [(namespace, name) for namespace, name in _candidates(base) if _may_change(namespace[name])]
    return found


def _candidates(cls: type) -> Iterator[tuple[Mapping[Any, Any], Any]]:
    """Class attributes, default arguments, globals in capitals, and global data that a method names."""
    own = vars(cls)
    yield from ((own, name) for name in own if _is_own(name))
    for method in own.values():
        if type(method) is not types.FunctionType:
            continue
        defaults = dict(enumerate(method.__defaults__ or ())) | (method.__kwdefaults__ or {})
        yield from ((defaults, name) for name in defaults)
        module = method.__globals__
        yield from ((module, name) for name in method.__code__.co_names if _is_data(module.get(name, cls)))
    module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    yield from ((module, name) for name in list(module) if name.isupper())


def class_data(classes: Iterable[type]) -> set[tuple[type, str]]:
    """Return the attributes of the user's own classes that are numbers or data, each as its class and its name."""
    found = set()
    for base in {base for cls in classes for base in cls.__mro__}:
        file = getattr(sys.modules.get(base.__module__), "__file__", None)
        if base.__module__ == "__main__" or (file and is_users_file(file)):
            found |= {(base, name) for name, value in vars(base).items() if _is_own(name) and _is_data(value)}
    return found


def _is_own(name: str) -> bool:
    return not name.startswith(("__", "_abc_"))


def is_reopened_file(array: object) -> bool:
    """Say whether it is a writable map of a file that this script did not make."""
    return isinstance(array, np.memmap) and array.mode == "r+"
