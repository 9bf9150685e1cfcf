"""A stored structure as a graph: where a part lies, and what each node needs.

Unlike `Structure.read`, it reads no blob, so records stay columns, and it can put another node in a part's place.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, TypeAlias

from rlstash.containers import Children
from rlstash.tree import parts
from rlstash.tree.memory import fill_from
from rlstash.tree.nodes import (
    MAX_DEPTH,
    ArrayNode,
    BytesNode,
    CodeNode,
    DroppedNode,
    ElsewhereNode,
    Encoded,
    EnumNode,
    LeftOutNode,
    MapNode,
    NamedTupleNode,
    Node,
    NumpyScalarNode,
    ObjectArrayNode,
    ObjectNode,
    RecordsNode,
    ReferenceNode,
    SequenceNode,
    ShardedNode,
    Structure,
    UnsavedNode,
    ValueNode,
    as_node,
    has_tag,
    join,
)
from rlstash.tree.paths import label
from rlstash.tree.records import columns
from rlstash.tree.records.columns import Column

Vertex: TypeAlias = Node | Column  # both compare by identity

_CHILDREN = 2  # where every stored container has its items or values
_CONTAINERS = MapNode, NamedTupleNode, SequenceNode, ObjectArrayNode
_LEAVES = BytesNode, NumpyScalarNode, EnumNode, UnsavedNode, ReferenceNode, DroppedNode, ElsewhereNode


class Slot:
    """A place in a stored list. Two are equal if they are the same place."""

    def __init__(self, items: list[Encoded], position: int) -> None:
        self._items = items
        self._position = position

    def get(self) -> Encoded:
        return self._items[self._position]

    def put(self, encoded: Encoded) -> None:
        self._items[self._position] = encoded

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slot) and self._items is other._items and self._position == other._position

    def __hash__(self) -> int:
        return hash((id(self._items), self._position))


class NodeGraph:
    """It remembers what it has read, so make a new one after a `Slot.put`. Nothing here recurses.

    Args:
        only_states: pass over what only a restore uses, such as an object's extra.
        wiring: follow the left-out parts that only point at other parts. No restore of a part does.
    """

    def __init__(self, stored: Any, only_states: bool = False, wiring: bool = True) -> None:
        self.root: Encoded = stored["root"]
        self._shared = stored["shared"]
        self._columns = stored.get("columns")
        self._only_states = only_states
        self._wiring = wiring
        self._structure = Structure(stored, fill_from([]))  # for the keys' labels
        self._vertices: dict[int, Vertex] = {}  # by the id of the stored list

    def read(self, encoded: Encoded) -> Vertex | None:
        """Return None for a scalar."""
        stored = self._follow(encoded)
        if type(stored) is not list:
            return None
        if id(stored) not in self._vertices:
            self._vertices[id(stored)] = columns.read(stored) if stored[0] in columns.TAGS else as_node(stored)
        return self._vertices[id(stored)]

    def _follow(self, encoded: Any) -> Any:
        return self._shared[encoded[1]] if has_tag(encoded, "shared") else encoded

    # Where parts lie.

    def slots(self, part: str | None) -> list[Slot]:
        """Return where a part lies: in one place, or in several if it is a group of flat names."""
        found = parts.find(Slot([self.root], 0), part, lambda slot: self.parts_of(slot.get()))
        return list(found.entries.values()) if isinstance(found, parts.Group) else [found]

    def slots_if_any(self, part: str | None) -> list[Slot]:
        try:
            return self.slots(part)
        except parts.MissingPart:
            return []

    def parts_of(self, encoded: Encoded) -> Children:
        """Return the slots that `part=` knows, and then each object's attributes that its own methods leave out."""
        found = self.readable_parts_of(encoded)
        for node in self._objects_at(encoded):
            found += self._items(node.extra) + self._left_out(node)
        return found

    def readable_parts_of(self, encoded: Encoded) -> Children:
        """Return the slots that `part=` knows."""
        objects = self._objects_at(encoded)
        return self._items(objects[-1].state if objects else encoded)

    def _objects_at(self, encoded: Encoded) -> list[ObjectNode]:
        """Return the object that lies there, the one that is its state, and so on."""
        objects: list[ObjectNode] = []
        while isinstance(node := self.read(encoded), ObjectNode) and len(objects) < MAX_DEPTH:
            objects.append(node)
            encoded = node.state
        return objects

    def _items(self, encoded: Encoded) -> Children:
        names: Iterable[object]
        match self.read(encoded):
            case MapNode(keys=keys):
                names = [label(self._structure, key) for key in keys]
            case NamedTupleNode(fields=fields):
                names = fields
            case SequenceNode(items=items) | ObjectArrayNode(items=items):
                names = range(len(items))
            case _:
                return []
        children = self._follow(encoded)[_CHILDREN]
        return [(name, Slot(children, position)) for position, name in enumerate(names)]

    def _left_out(self, node: ObjectNode) -> Children:
        left_out = self.read(node.left_out)
        return self._items(left_out.changed) if isinstance(left_out, LeftOutNode) else []

    def pointers(self, node: ObjectNode) -> list[Slot]:
        """Return an object's left-out parts that only point at other parts."""
        left_out = self.read(node.left_out)
        wiring = left_out.wiring if isinstance(left_out, LeftOutNode) else []
        return [slot for name, slot in self._left_out(node) if name in wiring]

    # What nodes need.

    def reached(self, roots: Iterable[Encoded]) -> Iterator[Vertex]:
        """Yield all that the roots lead to, each once."""
        todo = list(roots)
        met: set[Vertex] = set()
        while todo:
            vertex = self.read(todo.pop())
            if vertex is not None and vertex not in met:
                met.add(vertex)
                yield vertex
                todo += _without_scalars(self._inner(vertex))

    def paths_without(self, cuts: Collection[Slot]) -> dict[Vertex, str]:
        """Return the shortest path to all that would stay, if these slots were emptied."""
        paths: dict[Vertex, str] = {}
        todo = [("", self.root)]
        for path, encoded in todo:  # grows as it goes
            vertex = self.read(encoded)
            if vertex is None or vertex in paths:
                continue
            paths[vertex] = path
            for name, slot in self.parts_of(encoded):
                if type(slot.get()) is list and slot not in cuts:
                    todo.append((join(path, name), slot.get()))
            if not isinstance(vertex, _CONTAINERS):  # what it needs has no name of its own
                todo += [(path, inner) for inner in _without_scalars(self._inner(vertex))]
        return paths

    def _inner(self, vertex: Vertex) -> list[Encoded]:
        """Return all that lies directly in it."""
        match vertex:
            case SequenceNode() | NamedTupleNode() | ObjectArrayNode():
                return vertex.items
            case MapNode():
                return [*vertex.values, *vertex.keys, None if self._only_states else vertex.attributes]
            case ValueNode():
                return [vertex.simpler]
            case RecordsNode():
                return [self._columns[number] for number in vertex.columns]
            case Column():
                return [*(self._columns[number] for number in vertex.children()), *vertex.nodes()]
            case ObjectNode():
                return self._inner_of_object(vertex)
        return [] if self._only_states else _needed_by_a_restore(vertex)

    def _inner_of_object(self, node: ObjectNode) -> list[Encoded]:
        if self._only_states:
            return [node.state]
        if self._wiring:
            return [node.state, node.extra, node.left_out]
        pointers = self.pointers(node)
        left_out = [slot.get() for _, slot in self._left_out(node) if slot not in pointers]
        return [node.state, node.extra, *left_out]


def _needed_by_a_restore(node: Node) -> list[Encoded]:
    match node:
        case LeftOutNode():
            return [node.changed]
        case ArrayNode() | ShardedNode():
            return [node.flags.get("grad"), node.flags.get("base")]
        case CodeNode():
            return [node.owner]
    if isinstance(node, _LEAVES):
        return []
    raise ValueError(f"a node has the unknown tag {node.tag!r}")  # or a cut would free what it needs


def _without_scalars(nodes: list[Encoded]) -> list[Encoded]:
    return [each for each in nodes if type(each) is list]


def blobs_of(vertices: Iterable[Vertex]) -> set[int]:
    blobs = set()
    for vertex in vertices:
        if isinstance(vertex, ArrayNode | BytesNode):
            blobs.add(vertex.blob)
        elif isinstance(vertex, ShardedNode):
            blobs.update(blob for _, _, blob in vertex.boxes)
        elif isinstance(vertex, Column):
            blobs.update(vertex.blobs())
    return blobs
