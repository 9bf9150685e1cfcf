"""Reading only some pieces of stored arrays as plain data, whether they were stored whole or sharded."""

import functools

import numpy as np

from rlstash.tree import parts, paths
from rlstash.tree.array_adapter import NUMPY
from rlstash.tree.nodes import ArrayNode, Fill, Structure, distrust
from rlstash.tree.placement import Place
from rlstash.tree.sharded import Piece, Sharded
from rlstash.tree.shards import boxes, placing


def load_pieces(stored: object, fill: Fill, layouts: list[tuple[str, Sharded]]) -> list[Sharded | None]:
    """For each part, return the pieces that its layout has, in the stored dtype; or None if it is no plain array."""
    places = {}  # by position
    with distrust():
        structure = Structure(stored, fill)
        children = functools.cache(lambda node: paths.node_children(structure, node))
        for index, (part, layout) in enumerate(layouts):
            node = structure.content(parts.find(structure.root, part, lambda each: children(structure.read(each))))
            if isinstance(node, ArrayNode) and node.shape == layout.shape and "partial" not in node.flags:
                place = places[index] = Place(node, NUMPY, part)
                place.pieces = [_empty_like(piece, place) for piece in layout.filled_pieces()]
        read = placing.locate(list(places.values()), structure)
    read()
    found = {index: Sharded(place.dtype, place.shape, place.pieces or ()) for index, place in places.items()}
    return [found.get(index) for index in range(len(layouts))]


def _empty_like(piece: Piece, place: Place) -> Piece:
    return Piece(piece.start, np.empty(boxes.shape_of(piece.block), place.dtype), NUMPY)
