"""Finding the writers and loggers in a state, or among a script's variables."""

import functools
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

from rlstash.logs import sb3_logger, summary_writer
from rlstash.logs.record import Names
from rlstash.tree.adapter import attributes
from rlstash.tree.nodes import SCALARS, class_name
from rlstash.tree.registry import is_service

_KINDS = {
    f"{summary_writer.TORCH}:SummaryWriter": "writer",
    f"{summary_writer.TENSORBOARD_X}:SummaryWriter": "writer",
    f"{summary_writer.SKRL}:SummaryWriter": "writer",
    f"{sb3_logger.MODULE}:Logger": "logger",
    **{f"{sb3_logger.MODULE}:{name}": "table" for name in sb3_logger.TABLE_CLASSES},
}
_MOST_ITEMS = 1000  # a longer container is data, such as a replay buffer
_MOST_VALUES = 100_000  # the search is breadth first, and a writer lies near the top


@dataclass
class Found:
    writers: dict[Any, Names] = field(default_factory=dict)
    tables: dict[Any, Names] = field(default_factory=dict)
    loggers: dict[Any, Names] = field(default_factory=dict)
    texts: list[str] = field(default_factory=list, compare=False)  # those in the first root, and its paths


def search(*roots: object) -> Found:
    """Each object is named by its shortest path from each root."""
    found = Found()
    by_kind = {"writer": found.writers, "table": found.tables, "logger": found.loggers}
    for root in roots:
        todo = deque([("", root)])
        seen = {id(root): root}
        while todo:
            path, value = todo.popleft()
            kind = _kind(type(value))  # type: ignore[arg-type]
            if kind in by_kind:
                by_kind[kind].setdefault(value, set()).add(path)
            if kind not in ("holder", "logger") or len(seen) > _MOST_VALUES:
                continue
            for key, child in _children(value):
                if issubclass(type(child), str | PurePath):
                    if root is roots[0]:
                        found.texts.append(str(child))
                elif type(child) not in SCALARS and id(child) not in seen:
                    seen[id(child)] = child
                    todo.append((f"{path}/{key}", child))
    return found


class WeakState:
    """A state's entries, to search again later. It keeps none alive, since a stale state may fill a GPU."""

    def __init__(self, state: object = None) -> None:
        self._root: weakref.ref[Any] | None = None
        self._entries: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
        with suppress(TypeError):
            self._root = weakref.ref(state)
        for key, entry in _children(state):
            with suppress(TypeError):
                self._entries[key] = entry

    def get(self) -> object:
        root = self._root and self._root()
        return dict(self._entries) if root is None else root


@functools.lru_cache(maxsize=1024)
def _kind(cls: type) -> str:
    for base in cls.__mro__:
        if kind := _KINDS.get(class_name(base)):
            return kind
    is_ours = class_name(cls).startswith("rlstash.") and hasattr(cls, "__rlstash_reference__")
    return "leaf" if is_ours or issubclass(cls, type | ModuleType) or is_service(cls) else "holder"


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    """It runs none of the object's own code."""
    cls = type(value)
    if cls is MethodType:
        return [("self", value.__self__)]
    if cls is functools.partial:
        return [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    if cls is FunctionType:
        return _closure(value)
    items: Iterable[tuple[Any, Any]] = ()
    if issubclass(cls, dict) and dict.__len__(value) <= _MOST_ITEMS:
        items = dict.items(value)
    for base in list, tuple, deque:
        if issubclass(cls, base) and base.__len__(value) <= _MOST_ITEMS:
            items = enumerate(base.__iter__(value))
    return [*items, *islice(attributes(value).items(), _MOST_ITEMS)]


def _closure(function: FunctionType) -> list[tuple[str, Any]]:
    cells = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not bound yet
            cells.append((name, cell.cell_contents))
    return cells
