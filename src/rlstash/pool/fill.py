"""Playing the match-ups that lack games."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from typing import TYPE_CHECKING, Any, NamedTuple

from rlstash.pool.member import Member
from rlstash.pool.payoffs import played

if TYPE_CHECKING:
    from rlstash.pool.pool import Pool

Play = Callable[[tuple[Member, ...], int], Sequence[float]]

_IN_FLIGHT = 512


class _Match(NamedTuple):
    members: tuple[Member, ...]
    games: int
    match_id: bytes


def fill(
    pool: "Pool", axes: list[list[str]], play: Play, games: int, symmetric: bool, executor: Executor | None
) -> None:
    def record(match: _Match, payoffs: Any) -> None:
        try:
            pool._record(match.members, payoffs, match.games, symmetric, match.match_id)
        except (TypeError, ValueError) as error:
            raise type(error)(f"play({match.members!r}, {match.games}) returned {payoffs!r}. {error}") from None

    # More than one round is needed only if another process, wanting fewer games, got in first.
    while matches := _lacking(pool, axes, games, symmetric):
        if executor is None:
            for match in _unclaimed(pool, matches):
                record(match, play(match.members, match.games))
                pool.flush()
        else:
            _spread(pool, _unclaimed(pool, matches), play, record, executor)


def _lacking(pool: "Pool", axes: list[list[str]], games: int, symmetric: bool) -> list[_Match]:
    pool._refresh()
    with pool._ledger.lock:
        results = pool._ledger.results
        cells = played(results, axes)
        counts = dict(zip(map(tuple, cells.seats.tolist()), cells.games.tolist(), strict=True))
        least: dict[tuple[str, ...], tuple[tuple[str, ...], int]] = {}  # per match-up: a seating, and the fewest games
        for cell in itertools.product(*(range(len(axis)) for axis in axes)):
            if (have := counts.get(cell, 0)) < games:
                names = tuple(axis[position] for axis, position in zip(axes, cell, strict=True))
                key = tuple(sorted(names)) if symmetric else names
                seating, fewest = least.get(key, (names, have))
                least[key] = seating, min(have, fewest)
        members = {name: pool._member(name) for axis in axes for name in axis}
        matches = []
        for key, (names, have) in least.items():
            # Whoever sees this cell with this many games makes the same id, so their results count once.
            ids = (f"fill:{key!a}:{have}:{attempt}".encode() for attempt in itertools.count())
            match_id = next(match_id for match_id in ids if match_id not in results.matches)
            matches.append(_Match(tuple(members[name] for name in names), games - have, match_id))
        return matches


def _unclaimed(pool: "Pool", matches: list[_Match]) -> Iterator[_Match]:
    for match in matches:
        pool._refresh_if_stale()
        if match.match_id not in pool._ledger.results.matches:
            yield match


def _spread(
    pool: "Pool", matches: Iterator[_Match], play: Play, record: Callable[[_Match, Any], None], executor: Executor
) -> None:
    """Workers only play. Their results are recorded here, so a task that is run twice still counts once."""
    running: dict[Future[Any], _Match] = {}
    failure: Exception | None = None
    try:
        while True:
            try:
                for match in itertools.islice(matches, 0 if failure else _IN_FLIGHT - len(running)):
                    running[executor.submit(play, match.members, match.games)] = match
            except Exception as error:
                failure = error
            if failure:  # what has started is worth waiting for
                running = {future: match for future, match in running.items() if not future.cancel()}
            if not running:
                break
            done = wait(running, return_when=FIRST_COMPLETED).done
            for future in [each for each in running if each in done]:  # in order, so that the first failure is raised
                try:
                    record(running.pop(future), future.result())
                except Exception as error:
                    failure = failure or error
            pool.flush()
    finally:
        for future in running:
            future.cancel()
    if failure:
        raise failure
