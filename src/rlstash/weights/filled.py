"""Telling, in next to no time, whether a target is one that an update has filled, and is still as that left it."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from xxhash import xxh3_64_intdigest

from rlstash import containers
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.nodes import SCALARS
from rlstash.weights.kinds import is_table
from rlstash.weights.target import Leaf

_HASHED_BYTES = 4 << 20  # of a larger target, only the edits that its framework counts are seen


class Filled:
    """A target is known by the models and arrays in it, since an actor may build the dict around them for each call.

    Args:
        weights: the target's. The dict is emptied, so that mere copies, as `get_weights` gives, go unwatched.
    """

    def __init__(self, target: Any, part: str | None, weights: dict[str, Leaf]) -> None:
        self._part = part
        self._by_contents = not is_table(target) and any(True for _ in _contents(target))
        self._contents = list(map(_reference, self._contents_of(target)))
        arrays = [(leaf.adapter, _reference(leaf.value)) for leaf in weights.values() if _may_be_edited(leaf)]
        weights.clear()
        self._arrays = [(adapter, array) for adapter, array in arrays if adapter and array() is not None]
        self._is_small = sum(adapter.nbytes(array()) for adapter, array in self._arrays) <= _HASHED_BYTES
        self._marks = self._current_marks()

    def is_of(self, target: Any, part: str | None) -> bool:
        is_same = [id(each()) for each in self._contents] == list(map(id, self._contents_of(target)))
        return is_same and part == self._part and self._marks == self._current_marks()

    def overlaps(self, target: Any) -> bool:
        return not {id(each()) for each in self._contents}.isdisjoint(map(id, self._contents_of(target)))

    def _contents_of(self, target: Any) -> list[Any]:
        return list(_contents(target)) if self._by_contents else [target]

    def _current_marks(self) -> list[object]:
        return [self._mark(adapter, reference()) for adapter, reference in self._arrays]

    def _mark(self, adapter: ArrayAdapter, array: Any) -> object:
        if array is None:  # it has been replaced
            return None
        host = adapter.host(array) if self._is_small else None
        return adapter.edit_count(array), None if host is None else xxh3_64_intdigest(host.tobytes())


def _may_be_edited(leaf: Leaf) -> bool:
    return leaf.adapter is not None and not leaf.adapter.immutable and not leaf.adapter.prepare


def _contents(value: Any, above: tuple[int, ...] = ()) -> Iterator[Any]:
    children = containers.children(value)
    if children is None and type(value) not in SCALARS:
        yield value
    if id(value) not in above:
        for _, child in children or ():
            yield from _contents(child, (*above, id(value)))


def _reference(value: Any) -> Callable[[], Any]:
    """It must not keep alive the arrays that an actor has replaced."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value
