"""Reading what an `elsewhere` node stands for: the nodes of the rank that held it, with blobs that lead there."""

import math
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from rlstash.errors import StateMismatch
from rlstash.tree import paths
from rlstash.tree.dtypes import raw_dtype
from rlstash.tree.nodes import (
    ArrayNode,
    BytesNode,
    CodeNode,
    ElsewhereNode,
    Encoded,
    Fill,
    MapNode,
    NamedTupleNode,
    Node,
    ObjectArrayNode,
    ObjectNode,
    SequenceNode,
    Structure,
    ValueNode,
    join,
    show,
)

_FLAGS_WITH_OTHERS = "grad", "base", "view", "offset"  # they speak of the other rank's other arrays

Open = Callable[[int], tuple[Any, Fill]]
Borrow = Callable[[Fill, int, int], int]  # gives a blob of so many bytes a number in the reader's own structure


class Fetcher:
    """It opens a rank when it first needs it. Use it inside `distrust`."""

    def __init__(self, ranks: int, open_rank: Open | None, borrow: Borrow) -> None:
        self._ranks = ranks
        self._open_rank = open_rank
        self._borrow = borrow
        self._opened: dict[int, tuple[Structure, dict[str, list[int]]]] = {}
        self._children: dict[int, dict[str, Encoded]] = {}  # by the id of each node on the way to a part
        self._copies: dict[Node, Node] = {}

    def fetch(self, node: ElsewhereNode) -> Node | None:
        """Return None if that rank had nothing there."""
        structure, found = self._holder(node)
        for key in node.part.split("/"):
            parent = structure.read(found)
            if id(parent) not in self._children:
                self._children[id(parent)] = paths.named_children(structure, parent)
            found = self._children[id(parent)].get(key)
        copy = self._copy(structure, found)
        return copy if isinstance(copy, Node) else None

    def _holder(self, node: ElsewhereNode) -> tuple[Structure, Encoded]:
        """A rank's number in the run is that in the job, unless only some ranks wrote the run."""
        what = f"{show(join(node.path, node.part))} was on rank {node.rank}"
        if self._open_rank is None or self._ranks == 1:
            raise StateMismatch(
                f"{what}, but one rank saved this checkpoint alone. Only that rank of a job with as many can read "
                "it. To save all ranks' parts, give every rank the same location and Run(..., ranks=True)"
            )
        for rank in sorted(range(self._ranks), key=lambda each: each != node.rank):
            if rank not in self._opened:
                stored, fill = self._open_rank(rank)
                self._opened[rank] = Structure(stored, fill), stored.get("holders", {})
            structure, holders = self._opened[rank]
            holder, number = holders.get(node.path, (None, 0))
            if holder == node.rank:
                return structure, ["shared", number]
        raise StateMismatch(f"{what}, which did not save it there. Give every rank's state the same keys, in one order")

    def _copy(self, structure: Structure, encoded: Encoded) -> Encoded:
        node = structure.read(encoded)
        if not isinstance(node, Node):
            return node
        if node in self._copies:
            return self._copies[node]
        copy = self._copies[node] = replace(node)
        match copy:
            case ArrayNode():
                size = math.prod(copy.shape) * raw_dtype(copy.dtype).itemsize
                copy.blob = self._borrow(structure.fill, copy.blob, size)
                copy.flags = {name: value for name, value in copy.flags.items() if name not in _FLAGS_WITH_OTHERS}
            case BytesNode():
                copy.blob = self._borrow(structure.fill, copy.blob, copy.length)
            case MapNode():
                copy.keys = [self._copy(structure, key) for key in copy.keys]
                copy.values = [self._copy(structure, value) for value in copy.values]
                copy.attributes = self._copy(structure, copy.attributes)
            case SequenceNode() | NamedTupleNode() | ObjectArrayNode():
                copy.items = [self._copy(structure, item) for item in copy.items]
            case ValueNode():
                copy.simpler = self._copy(structure, copy.simpler)
            case ObjectNode():
                copy.state = self._copy(structure, copy.state)
                copy.extra = self._copy(structure, copy.extra)
                copy.left_out = None
            case CodeNode():
                copy.owner = None
        return copy
