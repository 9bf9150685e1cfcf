"""The step of a restore that says which stored bytes go into which piece of a sharded destination."""

from collections.abc import Callable

from rlstash.tree import memory
from rlstash.tree.memory import Window
from rlstash.tree.nodes import Structure
from rlstash.tree.placement import Place
from rlstash.tree.sharded import Piece
from rlstash.tree.shards import boxes
from rlstash.tree.spans import permuted


def locate(places: list[Place], structure: Structure) -> Callable[[], None]:
    """Find all that these allocated places need, or raise. Return the function that fills the pieces."""
    shards = structure.shards
    direct = []
    windows = {}
    for place in places:
        if place.pieces is None:  # it takes the whole array, as any other place does
            place.blob = shards.cut(place.blob, boxes.whole(place.shape))
            continue
        for piece in place.pieces:
            blob = _blob_of(piece, place, structure)
            axes = place.stored_axes
            host = piece.adapter.host(piece.array)
            if host is None:
                windows[Window(piece.array, piece.adapter, axes)] = blob
            elif axes is None and host.flags.c_contiguous:
                direct.append((blob, 0, host))
            else:
                windows[Window(host, axes=axes)] = blob

    def read() -> None:
        shards.fill(direct)
        memory.fill_windows(windows, shards.fill)

    return read


def _blob_of(piece: Piece, place: Place, structure: Structure) -> int:
    if structure.is_sharded(place.blob):
        return structure.shards.cut(place.blob, piece.block)
    shape = permuted(place.shape, place.stored_axes)
    box = permuted(piece.block, place.stored_axes)
    return structure.shards.cut_plain(structure.fill, place.blob, shape, place.dtype.itemsize, box)
