"""Paths into a stored structure and into plain data: parts, outlines and flat arrays."""

import reprlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rlstash import containers
from rlstash.tree import parts
from rlstash.tree.nodes import MAPS, MAX_DEPTH, SEQUENCES, Reader, distrust, join, raw_dtype, short_name
from rlstash.tree.values import VALUES

Children = containers.Children | None
REPEATS = 16  # how often a shared branch is listed: sharing can give a small tree exponentially many paths


class Entry(NamedTuple):
    path: str
    kind: str
    shape: tuple[int, ...] | None
    blob: int | None
    value: str


def _leaves(root: Any, path: str, children: Callable[[Any], Children], key: Callable[[Any], int]) -> Iterator[Any]:
    """(path, value) for each leaf. An empty branch, and one that is not entered again, count as leaves."""
    visits: Counter[int] = Counter()
    todo: list[tuple[str, Any, tuple[int, ...]]] = [(path, root, ())]
    while todo:
        path, value, above = todo.pop()
        name = key(value)
        below = None if name in above or visits[name] >= REPEATS or len(above) > MAX_DEPTH else children(value)
        if below:
            visits[name] += 1
            above = (*above, name)
            todo += [(join(path, label), item, above) for label, item in reversed(below)]
        else:
            yield path, value


def select(data: Any, part: str | None) -> Any:
    """A part of plain data."""
    found = parts.find(data, part, containers.children)
    return found.entries if isinstance(found, parts.Group) else found


def leaves(data: Any) -> dict[str, Any]:
    """The leaves of plain data, by path."""
    flat: dict[str, Any] = {}
    for path, value in _leaves(data, "", containers.children, id):
        flat[parts.free_name(path, flat)] = value
    return flat


def arrays(data: Any) -> dict[str, np.ndarray]:
    """The arrays in plain data, by path."""
    flat: dict[str, np.ndarray] = {}
    for path, value in _leaves(data, "", containers.children, id):
        if isinstance(value, np.ndarray):
            flat[parts.free_name(path, flat)] = value
    return flat


def content(reader: Reader, node: Any) -> tuple[str, Any]:
    """Like `Reader.resolve`, but an object gives way to its state."""
    for _ in range(MAX_DEPTH):
        tag, node = reader.resolve(node)
        if tag != "object":
            return tag, node
        node = node[2]
    raise ValueError("objects nest too deep")


def label(reader: Reader, node: Any, depth: int = 0) -> Any:
    """A key as it shows in a path: the value itself, if that can be had without blobs or classes."""
    tag, node = reader.resolve(node)
    if tag == "tuple" and depth < 4 and len(node[2]) <= 32:
        return tuple(label(reader, item, depth + 1) for item in node[2])
    if tag == "scalar":
        return numpy_scalar(node)
    if tag == "value" and depth < 4 and node[1] not in ("bytearray", "array", "dtype"):
        simple = label(reader, node[2], depth)
        return simple if node[1] == "int" and len(simple) > 256 else VALUES[node[1]][1](simple)
    if tag == "enum":
        return f"{short_name(node[1])}.{node[2]}"
    return f"<{tag}>" if tag else node


def numpy_scalar(node: Any) -> Any:
    dtype = raw_dtype(node[1])
    return (
        np.frombuffer(node[2], dtype, 1).copy()[0] if dtype.itemsize else dtype.type(b"" if dtype.kind != "U" else "")
    )


def node_children(reader: Reader, node: Any, spell: Callable[[Any], Any] = format) -> Children:
    tag, node = content(reader, node)
    if tag in MAPS or tag == "namedtuple":
        return [(spell(label(reader, key)), value) for key, value in zip(node[3], node[2], strict=True)]
    return (
        list(zip(map(str, range(len(node[2]))), node[2], strict=True)) if tag in SEQUENCES or tag == "objects" else None
    )


def open_part(structure: Any, part: str | None) -> tuple[Reader, Any]:
    """A reader for the structure, and the node at `part`."""

    def children(node: Any) -> Children:
        with distrust():
            return node_children(reader, node, lambda key: key)

    with distrust():
        reader = Reader(structure)
    found = parts.find(reader.root, part, children)
    if isinstance(found, parts.Group):
        return reader, ["dict", None, list(found.entries.values()), list(found.entries)]
    return reader, found


def outline(structure: Any, part: str | None = None) -> list[Entry]:
    """Every leaf, without reading any blob. Paths start at the part."""
    reader, root = open_part(structure, part)
    with distrust():
        leaves = _leaves(root, "", lambda node: node_children(reader, node), lambda node: id(reader.resolve(node)[1]))
        return [_entry(reader, path, node) for path, node in leaves]


def _entry(reader: Reader, path: str, node: Any) -> Entry:
    tag, node = content(reader, node)
    if tag == "array":
        dtype = raw_dtype(node[2])
        return Entry(
            path, dtype.name if dtype.kind not in "SU" and not dtype.names else str(dtype), tuple(node[3]), node[1], ""
        )
    if tag == "bytes":
        return Entry(path, tag, (node[2],), node[1], "")
    if tag in ("code", "reference"):
        return Entry(path, tag, None, None, node[1])
    if tag in ("", "scalar", "value", "enum"):
        value = label(reader, node)
        kind = short_name(node[1]) if tag in ("value", "enum") else type(value).__name__
        text = str(value)[:80] if tag in ("scalar", "enum") else _SHORT.repr(value)
        return Entry(path, kind, None, None, text)
    return Entry(path, tag, None, None, "(listed above)" if node[2] else "(empty)")


_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = _SHORT.maxlong = 80
