"""Where each stored array goes: into the target's own memory where that is safe, else into a new array."""

import math
import operator
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlstash.tree import memory
from rlstash.tree.memory import NUMPY, Arrays, Span, Window
from rlstash.tree.nodes import Fill, raw_dtype, show

COPY_BUDGET = 128 << 20  # for copies that are handed to a `load_state_dict`; past it, its own arrays are filled


@dataclass(eq=False, slots=True)
class Offer:
    """An array of the target, at a place where a stored one belongs."""

    array: Any
    arrays: Arrays
    path: str
    pinned: bool  # it must not be replaced
    lent: bool  # it came out of a `state_dict`
    rebinds: bool


@dataclass(eq=False, slots=True)
class Place:
    """A stored array and its destination."""

    blob: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    nbytes: int
    flags: dict[str, Any]
    arrays: Arrays
    path: str
    offers: list[Offer] = field(default_factory=list)
    kept: Offer | None = None
    array: Any = None
    overlapping: bool = False  # another array writes the same bytes
    covered: bool = False  # it is a new view of another array, and needs no reading

    @classmethod
    def of(cls, node: Any, arrays: Arrays, path: str) -> "Place":
        _, blob, code, shape, flags = node
        if blob < 0 or min(map(operator.index, shape), default=0) < 0:
            raise ValueError(f"bad shape or blob at {show(path)}")
        if "axes" in flags and (sorted(axes := flags["axes"]) != list(range(len(shape))) or {*map(type, axes)} - {int}):
            raise ValueError(f"bad axes at {show(path)}")
        dtype = raw_dtype(code)
        return cls(blob, dtype, tuple(shape), math.prod(shape) * dtype.itemsize, flags, arrays, path)

    @property
    def target(self) -> Any:
        offer = self.kept or next((offer for offer in self.offers if offer.arrays.kind == self.arrays.kind), None)
        return offer.array if offer else None

    def compare(self, offer: Offer) -> list[str]:
        dtype, shape = offer.arrays.dtype(offer.array), offer.arrays.shape(offer.array)
        if shape == self.shape and dtype == self.dtype:
            return []
        return [f"{show(offer.path)}: stored {self.dtype} {self.shape}, but the target has {dtype} {shape}"]

    def allocate(self) -> None:
        self.array = (
            self.kept.array if self.kept else self.arrays.empty(self.dtype, self.shape, self.flags, self.target)
        )

    def host(self) -> Any:
        """The destination as a NumPy array whose C order is the blob's, or None if it is on a device."""
        host = (NUMPY if isinstance(self.array, np.ndarray) else self.arrays).host(self.array)
        return host.transpose(self.flags["axes"]) if host is not None and "axes" in self.flags else host

    def finish(self, grad: Any) -> Any:
        return self.arrays.finish(self.array, self.flags, self.target, grad)


def choose(places: list[Place], rings: set[int], copy_budget: float) -> list[str]:
    """Decide which of the target's arrays are filled in place. Returns the reasons why the restore cannot be done."""
    problems: list[str] = []
    for place in sorted(places, key=lambda place: place.nbytes):
        for offer in place.offers:
            if id(offer.array) in rings:
                problems += place.compare(offer)
                offer.pinned = not offer.lent
        for offer in place.offers:
            if (offer.pinned or not place.kept) and _can_take(place, offer):
                if offer.lent and not offer.pinned and place.nbytes <= copy_budget:
                    copy_budget -= place.nbytes
                elif not (place.kept and place.kept.pinned):
                    place.kept = offer
    for group in memory.overlaps([(place.kept.arrays, place.kept.array, place) for place in places if place.kept]):
        problems += _untangle(group)
    pairs = {(id(offer.array), place) for place in places for offer in place.offers}
    roles = Counter(key for key, _ in pairs)
    for place in places:
        if place.kept and not place.kept.pinned and place.nbytes <= memory.SMALL and roles[id(place.kept.array)] > 1:
            place.kept = None  # one array in two roles, such as a constant that also serves as the first state
    return problems


def _can_take(place: Place, offer: Offer) -> bool:
    arrays, array = offer.arrays, offer.array
    if arrays.kind != place.arrays.kind or not arrays.writable(array) or place.compare(offer):
        return False
    needed = offer.pinned or place.nbytes > memory.SMALL or "view" in place.flags
    if offer.rebinds and not needed and getattr(array, "base", None) is None:
        return False
    if arrays.contiguous(array) and "axes" not in place.flags:
        return True
    span = arrays.span(array)
    if span is None:
        return True
    axes = place.flags.get("axes", range(len(place.shape)))
    steps = [abs(span.strides[axis]) for axis in axes if place.shape[axis] > 1]
    if 0 in steps or span.high - span.low < place.nbytes:
        return False  # broadcast: its elements share memory
    # Sums depend on the order in memory. One with gaps is a view of something else, and must stay one.
    return needed or steps == sorted(steps, reverse=True) or span.high - span.low > place.nbytes


def _untangle(group: list[tuple[Span, Place]]) -> list[str]:
    """Of arrays that overlap in the target, keep the main one, and those that overlapped it just so when saved."""

    def origin(span: Span, place: Place) -> Any:
        view = place.flags.get("view")
        return (view[0], span.address - view[1]) if view and view[2] == span.strides else id(place)

    main = max(group, key=lambda item: (item[1].kept and item[1].kept.pinned, item[1].nbytes))
    problems = []
    pinned: dict[tuple[int, int], tuple[Span, Place]] = {}
    for span, place in group:
        if place.kept and place.kept.pinned:
            other = pinned.setdefault((span.low, span.high), (span, place))
            if origin(*other) != origin(span, place):
                problems.append(
                    f"{show(place.kept.path)}: tied to {show(other[1].path)} in the target, but not when saved"
                )
        elif origin(span, place) != origin(*main):
            place.kept = None
        place.overlapping = place is not main[1]
    return problems


def allocate(places: list[Place]) -> None:
    """Give each place its array. A new NumPy array that was saved as a view of another becomes one again."""
    bases: dict[Any, np.ndarray] = {}
    for place in sorted(places, key=lambda place: -place.nbytes):
        group, offset, strides = place.flags.get("view") or (None, 0, ())
        span = None if group is None else memory.span(offset, place.shape, strides, place.dtype.itemsize)
        if span and group in bases and not place.kept and place.arrays.kind == "numpy":
            place.covered = span.low >= 0 and place.nbytes <= span.high - span.low and span.high <= len(bases[group])
        if place.covered:
            place.array = np.ndarray(place.shape, place.dtype, bases[group], offset, strides)
            continue
        place.allocate()
        if span and (offset, span.high) == (0, place.nbytes) and place.arrays.kind == "numpy":
            host = place.host()
            if host.flags.c_contiguous:
                bases.setdefault(group, host.reshape(-1).view(np.uint8))


def read(places: list[Place], fill: Fill) -> None:
    """Fill every array: in one batch those that can take their bytes directly, and the rest through windows."""
    batch, windows = [], []
    for place in places:
        if not place.nbytes or place.covered:
            continue
        host = place.host()
        if host is None:
            axes = place.flags.get("axes")
            windows.append((Window(place.array.permute(axes) if axes else place.array, place.arrays), place.blob))
        elif host.flags.c_contiguous and not (place.overlapping and place.kept):
            batch.append((place.blob, 0, host))
        else:
            windows.append((Window(host), place.blob))
    if batch:
        fill(batch)
    for window, blob in windows:
        window.fill(fill, blob)


def lent_digests(places: list[Place]) -> list[int]:
    """Hashes of the arrays that are handed back to the `load_state_dict` of the object that owns them."""
    hosts = [place.host() for place in places if place.kept and place.kept.lent and not place.kept.pinned]
    if not hosts:
        return []
    from xxhash import xxh3_64_intdigest

    dense = (host for host in hosts if host is not None and host.flags.c_contiguous)
    return [xxh3_64_intdigest(host.reshape(-1).view(np.uint8)) for host in dense]
