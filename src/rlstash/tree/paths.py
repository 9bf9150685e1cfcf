"""Paths into a stored structure and into plain data: parts, outlines and flat arrays."""

import math
import reprlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlstash import containers
from rlstash.containers import Children
from rlstash.errors import DroppedPart
from rlstash.tree import parts
from rlstash.tree.dtypes import raw_dtype
from rlstash.tree.nodes import (
    MAX_DEPTH,
    SCALARS,
    ArrayNode,
    BytesNode,
    CodeNode,
    DroppedNode,
    ElsewhereNode,
    Encoded,
    EnumNode,
    Fill,
    MapNode,
    NamedTupleNode,
    Node,
    NumpyScalarNode,
    ObjectArrayNode,
    ReferenceNode,
    SequenceNode,
    Structure,
    ValueNode,
    distrust,
    has_tag,
    join,
    no_gc,
    short_name,
)
from rlstash.tree.values import MUTABLE_VALUES, VALUES

REPEATS = 16  # how often a shared branch is listed: sharing can give a small tree exponentially many paths
# The largest keys that are spelled out in a path.
_KEY_DEPTH = 4
_KEY_ITEMS = 32
_KEY_DIGITS = 256

_WIDTH = 80  # of a value in an outline
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = _SHORT.maxlong = _WIDTH


class Entry(NamedTuple):
    path: str
    kind: str
    shape: tuple[int, ...] | None
    blob: int | None  # equal for one array at several paths
    value: str
    lies_in: Sequence[int] = range(0)  # the blobs that hold its bytes; of a sharded array, this rank's


def _leaves(root: object, children: parts.ChildrenOf, identity: Callable[[Any], int]) -> Iterator[tuple[str, Any]]:
    """Yield (path, value) for each leaf. An empty branch, and one that is not entered again, count as leaves."""
    visits: Counter[int] = Counter()
    todo: list[tuple[str, object, tuple[int, ...]]] = [("", root, ())]
    while todo:
        path, value, above = todo.pop()
        if type(value) in SCALARS:
            yield path, value
            continue
        branch = identity(value)
        enters = branch not in above and visits[branch] < REPEATS and len(above) <= MAX_DEPTH
        below = children(value) if enters else None
        if below:
            visits[branch] += 1
            above = (*above, branch)
            todo += [(join(path, key), child, above) for key, child in reversed(below)]
        else:
            yield path, value


def select(data: object, part: str | None) -> Any:
    """Return a part of plain data."""
    found = parts.find(data, part, containers.children)
    return found.entries if isinstance(found, parts.Group) else found


def leaves(data: object) -> dict[str, Any]:
    """Return the leaves of plain data, by path."""
    flat: dict[str, Any] = {}
    for path, value in _leaves(data, containers.children, id):
        flat[parts.free_name(path, flat)] = value
    return flat


def arrays(data: object) -> dict[str, np.ndarray]:
    """Return the arrays in plain data, by path."""
    flat: dict[str, np.ndarray] = {}
    for path, value in _leaves(data, containers.children, id):
        if isinstance(value, np.ndarray):
            flat[parts.free_name(path, flat)] = value
    return flat


def label(structure: Structure, key: Encoded, depth: int = 0) -> Any:
    """Return a key as it shows in a path: the value itself, if that can be had without blobs or classes."""
    node = structure.read(key)
    if not isinstance(node, Node):
        return node
    match node:
        case SequenceNode(tag="tuple") if depth < _KEY_DEPTH and len(node.items) <= _KEY_ITEMS:
            return tuple(label(structure, item, depth + 1) for item in node.items)
        case NumpyScalarNode():
            return node.value()
        case ValueNode() if depth < _KEY_DEPTH and node.kind not in (*MUTABLE_VALUES, "dtype"):
            return _value_label(node.kind, label(structure, node.simpler, depth))
        case EnumNode():
            return f"{short_name(node.class_name)}.{node.member}"
    return f"<{node.tag}>"


def _value_label(value_type: str, simpler: Any) -> Any:
    if value_type == "int" and len(simpler) > _KEY_DIGITS:
        return simpler
    return VALUES[value_type].make(simpler)


def node_children(structure: Structure, encoded: Encoded) -> Children | None:
    """Like `containers.children`, for a stored node. An object has the children of its state."""
    node = structure.content(encoded)
    if isinstance(node, MapNode):
        return [(label(structure, key), value) for key, value in zip(node.keys, node.values, strict=True)]
    if isinstance(node, NamedTupleNode):
        return list(zip(node.fields, node.items, strict=True))
    if isinstance(node, (SequenceNode, ObjectArrayNode)):
        return list(enumerate(node.items))
    return None


def named_children(structure: Structure, encoded: Encoded) -> dict[str, Encoded]:
    """Return a stored node's children by their keys as text."""
    return {format(key): child for key, child in node_children(structure, encoded) or ()}


class Part(NamedTuple):
    structure: Structure
    node: Encoded
    group: parts.Group | None  # if the part is a group of flat names; `node` is then a dict of them


def open_part(stored: object, fill: Fill, part: str | None) -> Part:
    with distrust():
        structure = Structure(stored, fill)

    def children(node: Encoded) -> Children | None:
        with distrust():
            if isinstance(content := structure.content(node), DroppedNode):
                raise DroppedPart.of([content.part])
            return node_children(structure, node)

    found = parts.find(structure.root, part, children)
    if isinstance(found, parts.Group):
        return Part(structure, MapNode.of(found.entries), found)
    return Part(structure, found, None)


def is_plain_dict(stored: Any) -> bool:
    """Say whether a structure was captured from a dict, and not from an object that loads as one."""
    with distrust():
        return has_tag(stored["root"], "dict")


def outline(stored: object, fill: Fill, part: str | None = None) -> list[Entry]:
    """Return every leaf, without reading any array. Paths start at the part."""
    structure, root, _ = open_part(stored, fill, part)
    with distrust(), no_gc():
        return [_entry(structure, path, node) for path, node in _leaf_nodes(structure, root)]


def array_nodes(structure: Structure) -> dict[str, Encoded]:
    """Return the arrays by their paths, but for any path that is spelt twice."""
    with distrust(), no_gc():
        found = list(_leaf_nodes(structure, structure.root))
        counts = Counter(path for path, _ in found)
        return {path: node for path, node in found if counts[path] == 1 and isinstance(structure.read(node), ArrayNode)}


def _leaf_nodes(structure: Structure, root: Encoded) -> Iterator[tuple[str, Encoded]]:
    return _leaves(root, lambda node: node_children(structure, node), lambda node: id(structure.read(node)))


def _entry(structure: Structure, path: str, encoded: Encoded) -> Entry:
    node = structure.content(encoded)
    if not isinstance(node, Node):
        return Entry(path, type(node).__name__, None, None, _SHORT.repr(node))
    if isinstance(node, ArrayNode):
        size = math.prod(node.shape) * raw_dtype(node.dtype).itemsize
        return Entry(path, _dtype_name(node), node.shape, node.blob, "", structure.real_blobs(node.blob, size))
    if isinstance(node, BytesNode):
        return Entry(path, node.tag, (node.length,), node.blob, "", structure.real_blobs(node.blob, node.length))
    kind, text = _kind_and_text(structure, node)
    return Entry(path, kind, None, None, text)


def _dtype_name(node: ArrayNode) -> str:
    dtype = raw_dtype(node.dtype)
    return str(dtype) if dtype.kind in "SU" or dtype.names else dtype.name


def _kind_and_text(structure: Structure, node: Node) -> tuple[str, str]:
    match node:
        case CodeNode():
            return node.tag, node.type_name
        case ReferenceNode():
            return node.tag, node.location
        case ElsewhereNode():
            return node.tag, f"on rank {node.rank}, which did not save here"
        case DroppedNode():
            return node.tag, "by the run's Keep rule"
        case NumpyScalarNode():
            value = node.value()
            return type(value).__name__, str(value)[:_WIDTH]
        case EnumNode():
            return short_name(node.class_name), label(structure, node)[:_WIDTH]
        case ValueNode():
            return node.kind, _SHORT.repr(label(structure, node))
    return node.tag, "(listed above)" if node_children(structure, node) else "(empty)"
