"""The plan of a restore, for data. live.py adds live objects.

One walk over the structure and the target makes the plan, and changes nothing. If it finds no problem, the arrays are
read and the steps run, children before parents. `load` is the same walk with no target.
"""

import collections
import enum
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlstash.tree import adapters, paths, placement
from rlstash.tree.adapter import Saved
from rlstash.tree.memory import NUMPY, Arrays
from rlstash.tree.nodes import (
    FACTORIES,
    MAPS,
    MAX_DEPTH,
    SCALARS,
    SEQUENCES,
    SPACES,
    Fill,
    Reader,
    class_name,
    distrust,
    join,
    short_name,
    show,
)
from rlstash.tree.placement import Offer, Place
from rlstash.tree.registry import adapter_for, data_tag, find_class, living_classes
from rlstash.tree.targets import ABSENT, entries_of, has_adapter, is_blank, is_code, is_live, items_of, refill
from rlstash.tree.values import VALUES

Entries = list[tuple[Any, Any]]


class Mode(NamedTuple):
    """What the adapter above asks of a subtree. `Adapter` says what the first three mean."""

    strict: bool = False
    opaque: bool = False
    rebinds: bool = False
    preparing: bool = False  # a `prepare` above may yet make what the target lacks


class Later:
    """A step, which runs at most once, and its value."""

    __slots__ = ("make", "value")

    def __init__(self, make: Callable[[], Any] | None, value: Any = ABSENT) -> None:
        self.make, self.value = make, value

    def __call__(self) -> Any:
        if self.make:
            make, self.make = self.make, None
            self.value = make()
        return self.value


def now(value: Any) -> Any:
    return value() if type(value) is Later else value


@distrust()  # a stored key may be unhashable
def as_dict(entries: Entries) -> dict[Any, Any]:
    pairs = ((now(key), now(value)) for key, value in entries)
    return {key: value for key, value in pairs if key is not ABSENT and value is not ABSENT}


def _as_list(items: list[Any]) -> list[Any]:
    if SCALARS.issuperset(map(type, items)):
        return items
    return [None if value is ABSENT else value for value in map(now, items)]


def _as_members(items: list[Any]) -> list[Any]:
    values = _as_list(items)
    with distrust():  # a stored item may be unhashable
        set(values)
    return values


def load_node(reader: Reader, fill: Fill, node: Any) -> Any:
    plan = DataPlan(reader, fill)
    with distrust():
        result = plan.visit(node, ABSENT, "", Mode())
        for place in plan.places.values():
            place.allocate()
    placement.read(list(plan.places.values()), fill)
    with distrust():
        result = plan.run(result)
    return None if result is ABSENT else result


class DataPlan:
    plain = True  # nothing is rebuilt or compared: objects give way to their state, and arrays are NumPy's
    foreign = False  # the data came from another tool
    prepared = False  # the preparations have run

    def __init__(self, reader: Reader, fill: Fill) -> None:
        self.reader, self.fill = reader, fill
        self.results: dict[int, Any] = {}  # by the id of the node
        self.places: dict[int, Place] = {}
        self.claimed: dict[int, tuple[Any, str]] = {}  # the target's objects that have been given a node
        self.dropped: list[tuple[Any, str, str]] = []  # parts of the target that get none, and why
        self.constants: set[int] = set()  # arrays that belong to a class, which instances may start from
        self.made: list[Any] = []  # nodes made on the way, kept so that their ids are not used again
        self.postponed: list[tuple[Any, str, Mode]] = []
        self.ranges: dict[int, slice] = {}  # the steps of each postponed node
        self.preparations: list[Callable[[], Any]] = []
        self.steps: list[Later] = []
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.depth = 0
        self.find_class, self.living_classes = functools.cache(find_class), functools.cache(living_classes)

    def run(self, result: Any, steps: slice = slice(None)) -> Any:
        for step in self.steps[steps]:
            step()
        return now(result)

    def step(self, make: Callable[[], Any]) -> Later:
        self.steps.append(Later(make))
        return self.steps[-1]

    def problem(self, path: str, text: str) -> None:
        self.problems.append(f"{show(path)}: {text}")

    def compare_keys(self, stored: Any, have: Any, path: str) -> None:
        for key in stored:
            if key not in have:
                self.problem(join(path, key), "in the checkpoint, but not in the target")
        for key in have:
            if key not in stored:
                self.problem(join(path, key), "in the target, but not in the checkpoint")

    def describe(self, node: Any) -> str:
        tag, node = self.reader.resolve(node)
        name = short_name(node[1]["class"]) if tag == "object" else tag or type(node).__name__
        name = node[1] if tag in ("code", "value") else name
        return "None" if node is None else f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"

    def drop(self, target: Any, path: str, node: Any = ABSENT) -> None:
        if not is_blank(target):
            self.dropped.append((target, path, "nothing" if node is ABSENT else self.describe(node)))

    def claim(self, target: Any, cls: type, path: str, mode: Mode) -> bool:
        """Whether the target's own container is refilled. One that appears twice serves only the first time."""
        if type(target) is not cls or mode.opaque or id(target) in self.claimed:
            return False
        self.claimed[id(target)] = target, path
        return True

    def postpone(self, node: Any, path: str, mode: Mode) -> Later:
        """Leave a node for later, since the target may hold what it needs at another place."""
        self.postponed.append((node, path, mode))
        self.ranges.setdefault(id(node), slice(0))
        self.step(lambda: self.run(None, self.ranges[id(node)]))  # its parent must find it filled
        return Later(lambda: now(self.results[id(node)]))

    def visit(self, link: Any, target: Any, path: str, mode: Mode) -> Any:
        """Plan one node. Returns its value, or a `Later`."""
        tag, node = self.reader.resolve(link)
        if tag in ("code", "reference") or (type(target) is not np.ndarray and is_code(target)):
            return self.kept(tag, node, target, path)
        if tag == "array":
            return self.array(node, target, path, mode)
        if not tag:
            self.drop(target, path, node)
            return node
        if id(node) in self.results:
            if is_live(target) and id(target) not in self.claimed and not adapter_for(type(target)).immutable:
                self.claimed[id(target)] = target, path
                if not adapter_for(type(target)).rebuilds:
                    self.notes.append(f"{show(path)} was saved as another name for one object, and becomes so again")
            return self.results[id(node)]
        if node is not link and not self.plain and is_blank(target):
            return self.postpone(node, path, mode)
        self.depth += 1
        if self.depth > 2 * MAX_DEPTH:
            raise ValueError("it nests too deep")
        first = len(self.steps)
        if tag == "object":
            result = self.object(node, target, path, mode)
        elif tag in MAPS and is_live(target) and (self.foreign or adapter_for(type(target)).kind.startswith("torch.")):
            result = self.object(node, target, path, mode, node)
        elif self.foreign and (like := self.like(node, target)):
            result = self.results[id(node)] = self.sequence(like, target, path, mode)
        elif tag in MAPS:
            own = data_tag(type(target)) if self.foreign else None
            result = self.mapping(node, target, path, mode, own if own in MAPS else tag)
        elif tag in SEQUENCES or tag in ("namedtuple", "objects"):
            result = self.sequence(node, target, path, mode)
        else:
            self.drop(target, path, node)
            result = self.results[id(node)] = self.leaf(node, target, path, mode)
        if id(node) in self.ranges:
            self.ranges[id(node)] = slice(first, len(self.steps))
        self.depth -= 1
        return result

    def like(self, node: Any, target: Any) -> Any:
        """The node as a sequence of the target's kind, if it fits: other tools store tuples as lists or dicts."""
        tag = data_tag(type(target))
        if tag not in ("list", "tuple", "namedtuple") or node[0] not in ("list", "tuple", *MAPS):
            return None
        names = list(getattr(target, "_fields", map(str, range(len(target)))))
        children = dict(paths.node_children(self.reader, node) or ())
        if len(children) != len(names) or (node[0] in MAPS and set(children) != set(names)):
            return None
        items = [children[name] for name in names] if node[0] in MAPS else node[2]
        self.made.append([tag, class_name(type(target)), items, names] if tag == "namedtuple" else [tag, None, items])
        return self.made[-1]

    def holds_objects(self, node: Any) -> bool:
        """Whether a key or a set's item has parts that `load` would make unhashable."""
        tag, node = self.reader.resolve(node)
        if tag in ("tuple", "frozenset", "namedtuple"):
            return any(map(self.holds_objects, node[2]))
        return tag in ("object", "array", "code")

    def object(self, node: Any, target: Any, path: str, mode: Mode, bare: Any = None) -> Any:
        self.results[id(node)] = Later(lambda: now(state))
        state = self.visit(node[2], ABSENT, path, mode)
        return state

    def kept(self, tag: str, node: Any, target: Any, path: str) -> Any:
        """Code, or a reference: the target keeps its own."""
        if self.plain:
            return node[1] if tag == "reference" else ABSENT
        if target is ABSENT or target is None:
            if node[1] not in ("ReferenceType", "RemovableHandle"):
                self.notes.append(f"{show(path)} was not stored ({tag}: {node[1]}), and the target has none of its own")
        elif tag == "reference" and not hasattr(target, "__rlstash_reference__"):
            self.problem(path, f"stored a reference to {node[1]!r}, but the target has a {type(target).__name__}")
        elif tag == "object" or (tag == "code" and is_live(target) and not callable(target)):
            self.problem(path, f"stored {self.describe(node)}, but the target has a {type(target).__name__}")
        elif tag != "reference" and not self.foreign and (tag != "code" or not (callable(target) or is_code(target))):
            self.notes.append(f"{show(path)} was {self.describe(node)}, but the target's {type(target).__name__} stays")
        self.claimed[id(target)] = target, path
        return target

    def check_size(self, blob: int, size: int) -> None:
        """Before much is allocated, read nothing at that offset, which the store refuses if the blob is shorter."""
        if size > 1 << 28:
            self.fill([(blob, size, np.empty(0, np.uint8))])

    def leaf(self, node: Any, target: Any, path: str, mode: Mode) -> Any:
        if node[0] == "scalar":
            return paths.numpy_scalar(node)
        if node[0] == "bytes":
            self.check_size(node[1], node[2])
            raw = np.empty(node[2], np.uint8)
            self.fill([(node[1], 0, raw)])
            return raw.tobytes()
        if node[0] == "enum":
            return self.enum(node, target, path)
        value = VALUES[node[1]][1](load_node(self.reader, self.fill, node[2]))
        same = node[1] == "bytearray" or (node[1] == "array" and getattr(target, "typecode", None) == value.typecode)
        if same and self.claim(target, type(value), path, mode):
            self.step(functools.partial(target.__setitem__, slice(None), value))
            return target
        return value

    def enum(self, node: Any, target: Any, path: str) -> Any:
        _, name, member, simple = node
        simple = self.visit(simple, ABSENT, path, Mode())
        cls: Any = type(target) if type(target).__name__ == short_name(name) else self.find_class(name)
        if cls is None and len(living := self.living_classes(enum.Enum, name)) == 1:  # members compare by identity
            cls = living[0]
        if cls and issubclass(cls, enum.Enum):
            if member in cls.__members__:
                return cls.__members__[member]
            if issubclass(cls, enum.Flag) and type(simple) is int:
                return cls(simple)
        self.problem(path, f"stored {name}.{member}, which is no imported Enum's member. Import or register it")
        return member if simple is None else simple

    def array(self, node: Any, target: Any, path: str, mode: Mode) -> Any:
        arrays = adapter_for(type(target)) if has_adapter(target) else None
        place = self.places.get(id(node))
        if place is None:
            kind = "numpy" if self.plain else node[4].get("kind", "numpy")
            place = self.places[id(node)] = Place.of(node, NUMPY if kind == "numpy" else adapters.arrays(kind), path)
            self.check_size(place.blob, place.nbytes)
            grad = None
            if "grad" in node[4] and not self.plain:
                held = arrays.grad(target) if isinstance(arrays, Arrays) else None
                grad = self.visit(node[4]["grad"], held, join(path, "~grad"), Mode())
            self.results[id(node)] = self.step(lambda: place.finish(now(grad)))
        if not isinstance(arrays, Arrays):
            self.drop(target, path, node)
        elif arrays.prepare and not self.prepared:  # a lazy parameter, which has no shape yet
            saved = Saved("", (place.shape, place.dtype), lambda: None, lambda _: None, [])
            self.preparations.append(functools.partial(arrays.prepare, target, saved))
        else:
            pinned = arrays.is_parameter(target) or (mode.strict and not mode.opaque and arrays.kind == "torch")
            offer = Offer(target, arrays, path, pinned, mode.opaque, mode.rebinds)
            if pinned or mode.strict or self.foreign:
                place.arrays = arrays
            # A JAX scalar changes its dtype in the first step, when a weak type meets a strong one.
            if pinned or (mode.strict and (place.shape or arrays.shape(target) or arrays.kind != "jax")):
                self.problems += place.compare(offer)
            if pinned:
                self.claimed[id(target)] = target, path
            if pinned or id(target) not in self.constants:
                place.offers.append(offer)
        return self.results.get(id(node))

    def sequence(self, node: Any, target: Any, path: str, mode: Mode) -> Any:
        tag, info, nodes = node[:3]
        if self.plain and tag in ("set", "frozenset") and any(map(self.holds_objects, nodes)):
            tag = "list"
        items: list[Any] = []
        values = _as_members if tag in ("set", "frozenset") else _as_list
        result: Any
        if tag in ("tuple", "frozenset", "namedtuple"):
            cls = self.namedtuple(node, target, path) if tag == "namedtuple" else SEQUENCES[tag]
            base: Any = frozenset if tag == "frozenset" else tuple
            result = Later(lambda: base.__new__(cls, values(items)))
        elif tag == "objects":
            if math.prod(info) != len(nodes):
                raise ValueError("an object array's shape does not match its items")
            same = type(target) is np.ndarray and (target.dtype, target.shape) == (object, tuple(info))
            same = same and target.flags.writeable and self.claim(target, np.ndarray, path, mode)
            result = target if same else np.empty(info, object)
        elif getattr(target, "maxlen", info) == info and self.claim(target, SEQUENCES[tag], path, mode):
            result = target
        else:
            result = collections.deque(maxlen=info) if tag == "deque" else SEQUENCES[tag]()
        self.results[id(node)] = result
        have = items_of(target)
        if have is None:
            self.drop(target, path, node)
            have = []
        if mode.strict and len(have) != len(nodes) and any(hasattr(item, "shape") for item in have):
            self.problem(path, f"stored {len(nodes)} items, but the target has {len(have)}")
        if SCALARS.issuperset(map(type, nodes)) and SCALARS.issuperset(map(type, have)):
            items += nodes
        else:
            for index in range(len(nodes), len(have)):
                self.drop(have[index], join(path, index))
            have += [ABSENT] * (len(nodes) - len(have))
            for index, key in enumerate(node[3] if tag == "namedtuple" else range(len(nodes))):
                items.append(self.visit(nodes[index], have[index], join(path, key), mode))
        if type(result) is not Later:
            self.step(lambda: refill(result, values(items), info))
        elif Later in map(type, items) or (tag == "frozenset" and any(map(is_live, items))):
            self.steps.append(result)
        else:
            result = self.results[id(node)] = result()  # at once, since it may be a key
        return result

    def namedtuple(self, node: Any, target: Any, path: str) -> Any:
        _, name, nodes, fields = node
        if len(nodes) != len(fields):
            raise ValueError("a namedtuple's fields do not match its items")
        cls: Any = type(target)
        if cls.__name__ != short_name(name) or data_tag(cls) != "namedtuple":
            cls = self.find_class(name)
        if cls is None:  # as in `self.Row = namedtuple("Experience", ...)`
            living = (each for each in reversed(self.living_classes(tuple, name)) if "_stands_in" not in vars(each))
            cls = next((each for each in living if getattr(each, "_fields", None) == tuple(fields)), None)
        if not cls or data_tag(cls) != "namedtuple":
            self.notes.append(f"this process has no namedtuple {name}, so a look-alike stands in")
        elif list(cls._fields) != fields:
            self.problem(path, f"stored a {cls.__name__} with the fields {fields}, not {list(cls._fields)}")
        else:
            return cls
        return _look_alike(name, tuple(fields))

    def mapping(self, node: Any, target: Any, path: str, mode: Mode, tag: str) -> Any:
        result = target if self.claim(target, MAPS[tag], path, mode) else MAPS[tag]()
        if tag == "defaultdict" and result is not target:
            result.default_factory = getattr(target, "default_factory", None) or FACTORIES.get(node[1] or "")
            if node[1] and result.default_factory is None:
                self.notes.append(f"{show(path)} has lost its default_factory, which is code that the target lacks")
        self.results[id(node)] = result
        have = entries_of(target)
        if have is None:
            self.drop(target, path, node)
        if tag == "OrderedDict" and type(target) is MAPS[tag] and hasattr(target, "_metadata"):
            mode = mode._replace(strict=True)  # it is a torch module's state_dict
            result._metadata = target._metadata
        factory = result.default_factory if tag == "defaultdict" and node[1] == "code" else None
        entries, others = self.entries(node, have or {}, path, mode, factory)
        entries += [(key, value) for key, value in others.items() if is_code(value)]

        def put() -> None:
            made, store = as_dict(entries), vars(result) if tag in SPACES else result
            store.clear()
            for key, value in made.items():
                store[key] = value

        self.step(put)
        return result

    def entries(
        self, node: Any, have: Mapping[Any, Any], path: str, mode: Mode, factory: Callable[[], Any] | None = None
    ) -> tuple[Entries, dict[Any, Any]]:
        """The planned entries of a stored dict, and the target's entries that it lacks."""
        entries, known, stored = [], list(have), {}
        for index, (key, child) in enumerate(zip(node[3], node[2], strict=True)):
            name = mine = key
            if type(key) not in SCALARS:
                name = paths.label(self.reader, key)
                by_position = self.holds_objects(key)
                mine = known[index] if index < len(known) and (by_position or data_tag(type(known[index]))) else ABSENT
                if by_position and self.plain:
                    key = f"<key {index}>"
                else:
                    key = self.visit(key, mine, join(path, name), Mode())
                mine = mine if by_position or type(key) is Later else key
            stored[mine] = held = have.get(mine, ABSENT)
            if factory and held is ABSENT and type(child) is list and child[:2] == ["defaultdict", "code"]:
                held = factory()  # only the target's outer defaultdict knows the inner one's factory
            if type(child) not in SCALARS or not is_blank(held):
                child = self.visit(child, held, join(path, name), mode)
            entries.append((key, child))
        others = {key: value for key, value in have.items() if key not in stored}
        if mode.strict and have:
            self.compare_keys(stored, have, path)
        else:
            for key, value in others.items():
                if not is_blank(value):
                    self.drop(value, join(path, key))
        return entries, others


@functools.lru_cache(maxsize=256)
def _look_alike(name: str, fields: tuple[str, ...]) -> Any:
    cls: Any = collections.namedtuple("Stored", fields, rename=True)  # type: ignore[misc]
    cls.__name__, (cls.__module__, _, cls.__qualname__) = short_name(name), name.partition(":")
    type.__setattr__(cls, "_stands_in", True)
    return cls
