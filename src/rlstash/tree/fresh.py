"""The state as the script built it. Against it, a save tells what training has changed, moved or let go of."""

import weakref
from argparse import Namespace
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from rlstash.tree import carried, constants, digests, functions, outside, releases, settings
from rlstash.tree.baseline import ITSELF, Baseline
from rlstash.tree.nodes import SCALARS
from rlstash.tree.own_classes import OwnClasses
from rlstash.tree.references import Reference, reference
from rlstash.tree.registry import adapter_for
from rlstash.tree.survey import Found, Survey
from rlstash.tree.targets import entries_of, is_parameter, live_adapter
from rlstash.tree.tracker import Tracked, Tracker


class Watched(NamedTuple):
    """The variables of a loop that join the root only once they change, and the tables of settings in them."""

    variables: dict[str, Any]
    settings: list[Any]


class FreshState:
    """Until `look_at` has seen the state, it knows only the config, and all else counts as changed.

    Attributes:
        known: whether it has seen the state.
        root_persists: whether every save will be given that very root, and not a new dict of the same things.
        has_variables: whether the root's entries are a loop's variables, which come and go, and which nobody chose.
        is_episode: whether the state is an env, or the parts of one. See `Adapter.has_episodes`.
        temporaries: those of them that may well be of no further use.
        names_edits: whether a resume guards and names the script's edited settings. If not, its caller applies them.
        stores_large: whether large values that may be unchanged are stored. If not, they are only checked.
        layout: a digest of the names, classes, shapes and functions in the state, which an edit of the script changes.
        devices: a digest of which arrays in it lie on which device.
        counts: how many places it has for live objects of each class, by the class's name.
        root_names: the keys of the root, if it is a dict or a namespace. A resume wants the very same.
        named_constants: the ids of the values in it that belong to a class, a module or the config.
        restored_rings: by path, the next row and the memory of each ring that a resume has just filled.
        to_drop: the parts that a checkpoint may lose later. The way to each must not lead through records.
        warned: what a save has warned of already.
    """

    def __init__(self, config: object = None, *, stores_large: bool = True) -> None:
        self.known = False
        self.root_persists = False
        self.has_variables = False
        self.is_episode = False
        self.temporaries: set[str] = set()
        self.names_edits = True
        self.stores_large = stores_large
        self.layout: bytes | None = None
        self.devices: bytes | None = None
        self.counts: Counter[str] = Counter()
        self.root_names: set[Any] | None = None
        self.named_constants: set[int] = set()
        self.restored_rings: dict[str, tuple[int, object]] = {}
        self.to_drop: Iterable[str] = ()
        self.warned: set[object] = set()
        self.tracker = Tracker(self._forget)
        self.baseline = Baseline(self.is_in_state, self.tracker.has)
        self.own_classes = OwnClasses(())
        self.functions: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()  # by name
        self.config = settings.tables_in(config)
        self.arguments: dict[int, Any] = {}  # the parsed arguments that live objects hold
        self._constants: dict[int, Reference] = {}  # the named ones, and all other data that others hold too
        self._in_state: dict[int, Reference] = {}  # the live objects that are stored in any case
        self._builds: dict[int, tuple[Reference, object]] = {}  # by id; see `Adapter.build`
        self._builds_by_class: dict[type, list[object]] = {}
        self._carried: dict[str | None, set[bytes | None]] = {}  # by the functions' name
        self._class_values: dict[tuple[type, str], bytes | None] = {}
        self._followed: weakref.WeakSet[Any] = weakref.WeakSet()  # the functions whose closures are variables too
        self._expected: set[str] = set()
        self._note_settings()

    # Looking at the fresh state

    @releases.explained()
    def look_at(self, state: object, variables: outside.GetVariables = dict, watched: Watched | None = None) -> None:
        """`variables` gives the script's own, each by a key that ends with its name."""
        watched = watched or Watched({}, [])
        survey = Survey(state, watched.variables)  # first, since it counts references
        self.known = True
        self.layout = survey.layout()
        self.devices = survey.devices()
        self.counts = survey.counts
        self.root_names = root_names(state)
        self.own_classes = OwnClasses(survey.classes)
        self.functions.update(survey.functions)
        for found in survey.found:
            self.tracker.add(found)
        for obj in survey.stored_objects:
            if type(obj).__weakrefoffset__ or self.tracker.has(obj):  # else nothing would ever let go of it
                self._in_state[id(obj)] = reference(obj)
        self.arguments = {id(table): table for table in watched.settings if id(table) not in self.config}
        self._note_constants(survey, set(map(id, watched.variables.values())))
        self._note_settings()
        for obj, adapter in survey.leaving_out:
            self.baseline.note(obj, adapter.left_out(obj) or {})
        for obj, build in survey.built:
            if build is not None:
                self._builds_by_class.setdefault(type(obj), []).append(build)
            if not adapter_for(type(obj)).immutable:
                self._builds[id(obj)] = reference(obj), build
        for code in survey.code:
            self._carried.setdefault(functions.name_of(code), set()).add(self.carried(code))
        for cls, name in constants.class_data(survey.classes):
            self._class_values[cls, name] = carried.digest_of(vars(cls)[name], self.is_in_state)
        outside.track(variables(), self.tracker, survey.seen, self.named_constants)

    def take_for_variables(self, names: list[str], functions: Iterable[Any]) -> None:
        """The root is the variables of a loop, and those cover the closures of these functions."""
        self.has_variables = self.root_persists = True
        self.root_names = None
        self._followed.update(functions)
        for cls, name in list(self._class_values):
            if f"{cls.__name__}.{name}" in names:
                del self._class_values[cls, name]

    def expect_another(self, variable: str, class_name: str) -> None:
        """A resume will have an object of this class for the variable, although the fresh state has none."""
        if variable not in self._expected:
            self._expected.add(variable)
            self.counts[class_name] += 1

    def _note_constants(self, survey: Survey, watched: Container[int]) -> None:
        """Data that others hold too is a constant until training changes it. The root's entries are state for sure."""
        named = constants.of_classes(survey.classes) | self.config_values()
        shared = {key: value for key, value in named.items() if key in survey.seen and key not in survey.entries}
        self.named_constants = set(shared)
        for found in survey.found:
            value = found.value
            is_entry = id(value) in survey.entries
            is_part = found.holder is not None and not is_entry
            is_watched = not is_entry and (id(value) in watched or (found.holder is None and found.is_left_out))
            if is_part and type(value) is Namespace:
                self.arguments[id(value)] = value
            elif found.is_view or (is_part and _is_shared_data(found)) or (is_watched and _is_data(value)):
                shared[id(value)] = value
        for key, value in shared.items():
            if not self.is_settings(value):
                self._constants[key] = reference(value)
                self.baseline.note(value, {ITSELF: value})

    def _note_settings(self) -> None:
        for table in (self.config | self.arguments).values():
            self.baseline.note(table, settings.entries(table))

    def _forget(self, key: int) -> None:
        """Let go of an object that has left the state, or has grown large."""
        self._in_state.pop(key, None)
        constant = self._constants[key]() if key in self._constants else None
        is_unchanged = self.baseline.first_digest(constant, ITSELF) is not None
        if not (is_unchanged or key in self.named_constants or key in self.config or key in self.arguments):
            self._constants.pop(key, None)
            self.baseline.forget(key)

    def is_of(self, state: object) -> bool:
        """Say whether this is the state that it has seen, which training may have changed since."""
        live = live_entries(state) if self._in_state else []
        return bool(live) and all(map(self.is_in_state, live))

    # What is what

    def is_in_state(self, value: object) -> bool:
        get = self._in_state.get(id(value))
        return get is not None and get() is value

    def is_settings(self, value: object) -> bool:
        return id(value) in self.config or id(value) in self.arguments

    def config_values(self) -> dict[int, Any]:
        values = [value for table in self.config.values() for value in settings.entries(table).values()]
        return constants.with_contents(values)

    def living_constants(self) -> dict[int, Any]:
        return {key: value for key, get in self._constants.items() if (value := get()) is not None}

    # What has changed

    def carried(self, code: object) -> bytes | None:
        """Return the digest of what comes with a function. Only with the state known can it look into objects."""
        if type(code) is FunctionType and code in self._followed:
            return None
        return carried.of_function(code, self.is_in_state if self.known else None)

    def carried_if_new(self, code: object) -> bytes | None:
        """Return None if every function of its name in the fresh state came with the same, so that any will do."""
        digest = self.carried(code)
        return None if self._carried.get(functions.name_of(code)) == {digest} else digest

    def was_built_otherwise(self, obj: object) -> bool:
        """Say whether training has changed what only the object's constructor can give it."""
        get, first = self._builds.get(id(obj), (None, None))
        is_first = get is not None and get() is obj
        builds = [first] if is_first else self._builds_by_class.get(type(obj), [None])  # a new one goes into any
        if builds[0] is None or (build := adapter_for(type(obj)).build(obj)) is None or build in builds:
            return False
        return digests.digest(build) not in map(digests.digest, builds)  # a function may be another but equal

    def changed_class_values(self, met: Container[int]) -> Iterator[str]:
        """Yield the names of the class attributes that training has changed, and that the state does not hold."""
        for (cls, name), first in self._class_values.items():
            value = vars(cls).get(name)
            if id(value) not in met and carried.digest_of(value, self.is_in_state) != first:
                yield f"{cls.__name__}.{name}"

    def changed_settings(self, table: object) -> list[str]:
        """Return the keys whose values training has set, added or removed."""
        entries = settings.entries(table)
        changed = [name for name, value in entries.items() if self.baseline.unchanged(table, name, value) is None]
        return changed + self.baseline.removed(table, entries)

    def has_left(self, state: object, met: Container[int], tracked: Tracked) -> bool:
        """Say whether an object that a save did not meet has left the state.

        A hand-written save may make a new root, of copies. A view that was copied is changed, or equal to its copy.
        """
        if tracked.holder is not None:
            return tracked.holder in met
        if self.root_persists:
            return True
        first = tracked.get()
        digest = self.baseline.unchanged(first, ITSELF, first)
        entries = entries_of(state) or {}
        return bool(digest) and tracked.path in entries and digests.digest(entries[tracked.path]).value != digest


def live_entries(state: object) -> list[Any]:
    """Return the root if it is a live object, and else those among its entries that training does not replace."""
    entries = [state] if live_adapter(state) else settings.entries(state).values()
    objects = [value for value in entries if type(value) is not np.ndarray and type(value) not in SCALARS]
    return [value for value in objects if (adapter := live_adapter(value)) and not adapter.immutable]


def root_names(state: object) -> set[Any] | None:
    entries = entries_of(state)
    return None if entries is None else set(entries)


def _is_data(value: object) -> bool:
    return not (live_adapter(value) or is_parameter(value))


def _is_shared_data(found: Found) -> bool:
    return _is_data(found.value) and (found.held_elsewhere or constants.is_reopened_file(found.value))
