"""What kind of thing a variable holds, as far as that decides whether and when a loop saves it."""

import dataclasses
from argparse import Namespace
from collections.abc import Callable, Iterator
from types import FunctionType, SimpleNamespace
from typing import Any

from rlstash.containers import Children
from rlstash.tree import FreshState, digests, functions, settings
from rlstash.tree.adapter import Adapter, attributes
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.general import Code, Refuse, Subclass, Value
from rlstash.tree.nodes import SCALARS
from rlstash.tree.registry import has_native_state, holds_no_state, is_service, key_label
from rlstash.tree.targets import adapter_outside, children_of

_MOST_ITEMS = 1000  # of a long container, whose items are much alike
_MOST_VALUES = 20_000

Route = tuple[str, ...]  # the keys that lead from a value to one of its parts


def is_code(value: object) -> bool:
    """Say whether it is code or a reference, for which only identity counts."""
    return isinstance(adapter_outside(value), Code) or hasattr(type(value), "__rlstash_reference__")


def is_tool(value: object) -> bool:
    """Say whether it is a progress bar, a log, a module or the like, which the script makes as it needs it."""
    return holds_no_state(value) or (is_code(value) and not callable(value))


def is_live(root: object) -> bool:
    """Say whether it leads to a model, an env, a generator, an object with arrays, or something that hides its state.

    Those are state also while they do not change, since the next start may build them from other random numbers.
    """
    return any(True for _ in live_parts(root))


def live_parts(root: object, short_of: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    for _, value, adapter, is_in_object in _walk(root, short_of):
        is_objects_array = isinstance(adapter, ArrayAdapter) and (is_in_object or adapter.is_parameter(value))
        if is_objects_array or _hides_state(value, adapter) or _has_own_kind(adapter):
            yield value


def route_to(part: object, root: object) -> Route | None:
    return next((route for route, value, _, _ in _walk(root) if value is part), None)


def at_end_of(route: Route, root: object) -> Any:
    """Return None if it leads nowhere."""
    value = root
    for key in route:
        parts = {str(key_label(name)): part for name, part in _parts(value, adapter_outside(value))}
        value = parts.get(key)
    return value


def _walk(
    root: object, short_of: Callable[[Any], bool] | None = None
) -> Iterator[tuple[Route, Any, Adapter | None, bool]]:
    """Yield the nearest values first, each with whether it lies in a plain object."""
    todo: list[tuple[Route, Any, bool]] = [((), root, False)]
    seen = {id(root)}
    for route, value, is_in_object in todo:  # grows as it goes
        if is_code(value) or holds_no_state(value) or (short_of and short_of(value)):
            continue
        adapter = adapter_outside(value)
        yield route, value, adapter, is_in_object
        for key, part in _parts(value, adapter):
            if id(part) not in seen and len(seen) < _MOST_VALUES:
                seen.add(id(part))
                todo.append(((*route, str(key_label(key))), part, is_in_object or type(adapter) is Adapter))


def _hides_state(value: object, adapter: Adapter | None) -> bool:
    if is_service(type(value)):
        return True
    if isinstance(adapter, Refuse):
        return digests.of_unsavable(value) is None
    return adapter is not None and adapter.is_ordinary and has_native_state(type(value))  # an env with a C base


def _has_own_kind(adapter: Adapter | None) -> bool:
    if adapter is None or isinstance(adapter, ArrayAdapter | Subclass):
        return False
    return not (adapter.is_ordinary or adapter.immutable)


def _parts(value: object, adapter: Adapter | None) -> Children:
    parts = (children_of(value) or [])[:_MOST_ITEMS]
    if adapter is not None and not isinstance(adapter, ArrayAdapter | Refuse):
        parts += attributes(value, adapter.skip).items()
    return [(key, part) for key, part in parts if type(part) not in SCALARS]


def can_come_back(root: object, fresh: FreshState) -> bool:
    """Say whether a resume could give this value to a variable that has none yet."""
    todo = [root]
    seen = {id(root)}
    for value in todo:  # grows as it goes
        adapter = adapter_outside(value)
        if fresh.is_in_state(value) or fresh.tracker.has(value):
            continue
        if is_code(value):
            if "<" in (functions.name_of(value) or "<") and not fresh.is_in_state(functions.owner_of(value)):
                return False  # it cannot be found by its name
            continue
        is_data = adapter is None or isinstance(adapter, ArrayAdapter)
        if adapter and not (is_data or adapter.rebuilds or fresh.own_classes.may_make(type(value))):
            return False
        if adapter is None or not (adapter.is_model or _is_made_from_data(adapter)):
            new = [part for _, part in _parts(value, adapter) if id(part) not in seen]
            seen.update(map(id, new))
            todo += new
    return True


def _is_made_from_data(adapter: Adapter) -> bool:
    return adapter.rebuilds and (adapter.opaque or isinstance(adapter, Value))


def is_same_model(one: object, other: object) -> bool:
    adapter = adapter_outside(one)
    if adapter is None or not adapter.is_model or type(other) is not type(one):
        return False
    return adapter.build(one) == adapter.build(other)


def numbers_in(name: str, value: object) -> Iterator[tuple[str, Any]]:
    """Yield a number, an array's length, or the numbers among an object's attributes and settings, with their paths."""
    adapter = adapter_outside(value)
    if type(value) in (bool, int, float):
        yield name, value
    elif isinstance(adapter, ArrayAdapter):
        yield from ((f"len({name})", length) for length in adapter.shape(value)[:1])
    elif type(adapter) is Adapter:
        for key, part in attributes(value).items():
            entries = [entry for table in settings_in(part) for entry in settings.entries(table).items()]
            found = {f"{name}.{key}": part} | {f"{name}.{key}.{inner}": each for inner, each in entries}
            yield from ((path, each) for path, each in found.items() if type(each) in (bool, int, float))


def settings_in(value: object, depth: int = 0) -> Iterator[Any]:
    """Yield it if it is a table of named values with no behaviour, as a script's arguments are, and those in it."""
    if type(value) is dict:
        entries = value
    elif type(value) in (Namespace, SimpleNamespace) or _is_plain_dataclass(type(value)):
        entries = attributes(value)
    else:
        return
    if 0 < len(entries) <= settings.MOST_ENTRIES and all(type(key) is str for key in entries) and depth < 8:
        yield value
        for inner in entries.values():
            yield from settings_in(inner, depth + 1)


def _is_plain_dataclass(cls: type) -> bool:
    methods = [name for base in cls.__mro__ for name, each in vars(base).items() if type(each) is FunctionType]
    return dataclasses.is_dataclass(cls) and all(name.startswith("__") for name in methods)
