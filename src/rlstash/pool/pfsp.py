"""Prioritised fictitious self-play: weights that follow the results at a small cost per result."""

import bisect
import math
from array import array
from collections.abc import Sequence

import numpy as np

from rlstash.pool.results import Floats, Results

_UNPLAYED_CHANCE = 0.5
_KEPT_LEARNERS = 256  # names against which weights are kept up


class Priorities:
    """The weights for the names that asked for an opponent most recently. Hold the ledger's lock to use it."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._kept: dict[tuple[str, int, int], _Weights] = {}  # the least recently used first

    def cumulative(self, against: str, player: int, window: int, members: Sequence[str]) -> Floats:
        """Return the running sums of the weights of `members`, which are all of `player`'s."""
        key = (against, player, window)
        weights = self._kept.pop(key, None)
        if weights is None or weights.revoked != self._results.revoked:
            weights = _Weights(self._results, against, window)
        self._kept[key] = weights
        if len(self._kept) > _KEPT_LEARNERS:
            del self._kept[next(iter(self._kept))]
        return weights.cumulative(members)


class _Weights:
    """The weights of a growing list of members as opponents for one name."""

    def __init__(self, results: Results, against: str, window: int) -> None:
        self.results = results
        self.against = against
        self.window = window
        self.revoked = results.revoked
        self.recent: dict[str, _Recent] = {}  # by opponent
        self.positions: dict[str, int] = {}  # of each member in `weights`
        self.weights = np.zeros(0)
        self.sums = np.zeros(0)
        self.rows_taken = 0

    def cumulative(self, members: Sequence[str]) -> Floats:
        changed = self._take_results()
        if len(self.positions) < len(members):
            changed |= self._take_members(members[len(self.positions) :])
        for name in changed:
            chance = self.recent[name].chance(self.results, self.window)
            if name in self.positions:
                self.weights[self.positions[name]] = _weight(chance)
        if changed or len(self.sums) < len(self.weights):
            self.sums = self.weights.cumsum()
        return self.sums

    def _take_members(self, new: Sequence[str]) -> set[str]:
        """Return those of them that have been played already."""
        for name in new:
            self.positions[name] = len(self.positions)
        self.weights = np.append(self.weights, np.full(len(new), _weight(_UNPLAYED_CHANCE)))
        return self.recent.keys() & new

    def _take_results(self) -> set[str]:
        """Return the opponents with new results."""
        results = self.results
        learner = results.numbers.get(self.against, -1)
        changed = set()
        for row in results.rows_with(learner, self.rows_taken):
            if not results.games[row]:
                continue
            seats = results.seats_in(row)
            payoff = results.payoff_of(learner, row)
            seats.remove(learner)  # from one seat only: in another, it is its own opponent
            for opponent in set(seats):
                name = results.names[opponent]
                if name not in self.recent:
                    self.recent[name] = _Recent()
                self.recent[name].add(results, row, payoff)
                changed.add(name)
        self.rows_taken = len(results)
        return changed


def _weight(chance: float) -> float:
    return (1 - chance) ** 2


class _Recent:
    """The newest results with one opponent: the fewest that hold `window` games."""

    def __init__(self) -> None:
        self.rows = array("q")  # oldest first
        self.totals = array("d")  # the learner's payoff in each, summed over its games
        self.games = 0

    def add(self, results: Results, row: int, payoff: float) -> None:
        rows = self.rows
        position = len(rows)
        if rows and results.times[row] <= results.times[rows[-1]]:  # another process's result came in late
            position = bisect.bisect(rows, results.moment(row), key=results.moment)
        games = results.games[row]
        rows.insert(position, row)
        self.totals.insert(position, payoff * games)
        self.games += games

    def chance(self, results: Results, window: int) -> float:
        """Return the learner's chance to win: its mean payoff in the window, taken from [-1, 1] to [0, 1]."""
        dropped = 0
        oldest_games = results.games[self.rows[0]]
        while self.games - oldest_games >= window:
            self.games -= oldest_games
            dropped += 1
            oldest_games = results.games[self.rows[dropped]]
        del self.rows[:dropped]
        del self.totals[:dropped]
        excess = max(0, self.games - window)  # games of the oldest result that lie outside the window
        # Summed anew, since a running sum would drift, and differently in each process.
        total = math.fsum(self.totals) - excess * self.totals[0] / oldest_games
        mean = total / (self.games - excess)
        return min(1.0, max(0.0, (mean + 1) / 2))
