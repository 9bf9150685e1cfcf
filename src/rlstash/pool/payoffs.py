"""The payoff table, and its Nash equilibrium."""

import itertools
import math

import numpy as np

from rlstash.errors import Error, import_extra
from rlstash.pool.results import Cells, Floats, Ints, Results
from rlstash.threads import lazy


class Payoffs:
    """A table with one axis per player, along which `names[i]` are player i's. Each array is built when first read."""

    def __init__(self, cells: Cells, names: list[list[str]]) -> None:
        self.names = names
        self._cells, self._shape, self._index = cells, tuple(map(len, names)), tuple(cells.seats.T)

    @lazy
    def mean(self) -> Floats:
        """`mean[i]` is player i's mean payoff, or NaN where unplayed."""
        mean = np.full((len(self._shape), *self._shape), np.nan)
        for player, totals in enumerate(self._cells.totals.T):
            mean[player][self._index] = totals / self._cells.games
        return mean

    @lazy
    def games(self) -> Ints:
        games = np.zeros(self._shape, np.int64)
        games[self._index] = self._cells.games
        return games

    def __repr__(self) -> str:
        return f"<Payoffs {' x '.join(map(str, self._shape))}, {len(self._cells.games)} match-ups played>"


def played(results: Results, axes: list[list[str]]) -> Cells:
    """Return the cells that lie on `axes`, with positions along them for seats."""
    if not len(results):
        return Cells(np.zeros((0, len(axes)), np.int64), np.zeros((0, len(axes))), np.zeros(0, np.int64))
    cells = results.cells(mirrored=True)
    seats = np.stack([results.positions(axis)[seat] for axis, seat in zip(axes, cells.seats.T, strict=True)], axis=1)
    inside = (seats >= 0).all(axis=1)
    return Cells(seats[inside], cells.totals[inside], cells.games[inside])


def with_guests(results: Results, axes: list[list[str]]) -> list[list[str]]:
    """Append to each axis, sorted, the other names that have played in that seat."""
    if not len(results):
        return axes
    seats, counted = np.array(results.seats).reshape(len(results), -1), np.array(results.games) > 0
    anywhere = np.unique(seats[counted & np.array(results.symmetric, bool)])
    sat = [{results.names[number] for number in np.union1d(seat[counted], anywhere)} for seat in seats.T]
    return [axis + sorted(names.difference(axis)) for axis, names in zip(axes, sat, strict=True)]


def nash(results: Results, axes: list[list[str]]) -> list[dict[str, float]]:
    if len(axes) != 2:
        raise ValueError(f"A Nash mixture is computed for games of two players, but this pool's have {len(axes)}.")
    cells = played(results, axes)
    if lacking := math.prod(map(len, axes)) - len(cells.games):
        known = set(map(tuple, cells.seats.tolist()))
        unplayed = (cell for cell in itertools.product(*(range(len(axis)) for axis in axes)) if cell not in known)
        shown = ", ".join(f"{axes[0][i]!r} against {axes[1][j]!r}" for i, j in itertools.islice(unplayed, 10))
        raise ValueError(
            f"A Nash mixture needs every match-up, but {lacking} are unplayed: {shown}{', ...' * (lacking > 10)}. "
            "Play them with pool.fill()."
        )
    mean = Payoffs(cells, axes).mean
    sums = mean.sum(axis=0)
    if np.ptp(sums) > 1e-5 * np.abs(mean).max():  # loose enough for payoffs that were computed in float32
        low, high = (divmod(int(flat), len(axes[1])) for flat in (sums.argmin(), sums.argmax()))
        shown = " and to ".join(f"{sums[i, j]:g} for {axes[0][i]!r} against {axes[1][j]!r}" for i, j in (low, high))
        raise ValueError(
            f"A Nash mixture is computed for constant-sum games, but the payoffs add up to {shown}. "
            "Give pool.payoffs() to a solver for general games."
        )
    return [dict(zip(axis, _maximin(own), strict=True)) for axis, own in zip(axes, (mean[0], mean[1].T), strict=True)]


def _maximin(payoffs: Floats) -> list[float]:
    """Return the mixture of rows with the best worst case."""
    rows, columns = payoffs.shape
    positive = 1 + (payoffs - payoffs.min()) / (np.ptp(payoffs) or 1)  # makes the mixture over the value the unknown
    found = import_extra("scipy.optimize", "pool").linprog(np.ones(rows), A_ub=-positive.T, b_ub=-np.ones(columns))
    if not found.success:
        raise Error(f"The linear program for the Nash mixture failed: {found.message}")
    mixture = np.maximum(found.x, 0)
    return list((mixture / mixture.sum()).tolist())
