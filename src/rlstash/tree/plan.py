"""The plan of a restore or a load: what will be read, and the steps that will then put it all together.

One walk over the structure and the target makes the plan, and changes nothing (planner.py and restore_planner.py).
If it finds no problem, the arrays are read and the steps run, children before parents.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from rlstash.tree import placement
from rlstash.tree.nodes import SCALARS, ArrayNode, Fill, Node, distrust, join, show
from rlstash.tree.placement import Place
from rlstash.tree.targets import ABSENT

Entries = list[tuple[Any, Any]]  # of a dict; each key and value may be a `Later`


class Mode(NamedTuple):
    """What the adapter above asks of a subtree. `Adapter` says what the first three mean."""

    strict: bool = False
    opaque: bool = False
    rebinds: bool = False
    preparing: bool = False  # a `prepare` above may yet make what the target lacks
    inside: bool = False  # it lies in a live object, and not in the containers that the caller has put together
    keep_off: bool = False  # the target's values here are not the state's to change: see ownership.py


DEFAULT_MODE = Mode()


class Later:
    """A step, which runs at most once, and its value."""

    __slots__ = ("make", "value")

    def __init__(self, make: Callable[[], Any] | None, value: Any = ABSENT) -> None:
        self.make = make
        self.value = value

    def __call__(self) -> Any:
        if make := self.make:
            self.make = None
            self.value = make()
        return self.value


class Plan:
    def __init__(self) -> None:
        self.preparations: list[Callable[[], Any]] = []  # they change the target, which then needs a new plan
        self.places: dict[ArrayNode, Place] = {}
        self.readings: list[Callable[[], Any]] = []  # of records' columns
        self.read_pieces: Callable[[], None] | None = None  # of sharded destinations
        self.steps: list[Later | Node] = []  # a node stands for its `postponed_steps`
        self.postponed_steps: dict[Node, slice] = {}  # of the nodes that were planned after their parents
        self.checks: list[Callable[[], None]] = []  # they look at the result, and add notes
        self.problems: list[str] = []  # why it cannot be done
        self.notes: list[str] = []  # what will not be exact

    def add_step(self, make: Callable[[], Any]) -> Later:
        step = Later(make)
        self.steps.append(step)
        return step

    def read(self, fill: Fill) -> None:
        """Read all that is stored, so that damage shows before any step has run."""
        for reading in self.readings:
            reading()
        placement.read(list(self.places.values()), fill)
        if self.read_pieces:
            self.read_pieces()

    def run(self) -> None:
        """Run each step once. It keeps a stack of its own, since a graph may be of any depth."""
        stack = [iter(self.steps)]
        while stack:
            for step in stack[-1]:
                if type(step) is Later:
                    step()
                elif where := self.postponed_steps.pop(step, None):  # type: ignore[arg-type]
                    stack.append(iter(self.steps[where]))
                    break
            else:
                stack.pop()

    def problem(self, path: str, text: str) -> None:
        self.problems.append(f"{show(path)}: {text}")

    def compare_keys(self, stored: Collection[Any], own: Collection[Any], path: str) -> None:
        for key in stored:
            if key not in own:
                self.problem(join(path, key), "in the checkpoint, but not in the target")
        for key in own:
            if key not in stored:
                self.problem(join(path, key), "in the target, but not in the checkpoint")


def now(value: Any) -> Any:
    return value() if type(value) is Later else value


def as_dict(entries: Entries, made: dict[Any, Any] | None = None) -> dict[Any, Any]:
    """Return the entries, added to those that are `made`. One is left out if it was code, which the target lacks."""
    made = made or {}
    try:
        for key, value in entries:
            key = now(key)
            value = now(value)
            if key is not ABSENT and value is not ABSENT:
                made[key] = value
    except Exception:
        with distrust():  # a stored key may be unhashable. Entering this for every dict would be slow.
            raise
    return made


def as_list(items: list[Any]) -> list[Any]:
    if SCALARS.issuperset(map(type, items)):
        return items
    return [None if value is ABSENT else value for value in map(now, items)]


def as_members(items: list[Any]) -> list[Any]:
    values = as_list(items)
    with distrust():  # a stored item may be unhashable
        set(values)
    return values
