"""Looking into a restore's target, and refilling its plain containers."""

from collections import Counter, deque
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from rlstash import containers
from rlstash.tree.adapter import Adapter, attributes
from rlstash.tree.array_adapter import NUMPY, ArrayAdapter
from rlstash.tree.general import Code, Refuse
from rlstash.tree.nodes import NAMESPACES, QUEUES, SCALARS, join
from rlstash.tree.registry import adapter_for, data_tag

_QUEUES = frozenset(QUEUES.values())
_NAMESPACES = frozenset(NAMESPACES.values())
_COLLECTIONS = list, tuple, set, frozenset, deque


class Absent:
    """The target has nothing here."""


ABSENT: Any = Absent()


def is_blank(value: object) -> bool:
    return value is ABSENT or type(value) in SCALARS


def adapter_of(value: object) -> Adapter | None:
    """Return None for plain data."""
    cls = type(value)
    if cls is np.ndarray:
        return NUMPY
    return None if value is ABSENT or data_tag(cls) is not None else adapter_for(cls)


def adapter_outside(value: object) -> Adapter | None:
    """Like `adapter_of`, for a value that is not to be stored, and so must never fail a save or a resume."""
    try:
        return adapter_of(value)
    except Exception as error:  # such as a release that its framework's file does not support
        return Refuse(str(error))


def live_adapter(value: object) -> Adapter | None:
    """Return the adapter of a live object: one that is neither data, code nor an array."""
    adapter = adapter_of(value)
    return None if adapter is None or isinstance(adapter, (Code, ArrayAdapter)) else adapter


def have_one_core(one: object, other: object) -> bool:
    """Say whether two live objects are one, but for wrappers."""
    adapter = live_adapter(one)
    other_adapter = live_adapter(other)
    return adapter is not None and other_adapter is not None and adapter.core(one) is other_adapter.core(other)


def is_code(value: object) -> bool:
    return isinstance(adapter_of(value), Code)


def is_parameter(value: object) -> bool:
    adapter = adapter_of(value)
    return isinstance(adapter, ArrayAdapter) and adapter.is_parameter(value)


def items_of(target: object) -> list[Any] | None:
    """Return the items, if it is a sequence or set."""
    if isinstance(target, _COLLECTIONS):
        return list(target)
    if type(target) in _QUEUES or type(target) is np.ndarray:
        children = containers.children(target)
        return None if children is None else [child for _, child in children]
    return None


def entries_of(target: object) -> dict[Any, Any] | None:
    """Return the entries, if it is a dict or namespace."""
    if type(target) in _NAMESPACES:
        return attributes(target)
    return dict(target) if isinstance(target, dict) else None


def children_of(value: object) -> containers.Children | None:
    """Unlike `containers.children`, it enters sets, and takes a mapping that is no dict for a live object."""
    entries = entries_of(value)
    if entries is not None:
        return containers.children(entries)
    return containers.children(items_of(value))


def live_parts(value: object, path: str, known: Container[int]) -> Iterator[tuple[str, object]]:
    """Yield the live objects and parameters in a part of the target, but for those whose ids are `known`."""
    todo = [(path, value)]
    seen = set()
    while todo:
        path, value = todo.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        children = children_of(value)
        if children is not None:
            todo += [(join(path, key), child) for key, child in children if type(child) not in SCALARS]
        elif id(value) not in known and (live_adapter(value) or is_parameter(value)):
            yield path, value


def refill_items(container: Any, values: list[Any], limit: int | None = None) -> None:
    """Replace what a mutable sequence or set holds. `limit` is a queue's `maxsize`."""
    if isinstance(container, np.ndarray):
        for index, value in zip(np.ndindex(container.shape), values, strict=True):
            container[index] = value
    elif type(container) in _QUEUES:
        with container.mutex:
            refill_items(container.queue, values)
            container.maxsize = limit or 0
            container.unfinished_tasks = len(values)
            container.not_empty.notify_all()
            container.not_full.notify_all()
    elif isinstance(container, set):
        container.clear()
        container.update(values)
    else:
        container.clear()
        container.extend(values)


def refill_entries(container: Any, entries: Mapping[Any, Any]) -> None:
    """Replace what a dict or namespace holds."""
    own = vars(container) if type(container) in _NAMESPACES else container
    own.clear()
    if isinstance(own, Counter):  # its own `update` adds
        dict.update(own, entries)
    else:
        own.update(entries)
