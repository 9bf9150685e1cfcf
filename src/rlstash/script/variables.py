"""The places where a script keeps a value under a name. Two `Variable`s are equal if they are the same place."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, MutableMapping
from types import CellType, FrameType
from typing import Any

from rlstash.script import frames


class Unbound:
    """The variable has no value."""


UNBOUND: Any = Unbound()


class Variable(ABC):
    """`names` are what it may be called in a checkpoint, the shortest first."""

    def __init__(self, holder: Any, key: str, names: list[str]) -> None:
        self.holder = holder
        self.key = key
        self.names = names

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variable) and self.holder is other.holder and self.key == other.key

    def __hash__(self) -> int:
        return hash((id(self.holder), self.key))

    @abstractmethod
    def get(self) -> Any: ...

    @abstractmethod
    def set(self, value: object) -> None: ...


class Local(Variable):
    """A variable of a function that is running."""

    def __init__(self, frame: FrameType, name: str) -> None:
        super().__init__(frame, name, [name, f"{frame.f_code.co_name}.{name}"])

    def get(self) -> Any:
        return frames.of_frame(self.holder).get(self.key, UNBOUND)

    def set(self, value: object) -> None:
        frames.rebind(self.holder, self.key, value)


def values_of(variables: Mapping[str, Variable]) -> dict[str, Any]:
    """Return those that have a value. It reads each frame once, since that copies all of a frame's variables."""
    running = {each.holder for each in variables.values() if type(each) is Local}
    by_frame = {frame: frames.of_frame(frame) for frame in running}
    values = {}
    for name, each in variables.items():
        value = by_frame[each.holder].get(each.key, UNBOUND) if type(each) is Local else each.get()
        if value is not UNBOUND:
            values[name] = value
    return values


class Global(Variable):
    def __init__(self, namespace: MutableMapping[str, Any], name: str) -> None:
        super().__init__(namespace, name, [name, f"{namespace.get('__name__')}.{name}"])

    def get(self) -> Any:
        return self.holder.get(self.key, UNBOUND)

    def set(self, value: object) -> None:
        self.holder[self.key] = value


class Cell(Variable):
    """A variable of a closure. `found_in` is the name of the variable that leads to the function."""

    def __init__(self, cell: CellType, name: str, found_in: str) -> None:
        super().__init__(cell, name, [name, f"{found_in}.{name}"])

    def get(self) -> Any:
        try:
            return self.holder.cell_contents
        except ValueError:
            return UNBOUND

    def set(self, value: object) -> None:
        self.holder.cell_contents = value


class Attribute(Variable):
    """An attribute of a class or a function."""

    def __init__(self, owner: Any, name: str) -> None:
        super().__init__(owner, name, [f"{owner.__name__}.{name}"])

    def get(self) -> Any:
        return getattr(self.holder, self.key, UNBOUND)

    def set(self, value: object) -> None:
        setattr(self.holder, self.key, value)


class Held(Variable):
    """An object with no name, such as a method's `self` or the loop's items. It can be filled, but not replaced."""

    def __init__(self, value: object, name: str) -> None:
        super().__init__(value, "", [name])

    def get(self) -> Any:
        return self.holder

    def set(self, value: object) -> None:
        if not isinstance(self.holder, tuple):  # all that can change in one was filled in place
            raise AttributeError("it cannot be rebound")
