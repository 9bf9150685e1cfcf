"""Cutting a stream into pages by its content, so that the cuts stay put when items come and go at its ends."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

_SHORTEST_PAGE = 4 << 10  # a page is about twice as long
_LONGEST_PAGE = 1 << 20
_ITEMS_IN_A_PAGE = 32  # of large ones, or about that
_BATCH_BYTES = 1 << 20
_ITEM_OVERHEAD = 64  # bytes, for the object that holds one item's copy
_CONTEXT = 64  # the items before a cut that decide it: one action or flag alone says too little
_MIXER = 0x9E3779B1


class Items:
    """Values that are to lie end to end. `to_bytes` gives the bytes of each of some of them."""

    def __init__(self, values: list[Any], sizes: np.ndarray, to_bytes: Callable[[list[Any]], Iterable[Any]]) -> None:
        self.sizes = sizes
        self._values = values
        self._to_bytes = to_bytes

    def copies(self, first: int, end: int) -> Iterable[Any]:
        return self._to_bytes(self._values[first:end])


class Page(NamedTuple):
    """Items that are joined only when the store asks, so that a large replay is never in memory twice."""

    items: Items
    first: int
    end: int
    nbytes: int

    @property
    def item_count(self) -> int:
        return self.end - self.first

    def identity(self) -> object:
        return None  # it is no ring

    def read(self, start: int, stop: int) -> np.ndarray:
        return next(self.read_all([(self, start, stop)]))

    @staticmethod
    def read_all(ranges: Iterable[tuple["Page", int, int]]) -> Iterator[np.ndarray]:
        """Yield the bytes of each (page, start, stop). Neighbours are joined together, and leave a device together."""
        for run in _neighbours(ranges):
            pages = [page for page, _, _ in run]
            joined = _joined(pages[0].items.copies(pages[0].first, pages[-1].end))
            for page, start, stop in run:
                yield joined[: page.nbytes][start:stop]
                joined = joined[page.nbytes :]


def _neighbours(ranges: Iterable[tuple[Page, int, int]]) -> Iterator[list[tuple[Page, int, int]]]:
    run: list[tuple[Page, int, int]] = []
    size = 0
    for page, start, stop in ranges:
        if run:
            last, _, _ = run[-1]
            if page.items is not last.items or page.first != last.end or size > _BATCH_BYTES:
                yield run
                run = []
                size = 0
        run.append((page, start, stop))
        size += page.nbytes + (page.end - page.first) * _ITEM_OVERHEAD
    if run:
        yield run


def _joined(copies: Iterable[Any]) -> np.ndarray:
    return np.frombuffer(b"".join(copies), np.uint8)


def of_numbers(numbers: np.ndarray) -> list[np.ndarray]:
    """Return the pages of a flat array."""
    data = numbers.view(np.uint8)
    if len(data) <= _SHORTEST_PAGE:
        return [data] if len(data) else []
    words = data.view(f"u{min(numbers.itemsize, 4)}").reshape(len(numbers), -1)
    fingerprints = functools.reduce(np.bitwise_xor, words.T)
    cuts = _cuts(fingerprints, numbers.itemsize, np.arange(0, len(data) + 1, numbers.itemsize))
    return [numbers[first:end].view(np.uint8) for first, end in itertools.pairwise(cuts)]


def of_items(items: Items) -> list[np.ndarray | Page]:
    runs = batches(items.sizes)
    fingerprints = np.empty(len(items.sizes), np.uint64)
    for first, end in runs:
        copies = list(items.copies(first, end))
        fingerprints[first:end] = np.fromiter(map(xxh3_64_intdigest, copies), np.uint64, end - first)
    item_starts = offsets(items.sizes)
    cuts = _cuts(fingerprints, items.sizes, item_starts)
    starts = item_starts[cuts].tolist()
    if len(runs) == 1:  # all of it is at hand
        joined = _joined(copies)
        return [joined[start:stop] for start, stop in itertools.pairwise(starts) if start < stop]
    spans = zip(itertools.pairwise(cuts), itertools.pairwise(starts), strict=True)
    return [Page(items, first, end, stop - start) for (first, end), (start, stop) in spans if start < stop]


def offsets(sizes: np.ndarray) -> np.ndarray:
    """Return where each item starts, and where the last one ends."""
    return np.concatenate(([0], np.cumsum(sizes, dtype=np.int64)))


def batches(sizes: np.ndarray) -> list[tuple[int, int]]:
    """Return runs of items, each as its first and its end, that are small enough to copy at once."""
    batch_of_each = offsets(sizes + _ITEM_OVERHEAD)[:-1] // _BATCH_BYTES
    firsts = np.flatnonzero(np.diff(batch_of_each, prepend=-1)).tolist()
    return list(itertools.pairwise([*firsts, len(sizes)]))


def _cuts(fingerprints: np.ndarray, sizes: np.ndarray | int, starts: np.ndarray) -> list[int]:
    """Return the item at which each page starts, and the number of items."""
    count = len(fingerprints)
    chances = np.minimum(sizes / _SHORTEST_PAGE, 1 / _ITEMS_IN_A_PAGE)
    is_candidate = _rolling_hashes(fingerprints) < (chances * 2**32).astype(np.uint32)
    candidates = np.append(np.flatnonzero(is_candidate) + 1, count)
    places = starts[candidates].tolist()
    cuts = [0]
    while cuts[-1] < count:
        start = int(starts[cuts[-1]])
        nearest = min(bisect.bisect_left(places, start + _SHORTEST_PAGE), len(places) - 1)
        is_too_far = places[nearest] - start > _LONGEST_PAGE
        cuts.append(int(starts.searchsorted(start + _LONGEST_PAGE) if is_too_far else candidates[nearest]))
    return cuts


def _rolling_hashes(fingerprints: np.ndarray) -> np.ndarray:
    """Return a hash of each item together with those before it."""
    hashes: np.ndarray = fingerprints.astype(np.uint32)
    reach = 1
    while reach < _CONTEXT:
        hashes[reach:] += hashes[:-reach] * np.uint32(pow(_MIXER, reach, 2**32))
        reach *= 2
    hashes ^= (hashes >> np.uint32(16)) + np.uint32(_MIXER)
    hashes *= np.uint32(_MIXER)
    return hashes
