"""One walk over a fresh state, which changes nothing. fresh.py keeps what it finds."""

import sys
from argparse import Namespace
from collections import Counter, OrderedDict, deque
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_digest

from rlstash.containers import Children
from rlstash.tree import functions, memory
from rlstash.tree.adapter import Adapter, attributes
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.general import Code, Refuse, Subclass
from rlstash.tree.nodes import SCALARS, class_name, shortened
from rlstash.tree.registry import data_tag, is_service, key_label
from rlstash.tree.targets import adapter_of, children_of

_IMMUTABLE = "tuple", "namedtuple", "frozenset"
_TABLES = dict, OrderedDict, set
_MANY = 1000
_MOST_VALUES = 1000  # in a container that is tracked


class Found(NamedTuple):
    """An object that others may point at."""

    value: Any
    paths: list[str]
    holder: int | None  # the id of the nearest live object around it; None in the root's own containers
    holders: int  # how many references there are to it
    is_view: bool  # its memory may be another array's
    is_left_out: bool  # it lies in an object that has methods of its own, or in a watched variable

    @property
    def held_elsewhere(self) -> bool:
        return self.holders > len(self.paths)


class _Around(NamedTuple):
    """What lies around a place."""

    holder: int | None = None  # the id of the nearest live object
    in_framework: bool = False  # a framework's adapter decides what is stored here, so nothing is tracked
    left_out: bool = False  # an object's own methods decide it
    one_of_many: bool = False  # it is an item of a long container


def _references(children: Children) -> list[int]:
    return [sys.getrefcount(child) for _, child in children]


(_ONE_HOLDER,) = _references(list(enumerate(_probe := [object()])))


class Survey:
    """What the walk finds. `watched` are further entries of the root, which are stored only once they change.

    Attributes:
        found: live objects, and the arrays and small containers that have a second holder.
        seen: all but scalars, by id.
        entries: the ids of the root's own entries.
        stored_objects: the live objects that every save stores.
        leaving_out: those whose own methods may leave something out.
        built: those that have something which only their constructor gives them, each with that.
        functions: those that their name alone can stand for, by name.
        code: the others, which come with a closure or an object.
    """

    def __init__(self, state: object, watched: dict[str, Any] | None = None) -> None:
        self.found: list[Found] = []
        self.seen: dict[int, Any] = {id(state): state}
        self.entries: set[int] = set()
        self.classes: set[type] = set()
        self.counts: Counter[str] = Counter()
        self.stored_objects: list[Any] = []
        self.leaving_out: list[tuple[Any, Adapter]] = []
        self.functions: dict[str, Any] = {}
        self.code: list[Any] = []
        self.built: list[tuple[Any, object]] = []
        self._paths: dict[int, list[str]] = {}  # of what is in `found`
        self._layout: list[Any] = []
        self._devices: list[str] = []
        self._todo: deque[tuple[Any, str, _Around]] = deque()
        self._walk(state, _Around())
        if watched:
            self._walk(watched, _Around(left_out=True))

    def _walk(self, root: object, around: _Around) -> None:
        self._todo.append((root, "", around))
        while self._todo:  # breadth first, so that each object goes by its shortest path
            self._enter(*self._todo.popleft())

    def layout(self) -> bytes:
        return _digest_of_lines(self._layout)

    def devices(self) -> bytes:
        return _digest_of_lines(self._devices)

    def _enter(self, value: Any, path: str, around: _Around) -> None:
        adapter = adapter_of(value)
        if adapter is None or isinstance(adapter, ArrayAdapter):
            children = children_of(value) or []
            if around.left_out and len(children) > _MANY:  # a data set, which would take long to walk
                del children[1:]
        else:
            children = self._enter_object(value, adapter, around)
            around = _inside(value, adapter, around)
        names = sorted([key for key, _ in children if type(key) is str])
        self._layout.append(f"{path} {type(value).__name__} {len(children)} {_limit(value)} {names}")
        children = [pair for pair in children if type(pair[1]) not in SCALARS]
        holders = _references(children)
        if not path and not (around.left_out and around.holder is None):
            self.entries = {id(child) for _, child in children}
        prefix = f"{shortened(path)}/" if path else ""
        if len(children) > _MANY:
            around = around._replace(one_of_many=True)
        for (key, child), count in zip(children, holders, strict=True):
            cls = type(child)
            if cls is np.ndarray and count == _ONE_HOLDER and _is_lone_array(child, around):  # there may be very many
                self.seen[id(child)] = child
                self._layout.append(f"{prefix}{_label(key)} {child.shape}")
            elif not (around.in_framework and cls in _TABLES and not child):  # a torch module has a dozen of those
                self._meet(child, f"{prefix}{_label(key)}", around, count - _ONE_HOLDER + 1)

    def _enter_object(self, obj: object, adapter: Adapter, around: _Around) -> Children:
        cls = type(obj)
        if isinstance(adapter, Refuse | Code) or is_service(cls) or hasattr(cls, "__rlstash_reference__"):
            return []
        self.classes.add(cls)
        if not around.in_framework or adapter.immutable:  # training replaces those, also inside a framework's object
            self.counts[class_name(cls)] += 1
        if not around.left_out:
            self.stored_objects.append(obj)
        if adapter.has_build:
            is_a_layer = adapter.is_model and around.in_framework  # the model around it answers for it
            self.built.append((obj, None if is_a_layer else adapter.build(obj)))
        if adapter.has_own_methods:
            self.leaving_out.append((obj, adapter))
        contents = children_of(obj) if isinstance(adapter, Subclass) else None
        return (contents or []) + list(attributes(obj, adapter.skip).items())

    def _meet(self, value: Any, path: str, around: _Around, holders: int) -> None:
        adapter = adapter_of(value)
        if isinstance(adapter, Code):
            self._meet_code(value, path)
            return
        if id(value) in self.seen:
            self._paths.get(id(value), []).append(path)
            if adapter is not None and not around.in_framework:
                self.counts[class_name(type(value))] += 1  # a resume can copy it for this place
            return
        self.seen[id(value)] = value
        is_view = False
        if isinstance(adapter, ArrayAdapter) and not _holds_objects(value):
            self._layout.append(f"{path} {adapter.outline(value)}")
            if placement := adapter.placement(value):
                self._devices.append(f"{path} {placement}")
            is_view = not around.in_framework and adapter.is_borrowed(value)
        elif _has_parts(value):
            self._todo.append((value, path, around))
        is_followed = type(value) is Namespace or (around.left_out and isinstance(adapter, ArrayAdapter))
        may_have_aliases = holders > 1 or is_view or is_followed
        is_interchangeable = around.one_of_many and holders == 1 and type(adapter) is Adapter
        if not (around.in_framework or is_interchangeable) and _is_worth_tracking(value, adapter, may_have_aliases):
            paths = self._paths[id(value)] = [path]
            self.found.append(Found(value, paths, around.holder, holders, is_view, around.left_out))

    def _meet_code(self, code: Any, path: str) -> None:
        name = functions.name_of(code)
        self._layout.append(f"{path} {functions.without_module(name)}")
        if functions.carried_by(code) or functions.owner_of(code) is not None:
            self.code.append(code)
        elif name and type(code).__weakrefoffset__:
            self.functions[name] = code


def _digest_of_lines(lines: list[str]) -> bytes:
    return xxh3_64_digest("\n".join(sorted(lines)).encode(errors="backslashreplace"))


def _label(key: object) -> object:
    return key if type(key) is str else key_label(key)  # nearly all are, and that saves a look-up


def _is_lone_array(array: np.ndarray, around: _Around) -> bool:
    return array.base is None and not array.dtype.hasobject and not around.left_out


def _has_parts(value: object) -> bool:
    return data_tag(type(value)) not in ("scalar", "value", "enum")


def _holds_objects(array: object) -> bool:
    return type(array) is np.ndarray and array.dtype.kind == "O"


def _limit(value: object) -> int | None:
    return value.maxlen if isinstance(value, deque) else None


def _inside(obj: object, adapter: Adapter, around: _Around) -> _Around:
    is_plain = adapter.is_ordinary or adapter.has_own_methods or isinstance(adapter, Subclass)
    in_framework = around.in_framework or not is_plain or adapter.is_model
    return _Around(id(obj), in_framework, around.left_out or adapter.has_own_methods)


def _is_worth_tracking(value: object, adapter: Adapter | None, has_aliases: bool) -> bool:
    if adapter is None:
        is_mutable = _has_parts(value) and data_tag(type(value)) not in _IMMUTABLE
        return has_aliases and is_mutable and _is_small_data(value)
    if isinstance(adapter, ArrayAdapter):
        return not adapter.immutable and (has_aliases or isinstance(value, np.memmap))
    return not (adapter.immutable or isinstance(adapter, Refuse) or hasattr(type(value), "__rlstash_reference__"))


def _is_small_data(container: object) -> bool:
    """A list or a dict cannot be watched without keeping it alive, with all that it holds."""
    values = [container]
    seen = {id(container)}
    array_bytes = 0
    for value in values:  # grows as it goes
        adapter = adapter_of(value)
        if isinstance(adapter, ArrayAdapter):
            array_bytes += getattr(value, "nbytes", 0) if type(value) is np.ndarray else memory.SMALL // 16
        elif adapter is None:
            inside = {id(child): child for _, child in children_of(value) or () if type(child) not in SCALARS}
            values += [child for key, child in inside.items() if key not in seen]
            seen.update(inside)
        elif not (adapter.immutable or isinstance(adapter, Code)):
            return False
        if len(values) > _MOST_VALUES or array_bytes > memory.SMALL:
            return False
    return True
