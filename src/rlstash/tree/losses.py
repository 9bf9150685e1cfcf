"""Where stored data takes something from the target that the script may have put there on purpose."""

from argparse import Namespace
from collections import deque
from queue import Queue
from typing import Any

from rlstash.compare import differences
from rlstash.tree.nodes import SCALARS, MapNode, SequenceNode, join, show
from rlstash.tree.placement import Offer, Place
from rlstash.tree.targets import is_code

_SMALLEST_BUFFER = 16


def of_names(unstored: dict[Any, Any], path: str) -> list[str]:
    names = [key for key, value in unstored.items() if type(key) is str and not is_code(value)]
    return [f"{show(join(path, name))} is not in the checkpoint, so it is removed" for name in names]


def of_arguments(node: MapNode, target: object, path: str) -> list[str]:
    if type(target) is not Namespace:
        return []
    stored = {key: value for key, value in zip(node.keys, node.values, strict=True) if type(value) in SCALARS}
    own = {key: value for key, value in vars(target).items() if key in stored}
    changes = differences({key: stored[key] for key in own}, own, path)
    return [f"{show(where)} goes back from {new!r:.40} to {old!r:.40}" for where, old, new in changes]


def of_sequence(node: SequenceNode, target: object, path: str) -> list[str]:
    if isinstance(target, deque) and node.tag == "deque":
        return of_capacity(target.maxlen, node.limit, path)
    if isinstance(target, Queue) and node.tag == type(target).__name__:
        return of_capacity(target.maxsize, node.limit, path)
    if type(target) is list and len(target) >= _SMALLEST_BUFFER and all(item is None for item in target):
        return of_capacity(len(target), len(node.items), path)
    return []


def of_array(place: Place, offer: Offer) -> list[str]:
    shape = offer.adapter.shape(offer.array)
    if shape == place.shape or len(shape) != len(place.shape) or max(shape) < _SMALLEST_BUFFER:
        return []
    return of_capacity(shape, place.shape, offer.path)


def of_capacity(own: object, stored: object, path: str) -> list[str]:
    return [] if own == stored else [f"{show(path)} goes back to its saved capacity: {stored}, not {own}"]
