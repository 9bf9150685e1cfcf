"""The weights of a live model: listing them, and putting new ones in."""

import copy
from argparse import Namespace
from collections.abc import Callable, Container
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from rlstash import containers
from rlstash.tree import placement
from rlstash.tree.adapter import Adapter, Saved
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.general import GET_WEIGHTS
from rlstash.tree.nodes import join
from rlstash.tree.registry import adapter_for
from rlstash.tree.sharded import Sharded
from rlstash.tree.targets import adapter_of
from rlstash.weights import pieces
from rlstash.weights.kinds import is_table_of_numbers
from rlstash.weights.stored import EXTRA_STATE

_NOT_NUMBERS = "OSUmM"  # kinds of dtype


class Leaf(NamedTuple):
    value: Any
    adapter: ArrayAdapter | None  # None for a plain number, or a module's extra state
    in_place: bool

    @property
    def shape(self) -> tuple[int, ...] | None:
        """None where the stored shape will do."""
        if self.adapter is None:
            return () if np.isscalar(self.value) else None
        return None if self.adapter.prepare else self.adapter.shape(self.value)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.adapter.dtype(self.value) if self.adapter else np.asarray(self.value).dtype

    @property
    def identity(self) -> int | None:
        """The same for the names of one tied weight. Immutable arrays are not tied by being the same object."""
        if self.adapter is None or self.adapter.immutable:
            return None
        return id(self.value)

    @property
    def layout(self) -> Sharded | None:
        """This rank's pieces, if it is sharded."""
        return pieces.layout_of(self.adapter, self.value) if self.adapter else None

    def read(self) -> np.ndarray | Sharded:
        """Return a copy."""
        if self.adapter is None:
            return np.array(self.value)
        sharded = self.adapter.sharded(self.value)
        return self.adapter.to_numpy(self.value) if sharded is None else pieces.copy_of(sharded)

    def write(self, new: Any) -> Any:
        """Return what takes the value's place: itself, if it could be filled."""
        if self.adapter and isinstance(new, Sharded):
            return pieces.put(self.adapter, self.value, new, self.in_place)
        if self.adapter:
            return placement.put(self.adapter, self.value, new, self.in_place)
        if isinstance(new, np.ndarray) and np.isscalar(self.value):
            number_type: Any = type(self.value)
            return number_type(new[()])
        return new


def leaves(target: Any, may_be_none: bool = False) -> dict[str, Leaf]:
    found: dict[str, Leaf] = {}

    def note(name: str, leaf: Leaf) -> Any:
        found.setdefault(name, leaf)
        return leaf.value

    _Walk(note).visit(target)
    if not (found or may_be_none or _has_methods(target) or adapter_for(type(target)).is_model):
        raise TypeError(
            f"The target, a {type(target).__name__}, holds no weights. Pass a torch module, a pytree or a dict of "
            "arrays, or an object with get_weights and set_weights."
        )
    return found


def adapter_names(target: Any, own: dict[str, Leaf]) -> dict[str, str]:
    adapter = adapter_of(target)
    return adapter.adapter_names(target, own) if adapter else {}


def make_late_parts(target: Any, names: list[str]) -> bool:
    """Have a model make those of these weights that it would make at its first call. Say whether there were any."""
    adapter = adapter_of(target)
    if not (names and adapter and adapter.is_model and adapter.prepare):
        return False
    saved = Saved("", None, dict, lambda _: None, names)
    if not adapter.needs_preparing(target, saved):
        return False
    adapter.prepare(target, saved)
    return True


def assign(target: Any, old: dict[str, Leaf], new: dict[str, Any]) -> Any:
    """Put weights in, and return the target or its successor. If the target's own code fails, the old ones go back."""

    def put(values: dict[str, Any]) -> Any:
        def write(name: str, leaf: Leaf) -> Any:
            return leaf.write(values[name]) if name in values else leaf.value

        return _Walk(write).visit(target)

    before = {name: old[name].read() for name in new if old[name].shape is not None}
    try:
        return put(new)
    except BaseException:
        with suppress(Exception):  # the first error is the one to report
            put(before)
        raise


def table_names(target: Any) -> list[str]:
    """Return the names of its dicts that hold no array and no live object, such as an agent's Q-table."""
    found = []

    def note(name: str, table: dict[Any, Any], lent: bool) -> Any:
        found.append(name)
        return table

    _Walk(lambda _, leaf: leaf.value, note).visit(target)
    return found


def overwrite(target: Any, names: Container[str], value_of: Callable[[str], Any], tables: dict[str, Any]) -> Any:
    """Like `assign`, with no way back. It holds one new value at a time, and copies into a model where it can."""

    def write(name: str, leaf: Leaf) -> Any:
        return leaf.write(value_of(name)) if name in names else leaf.value

    def refill(name: str, table: dict[Any, Any], lent: bool) -> Any:
        if name not in tables:
            return table
        table = copy.copy(table) if lent else table
        table.clear()
        table.update(tables[name])
        return table

    return _Walk(write, refill, copies_into_models=True).visit(target)


class _Walk:
    """Replaces each leaf with what `replace` returns. What holds only unchanged leaves is left alone.

    `lent` marks what came from an object's own getter, so that new values must go back through its setter.
    `numbers` says whether plain numbers count as weights.
    """

    def __init__(
        self,
        replace: Callable[[str, Leaf], Any],
        replace_table: Callable[[str, dict[Any, Any], bool], Any] | None = None,
        copies_into_models: bool = False,
    ) -> None:
        self._replace = replace
        self._replace_table = replace_table
        self._copies_into_models = copies_into_models
        self._above: set[int] = set()

    def visit(self, value: Any, path: str = "", lent: bool = False, numbers: bool = True) -> Any:
        adapter = adapter_of(value)
        if isinstance(adapter, ArrayAdapter):
            return self._array(value, adapter, path, lent)
        is_number = isinstance(value, np.number) or (numbers and type(value) in (int, float))
        if is_number or path.endswith(EXTRA_STATE):
            return self._replace(path, Leaf(value, None, False))
        if id(value) in self._above:
            return value
        if self._replace_table and adapter is None and is_table_of_numbers(value):
            return self._replace_table(path, value, lent)
        self._above.add(id(value))
        if adapter is None:
            result = self._container(value, path, lent, numbers)
        else:
            result = self._object(value, adapter, path, lent, numbers)
        self._above.remove(id(value))
        return result

    def _array(self, array: Any, adapter: ArrayAdapter, path: str, lent: bool) -> Any:
        if why := adapter.why_no_values(array):
            raise ValueError(f"The target's {path!r} {why}.")
        if adapter.dtype(array).kind in _NOT_NUMBERS:
            return array
        return self._replace(path, Leaf(array, adapter, in_place=not lent and adapter.writable(array)))

    def _container(self, value: Any, path: str, lent: bool, numbers: bool) -> Any:
        if isinstance(value, SimpleNamespace | Namespace):
            vars(value).update(self._container(vars(value), path, lent, numbers=False))
            return value
        if not isinstance(value, dict | list | tuple):
            return value
        changed = {}
        for key, child in containers.children(value) or ():
            new = self.visit(child, join(path, str(key)), lent, numbers)
            if new is not child:
                changed[key] = new
        return _with_children(value, changed, lent) if changed else value

    def _object(self, obj: Any, adapter: Adapter, path: str, lent: bool, numbers: bool) -> Any:
        if not adapter.is_model and _has_methods(obj):
            adapter = GET_WEIGHTS
        if not adapter.holds_weights:
            return obj
        old = adapter.get_weights(obj)
        if self._copies_into_models and adapter.is_model and adapter.weight_views(obj).by_name:
            self._container(old, path, lent=False, numbers=False)
            return obj
        new, changed = self._state(old, adapter, path, lent, numbers)
        if not changed:
            return obj
        result = adapter.set_weights(obj, old, new)
        return result if adapter.immutable else obj

    def _state(self, state: Any, adapter: Adapter, path: str, lent: bool, numbers: bool) -> tuple[Any, bool]:
        """Return an object's new state, and whether the object must be given it."""
        if adapter.is_model:
            new = self._container(state, path, lent=True, numbers=False)
        elif adapter.opaque or not isinstance(state, dict):
            new = self.visit(state, path, lent or adapter.opaque, numbers=adapter is GET_WEIGHTS)
        else:
            before = dict(state)
            new = self._container(state, path, lent, numbers and not adapter.holds_settings)
            return new, any(new[key] is not value for key, value in before.items())
        return new, new is not state


def _with_children(container: Any, changed: dict[Any, Any], lent: bool) -> Any:
    """Return the container with some children replaced, or a copy where it must stay as it is."""
    if isinstance(container, tuple):
        items = [changed.get(key, child) for key, child in containers.children(container) or ()]
        return getattr(container, "_make", tuple)(items)
    # Programs count on a tree of immutable arrays never changing: the target network may be the very same dict.
    if lent or not all(isinstance(new, int | float | np.number | np.ndarray) for new in changed.values()):
        container = copy.copy(container)
    for key, new in changed.items():
        container[key] = new
    return container


def _has_methods(value: Any) -> bool:
    """A wrapper may pass them on to what it wraps, but flax's `Rngs` answers to any name at all."""
    if isinstance(value, type) or not GET_WEIGHTS.fits(value):
        return False
    return GET_WEIGHTS.fits(type(value)) or not hasattr(value, "no_such_method")
