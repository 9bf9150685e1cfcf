"""Playing the match-ups that lack games."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

from rlstash.jobs import Jobs
from rlstash.pool import arguments
from rlstash.pool.core import PoolCore
from rlstash.pool.member import Member, member_named
from rlstash.pool.payoffs import played
from rlstash.pool.results import Results

Play = Callable[[tuple[Member, ...], int], Sequence[float]]
_Names = tuple[str, ...]

_IN_FLIGHT = 512


class _Match(NamedTuple):
    members: tuple[Member, ...]
    games: int
    symmetric: bool
    match_id: bytes


class _Shortfall(NamedTuple):
    seating: _Names  # the one to play
    played: int  # the fewest games in any seating of the match-up


def fill(
    core: PoolCore, axes: list[list[str]], play: Play, games: int, symmetric: bool, executor: Executor | None
) -> None:
    # More than one round is needed only if another process, wanting fewer games, got in first.
    while matches := _lacking(core, axes, games, symmetric):
        unplayed = _still_unplayed(core, matches)
        if executor is None:
            _play_here(core, unplayed, play)
        else:
            _play_in(executor, core, unplayed, play)


def _lacking(core: PoolCore, axes: list[list[str]], games: int, symmetric: bool) -> list[_Match]:
    core.refresh()
    members = {name: member_named(core, name) for axis in axes for name in axis}
    matches = []
    with core.ledger.lock:
        results = core.ledger.results
        for match_up, shortfall in _shortfalls(results, axes, games, symmetric).items():
            seated = tuple(members[name] for name in shortfall.seating)
            match_id = _match_id(results, match_up, shortfall.played)
            matches.append(_Match(seated, games - shortfall.played, symmetric, match_id))
    return matches


def _shortfalls(results: Results, axes: list[list[str]], games: int, symmetric: bool) -> dict[_Names, _Shortfall]:
    """Find the match-ups with too few games. In a symmetric game, all seatings of the same names are one match-up."""
    cells = played(results, axes)
    counts = dict(zip(map(tuple, cells.seats.tolist()), cells.games.tolist(), strict=True))
    shortfalls: dict[_Names, _Shortfall] = {}
    for cell in itertools.product(*(range(len(axis)) for axis in axes)):
        count = counts.get(cell, 0)
        if count >= games:
            continue
        seating = tuple(axis[position] for axis, position in zip(axes, cell, strict=True))
        match_up = tuple(sorted(seating)) if symmetric else seating
        first = shortfalls.setdefault(match_up, _Shortfall(seating, count))
        if count < first.played:
            shortfalls[match_up] = _Shortfall(first.seating, count)
    return shortfalls


def _match_id(results: Results, match_up: _Names, games_played: int) -> bytes:
    """Whoever sees this match-up with this many games makes the same id, so their results count once."""
    ids = (f"fill:{match_up!a}:{games_played}:{attempt}".encode() for attempt in itertools.count())
    return next(match_id for match_id in ids if match_id not in results.matches)


def _still_unplayed(core: PoolCore, matches: list[_Match]) -> Iterator[_Match]:
    """Skip the matches that another process records meanwhile."""
    for match in matches:
        core.refresh_if_stale()
        if match.match_id not in core.ledger.results.matches:
            yield match


def _play_here(core: PoolCore, matches: Iterator[_Match], play: Play) -> None:
    for match in matches:
        _record(core, match, play(match.members, match.games))
        core.ledger.outbox.flush()


def _play_in(executor: Executor, core: PoolCore, matches: Iterator[_Match], play: Play) -> None:
    """Workers only play. Their results are recorded here, so a task that is run twice still counts once."""

    def record(match: _Match, future: Future[Any]) -> None:
        _record(core, match, future.result())

    failure: Exception | None = None
    with Jobs(executor, record, _IN_FLIGHT) as jobs:
        while True:
            if failure is None:
                try:
                    _submit(jobs, matches, play)
                except Exception as error:
                    failure = error
            if failure is not None:
                jobs.cancel_waiting()  # but what has started is worth waiting for
            if jobs.is_idle():
                break
            try:
                jobs.record_done()
            except Exception as error:
                failure = failure or error
            core.ledger.outbox.flush()
    if failure is not None:
        raise failure


def _submit(jobs: Jobs[_Match], matches: Iterator[_Match], play: Play) -> None:
    while jobs.has_room():
        match = next(matches, None)
        if match is None:
            return
        jobs.submit(match, play, match.members, match.games)


def _record(core: PoolCore, match: _Match, returned: Any) -> None:
    try:
        names, payoffs = arguments.result(match.members, returned)
        core.record(names, payoffs, match.games, match.symmetric, match.match_id)
    except (TypeError, ValueError) as error:
        raise type(error)(f"play({match.members!r}, {match.games}) returned {returned!r}. {error}") from None
