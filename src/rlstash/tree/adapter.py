"""The interface through which the engine knows live objects and frameworks. `adapters/` builds on it.

The engine names no framework. Whatever it must know of one is an attribute or a method here, or in array_adapter.py.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType, MemberDescriptorType
from typing import Any, Literal, NamedTuple

from rlstash.tree.elsewhere import Holding

HINT = "_rlstash_ring"  # see rings.py
NOT_ATTRIBUTES = frozenset({HINT, "__orig_class__"})  # in an instance's dict, but no part of its state

Extra = dict[str, Any]
BY_KIND: dict[str, type["Adapter"]] = {}  # the classes that declare a kind; ask `adapters.for_kind`


class Saved(NamedTuple):
    """What is stored for one object."""

    name: str  # of its class, without the module
    info: Any  # what `Adapter.info` gave
    state: Callable[[], Any]  # reads what `Adapter.get` gave, as plain data
    extra: Callable[[str], Any]  # reads one entry of `Adapter.extra` as plain data; None if there is none
    keys: list[Any]  # of the state, if it is a dict


class Ring(NamedTuple):
    """Arrays of an object's state that are ring buffers."""

    arrays: Any  # an array, or containers of arrays
    added: int | None  # rows ever added. Without it, the arrays are stored row by row, and a save compares all rows
    axis: int = 0
    cursor: Any = None  # an integer or an array of them: the next row to be written, which a script's hint must fit


class WeightViews(NamedTuple):
    """A model's own memory, so that other weights can be copied straight into it."""

    by_name: dict[str, Any]  # arrays of one framework; none if loading this model takes more than a copy
    are_current: Callable[[], bool]  # false once the model has other arrays


class Adapter:
    """Reads and refills the instances of a class. As it stands, it walks their attributes.

    A save calls `info`, `get`, `extra` and `rings`. A restore first calls `get`, `extra` and `check` on the target,
    and these must change nothing. If the whole tree fits, it calls `prepare` (parents first), fills all arrays, and
    then calls `set`, `set_extra` and `done` (children first). What `get` and `extra` return is walked like any other
    tree, so live objects in it are refilled in place. To refuse, raise `UnsupportedState`: the path is added for you.

    Most adapters need only `kind`, `get` and `set`.
    """

    # Stored, and the target's adapter must have the same. Start it with the name of your file, as in "mujoco.MjData".
    kind = "object"
    skip: frozenset[str] = frozenset()  # attributes that are left out
    has_build = False  # see `build`
    caveat = ""  # what a resume loses if the state lacks a variable that goes with the object; it follows the path
    keeps_its_place = False  # iterating over it goes on from where its state stands, so `Run.loop` can take it
    suggests_skip = True  # an error about the object or a part of it may advise `register(cls, skip=...)`

    # How a restore fills the object.
    immutable = False  # `set` returns a new object and leaves the target alone
    has_successor = False  # `set` changes the target, or returns another instance to take its place
    strict = False  # the state is parameters: names, shapes and dtypes must match
    has_own_methods = False  # `get` is the object's own code, which may leave something out: see `left_out`
    opaque = False  # `set` hands the state to the object's own code, so it gets copies, not the target's own parts
    rebinds = False  # small arrays are replaced, not filled, since they may be constants that others hold
    prepare: Callable[[Any, Saved], None] | None = None  # as a method: runs before the children are restored
    holder: Callable[[Any], Holding] | None = None  # as a method: other ranks hold parts of its state; see elsewhere.py

    wiring: tuple[str, ...] = ()  # those of `left_out` that point at other parts of the state: always stored, set last

    # What may be restored into what.
    accepts: Literal["any class", "same fields", "same class"] = "same fields"  # of the stored objects of its kind
    accepts_dict = False  # a stored dict serves as its state, as a bare `state_dict` does
    former: "Adapter | None" = None  # the one that its classes once had, which still restores what is of that kind
    fills_dict = False  # at the root, its stored state may go into a dict, a namespace or a dataclass

    # Where the target lacks the object.
    rebuilds = False  # it may be made with `new`
    has_episodes = False  # the plain objects in it come and go, so a resume drops and replaces them as it must
    # What `rlstash.register` allows: `new`, a copy of another instance in the target, or nothing.
    when_registered: Literal["new", "copy", "never"] = "new"

    # For `load_weights` and a pool's slots.
    holds_weights = True  # the arrays in its state count as weights
    holds_settings = True  # the plain numbers in its state are settings, such as a layer's width, and no weights
    is_model = False  # it always takes weights by name, as new arrays that are handed to `set_weights`

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            BY_KIND.setdefault(cls.kind, cls)

    @property
    def is_ordinary(self) -> bool:
        """Whether it has no kind of its own, so that its state is the object's attributes."""
        return self.kind == Adapter.kind

    def skips(self, key: str) -> bool:
        return key in self.skip

    def info(self, obj: Any) -> Any:
        """Return fresh scalars, lists and dicts for `check` and `new`."""
        return None

    def get(self, obj: Any) -> Any:
        """Return the state, as `load` shows it."""
        return attributes(obj, self.skip)

    def extra(self, obj: Any) -> Extra | None:
        """Return more state, which `load` leaves out."""
        return None

    def left_out(self, obj: Any) -> dict[str, Any] | None:
        """Return the parts that `get` may have missed. A run stores those that training changed, as far as it can.

        They are restored in a second round, after every object has had its `set`, and go to `set_left_out`.
        """
        return attributes(obj, self.skip) if self.has_own_methods else None

    def set_left_out(self, obj: Any, parts: dict[str, Any]) -> None:
        set_attributes(obj, parts)

    def build(self, obj: Any) -> object:
        """If `has_build`: return what only the constructor can give it, such as its layers; None if that is open."""
        return None

    def stores_all_of(self, cls: type) -> bool:
        """Say whether an instance from `new` is whole once it has its stored state."""
        return True

    def extra_for_playing(self, extra: Extra) -> Extra:
        """Return what a pool's member keeps of `extra`."""
        return extra

    def extra_of_part(self, extra: Extra, prefix: str) -> Extra | None:
        """Return the share of `extra` that goes with the state's names under `prefix`, such as "body/2".

        None, unless those names are the state of another object of this kind. Leave the values as they are.
        """
        return None

    def rings(self, obj: Any) -> Iterable[Ring]:
        """Return the ring buffers in the state."""
        return ()

    def owners(self, obj: Any) -> dict[str, Any]:
        """Return, by a path in the state, the array on whose device a restore makes new arrays under that path."""
        return {}

    def why_inexact(self, obj: Any) -> str | None:
        """Return what a resume cannot give back to it, for a warning at the first save. It follows the path."""
        return None

    def advice(self, error: str) -> str:
        """Return what to add to the error when something inside the object cannot be saved."""
        return ""

    def check(self, obj: Any, saved: Saved) -> Iterable[str]:
        """Return the reasons why `saved` does not fit `obj`."""
        return ()

    def needs_preparing(self, obj: Any, saved: Saved) -> bool:
        """Say whether `prepare` has anything to do. If it has, the whole restore is planned a second time."""
        return self.prepare is not None

    def expected(self, obj: Any, state: dict[Any, Any], keys: list[Any]) -> dict[Any, Any]:
        """For a strict adapter: return the target's `state` as it must match the stored `keys`.

        Add None for a key that it may gain, and leave out one that may stay as it is.
        """
        return state

    def expected_extra(self, obj: Any, extra: Extra, keys: list[Any]) -> Extra:
        """Return the target's `extra`, less the entries that may stay as they are if the stored `keys` lack them."""
        return extra

    def skipped_extra(self, obj: Any) -> frozenset[str]:
        """Return the names that `extra` leaves out now, although an older checkpoint may have them."""
        return frozenset()

    def implied_extra(self, obj: Any, key: str) -> Any:
        """Return what the object finds under a name that its `extra` lacks, such as a method of its class; or None."""
        return None

    def own_names(self, obj: Any, stored: list[Any]) -> list[Any]:
        """Return the target's spelling of each stored key of its state, or of its `extra`. None leaves one out."""
        return stored

    def core(self, obj: Any) -> Any:
        """Return the object that it only wraps, or else itself. A script may wrap it at one start and not the next."""
        return obj

    def new(self, cls: Any, info: Any) -> Any:
        return object.__new__(cls)

    def set(self, obj: Any, state: Any) -> Any:
        set_attributes(obj, state)
        for name in attributes(obj, self.skip).keys() - state.keys():
            # The saved object fell back on its class: a default, or a cached property.
            if hasattr(type(obj), name) and not self.skips(name) and not callable(getattr(obj, name)):
                object.__delattr__(obj, name)

    def set_extra(self, obj: Any, extra: Extra) -> None:
        pass

    def done(self, obj: Any) -> None:
        pass

    def get_weights(self, obj: Any) -> Any:
        """Return the tree in which `load_weights` looks for arrays."""
        return self.get(obj)

    def set_weights(self, obj: Any, old: Any, new: Any) -> Any:
        """Like `set`. `old` is what `get_weights` gave, and `new` is that with other arrays."""
        return self.set(obj, new)

    def adapter_names(self, obj: Any, names: Iterable[str]) -> dict[str, str]:
        """For a model: return those of its weights' `names` that are a peft adapter's, by their spelling in a file."""
        return {}

    def weight_views(self, obj: Any) -> WeightViews:
        """For a model: return what lets a slot swap in cached weights with a plain copy."""
        return WeightViews({}, lambda: True)


class Framework:
    """What belongs to none of a framework's classes. It applies whenever the framework is imported."""

    related_packages: tuple[str, ...] = ()  # built on it: their classes go to `adapter_for` before any general rule
    optional_code: tuple[str, ...] = ()  # names of the types of code that a target may well lack
    # Its functions that train for long and can only start over, as "module:qualified.name", with what to do instead.
    training_calls: Mapping[str, str] = MappingProxyType({})

    def owns(self, cls: type) -> bool:
        """Say whether a class with none of its bases is one of its own. That goes to `adapter_for` before any rule."""
        return False

    def adapter_for(self, cls: type) -> Adapter | None:
        """Return the adapter for another package's class. It is asked about any that has no methods for its state."""
        return None

    def why_inexact(self) -> str | None:
        """Return what this process uses that no state can hold, for a warning. A run asks once, at its first save."""
        return None

    def get_global_rng(self) -> dict[str, Any]:
        """Return copies of its global generators' states, as scalars and lists, under keys of its own."""
        return {}

    def set_global_rng(self, state: dict[str, Any]) -> None:
        """Take back its own keys, if `state` has them."""

    def is_model_state(self, entries: dict[Any, Any]) -> bool:
        """Say whether an OrderedDict that has attributes is a model's parameters, which must all match."""
        return False

    def serves_training(self, obj: object) -> bool:
        """Say whether it is an optimizer, or goes with one as a scheduler does. A job's new rank always gets those."""
        return False

    def lacks_device(self, name: str) -> bool:
        """Say whether the text names one of its devices that this machine does not have."""
        return False

    def to_device(self, policy: Any, device: Any) -> Any:
        """Return a policy that has no method `to`, with its arrays on the device."""
        return policy


@functools.lru_cache(maxsize=1024)
def slots(cls: type) -> dict[str, MemberDescriptorType]:
    bases = [vars(base) for base in reversed(cls.__mro__) if "__slots__" in vars(base)]
    return {name: slot for base in bases for name, slot in base.items() if type(slot) is MemberDescriptorType}


def attributes(obj: object, skip: frozenset[str] = frozenset()) -> dict[str, Any]:
    """Return the instance's own attributes, read past properties and `__getattr__`."""
    cls: type = type(obj)
    found = dict(getattr(obj, "__dict__", ())) if cls.__dictoffset__ else {}  # a proxy may deny that it has one
    for name, slot in slots(cls).items():
        try:
            found[name] = slot.__get__(obj)
        except AttributeError:
            continue
    for name in NOT_ATTRIBUTES:
        found.pop(name, None)
    for name in skip.intersection(found) if skip else ():
        del found[name]
    return found


def set_attributes(obj: object, values: dict[str, Any]) -> None:
    """Write past properties and `__setattr__`, which could compute or refuse."""
    cls: type = type(obj)
    known = slots(cls)
    for name, value in values.items():
        if name in known:
            known[name].__set__(obj, value)
        else:
            obj.__dict__[name] = value
