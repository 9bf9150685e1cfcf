"""The weights of a live model: listing them, and putting new ones in."""

import copy
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from rlstash.tree.adapter import Adapter, Methods
from rlstash.tree.memory import Arrays
from rlstash.tree.registry import adapter_for, data_tag

_ATTRIBUTES = ("object", "flax.nnx")  # their plain numbers are settings, such as a layer's width
_HOLDERS = (*_ATTRIBUTES, "flax.Variable", "pytree", "torch.Module", "registered", "state_dict", "get_state")
_EXTRA_STATE = "_extra_state"


class Leaf(NamedTuple):
    value: Any
    arrays: Arrays | None  # None for a plain number, or a module's extra state
    in_place: bool

    @property
    def shape(self) -> tuple[int, ...] | None:
        """None where the stored shape will do."""
        if self.arrays is None:
            return () if np.isscalar(self.value) else None
        return None if self.arrays.prepare else self.arrays.shape(self.value)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.arrays.dtype(self.value) if self.arrays else np.asarray(self.value).dtype

    @property
    def identity(self) -> int | None:
        """The same for the names of one tied weight. Immutable arrays are not tied by being the same object."""
        if self.arrays is None or self.arrays.immutable:
            return None
        return id(self.value)

    def read(self) -> np.ndarray:
        """Return a copy."""
        if self.arrays is None or self.arrays.kind == "numpy":
            return np.array(self.value)
        if type(self.value).__name__ == "ShapeDtypeStruct":
            return np.zeros(self.value.shape, self.dtype)
        if (host := self.arrays.host(self.value)) is not None:
            return np.array(host)
        result = np.empty(self.value.shape, self.dtype)
        self.arrays.read_block(self.value, result)
        return result

    def write(self, new: Any) -> Any:
        """Return what takes the value's place: itself, if it could be filled."""
        if self.arrays is None:
            kind = type(self.value)
            return kind(new[()]) if isinstance(new, np.ndarray) and np.isscalar(self.value) else new
        if self.arrays.kind == "jax":
            return self.arrays.finish(new, {}, self.value, None)
        result = self.value if self.in_place else self.arrays.empty(new.dtype, new.shape, {}, self.value)
        self.arrays.write_block(result, new)
        return result


Visit = Callable[[str, Leaf], Any]


def leaves(target: Any) -> dict[str, Leaf]:
    found: dict[str, Leaf] = {}
    _Walk(lambda name, leaf: found.setdefault(name, leaf) and leaf.value).visit(target)
    if not found and not _has_methods(target) and adapter_for(type(target)).kind != "torch.Module":
        raise TypeError(
            f"The target, a {type(target).__name__}, holds no weights. Pass a torch module, a pytree or a dict of "
            "arrays, or an object with get_weights and set_weights."
        )
    return found


def assign(target: Any, old: dict[str, Leaf], new: dict[str, Any]) -> Any:
    """Put weights in, and return the target or its successor. If the target's own code fails, the old ones go back."""

    def put(values: dict[str, Any]) -> Any:
        return _Walk(lambda name, leaf: leaf.write(values[name]) if name in values else leaf.value).visit(target)

    before = {name: old[name].read() for name in new if old[name].shape is not None}
    try:
        return put(new)
    except BaseException:
        with suppress(Exception):  # the first error is the one to report
            put(before)
        raise


class _Walk:
    """Replaces each leaf with what `replace` returns. What holds only unchanged leaves is left alone."""

    def __init__(self, replace: Visit) -> None:
        self.replace = replace
        self.above: set[int] = set()

    def visit(self, value: Any, path: str = "", lent: bool = False, numbers: bool = True) -> Any:
        """`lent` is for what came from an object's own getter: new values go back through its setter."""
        tag = data_tag(type(value))
        adapter = adapter_for(type(value)) if tag is None else None
        if isinstance(adapter, Arrays):
            if getattr(value, "is_meta", False):
                raise ValueError(f"The target's {path!r} is on the meta device. Call to_empty() on the module first.")
            if adapter.dtype(value).kind in "OSUmM":
                return value
            return self.replace(path, Leaf(value, adapter, not lent and adapter.writable(value)))
        if path.endswith(_EXTRA_STATE) or isinstance(value, np.number) or (numbers and type(value) in (int, float)):
            return self.replace(path, Leaf(value, None, False))
        if id(value) in self.above:
            return value
        self.above.add(id(value))
        try:
            if adapter is not None:
                return self.object(value, adapter, path, lent, numbers)
            return self.container(value, path, lent, numbers)
        finally:
            self.above.remove(id(value))

    def container(self, value: Any, path: str, lent: bool, numbers: bool) -> Any:
        if isinstance(value, SimpleNamespace | Namespace):
            vars(value).update(self.container(vars(value), path, lent, False))
            return value
        if not isinstance(value, dict | list | tuple):
            return value
        keys = list(value) if isinstance(value, dict) else range(len(value))
        changed = {}
        for key, label in zip(keys, getattr(value, "_fields", keys), strict=True):
            new = self.visit(value[key], f"{path}/{label}" if path else str(label), lent, numbers)
            if new is not value[key]:
                changed[key] = new
        if isinstance(value, tuple):
            items = [changed.get(index, item) for index, item in enumerate(value)]
            return getattr(value, "_make", tuple)(items) if changed else value
        # JAX programs count on a tree of JAX arrays never changing: the target network may be the very same dict.
        if changed and (
            lent or not all(isinstance(new, int | float | np.number | np.ndarray) for new in changed.values())
        ):
            value = copy.copy(value)
        for key, new in changed.items():
            value[key] = new
        return value

    def object(self, value: Any, adapter: Adapter, path: str, lent: bool, numbers: bool) -> Any:
        if adapter.kind == "torch.Module":
            return self.module(value, path)
        if _has_methods(value):
            adapter = Methods("get_weights", lambda obj: obj.get_weights(), lambda obj, new: obj.set_weights(new))
        elif adapter.kind not in _HOLDERS and not adapter.kind.endswith(" subclass"):
            return value
        state = adapter.get(value)
        if not adapter.opaque and isinstance(state, dict):
            old, numbers = dict(state), numbers and adapter.kind not in _ATTRIBUTES
            new = self.visit(state, path, lent, numbers)
            same = all(new[key] is item for key, item in old.items())
        else:
            new = self.visit(state, path, lent or adapter.opaque, adapter.kind == "get_weights")
            same = new is state
        if same:
            return value
        result = adapter.set(value, new)
        return result if adapter.immutable else value

    def module(self, module: Any, path: str) -> Any:
        """Goes through `load_state_dict`, which runs the module's hooks and gives lazy parameters their shapes."""
        if type(module).__name__ == "OptimizedModule":
            self.module(module._orig_mod, path)
            return module
        try:
            state = module.state_dict(keep_vars=True)  # the parameters themselves, so that ties show
        except TypeError:
            state = module.state_dict()
        new = self.container(state, path, True, False)
        if new is not state:
            changed = {id(state[name]): tensor for name, tensor in new.items() if tensor is not state[name]}
            for name, tensor in state.items():  # a tied weight that is given once must not get its old value back
                if isinstance(tensor, sys.modules["torch"].Tensor):
                    new[name] = changed.get(id(tensor), tensor)
            module.load_state_dict(new)
        return module


def _has_methods(value: Any) -> bool:
    return not isinstance(value, type) and all(
        callable(getattr(value, n, None)) for n in ("get_weights", "set_weights")
    )
