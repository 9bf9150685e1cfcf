"""The adapters that belong to no framework."""

import contextlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from operator import methodcaller
from typing import Any

from rlstash.errors import UnsupportedState
from rlstash.tree.adapter import Adapter, Extra, attributes, set_attributes

Getter = Callable[[Any], Any]
Setter = Callable[[Any, Any], Any]


class Code(Adapter):
    """Not state: the target keeps its own."""

    kind = "code"
    holds_weights = False


class Refuse(Adapter):
    """Fails the save. `why` says what is out of reach and what to do."""

    when_registered = "never"

    def __init__(self, why: str) -> None:
        self.why = why

    def get(self, obj: Any) -> Any:
        raise UnsupportedState(self.why)


class Value(Adapter):
    """A framework's small immutable value. `make(simpler, target)` undoes `simplify`."""

    rebuilds = True
    immutable = True
    holds_weights = False

    def __init__(self, kind: str, simplify: Getter, make: Setter) -> None:
        self.kind = kind
        self._simplify = simplify
        self._make = make

    def new(self, cls: Any, info: Any) -> None:
        return None

    def get(self, obj: Any) -> Any:
        return self._simplify(obj)

    def set(self, obj: Any, state: Any) -> Any:
        return self._make(state, obj)


class FrozenDataclass(Adapter):
    """Others may hold it and count on it not to change."""

    immutable = True

    def set(self, obj: Any, state: Any) -> Any:
        copy = object.__new__(type(obj))
        set_attributes(copy, attributes(obj) | state)
        return copy


class Pytree(Adapter):
    """An immutable node of parameters, as functional frameworks have. Their adapters say how to take one apart."""

    kind = "pytree"
    immutable = True
    strict = True
    fills_dict = True
    holds_settings = False


class Methods(Adapter):
    """An object that is read and refilled by a pair of functions."""

    opaque = True
    has_successor = True

    def __init__(self, read: Getter, write: Setter) -> None:
        self.read = read
        self.write = write

    def get(self, obj: Any) -> Any:
        state = self.read(obj)
        if self.skip and isinstance(state, dict):
            return {key: value for key, value in state.items() if key not in self.skip}
        return state

    def set(self, obj: Any, state: Any) -> Any:
        if self.skip and isinstance(state, dict):
            with contextlib.suppress(AttributeError):  # a rebuilt object has no entries of its own yet
                state |= {key: value for key, value in self.read(obj).items() if key in self.skip}
        return self.write(obj, state)

    def new(self, cls: Any, info: Any) -> Any:
        return cls.__new__(cls)


class Registered(Methods):
    """The pair of functions was given to `rlstash.register`."""

    kind = "registered"
    suggests_skip = False


class OwnMethods(Methods):
    """The pair of functions is the object's own. The name of the getter is the kind."""

    has_own_methods = True

    def __init__(self, getter: str, setter: str, strict: bool = False) -> None:
        super().__init__(methodcaller(getter), lambda obj, state: getattr(obj, setter)(state))
        self.kind = getter
        self.strict = strict
        self._names = getter, setter

    def fits(self, class_or_object: object) -> bool:
        return all(callable(getattr(class_or_object, name, None)) for name in self._names)


GET_WEIGHTS = OwnMethods("get_weights", "set_weights", strict=True)
STATE_DICT = OwnMethods("state_dict", "load_state_dict")
_PAIRS = STATE_DICT, OwnMethods("get_state", "set_state"), GET_WEIGHTS


def methods_of(cls: type) -> Methods | None:
    """Return the adapter for a class that has a known pair of methods."""
    return next((pair for pair in _PAIRS if pair.fits(cls)), None)


class Subclass(Adapter):
    """A subclass of a built-in container or scalar: its contents, and its attributes on the side."""

    BASES = (OrderedDict, defaultdict, dict, list, deque, set, tuple, frozenset, int, float, str, bytes)
    holds_settings = False

    def __init__(self, base: Any) -> None:
        self.base = base
        self.kind = f"{base.__name__} subclass"
        self.immutable = not hasattr(base, "clear")

    def new(self, cls: Any, info: Any) -> Any:
        obj = self.base.__new__(cls)
        if self.base is deque:
            deque.__init__(obj, (), info)
        return obj

    def info(self, obj: Any) -> Any:
        return obj.maxlen if self.base is deque else None

    def get(self, obj: Any) -> Any:
        if isinstance(obj, int | float | str | bytes):
            (value,) = self.base.__getnewargs__(obj)
            return value
        return list(self.base.__iter__(obj))

    def extra(self, obj: Any) -> Extra | None:
        if getattr(obj, "__dict__", None) is obj:  # a dict whose entries are its attributes
            return None
        return attributes(obj, self.skip)

    def set(self, obj: Any, state: Any) -> Any:
        if self.immutable:
            return self.base.__new__(type(obj), state)
        self.base.clear(obj)
        if self.base is set:
            set.update(obj, state)
        else:
            self.base.extend(obj, state)

    def set_extra(self, obj: Any, extra: Extra) -> None:
        set_attributes(obj, extra)


class DictSubclass(Subclass):
    kind = "dict subclass"
    fills_dict = True

    def __init__(self, base: Any) -> None:
        self.base = base

    def get(self, obj: Any) -> dict[Any, Any]:
        return dict(self.base.items(obj))

    def set(self, obj: Any, state: Any) -> None:
        self.base.clear(obj)
        for key, value in state.items():
            self.base.__setitem__(obj, key, value)
