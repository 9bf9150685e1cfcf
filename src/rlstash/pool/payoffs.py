"""The payoff table."""

import numpy as np

from rlstash.pool.results import Cells, Floats, Ints, Results
from rlstash.threads import lazy


class Payoffs:
    """A table with one axis per player, along which `names[i]` are player i's. Each array is built when first read.

    Example:
        table = pool.payoffs()
        table.mean[0][2, 5]  # what table.names[0][2] gets against table.names[1][5]
    """

    def __init__(self, cells: Cells, names: list[list[str]]) -> None:
        self.names = names
        self._cells = cells
        self._shape = tuple(map(len, names))
        self._index = tuple(cells.seats.T)

    @lazy
    def mean(self) -> Floats:
        """`mean[i]` is player i's mean payoff, or NaN where unplayed."""
        mean = np.full((len(self._shape), *self._shape), np.nan)
        for player, totals in enumerate(self._cells.totals.T):
            mean[player][self._index] = totals / self._cells.games
        return mean

    @lazy
    def games(self) -> Ints:
        """The number of games of each match-up."""
        games = np.zeros(self._shape, np.int64)
        games[self._index] = self._cells.games
        return games

    def __repr__(self) -> str:
        return f"<Payoffs {' x '.join(map(str, self._shape))}, {len(self._cells.games)} match-ups played>"


def cells_of(table: Payoffs) -> Cells:
    """Return only the match-ups that were played. The whole table of a large pool would not fit in memory."""
    return table._cells


def played(results: Results, axes: list[list[str]]) -> Cells:
    """Return the cells that lie on `axes`, with positions along them for seats."""
    if not len(results):
        shape = (0, len(axes))
        return Cells(np.zeros(shape, np.int64), np.zeros(shape), np.zeros(0, np.int64))
    cells = results.cells(mirrored=True)
    positions = [results.positions(axis)[numbers] for axis, numbers in zip(axes, cells.seats.T, strict=True)]
    seats = np.stack(positions, axis=1)
    on_the_axes = np.asarray((seats >= 0).all(axis=1))
    return Cells(seats, cells.totals, cells.games).select(on_the_axes)


def with_non_members(results: Results, axes: list[list[str]]) -> list[list[str]]:
    """Append to each axis, sorted, the other names that have played in that seat."""
    if not len(results):
        return axes
    seats = np.array(results.seats).reshape(len(results), -1)
    counted = np.array(results.games) > 0
    in_every_seat = np.unique(seats[counted & np.array(results.symmetric, bool)])
    extended = []
    for axis, numbers in zip(axes, seats.T, strict=True):
        names = {results.names[number] for number in np.union1d(numbers[counted], in_every_seat)}
        extended.append(axis + sorted(names.difference(axis)))
    return extended
