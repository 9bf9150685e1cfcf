"""`pool`: members, ratings, payoffs and the Nash mixture."""

import math
from typing import Any

from rlstash.cli import output
from rlstash.pool import Payoffs, Pool, nxdo
from rlstash.pool.member import entry_of
from rlstash.pool.nash import Mixture
from rlstash.pool.overview import Standing, Totals, is_zero_sum, match_ups, nash_or_why_not, standings, totals
from rlstash.pool.payoffs import cells_of

_GRID = 30  # names along an axis, beyond which a table is printed as a list of match-ups
_DENSE = 1_000_000  # cells, beyond which JSON holds only that list
_OVERVIEW = 50  # rows


def summary(counted: Totals) -> str:
    return f"{output.count(counted.members, 'member')}, {output.count(counted.games, 'game')}"


def overview(pool: Pool, json: bool) -> None:
    with output.progress("Rating"):
        rows = standings(pool)
        mixtures, why_no_nash = nash_or_why_not(pool)
        table = pool.payoffs()
    if json:
        output.as_json(
            {
                "members": _members_json(pool),
                "ratings": _ratings_json(rows),
                "payoffs": _payoffs_json(table),
                "nash": mixtures,
                "why_no_nash": why_no_nash,
            }
        )
        return

    counted = totals(pool)
    output.say(f"{counted.url}: {summary(counted)}")
    if not rows:
        return
    output.say()
    _print_standings(rows[:_OVERVIEW])
    if len(rows) > _OVERVIEW:
        output.say(f"{len(rows) - _OVERVIEW:,} more: see `rlstash pool ratings` and `rlstash pool members`.")
    output.say()
    played = len(cells_of(table).games)
    if played <= _OVERVIEW or _is_grid(table):
        _print_payoffs(table)
    else:
        output.say(f"{played:,} match-ups were played: see `rlstash pool payoffs` or `rlstash report`.")
    output.say()
    if mixtures:
        _print_nash(mixtures)
    else:
        output.say(why_no_nash)


def members(pool: Pool, json: bool) -> None:
    if json:
        output.as_json(_members_json(pool))
        return
    lines = []
    for member in pool.members():
        added = output.moment(entry_of(member).time)
        meta = output.brief(member.meta) if member.meta else ""
        lines.append((member.name, member.player, added, member.parent or "", meta))
    output.table(["name", "player", "added", "parent", "meta"], lines, left=(0, 2, 3, 4))


def ratings(pool: Pool, json: bool) -> None:
    with output.progress("Rating"):
        rows = standings(pool)
    if json:
        output.as_json(_ratings_json(rows))
    else:
        _print_standings(rows)


def payoffs(pool: Pool, json: bool) -> None:
    table = pool.payoffs()
    if json:
        output.as_json(_payoffs_json(table))
    else:
        _print_payoffs(table)


def nash(pool: Pool, json: bool) -> None:
    with output.progress("Solving"):
        mixtures = pool.nash()
    if json:
        output.as_json(mixtures)
    else:
        _print_nash(mixtures)


def import_table(table: str, location: str, policies: str | None) -> None:
    nxdo.read_table(table)  # so that a wrong file makes no pool
    with Pool(location) as pool, output.progress("Importing") as progress:
        new = nxdo.import_table(pool, table, policies, progress)
    output.say(f"Added {output.count(new.members, 'member')} and {output.count(new.games, 'game')} to {location}.")


def _members_json(pool: Pool) -> list[dict[str, Any]]:
    return [
        {
            "name": member.name,
            "player": member.player,
            "parent": member.parent,
            "time": entry_of(member).time,
            "meta": member.meta,
        }
        for member in pool.members()
    ]


def _ratings_json(rows: list[Standing]) -> dict[str, float]:
    return {row.name: row.rating for row in rows}


def _payoffs_json(table: Payoffs) -> dict[str, Any]:
    if math.prod(map(len, table.names)) > _DENSE:
        return {"names": table.names, "match_ups": [match_up._asdict() for match_up in match_ups(table)]}
    return {"names": table.names, "mean": table.mean.tolist(), "games": table.games.tolist()}


def _is_grid(table: Payoffs) -> bool:
    return len(table.names) == 2 and max(map(len, table.names)) <= _GRID


def _print_standings(rows: list[Standing]) -> None:
    lines = []
    for row in rows:
        line: list[object] = [row.name, f"{row.rating:.0f}", row.games]
        if row.member is None:
            line += ["", "(not a member)"]
        else:
            line += [row.member.player, row.member.parent or ""]
        lines.append(line)
    output.table(["name", "rating", "games", "player", "parent"], lines, left=(0, 4))


def _print_payoffs(table: Payoffs) -> None:
    if not len(cells_of(table).games):
        output.say("No games yet.")
    elif _is_grid(table):
        _print_grid(table, 0, "rows")
        if not is_zero_sum(table):
            _print_grid(table, 1, "columns")
    else:
        _print_match_ups(table)


def _print_grid(table: Payoffs, player: int, side: str) -> None:
    row_names, column_names = table.names
    output.say(f"Mean payoff of player {player} ({side}):")
    lines = []
    for name, means in zip(row_names, table.mean[player].tolist(), strict=True):
        lines.append([name, *map(_payoff, means)])
    output.table(["", *column_names], lines, fold=True)


def _print_match_ups(table: Payoffs) -> None:
    seats = range(len(table.names))
    header = [f"player {seat}" for seat in seats] + [f"payoff {seat}" for seat in seats] + ["games"]
    lines = [(*match_up.names, *map(_payoff, match_up.mean), match_up.games) for match_up in match_ups(table)]
    output.table(header, lines, left=seats)


def _payoff(mean: float) -> str:
    return "-" if math.isnan(mean) else f"{mean:.3g}"


def _print_nash(mixtures: list[Mixture]) -> None:
    lines = []
    for player, mixture in enumerate(mixtures):
        lines += [(name, player, f"{probability:.4f}") for name, probability in mixture.items() if probability > 0]
    output.table(["Nash mixture", "player", "probability"], lines)
