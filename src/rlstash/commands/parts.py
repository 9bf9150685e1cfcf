"""A state's leaves, gathered into as many parts as there is room for."""

import re
from collections import defaultdict
from itertools import groupby
from typing import NamedTuple

from rlstash import tree
from rlstash.commands.listing import total_bytes

# A key of a path, or one word of a flat name such as "layers.0.weight". The point in a number separates nothing.
_FLAT_NAME = re.compile(r"[A-Za-z_][\w-]*(\.[\w-]+)+|[0-9]+(\.[0-9]+)*(\.[A-Za-z_][\w-]*)(\.[\w-]+)*")
_MOST_NUMBERED = 4  # more items than this, such as an optimizer's, say nothing new in a summary
_FEW_OF_MANY = 5


class Part(NamedTuple):
    """A line of a summary."""

    path: str  # which `--part` takes. Empty for the whole, and for the rest.
    level: int
    entries: list[tree.Entry]
    children: int  # 0 for a leaf
    is_rest: bool = False  # it stands for `children` parts that there was no room for


class _Node:
    """The entries below one path. It goes down to where they first branch."""

    def __init__(self, leaves: list[tuple[list[str], tree.Entry]], depth: int) -> None:
        self.entries = [entry for _, entry in leaves]
        self.is_open = False
        self._below: dict[str, list[tuple[list[str], tree.Entry]]] = {}
        self._children: list[_Node] = []
        words, _ = leaves[0]
        while len(leaves) > 1 and len(self._below) < 2 and depth < max(len(words) for words, _ in leaves):
            self._below = defaultdict(list)
            for leaf in leaves:
                self._below["".join(leaf[0][depth : depth + 1])].append(leaf)
            depth += 1
        self._depth = depth
        self.path = self.entries[0].path if len(leaves) == 1 else "".join(words[: depth - 1])
        self.count = len(self._below)

    def children(self) -> list["_Node"]:
        if not self._children:
            self._children = [_Node(leaves, self._depth) for leaves in self._below.values()]
        return self._children

    def is_a_long_sequence(self) -> bool:
        return self.count > _MOST_NUMBERED and all(word.lstrip("/.").isdigit() for word in self._below)

    def weight(self) -> tuple[int, int]:
        return total_bytes(self.entries), len(self.entries)


def summarise(entries: list[tree.Entry], room: int) -> list[Part]:
    """Return at most `room` parts, each before those inside it. Shallow and large parts are opened first."""
    root = _Node([(_words(entry.path), entry) for entry in entries], 0)
    lines = [Part(root.path, 0, entries, root.count)]
    if root.count >= room:
        return lines + _largest(root.children(), room - 2)
    root.is_open = True
    room -= 1 + root.count
    level = root.children()
    while level:
        wanted = [node for node in level if node.count and not node.is_a_long_sequence()]
        for _, alike in groupby(sorted(wanted, key=_Node.weight, reverse=True), key=_Node.weight):
            nodes = list(alike)  # a network and its target are opened together, or not at all
            cost = sum(node.count for node in nodes)
            if cost <= room:
                room -= cost
                for node in nodes:
                    node.is_open = True
        level = [child for node in level if node.is_open for child in node.children()]
    return lines + _inside(root, 1)


def _inside(node: _Node, level: int) -> list[Part]:
    lines = []
    for child in node.children() if node.is_open else ():
        lines += [Part(child.path, level, child.entries, child.count), *_inside(child, level + 1)]
    return lines


def _largest(nodes: list[_Node], room: int) -> list[Part]:
    """Return the largest in their own order, and a line for the rest. Of many that are alike, a few are enough."""
    weights = {node: node.weight() for node in nodes}
    if len(set(weights.values())) == 1:
        room = min(room, _FEW_OF_MANY)
    chosen = set(sorted(nodes, key=weights.__getitem__, reverse=True)[:room])
    lines = [Part(node.path, 1, node.entries, node.count) for node in nodes if node in chosen]
    rest = [entry for node in nodes if node not in chosen for entry in node.entries]
    return [*lines, Part("", 1, rest, len(nodes) - len(chosen), is_rest=True)]


def _words(path: str) -> list[str]:
    """Split a path so that joining the words gives it back: each but the first starts with its separator."""
    words = []
    for index, key in enumerate(path.split("/")):
        first, *others = key.split(".") if _FLAT_NAME.fullmatch(key) else [key]
        words.append(f"/{first}" if index else first)
        words += [f".{word}" for word in others]
    return words
