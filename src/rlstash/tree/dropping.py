"""Cutting parts out of a stored structure, for `Keep(drop=)`, and telling a reader that it has met such a cut.

Blobs and shared nodes keep their numbers, so what stays is not rewritten. It works on the stored lists, since it has
to say where a node lies, and put another there.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from rlstash.containers import Children
from rlstash.errors import DroppedPart
from rlstash.text import quoted
from rlstash.tree import parts
from rlstash.tree.memory import fill_from
from rlstash.tree.nodes import MAPS, MAX_DEPTH, SEQUENCES, Snapshot, Structure, distrust, has_tag, join, no_gc
from rlstash.tree.paths import label, named_children
from rlstash.tree.records import columns

_WITH_ITEMS = frozenset({*SEQUENCES, "namedtuple", "objects"})
_WITH_A_BLOB = frozenset({"array", "bytes"})
_LEAVES = frozenset({"bytes", "scalar", "enum", "unsaved", "reference", "dropped"})
# Positions in the stored lists; see nodes.py.
_BLOB = 1
_CHILDREN = 2
_STATE, _EXTRA, _LEFT_OUT = 2, 3, 4
_CHANGED, _WIRING = 1, 3
_KEYS = _FIELDS = _OWNER = 3
_FLAGS = 4

_WORTH_A_WARNING = 1 << 20  # bytes of arrays that a dropped part shares with a kept one

Stored = list[Any]  # a node that is no scalar


class Cut(NamedTuple):
    """What is left of a structure."""

    structure: Any
    dropped: list[str]  # the names that matched
    blobs: set[int]  # those that it still needs


class _Slot(NamedTuple):
    """Where a node lies."""

    nodes: list[Any]
    position: int

    @property
    def node(self) -> Any:
        return self.nodes[self.position]

    @property
    def key(self) -> tuple[int, int]:
        return id(self.nodes), self.position


def cut(stored: Any, names: Sequence[str]) -> Cut:
    """Put a `dropped` node in the place of each named part. It changes `stored`. What others share stays for them."""
    with distrust(), no_gc():
        walker = _Walker(stored)
        found = {name: slots for name in names if (slots := walker.slots_or_none(name))}
        if not found:
            return Cut(stored, [], _blobs(walker.reached([stored["root"]])))
        name_by_node = {id(walker.follow(slot.node)): name for name, slots in found.items() for slot in slots}
        cuts = [(slot, name) for name, slots in found.items() for slot in slots]
        cuts += [(slot, name_by_node[id(walker.follow(slot.node))]) for slot in walker.pointers_at(found.values())]
        for slot, name in cuts:
            slot.nodes[slot.position] = ["dropped", name]

        kept = list(walker.reached([stored["root"]]))
        kept_ids = set(map(id, kept))
        shared = [node if id(node) in kept_ids else None for node in stored["shared"]]
        thin = stored | {"version": 2, "shared": shared, "ties": _kept_ties(stored.get("ties"), shared)}
        if "columns" in stored:
            thin["columns"] = [column if id(column) in kept_ids else None for column in stored["columns"]]
        thin["dropped"] = [*stored.get("dropped", ()), *found]
        return Cut(thin, list(found), _blobs(kept))


def _blobs(nodes: Iterable[Stored]) -> set[int]:
    blobs = set()
    for node in nodes:
        if node[0] in _WITH_A_BLOB:
            blobs.add(node[_BLOB])
        elif node[0] in columns.TAGS:
            blobs.update(columns.read(node).blobs())
    return blobs


def _kept_ties(ties: dict[str, Any] | None, shared: list[Stored | None]) -> dict[str, Any] | None:
    if ties is None:
        return None
    numbered = ties.keys() & {"origins", "constants", "settings", "views"}
    return ties | {kind: [tie for tie in ties[kind] if shared[tie[0]] is not None] for kind in numbered}


def unmatched(snapshot: Snapshot, names: Iterable[str]) -> dict[str, str]:
    """Return a sentence for each name that is no part of a state that is being saved."""
    walker = _Walker(snapshot.structure)
    said = {}
    for name in names:
        try:
            walker.slots(name)
        except parts.MissingPart as error:
            said[name] = f"{name!r} matches nothing, since {error}"
    return said


def still_kept(snapshot: Snapshot, names: Iterable[str]) -> dict[str, str]:
    """Return a sentence for each part whose bytes would stay after the cut, for the sake of another."""
    with no_gc():
        walker = _Walker(snapshot.structure)
        found = {name: slots for name in names if (slots := walker.slots_or_none(name))}
        cuts = {slot.key for slots in (*found.values(), walker.pointers_at(found.values())) for slot in slots}
        kept = walker.paths_without(cuts) if found else {}
        said = {}
        for name, slots in found.items():
            if other := _also_at(walker, slots, kept, snapshot):
                said[name] = f"{name!r} shares its data with {other!r}, so its bytes stay. Add that to drop."
    return said


def _also_at(walker: "_Walker", slots: list[_Slot], kept: dict[int, str], snapshot: Snapshot) -> str | None:
    """Return a kept path that leads to a part itself, or to most of its arrays."""
    for slot in slots:
        if (node := id(walker.follow(slot.node))) in kept:
            return kept[node]
    reached = walker.reached(slot.node for slot in slots)
    arrays = [node for node in reached if node[0] in _WITH_A_BLOB or node[0] in columns.TAGS]

    def size(node: Stored) -> int:
        return sum(snapshot.blobs[blob].data.nbytes for blob in _blobs([node]))

    staying = [node for node in arrays if id(node) in kept]
    if sum(map(size, staying)) <= max(_WORTH_A_WARNING, sum(map(size, arrays)) // 2):
        return None
    return kept[id(max(staying, key=size))]


def check_whole(stored: Any, part: str | None, *, restoring: bool) -> None:
    """Raise if a part that exists has lost anything. A load, unlike a restore, needs only each object's own state."""
    with distrust(), no_gc():
        if not stored.get("dropped"):
            return
        walker = _Walker(stored, only_states=not restoring, wiring=False)
        roots = [slot.node for slot in walker.slots_or_none(part) or ()]
        lost = dict.fromkeys(node[1] for node in walker.reached(roots) if node[0] == "dropped")
        if lost:
            raise DroppedPart.of(list(lost), _advice(walker, part, roots))


def _advice(walker: "_Walker", part: str | None, roots: list[Any]) -> str:
    path = (part or "").strip("/")
    has_parts = len(roots) == 1 and not has_tag(walker.follow(roots[0]), "records")
    children = named_children(walker.structure, roots[0]) if has_parts else {}
    whole = [join(path, name) for name, node in children.items() if not walker.has_lost([node])]
    return f"Read the rest by parts, as in part={whole[0]!r}. These are whole: {quoted(whole)}." if whole else ""


class _Walker:
    """Finds its way in the stored lists, and without recursion.

    Args:
        only_states: pass over what only a restore uses, such as an object's extra.
        wiring: follow the left-out parts that only point at other parts. No restore of a part does.
    """

    def __init__(self, stored: Any, only_states: bool = False, wiring: bool = True) -> None:
        self.structure = Structure(stored, fill_from([]))  # it does not look among records
        self._root = _Slot([stored["root"]], 0)
        self._shared = stored["shared"]
        self._columns = stored.get("columns")
        self._only_states = only_states
        self._wiring = wiring

    def follow(self, node: Any) -> Any:
        return self._shared[node[1]] if has_tag(node, "shared") else node

    def slots(self, part: str | None) -> list[_Slot]:
        """Return where a part lies: in one place, or in several if it is a group of flat names."""
        found = parts.find(self._root, part, self._named_slots)
        return list(found.entries.values()) if isinstance(found, parts.Group) else [found]

    def slots_or_none(self, part: str | None) -> list[_Slot] | None:
        try:
            return self.slots(part)
        except parts.MissingPart:
            return None

    def _named_slots(self, slot: _Slot) -> Children:
        """The children that `part=` knows, and then each object's attributes that its own methods leave out."""
        node = self.follow(slot.node)
        beside: Children = []
        for _ in range(MAX_DEPTH):
            if not has_tag(node, "object"):
                break
            beside += self._items(self.follow(node[_EXTRA])) + self._left_out(node)
            node = self.follow(node[_STATE])
        return self._items(node) + beside

    def _items(self, node: Any) -> Children:
        if type(node) is not list:
            return []
        if node[0] in MAPS:
            names = [label(self.structure, key) for key in node[_KEYS]]
        elif node[0] == "namedtuple":
            names = node[_FIELDS]
        elif node[0] in _WITH_ITEMS:
            names = list(range(len(node[_CHILDREN])))
        else:
            return []
        return [(name, _Slot(node[_CHILDREN], position)) for position, name in enumerate(names)]

    def _left_out(self, node: Stored) -> Children:
        left_out = node[_LEFT_OUT] if len(node) > _LEFT_OUT else None
        return self._items(self.follow(left_out[_CHANGED])) if left_out else []

    def _wiring_of(self, node: Stored) -> list[_Slot]:
        return [slot for name, slot in self._left_out(node) if name in node[_LEFT_OUT][_WIRING]]

    def pointers_at(self, found: Iterable[list[_Slot]]) -> list[_Slot]:
        """Return the left-out parts that only point at these nodes. Nothing but a resume would use them."""
        linked = {id(self.follow(slot.node)) for slots in found for slot in slots if has_tag(slot.node, "shared")}
        if not linked:
            return []
        objects = [node for node in self.reached([self._root.node]) if node[0] == "object"]
        return [slot for node in objects for slot in self._wiring_of(node) if id(self.follow(slot.node)) in linked]

    def has_lost(self, roots: list[Any]) -> bool:
        return any(node[0] == "dropped" for node in self.reached(roots))

    def reached(self, roots: Iterable[Any]) -> Iterator[Stored]:
        """Yield each node that the roots lead to, once."""
        todo = list(roots)
        met: set[int] = set()
        while todo:
            node = self.follow(todo.pop())
            if type(node) is list and id(node) not in met:
                met.add(id(node))
                yield node
                todo += self._inner(node)

    def paths_without(self, cuts: set[tuple[int, int]]) -> dict[int, str]:
        """Return a path for each node that would stay after these cuts, by its id."""
        paths: dict[int, str] = {}
        todo = [("", self._root)]
        for path, slot in todo:  # grows as it goes, so each gets its shortest path
            node = self.follow(slot.node)
            if type(node) is list and slot.key not in cuts and id(node) not in paths:
                paths[id(node)] = path
                todo += [(join(path, name), each) for name, each in self._named_slots(slot) if type(each.node) is list]
                if node[0] in ("code", "records") or node[0] in columns.TAGS:
                    todo += [(path, _Slot([inner], 0)) for inner in self._inner(node)]
        return paths

    def _inner(self, node: Stored) -> list[Any]:
        """Return all the nodes that lie directly in a node."""
        tag = node[0]
        if tag in _LEAVES:
            return []
        if tag in _WITH_ITEMS:
            return list(node[_CHILDREN])
        if tag in MAPS:
            return [*node[_CHILDREN], *node[_KEYS], *([] if self._only_states else node[_KEYS + 1 :])]
        if tag == "value":
            return [node[_CHILDREN]]
        if tag == "records":
            return [self._columns[number] for number in node[_CHILDREN]]
        if tag in columns.TAGS:
            column = columns.read(node)
            return [*(self._columns[number] for number in column.children()), *column.nodes()]
        return self._inner_of_live(node)

    def _inner_of_live(self, node: Stored) -> list[Any]:
        tag = node[0]
        if self._only_states:
            return [node[_STATE]] if tag == "object" else []
        if tag == "object":
            return self._inner_of_object(node)
        if tag == "left out":
            return [node[_CHANGED]]
        if tag == "array":
            return [node[_FLAGS].get("grad"), node[_FLAGS].get("base")]
        if tag == "code":
            return node[_OWNER : _OWNER + 1]
        raise ValueError(f"a node has the unknown tag {tag!r}")

    def _inner_of_object(self, node: Stored) -> list[Any]:
        if self._wiring:
            return node[_STATE:]
        pointers = {slot.key for slot in self._wiring_of(node)}
        left_out = [slot.node for _, slot in self._left_out(node) if slot.key not in pointers]
        return [node[_STATE], node[_EXTRA], *left_out]
