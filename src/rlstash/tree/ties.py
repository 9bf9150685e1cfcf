"""How a saved state was tied to what lies outside it. A save records that, and ownership.py goes by it.

They are hints beside the tree: without them the state comes back whole, so they need no new format version.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, cast

import msgspec

from rlstash.tree import settings
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.baseline import ITSELF
from rlstash.tree.fresh import FreshState
from rlstash.tree.registry import adapter_for


class View(NamedTuple):
    """A view of an array that was unchanged, and so not stored."""

    number: int
    base: str  # where that was in the fresh state
    offset: int
    strides: list[int]


class Ties(msgspec.Struct, omit_defaults=True):
    """Each number is that of a shared node."""

    layout: bytes | None = None  # of the fresh state; None if the save had not seen that
    devices: bytes | None = None  # the same, of where its arrays lay
    origins: list[tuple[int, str]] = []  # where the object was in the fresh state
    let_go: list[str] = []  # places in the fresh state whose objects had left the state, and were held by others
    constants: list[tuple[int, bytes | None]] = []  # it was a constant: its digest, or None if training changed it
    settings: list[tuple[int, list[str]]] = []  # it was the script's settings: the keys that training changed
    views: list[View] = []


def record(
    state: object,
    fresh: FreshState,
    met: Mapping[int, tuple[Any, Any]],
    unstored: set[int],
    number: Callable[[object], int],
    constants: Iterable[Any],
) -> Ties:
    """Return the ties of a save.

    Args:
        met: all that is stored, by id, each after its node.
        unstored: the ids of the objects in left-out parts that are unchanged.
        number: makes a stored object's node a shared one, and returns its number.
        constants: the stored values that others hold too.
    """
    ties = Ties(fresh.layout, fresh.devices)
    if fresh.tracker.by_path:
        for value, tracked in fresh.tracker.still_in(met, unstored, partial(fresh.has_left, state, met)):
            ties.origins.append((number(value), tracked.path))
            if tracked.is_outside:  # nothing says whether training has changed it
                ties.constants.append((number(value), fresh.baseline.digest(value, value).value))
        ties.let_go = sorted(fresh.tracker.let_go)
    if unstored:
        ties.views = [View(number(view), *where) for view, *where in _views_of_unstored(fresh, met)]
    for key, table in (fresh.config | fresh.arguments).items():
        if key in met and (key in fresh.config or settings.is_small_table(table)):
            ties.settings.append((number(table), fresh.changed_settings(table)))
    for value in constants:
        if not fresh.is_settings(value):
            baseline = fresh.baseline
            digest = baseline.unchanged(value, ITSELF, value) if fresh.known else baseline.digest(value, value).value
            ties.constants.append((number(value), digest))
    return ties


def _views_of_unstored(fresh: FreshState, met: Mapping[int, tuple[Any, Any]]) -> Iterator[tuple[Any, ...]]:
    bases = [
        (*_adapter(array).bounds(array), path) for array, path in fresh.tracker.unstored_arrays(met) if is_dense(array)
    ]
    if not bases:
        return
    for node, array in list(met.values()):
        if node[0] != "array" or _adapter(array).offset_in_larger(array) is None:
            continue
        span = _adapter(array).span(array)
        for low, high, path in bases:
            if span and low <= span.low and span.high <= high:
                yield array, path, span.address - low, span.strides
                break


def _adapter(array: object) -> ArrayAdapter:
    return cast(ArrayAdapter, adapter_for(type(array)))


def is_dense(array: Any) -> bool:
    adapter = _adapter(array)
    return adapter.has_plain_memory(array) and adapter.contiguous(array)
