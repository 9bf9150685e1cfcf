"""Looking into a restore's target, and refilling its plain containers."""

from collections import deque
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from rlstash.tree.adapter import Code, attributes
from rlstash.tree.memory import Arrays
from rlstash.tree.nodes import QUEUES, SCALARS, SPACES, join
from rlstash.tree.registry import adapter_for, data_tag

ABSENT: Any = type("Absent", (), {})()  # the target has nothing here


def is_blank(value: Any) -> bool:
    return value is ABSENT or type(value) in SCALARS


def has_adapter(value: Any) -> bool:
    return value is not ABSENT and data_tag(type(value)) is None


def is_code(value: Any) -> bool:
    return has_adapter(value) and isinstance(adapter_for(type(value)), Code)


def is_live(value: Any) -> bool:
    return has_adapter(value) and not isinstance(adapter_for(type(value)), Code | Arrays)


def is_parameter(value: Any) -> bool:
    return has_adapter(value) and isinstance(arrays := adapter_for(type(value)), Arrays) and arrays.is_parameter(value)


def items_of(target: Any) -> list[Any] | None:
    """The items, if it is a sequence or set."""
    if type(target) in QUEUES.values():
        return list(target.queue)
    if type(target) is np.ndarray and target.dtype == object:
        return list(target.flat)
    return list(target) if isinstance(target, list | tuple | set | frozenset | deque) else None


def entries_of(target: Any) -> dict[Any, Any] | None:
    """The entries, if it is a dict or namespace."""
    if type(target) in SPACES.values():
        return attributes(target)
    return dict(target) if isinstance(target, dict) else None


def live_parts(value: Any, path: str, known: Container[int]) -> Iterator[tuple[str, Any]]:
    """The live objects and parameters in a part of the target, but for those whose ids are `known`."""
    todo, seen = [(path, value)], set()
    while todo:
        path, value = todo.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        entries, items = entries_of(value), items_of(value)
        if entries is None and items is None and (is_live(value) or is_parameter(value)) and id(value) not in known:
            yield path, value
        below = [*(entries or {}).items(), *enumerate(items or ())]
        todo += [(join(path, key), item) for key, item in below if type(item) not in SCALARS]


def refill(container: Any, values: list[Any], limit: Any) -> None:
    if isinstance(container, np.ndarray):
        for index, value in zip(np.ndindex(container.shape), values, strict=True):
            container[index] = value
    elif type(container) in QUEUES.values():
        with container.mutex:
            refill(container.queue, values, None)
            container.maxsize, container.unfinished_tasks = limit or 0, len(values)
            container.not_empty.notify_all()
            container.not_full.notify_all()
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(values)
