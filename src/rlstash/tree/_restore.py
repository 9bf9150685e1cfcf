"""From a structure back to objects.

One walk over the structure and the target makes a plan, and changes nothing. If it finds no problem, the arrays are
read and the plan's steps run, children before parents. `load` is the same walk with no target.
"""

import collections
import dataclasses
import enum
import functools
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlstash.errors import Error, StateMismatch, UnsupportedState
from rlstash.tree import adapters, paths, placement, rings
from rlstash.tree._capture import FACTORIES, capture
from rlstash.tree.adapter import Adapter, Code, Refuse, Saved, attributes
from rlstash.tree.memory import NUMPY, Arrays
from rlstash.tree.nodes import (
    MAPS,
    MAX_DEPTH,
    QUEUES,
    SCALARS,
    SEQUENCES,
    SPACES,
    Fill,
    Reader,
    Snapshot,
    distrust,
    join,
    short_name,
    show,
)
from rlstash.tree.placement import Offer, Place
from rlstash.tree.registry import adapter_for, data_tag, find_class
from rlstash.tree.values import VALUES

ABSENT: Any = type("Absent", (), {})()  # the target has nothing here


class CannotRebuild(StateMismatch, UnsupportedState):
    """The target lacks an object that cannot be made."""


class Mode(NamedTuple):
    """What the adapters above ask of a subtree. `Adapter` says what the first three mean."""

    strict: bool = False
    opaque: bool = False
    rebinds: bool = False
    preparing: bool = False  # a `prepare` above may yet make what the target lacks


class Later:
    """A value that can be made only once the arrays are read."""

    __slots__ = ("make", "value")

    def __init__(self, make: Callable[[], Any] | None = None) -> None:
        self.make, self.value = make, ABSENT

    def __call__(self) -> Any:
        if self.make:
            make, self.make = self.make, None
            self.value = make()
        return self.value


def now(value: Any) -> Any:
    return value() if type(value) is Later else value


def load(structure: Any, fill: Fill, part: str | None = None) -> Any:
    """Plain data, with NumPy arrays that the caller owns."""
    with distrust():
        reader = Reader(structure)
    data = _load(reader, fill, paths.find_node(reader, part))
    return vars(data) if type(data) is SPACES["SimpleNamespace"] and not part else data


def _load(reader: Reader, fill: Fill, node: Any) -> Any:
    plan = _Plan(reader, fill, plain=True)
    with distrust():
        result = plan.make(node, ABSENT)
    placement.read(list(plan.places.values()), fill)
    with distrust():
        result = plan.run(result)
    return None if result is ABSENT else result


def restore(structure: Any, fill: Fill, target: Any, part: str | None = None, *, _foreign: bool = False) -> Any:
    """Fill `target` in place as far as it is mutable, and return the tree."""
    with distrust():
        reader = Reader(structure)
    node = paths.find_node(reader, part)
    prepared, budget = False, float(placement.COPY_BUDGET)
    while True:
        plan = _Plan(reader, fill, foreign=_foreign, prepared=prepared, copy_budget=budget)
        with distrust():
            result = plan.make(node, target, (part or "").strip("/"))
        plan.raise_problems()
        prepared = True
        if plan.preparations:  # they change the target, so plan again
            for step in plan.preparations:
                step()
            continue
        placement.read(list(plan.places.values()), fill)
        lent = plan.lent_digests()
        result = plan.run(result)
        if lent == plan.lent_digests():
            break
        budget = math.inf  # a `load_state_dict` wiped its own array before copying from it: give it copies
    for note in plan.notes[:10]:
        warnings.warn(note, stacklevel=3)
    return result


def plain(obj: Any) -> Any:
    """`obj` as plain data that shares nothing with it."""
    snapshot = capture(obj)
    return load(snapshot.structure, _reader(snapshot))


def restore_plain(data: Any, target: Any) -> Any:
    """`restore` for plain data: dicts go into live objects, and arrays take the kind of those they replace."""
    snapshot = capture(data)
    return restore(snapshot.structure, _reader(snapshot), target, _foreign=True)


def _reader(snapshot: Snapshot) -> Fill:
    def fill(requests: list[tuple[int, int, np.ndarray]]) -> None:
        for index, offset, out in requests:
            data, raw = snapshot.blobs[index].data, out.reshape(-1).view(np.uint8)
            if isinstance(data, np.ndarray):
                raw[:] = data.reshape(-1).view(np.uint8)[offset : offset + len(raw)]
                continue
            for start in range(0, len(raw), 1 << 24):
                piece = raw[start : start + (1 << 24)]
                piece[:] = data.read(offset + start, offset + start + len(piece))

    return fill


class _Plan:
    def __init__(
        self,
        reader: Reader,
        fill: Fill,
        *,
        plain: bool = False,
        foreign: bool = False,
        prepared: bool = False,
        copy_budget: float = 0,
    ) -> None:
        self.reader, self.fill = reader, fill
        self.plain, self.foreign, self.prepared, self.copy_budget = plain, foreign, prepared, copy_budget
        self.results: dict[int, Any] = {}  # by the id of the node
        self.claimed: dict[int, tuple[Any, str]] = {}  # the target's objects that have been given a node
        self.places: dict[int, Place] = {}
        self.postponed: list[tuple[Any, str, Mode]] = []
        self.dropped: list[tuple[Any, str, str]] = []  # parts of the target that the result may leave out
        self.rings: list[Any] = []
        self.preparations: list[Callable[[], Any]] = []
        self.steps: list[Callable[[], Any]] = []
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.error: type[Error] = StateMismatch
        self.depth = 0

    def make(self, node: Any, target: Any, path: str = "") -> Any:
        result = self.visit(node, target, path, Mode()) if self.plain else self.root(node, target, path)
        for node, path, mode in self.postponed:  # grows as it goes
            self.visit(node, ABSENT, path, mode)
        for value, path, why in self.dropped:
            if live := _live_part(value, path, self.claimed):
                self.problem(live[0], f"the target has a {type(live[1]).__name__}, but {why}")
        places = list(self.places.values())
        if not self.plain:
            marked = rings.marked(lambda key: self.claimed.get(key, (None,))[0])
            hinted = {id(array) for array in (*(entry[0] for entry in marked), *self.rings)}
            for place in places:
                for offer in place.offers:
                    if id(offer.array) in hinted and not offer.pinned:
                        self.compare(place, offer)
                        offer.pinned = not offer.lent
            self.problems += placement.choose(places, self.copy_budget)
        if not self.problems and not self.preparations:
            placement.allocate(places)
        return result

    def run(self, result: Any) -> Any:
        for step in self.steps:
            step()
        return now(result)

    def problem(self, path: str, text: str) -> None:
        self.problems.append(f"{show(path)}: {text}")

    def raise_problems(self) -> None:
        if problems := list(dict.fromkeys(self.problems)):
            lines = problems[:30] + [f"and {len(problems) - 30} more"] * (len(problems) > 30)
            raise self.error(
                "the stored state does not fit the target:\n  " + "\n  ".join(lines) + "\nBuild the target as it was "
                "built when saved, restore one part with part=, or take only weights with rlstash.load_weights."
            )

    def lent_digests(self) -> list[int]:
        hosts = [p.arrays.host(p.array) for p in self.places.values() if p.kept and p.kept.lent and not p.kept.pinned]
        hosts = [host.reshape(-1).view(np.uint8) for host in hosts if host is not None and host.flags.c_contiguous]
        if not hosts:
            return []
        import xxhash

        return [xxhash.xxh3_64_intdigest(host) for host in hosts]

    def root(self, stored: Any, target: Any, path: str) -> Any:
        """Dicts, namespaces and dataclasses stand in for each other here, and their keys must match."""
        tag, node = self.reader.resolve(stored)
        inner_tag, inner = paths.content(self.reader, node)
        by_name = inner_tag in MAPS and (tag in MAPS or node[1]["kind"] in ("object", "dict subclass", "pytree"))
        container = data_tag(type(target)) in MAPS
        if not (container or (dataclasses.is_dataclass(target) and adapter_for(type(target)).kind == "object")):
            if tag in MAPS and _is_live(target):
                return self.object(node, target, path, Mode(), node)
            return self.visit(node, target, path, Mode())
        if not by_name:
            self.problem(path, f"stored {self.describe(node)}, but the target is a {type(target).__name__}")
            return target
        have = _entries(target) if container else adapter_for(type(target)).get(target)
        keys = [paths.label(self.reader, key) for key in inner[3]]
        if all(type(key) in SCALARS for key in inner[3]):
            lazy = not container and tag == "object"  # a dataclass may gain attributes besides its fields
            fields = {field.name for field in dataclasses.fields(target)} if lazy else have
            lazy = lazy and short_name(node[1]["class"]) == type(target).__name__ and fields != set(have) | set(keys)
            for key in keys:
                if key not in have and not (lazy and self.is_data(inner[2][keys.index(key)])):
                    self.problem(join(path, key), "in the checkpoint, but not in the target")
            for key in have:
                if key not in keys:
                    self.problem(join(path, key), "in the target, but not in the checkpoint")
        if not container:
            return self.object(node, target, path, Mode(), inner)
        self.results[id(node)] = target
        return self.mapping(inner, target, path, Mode(), type(target).__name__)

    def is_data(self, node: Any) -> bool:
        return self.reader.resolve(node)[0] != "object"

    def describe(self, node: Any) -> str:
        tag, node = self.reader.resolve(node)
        if tag == "object":
            return f"a {short_name(node[1]['class'])}"
        return "None" if node is None else f"{'an' if tag == 'array' else 'a'} {tag or type(node).__name__}"

    def visit(self, link: Any, target: Any, path: str, mode: Mode) -> Any:
        tag, node = self.reader.resolve(link)
        if target is not ABSENT and type(target) not in SCALARS and tag != "code" and _is_code(target):
            return target
        if tag == "array":
            return self.array(node, target, path, mode)
        if tag and id(node) in self.results:
            return self.results[id(node)]
        if node is not link and not self.plain and (target is ABSENT or target is None):
            # It is shared, and the target may hold it at another of its places.
            self.postponed.append((node, path, mode))
            return Later(lambda: now(self.results[id(node)]))
        if tag in ("code", "reference"):
            return self.kept(tag, node, target, path)
        if tag in MAPS and _is_live(target) and (self.foreign or adapter_for(type(target)).kind.startswith("torch.")):
            return self.object(node, target, path, mode, node)
        if tag != "object" and type(target) not in SCALARS and target is not ABSENT:
            self.dropped.append((target, path, f"the checkpoint has {self.describe(node)} at {show(path)}"))
        if not tag:
            return node
        self.depth += 1
        if self.depth > 2 * MAX_DEPTH:
            raise ValueError("it nests too deep")
        if tag == "object":
            result = self.object(node, target, path, mode)
        elif tag in MAPS:
            result = self.mapping(node, target, path, mode, tag)
        elif tag in SEQUENCES or tag in ("namedtuple", "objects"):
            result = self.sequence(node, target, path, mode)
        else:
            result = self.results[id(node)] = self.leaf(node, target, path, mode)
        self.depth -= 1
        return result

    def kept(self, tag: str, node: Any, target: Any, path: str) -> Any:
        if self.plain:
            return node[1] if tag == "reference" else ABSENT
        if target is ABSENT or target is None:
            if node[1] not in ("ReferenceType", "RemovableHandle"):
                self.notes.append(f"{show(path)} was not stored ({tag}: {node[1]}), and the target has none of its own")
        elif tag == "reference" and not hasattr(target, "__rlstash_reference__"):
            self.problem(path, f"stored a reference to {node[1]!r}, but the target has a {type(target).__name__}")
        self.claimed[id(target)] = target, path
        return target

    def leaf(self, node: Any, target: Any, path: str, mode: Mode) -> Any:
        if node[0] == "scalar":
            return paths.numpy_scalar(node)
        if node[0] == "bytes":
            raw = np.empty(node[2], np.uint8)
            self.fill([(node[1], 0, raw)])
            return raw.tobytes()
        if node[0] == "value":
            value = VALUES[node[1]][1](_load(self.reader, self.fill, node[2]))
            if node[1] in ("bytearray", "array") and self.claim(target, type(value), path, mode):
                if getattr(target, "typecode", None) == getattr(value, "typecode", None):
                    self.steps.append(functools.partial(target.__setitem__, slice(None), value))
                    return target
            return value
        _, name, member, simple = node
        simple = self.visit(simple, ABSENT, path, mode)
        cls: Any = type(target) if type(target).__name__ == short_name(name) else find_class(name)
        if cls and issubclass(cls, enum.Enum):
            if member in cls.__members__:
                return cls.__members__[member]
            if issubclass(cls, enum.Flag) and type(simple) is int:
                return cls(simple)
        if not self.plain:
            self.problem(path, f"stored {name}.{member}, which is no imported Enum's member. Import or register it")
        return member if simple is None else simple

    def claim(self, target: Any, cls: type, path: str, mode: Mode) -> bool:
        """Whether the target's own container is refilled. One that appears twice serves only the first time."""
        if type(target) is not cls or mode.opaque or id(target) in self.claimed:
            return False
        self.claimed[id(target)] = target, path
        return True

    def array(self, node: Any, target: Any, path: str, mode: Mode) -> Any:
        arrays = None if target is ABSENT or data_tag(type(target)) is not None else adapter_for(type(target))
        place = self.places.get(id(node))
        if place is None:
            kind = "numpy" if self.plain else node[4].get("kind", "numpy")
            place = self.places[id(node)] = Place.of(node, NUMPY if kind == "numpy" else adapters.arrays(kind), path)
            grad = None
            if "grad" in node[4] and not self.plain:
                held = arrays.grad(target) if isinstance(arrays, Arrays) else None
                grad = self.visit(node[4]["grad"], held, join(path, "~grad"), Mode())
            later = Later(lambda: place.arrays.finish(place.array, place.flags, place.target, now(grad)))
            self.results[id(node)] = later
            self.steps.append(later)
        if isinstance(arrays, Arrays):
            if arrays.prepare and not self.prepared:  # a lazy parameter, which has no shape yet
                saved = Saved("", (place.shape, place.dtype), lambda: None, lambda _: None, [])
                self.preparations.append(functools.partial(arrays.prepare, target, saved))
                return target
            pinned = arrays.is_parameter(target) or (mode.strict and not mode.opaque and arrays.kind == "torch")
            offer = Offer(target, arrays, path, pinned, mode.opaque, mode.rebinds)
            if pinned or mode.strict or self.foreign:
                place.arrays = arrays
            if pinned or (mode.strict and (place.shape or arrays.kind != "jax")):
                self.compare(place, offer)
            place.offers.append(offer)
            self.claimed[id(target)] = target, path
        elif target is not ABSENT:
            self.dropped.append((target, path, f"the checkpoint has an array at {show(path)}"))
        return self.results[id(node)]

    def compare(self, place: Place, offer: Offer) -> None:
        if not place.fits(offer):
            found = f"{offer.arrays.dtype(offer.array)} {offer.arrays.shape(offer.array)}"
            self.problem(offer.path, f"stored {place.dtype} {place.shape}, but the target has {found}")

    def sequence(self, node: Any, target: Any, path: str, mode: Mode) -> Any:
        tag, info, nodes = node[:3]
        items: list[Any] = []
        result: Any
        if tag in ("tuple", "frozenset", "namedtuple"):
            cls = self.namedtuple(node, target, path) if tag == "namedtuple" else SEQUENCES[tag]
            base: Any = frozenset if tag == "frozenset" else tuple
            result = Later(lambda: base.__new__(cls, _values(items)))
        elif tag == "objects":
            if math.prod(info) != len(nodes):
                raise ValueError("an object array's shape does not match its items")
            same = type(target) is np.ndarray and (target.dtype, target.shape) == (object, tuple(info))
            same = same and target.flags.writeable and self.claim(target, np.ndarray, path, mode)
            result = target if same else np.empty(info, object)
        elif (tag != "deque" or getattr(target, "maxlen", info) == info) and self.claim(
            target, SEQUENCES[tag], path, mode
        ):
            result = target
        else:
            result = collections.deque((), info) if tag == "deque" else SEQUENCES[tag]()
        self.results[id(node)] = result
        have = _items(target)
        if mode.strict and have and len(have) != len(nodes) and any(hasattr(item, "shape") for item in have):
            self.problem(path, f"stored {len(nodes)} items, but the target has {len(have)}")
        if SCALARS.issuperset(map(type, nodes)) and SCALARS.issuperset(map(type, have)):
            items += nodes
        else:
            have += [ABSENT] * (len(nodes) - len(have))
            for index, key in enumerate(node[3] if tag == "namedtuple" else range(len(nodes))):
                items.append(self.visit(nodes[index], have[index], join(path, key), mode))
        if type(result) is not Later:
            self.steps.append(lambda: _refill(result, _values(items), info))
        elif Later in map(type, items) or tag == "frozenset":
            self.steps.append(result)
        else:
            result = self.results[id(node)] = result()
        return result

    def namedtuple(self, node: Any, target: Any, path: str) -> Any:
        _, name, nodes, fields = node
        if len(nodes) != len(fields):
            raise ValueError("a namedtuple's fields do not match its items")
        cls: Any = type(target)
        if cls.__name__ != short_name(name) or data_tag(cls) != "namedtuple":
            cls = find_class(name)
        if cls and data_tag(cls) == "namedtuple":
            if list(cls._fields) == fields:
                return cls
            if not self.plain:
                self.problem(path, f"stored a {cls.__name__} with the fields {fields}, not {list(cls._fields)}")
        elif not self.plain:
            self.notes.append(f"the namedtuple {name} is neither imported nor registered, so a look-alike stands in")
        return _look_alike(name, tuple(fields))

    def mapping(self, node: Any, target: Any, path: str, mode: Mode, tag: str) -> Any:
        result = target if self.claim(target, MAPS[tag], path, mode) else MAPS[tag]()
        if tag == "defaultdict" and result is not target:
            result.default_factory = getattr(target, "default_factory", None) or FACTORIES.get(node[1] or "")
        self.results[id(node)] = result
        have = _entries(target)
        if hasattr(target, "_metadata") and tag == "OrderedDict":  # what a torch module's state_dict() gives
            mode = mode._replace(strict=True)
            result._metadata = target._metadata
        entries = self.entries(node, have, path, mode)
        keys = {key for key, _ in entries if type(key) is not Later}
        entries += [(key, value) for key, value in have.items() if key not in keys and _is_code(value)]

        def refill() -> None:
            made, store = _dict(entries), vars(result) if tag in SPACES else result
            store.clear()
            for key, value in made.items():
                store[key] = value

        self.steps.append(refill)
        return result

    def entries(self, node: Any, have: Mapping[Any, Any], path: str, mode: Mode) -> list[tuple[Any, Any]]:
        entries, known = [], list(have)
        for index, (key, child) in enumerate(zip(node[3], node[2], strict=True)):
            name = mine = key
            if type(key) not in SCALARS:
                name = paths.label(self.reader, key)
                mine = known[index] if index < len(known) else ABSENT  # a live key is matched by its position
                key = self.visit(key, mine, join(path, name), mode._replace(strict=False))
                if type(key) is not Later:
                    mine = key
                if self.plain and self.reader.resolve(node[3][index])[0] in ("object", "array", "code"):
                    key = mine = f"<key {index}>"
            held = have.get(mine, ABSENT)
            if type(child) in SCALARS and (held is ABSENT or type(held) in SCALARS):
                entries.append((key, child))
            else:
                entries.append((key, self.visit(child, held, join(path, name), mode)))
        if mode.strict and have:
            stored = {key for key, _ in entries}
            for key in (*(key for key, _ in entries if key not in have), *(key for key in have if key not in stored)):
                where = "target, but not in the checkpoint" if key in have else "checkpoint, but not in the target"
                self.problem(join(path, key), f"in the {where}")
        return entries

    def object(self, node: Any, target: Any, path: str, mode: Mode, bare: Any = None) -> Any:
        """Plan a live object. `bare` is a stored dict that serves as its state, whatever that was saved from."""
        info, state, extra = ({}, bare, None) if bare else node[1:]
        if self.plain:
            later = self.results[id(node)] = Later(lambda: now(result))
            result = self.visit(state, ABSENT, path, mode)
            return later if type(result) is Later else result
        adapter, obj, saved = self.match(node, info, state, extra, target, path, mode)
        if adapter is None:
            self.results[id(node)] = target
            return target
        fresh = obj is not target
        self.claimed[id(obj)] = obj, path
        have, have_extra = self.current(adapter, obj, path) if not fresh else (ABSENT, None)
        if adapter.prepare and not self.prepared:
            self.preparations.append(_guard(path, adapter.prepare, obj, saved))
        mode = Mode(
            (adapter.strict or (mode.strict and adapter.immutable)) and not fresh,
            adapter.opaque,
            adapter.rebinds,
            mode.preparing or bool(adapter.prepare and not self.prepared),
        )

        def put() -> Any:
            made = adapter.set(obj, _dict(entries) if by_name else now(value))
            made = made if adapter.immutable else obj
            if extra is not None:
                adapter.set_extra(made, _dict(more))
            adapter.done(made)
            return made

        later = Later(_guard(path, put))
        self.results[id(node)] = later if adapter.immutable else obj
        tag, inner = self.reader.resolve(state)
        self.depth += 1
        by_name = tag in MAPS and not adapter.opaque
        if by_name:
            entries = self.fields(adapter, obj, inner, have if isinstance(have, Mapping) else {}, path, mode)
        else:
            value = self.visit(inner, have, path, mode)
        if extra is not None:
            side = mode._replace(strict=False, opaque=False)
            more = self.entries(self.reader.resolve(extra)[1], have_extra or {}, join(path, "~"), side)
        self.depth -= 1
        self.steps.append(later)
        return self.results[id(node)]

    def fields(self, adapter: Adapter, obj: Any, node: Any, have: Any, path: str, mode: Mode) -> list[tuple[Any, Any]]:
        """Plan an object's attributes. Those that the checkpoint lacks stay, unless they hold live objects."""
        if adapter.skip and not adapter.strict:
            kept = [index for index, key in enumerate(node[3]) if type(key) is not str or key not in adapter.skip]
            node = [*node[:2], [node[2][index] for index in kept], [node[3][index] for index in kept]]
        if adapter.strict:
            have = adapter.expected(obj, have, node[3])
        entries = self.entries(node, have, path, mode)
        stored = {key for key, _ in entries}
        if adapter.strict and not have:
            self.problems += [f"{show(join(path, key))}: in the checkpoint, but not in the target" for key in stored]
        for key, value in have.items():
            if key not in stored and not adapter.strict and not hasattr(type(obj), str(key)):
                self.dropped.append((value, join(path, key), "the checkpoint has nothing there"))
                if not _is_code(value) and adapter.kind != "dict subclass":
                    self.notes.append(f"{show(join(path, key))} is not in the checkpoint, so it keeps its value")
        if not type(obj).__dictoffset__ and type(adapter) is Adapter:
            self.problems += [
                f"{show(join(path, key))}: the target has no such slot" for key in stored if not hasattr(type(obj), key)
            ]
        return entries

    def current(self, adapter: Adapter, obj: Any, path: str) -> tuple[Any, Any]:
        try:
            self.rings += [array for value, _ in adapter.rings(obj) for array in rings.leaves(value)]
            return adapter.get(obj), adapter.extra(obj)
        except Exception as error:
            if not adapter.opaque:  # a `state_dict` may well fail on an object that has not been used yet
                self.problem(path, f"reading the target's {type(obj).__name__} failed: {error}")
            return ABSENT, None

    def match(self, node: Any, info: Any, state: Any, extra: Any, target: Any, path: str, mode: Mode) -> Any:
        """The adapter and the object that take a stored one: the target's own, or a new one. Else there is a problem."""
        tag, inner = self.reader.resolve(state)
        keys = [paths.label(self.reader, key) for key in inner[3]] if tag in MAPS else []

        def read_extra(key: str) -> Any:
            found = dict(paths.node_children(self.reader, extra) or ()).get(key)
            return _load(self.reader, self.fill, found)

        name = short_name(info.get("class", ""))
        saved = Saved(name, info.get("info"), lambda: _load(self.reader, self.fill, state), read_extra, keys)
        reasons = []
        adapter = adapter_for(type(target)) if target is not ABSENT and data_tag(type(target)) is None else None
        if adapter and not isinstance(adapter, Arrays):
            renamed = bool(info) and name != type(target).__name__ and adapter.kind != "torch.Module"
            if isinstance(adapter, Refuse):
                reasons = [adapter.why]
            elif info and (info["kind"] != adapter.kind or (renamed and not self.alike(adapter, target, keys))):
                reasons = [
                    f"stored a {name} ({info['kind']}), but the target has a {type(target).__name__} ({adapter.kind})"
                ]
            elif id(target) in self.claimed and not adapter.immutable:
                reasons = [
                    f"the target has the same object at {show(self.claimed[id(target)][1])}, but two were stored"
                ]
            else:
                reasons = _guard(path, lambda: list(adapter.check(target, saved)))()
            if not reasons:
                return adapter, target, saved
        if info and not (adapter and _is_live(target) and not adapter.rebuilds):
            adapters.load_kind(info["kind"])
            cls = find_class(info["class"])
            maker = adapter_for(cls) if cls else None
            if maker and maker.rebuilds and maker.kind == info["kind"]:
                self.dropped.append((target, path, f"the checkpoint has a {name} at {show(path)}"))
                return maker, _guard(path, maker.new, cls, saved.info)(), saved
        if not reasons and not mode.preparing:
            self.error = CannotRebuild
            made = info["kind"] not in ("torch.Module", "torch.Optimizer")
            remedy = f", or allow it to be rebuilt with rlstash.register({name})" if made else ""
            found = "nothing" if target is ABSENT else "None" if target is None else f"a {type(target).__name__}"
            reasons = [f"stored a {name}, but the target has {found} there. Create it before the restore{remedy}"]
        for reason in reasons:
            self.problem(path, reason)
        self.claimed.setdefault(id(target), (target, path))
        return None, None, saved

    def alike(self, adapter: Adapter, target: Any, keys: list[Any]) -> bool:
        """Whether an object of another class than the stored one's can be the same thing under a new name."""
        if adapter.rebuilds or adapter.kind == "torch.Optimizer":
            return False
        have = self.current(adapter, target, "")[0]
        return set(have) == set(keys) if isinstance(have, Mapping) else adapter.kind != "object"


def _guard(path: str, function: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    """A call into an adapter, and so perhaps into the user's code, whose failure names the path."""

    def call() -> Any:
        try:
            return function(*args)
        except (StateMismatch, UnsupportedState) as error:
            raise type(error)(f"cannot restore {show(path)}: {error}") from error
        except (Error, MemoryError, Warning):
            raise
        except Exception as error:
            raise StateMismatch(f"cannot restore {show(path)}: the target refused its state with {error!r}") from error

    return call


@functools.lru_cache(maxsize=256)
def _look_alike(name: str, fields: tuple[str, ...]) -> Any:
    cls: Any = collections.namedtuple("Stored", fields, rename=True)  # type: ignore[misc]
    cls.__name__, (cls.__module__, _, cls.__qualname__) = short_name(name), name.partition(":")
    return cls


def _values(items: list[Any]) -> list[Any]:
    if SCALARS.issuperset(map(type, items)):
        return items
    return [None if value is ABSENT else value for value in map(now, items)]


def _dict(entries: list[tuple[Any, Any]]) -> dict[Any, Any]:
    pairs = ((now(key), now(value)) for key, value in entries)
    return {key: value for key, value in pairs if key is not ABSENT and value is not ABSENT}


def _refill(container: Any, values: list[Any], limit: Any) -> None:
    if isinstance(container, np.ndarray):
        for index, value in zip(np.ndindex(container.shape), values, strict=True):
            container[index] = value
    elif type(container).__name__ in QUEUES:
        with container.mutex:
            _refill(container.queue, values, None)
            container.maxsize, container.unfinished_tasks = limit or 0, len(values)
            container.not_empty.notify_all()
            container.not_full.notify_all()
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(values)


def _items(target: Any) -> list[Any]:
    if type(target) in QUEUES.values():
        return list(target.queue)
    if type(target) is np.ndarray and target.dtype == object:
        return list(target.flat)
    return list(target) if isinstance(target, list | tuple | set | frozenset | collections.deque) else []


def _entries(target: Any) -> dict[Any, Any]:
    if type(target) in SPACES.values():
        return attributes(target)
    return dict(target) if isinstance(target, dict) else {}


def _is_code(value: Any) -> bool:
    return data_tag(type(value)) is None and isinstance(adapter_for(type(value)), Code)


def _is_live(value: Any) -> bool:
    """Whether it is an object that a restore could not bring back, had it been stored."""
    if value is ABSENT or data_tag(type(value)) is not None:
        return False
    adapter = adapter_for(type(value))
    return not isinstance(adapter, Code | Arrays)


def _live_part(value: Any, path: str, claimed: dict[int, Any]) -> tuple[str, Any] | None:
    """A live object in `value` that no stored one goes into, and that could not be rebuilt."""
    todo, seen = [(path, value)], set()
    while todo:
        path, value = todo.pop()
        if id(value) in seen or value is ABSENT:
            continue
        seen.add(id(value))
        if _is_live(value):
            if id(value) not in claimed and not adapter_for(type(value)).rebuilds:
                return path, value
        else:
            below = [*_entries(value).items(), *enumerate(_items(value))]
            todo += [(join(path, key), item) for key, item in below if type(item) not in SCALARS]
    return None
