"""A pool's page: the payoff heat map, ratings over time, and lineage."""

from collections import defaultdict
from typing import Any

import numpy as np

from rlstash.cli import output, pools
from rlstash.cli.report import page
from rlstash.cli.report.page import COLOURS, Html, section, tag
from rlstash.errors import import_extra
from rlstash.pool import Pool, upkeep
from rlstash.pool.payoffs import cells_of
from rlstash.pool.pool import core_of
from rlstash.pool.results import Floats

_NUMBERS = 22  # names along an axis, up to which a cell shows its number
_NAMED = 60  # and up to which each name has its own row
_BANDS = 200  # beyond that, neighbours in the order of arrival share one of this many
_FAINT = 60  # curves behind those of the leaders
_INDENTS = 20
_LOW, _HIGH = "#dc2626", "#2563eb"


def pool_page(pool: Pool) -> str:
    rows = pools.standings(pool)
    sections = [_heat_maps(pool), _history(pool, rows), _ratings(pool, rows), _lineage(pool, rows)] if rows else []
    return page.document(core_of(pool).storage.url, pools.summary(pool), *sections)


def _heat_maps(pool: Pool) -> Html:
    table = pool.payoffs()
    axes, cells = table.names, cells_of(table)  # the whole table of a large pool would not fit in memory
    if not len(cells.games):
        return section("Payoffs", "No games yet.")
    shape = [min(len(axis), _BANDS) for axis in axes[:2]]
    at = tuple(cells.seats[:, seat] * shape[seat] // len(axes[seat]) for seat in (0, 1))
    games, maps = np.zeros(shape), []
    np.add.at(games, at, cells.games)
    sums = cells.totals.sum(axis=1) / cells.games
    constant_sum = len(axes) == 2 and np.allclose(sums, sums[0], atol=1e-6)
    for player in range(1 if constant_sum else len(axes)):
        totals = np.zeros(shape)
        np.add.at(totals, at, cells.totals[:, player])
        mean = np.divide(totals, games, out=np.full(shape, np.nan), where=games > 0)
        even = sums[0] / 2 if constant_sum else (np.nanmin(mean) + np.nanmax(mean)) / 2
        reach = np.nanmax(np.abs(mean - even)) or 1
        draw = _named if max(shape) <= _NAMED else _banded
        maps += [tag("h3", f"Mean payoff of player {player}"), draw(axes, mean, games, even - reach, even + reach)]
    note = "Rows are player 0's, columns player 1's, in order of arrival. Blue is high, red is low, grey is unplayed."
    note += " Each cell is a mean over the other players." * (len(axes) > 2)
    note += " Each cell is a mean over neighbouring members." * (max(map(len, axes[:2])) > _BANDS)
    return section("Payoffs", note, *maps)


def _colours() -> Any:
    blend = import_extra("matplotlib.colors", "report").LinearSegmentedColormap.from_list
    return blend("payoff", [_LOW, "#fffbf5", _HIGH]).with_extremes(bad="#e5e7eb")


def _named(axes: list[list[str]], mean: Floats, games: Floats, low: float, high: float) -> Html:
    shares = (mean - low) / (high - low)
    colours, roomy = _colours()(shares, bytes=True), max(mean.shape) <= _NUMBERS

    def cell(i: int, j: int) -> Html:
        result = f"{mean[i, j]:.4g} over {output.count(int(games[i, j]), 'game')}" if games[i, j] else "unplayed"
        style = f"background:#{bytes(colours[i, j, :3]).hex()}" + ";color:white" * int(abs(shares[i, j] - 0.5) > 0.35)
        shown = f"{mean[i, j]:z.{2 if high - low < 20 else 0}f}" if roomy and games[i, j] else ""
        return tag("td", shown, style=style, title=f"{axes[0][i]} against {axes[1][j]}: {result}")

    def heading(name: str) -> Html:
        return tag("th", tag("div", name), title=name)

    head = tag("thead", tag("tr", tag("th"), *map(heading, axes[1])))
    rows = [tag("tr", heading(name), *(cell(i, j) for j in range(len(axes[1])))) for i, name in enumerate(axes[0])]
    grid = tag("table", head, tag("tbody", *rows), class_="heat" + " dense" * (not roomy))
    scale = page.legend(
        [("■", _LOW, f"{low:z.3g}"), ("□", "#94a3b8", f"{(low + high) / 2:z.3g}"), ("■", _HIGH, f"{high:z.3g}")]
    )
    return tag("div", grid, scale, class_="scroll tall")


def _banded(axes: list[list[str]], mean: Floats, games: Floats, low: float, high: float) -> Html:
    chart = page.axes(10.4, 7)
    chart.grid(False)
    extent = (0, len(axes[1]), len(axes[0]), 0)
    image = chart.imshow(mean, cmap=_colours(), vmin=low, vmax=high, extent=extent, aspect="auto", interpolation="none")
    chart.figure.colorbar(image, shrink=0.6).outline.set_visible(False)
    return page.svg(chart, "player 1, in order of arrival", "player 0, in order of arrival")


def _history(pool: Pool, rows: list[dict[str, Any]]) -> Html:
    moments = upkeep.ratings_over_time(pool, 20 if len(core_of(pool).ledger.results) < 200_000 else 8)
    if not moments:
        return Html()
    names = [row["name"] for row in rows if row["name"] in moments[-1][1]]
    # Named curves are spread over the ranking: the highest of a league are its newest, which have no past to draw.
    named = list(dict.fromkeys(names[round(at)] for at in np.linspace(0, len(names) - 1, len(COLOURS))))
    others = [name for name in names if name not in named]
    # Games come in bursts, so the clock would pile the points up.
    times, games = np.array(core_of(pool).ledger.results.times) / 1e9, np.array(core_of(pool).ledger.results.games)
    chart, played = page.axes(10.4, 3.4), [games[times <= time].sum() for time, _ in moments]
    faint = [(name, "#d5dbe4") for name in others[:: -(-len(others) // _FAINT) or 1]]
    for name, colour in faint + list(zip(named, COLOURS, strict=False))[::-1]:
        curve = [ratings.get(name, np.nan) for _, ratings in moments]
        chart.plot(played, curve, "o-", color=colour, linewidth=1.4, markersize=3)
    keys = [("●", colour, name) for name, colour in zip(named, COLOURS, strict=False)]
    keys += [("●", "#d5dbe4", "others" if len(faint) == len(others) else f"{len(faint)} of the others")] * bool(others)
    page.count_along_x(chart)
    note = (
        f"From {output.moment(times.min())} to {output.moment(times.max())}. Each point fits the games played by then."
    )
    return section("Ratings over time", note, page.legend(keys), page.svg(chart, "games played", "rating"))


def _ratings(pool: Pool, rows: list[dict[str, Any]]) -> Html:
    mixture, why_not = pools.mixtures(pool)
    shares = {name: f"{p:.1%}" for own in reversed(mixture or []) for name, p in own.items() if p > 0}
    low, high = rows[-1]["rating"], rows[0]["rating"]
    lines = [
        [
            row["name"] if row["member"] else tag("span", row["name"], tag("small", " (not a member)")),
            *(pool[row["name"]].player if row["member"] else "", f"{row['games']:,}"),
            *[shares.get(row["name"], "")] * bool(mixture),
            *(f"{row['rating']:.0f}", page.bar((row["rating"] - low) / (high - low or 1))),
        ]
        for row in rows
    ]
    header = ["name", "player", "games", *["Nash mixture"] * bool(mixture), "rating", ""]
    note = f"Bradley-Terry, on the Elo scale. {(why_not or '').partition(':')[0].rstrip('.') + '.' * bool(why_not)}"
    return section("Ratings", note, page.table(header, lines))


def _lineage(pool: Pool, rows: list[dict[str, Any]]) -> Html:
    """The child with most descendants stays under its parent, so that no line of descent drifts off the page."""
    members, rated = pool.members(), {row["name"]: row["rating"] for row in rows}
    children: dict[str | None, list[str]] = defaultdict(list)
    sizes: dict[str | None, int] = defaultdict(lambda: 1)
    parents = {each.name: each.parent if each.parent is not None and each.parent in pool else None for each in members}
    for each in reversed(members):  # a parent arrives before its children
        children[parents[each.name]].append(each.name)
        sizes[parents[each.name]] += sizes[each.name]
    if len(children[None]) == len(members):
        return section("Lineage", "No member has a parent. Give one with pool.add(..., parent=...).")
    lines, todo = [], [(name, 0, False) for name in children[None]]
    while todo:
        name, depth, branches = todo.pop()
        rails = "│ " * min(depth - branches, _INDENTS) + "├─" * branches
        stems = "up " * (parents[name] is not None and not branches) + "down" * bool(children[name])
        dot = tag("b", "○" if parents[name] is None else "●", class_=stems)
        notes = [f"rating {rated[name]:.0f}"] * (name in rated) + [f"from {parents[name]}"] * bool(parents[name])
        lines.append(tag("div", tag("i", rails, dot), name, tag("small", ", ".join(notes)), class_="line"))
        heir = max(children[name], key=sizes.__getitem__, default=None)
        todo += [(heir, depth, False)] * (heir is not None)  # type: ignore[list-item]
        todo += [(child, depth + 1, True) for child in children[name] if child != heir]
    note = "A member descends from the one above it on its line. An open circle has no parent."
    return section("Lineage", note, tag("div", *lines, class_="scroll"))
