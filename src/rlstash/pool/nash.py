"""The Nash equilibrium of the games between members."""

import itertools
import math
from collections.abc import Collection

import numpy as np

from rlstash.errors import Error, import_extra
from rlstash.pool.payoffs import Payoffs, played
from rlstash.pool.results import Cells, Floats, Results

Mixture = dict[str, float]

_NAMED_UNPLAYED = 10
_SUM_TOLERANCE = 1e-5  # loose enough for payoffs that were computed in float32


class Equilibrium:
    """The last solution, and the means to tell that it still holds. Hold the ledger's lock to use it."""

    def __init__(self, results: Results) -> None:
        self.mixtures: list[Mixture] = []
        self._results = results
        self._members: int | None = None  # how many there were, or None before the first solution
        self._revoked = 0
        self._rows_checked = 0

    def holds_for(self, members: Collection[str]) -> bool:
        results = self._results
        if self._members != len(members) or self._revoked != results.revoked:
            return False
        # A learner's games, which come with every episode, leave the table of members as it was.
        for row in range(self._rows_checked, len(results)):
            if all(results.names[number] in members for number in results.seats_in(row)):
                return False
        self._rows_checked = len(results)
        return True

    def solve(self, axes: list[list[str]], members: int) -> None:
        """`members` is the size of the pool, counted before `axes` were taken."""
        self.mixtures = _solve(self._results, axes)
        self._members = members
        self._revoked = self._results.revoked
        self._rows_checked = len(self._results)


def _solve(results: Results, axes: list[list[str]]) -> list[Mixture]:
    if len(axes) != 2:
        raise ValueError(f"A Nash mixture is computed for games of two players, but this pool's have {len(axes)}.")
    cells = played(results, axes)
    _check_all_played(cells, axes)
    mean = Payoffs(cells, axes).mean
    _check_constant_sum(mean, axes)
    rows, columns = axes
    return [dict(zip(rows, _maximin(mean[0]), strict=True)), dict(zip(columns, _maximin(mean[1].T), strict=True))]


def _check_all_played(cells: Cells, axes: list[list[str]]) -> None:
    lacking = math.prod(map(len, axes)) - len(cells.games)
    if not lacking:
        return
    rows, columns = axes
    known = set(map(tuple, cells.seats.tolist()))
    unplayed = (cell for cell in itertools.product(range(len(rows)), range(len(columns))) if cell not in known)
    shown = [f"{rows[i]!r} against {columns[j]!r}" for i, j in itertools.islice(unplayed, _NAMED_UNPLAYED)]
    if lacking > len(shown):  # there may be millions, which are not worth listing for `text.listed` to count
        shown.append("...")
    raise ValueError(
        f"A Nash mixture needs every match-up, but {lacking} are unplayed: {', '.join(shown)}. "
        "Play them with pool.fill()."
    )


def _check_constant_sum(mean: Floats, axes: list[list[str]]) -> None:
    rows, columns = axes
    sums = mean.sum(axis=0)

    def describe(flat_index: np.intp) -> str:
        i, j = divmod(int(flat_index), len(columns))
        return f"{sums[i, j]:g} for {rows[i]!r} against {columns[j]!r}"

    if np.ptp(sums) > _SUM_TOLERANCE * np.abs(mean).max():
        raise ValueError(
            f"A Nash mixture is computed for constant-sum games, but the payoffs add up to {describe(sums.argmin())} "
            f"and to {describe(sums.argmax())}. Give pool.payoffs() to a solver for general games."
        )


def _maximin(payoffs: Floats) -> list[float]:
    """Return the mixture of rows with the best worst case."""
    rows, columns = payoffs.shape
    # With positive payoffs, the unknown can be the mixture divided by the game's value.
    positive = 1 + (payoffs - payoffs.min()) / (np.ptp(payoffs) or 1)
    linprog = import_extra("scipy.optimize", "pool").linprog
    found = linprog(np.ones(rows), A_ub=-positive.T, b_ub=-np.ones(columns))
    if not found.success:
        raise Error(f"The linear program for the Nash mixture failed: {found.message}")
    mixture = np.maximum(found.x, 0)
    return list((mixture / mixture.sum()).tolist())
