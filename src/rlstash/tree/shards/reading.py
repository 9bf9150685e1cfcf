"""Virtual blobs: numbers by which a sharded array, or a box of any array, is read as if it had a blob of its own."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from rlstash.tree.dtypes import raw_dtype
from rlstash.tree.memory import flat_bytes
from rlstash.tree.nodes import FIRST_VIRTUAL_BLOB, ArrayNode, Fill, ShardedNode, distrust, joined
from rlstash.tree.records.streams import Request
from rlstash.tree.shards import boxes
from rlstash.tree.shards.copying import Copier
from rlstash.tree.shards.fetching import Fetcher
from rlstash.tree.shards.finding import Finder, Holdings, OfRank, Source
from rlstash.tree.spans import Block, block_at, blocks, permuted

_FIRST_CUT = FIRST_VIRTUAL_BLOB + (1 << 40)  # below it, a whole array goes by the number of its shared node


class _Cut(NamedTuple):
    """What a virtual blob holds: a box in C order."""

    box: Block
    itemsize: int
    sources: list[Source]


class Shards:
    """The virtual blobs of one structure. Use all but `fill` inside `distrust`."""

    def __init__(self, stored: Any, fill: Fill, rank: int = 0, ranks: int = 1, of_rank: OfRank | None = None) -> None:
        self._own = Holdings(stored, fill)
        self._finder = Finder(self._own, rank, ranks, of_rank)
        self._names = {FIRST_VIRTUAL_BLOB + number: name for name, number in self._own.numbers.items()}
        self._cuts: dict[int, _Cut] = {}
        self._next_cut = itertools.count(_FIRST_CUT)
        open_rank = None if of_rank is None else lambda other: joined(*of_rank(other), other, ranks, of_rank)
        self.fetcher = Fetcher(ranks, open_rank, self._borrow)

    def as_array(self, number: int) -> ArrayNode:
        """Return the ordinary node that stands for this shared one."""
        blob = FIRST_VIRTUAL_BLOB + number
        node = self._node(blob)
        return ArrayNode("array", blob, node.dtype, node.shape, node.flags)

    def is_sharded(self, blob: int) -> bool:
        return blob in self._names

    def is_virtual(self, blob: int) -> bool:
        return blob in self._names or blob in self._cuts

    def own_blobs(self, blob: int) -> list[int]:
        return [each for _, _, each in self._node(blob).boxes] if self.is_sharded(blob) else []

    def cut(self, blob: int, box: Block) -> int:
        """Return a blob that holds a box of a sharded array. Raise if the checkpoint lacks any of it."""
        return self._add(self._find(blob, box))

    def cut_plain(self, fill: Fill, blob: int, shape: tuple[int, ...], itemsize: int, box: Block) -> int:
        """Return a blob that holds a box of an ordinary one."""
        return self._add(_Cut(box, itemsize, [Source(fill, blob, boxes.whole(shape), box)]))

    def fill(self, requests: list[Request]) -> None:
        """Read blobs of either kind."""
        copier = Copier()
        for request in requests:
            blob, offset, array = request
            if blob in self._names and blob not in self._cuts:
                with distrust():
                    self._cuts[blob] = self._find(blob, boxes.whole(self._node(blob).shape))
            if blob not in self._cuts:
                copier.add_request(self._own.fill, request)
            elif array.nbytes:
                _read(copier, self._cuts[blob], offset, flat_bytes(array))
            else:
                _check_sizes(copier, self._cuts[blob])
        copier.run()

    def _borrow(self, fill: Fill, blob: int, size: int) -> int:
        return self.cut_plain(fill, blob, (size,), 1, boxes.whole([size]))

    def _node(self, blob: int) -> ShardedNode:
        node = self._own.node(self._names[blob])
        if node is None:
            raise ValueError("a sharded array is missing")
        return node

    def _find(self, blob: int, box: Block) -> _Cut:
        node = self._node(blob)
        return _Cut(box, raw_dtype(node.dtype).itemsize, self._finder.cover(self._names[blob], node, box))

    def _add(self, cut: _Cut) -> int:
        blob = next(self._next_cut)
        self._cuts[blob] = cut
        return blob


def _read(copier: Copier, cut: _Cut, offset: int, out: np.ndarray) -> None:
    """An element's bytes count as one more axis, so that any range of bytes is a few boxes."""
    element = slice(0, cut.itemsize)
    corner = [axis.start for axis in (*cut.box, element)]
    shape = *boxes.shape_of(cut.box), cut.itemsize
    if offset + len(out) > boxes.size_of(cut.box) * cut.itemsize:
        with distrust():
            raise ValueError("an array is longer than its blob")
    for block in blocks(shape, offset, offset + len(out)):
        share, out = np.split(out, [boxes.size_of(block)])
        share = share.reshape(boxes.shape_of(block))
        box = block_at([first + axis.start for first, axis in zip(corner, block, strict=True)], share.shape)
        for source in cut.sources:
            if found := boxes.common(box, (*source.wanted, element)):
                stored = *source.stored, element
                axes = None if source.axes is None else [*source.axes, len(source.axes)]
                stored_shape = permuted(boxes.shape_of(stored), axes)
                wanted = permuted(boxes.within(found, stored), axes)
                into = share[boxes.within(found, box)]
                copier.add(source.fill, source.blob, stored_shape, wanted, into.transpose(axes) if axes else into)


def _check_sizes(copier: Copier, cut: _Cut) -> None:
    """To read nothing at a blob's end checks that it is that long."""
    for source in cut.sources:
        size = boxes.size_of(source.stored) * cut.itemsize
        copier.add_request(source.fill, (source.blob, size, np.empty(0, np.uint8)))
