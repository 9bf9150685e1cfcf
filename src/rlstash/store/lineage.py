"""The manifests that count, and which of them a later save has replaced."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from operator import attrgetter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rlstash.store.history import ControlFile

_STEP = attrgetter("number")


class Lineage:
    """Manifests may come and go in any order. Each change returns those that it moved into or out of `current`.

    Attributes:
        manifests: all of them, oldest first.
        current: those that no later one with the same or a lower step has replaced. So their steps rise.
    """

    def __init__(self, manifests: list[ControlFile]) -> None:
        self.manifests = manifests
        self.current = _not_replaced(manifests, math.inf)

    def add(self, manifest: ControlFile) -> list[ControlFile]:
        insort(self.manifests, manifest)
        place = bisect_left(self.current, manifest)
        if manifest.number >= self._step_at(place):
            return []
        first = bisect_left(self.current, manifest.number, hi=place, key=_STEP)
        replaced = self.current[first:place]
        self.current[first:place] = [manifest]
        return [*replaced, manifest]

    def discard(self, manifest: ControlFile) -> list[ControlFile]:
        if not _has(self.manifests, manifest):
            return []
        stop = bisect_left(self.manifests, manifest)
        del self.manifests[stop]
        if not self.is_current(manifest):
            return []
        place = bisect_left(self.current, manifest)
        start = bisect_left(self.manifests, self.current[place - 1]) + 1 if place else 0
        uncovered = _not_replaced(self.manifests[start:stop], self._step_at(place + 1))
        self.current[place : place + 1] = uncovered
        return [*uncovered, manifest]

    def is_current(self, manifest: ControlFile) -> bool:
        return _has(self.current, manifest)

    def _step_at(self, place: int) -> float:
        return self.current[place].number if place < len(self.current) else math.inf


def _not_replaced(manifests: list[ControlFile], lowest_later_step: float) -> list[ControlFile]:
    found = []
    for manifest in reversed(manifests):
        if manifest.number < lowest_later_step:
            found.append(manifest)
            lowest_later_step = manifest.number
    return found[::-1]


def _has(ordered: list[ControlFile], manifest: ControlFile) -> bool:
    place = bisect_left(ordered, manifest)
    return ordered[place : place + 1] == [manifest]
