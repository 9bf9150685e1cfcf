"""Telling which of very many objects have been seen before. A dict of their ids would take as much memory as they."""

import copy

import numpy as np

UNSEEN = -1
_NUMBER = np.int32  # 2**31 objects would take over 100 GB


class Numbering:
    """Numbers ids from 0, in the order in which they are first seen."""

    def __init__(self) -> None:
        self.count = 0
        # Sorted ids with their numbers. Each run is over twice as long as the next, so there are few.
        self._runs: tuple[tuple[np.ndarray, np.ndarray], ...] = ()

    def copy(self) -> "Numbering":
        return copy.copy(self)

    def __contains__(self, key: object) -> bool:
        return type(key) is int and 0 < key < 1 << 63 and bool(self.find(np.array([key]))[0] != UNSEEN)

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Return the number of each, or `UNSEEN`."""
        found = np.full(len(ids), UNSEEN, _NUMBER)
        for known, numbers in self._runs:
            nearest = np.minimum(known.searchsorted(ids), len(known) - 1)
            is_known = known[nearest] == ids
            found[is_known] = numbers[nearest[is_known]]
        return found

    def add(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of each, and whether it is seen for the first time."""
        order = np.argsort(ids, kind="stable")  # `np.unique` would take twice the memory
        ids = ids[order]
        is_first = np.append(True, ids[1:] != ids[:-1])
        unique = ids[is_first]
        numbers = self.find(unique)
        unseen = numbers == UNSEEN
        first_seen = order[is_first][unseen]
        is_new = np.zeros(len(ids), bool)
        is_new[first_seen] = True
        if unseen.any():
            numbers[unseen] = np.cumsum(is_new, dtype=_NUMBER)[first_seen] + (self.count - 1)
            self._add_run(unique[unseen], numbers[unseen])
        of_each = np.empty(len(ids), _NUMBER)
        of_each[order] = numbers[np.cumsum(is_first, dtype=_NUMBER) - 1]
        return of_each, is_new

    def _add_run(self, ids: np.ndarray, numbers: np.ndarray) -> None:
        self.count += len(ids)
        runs = list(self._runs)
        while runs and len(runs[-1][0]) <= 2 * len(ids):
            earlier_ids, earlier_numbers = runs.pop()
            ids = np.concatenate((earlier_ids, ids))
            order = np.argsort(ids, kind="stable")
            ids = ids[order]
            numbers = np.concatenate((earlier_numbers, numbers))[order]
        self._runs = (*runs, (ids, numbers))
