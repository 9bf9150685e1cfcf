"""Bradley-Terry ratings, by Newton's method over the pairs that have met."""

import itertools
import math

import numpy as np

from rlstash.pool.results import Floats, Ints, Results

_ELO = 400 / math.log(10)
_CENTRE = 1000.0
_RIDGE = 1e-9  # keeps the equations regular: only differences between ratings are determined
_GROUPS = 400


def ratings(results: Results, members: list[str], until: int | None = None) -> dict[str, float]:
    """Rate `members`, then the other names that have played. With `until`, only those who had played by that time."""
    cells = results.cells(mirrored=False, until=until)
    active = {results.names[number] for number in np.unique(cells.seats)}
    names = [name for name in members if until is None or name in active] + sorted(active.difference(members))
    seats, size = results.positions(names)[cells.seats], len(names)
    pairs = list(itertools.combinations(range(seats.shape[1]), 2))
    one, other = (np.concatenate([seats[:, pair[side]] for pair in pairs]) for side in (0, 1))
    leads = np.concatenate([cells.totals[:, i] - cells.totals[:, j] for i, j in pairs]) * np.sign(other - one)
    met = one != other
    keys, pair = np.unique((np.minimum(one, other) * size + np.maximum(one, other))[met], return_inverse=True)
    if not len(keys):
        return dict.fromkeys(names, _CENTRE)
    one, other = np.divmod(keys, size)
    games = np.bincount(pair, np.tile(cells.games, len(pairs))[met])
    wins = np.clip(games / 2 + np.bincount(pair, leads[met]) / 4, 0, games)
    # One drawn game per name, spread over its opponents, keeps the unbeaten finite. Draws against a fixed anchor would
    # do that too, but would flatten a long line of improving members.
    total = np.bincount(one, games, size) + np.bincount(other, games, size)
    draws = (games / total[one] + games / total[other]) / 2
    strengths = _fit(one, other, wins + draws / 2, games + draws, size)
    strengths = np.where(total > 0, strengths - strengths[total > 0].mean(), 0)
    return dict(zip(names, np.round(_CENTRE + _ELO * strengths, 3).tolist(), strict=True))


def _fit(one: Ints, other: Ints, wins: Floats, games: Floats, size: int) -> Floats:
    wins, games = wins / games.mean(), games / games.mean()  # so that the ridge is small beside any number of games
    strengths = np.zeros(size)
    for _ in range(100):
        chance = (1 + np.tanh((strengths[one] - strengths[other]) / 2)) / 2
        surprise = wins - games * chance
        step = _solve(one, other, games * chance * (1 - chance), _net(one, other, surprise, size))
        most = np.abs(step[one] - step[other]).max()
        strengths = strengths + step * (math.log1p(most) / most if most else 0)  # so damped, a step never overshoots
        if most < 1e-5:
            break
    return strengths


def _net(one: Ints, other: Ints, flow: Floats, size: int) -> Floats:
    return np.asarray(np.bincount(one, flow, size) - np.bincount(other, flow, size))


def _solve(one: Ints, other: Ints, weights: Floats, wanted: Floats) -> Floats:
    """Solve the weighted graph Laplacian by conjugate gradients.

    Members mostly meet their contemporaries, and on so long and thin a graph the plain method crawls. So it is
    preconditioned by an exact solution for groups of neighbours in the order of arrival.
    """
    size, count = len(wanted), min(len(wanted), _GROUPS)
    group = np.arange(size) * count // size
    links = np.bincount(group[one] * count + group[other], weights, count * count).reshape(count, count)
    links = (links + links.T) * (1 - np.eye(count))
    coarse = np.linalg.inv(np.diag(links.sum(axis=1) + _RIDGE * np.bincount(group)) - links)
    diagonal = np.bincount(one, weights, size) + np.bincount(other, weights, size) + _RIDGE

    solution, direction, residual, previous, goal = np.zeros(size), np.zeros(size), wanted, 1.0, 0.0
    for _ in range(size + 100):
        guess = residual / diagonal + (coarse @ np.bincount(group, residual))[group]
        error = float(residual @ guess)
        goal = goal or max(1e-6 * error, 1e-24)
        if error <= goal:
            break
        direction, previous = guess + error / previous * direction, error
        image = _net(one, other, weights * (direction[one] - direction[other]), size) + _RIDGE * direction
        length = error / (direction @ image)
        solution, residual = solution + length * direction, residual - length * image
    return solution
