"""A light look at what comes with a function, or belongs to a class. It is never stored, but a change is named."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from rlstash.tree import functions, memory
from rlstash.tree.adapter import attributes
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.digests import digest
from rlstash.tree.general import Code, Refuse, Subclass
from rlstash.tree.generators import RandomAdapter
from rlstash.tree.registry import is_service
from rlstash.tree.targets import adapter_outside, children_of

_MOST_VALUES = 2000
_DEEPEST = 6

IsInState = Callable[[object], bool] | None  # with None, no object is looked into


def of_function(code: object, is_in_state: IsInState) -> bytes | None:
    """Return the digest of a function's closure, its bound arguments and its object, if there is anything in them."""
    inside = _inside(code, is_in_state)
    return digest_of(inside, is_in_state, depth=-1) if inside else None


def digest_of(root: object, is_in_state: IsInState, depth: int = 0) -> bytes | None:
    """It covers numbers, generators, small arrays and the lengths of containers. Text is mostly names and paths."""
    found = []
    todo = [(root, depth)]
    seen = {id(root)}
    for value, depth in todo:  # grows as it goes
        if _is_light(value):
            found.append(value)
        elif depth < _DEEPEST:
            inside = _inside(value, is_in_state)
            if depth >= 0 and isinstance(value, list | dict | set) and not inside:
                found.append(len(value))
            elif depth >= 0 and children_of(value) is not None:
                found.append(len(inside))
            inside = [each for each in inside[: _MOST_VALUES - len(todo)] if _is_light(each) or id(each) not in seen]
            seen.update(map(id, inside))
            todo += [(each, depth + 1) for each in inside]
    return digest(found).value if found else None


def _is_light(value: Any) -> bool:
    if type(value) in (bool, int, float, itertools.count) or isinstance(value, np.number):
        return True
    adapter = adapter_outside(value)
    if isinstance(adapter, ArrayAdapter):
        return _is_small(adapter, value)
    return isinstance(adapter, RandomAdapter)


def _is_small(adapter: ArrayAdapter, array: Any) -> bool:
    try:
        return adapter.has_plain_memory(array) and adapter.nbytes(array) <= memory.SMALL
    except Exception:  # it is not to be stored, so it need not be readable
        return False


def _inside(value: Any, is_in_state: IsInState) -> list[Any]:
    adapter = adapter_outside(value)
    if isinstance(value, set | frozenset):  # their order differs from process to process
        return []
    if adapter is None or isinstance(adapter, Subclass):
        return [child for _, child in children_of(value) or ()]
    if isinstance(adapter, Code):
        owner = functions.owner_of(value)
        looks_at_owner = is_in_state is not None and owner is not None and not isinstance(adapter_outside(owner), Code)
        return [owner] if looks_at_owner else functions.carried_by(value)
    if is_in_state is None or is_in_state(value) or is_service(type(value)) or isinstance(adapter, Refuse):
        return []
    is_plain = (adapter.is_ordinary or adapter.has_own_methods) and not hasattr(type(value), "__rlstash_reference__")
    return list(attributes(value, adapter.skip).values()) if is_plain else []
