"""`pool`: members, ratings, payoffs and the Nash mixture."""

import math
from typing import Any

import numpy as np

from rlstash.cli import output
from rlstash.pool import Pool, nxdo
from rlstash.pool.member import entry_of
from rlstash.pool.payoffs import Payoffs, cells_of
from rlstash.pool.pool import core_of
from rlstash.storage import locate_file

_GRID = 30  # names along an axis, beyond which a table is printed as a list of match-ups
_DENSE = 1_000_000  # cells, beyond which JSON holds only that list
_OVERVIEW = 50  # rows


def standings(pool: Pool) -> list[dict[str, Any]]:
    """Return each name's rating and number of games, highest first."""
    rated, results = pool.ratings(), core_of(pool).ledger.results
    cells = results.cells(mirrored=False)
    seats = np.sort(cells.seats, axis=1)
    counted = cells.games[:, None] * (np.diff(seats, axis=1, prepend=-1) != 0)  # a game against itself is one game
    totals = np.bincount(seats.ravel(), counted.ravel(), len(results.names))
    games, added = dict(zip(results.names, map(int, totals), strict=True)), core_of(pool).roster.added
    rows = [
        {"name": name, "rating": rated[name], "games": games.get(name, 0), "member": name in added} for name in rated
    ]
    return sorted(rows, key=lambda row: -rated[str(row["name"])])


def summary(pool: Pool) -> str:
    games = sum(core_of(pool).ledger.results.games)
    return f"{output.count(len(core_of(pool).roster.names), 'member')}, {output.count(games, 'game')}"


def mixtures(pool: Pool) -> tuple[list[dict[str, float]] | None, str | None]:
    """Return the Nash mixture, or why there is none."""
    try:
        return pool.nash(), None
    except (ValueError, ImportError) as error:
        return None, str(error)


def overview(pool: Pool, json: bool) -> None:
    with output.progress("Rating"):
        rated, (mixture, why_not), table = standings(pool), mixtures(pool), pool.payoffs()
    if json:
        ratings = {row["name"]: row["rating"] for row in rated}
        found = {"members": _members(pool), "ratings": ratings, "payoffs": _payoffs(table)}
        return output.as_json(found | {"nash": mixture, "why_no_nash": why_not})
    output.say(f"{core_of(pool).storage.url}: {summary(pool)}")
    if not rated:
        return
    output.say()
    _print_standings(pool, rated[:_OVERVIEW])
    if len(rated) > _OVERVIEW:
        output.say(f"{len(rated) - _OVERVIEW:,} more: see `rlstash pool ratings` and `rlstash pool members`.")
    output.say()
    if (played := len(cells_of(table).games)) <= _OVERVIEW or _is_grid(table):
        _print_payoffs(table)
    else:
        output.say(f"{played:,} match-ups were played: see `rlstash pool payoffs` or `rlstash report`.")
    output.say()
    _print_nash(mixture) if mixture else output.say(why_not)


def members(pool: Pool, json: bool) -> None:
    rows = _members(pool)
    if json:
        return output.as_json(rows)
    lines = [
        (row["name"], row["player"], output.moment(row["time"]), row["parent"] or "", meta)
        for row in rows
        for meta in [output.brief(row["meta"]) if row["meta"] else ""]
    ]
    output.table(["name", "player", "added", "parent", "meta"], lines, left=(0, 2, 3, 4))


def ratings(pool: Pool, json: bool) -> None:
    with output.progress("Rating"):
        rows = standings(pool)
    output.as_json({row["name"]: row["rating"] for row in rows}) if json else _print_standings(pool, rows)


def payoffs(pool: Pool, json: bool) -> None:
    output.as_json(_payoffs(pool.payoffs())) if json else _print_payoffs(pool.payoffs())


def nash(pool: Pool, json: bool) -> None:
    with output.progress("Solving"):
        mixture = pool.nash()
    output.as_json(mixture) if json else _print_nash(mixture)


def import_table(table: str, location: str, policies: str | None) -> None:
    nxdo._read(*locate_file(table))  # before the pool is made
    with Pool(location) as pool, output.progress("Importing") as progress:
        new = nxdo.import_table(pool, table, policies, progress)
    output.say(f"Added {output.count(new.members, 'member')} and {output.count(new.games, 'game')} to {location}.")


def _members(pool: Pool) -> list[dict[str, Any]]:
    return [
        {
            "name": each.name,
            "player": each.player,
            "parent": each.parent,
            "time": entry_of(each).time,
            "meta": each.meta,
        }
        for each in pool.members()
    ]


def _played(table: Payoffs) -> list[dict[str, Any]]:
    axes, cells = table.names, cells_of(table)
    means = cells.totals / cells.games[:, None]
    return [
        {"names": [axis[at] for axis, at in zip(axes, seats, strict=True)], "mean": mean, "games": games}
        for seats, mean, games in zip(cells.seats.tolist(), means.tolist(), cells.games.tolist(), strict=True)
    ]


def _payoffs(table: Payoffs) -> dict[str, Any]:
    if math.prod(map(len, table.names)) > _DENSE:
        return {"names": table.names, "match_ups": _played(table)}
    return {"names": table.names, "mean": table.mean.tolist(), "games": table.games.tolist()}


def _is_grid(table: Payoffs) -> bool:
    return len(table.names) == 2 and max(map(len, table.names)) <= _GRID


def _print_standings(pool: Pool, rows: list[dict[str, Any]]) -> None:
    lines = []
    for row in rows:
        member = pool[row["name"]] if row["member"] else None
        about = (member.player, member.parent or "") if member else ("", "(not a member)")
        lines.append((row["name"], f"{row['rating']:.0f}", row["games"], *about))
    output.table(["name", "rating", "games", "player", "parent"], lines, left=(0, 4))


def _print_payoffs(table: Payoffs) -> None:
    axes = table.names
    if not len(cells_of(table).games):
        output.say("No games yet.")
    elif _is_grid(table):
        mean = table.mean
        for player in range(1 if np.allclose(np.nan_to_num(mean.sum(axis=0)), 0) else 2):
            output.say(f"Mean payoff of player {player} ({('rows', 'columns')[player]}):")
            lines = [["-" if math.isnan(x) else f"{x:.3g}" for x in row] for row in mean[player].tolist()]
            rows: list[Any] = [(name, *line) for name, line in zip(axes[0], lines, strict=True)]
            output.table(["", *axes[1]], rows, fold=True)
    else:
        seats = range(len(axes))
        header = [*(f"player {seat}" for seat in seats), *(f"payoff {seat}" for seat in seats), "games"]
        rows = [(*row["names"], *(f"{x:.3g}" for x in row["mean"]), row["games"]) for row in _played(table)]
        output.table(header, rows, left=seats)


def _print_nash(mixture: list[dict[str, float]]) -> None:
    lines = [(name, player, f"{p:.4f}") for player, own in enumerate(mixture) for name, p in own.items() if p > 0]
    output.table(["Nash mixture", "player", "probability"], lines)
