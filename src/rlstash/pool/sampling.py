"""Prioritised fictitious self-play: weights that follow the results at a small cost per result."""

import bisect
import math
from array import array
from collections.abc import Sequence

import numpy as np

from rlstash.pool.results import Floats, Results

_UNPLAYED = 0.5


class _Recent:
    """The newest results with one opponent: the fewest that hold `window` games."""

    def __init__(self) -> None:
        self.rows, self.totals, self.games = array("q"), array("d"), 0

    def add(self, results: Results, row: int, payoff: float) -> None:
        rows, games = self.rows, results.games[row]
        late = rows and results.times[row] <= results.times[rows[-1]]
        at = bisect.bisect(rows, results.moment(row), key=results.moment) if late else len(rows)
        rows.insert(at, row)
        self.totals.insert(at, payoff * games)
        self.games += games

    def chance(self, results: Results, window: int) -> float:
        old = 0
        while self.games - (oldest := results.games[self.rows[old]]) >= window:
            self.games, old = self.games - oldest, old + 1
        del self.rows[:old], self.totals[:old]
        # Summed anew, since a running sum would drift, and differently in each process.
        total = math.fsum(self.totals) - max(0, self.games - window) * self.totals[0] / oldest
        return min(1.0, max(0.0, (total / min(self.games, window) + 1) / 2))


class Priorities:
    """The weights of a growing list of members as opponents for one name."""

    def __init__(self, results: Results, against: str, window: int) -> None:
        self.results, self.against, self.window, self.revoked = results, against, window, results.revoked
        self.recent: dict[str, _Recent] = {}
        self.positions: dict[str, int] = {}
        self.weights = self.sums = np.zeros(0)
        self.done = 0

    def cumulative(self, members: Sequence[str]) -> Floats:
        changed = self._take_results()
        if (known := len(self.positions)) < len(members):
            self.positions.update(zip(members[known:], range(known, len(members)), strict=True))
            self.weights = np.append(self.weights, np.full(len(members) - known, (1 - _UNPLAYED) ** 2))
            changed.update(name for name in members[known:] if name in self.recent)
        for name in changed:
            chance = self.recent[name].chance(self.results, self.window)
            if name in self.positions:
                self.weights[self.positions[name]] = (1 - chance) ** 2
        if changed or len(self.sums) < len(self.weights):
            self.sums = self.weights.cumsum()
        return self.sums

    def _take_results(self) -> set[str]:
        results, players, changed = self.results, self.results.players, set()
        me = results.numbers.get(self.against, -1)
        for row in results.rows_with(me, self.done):
            if not results.games[row]:
                continue
            start = row * players
            others = results.seats[start : start + players]
            if others.count(me) == 1:
                payoff = results.payoffs[start + others.index(me)]
            else:
                payoff = sum(results.payoffs[start + i] for i in range(players) if others[i] == me) / others.count(me)
            others.remove(me)
            for other in set(others):
                name = results.names[other]
                if name not in self.recent:
                    self.recent[name] = _Recent()
                self.recent[name].add(results, row, payoff)
                changed.add(name)
        self.done = len(results)
        return changed
