"""How live objects are read and refilled: the interface that `adapters/` builds on, and the general cases."""

import contextlib
import functools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from types import MemberDescriptorType
from typing import Any, NamedTuple

from rlstash.errors import UnsupportedState

HINT = "_rlstash_ring"  # see rings.py


class Saved(NamedTuple):
    """What is stored for one object."""

    name: str  # of its class, without the module
    info: Any  # what `Adapter.info` gave
    state: Callable[[], Any]  # reads what `Adapter.get` gave, as plain data
    extra: Callable[[str], Any]  # reads one entry of `Adapter.extra` as plain data; None if there is none
    keys: list[Any]  # of the state, if it is a dict


class Adapter:
    """Reads and refills the instances of a class. As it stands, it walks their attributes.

    A save calls `info`, `get`, `extra` and `rings`. A restore first calls `get`, `extra` and `check` on the target,
    and these must change nothing. If the whole tree fits, it calls `prepare` (parents first), fills all arrays, and
    then calls `set`, `set_extra` and `done` (children first). What `get` and `extra` return is walked like any other
    tree, so live objects in it are refilled in place. To refuse, raise `UnsupportedState`: the path is added for you.
    """

    kind = "object"  # stored, and the target's adapter must have the same
    skip: frozenset[str] = frozenset()  # attributes that are left out
    rebuilds = False  # instances that the target lacks may be made with `new`
    immutable = False  # `set` returns a new object and leaves the target alone
    strict = False  # the state is parameters: names, shapes and dtypes must match
    opaque = False  # `set` hands the state to the object's own code, so it gets copies, not the target's own parts
    rebinds = False  # small arrays are replaced, not filled, since they may be constants that others hold
    prepare: Callable[[Any, Saved], None] | None = None  # as a method: runs before the children are restored

    def skips(self, key: str) -> bool:
        return key in self.skip

    def info(self, obj: Any) -> Any:
        """Fresh scalars, lists and dicts for `check` and `new`."""
        return None

    def get(self, obj: Any) -> Any:
        """The state, as `load` shows it."""
        return attributes(obj, self.skip)

    def extra(self, obj: Any) -> dict[str, Any] | None:
        """More state, which `load` leaves out."""
        return None

    def rings(self, obj: Any) -> Iterable[tuple[Any, int]]:
        """Ring buffers in the state: (an array or a dict of arrays, rows ever added)."""
        return ()

    def check(self, obj: Any, saved: Saved) -> Iterable[str]:
        """The reasons why `saved` does not fit `obj`."""
        return ()

    def expected(self, obj: Any, state: dict[Any, Any], keys: list[Any]) -> dict[Any, Any]:
        """For a strict adapter: the target's `state`, plus None for those stored `keys` that it may gain."""
        return state

    def new(self, cls: Any, info: Any) -> Any:
        return object.__new__(cls)

    def set(self, obj: Any, state: Any) -> Any:
        set_attributes(obj, state)
        for name in attributes(obj, self.skip).keys() - state.keys():
            # The saved object fell back on its class: a default, or a cached property.
            if hasattr(type(obj), name) and not self.skips(name) and not callable(getattr(obj, name)):
                object.__delattr__(obj, name)

    def set_extra(self, obj: Any, extra: dict[str, Any]) -> None:
        pass

    def done(self, obj: Any) -> None:
        pass


class Code(Adapter):
    """Not state: the target keeps its own."""

    kind = "code"


class Refuse(Adapter):
    """Fails the save. `why` says what is out of reach and what to do."""

    def __init__(self, why: str) -> None:
        self.why = why

    def get(self, obj: Any) -> Any:
        raise UnsupportedState(self.why)


class Value(Adapter):
    """A framework's small immutable value. `make(simple, target)` undoes `get`."""

    rebuilds = immutable = True

    def __init__(self, kind: str, get: Callable[[Any], Any], make: Callable[[Any, Any], Any]) -> None:
        self.kind, self.simplify, self.make = kind, get, make

    def new(self, cls: Any, info: Any) -> Any:
        return None

    def get(self, obj: Any) -> Any:
        return self.simplify(obj)

    def set(self, obj: Any, state: Any) -> Any:
        return self.make(state, obj)


class Frozen(Adapter):
    """A frozen dataclass, which others may hold and count on not to change."""

    immutable = True

    def set(self, obj: Any, state: Any) -> Any:
        copy = object.__new__(type(obj))
        set_attributes(copy, attributes(obj) | state)
        return copy


class Methods(Adapter):
    """An object that is read and refilled by a pair of functions."""

    opaque = True

    def __init__(self, kind: str, get: Callable[[Any], Any], set: Callable[[Any, Any], Any]) -> None:
        self.kind, self.read, self.write = kind, get, set
        self.strict = kind == "get_weights"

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


class Subclass(Adapter):
    """A subclass of a built-in container or scalar: its contents, and its attributes on the side."""

    BASES = (OrderedDict, defaultdict, dict, list, deque, set, tuple, frozenset, int, float, str, bytes)

    def __init__(self, base: Any) -> None:
        self.base = base
        self.kind = "dict subclass" if issubclass(base, dict) else f"{base.__name__} subclass"
        self.immutable = not hasattr(base, "clear")

    def new(self, cls: Any, info: Any) -> Any:
        obj = self.base.__new__(cls)
        if self.base is deque:
            deque.__init__(obj, (), info)
        return obj

    def info(self, obj: Any) -> Any:
        return obj.maxlen if self.base is deque else None

    def get(self, obj: Any) -> Any:
        if isinstance(obj, dict):
            return dict(self.base.items(obj))
        if isinstance(obj, int | float | str | bytes):
            return self.base.__getnewargs__(obj)[0]
        return list(self.base.__iter__(obj))

    def extra(self, obj: Any) -> dict[str, Any] | None:
        return None if getattr(obj, "__dict__", None) is obj else attributes(obj, self.skip)

    def set(self, obj: Any, state: Any) -> Any:
        if self.immutable:
            return self.base.__new__(type(obj), state)
        self.base.clear(obj)
        if isinstance(obj, dict):
            for key, value in state.items():
                self.base.__setitem__(obj, key, value)
        else:
            (set.update if self.base is set else self.base.extend)(obj, state)

    def set_extra(self, obj: Any, extra: dict[str, Any]) -> None:
        set_attributes(obj, extra)


def methods_of(cls: Any) -> Methods | None:
    """The adapter for a class that has a known pair of methods."""
    for get, set in ("state_dict", "load_state_dict"), ("get_state", "set_state"), ("get_weights", "set_weights"):
        if callable(getattr(cls, get, None)) and callable(getattr(cls, set, None)):
            return Methods(get, functools.partial(_call, get), functools.partial(_call, set))
    return None


def _call(method: str, obj: Any, *args: Any) -> Any:
    return getattr(obj, method)(*args)


@functools.lru_cache(maxsize=1024)
def slots(cls: type) -> dict[str, Any]:
    bases = [vars(base) for base in reversed(cls.__mro__) if "__slots__" in vars(base)]
    return {name: slot for base in bases for name, slot in base.items() if type(slot) is MemberDescriptorType}


def attributes(obj: Any, skip: frozenset[str] = frozenset()) -> dict[str, Any]:
    """The instance's own attributes, read past properties and `__getattr__`."""
    cls: Any = type(obj)
    found = dict(obj.__dict__) if cls.__dictoffset__ else {}
    for name, slot in slots(cls).items():
        try:
            found[name] = slot.__get__(obj)
        except AttributeError:
            continue
    for name in (HINT, "__orig_class__", *skip):
        found.pop(name, None)
    return found


def set_attributes(obj: Any, values: dict[str, Any]) -> None:
    """Write past properties and `__setattr__`, which could compute or refuse."""
    cls: Any = type(obj)
    known = slots(cls)
    for name, value in values.items():
        if name in known:
            known[name].__set__(obj, value)
        else:
            obj.__dict__[name] = value
