"""What the script's own variables hold when a run begins, as far as a resume must know it."""

import itertools
from collections.abc import Callable, Container, Iterator
from typing import Any

from rlstash.tree.adapter import Adapter, attributes
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.nodes import SCALARS
from rlstash.tree.registry import is_service, key_label
from rlstash.tree.targets import adapter_outside, live_adapter
from rlstash.tree.tracker import Tracker

Variables = dict[tuple[Any, str], Any]  # each key ends with the variable's name
GetVariables = Callable[[], Variables]

_MOST_ITEMS = 1000  # of one variable


def track(variables: Variables, tracker: Tracker, in_state: Container[int], constants: Container[int]) -> None:
    """Note the variables that hold the state's data, and the objects outside that training may bring in."""
    others = []
    for (_, name), value in variables.items():
        if id(value) not in in_state:
            others += [(path, each) for path, each in _with_items(f"${name}", value) if id(each) not in in_state]
    for path, value in others:
        if type(adapter_outside(value)) is Adapter and type(value).__weakrefoffset__ and not is_service(type(value)):
            tracker.add_outside(value, path)
    for key, value in variables.items():
        if not tracker.has(value) or live_adapter(value) or id(value) in constants:
            continue
        tracked = tracker.by_id[id(value)]
        if not (tracked.is_view and _looks_into(value, [each for _, each in others])):
            tracker.variables.setdefault(tracked.path, []).append(key)


def _with_items(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) in SCALARS:
        return
    yield path, value
    if type(value) in (list, tuple, dict):
        items = value.items() if type(value) is dict else enumerate(value)
        for key, item in list(itertools.islice(items, _MOST_ITEMS)):
            if type(item) not in SCALARS:
                yield f"{path}/{key_label(key)}", item


def _looks_into(view: Any, others: list[Any]) -> bool:
    """Say whether a view's memory belongs to an array that the script holds, such as a data set."""
    low, high = _bounds(view)
    held = [each for other in others for each in (other, *_own_values(other))]
    return any(start < high and low < end for start, end in map(_bounds, held))


def _own_values(value: object) -> list[Any]:
    return list(attributes(value).values()) if type(adapter_outside(value)) is Adapter else []


def _bounds(value: object) -> tuple[int, int]:
    adapter = adapter_outside(value)
    if isinstance(adapter, ArrayAdapter) and adapter.has_plain_memory(value):
        return adapter.bounds(value)
    return 0, 0
