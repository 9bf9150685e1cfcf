"""`Keep(drop=)` in a stored structure: cutting parts out, foreseeing a cut that frees nothing, and meeting a cut.

Blobs and shared nodes keep their numbers, so what stays is not rewritten.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rlstash.errors import DroppedPart
from rlstash.text import quoted
from rlstash.tree import parts
from rlstash.tree.node_graph import NodeGraph, Slot, Vertex, blobs_of
from rlstash.tree.nodes import DroppedNode, Encoded, ObjectNode, Snapshot, distrust, has_tag, join, no_gc

_WORTH_A_WARNING = 1 << 20  # bytes of arrays that a dropped part shares with a kept one
_NUMBERED_TIES = frozenset({"origins", "constants", "settings", "views"})  # each starts with a shared node's number


class Cut(NamedTuple):
    """What is left of a structure."""

    structure: Any
    dropped: list[str]  # the names that matched
    blobs: set[int]  # those that it still needs


def cut(stored: Any, names: Sequence[str]) -> Cut:
    """Put a `dropped` node in the place of each named part. It changes `stored`. What others share stays for them."""
    with distrust(), no_gc():
        found = _slots_to_cut(NodeGraph(stored), names)
        for name, slots in found.items():
            for slot in slots:
                slot.put(["dropped", name])

        graph = NodeGraph(stored)
        kept = set(graph.reached([graph.root]))
        if not found:
            return Cut(stored, [], blobs_of(kept))
        thin = stored | {"version": 2, "dropped": [*stored.get("dropped", ()), *found]}
        for table in stored.keys() & {"shared", "columns"}:
            thin[table] = [each if graph.read(each) in kept else None for each in stored[table]]
        thin["ties"] = _kept_ties(stored.get("ties"), thin["shared"])
        return Cut(thin, list(found), blobs_of(kept))


def _slots_to_cut(graph: NodeGraph, names: Iterable[str]) -> dict[str, list[Slot]]:
    """Return where each part lies, and the left-out parts that only point at it, which nothing but a resume uses."""
    found = {name: slots for name in names if (slots := graph.slots_if_any(name))}
    shared_parts = {
        graph.read(slot.get()): name for name, slots in found.items() for slot in slots if has_tag(slot.get(), "shared")
    }
    if shared_parts:
        objects = [each for each in graph.reached([graph.root]) if isinstance(each, ObjectNode)]
        for pointer in [slot for each in objects for slot in graph.pointers(each)]:
            if name := shared_parts.get(graph.read(pointer.get())):
                found[name].append(pointer)
    return found


def _kept_ties(ties: dict[str, Any] | None, shared: list[Encoded]) -> dict[str, Any] | None:
    if ties is None:
        return None
    numbered = ties.keys() & _NUMBERED_TIES
    return ties | {kind: [tie for tie in ties[kind] if shared[tie[0]] is not None] for kind in numbered}


# A state that is being saved.


def unmatched(snapshot: Snapshot, names: Iterable[str]) -> dict[str, str]:
    """Return a sentence for each name that is no part of the state."""
    graph = NodeGraph(snapshot.structure)
    said = {}
    for name in names:
        try:
            graph.slots(name)
        except parts.MissingPart as error:
            said[name] = f"{name!r} matches nothing, since {error}"
    return said


def still_kept(snapshot: Snapshot, names: Iterable[str]) -> dict[str, str]:
    """Return a sentence for each part whose bytes would stay after the cut, for the sake of another."""
    with no_gc():
        graph = NodeGraph(snapshot.structure)
        found = _slots_to_cut(graph, names)
        if not found:
            return {}
        kept = graph.paths_without({slot for slots in found.values() for slot in slots})
        said = {}
        for name, slots in found.items():
            if other := _also_at(graph, [slot.get() for slot in slots], kept, snapshot):
                said[name] = f"{name!r} shares its data with {other!r}, so its bytes stay. Add {other!r} to drop."
    return said


def _also_at(graph: NodeGraph, part: list[Encoded], kept: dict[Vertex, str], snapshot: Snapshot) -> str | None:
    """Return a kept path that leads to the part itself, or to most of its bytes."""

    def size(vertices: Iterable[Vertex]) -> int:
        return sum(snapshot.blobs[blob].data.nbytes for blob in blobs_of(vertices))

    for vertex in map(graph.read, part):
        if vertex in kept:
            return kept[vertex]
    within = list(graph.reached(part))
    staying = [vertex for vertex in within if vertex in kept]
    if size(staying) <= max(_WORTH_A_WARNING, size(within) // 2):
        return None
    return kept[max(staying, key=lambda vertex: size([vertex]))]


# A checkpoint that is being read.


def check_whole(stored: Any, part: str | None, *, restoring: bool) -> None:
    """Raise if a part that exists has lost anything. A load, unlike a restore, needs only each object's own state."""
    with distrust(), no_gc():
        if not stored.get("dropped"):
            return
        graph = NodeGraph(stored, only_states=not restoring, wiring=False)
        roots = [slot.get() for slot in graph.slots_if_any(part)]
        if lost := _lost(graph, roots):
            raise DroppedPart.of(lost, _advice(graph, part, roots))


def _lost(graph: NodeGraph, roots: list[Encoded]) -> list[str]:
    return list(dict.fromkeys(each.part for each in graph.reached(roots) if isinstance(each, DroppedNode)))


def _advice(graph: NodeGraph, part: str | None, roots: list[Encoded]) -> str:
    path = (part or "").strip("/")
    children = graph.readable_parts_of(roots[0]) if len(roots) == 1 else []
    whole = [join(path, name) for name, slot in children if not _lost(graph, [slot.get()])]
    return f"Read the rest by parts, as in part={whole[0]!r}. These are whole: {quoted(whole)}." if whole else ""
