"""Finding the stored boxes that cover a box of an array. Another rank's structure is opened only if it must be."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rlstash.errors import DroppedPart, StateMismatch
from rlstash.tree.dtypes import raw_dtype
from rlstash.tree.nodes import Fill, ShardedNode, as_node, show
from rlstash.tree.shards import boxes
from rlstash.tree.spans import Block, block_at, is_permutation, text_of

OfRank = Callable[[int], tuple[Any, Fill]]  # opens a rank's structure, and the reader of its blobs


class Source(NamedTuple):
    """A blob that holds `box.transpose(axes)` in C order, and the part of the box that is wanted."""

    fill: Fill
    blob: int
    stored: Block
    wanted: Block
    axes: list[int] | None = None


class Holdings:
    """The sharded arrays in one rank's structure."""

    def __init__(self, stored: Any, fill: Fill) -> None:
        self.fill = fill
        self.numbers: dict[str, int] = dict(stored.get("sharded", {}))  # of their shared nodes, by name
        self.dropped: list[str] = stored.get("dropped", [])
        self._shared = stored["shared"]
        self._nodes: dict[str, ShardedNode] = {}

    def node(self, name: str) -> ShardedNode | None:
        if name not in self._nodes:
            encoded = self._shared[self.numbers[name]] if name in self.numbers else None
            if encoded is None:  # or it has been dropped
                return None
            self._nodes[name] = _checked(encoded)
        return self._nodes[name]


def _checked(encoded: list[Any]) -> ShardedNode:
    node = as_node(encoded)
    if not isinstance(node, ShardedNode) or min(node.shape, default=0) < 0 or "axes" in node.flags:
        raise ValueError("a sharded array is malformed")
    if "box_axes" in node.flags and not is_permutation(node.flags["box_axes"], len(node.shape)):
        raise ValueError("a sharded array has bad axes")
    for start, shape, blob in node.boxes:
        box = block_at(start, shape)
        if blob < 0 or boxes.common(box, boxes.whole(node.shape)) != box:
            raise ValueError("a box does not lie in its array")
    return node


class Finder:
    """It remembers the ranks that it has opened."""

    def __init__(self, own: Holdings, rank: int, ranks: int, of_rank: OfRank | None) -> None:
        self._own = own
        self._rank = rank
        self._ranks = ranks
        self._of_rank = of_rank
        self._opened = {rank: own}

    def cover(self, name: str, node: ShardedNode, box: Block) -> list[Source]:
        """Return sources that hold each element of the box once."""
        search = _Search(box, self._rank)
        ranks = self._likeliest_first(search)
        while search.missing:
            rank = next(ranks, None)
            if rank is None:
                self._check_not_dropped(name)
                raise StateMismatch(self._why_not_covered(name, search.missing[0]))
            holdings = self._opened[rank]
            other = holdings.node(name)
            if other is not None and _are_one_array(node, other):
                search.take(rank, other, holdings.fill)
        return search.sources

    def _likeliest_first(self, search: "_Search") -> Iterator[int]:
        """Yield those that are open already. Then open one at a time, by what the search has learnt so far."""
        yield from list(self._opened)
        while self._of_rank is not None and len(self._opened) < self._ranks:
            guess = search.likeliest_rank()
            closed = [rank for rank in range(self._ranks) if rank not in self._opened]
            rank = min(closed, key=lambda each: abs(each - guess))
            self._opened[rank] = Holdings(*self._of_rank(rank))
            yield rank

    def _check_not_dropped(self, name: str) -> None:
        """The checkpoint may have lost the array since this rank's structure was read."""
        for holdings in self._opened.values():
            if holdings.dropped and name in holdings.numbers and holdings.node(name) is None:
                raise DroppedPart.of(holdings.dropped)

    def _why_not_covered(self, name: str, missing: Block) -> str:
        if self._of_rank is None:  # it is a live value, as `pool.add` takes
            return (
                f"{show(name)} is sharded, and this process lacks its part {text_of(missing)}. Save it with "
                "Run(..., ranks=True) and pass that location, or gather it on every rank first: in torch with "
                "get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)), and in JAX with "
                "multihost_utils.process_allgather(tree, tiled=True)"
            )
        what = f"{show(name)} is sharded, and its part {text_of(missing)} is not in this checkpoint"
        if self._ranks > 1:
            return f"{what}. No rank saved that at this path. Give every rank's state the same keys, in the same order"
        return (
            f"{what}, which one rank saved alone. Only that rank of a job with the same layout can read it. To save "
            "all ranks' parts, give every rank the same location and Run(..., ranks=True)"
        )


def _are_one_array(node: ShardedNode, other: ShardedNode) -> bool:
    return node.group == other.group and node.shape == other.shape and raw_dtype(node.dtype) == raw_dtype(other.dtype)


class _Search:
    def __init__(self, box: Block, rank: int) -> None:
        self.missing = [box] if boxes.size_of(box) else []
        self.sources: list[Source] = []
        self._last_rank = rank
        self._last_box: Block | None = None

    def take(self, rank: int, node: ShardedNode, fill: Fill) -> None:
        for start, shape, blob in node.boxes:
            stored = block_at(start, shape)
            still_missing = []
            for box in self.missing:
                if (found := boxes.common(box, stored)) is None:
                    still_missing.append(box)
                else:
                    self.sources.append(Source(fill, blob, stored, found, node.flags.get("box_axes")))
                    still_missing += boxes.without(box, found)
            self.missing = still_missing
            self._last_rank = rank
            self._last_box = stored

    def likeliest_rank(self) -> int:
        """Ranks mostly hold boxes of one size in order, so count how many boxes away the first missing element is."""
        if self._last_box is None:
            return self._last_rank
        axes = zip(self.missing[0], self._last_box, strict=True)
        return self._last_rank + sum((want.start - seen.start) // (seen.stop - seen.start) for want, seen in axes)
