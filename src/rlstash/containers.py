"""Plain containers: their children, for every walker that needs no more than these, and their items in groups."""

from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from queue import Queue
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
Children = list[tuple[Any, Any]]  # each child with its key, field name or index


def children(value: Any) -> Children | None:
    """Return what a mapping, namespace, sequence, queue or array of objects holds, and None for anything else.

    A set counts as a leaf, since no key or index leads to one of its items.
    """
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, SimpleNamespace | Namespace):
        return list(vars(value).items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return list(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple | deque):
        return list(enumerate(value))
    if isinstance(value, Queue):
        return list(enumerate(value.queue))
    if isinstance(value, np.ndarray) and value.dtype == object:
        return list(enumerate(value.flat))
    return None


def in_groups(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Yield the items in order, as many at a time as fit."""
    group: list[T] = []
    size = 0
    for item in items:
        if group and size + size_of(item) > limit:
            yield group
            group, size = [], 0
        group.append(item)
        size += size_of(item)
    if group:
        yield group
