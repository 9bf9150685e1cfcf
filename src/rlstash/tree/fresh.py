"""The state as the script built it. Against it, a save tells what training has changed, moved or let go of."""

import contextlib
import sys
import weakref
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rlstash.tree import constants, digests, settings
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.digests import Digest
from rlstash.tree.nodes import SCALARS
from rlstash.tree.own_classes import OwnClasses
from rlstash.tree.registry import adapter_for
from rlstash.tree.survey import Found, Survey
from rlstash.tree.targets import adapter_of, entries_of, is_parameter, live_adapter

ITSELF = ""  # as the name of a part: the whole object
_LONGEST_HELD = 1000  # a list that outgrows this is no constant, and must not be kept alive


@dataclass(slots=True)
class Tracked:
    """An object of the fresh state that others may point at."""

    get: Callable[[], Any]  # None once it is gone
    path: str
    holder: int | None  # the id of the nearest live object around it; None at the root
    held_elsewhere: bool
    is_view: bool
    is_left_out: bool  # it lies in an object that has methods of its own


class _Look(NamedTuple):
    """How a part looks."""

    digest: bytes
    objects: tuple[int, ...]  # the ids of the tracked objects in it


class FreshState:
    """Until `look_at` has seen the state, it knows only the config, and all else counts as changed.

    Attributes:
        known: whether it has seen the state.
        root_persists: whether every save will be given that very root, and not a new dict of the same things.
        names_edits: whether a resume guards and names the script's edited settings. If not, its caller applies them.
        stores_large: whether large values that may be unchanged are stored. If not, they are only checked.
        layout: a digest of the names, classes, shapes and functions in the state, which an edit of the script changes.
        by_path: the tracked objects, under each of their paths.
        counts: how many places it has for live objects of each class, by the class's name.
        variables: by path, the script's variables that held a tracked array or container.
        root_names: the keys of the root, if it is a dict or a namespace. A resume wants the very same.
        warned: what a save has warned of already.
    """

    def __init__(self, config: object = None, *, stores_large: bool = True) -> None:
        self.known = False
        self.root_persists = False
        self.names_edits = True
        self.stores_large = stores_large
        self.layout: bytes | None = None
        self.tracked: dict[int, Tracked] = {}
        self.by_path: dict[str, Tracked] = {}
        self.let_go: set[str] = set()  # the paths of objects that left the state, and that others still held
        self.counts: Counter[str] = Counter()
        self.warned: set[object] = set()
        self.variables: dict[str, list[Any]] = {}
        self._successors: dict[str, Any] = {}  # during a save, by path: what those variables hold instead
        self._builds: dict[int, object] = {}
        self.root_names: set[Any] | None = None
        self._named_constants: set[int] = set()
        self.own_classes = OwnClasses(())
        self.functions: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self.constants: set[int] = set()
        self.config = settings.tables_in(config)
        self.arguments: dict[int, Any] = {}  # the parsed arguments that live objects hold
        self._in_state: dict[int, Callable[[], Any]] = {}  # the live objects that are stored in any case
        self._digests: dict[int, tuple[Callable[[], Any], dict[str, _Look]]] = {}  # of parts that are unchanged so far
        self._note_settings()

    # Looking at the fresh state

    def look_at(self, state: object) -> None:
        survey = Survey(state)
        self.known = True
        self.layout = survey.layout()
        self.counts = survey.counts
        self.own_classes = OwnClasses(survey.classes)
        self.functions.update(survey.functions)
        self._in_state = {id(obj): _reference(obj) for obj in survey.stored_objects}
        self._track(survey.found)
        self._builds = {id(obj): build for obj in survey.stored_objects if (build := _build_of(obj)) is not None}
        self.root_names = root_names(state)
        self._note_constants(survey)
        self._note_settings()
        for code in survey.closures:
            self._digests[id(code)] = _reference(code), {ITSELF: _Look(digests.of_carried(code) or b"", ())}
        for obj, adapter in survey.leaving_out:
            self._note_parts(obj, adapter.left_out(obj) or {})

    def _track(self, all_found: list[Found]) -> None:
        for found in all_found:
            tracked = Tracked(
                _reference(found.value),
                found.paths[0],
                found.holder,
                found.held_elsewhere,
                found.is_view,
                found.is_left_out,
            )
            self.tracked[id(found.value)] = tracked
            self.by_path.update(dict.fromkeys(found.paths, tracked))

    def _note_constants(self, survey: Survey) -> None:
        """Data that others hold too is a constant until training changes it. The root's entries are state for sure."""
        named = constants.of_classes(survey.classes) | self.config_values()
        self._named_constants = set(named)
        shared = {key: value for key, value in named.items() if key in survey.seen and key not in survey.entries}
        for found in survey.found:
            value = found.value
            is_part = found.holder is not None and id(value) not in survey.entries
            if is_part and type(value) is Namespace:
                self.arguments[id(value)] = value
            elif found.is_view or (is_part and _is_shared_data(found)):
                shared[id(value)] = value
        for key, value in shared.items():
            if not self.is_settings(value):
                self.constants.add(key)
                self._note_parts(value, {ITSELF: value})

    def _note_settings(self) -> None:
        for table in (self.config | self.arguments).values():
            self._note_parts(table, settings.entries(table))

    def _note_parts(self, obj: object, parts: dict[str, Any]) -> None:
        _, known = self._digests.setdefault(id(obj), (_reference(obj), {}))
        for name, value in parts.items():
            if not digests.holds_blank_buffer(value, partial(self._stops_at, obj)):
                known[name] = self._look(obj, value)

    def note_variables(self, variables: dict[Any, Any]) -> None:
        for name, value in variables.items():
            tracked = self.tracked.get(id(value))
            if tracked and not (tracked.is_view or live_adapter(value) or id(value) in self._named_constants):
                self.variables.setdefault(tracked.path, []).append(name)

    def inherit(self, earlier: "FreshState") -> None:
        """Go by an earlier look for the objects that it saw too, which training may have changed since."""
        for key, (get, parts) in earlier._digests.items():
            if key in self._digests and get() is self._digests[key][0]() and not self.is_settings(get()):
                self._digests[key] = get, parts

    def is_of(self, state: object) -> bool:
        """Say whether this is the state that it has seen, which training may have changed since."""
        if not self._in_state:
            return False
        entries = [state] if live_adapter(state) else list(settings.entries(state).values())
        live = [
            value
            for value in entries
            if type(value) is not np.ndarray and (adapter := live_adapter(value)) and not adapter.immutable
        ]
        return bool(live) and all(map(self.is_in_state, live))

    # What has changed

    def digest(self, holder: object, value: object) -> Digest:
        """Return the digest of a part of `holder`, without the live objects that are stored in any case."""
        return digests.digest(value, partial(self._stops_at, holder))

    def _stops_at(self, holder: object, value: object) -> bool:
        return value is holder or self.is_in_state(value)

    def _look(self, holder: object, part: object) -> _Look:
        """A part has changed too if it points at another object that is equal."""
        if type(part) in SCALARS:
            return _Look(digests.of_scalar(part), ())
        objects = [id(part)] if self._is_tracked(part) else []

        def stops_at(value: object) -> bool:
            if self._is_tracked(value):
                objects.append(id(value))
            return self._stops_at(holder, value)

        return _Look(digests.digest(part, stops_at).value, tuple(objects))

    def is_in_state(self, value: object) -> bool:
        get = self._in_state.get(id(value))
        return get is not None and get() is value

    def first_digest(self, holder: object, name: str) -> bytes | None:
        """Return the digest that a part had in the fresh state, unless it has been seen to change."""
        first = self._first_look(holder, name)
        return first and first.digest

    def _first_look(self, holder: object, name: str) -> _Look | None:
        get, known = self._digests.get(id(holder), (None, {}))
        return known.get(name) if get is not None and get() is holder else None

    def unchanged(self, holder: object, name: str, value: object) -> bytes | None:
        """Return the digest of a part that is still as the script built it, and else None."""
        first = self._first_look(holder, name)
        if first is not None and first != self._look(holder, value):
            self.note_change(holder, name)
            return None
        return first and first.digest

    def objects_in(self, holder: object, name: str) -> tuple[int, ...]:
        """Return the ids of the tracked objects in an unchanged part."""
        first = self._first_look(holder, name)
        return first.objects if first else ()

    def note_change(self, holder: object, name: str) -> None:
        if id(holder) in self._digests:
            _, known = self._digests[id(holder)]
            known.pop(name, None)

    def was_built_otherwise(self, obj: object) -> bool:
        """Say whether training has changed what only the object's constructor can give it."""
        return id(obj) in self._builds and self.is_in_state(obj) and _build_of(obj) != self._builds[id(obj)]

    def changed_settings(self, table: object) -> list[str]:
        """Return the keys whose values training has set, added or removed."""
        _, known = self._digests[id(table)]
        entries = settings.entries(table)
        changed = [name for name, value in entries.items() if self.unchanged(table, name, value) is None]
        return changed + [name for name in known if name not in entries]

    def is_settings(self, value: object) -> bool:
        return id(value) in self.config or id(value) in self.arguments

    def config_values(self) -> dict[int, Any]:
        values = [value for table in self.config.values() for value in settings.entries(table).values()]
        return constants.with_contents(values)

    def living_constants(self) -> dict[int, Any]:
        values = [self._digests[key][0]() for key in self.constants]
        return {id(value): value for value in values if value is not None}

    # What has moved

    @contextlib.contextmanager
    def following(self, variables: dict[Any, Any]) -> Iterator[None]:
        """During a save, take what the script's variables hold now for the objects that they held at first.

        After `obs = state.obs = ...`, only filling the first `obs` in place gives that variable its value back.
        """
        self._successors = dict(self._rebound(variables))
        try:
            yield
        finally:
            self._successors.clear()

    def _rebound(self, variables: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
        for path, names in self.variables.items():
            first = self.by_path[path].get()
            now = [variables.get(name, first) for name in names]
            if all(value is not first and not self._is_tracked(value) for value in now):
                yield path, now[0]

    def _is_tracked(self, value: object) -> bool:
        return id(value) in self.tracked and self.tracked[id(value)].get() is value

    def still_in(self, met: Container[int], unstored: Container[int]) -> Iterator[tuple[Any, Tracked]]:
        """Yield the tracked objects that a save has met, and add to `let_go` those that only others hold now.

        `unstored` has the ids of those that are in the state too, but were not met since they are unchanged.
        """
        for path, value in self._successors.items():
            if id(value) in met:
                yield value, self.by_path[path]
        for key, tracked in list(self.tracked.items()):
            if tracked.path in self._successors or (key in unstored and key not in met):
                continue
            value = tracked.get()
            is_strong = type(tracked.get) is _Strong
            if value is not None and key in met:
                self.let_go.discard(tracked.path)
                yield value, tracked
                if is_strong and hasattr(type(value), "__len__") and len(value) > _LONGEST_HELD:
                    self._forget(key)
                continue
            del value  # so that it does not count as a holder
            was_in_this_state = self.root_persists if tracked.holder is None else tracked.holder in met
            if was_in_this_state and _is_held_by_others(tracked):
                self.let_go.add(tracked.path)
            if is_strong:
                self._forget(key)

    def unstored_arrays(self, met: Container[int]) -> Iterator[tuple[Any, str]]:
        """Yield the arrays that objects' own methods leave out and a save has not met, with their paths."""
        for key, tracked in self.tracked.items():
            value = tracked.get() if tracked.is_left_out and key not in met else None
            if isinstance(adapter_of(value), ArrayAdapter) and not tracked.is_view:
                yield value, tracked.path

    def _forget(self, key: int) -> None:
        tracked = self.tracked.pop(key)
        tracked.get = _gone
        if key not in self.constants and key not in self.config and key not in self.arguments:
            self._digests.pop(key, None)
            self._in_state.pop(key, None)


def root_names(state: object) -> set[Any] | None:
    entries = entries_of(state)
    return None if entries is None else set(entries)


def _build_of(obj: object) -> object:
    return adapter_for(type(obj)).build(obj)


def _is_shared_data(found: Found) -> bool:
    if live_adapter(found.value) or is_parameter(found.value):
        return False
    return found.held_elsewhere or constants.is_reopened_file(found.value)


class _Strong:
    """Like a weak reference, for what cannot have one."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __call__(self) -> object:
        return self.value


def _gone() -> None:
    return None


def _reference(value: object) -> Callable[[], Any]:
    return weakref.ref(value) if type(value).__weakrefoffset__ else _Strong(value)


_ONLY_OURS = sys.getrefcount(_Strong(object())()) + 1  # with the reference that a living `_Strong` holds


def _is_held_by_others(tracked: Tracked) -> bool:
    if tracked.is_view:  # what it looks into is somebody's
        return True
    if type(tracked.get) is _Strong:
        return tracked.held_elsewhere and sys.getrefcount(tracked.get()) > _ONLY_OURS
    return tracked.held_elsewhere and tracked.get() is not None
