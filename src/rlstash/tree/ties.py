"""How a saved state was tied to what lies outside it. A save records that, and ownership.py goes by it.

They are hints beside the tree: without them the state comes back whole, so they need no new format version.
"""

from collections.abc import Callable, Container, Iterable
from typing import Any

import msgspec

from rlstash.tree import constants
from rlstash.tree.fresh import ITSELF, FreshState


class Ties(msgspec.Struct, omit_defaults=True):
    """Each number is that of a shared node."""

    layout: bytes | None = None  # of the fresh state; None if the save had not seen that
    origins: list[tuple[int, str]] = []  # where the object was in the fresh state
    let_go: list[str] = []  # places in the fresh state whose objects had left the state, and were held by others
    constants: list[tuple[int, bytes | None]] = []  # it was a constant: its digest, or None if training changed it
    settings: list[tuple[int, list[str]]] = []  # it was the script's settings: the keys that training changed


def record(
    fresh: FreshState, met: Container[int], number: Callable[[object], int], suspects: Iterable[Any]
) -> dict[str, Any]:
    """Return the ties of a save, as they are stored.

    Args:
        met: the ids of all that is stored.
        number: makes a stored object's node a shared one, and returns its number.
        suspects: stored values that may be constants, for a save that has not seen the fresh state.
    """
    ties = Ties(fresh.layout)
    for value, tracked in fresh.still_in(met):
        ties.origins.append((number(value), tracked.path))
    ties.let_go = sorted(fresh.let_go)
    for key, table in (fresh.config | fresh.arguments).items():
        if key in met:
            ties.settings.append((number(table), fresh.changed_settings(table)))
    for value in suspects:
        if not fresh.is_settings(value):
            digest = fresh.unchanged(value, ITSELF, value) if fresh.known else fresh.digest(value, value).value
            ties.constants.append((number(value), digest))
    stored: dict[str, Any] = msgspec.to_builtins(ties, builtin_types=[bytes])
    return stored


def possible_constants(fresh: FreshState, classes: Iterable[type], files: list[Any]) -> dict[int, Any]:
    """Return, by id, what a save must treat as constants if it has met them."""
    if fresh.known:
        return fresh.living_constants()
    return constants.of_classes(classes) | fresh.config_values() | {id(file): file for file in files}
