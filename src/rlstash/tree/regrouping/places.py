"""One rank's stored state as a graph of places, each with a digest and the target's value there. It reads no blob."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64

from rlstash.containers import Children
from rlstash.tree import adapters
from rlstash.tree.node_graph import NodeGraph, Slot, Vertex, blobs_of
from rlstash.tree.nodes import (
    MAX_DEPTH,
    ArrayNode,
    BytesNode,
    CodeNode,
    Encoded,
    LeftOutNode,
    MapNode,
    ObjectNode,
    RecordsNode,
    SequenceNode,
    ShardedNode,
    UnsavedNode,
    join,
)
from rlstash.tree.records.columns import Column
from rlstash.tree.targets import ABSENT, children_of, live_adapter

BlobDigest = Callable[[int], bytes]  # equal for blobs with equal bytes


class Place:
    """A stored node, or a scalar in its slot.

    Attributes:
        key: names it on every rank. It is its shortest path, with a `~` before what lies beside an object's state.
        links: to what lies directly in it. A model's weights, an optimizer and a list of scalars are not opened.
        inner: those of the linked places whose shortest paths lead through this one.
        closed: the nodes in it that no link leads to.
        array: its node, if it is an array or an object whose whole state is one, such as a variable of flax.
    """

    def __init__(self, holder: "Place | None", name: str, key: str, encoded: Encoded, node: Vertex | None) -> None:
        self.holder = holder
        self.name = name
        self.key = key
        self.path: str = join(holder.path, name) if holder else ""
        self.encoded = encoded
        self.node = node
        self.links: list[Link] = []
        self.inner: list[Place] = []
        self.closed: list[Encoded] = []
        self.array = node if isinstance(node, ArrayNode | ShardedNode) else None
        self.target: Any = ABSENT

    def target_array(self) -> Any:
        """Return what the target has in the place of `array`."""
        return self.target if self.array is self.node else _live_state(self.target)[0]

    def is_as_built(self) -> bool:
        """Say whether it is a scalar that the target has too."""
        return self.node is None and type(self.target) is type(self.encoded) and self.target == self.encoded

    def below(self) -> Iterator["Place"]:
        todo = list(self.inner)
        for place in todo:  # grows as it goes
            yield place
            todo += place.inner


class Link(NamedTuple):
    holder: Place
    name: str
    slot: Slot
    place: Place
    is_in_state: bool  # and not in an object's extra or its left-out parts

    @property
    def path(self) -> str:
        return join(self.holder.path, self.name)


class Places:
    """Make it, and ask for its digests, inside `distrust`.

    Attributes:
        all: the root first, and each place after its holder.
        layout: that of the fresh state of the script that saved it, if it is known. See `FreshState`.
    """

    def __init__(self, structure: Any) -> None:
        self.structure = structure
        self.graph = NodeGraph(structure)
        self.root = Place(None, "", "", self.graph.root, self.graph.read(self.graph.root))
        self.all = [self.root]
        self._by_node = {self.root.node: self.root}
        ties = structure.get("ties") or {}
        self.layout: bytes | None = ties.get("layout")
        # Of the script's settings, a resume restores only those that training changed.
        settings = ties.get("settings", ())
        self.changed_settings = {self.graph.read(["shared", number]): keys for number, keys in settings}
        self._with_parts_elsewhere = {
            self.graph.read(["shared", number]) for _, number in structure.get("holders", {}).values()
        }
        for place in self.all:  # grows as it goes
            self._open(place)

    def _open(self, place: Place) -> None:
        node = place.node
        if node is None:
            return
        in_state = self.graph.readable_parts_of(place.encoded)
        beside = self.graph.parts_of(place.encoded)[len(in_state) :]
        if node in self.changed_settings:
            in_state = [(name, slot) for name, slot in in_state if name in self.changed_settings[node]]
            beside = []
        elif isinstance(node, ObjectNode):
            adapter = adapters.for_kind(node.header.kind)
            if adapter.is_model or adapter.wiring or not in_state:
                place.closed = [] if node in self._with_parts_elsewhere else [node.state]  # each rank gets any part
                in_state = []
            if isinstance(state := self.graph.read(node.state), ArrayNode | ShardedNode):
                place.array = state
        elif _is_leaf(node, in_state):
            place.closed = [place.encoded]
            in_state = []
        for name, slot in in_state:
            self._link(place, format(name), slot, is_in_state=True)
        for name, slot in beside:
            self._link(place, format(name), slot, is_in_state=False)

    def _link(self, holder: Place, name: str, slot: Slot, is_in_state: bool) -> None:
        node = self.graph.read(slot.get())
        place = None if node is None else self._by_node.get(node)
        if place is None:
            key = join(holder.key, name if is_in_state else f"~{name}")
            place = self._by_node[node] = Place(holder, name, key, slot.get(), node)
            self.all.append(place)
            holder.inner.append(place)
        holder.links.append(Link(holder, name, slot, place, is_in_state))

    def find_targets(self, target: Any) -> None:
        self.root.target = target
        for place in self.all:
            if place.links:
                state, beside = _live_state(place.target)
                in_state = {format(name): part for name, part in children_of(state) or ()}
                for link in place.links:
                    if link.place.target is ABSENT:
                        link.place.target = (in_state if link.is_in_state else beside).get(link.name, ABSENT)

    def digests(self, of_blob: BlobDigest) -> dict[str, bytes]:
        """Return by key a digest of each place, less what its links lead to. All pieces of an array count as equal."""
        found = {}
        for place in self.all:
            hasher = xxh3_64()
            if place.node is None:
                hasher.update(msgspec.msgpack.encode(place.encoded))
            else:
                linked = sorted(link.place.key for link in place.links)
                hasher.update(msgspec.msgpack.encode([_label(place.node), linked]))
            for encoded in place.closed:
                hasher.update(msgspec.msgpack.encode(_without_nodes([encoded])))
            for node in self.graph.reached(place.closed):
                hasher.update(msgspec.msgpack.encode(_described(node)))
                for blob in () if isinstance(node, ShardedNode) else sorted(blobs_of([node])):
                    hasher.update(of_blob(blob))
            found[place.key] = hasher.digest()
        return found


def outermost(paths: list[str]) -> list[str]:
    holders = set(paths)
    return [path for path in paths if not lies_in(path, holders)]


def lies_in(path: str, holders: Collection[str]) -> bool:
    return any(path[:index] in holders for index, letter in enumerate(path) if letter == "/")


def _is_leaf(node: Vertex, parts: Children) -> bool:
    if isinstance(node, SequenceNode):
        return node.tag in ("set", "frozenset") or all(type(item) is not list for item in node.items)
    return not parts


def _label(node: Vertex) -> str:
    if isinstance(node, ObjectNode):
        return node.header.class_name
    return type(node).__name__


def _described(node: Vertex) -> object:
    """Return what a node says by itself, without the numbers of blobs, columns and devices, which differ by rank."""
    match node:
        case ArrayNode() | ShardedNode():
            return node.dtype, node.shape
        case BytesNode() | RecordsNode() | LeftOutNode() | UnsavedNode():
            return node.tag
        case CodeNode():
            return node.name
        case Column():
            return type(node).__name__, node.count, _without_nodes(node.nodes())
        case ObjectNode():
            return node.header.class_name, _without_nodes([node.state])
        case MapNode():
            return _without_nodes(node.keys), _without_nodes(node.values)
        case SequenceNode(tag="set" | "frozenset"):  # their order differs from process to process
            return sorted(_without_nodes(node.items), key=repr)
    fields = msgspec.structs.astuple(node)
    return [_without_nodes(field) if type(field) is list else field for field in fields]


def _without_nodes(items: list[Encoded]) -> list[Encoded]:
    return [[] if type(item) is list else item for item in items]


def _live_state(value: Any) -> tuple[Any, dict[str, Any]]:
    """Return a value's state, and by name the parts beside it."""
    beside: dict[str, Any] = {}
    for _ in range(MAX_DEPTH):
        adapter = live_adapter(value)
        if adapter is None:
            break
        try:
            beside |= (adapter.extra(value) or {}) | (adapter.left_out(value) or {})
            value = ABSENT if adapter.is_model or adapter.wiring else adapter.get(value)
        except Exception:  # the restore says so, if it needs that object
            return ABSENT, beside
    return value, beside
