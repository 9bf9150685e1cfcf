"""The walk that plans plain data, which is all that `load` needs. restore_planner.py adds the rest of a restore."""

import collections
import enum
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlstash.tree import adapters, losses, parts, paths
from rlstash.tree.array_adapter import NUMPY, ArrayAdapter
from rlstash.tree.classes import ClassFinder, look_alike
from rlstash.tree.nodes import (
    FACTORIES,
    MAPS,
    MAX_DEPTH,
    SCALARS,
    SEQUENCES,
    ArrayNode,
    BytesNode,
    CodeNode,
    DroppedNode,
    ElsewhereNode,
    Encoded,
    EnumNode,
    ItemsNode,
    KeptNode,
    MapNode,
    NamedTupleNode,
    Node,
    NumpyScalarNode,
    ObjectArrayNode,
    ObjectNode,
    ReferenceNode,
    SequenceNode,
    Structure,
    UnsavedNode,
    ValueNode,
    distrust,
    has_tag,
    join,
    short_name,
    shortened,
    show,
)
from rlstash.tree.placement import Place
from rlstash.tree.plan import DEFAULT_MODE, Entries, Later, Mode, Plan, as_dict, as_list, as_members, now
from rlstash.tree.records.builder import Builder
from rlstash.tree.records.cells import Cells
from rlstash.tree.registry import data_tag
from rlstash.tree.targets import (
    ABSENT,
    entries_of,
    is_blank,
    is_code,
    items_of,
    live_adapter,
    refill_entries,
    refill_items,
)
from rlstash.tree.values import MUTABLE_VALUES, VALUES

_UNCHECKED_BYTES = 1 << 28  # this much may be allocated on a node's word alone
_NOT_STORED = CodeNode, KeptNode, ReferenceNode, UnsavedNode
_LEAVES = NumpyScalarNode, BytesNode, EnumNode, ValueNode
_SETS = "set", "frozenset"

# Plans a node: (node, the target's value at its place, path, mode). It returns the node's value, or a `Later`.
Method = Callable[[Any, Any, str, Mode], Any]


def load_node(structure: Structure, node: Encoded, as_stored: bool = False) -> Any:
    """Return a node as plain data. With `as_stored`, each array lies in memory as it does in its blob."""
    planner = Planner(structure)
    with distrust():
        result = planner.visit(node, ABSENT, "", DEFAULT_MODE)
        planner.visit_postponed()
        for array_node, place in planner.plan.places.items():
            if as_stored:
                place.flags = array_node.flags
            place.allocate()
    planner.plan.read(structure.fill)
    with distrust():
        planner.plan.run()
        result = now(result)
    return None if result is ABSENT else result


class Planner:
    """Walks the structure and the target side by side. `visit` is the way in.

    Keep the calls from one `visit` to the next few, since it goes `MAX_DEPTH` levels deep before it postpones.
    """

    loading = True  # nothing is rebuilt or compared: objects give way to their state, and arrays are NumPy's
    checked = False  # see `Ownership`
    is_later_round = False  # see left_out.py

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        self.fill = structure.fill
        self.plan = Plan()
        self.classes = ClassFinder()
        self.results: dict[Node, Any] = {}  # set before a node's children are visited, since they may lead back to it
        self.claimed: dict[int, tuple[Any, str]] = {}  # by id: the target's objects that have a node, with their paths
        self.dropped: list[tuple[Any, str, str]] = []  # parts of the target that get none: (value, path, what is there)
        self.postponed: list[tuple[Node, Any, str, Mode]] = []
        self.overdue: Node | None = None  # the postponed node that is being planned, and may wait no longer
        self.depth = 0
        self.records = Builder(self)

    def visit(self, encoded: Encoded, target: Any, path: str, mode: Mode) -> Any:
        """Plan one node. Return its value, or a `Later`."""
        node = self.structure.read(encoded)
        if self.checked:
            target, mode = self.choose_target(node, target, path, mode)
        if type(node) in _NOT_STORED or is_own_code(target):
            return self.keep_own(node, target, path)
        if type(node) is ArrayNode:
            return self.array(node, target, path, mode)
        if not isinstance(node, Node):
            self.drop(target, path, node)
            return node
        if node in self.results:
            return self.alias(node, target, path)
        if self.must_wait(encoded, node, target):
            return self.postpone(node, target, path, mode)
        first_step = len(self.plan.steps)
        self.depth += 1
        result = self.method_for(node, target)(node, target, path, mode)
        self.depth -= 1
        if node in self.plan.postponed_steps:
            self.plan.postponed_steps[node] = slice(first_step, len(self.plan.steps))
        return result

    def must_wait(self, encoded: Encoded, node: Node, target: Any) -> bool:
        return self.depth > MAX_DEPTH and type(node) not in _LEAVES

    def postpone(self, node: Node, target: Any, path: str, mode: Mode) -> Later:
        """Plan the node after all others, unless another place has it too and can plan it."""
        self.postponed.append((node, target, shortened(path), mode))
        self.plan.postponed_steps.setdefault(node, slice(0))
        self.plan.steps.append(node)  # its parent must find it filled
        return Later(lambda: now(self.results[node]))

    def visit_postponed(self) -> None:
        for node, target, path, mode in self.postponed:  # grows as it goes
            self.overdue = node
            self.visit(node, target, path, mode)

    def method_for(self, node: Node, target: Any) -> Method:
        if type(node) is MapNode:
            return self.mapping
        if type(node) in (SequenceNode, NamedTupleNode, ObjectArrayNode):
            return self.sequence
        if type(node) is ElsewhereNode:
            return self.elsewhere
        if type(node) is DroppedNode and self.loading:  # only a load that allows it gets this far
            return lambda *_: None
        return self.live_object if type(node) is ObjectNode else self.leaf

    def elsewhere(self, node: ElsewhereNode, target: Any, path: str, mode: Mode) -> Any:
        fetched = self.structure.fetch(node)
        return ABSENT if fetched is None else self.visit(fetched, target, path, mode)

    # What becomes of the target's own values.

    def claim(self, target: object, cls: type, path: str, mode: Mode) -> bool:
        """Say whether the target's own container is refilled. One that appears twice serves only the first time."""
        if type(target) is not cls or mode.opaque or mode.keep_off or id(target) in self.claimed:
            return False
        self.claimed[id(target)] = target, path
        return True

    def drop(self, target: object, path: str, node: object = ABSENT) -> None:
        """Record that the target's value gives way to `node`, or to nothing."""
        if not is_blank(target):
            self.dropped.append((target, path, "nothing" if node is ABSENT else describe(node)))

    def alias(self, node: Node, target: object, path: str) -> Any:
        """The node was planned at another place, and the target's value here gives way to that one."""
        return self.results[node]

    # A restore overrides that, and these.

    def choose_target(self, node: object, target: Any, path: str, mode: Mode) -> tuple[Any, Mode]:
        return target, mode

    def note_losses(self, find: Callable[[], list[str]], mode: Mode) -> None:
        """`find` describes what the target loses, for a warning."""

    def keep_own(self, node: object, target: Any, path: str) -> Any:
        """Plan code or a reference, neither of which was stored."""
        return node.location if isinstance(node, ReferenceNode) else ABSENT

    def array(self, node: ArrayNode, target: Any, path: str, mode: Mode) -> Any:
        if node not in self.results:
            place = self.add_place(node, NUMPY, path)
            self.results[node] = self.plan.add_step(place.finish)
        return self.results[node]

    def record_class(self, node: ObjectNode) -> type | None:
        """Return the class of which to make such objects by columns, if they may be made so."""
        return dict

    def live_object(self, node: ObjectNode, target: Any, path: str, mode: Mode) -> Any:
        self.results[node] = Later(lambda: now(state))
        state = self.visit(node.state, ABSENT, path, mode)
        return state

    # Leaves.

    def add_place(self, node: ArrayNode, adapter: ArrayAdapter, path: str) -> Place:
        place = self.plan.places[node] = Place(node, adapter, path)
        self.check_size(place.blob, place.nbytes)
        return place

    def check_size(self, blob: int, size: int) -> None:
        """Before much is allocated, read nothing at that offset, which the store refuses if the blob is shorter."""
        if size > _UNCHECKED_BYTES:
            self.fill([(blob, size, np.empty(0, np.uint8))])

    def leaf(self, node: NumpyScalarNode | BytesNode | EnumNode | ValueNode, target: Any, path: str, mode: Mode) -> Any:
        self.drop(target, path, node)
        match node:
            case NumpyScalarNode():
                result = node.value()
            case BytesNode():
                result = self.long_bytes(node)
            case EnumNode():
                result = self.enum_member(node, target, path)
            case ValueNode():
                result = self.value(node, target, path, mode)
        self.results[node] = result
        return result

    def long_bytes(self, node: BytesNode) -> bytes:
        self.check_size(node.blob, node.length)
        raw = np.empty(node.length, np.uint8)
        self.fill([(node.blob, 0, raw)])
        return raw.tobytes()

    def enum_member(self, node: EnumNode, target: object, path: str) -> Any:
        value = self.visit(node.value, ABSENT, path, DEFAULT_MODE)
        if cls := self.classes.enum(node.class_name, target):
            if node.member is not None and node.member in cls.__members__:
                return cls.__members__[node.member]
            if issubclass(cls, enum.Flag) and type(value) is int:
                return cls(value)
        name = f"{node.class_name}.{node.member}"
        self.plan.problem(path, f"stored {name}, which is no imported Enum's member. Import or register it")
        return node.member if value is None else value

    def value(self, node: ValueNode, target: Any, path: str, mode: Mode) -> Any:
        value = VALUES[node.kind].make(load_node(self.structure, node.simpler))
        if node.kind not in MUTABLE_VALUES or getattr(target, "typecode", None) != getattr(value, "typecode", None):
            return value
        if not self.claim(target, type(value), path, mode):
            return value
        self.plan.add_step(functools.partial(target.__setitem__, slice(None), value))
        return target

    # Sequences and sets.

    def sequence(self, node: ItemsNode, target: Any, path: str, mode: Mode) -> Any:
        items: list[Any] = []
        container = self.results[node] = self.container_for(node, items, target, path, mode)
        own_items = self.own_items(node, target, path, mode)
        records = None if type(container) is Later else self.records.items(node, own_items, path, mode)
        if records is not None:
            self.plan.add_step(lambda: refill_items(container, records(), getattr(node, "limit", None)))
            return container
        if SCALARS.issuperset(map(type, node.items)) and SCALARS.issuperset(map(type, own_items)):
            items += node.items
        else:
            for index in range(len(node.items), len(own_items)):
                self.drop(own_items[index], join(path, index))
            labels = node.fields if type(node) is NamedTupleNode else itertools.count()
            padded = itertools.chain(own_items, itertools.repeat(ABSENT))
            for child, label, own in zip(node.items, labels, padded, strict=False):
                if type(child) not in SCALARS or not is_blank(own):
                    child = self.visit(child, own, join(path, label), mode)
                items.append(child)
        return self.put_items(node, container, items)

    def container_for(self, node: ItemsNode, items: list[Any], target: Any, path: str, mode: Mode) -> Any:
        """Return the container to refill, or a `Later` that makes an immutable one of the `items` to come."""
        if isinstance(node, NamedTupleNode):
            cls = self.namedtuple_class(node, target, path)
            return Later(lambda: tuple.__new__(cls, as_list(items)))
        if isinstance(node, ObjectArrayNode):
            return self.object_array(node, target, path, mode)
        if node.tag == "tuple":
            return Later(lambda: tuple(as_list(items)))
        may_hold_objects = self.loading and node.tag in _SETS and not isinstance(node.items, Cells)
        if may_hold_objects and any(map(self.holds_objects, node.items)):
            return []
        if node.tag == "frozenset":
            return Later(lambda: frozenset(as_members(items)))
        return self.mutable_sequence(node, target, path, mode)

    def mutable_sequence(self, node: SequenceNode, target: Any, path: str, mode: Mode) -> Any:
        cls = SEQUENCES[node.tag]
        if target is not ABSENT:
            self.note_losses(lambda: losses.of_sequence(node, target, path), mode)
        if getattr(target, "maxlen", node.limit) == node.limit and self.claim(target, cls, path, mode):
            return target
        return collections.deque(maxlen=node.limit) if cls is collections.deque else cls()

    def object_array(self, node: ObjectArrayNode, target: Any, path: str, mode: Mode) -> np.ndarray:
        if math.prod(node.shape) != len(node.items):
            raise ValueError("an object array's shape does not match its items")
        fits = type(target) is np.ndarray and (target.dtype, target.shape) == (object, node.shape)
        if fits and target.flags.writeable and self.claim(target, np.ndarray, path, mode):
            return np.asarray(target)
        return np.empty(node.shape, object)

    def namedtuple_class(self, node: NamedTupleNode, target: object, path: str) -> Any:
        if len(node.items) != len(node.fields):
            raise ValueError("a namedtuple's fields do not match its items")
        cls = self.classes.namedtuple(node.class_name, node.fields, target)
        if cls is None:
            self.plan.notes.append(f"this process has no namedtuple {node.class_name}, so a look-alike stands in")
        elif list(cls._fields) != node.fields:
            self.plan.problem(path, f"stored a {cls.__name__} with the fields {node.fields}, not {list(cls._fields)}")
        else:
            return cls
        return look_alike(node.class_name, tuple(node.fields))

    def own_items(self, node: ItemsNode, target: object, path: str, mode: Mode) -> list[Any]:
        if target is ABSENT:
            return []
        own = items_of(target)
        if own is None:
            self.drop(target, path, node)
            return []
        if mode.strict and len(own) != len(node.items) and any(hasattr(item, "shape") for item in own):
            self.plan.problem(path, f"stored {len(node.items)} items, but the target has {len(own)}")
        return own

    def put_items(self, node: ItemsNode, container: Any, items: list[Any]) -> Any:
        if type(container) is not Later:
            values = as_members if type(container) is set else as_list
            limit = node.limit if isinstance(node, SequenceNode) else None
            self.plan.add_step(lambda: refill_items(container, values(items), limit))
            return container
        # A live object's hash may depend on the state that it has yet to get.
        if Later in map(type, items) or (node.tag == "frozenset" and any(map(live_adapter, items))):
            self.plan.steps.append(container)
            return container
        made = self.results[node] = container()  # at once, since it may be a key
        return made

    def holds_objects(self, encoded: Encoded) -> bool:
        """Say whether a key or a set's item has parts that `load` would make unhashable."""
        node = self.structure.read(encoded)
        if isinstance(node, (SequenceNode, NamedTupleNode)):
            return node.tag in ("tuple", "frozenset", "namedtuple") and any(map(self.holds_objects, node.items))
        return isinstance(node, (ObjectNode, ArrayNode, CodeNode))

    # Dicts and namespaces.

    def mapping(self, node: MapNode, target: Any, path: str, mode: Mode, cls: type | None = None) -> Any:
        """`cls` is the container to make, if not the stored one."""
        cls = cls or MAPS[node.tag]
        result = self.results[node] = target if self.claim(target, cls, path, mode) else cls()
        factory = self.give_factory(node, result, target, path) if cls is collections.defaultdict else None
        own = entries_of(target)
        if own is None:
            self.drop(target, path, node)
            own = {}
        if cls is collections.OrderedDict and _is_model_state(target):
            mode = mode._replace(strict=True)
            vars(result).update(vars(target))
            node = _wrapped_as(node, list(own))
        entries: Entries = []
        records, unstored = self.records.entries(node, own, path, mode)
        if records is None:
            entries, unstored = self.entries(node, own, path, mode, factory)
        if own:
            entries += self.kept_code(unstored)
            self.note_losses(lambda: losses.of_names(unstored, path), mode)
            if mode.inside:
                self.note_losses(lambda: losses.of_arguments(node, target, path), mode)
        self.plan.add_step(lambda: refill_entries(result, as_dict(entries, now(records))))
        if node.attributes is not None and not self.loading and hasattr(result, "__dict__"):
            own_attributes = getattr(target, "__dict__", {}) if isinstance(target, dict) else {}
            side_mode = mode._replace(strict=False, opaque=True)  # they may be the target's own, which stay as they are
            stored, _ = self.entries(self.structure.read_map(node.attributes), own_attributes, path, side_mode)
            self.plan.add_step(lambda: vars(result).update(as_dict(stored)))
        return result

    def kept_code(self, unstored: dict[Any, Any]) -> Entries:
        return [(key, value) for key, value in unstored.items() if is_code(value)]

    def give_factory(self, node: MapNode, result: Any, target: object, path: str) -> Callable[[], Any] | None:
        """Give a new defaultdict its factory. Return the factory if it is the target's own code."""
        if result is not target:
            result.default_factory = getattr(target, "default_factory", None) or FACTORIES.get(node.factory or "")
            if node.factory and result.default_factory is None:
                lost = f"{show(path)} has lost its default_factory, which is code that the target lacks"
                self.plan.notes.append(lost)
        return result.default_factory if node.factory == "code" else None

    def entries(
        self, node: MapNode, own: Mapping[Any, Any], path: str, mode: Mode, factory: Callable[[], Any] | None = None
    ) -> tuple[Entries, dict[Any, Any]]:
        """Return the planned entries of a stored dict, and those of the target's `own` that it lacks."""
        entries = []
        own_keys = list(own)
        matched = {}  # by the target's key
        for index, (key, child) in enumerate(zip(node.keys, node.values, strict=True)):
            label = own_key = key
            if type(key) not in SCALARS:
                label = paths.label(self.structure, key)
                key, own_key = self.compound_key(key, index, own_keys, join(path, label))
            own_value = matched[own_key] = own.get(own_key, ABSENT)
            if factory and own_value is ABSENT and self.lacks_factory(child):
                own_value = factory()  # only the target's outer defaultdict knows the inner one's factory
            if type(child) not in SCALARS or not is_blank(own_value):
                child = self.visit(child, own_value, join(path, label), mode)
            entries.append((key, child))
        return entries, self.unstored(own, matched, path, mode)

    def compound_key(self, encoded: Encoded, index: int, own_keys: list[Any], path: str) -> tuple[Any, Any]:
        """Plan a key that is no scalar. Return it, and the target's key that it stands for."""
        by_position = self.holds_objects(encoded)
        if by_position and self.loading:
            return f"<key {index}>", ABSENT
        own_key = own_keys[index] if index < len(own_keys) else ABSENT
        if not by_position and (own_key is ABSENT or not data_tag(type(own_key))):
            own_key = ABSENT
        key = self.visit(encoded, own_key, path, DEFAULT_MODE)
        if by_position or type(key) is Later:
            return key, own_key
        return key, key

    def lacks_factory(self, encoded: Encoded) -> bool:
        if not (has_tag(encoded, "defaultdict") or has_tag(encoded, "records")):
            return False
        return getattr(self.structure.read(encoded), "factory", None) == "code"

    def unstored(self, own: Mapping[Any, Any], matched: dict[Any, Any], path: str, mode: Mode) -> dict[Any, Any]:
        if not own:
            return {}
        unstored = {key: value for key, value in own.items() if key not in matched}
        if mode.strict:
            self.plan.compare_keys(matched, own, path)
        else:
            for key, value in unstored.items():
                if not is_blank(value):
                    self.drop(value, join(path, key))
        return unstored


def describe(node: object) -> str:
    """Say what a node holds, as in "an array"."""
    match node:
        case None:
            return "None"
        case ObjectNode():
            name = short_name(node.header.class_name)
        case CodeNode() | UnsavedNode():
            name = node.type_name
        case ValueNode():
            name = node.kind
        case Node():
            name = node.tag
        case _:
            name = type(node).__name__
    article = "an" if name[0] in "aeiouAEIOU" else "a"
    return f"{article} {name}"


def is_own_code(target: object) -> bool:
    return target is not ABSENT and type(target) is not np.ndarray and is_code(target)  # the usual cases come first


def _wrapped_as(node: MapNode, own: list[Any]) -> MapNode:
    """Give a model's stored `state_dict` the target's names, if those differ only in the levels that wrappers add."""
    if len(node.keys) != len(own) or not SCALARS.issuperset(map(type, node.keys)) or set(node.keys) == set(own):
        return node
    by_unwrapped = {parts.unwrapped_name(key): key for key in own}
    keys: list[Any] = [by_unwrapped.get(parts.unwrapped_name(key)) for key in node.keys]
    if set(keys) != set(own):
        return node
    return MapNode.of(dict(zip(keys, node.values, strict=True)))  # without its attributes, which have the old names


def _is_model_state(target: object) -> bool:
    if type(target) is not collections.OrderedDict or not vars(target):
        return False
    return any(framework.is_model_state(target) for framework in adapters.frameworks())
