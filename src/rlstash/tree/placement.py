"""Putting arrays into a target: into its own memory where that is safe, else into new arrays.

A restore makes a `Place` for each stored array, and calls `choose`, `allocate` and `read`. `load_weights`, which has
its values in memory, calls `put`. A pool's slot, which puts the same values in again and again, keeps a `Swapper`.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from rlstash.tree import memory
from rlstash.tree.adapter import WeightViews
from rlstash.tree.array_adapter import NUMPY, ArrayAdapter, overlaps
from rlstash.tree.dtypes import raw_dtype
from rlstash.tree.memory import Window, flat_bytes
from rlstash.tree.nodes import ArrayNode, Fill, Flags, show
from rlstash.tree.registry import adapter_for
from rlstash.tree.sharded import Piece, Sharded, ShardedAdapter, write_pieces
from rlstash.tree.spans import Span, is_permutation, span_of

COPY_BUDGET = 128 << 20  # for copies that are handed to a `load_state_dict`; past it, its own arrays are filled
_READ_AT_ONCE = 16_384  # arrays; each takes about 1 kB until its batch is done
_ARRAY_OVERHEAD = 300  # bytes, for a framework's own objects


@dataclass(eq=False, slots=True)
class Offer:
    """An array of the target, at a place where a stored one belongs."""

    array: Any
    adapter: ArrayAdapter
    path: str
    pinned: bool  # it must not be replaced
    lent: bool  # it came out of a `state_dict`
    rebinds: bool  # see `Adapter`


class Place:
    """A stored array and its destination."""

    __slots__ = (
        *("blob", "dtype", "shape", "nbytes", "flags", "stored_axes", "adapter"),
        *("path", "offers", "model", "kept", "array", "overlapping", "covered", "is_lent", "pieces"),
    )

    def __init__(self, node: ArrayNode, adapter: ArrayAdapter, path: str) -> None:
        if node.blob < 0 or (node.shape and min(node.shape) < 0):
            raise ValueError(f"bad shape or blob at {show(path)}")
        for name in "axes", "layout":
            if name in node.flags and not is_permutation(node.flags[name], len(node.shape)):
                raise ValueError(f"bad {name} at {show(path)}")
        self.blob = node.blob
        self.dtype = raw_dtype(node.dtype)
        self.shape = node.shape
        self.nbytes = math.prod(node.shape) * self.dtype.itemsize
        self.stored_axes: list[int] | None = node.flags.get("axes")  # the order of the axes in the blob
        self.flags = _in_own_layout(node.flags) if "layout" in node.flags else node.flags
        self.adapter = adapter  # of the destination
        self.path = path
        self.offers: list[Offer] = []
        self.model: Offer | None = None  # one that may not be written to, but shows where the destination belongs
        self.is_lent = True  # it goes only to objects' own methods
        self.kept: Offer | None = None  # the one that is filled in place
        self.array: Any = None  # the destination, once it is allocated
        self.overlapping = False  # another array writes the same bytes
        self.covered = False  # it is a new view of another array, and needs no reading
        self.pieces: list[Piece] | None = None  # of a sharded destination, which shards/placing.py fills

    def target(self) -> Any:
        """Return the target's array that the destination is, or takes after."""
        if self.kept:
            return self.kept.array
        for offer in (*self.offers, self.model):
            if (
                offer is not None
                and offer.adapter.kind == self.adapter.kind
                and offer.adapter.is_sharded == self.adapter.is_sharded
            ):
                return offer.array
        return None

    def take_after(self, model: Offer) -> None:
        self.model = model
        if model.adapter.is_sharded:
            self.adapter = model.adapter

    def is_pinned(self) -> bool:
        return self.kept is not None and self.kept.pinned

    def compare(self, offer: Offer) -> list[str]:
        dtype = offer.adapter.dtype(offer.array)
        shape = offer.adapter.shape(offer.array)
        if shape == self.shape and dtype == self.dtype:
            return []
        return [f"{show(offer.path)}: stored {self.dtype} {self.shape}, but the target has {dtype} {shape}"]

    def allocate(self) -> None:
        if self.kept:
            self.array = self.kept.array
            self.adapter = self.kept.adapter
        else:
            self.array = self.adapter.empty(self.dtype, self.shape, self.flags, self.target())
        if self.adapter.is_sharded or type(self.array) is Sharded:
            self.pieces = _as_sharded(self.adapter, self.array).filled_pieces()

    def host(self, as_stored: bool = False) -> np.ndarray | None:
        """Return the destination as a NumPy array, or None if it is on a device.

        Its axes are in the order that they had in memory when it was saved, or else in that of the blob.
        """
        host = np.asarray(self.array) if isinstance(self.array, np.ndarray) else self.adapter.host(self.array)
        axes = self.stored_axes if as_stored else self.flags.get("axes")
        return host if host is None or axes is None else host.transpose(axes)

    def finish(self, grad: Any = None) -> Any:
        target = self.target()
        try:
            return self.adapter.finish(self.array, self.flags, target, grad)
        except Exception as error:
            is_replaced = any(offer.array is target for offer in self.offers)  # and not one to keep off
            if not (is_replaced and self.adapter.make_room(error, target)):
                raise
        return self.adapter.finish(self.array, self.flags, target, grad)


def _as_sharded(adapter: ArrayAdapter, array: Any) -> Sharded:
    return array if type(array) is Sharded else cast(Sharded, adapter.sharded(array))


def _in_own_layout(stored: Flags) -> Flags:
    """Return the flags of a ring that was stored row by row, with "axes" as the array had them in memory."""
    flags = stored | {"axes": stored["layout"]}
    if flags["axes"] == sorted(flags["axes"]):
        del flags["axes"]
    return flags


def choose(places: list[Place], rings: set[int], copy_budget: float) -> list[str]:
    """Decide which of the target's arrays are filled in place. Return the reasons why the restore cannot be done.

    `rings` has the ids of the target's ring buffers.
    """
    problems: list[str] = []
    offered = [place for place in places if place.offers]
    for place in sorted(offered, key=lambda place: place.nbytes):
        for offer in place.offers:
            if id(offer.array) in rings:
                problems += place.compare(offer)
                offer.pinned = not offer.lent
        copy_budget = _take_an_offer(place, copy_budget)
    for group in overlaps([(place.kept.adapter, place.kept.array, place) for place in offered if place.kept]):
        problems += _untangle(group)
    _release_arrays_with_two_roles(offered)
    return problems


def _take_an_offer(place: Place, copy_budget: float) -> float:
    """Keep the first pinned offer that fits, or else the first of all. Return what is left of the budget."""
    for offer in place.offers:
        if (offer.pinned or not place.kept) and _can_take(place, offer):
            if offer.lent and not offer.pinned and place.nbytes <= copy_budget:
                copy_budget -= place.nbytes
            elif not place.is_pinned():
                place.kept = offer
    return copy_budget


def _can_take(place: Place, offer: Offer) -> bool:
    adapter = offer.adapter
    if adapter.kind != place.adapter.kind or not adapter.writable(offer.array) or place.compare(offer):
        return False
    if adapter.is_sharded:
        return cast(ShardedAdapter, adapter).can_take(offer.array, place.flags)
    needed = offer.pinned or place.nbytes > memory.SMALL or "view" in place.flags
    if offer.rebinds and not needed and getattr(offer.array, "base", None) is None:
        return False
    return _layout_fits(place, offer, needed)


def _layout_fits(place: Place, offer: Offer, needed: bool) -> bool:
    if offer.adapter.contiguous(offer.array) and "axes" not in place.flags:
        return True
    span = offer.adapter.span(offer.array)
    if span is None:
        return True
    axes = place.flags.get("axes", range(len(place.shape)))
    steps = [abs(span.strides[axis]) for axis in axes if place.shape[axis] > 1]
    if 0 in steps or span.size < place.nbytes:
        return False  # broadcast: its elements share memory
    # Sums depend on the order in memory. One with gaps is a view of something else, and must stay one.
    return needed or steps == sorted(steps, reverse=True) or span.size > place.nbytes


def _untangle(group: list[tuple[Span, Place]]) -> list[str]:
    """Of arrays that overlap in the target, keep the main one, and those that overlapped it just so when saved."""
    origins = {place: _origin(span, place) for span, place in group}
    main = max(origins, key=lambda place: (place.is_pinned(), place.nbytes))
    problems = []
    pinned: dict[tuple[int, int], tuple[Place, Offer]] = {}  # the first at each address
    for span, place in group:
        if place.kept and place.kept.pinned:
            twin, twins_offer = pinned.setdefault((span.low, span.high), (place, place.kept))
            if origins[twin] != origins[place]:
                where = show(place.kept.path)
                problems.append(f"{where}: tied to {show(twins_offer.path)} in the target, but not when saved")
        elif origins[place] != origins[main]:
            place.kept = None
        place.overlapping = place is not main
    return problems


def _origin(span: Span, place: Place) -> Hashable:
    """Return a value that is equal for arrays that lie to each other as they did when saved."""
    if view := place.flags.get("view") or place.flags.get("local_view"):
        group, offset, strides = view
        if strides == span.strides:
            return group, span.address - offset
        if place.adapter.is_sharded or "local_view" in place.flags:  # it is cut anew, so only equals stay together
            return group, offset, place.shape, *strides
    return id(place)


def _release_arrays_with_two_roles(places: list[Place]) -> None:
    """A small array that is offered for two stored ones may be a constant that also serves as the first state."""
    arrays = [id(offer.array) for place in places for offer in place.offers]
    if len(set(arrays)) == len(arrays):
        return
    pairs = {(id(offer.array), place) for place in places for offer in place.offers}
    roles = Counter(array_id for array_id, _ in pairs)
    for place in places:
        if place.kept and not place.kept.pinned and place.nbytes <= memory.SMALL and roles[id(place.kept.array)] > 1:
            place.kept = None


def allocate(places: list[Place], earlier: Iterable[Place], rewire: bool) -> list[str]:
    """Give each place its array. One that was saved as a view of another becomes one again.

    Args:
        earlier: places that have their arrays already.
        rewire: also replace arrays of the target that are no such views. Those that cannot be are named in the result.
    """
    bases: dict[int, Place] = {}  # of each group of views, the one that covers the others
    for place in earlier:
        _note_if_base(place, bases)
    notes = []
    views = []
    for place in places:
        if _may_be_view(place):
            views.append(place)
        else:
            place.allocate()
    for place in sorted(views, key=lambda place: (-place.nbytes, not place.is_pinned())):
        if (base := bases.get(place.flags["view"][0])) is None:
            place.allocate()
            _note_if_base(place, bases)
        elif not _allocate_view(place, base, rewire):
            notes.append(f"{show(place.path)} shared its memory with {show(base.path)}, but in the target it does not")
    return notes


def _may_be_view(place: Place) -> bool:
    return "view" in place.flags and not (place.adapter.immutable or place.adapter.is_sharded)


def _saved_span(place: Place) -> Span | None:
    _group, offset, strides = place.flags["view"]
    return span_of(offset, place.shape, strides, place.dtype.itemsize)


def _note_if_base(place: Place, bases: dict[int, Place]) -> None:
    span = _saved_span(place) if _may_be_view(place) else None
    if span and (span.address, span.high) == (0, place.nbytes):
        host = place.host()
        if place.adapter.contiguous(place.array) if host is None else host.flags.c_contiguous:
            bases.setdefault(place.flags["view"][0], place)


def _allocate_view(place: Place, base: Place, rewire: bool) -> bool:
    """Say whether the result is wired as it should be."""
    span = _saved_span(place)
    lies_within = span and span.low >= 0 and span.high <= base.nbytes and place.nbytes <= span.size
    should_be_view = rewire and not (base.is_lent or place.is_lent)
    if not span or not lies_within or (place.kept and (not should_be_view or _is_there(place.kept, span, base))):
        place.allocate()
        return True
    view = None
    if not place.is_pinned():
        view = place.adapter.view_of(base.array, span, place.dtype, place.shape)
        if view is None and (host := base.host()) is not None:
            view = place.adapter.view_of(host, span, place.dtype, place.shape)
    if view is None:
        place.allocate()
        return not should_be_view
    place.kept = None
    place.array = view
    place.covered = True
    return True


def _is_there(kept: Offer, saved: Span, base: Place) -> bool:
    span = kept.adapter.span(kept.array)
    start = base.adapter.address(base.array)
    return span is not None and (span.address - start, span.strides) == (saved.address, saved.strides)


def read(places: list[Place], fill: Fill) -> None:
    """Fill every array: in large batches those that can take their bytes directly, and the rest through windows."""
    batch = []
    windows = {}
    for place in places:
        if not place.nbytes or place.covered or place.pieces is not None:
            continue
        host = place.host(as_stored=True)
        if host is not None and host.flags.c_contiguous and not (place.overlapping and place.kept):
            batch.append((place.blob, 0, host))
            if len(batch) == _READ_AT_ONCE:
                fill(batch)
                batch = []
        else:
            windows[_window(place, host)] = place.blob
    if batch:
        fill(batch)
    memory.fill_windows(windows, fill)


def _window(place: Place, host: np.ndarray | None) -> Window:
    if host is None:
        return Window(place.array, place.adapter, place.stored_axes)
    return Window(host)


def lent_digests(places: list[Place]) -> list[int]:
    """Hash the arrays that are handed back to the `load_state_dict` of the object that owns them."""
    lent = [place for place in places if place.kept and place.kept.lent and not place.kept.pinned]
    if not lent:
        return []
    from xxhash import xxh3_64_intdigest

    on_host = []
    windows = []
    for place in lent:
        if place.pieces is not None:
            windows += [Window(piece.array, piece.adapter) for piece in place.pieces]
        elif (host := place.host()) is None:
            windows.append(_window(place, None))
        elif host.flags.c_contiguous:
            on_host.append(flat_bytes(host))
    on_devices = Window.read_all(step for window in windows for step in window.steps())
    return [xxh3_64_intdigest(data.data) for data in itertools.chain(on_host, on_devices)]


def put(adapter: ArrayAdapter, target: Any, values: np.ndarray, in_place: bool) -> Any:
    """Return `target` filled with `values`, or a new array like it that holds them."""
    if adapter.immutable and adapter.sharded(target) is None:
        return adapter.finish(values, {}, target, None)
    if adapter.immutable:
        sharded = adapter.empty(values.dtype, values.shape, {}, target)
        write_pieces(sharded, values)
        return adapter.finish(sharded, {}, target, None)
    destination = target if in_place else adapter.empty(values.dtype, values.shape, {}, target)
    adapter.write_block(destination, values)
    return destination


class Swapper:
    """Takes copies of a model's weights, and puts such copies back with no look at names or types.

    Attributes:
        can_swap: false if loading this model takes more than a copy.
        layout: equal for models that can take each other's copies.
        size: the bytes that one set of copies takes.
        is_current: a function that tells whether the model still has the same arrays.
    """

    def __init__(self, views: WeightViews) -> None:
        from xxhash import xxh3_128_digest

        self._views = list(views.by_name.values())
        self._adapter = cast(ArrayAdapter, adapter_for(type(self._views[0]))) if self._views else NUMPY
        layout = [(name, self._adapter.shape(view), self._adapter.dtype(view)) for name, view in views.by_name.items()]
        self.can_swap = bool(self._views)
        self.layout = xxh3_128_digest(ascii([self._adapter.kind, layout]).encode())
        self.size = sum(self._adapter.nbytes(view) + _ARRAY_OVERHEAD for view in self._views)
        self.is_current = views.are_current

    def copies(self) -> list[Any]:
        return [self._adapter.host_copy(view) for view in self._views]

    def put(self, copies: list[Any]) -> None:
        self._adapter.write_all(self._views, copies)
