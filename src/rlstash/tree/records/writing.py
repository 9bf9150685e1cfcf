"""The columns of one save, and the streams in them. It writes bare lists; columns.py says what they mean."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rlstash.tree.dtypes import DType, encode_dtype
from rlstash.tree.nodes import Blob, Encoded, join
from rlstash.tree.records import pages
from rlstash.tree.registry import key_label

K = TypeVar("K", bound=Hashable)

Stored = list[Any]  # a column, or a stream

_INTEGERS = [np.iinfo(dtype) for dtype in (np.int8, np.int16, np.int32, np.int64)]


class Values(NamedTuple):
    """What one column is to hold."""

    items: list[Any]
    path_of: Callable[[int], str]  # by index. Few are ever asked for.

    def ids(self) -> np.ndarray:
        return np.fromiter(map(id, self.items), np.intp, len(self.items))

    def subset(self, indices: np.ndarray) -> "Values":
        """`indices` rise."""
        if len(indices) == len(self.items):
            return self
        path_of = self.path_of
        chosen = indices.astype(np.int32).data  # unlike a list, it holds no object for each
        return Values(list(map(self.items.__getitem__, chosen)), lambda index: path_of(chosen[index]))

    def field(self, name: object, get: Callable[[Any], Any]) -> "Values":
        path_of = self.path_of
        return Values(list(map(get, self.items)), lambda index: join(path_of(index), name))

    def paths_inside(self, lengths: np.ndarray, keys: list[Any] | None) -> Callable[[int], str]:
        """These are containers. Return the `path_of` their items, laid end to end."""
        path_of = self.path_of
        starts = pages.offsets(lengths)

        def path_of_item(index: int) -> str:
            group = int(starts.searchsorted(index, "right")) - 1
            return join(path_of(group), index - starts[group] if keys is None else key_label(keys[index]))

        return path_of_item


def classify(items: list[Any], key: Callable[[Any], K]) -> tuple[dict[K, Any], np.ndarray]:
    """Return an item for each key that occurs, and for each item the position of its key among those.

    The keys are sorted, so that the positions stay the same when the items turn.
    """
    if len(set(map(key, items))) == 1:
        return {key(items[0]): items[0]}, np.zeros(len(items), np.int8)
    found = dict(zip(map(key, items), items, strict=True))
    examples = {each: found[each] for each in sorted(found, key=repr)}
    positions = {each: position for position, each in enumerate(examples)}
    return examples, np.fromiter(map(positions.__getitem__, map(key, items)), np.intp, len(items))


def by_pick(picks: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each pick that occurs, in rising order, with the indices that have it."""
    order = np.argsort(picks, kind="stable")
    for indices in np.split(order, np.flatnonzero(np.diff(picks[order])) + 1):
        yield int(picks[indices[0]]), indices


class Writer:
    """`path` names the pages that it adds to `blobs`."""

    def __init__(self, blobs: list[Blob]) -> None:
        self.columns: list[Stored] = []
        self.blobs = blobs
        self.path = ""

    def add(self, column: Stored) -> int:
        self.columns.append(column)
        return len(self.columns) - 1

    def stream(self, dtype: DType, all_pages: Sequence[np.ndarray | pages.Page]) -> Stored:
        stream = [encode_dtype(dtype), len(self.blobs), [page.nbytes for page in all_pages]]
        for page in all_pages:
            self.blobs.append(Blob(join(self.path, f"<page {len(self.blobs)}>"), page))
        return stream

    def numbers(self, numbers: np.ndarray) -> Stored:
        return self.stream(numbers.dtype, pages.of_numbers(numbers))

    def integers(self, numbers: np.ndarray) -> Stored:
        """Like `numbers`, in the narrowest type that holds them."""
        low = numbers.min(initial=0)
        high = numbers.max(initial=0)
        narrowest = next(limits for limits in _INTEGERS if limits.min <= low and high <= limits.max)
        return self.numbers(numbers.astype(narrowest.dtype))

    def choice(self, picks: np.ndarray, variants: list[int], constants: Sequence[Encoded] = ()) -> int:
        """Return the column that interleaves these. Each pick counts the constants, and then the variants."""
        if len(variants) == 1 and not constants:
            return variants[0]
        return self.add(["choice", len(picks), [], self.integers(picks), list(constants), variants])

    def repeats(self, positions: np.ndarray, firsts: np.ndarray, sources: Sequence[int], are_views: bool) -> int:
        """Return the column of values that others hold. Positions count through `sources`, which begin at `firsts`."""
        picks = np.empty(len(positions), np.intp)
        variants: list[int] = []
        for source, indices in by_pick(firsts.searchsorted(positions, "right") - 1):
            picks[indices] = len(variants)
            steps = self.integers(np.diff(positions[indices], prepend=firsts[source]))
            variants.append(self.add(["repeats", len(indices), [], sources[source], steps, are_views]))
        return self.choice(picks, variants)
