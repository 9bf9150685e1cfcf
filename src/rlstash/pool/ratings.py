"""Bradley-Terry ratings, by Newton's method over the pairs that have met."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rlstash.pool.results import Cells, Floats, Ints, Results

_ELO = 400 / math.log(10)
_CENTRE = 1000.0
_DECIMALS = 3
_RIDGE = 1e-9  # keeps the equations regular: only differences between ratings are determined
_NEWTON_STEPS = 100
_CONVERGED = 1e-5  # the largest change of a pair's log-odds in a step that is the last
_GROUPS = 400
_SPARE_ITERATIONS = 100  # exact arithmetic would need only one per name
_RELATIVE_ERROR = 1e-6  # both errors are squares
_LEAST_ERROR = 1e-24


class _Pairs(NamedTuple):
    """The pairs of names that have met, as the edges of a graph. A name is its position, and `one` is the lesser."""

    one: Ints
    other: Ints
    names: int

    def gaps(self, by_name: Floats) -> Floats:
        """Return for each pair how far `one` is ahead."""
        return by_name[self.one] - by_name[self.other]

    def total(self, by_pair: Floats) -> Floats:
        """Return for each name the sum over its pairs."""
        return np.asarray(np.bincount(self.one, by_pair, self.names) + np.bincount(self.other, by_pair, self.names))

    def net(self, by_pair: Floats) -> Floats:
        """Like `total`, but what `one` gains, `other` loses."""
        return np.asarray(np.bincount(self.one, by_pair, self.names) - np.bincount(self.other, by_pair, self.names))


def ratings(results: Results, members: list[str], until: int | None = None) -> dict[str, float]:
    """Rate `members`, then the other names that have played. With `until`, only those who had played by that time."""
    cells = results.cells(mirrored=False, until=until)
    active = {results.names[number] for number in np.unique(cells.seats)}
    names = [name for name in members if until is None or name in active] + sorted(active.difference(members))
    by_position = Cells(results.positions(names)[cells.seats], cells.totals, cells.games)
    pairs, wins, games = _head_to_head(by_position, len(names))
    if not len(games):
        return dict.fromkeys(names, _CENTRE)

    # One drawn game per name, spread over its opponents, keeps the unbeaten finite. Draws against a fixed anchor would
    # do that too, but would flatten a long line of improving members.
    played = pairs.total(games)
    draws = (games / played[pairs.one] + games / played[pairs.other]) / 2
    strengths = _fit(pairs, wins + draws / 2, games + draws)
    has_played = played > 0
    strengths = np.where(has_played, strengths - strengths[has_played].mean(), 0)
    return dict(zip(names, np.round(_CENTRE + _ELO * strengths, _DECIMALS).tolist(), strict=True))


def _head_to_head(cells: Cells, names: int) -> tuple[_Pairs, Floats, Floats]:
    """Return the pairs, the wins of each pair's `one`, and their games. Every two seats of a game count as a game."""
    seat_pairs = list(itertools.combinations(range(cells.seats.shape[1]), 2))
    left = np.concatenate([cells.seats[:, i] for i, _ in seat_pairs])
    right = np.concatenate([cells.seats[:, j] for _, j in seat_pairs])
    left_leads = np.concatenate([cells.totals[:, i] - cells.totals[:, j] for i, j in seat_pairs])
    lesser_leads = left_leads * np.sign(right - left)
    distinct = left != right

    codes = np.minimum(left, right) * names + np.maximum(left, right)
    pair_codes, pair_of_row = np.unique(codes[distinct], return_inverse=True)
    one, other = np.divmod(pair_codes, names)
    games = np.asarray(np.bincount(pair_of_row, np.tile(cells.games, len(seat_pairs))[distinct]), np.float64)
    leads = np.bincount(pair_of_row, lesser_leads[distinct])
    wins = np.clip(games / 2 + leads / 4, 0, games)  # a win leads by 2, as 1 against -1, and a loss by -2
    return _Pairs(one, other, names), wins, games


def _fit(pairs: _Pairs, wins: Floats, games: Floats) -> Floats:
    """Return each name's strength, in log-odds."""
    scale = games.mean()  # so that the ridge is small beside any number of games
    wins = wins / scale
    games = games / scale
    strengths = np.zeros(pairs.names)
    for _ in range(_NEWTON_STEPS):
        chance = (1 + np.tanh(pairs.gaps(strengths) / 2)) / 2
        surprise = wins - games * chance
        step = _solve(pairs, games * chance * (1 - chance), pairs.net(surprise))
        largest = np.abs(pairs.gaps(step)).max()
        damping = math.log1p(largest) / largest if largest else 0  # so damped, a step never overshoots
        strengths = strengths + step * damping
        if largest < _CONVERGED:
            break
    return strengths


def _solve(pairs: _Pairs, weights: Floats, wanted: Floats) -> Floats:
    """Solve the weighted graph Laplacian by conjugate gradients."""
    precondition = _preconditioner(pairs, weights)
    solution = np.zeros(pairs.names)
    direction = np.zeros(pairs.names)
    residual = wanted
    previous_error = 1.0
    goal = None
    for _ in range(pairs.names + _SPARE_ITERATIONS):
        guess = precondition(residual)
        error = float(residual @ guess)
        if goal is None:
            goal = max(_RELATIVE_ERROR * error, _LEAST_ERROR)
        if error <= goal:
            break
        direction = guess + error / previous_error * direction
        previous_error = error
        image = pairs.net(weights * pairs.gaps(direction)) + _RIDGE * direction
        length = error / (direction @ image)
        solution = solution + length * direction
        residual = residual - length * image
    return solution


def _preconditioner(pairs: _Pairs, weights: Floats) -> Callable[[Floats], Floats]:
    """Members mostly meet their contemporaries, and on so long and thin a graph the plain method crawls.

    So it is helped by an exact solution for groups of neighbours in the order of arrival.
    """
    groups = min(pairs.names, _GROUPS)
    group_of = np.arange(pairs.names) * groups // pairs.names
    codes = group_of[pairs.one] * groups + group_of[pairs.other]
    links = np.bincount(codes, weights, groups * groups).reshape(groups, groups)
    links = (links + links.T) * (1 - np.eye(groups))
    coarse_inverse = np.linalg.inv(np.diag(links.sum(axis=1) + _RIDGE * np.bincount(group_of)) - links)
    diagonal = pairs.total(weights) + _RIDGE

    def precondition(residual: Floats) -> Floats:
        by_group = coarse_inverse @ np.bincount(group_of, residual)
        return np.asarray(residual / diagonal + by_group[group_of])

    return precondition
