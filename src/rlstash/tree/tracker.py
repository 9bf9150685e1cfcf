"""Following the fresh state's objects through training: where each began, and whether the state still has it."""

import contextlib
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.references import Reference, Strong, has_other_holders, reference
from rlstash.tree.survey import Found
from rlstash.tree.targets import adapter_of

_LONGEST_HELD = 1000  # a list that outgrows this is no constant, and must not be kept alive


@dataclass(slots=True)
class Tracked:
    """An object that others may point at. `Found` says what the fields mean."""

    get: Reference
    path: str
    holder: int | None = None
    held_elsewhere: bool = False
    is_view: bool = False
    is_left_out: bool = False
    is_outside: bool = False  # only the script's variables held it; training may bring it into the state


class Tracker:
    """It tracks nothing at first. `on_forgetting` is told the id of each object that it stops keeping alive.

    Attributes:
        by_path: the objects, under each of their paths in the fresh state.
        let_go: the paths of those that have left the state, and that others still hold.
        variables: by path, the script's variables that held an array or a container.
    """

    def __init__(self, on_forgetting: Callable[[int], None]) -> None:
        self._on_forgetting = on_forgetting
        self.by_id: dict[int, Tracked] = {}
        self.by_path: dict[str, Tracked] = {}
        self.let_go: set[str] = set()
        self.variables: dict[str, list[Any]] = {}
        self._successors: dict[str, Any] = {}  # during a save, by path: what those variables hold instead

    def add(self, found: Found) -> None:
        get = reference(found.value)
        tracked = Tracked(get, found.paths[0], found.holder, found.held_elsewhere, found.is_view, found.is_left_out)
        self.by_id[id(found.value)] = tracked
        for path in found.paths:
            self.by_path[path] = tracked

    def add_outside(self, value: object, path: str) -> None:
        if id(value) not in self.by_id and path not in self.by_path:
            self.by_id[id(value)] = self.by_path[path] = Tracked(reference(value), path, is_outside=True)

    def has(self, value: object) -> bool:
        return id(value) in self.by_id and self.by_id[id(value)].get() is value

    def at(self, path: str) -> Any:
        tracked = self.by_path.get(path)
        return tracked and tracked.get()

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

    def successors(self) -> dict[int, Any]:
        """During a save: what those variables hold now, by id."""
        return {id(value): value for value in self._successors.values()}

    def _rebound(self, variables: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
        for path, names in self.variables.items():
            first = self.at(path)
            now = [variables.get(name, first) for name in names]
            if all(value is not first and not self.has(value) for value in now):
                yield path, now[0]

    def still_in(
        self, met: Container[int], unstored: Container[int], has_left: Callable[[Tracked], bool]
    ) -> Iterator[tuple[Any, Tracked]]:
        """Yield the objects that a save has met, and add to `let_go` those that only others hold now.

        Args:
            unstored: the ids of those that are in the state too, but were not met since they are unchanged.
            has_left: says whether one that was not met has left the state, and was not just saved as a copy.
        """
        for path, value in self._successors.items():
            if id(value) in met:
                yield value, self.by_path[path]
        for key, tracked in list(self.by_id.items()):
            if tracked.path in self._successors:
                continue
            if key in met and (value := tracked.get()) is not None:
                self.let_go.discard(tracked.path)
                yield value, tracked
                if type(tracked.get) is Strong and hasattr(type(value), "__len__") and len(value) > _LONGEST_HELD:
                    self._forget(key)
            elif key not in unstored and not tracked.is_outside:
                self._note_absence(key, tracked, has_left)

    def _note_absence(self, key: int, tracked: Tracked, has_left: Callable[[Tracked], bool]) -> None:
        is_held = tracked.is_view or (tracked.held_elsewhere and has_other_holders(tracked.get))
        if is_held and tracked.path not in self.let_go and has_left(tracked):
            self.let_go.add(tracked.path)
        if type(tracked.get) is Strong and not is_held:
            self._forget(key)

    def _forget(self, key: int) -> None:
        self.by_id.pop(key).get = Strong(None)
        self._on_forgetting(key)

    def unstored_arrays(self, met: Container[int]) -> Iterator[tuple[Any, str]]:
        """Yield the arrays that objects' own methods leave out and a save has not met, with their paths."""
        for key, tracked in self.by_id.items():
            value = tracked.get() if tracked.is_left_out and key not in met else None
            if isinstance(adapter_of(value), ArrayAdapter) and not tracked.is_view:
                yield value, tracked.path
