"""Ring hints. They are kept beside their objects, which stay as they were: collectable, picklable and copyable."""

import dataclasses
import functools
import inspect
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping
from typing import Any, TypeVar

from rlstash import containers
from rlstash.arguments import whole_number
from rlstash.errors import UnsupportedState
from rlstash.text import quoted
from rlstash.tree.adapter import HINT
from rlstash.tree.registry import adapter_for

T = TypeVar("T")

_MOST_AXES = 64  # that an array can have
_TELLING_SIZE = 10_000  # items; smaller arrays often share a shape by chance, and cost little to write whole

_hints: dict[int, list["Hint"]] = {}  # by the id of the object

# A mark does not pass to the new dict or tuple that a JAX update returns, but its axis can. That is safe for any array,
# since it only orders the stored bytes.
_axes_by_form: dict[object, int] = {}


class _Counters(list[Any]):
    """Functions that may refer to their object, and so are held by it. A copy or a pickle drops them."""

    def __reduce__(self) -> Any:
        return tuple, ()


class Hint:
    def __init__(self, obj: Any, names: tuple[Any, ...], count: Callable[[Any], Any], axis: int) -> None:
        self.names = names
        self.count = count
        self.axis = axis
        self.cls = type(obj)
        key = id(obj)

        def forget(_: object, hints: dict[int, list[Hint]] = _hints) -> None:  # at exit, the global may be gone
            hints[key] = [hint for hint in hints.get(key, ()) if hint is not self]
            if not hints[key]:
                del hints[key]

        # Dicts and slotted objects cannot be weakly referenced, so they are known by their arrays.
        self.owner = weakref.ref(obj, forget) if type(obj).__weakrefoffset__ else None
        self.witnesses = [] if self.owner else [weakref.ref(array, forget) for array in self.arrays(obj)]

    def arrays(self, obj: Any) -> list[Any]:
        found: list[Any] = []
        for name in self.names:
            try:
                found += leaves(_entry(obj, name))
            except (AttributeError, KeyError):
                continue
        return found

    def added(self, obj: Any) -> int:
        try:
            added = operator.index(self.count(obj))
        except Exception as error:
            raise UnsupportedState(f"`added` for a {self.cls.__name__} gave no whole number ({error!r})") from error
        if added < 0:
            raise UnsupportedState(f"`added` for a {self.cls.__name__} is {added}, but it counts rows ever written")
        return added

    def axis_of(self, array: Any) -> int:
        """Return the axis of the array's rows, counted from its first."""
        shape = tuple(array.shape)
        if not -len(shape) <= self.axis < len(shape):
            names = quoted(map(str, self.names))
            raise UnsupportedState(f"the ring {names} has axis={self.axis}, but holds an array of shape {shape}")
        return self.axis % len(shape)


def ring(obj: T, *names: str, added: str | Callable[..., int], axis: int = 0) -> T:
    """Mark arrays of `obj` as ring buffers along `axis`, so that a save looks only at new rows. Returns `obj`.

    `names` are attributes (or keys of a dict), each an array, a tensor, or a dict, list or dataclass of them. `added`
    counts the rows ever written: an attribute's name, or a function that takes `obj` or nothing. Write number n must go
    to row `n % array.shape[axis]`, and rows must not change afterwards: do not list priorities.

    Example:
        replay = rlstash.ring(Buffer(100_000), "obs", "actions", added="count")
        rollouts = rlstash.ring(Rollouts(envs=4096), "obs", "rewards", added="steps", axis=1)
    """
    if not names:
        raise TypeError('ring needs the name of at least one array, as in ring(buffer, "obs", added="count")')
    if not isinstance(added, str) and not callable(added):
        raise TypeError(f"added must be an attribute's name or a function, not {added!r}")
    axis = whole_number("axis", axis, -_MOST_AXES, _MOST_AXES)
    _check_entries(obj, (*names, added) if isinstance(added, str) else names)
    for name in names:
        _check_arrays(obj, name)
    _add(obj, Hint(obj, names, _counter(obj, added), axis))
    return obj


def _check_entries(obj: object, names: tuple[object, ...]) -> None:
    for name in names:
        if not isinstance(name, str) and not isinstance(obj, Mapping):
            raise TypeError(f"ring takes the names of attributes, not a {type(name).__name__}")
        try:
            _entry(obj, name)
        except (AttributeError, KeyError):
            raise ValueError(f"this {type(obj).__name__} has no {name!r}") from None


def _check_arrays(obj: object, name: str) -> None:
    found = list(_values(_entry(obj, name)))
    if not all(map(_has_rows, found)):
        raise TypeError(f"{name!r} must be an array with at least one axis, or a dict, list or dataclass of them")
    if not found and not type(obj).__weakrefoffset__:
        raise ValueError(f"{name!r} holds no array yet: call ring once it does")


def _add(obj: object, hint: Hint) -> None:
    """Try the hint's axis and counter, and let the hint replace those that it covers."""
    try:
        for array in hint.arrays(obj):
            hint.axis_of(array)
        hint.added(obj)
    except UnsupportedState as error:
        raise ValueError(str(error)) from error
    others = [old for old in _hints.get(id(obj), ()) if not set(old.names) <= set(hint.names)]
    _hints[id(obj)] = [*others, hint]
    for array in hint.arrays(obj):
        if form := _form_of(array):
            _axes_by_form[form] = hint.axis_of(array)


def _form_of(array: Any) -> object:
    """Return what an update keeps of an immutable array, or None if that says nothing of where it came from."""
    if not adapter_for(type(array)).immutable or math.prod(array.shape) < _TELLING_SIZE:
        return None
    return tuple(array.shape), array.dtype


def like_marked(arrays: Iterable[Any]) -> Iterator[tuple[Any, int]]:
    """Yield (array, axis) for those that an update may have made of an array that was marked along a later axis."""
    if any(_axes_by_form.values()):
        for array in arrays:
            if axis := _axes_by_form.get(_form_of(array)):
                yield array, axis


def _entry(obj: object, name: object) -> Any:
    if isinstance(obj, Mapping) and name in obj:
        return obj[name]
    return operator.attrgetter(str(name))(obj)


def _count_in(name: str, obj: object) -> Any:
    value = _entry(obj, name)
    return value() if callable(value) else value


def _counter(obj: Any, added: Any) -> Callable[[Any], Any]:
    """Return a function of the object that gives its count, and does not keep the object alive."""
    if isinstance(added, str):
        return functools.partial(_count_in, added)
    if getattr(added, "__self__", None) is obj:
        return operator.methodcaller(added.__name__)
    try:
        inspect.signature(added).bind()
    except (TypeError, ValueError):  # it takes the object
        return added  # type: ignore[no-any-return]
    if getattr(added, "__closure__", None) and _can_hold_counters(obj):
        vars(obj)[HINT] = _Counters([*vars(obj).get(HINT, ()), added])
        added = weakref.proxy(added)
    return lambda _: added()


def _can_hold_counters(obj: object) -> bool:
    """JAX takes all attributes of some dataclasses for their fields, as it does with chex's."""
    if dataclasses.is_dataclass(obj) and (isinstance(obj, Mapping) or adapter_for(type(obj)).immutable):
        return False
    return bool(type(obj).__weakrefoffset__) and hasattr(obj, "__dict__")


def _has_rows(value: object) -> bool:
    return hasattr(value, "dtype") and len(getattr(value, "shape", ())) > 0


def _values(value: object) -> Iterator[Any]:
    """Yield what lies in nested dicts, lists, tuples and dataclasses, but for None."""
    if isinstance(value, Mapping | list | tuple):
        for _, child in containers.children(value) or ():
            yield from _values(child)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from _values(getattr(value, field.name, None))
    elif value is not None:
        yield value


def leaves(value: object) -> Iterator[Any]:
    """Yield the arrays of a ring buffer's entry."""
    return filter(_has_rows, _values(value))


def are_any_marked() -> bool:
    return bool(_hints or _axes_by_form)


def marked_ids() -> KeysView[int]:
    return dict.fromkeys(list(_hints)).keys()  # a copy, since a hint goes when its object does


def marked(met: Callable[[int], object]) -> Iterator[tuple[Any, Hint, object]]:
    """Yield (array, hint, object) for each marked array. `met(id)` gives the object if it is in the tree, else None."""
    for key, hints in list(_hints.items()):
        for hint in hints:
            obj = hint.owner() if hint.owner else met(key)
            if obj is None:
                continue
            witnesses = {id(witness()) for witness in hint.witnesses}
            for array in hint.arrays(obj):
                if hint.owner or id(array) in witnesses:
                    yield array, hint, obj
