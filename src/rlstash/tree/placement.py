"""Where each stored array goes: into the target's own memory where that is safe, else into a new array."""

import math
from collections.abc import Callable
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
    flags: dict[str, Any]
    arrays: Arrays
    path: str
    offers: list[Offer] = field(default_factory=list)
    kept: Offer | None = None
    array: Any = None
    overlapping: bool = False

    @classmethod
    def of(cls, node: Any, arrays: Arrays, path: str) -> "Place":
        _, blob, code, shape, flags = node
        if blob < 0 or not all(type(length) is int and length >= 0 for length in shape):
            raise ValueError(f"bad shape or blob at {show(path)}")
        if "axes" in flags and sorted(flags["axes"]) != list(range(len(shape))):
            raise ValueError(f"bad axes at {show(path)}")
        return cls(blob, raw_dtype(code), tuple(shape), flags, arrays, path)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def target(self) -> Any:
        offer = self.kept or next((offer for offer in self.offers if offer.arrays.kind == self.arrays.kind), None)
        return offer.array if offer else None

    def fits(self, offer: Offer) -> bool:
        return offer.arrays.shape(offer.array) == self.shape and offer.arrays.dtype(offer.array) == self.dtype


def choose(places: list[Place], copy_budget: float) -> list[str]:
    """Decide which of the target's arrays are filled in place. Returns the reasons why the restore cannot be done."""
    spans: list[tuple[Span, Any]] = []
    wanted: dict[int, int] = {}
    for place in sorted(places, key=lambda place: place.nbytes):
        for array in {id(offer.array) for offer in place.offers}:
            wanted[array] = wanted.get(array, 0) + 1
        for offer in sorted(place.offers, key=lambda offer: not offer.pinned):
            if (
                offer.arrays.kind != place.arrays.kind
                or not place.fits(offer)
                or not offer.arrays.writable(offer.array)
            ):
                continue
            if offer.lent and not offer.pinned and place.nbytes <= copy_budget:
                copy_budget -= place.nbytes
                continue
            span = offer.arrays.span(offer.array)
            if span is None or _can_take(place, offer, span):
                place.kept = offer
                spans += [(span, place)] if span else []
                break
    problems = [problem for group in memory.overlaps(spans) for problem in _untangle(group)]
    for place in places:
        kept = place.kept
        if kept and not kept.pinned and place.nbytes <= memory.SMALL and wanted[id(kept.array)] > 1:
            place.kept = None  # one array in two roles, such as a constant that also serves as the first state
    return problems


def _can_take(place: Place, offer: Offer, span: Span) -> bool:
    steps = [abs(stride) for stride, length in zip(span.strides, place.shape, strict=True) if length > 1]
    if 0 in steps or span.high - span.low < place.nbytes:
        return False  # broadcast: elements share memory
    if offer.pinned or place.nbytes > memory.SMALL or "view" in place.flags:
        return True
    if offer.rebinds and getattr(offer.array, "base", None) is None:
        return False
    if span.high - span.low > place.nbytes:
        return True  # a view of something that the tree does not hold
    # Sums depend on the order in memory.
    stored = [
        abs(span.strides[axis]) for axis in place.flags.get("axes", range(len(place.shape))) if place.shape[axis] > 1
    ]
    return stored == sorted(stored, reverse=True)


def _untangle(group: list[tuple[Span, Place]]) -> list[str]:
    """Of arrays that overlap in the target, keep the main one, and those that overlapped it just so when saved."""

    def origin(span: Span, place: Place) -> Any:
        view = place.flags.get("view")
        return (view[0], span.address - view[1]) if view and view[2] == span.strides else id(place)

    main = max(group, key=lambda item: (item[1].kept and item[1].kept.pinned, item[1].nbytes))
    problems, pinned = [], {}
    for span, place in group:
        assert place.kept
        if place.kept.pinned:
            other = pinned.setdefault((span.low, span.high), (span, place))
            if origin(*other) != origin(span, place):
                problems.append(
                    f"{show(place.kept.path)} is tied to {show(other[1].path)} in the target, but was not when saved"
                )
        elif origin(span, place) != origin(*main):
            place.kept = None
        place.overlapping = place is not main[1]
    return problems


def allocate(places: list[Place]) -> None:
    for place in places:
        if place.kept:
            place.array = place.kept.array
        else:
            place.array = place.arrays.empty(place.dtype, place.shape, place.flags, place.target)


def read(places: list[Place], fill: Fill) -> None:
    """Fill every array: one batch for all that can take their bytes directly."""
    batch: list[tuple[int, int, np.ndarray]] = []
    later: list[Callable[[], None]] = []
    for place in places:
        if not place.nbytes:
            continue
        arrays = NUMPY if isinstance(place.array, np.ndarray) else place.arrays
        host, axes = arrays.host(place.array), place.flags.get("axes")
        if host is None:
            window = Window(place.array.permute(axes) if axes else place.array, arrays)
        else:
            host = host.transpose(axes) if axes else host
            if host.flags.c_contiguous and not (place.overlapping and place.kept):
                batch.append((place.blob, 0, host))
                continue
            window = Window(host)
        later.append(lambda window=window, blob=place.blob: window.fill(fill, blob))  # type: ignore[misc]
    if batch:
        fill(batch)
    for step in later:
        step()
