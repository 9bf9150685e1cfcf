"""What may serve as a policy, and whether it is a table or has weights by name."""

from collections.abc import Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType, NoneType, SimpleNamespace
from typing import Any

import numpy as np

from rlstash import containers
from rlstash.errors import StateMismatch
from rlstash.readers import Reader
from rlstash.tree.array_adapter import NUMPY, ArrayAdapter
from rlstash.tree.targets import adapter_of, live_adapter

_stateless: list[type] = [NoneType, int, float, bytes, type, FunctionType, MethodType, partial]


def refuse_as_policy(cls: type) -> None:
    _stateless.append(cls)


def check_has_state(policy: Any) -> None:
    if isinstance(policy, tuple(_stateless)) or hasattr(policy, "__rlstash_reference__"):
        raise TypeError(
            f"A policy is a module, a pytree, a table or another object with state, not {policy!r:.80}. "
            "Code is never stored: for a scripted player, add its settings, or an empty dict."
        )


def fill_table(table: dict[Any, Any], source: Reader, part: str | None = None) -> None:
    entries = source.load(part)
    if not isinstance(entries, dict):
        raise StateMismatch(f"{source.where} holds a {type(entries).__name__}, but the target is a dict.")
    table.clear()
    table.update(entries)


def is_table(value: Any) -> bool:
    """Say whether it is plain data whose keys come and go, as a Q-table's do, and not weights or models by name."""
    if not isinstance(value, dict):
        return False
    leaves = list(_leaves(value))
    if any(map(live_adapter, leaves)):
        return False
    has_names = all(isinstance(key, str) for key in value)
    return not (has_names and any(map(_is_array_with_axes, leaves)))


def is_table_of_numbers(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(leaf, int | float | np.number) for leaf in _leaves(value))


def holds_only_numpy(table: dict[Any, Any]) -> bool:
    """A table is refilled with NumPy arrays, which cannot stand in for another framework's."""
    return all(adapter_of(leaf) in (None, NUMPY) for leaf in _leaves(table))


def _leaves(value: Any, above: tuple[int, ...] = ()) -> Iterator[Any]:
    is_entered = isinstance(value, Mapping | list | tuple | SimpleNamespace) and id(value) not in above
    children = containers.children(value) if is_entered else None
    if children is None:
        yield value
    for _, child in children or ():
        yield from _leaves(child, (*above, id(value)))


def _is_array_with_axes(value: Any) -> bool:
    adapter = adapter_of(value)
    return isinstance(adapter, ArrayAdapter) and bool(adapter.shape(value))
