"""The step of a restore that says which stored bytes go into which piece of a sharded destination."""

from collections.abc import Callable

from rlstash.tree import memory
from rlstash.tree.memory import Window
from rlstash.tree.nodes import Structure, show
from rlstash.tree.placement import Place
from rlstash.tree.sharded import Piece
from rlstash.tree.shards import boxes
from rlstash.tree.spans import permuted


def rewire(places: list[Place], earlier: list[Place]) -> list[str]:
    """Make allocated arrays that were saved on the same memory share it again. Name those that were a part of one."""
    own = [place for place in (*earlier, *places) if not place.is_lent]
    sharded = [place for place in own if "local_view" in place.flags]
    bases: dict[object, Place] = {}
    to_place = set(places)
    for place in sorted(sharded, key=lambda place: (place in to_place, not place.is_pinned(), not place.kept)):
        base = bases.setdefault((repr(place.flags["local_view"]), place.shape, place.dtype), place)
        if base is not place and place in to_place and not place.is_pinned():
            _make_alias(place, base)
    groups = {place.flags["local_view"][0]: place for place in sharded}
    notes = []
    for place in own:
        base_or_none = groups.get(place.flags["view"][0]) if "view" in place.flags else None
        if base_or_none and place in to_place and not place.overlapping and not base_or_none.overlapping:
            notes.append(f"{show(place.path)} lay in a shard of {show(base_or_none.path)}, but in the target does not")
    return notes


def _make_alias(place: Place, base: Place) -> None:
    span = base.adapter.span(base.array)
    if span is None or span == place.adapter.span(place.array):
        return
    alias = base.adapter.view_of(base.array, span._replace(address=0), base.dtype, base.shape)
    if alias is not None:
        place.kept = None
        place.adapter = base.adapter
        place.array = alias
        place.covered = True


def locate(places: list[Place], structure: Structure) -> Callable[[], None]:
    """Find all that these allocated places need, or raise. Return the function that fills the pieces."""
    shards = structure.shards
    direct = []
    windows = {}
    for place in places:
        if place.covered:
            continue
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
