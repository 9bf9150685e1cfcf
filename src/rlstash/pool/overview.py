"""The figures that the command line and the report show of a pool."""

from typing import NamedTuple

import numpy as np

from rlstash.pool.member import Member, member_named
from rlstash.pool.nash import Mixture
from rlstash.pool.payoffs import Payoffs, cells_of
from rlstash.pool.pool import Pool, core_of
from rlstash.pool.ratings import ratings
from rlstash.pool.results import Results

_NANOSECONDS = 1e9  # in a second


class Totals(NamedTuple):
    url: str
    members: int
    results: int
    games: int


class Standing(NamedTuple):
    name: str
    rating: float
    games: int
    member: Member | None  # None for a name that has only played, such as the learner's


class MatchUp(NamedTuple):
    """Its fields are keys of the command line's JSON."""

    names: list[str]
    mean: list[float]
    games: int


class Moment(NamedTuple):
    time: float  # seconds since 1970
    games: int  # played by then
    ratings: dict[str, float]  # of those who had played by then


def totals(pool: Pool) -> Totals:
    """Count what has been read of the pool. It does not look at storage, so it agrees with the call before it."""
    core = core_of(pool)
    with core.ledger.lock:
        results = core.ledger.results
        return Totals(core.storage.url, len(core.roster.names), len(results), sum(results.games))


def standings(pool: Pool) -> list[Standing]:
    """Return each name's rating and number of games, highest first."""
    core = core_of(pool)
    rated = pool.ratings()
    with core.ledger.lock:
        games = _games_by_name(core.ledger.results)
    rows = []
    for name, rating in rated.items():
        member = member_named(core, name) if name in core.roster.added else None
        rows.append(Standing(name, rating, games.get(name, 0), member))
    return sorted(rows, key=lambda row: row.rating, reverse=True)


def _games_by_name(results: Results) -> dict[str, int]:
    cells = results.cells(mirrored=False)
    seats = np.sort(cells.seats, axis=1)
    is_first_seat = np.diff(seats, axis=1, prepend=-1) != 0  # a game against itself is one game
    counted = cells.games[:, None] * is_first_seat
    games = np.bincount(seats.ravel(), counted.ravel(), len(results.names))
    return dict(zip(results.names, map(int, games), strict=True))


def match_ups(table: Payoffs) -> list[MatchUp]:
    """Return those that were played."""
    cells = cells_of(table)
    means = cells.totals / cells.games[:, None]
    played = []
    for seats, mean, games in zip(cells.seats.tolist(), means.tolist(), cells.games.tolist(), strict=True):
        names = [axis[position] for axis, position in zip(table.names, seats, strict=True)]
        played.append(MatchUp(names, mean, games))
    return played


def is_zero_sum(table: Payoffs) -> bool:
    sums = table.mean.sum(axis=0)
    return np.allclose(np.nan_to_num(sums), 0)


def nash_or_why_not(pool: Pool) -> tuple[list[Mixture] | None, str | None]:
    try:
        return pool.nash(), None
    except (ValueError, ImportError) as error:
        return None, str(error)


def first_result_time(pool: Pool) -> float:
    """Return seconds since 1970. There must be a result."""
    ledger = core_of(pool).ledger
    with ledger.lock:
        return min(ledger.results.times) / _NANOSECONDS


def ratings_over_time(pool: Pool, points: int = 20) -> list[Moment]:
    """Return the ratings at even steps through the results. The last is that of the newest result."""
    core = core_of(pool)
    core.refresh()
    with core.ledger.lock:
        results = core.ledger.results
        if not len(results):
            return []
        members = list(core.roster.names)
        times = np.array(results.times)
        games = np.array(results.games)
        counts = np.ceil(np.arange(1, points + 1) * len(times) / points).astype(np.int64)  # of results, at each point
        moments = []
        for stop in np.unique(np.sort(times)[counts - 1]).tolist():
            played = int(games[times <= stop].sum())
            moments.append(Moment(stop / _NANOSECONDS, played, ratings(results, members, until=stop)))
        return moments
