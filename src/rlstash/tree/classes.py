"""Finding the class that a stored name means, among those that this process has already. Nothing is imported."""

import collections
import enum
import functools
from typing import Any

from rlstash.tree import plugins
from rlstash.tree.nodes import class_name, imported_class, short_name
from rlstash.tree.registry import data_tag, is_namedtuple, registered_classes, with_subclasses

_STANDS_IN = "_stands_in"  # marks a look-alike


class ClassFinder:
    """It remembers its answers, so use one for each walk."""

    def __init__(self) -> None:
        self.find = functools.cache(_find)
        self._living = functools.cache(_living)

    def enum(self, name: str, target: object) -> type[enum.Enum] | None:
        cls = type(target) if type(target).__name__ == short_name(name) else self.find(name)
        if cls is None:
            living = self._living(enum.Enum, name)
            if len(living) == 1:  # members compare by identity, so a guess would not do
                (cls,) = living
        return cls if cls and issubclass(cls, enum.Enum) else None

    def namedtuple(self, name: str, fields: list[str], target: object) -> Any:
        """Return None if there is none. The caller must check its fields."""
        own = type(target)
        if data_tag(own) == "namedtuple" and own.__name__ == short_name(name):
            return own
        cls = self.find(name) or self._unlisted_namedtuple(name, tuple(fields))
        return cls if cls and is_namedtuple(cls) else None

    def _unlisted_namedtuple(self, name: str, fields: tuple[str, ...]) -> type | None:
        """As in `self.Row = namedtuple("Experience", ...)`."""
        for cls in reversed(self._living(tuple, name)):
            if _STANDS_IN not in vars(cls) and getattr(cls, "_fields", None) == fields:
                return cls
        return None


def _find(name: str) -> type | None:
    """Return a class that is registered or imported. The caller must check what it is."""
    known = registered_classes()
    for cls in known:
        if class_name(cls) == name:
            return cls
    if imported := imported_class(name):
        return None if plugins.are_waiting_for(imported) else imported
    moved = {class_name(cls): cls for cls in reversed(known) if cls.__name__ == short_name(name)}
    return next(iter(moved.values())) if len(moved) == 1 else None


def _living(base: type, name: str) -> list[type]:
    """Return the subclasses of `base` with this name, oldest first. No module need hold them under that name."""
    return [cls for cls in dict.fromkeys(with_subclasses([base])) if class_name(cls) == name]


@functools.lru_cache(maxsize=256)
def look_alike(name: str, fields: tuple[str, ...]) -> Any:
    """Return a namedtuple class to stand in for one that is gone."""
    cls: Any = collections.namedtuple("Stored", fields, rename=True)  # type: ignore[misc]
    cls.__name__ = short_name(name)
    cls.__module__, _, cls.__qualname__ = name.partition(":")
    setattr(cls, _STANDS_IN, True)
    return cls
