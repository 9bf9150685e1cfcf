"""The `items` of `Run.loop`. A turn has a position, counted from 0, an item, and the step of its checkpoint."""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rlstash.script.wrappers import is_tqdm
from rlstash.tree.targets import adapter_outside


class Items:
    """Those of a sequence, which is read as the loop goes, since the loop may change it.

    Attributes:
        source: the script's sequence, or its function that says whether to go on. Numbers have none.
        bar: the tqdm that the items came in.
    """

    bar: Any = None

    def __init__(self, sequence: Any) -> None:
        self._sequence = sequence
        self.source: Any = None if type(sequence) is range else sequence

    def length(self) -> int | None:
        """Return None if only running the loop shows it."""
        return len(self._sequence)

    def has(self, position: int) -> bool:
        return position < len(self._sequence)

    def is_last(self, position: int) -> bool:
        return position + 1 >= len(self._sequence)

    def item(self, position: int) -> Any:
        return self._sequence[position]

    def step(self, position: int) -> int:
        return position

    def position_from(self, step: int) -> int:
        """Return the first position whose step is at least that."""
        return step


class _Numbers(Items):
    """Where they rise from 0 or above, each is its own step."""

    def __init__(self, numbers: range, is_endless: bool = False) -> None:
        super().__init__(numbers[: sys.maxsize])
        self._is_endless = is_endless
        self._steps = self._sequence if numbers.start >= 0 and numbers.step > 0 else range(sys.maxsize)

    def length(self) -> int | None:
        return None if self._is_endless else super().length()

    def step(self, position: int) -> int:
        return self._steps.start + position * self._steps.step

    def position_from(self, step: int) -> int:
        return len(range(self._steps.start, step, self._steps.step))


class _While(_Numbers):
    def __init__(self, condition: Callable[[], object]) -> None:
        super().__init__(range(sys.maxsize), is_endless=True)
        self.source = condition

    def has(self, position: int) -> bool:
        return bool(self.source())


class _Stream(Items):
    """Those of an object that makes them as it goes, such as a collector. Its place is part of its own state."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._iterator: Iterator[Any] | None = None  # made after the resume
        self._position = -1  # of `_next`
        self._next: list[Any] = []

    def length(self) -> int | None:
        try:
            return len(self._sequence)
        except (TypeError, RuntimeError):  # it has no end
            return None

    def has(self, position: int) -> bool:
        """This makes the item, so it must come after the last turn's save."""
        if position != self._position:
            self._iterator = self._iterator or iter(self._sequence)
            self._position = position
            self._next = list(itertools.islice(self._iterator, 1))
        return bool(self._next)

    def is_last(self, position: int) -> bool:
        return False

    def item(self, position: int) -> Any:
        return self._next.pop()


def of(items: Any) -> Items:
    if is_tqdm(items):
        inside = of(items.iterable)
        inside.bar = items
        return inside
    if type(items) is range:
        return _Numbers(items)
    if type(items) is itertools.count:
        return _count(items)
    if (adapter := adapter_outside(items)) and adapter.keeps_its_place:
        return _Stream(items)
    if hasattr(type(items), "__len__") and hasattr(type(items), "__getitem__") and not isinstance(items, Mapping):
        return Items(items)
    if callable(items):
        return _While(items)
    advice = "Put enumerate around the call: enumerate(run.loop(...))." if type(items) is enumerate else "Make a list."
    if isinstance(items, int):
        advice = "Write range(n) for n turns, or `lambda: steps < total` for a condition."
    raise TypeError(
        "run.loop takes a range, a sequence, itertools.count() or a function that says whether to go on, since a "
        f"resume must find its place in them. It got a {type(items).__name__}. {advice}"
    )


def _count(counter: "itertools.count[Any]") -> Items:
    first, second = next(counter), next(counter)
    if type(first) is not int or type(second) is not int or first == second:
        raise TypeError("run.loop takes an itertools.count only of whole numbers that change.")
    stride = second - first
    return _Numbers(range(first, first + stride * sys.maxsize, stride), is_endless=True)
