"""A pool's page: the payoff heat map, ratings over time, and the family tree."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from rlstash.cli import output, pools
from rlstash.cli.report import page
from rlstash.cli.report.page import COLOURS, Html, section, tag
from rlstash.errors import import_extra
from rlstash.pool import Member, Payoffs, Pool, overview
from rlstash.pool.nash import Mixture
from rlstash.pool.overview import Moment, Standing
from rlstash.pool.payoffs import cells_of
from rlstash.pool.results import Floats

_NUMBERS = 22  # names along an axis, up to which a cell shows its number
_NAMED = 60  # and up to which each name has its own row
_BANDS = 200  # beyond that, neighbours in the order of arrival share one of this many
_DECIMALS_BELOW = 20  # the range of payoffs below which a cell's number has decimals
_DARK = 0.35  # from the middle of the colour scale, beyond which a cell's number is white
_POINTS = 20  # of a curve of ratings, each of which is a fit of its own
_FEW_POINTS = 8
_MANY_RESULTS = 200_000  # from which on a curve has the few
_FAINT = 60  # curves behind those of the leaders
_INDENTS = 20

_LOW_COLOUR = "#dc2626"
_EVEN_COLOUR = "#fffbf5"
_EVEN_OUTLINE = "#94a3b8"
_HIGH_COLOUR = "#2563eb"
_UNPLAYED_COLOUR = "#e5e7eb"
_FAINT_COLOUR = "#d5dbe4"


def pool_page(pool: Pool) -> str:
    rows = overview.standings(pool)
    sections = []
    if rows:
        sections = [_payoffs(pool.payoffs()), _history(pool, rows), _ratings(pool, rows), _family_tree(pool, rows)]
    counted = overview.totals(pool)
    return page.document(counted.url, pools.summary(counted), *sections)


class _HeatMap(NamedTuple):
    row_names: list[str]
    column_names: list[str]
    mean: Floats  # NaN where unplayed
    games: Floats
    low: float  # the ends of the colour scale
    high: float


def _payoffs(table: Payoffs) -> Html:
    if not len(cells_of(table).games):
        return section("Payoffs", "No games yet.")
    longest = max(map(len, table.names[:2]))
    draw = _as_table if longest <= _NAMED else _as_image
    drawn = []
    for player, heat_map in enumerate(_heat_maps(table)):
        drawn += [tag("h3", f"Mean payoff of player {player}"), draw(heat_map)]
    note = "Rows are player 0's, columns player 1's, in order of arrival. Blue is high, red is low, grey is unplayed."
    if len(table.names) > 2:
        note += " Each cell is a mean over the other players."
    if longest > _BANDS:
        note += " Each cell is a mean over neighbouring members."
    return section("Payoffs", note, *drawn)


def _heat_maps(table: Payoffs) -> list[_HeatMap]:
    """Return one for each player, or just the first of a constant-sum game."""
    cells = cells_of(table)
    row_names, column_names, *_ = table.names
    rows = min(len(row_names), _BANDS)
    columns = min(len(column_names), _BANDS)
    bands = (cells.seats[:, 0] * rows // len(row_names), cells.seats[:, 1] * columns // len(column_names))

    def summed(by_cell: np.ndarray) -> Floats:
        grid = np.zeros((rows, columns))
        np.add.at(grid, bands, by_cell)
        return grid

    games = summed(cells.games)
    sums = cells.totals.sum(axis=1) / cells.games
    is_constant_sum = len(table.names) == 2 and np.allclose(sums, sums[0], atol=1e-6)
    heat_maps = []
    for player in range(1 if is_constant_sum else len(table.names)):
        mean = np.divide(summed(cells.totals[:, player]), games, out=np.full(games.shape, np.nan), where=games > 0)
        even = sums[0] / 2 if is_constant_sum else (np.nanmin(mean) + np.nanmax(mean)) / 2
        reach = np.nanmax(np.abs(mean - even)) or 1
        heat_maps.append(_HeatMap(row_names, column_names, mean, games, even - reach, even + reach))
    return heat_maps


def _colour_scale() -> Any:
    blend = import_extra("matplotlib.colors", "report").LinearSegmentedColormap.from_list
    return blend("payoff", [_LOW_COLOUR, _EVEN_COLOUR, _HIGH_COLOUR]).with_extremes(bad=_UNPLAYED_COLOUR)


def _as_table(heat_map: _HeatMap) -> Html:
    row_names, column_names, mean, games, low, high = heat_map
    shares = (mean - low) / (high - low)
    rgb = _colour_scale()(shares, bytes=True)[..., :3]
    has_numbers = max(mean.shape) <= _NUMBERS
    decimals = 2 if high - low < _DECIMALS_BELOW else 0

    def cell(i: int, j: int) -> Html:
        style = f"background:#{bytes(rgb[i, j]).hex()}"
        if abs(shares[i, j] - 0.5) > _DARK:
            style += ";color:white"
        result = f"{mean[i, j]:.4g} over {output.count(int(games[i, j]), 'game')}" if games[i, j] else "unplayed"
        shown = f"{mean[i, j]:z.{decimals}f}" if has_numbers and games[i, j] else ""
        return tag("td", shown, style=style, title=f"{row_names[i]} against {column_names[j]}: {result}")

    def heading(name: str) -> Html:
        return tag("th", tag("div", name), title=name)

    head = tag("thead", tag("tr", tag("th"), *map(heading, column_names)))
    lines = []
    for i, name in enumerate(row_names):
        cells = [cell(i, j) for j in range(len(column_names))]
        lines.append(tag("tr", heading(name), *cells))
    grid = tag("table", head, tag("tbody", *lines), class_="heat" if has_numbers else "heat dense")
    keys = [
        ("■", _LOW_COLOUR, f"{low:z.3g}"),
        ("□", _EVEN_OUTLINE, f"{(low + high) / 2:z.3g}"),
        ("■", _HIGH_COLOUR, f"{high:z.3g}"),
    ]
    return tag("div", grid, page.legend(keys), class_="scroll tall")


def _as_image(heat_map: _HeatMap) -> Html:
    chart = page.axes(page.INCHES, height=7)
    chart.grid(False)
    image = chart.imshow(
        heat_map.mean,
        cmap=_colour_scale(),
        vmin=heat_map.low,
        vmax=heat_map.high,
        extent=(0, len(heat_map.column_names), len(heat_map.row_names), 0),
        aspect="auto",
        interpolation="none",
    )
    chart.figure.colorbar(image, shrink=0.6).outline.set_visible(False)
    return page.svg(chart, "player 1, in order of arrival", "player 0, in order of arrival")


def _history(pool: Pool, rows: list[Standing]) -> Html:
    points = _POINTS if overview.totals(pool).results < _MANY_RESULTS else _FEW_POINTS
    moments = overview.ratings_over_time(pool, points)
    if not moments:
        return Html()
    ranked = [row.name for row in rows if row.name in moments[-1].ratings]
    start = output.moment(overview.first_result_time(pool))
    note = f"From {start} to {output.moment(moments[-1].time)}. Each point fits the games played by then."
    return section("Ratings over time", note, *_legend_and_chart(moments, ranked))


def _legend_and_chart(moments: list[Moment], ranked: list[str]) -> tuple[Html, Html]:
    colours = _named_curves(ranked)
    others = [name for name in ranked if name not in colours]
    faint = others[:: max(1, math.ceil(len(others) / _FAINT))]

    chart = page.axes(page.INCHES, height=3.4)
    for name in faint:
        _plot_ratings(chart, moments, name, _FAINT_COLOUR)
    for name in reversed(colours):  # the leader is drawn on top
        _plot_ratings(chart, moments, name, colours[name])
    page.count_along_x(chart)

    keys = [("●", colour, name) for name, colour in colours.items()]
    if others:
        keys.append(("●", _FAINT_COLOUR, "others" if faint == others else f"{len(faint)} of the others"))
    return page.legend(keys), page.svg(chart, "games played", "rating")


def _named_curves(ranked: list[str]) -> dict[str, str]:
    """Give colours to names all over the ranking: a league's highest are its newest, which have no past to draw."""
    ranks = np.linspace(0, len(ranked) - 1, len(COLOURS))
    names = dict.fromkeys(ranked[round(rank)] for rank in ranks)
    return dict(zip(names, COLOURS, strict=False))


def _plot_ratings(chart: Any, moments: list[Moment], name: str, colour: str) -> None:
    games = [moment.games for moment in moments]  # they come in bursts, so the clock would pile the points up
    ratings = [moment.ratings.get(name, np.nan) for moment in moments]
    chart.plot(games, ratings, "o-", color=colour, linewidth=1.4, markersize=3)


def _ratings(pool: Pool, rows: list[Standing]) -> Html:
    mixtures, why_no_nash = overview.nash_or_why_not(pool)
    shares = _nash_shares(mixtures or [])
    lowest = rows[-1].rating
    spread = rows[0].rating - lowest or 1
    lines = []
    for row in rows:
        line: list[object]
        if row.member is None:
            line = [tag("span", row.name, tag("small", " (not a member)")), ""]
        else:
            line = [row.name, row.member.player]
        line.append(f"{row.games:,}")
        if mixtures:
            line.append(shares.get(row.name, ""))
        line += [f"{row.rating:.0f}", page.bar((row.rating - lowest) / spread)]
        lines.append(line)

    header = ["name", "player", "games"]
    if mixtures:
        header.append("Nash mixture")
    header += ["rating", ""]
    note = "Bradley-Terry, on the Elo scale."
    if why_no_nash:
        reason, _, _details = why_no_nash.partition(":")
        note += f" {reason.rstrip('.')}."
    return section("Ratings", note, page.table(header, lines))


def _nash_shares(mixtures: list[Mixture]) -> dict[str, str]:
    """A name that is in both players' mixtures shows its share of player 0's."""
    shares: dict[str, str] = {}
    for mixture in mixtures:
        for name, probability in mixture.items():
            if probability > 0:
                shares.setdefault(name, f"{probability:.1%}")
    return shares


class _Descendant(NamedTuple):
    """A member's line in the family tree."""

    name: str
    parent: str | None
    depth: int
    branches: bool  # else it stands straight under its parent
    has_children: bool


def _family_tree(pool: Pool, rows: list[Standing]) -> Html:
    descendants = _descendants(pool.members())
    if all(each.parent is None for each in descendants):
        return section("Family tree", "No member has a parent. Give one with pool.add(..., parent=...).")
    rated = {row.name: row.rating for row in rows}
    lines = [_family_tree_line(each, rated.get(each.name)) for each in descendants]
    note = "A member descends from the one above it on its line. An open circle has no parent."
    return section("Family tree", note, tag("div", *lines, class_="scroll"))


def _descendants(members: list[Member]) -> list[_Descendant]:
    """The child with most descendants stays under its parent, so that no line of descent drifts off the page."""
    names = {member.name for member in members}
    children: dict[str | None, list[str]] = defaultdict(list)  # newest first; under None, those with no parent
    family_sizes: dict[str | None, int] = defaultdict(lambda: 1)
    for member in reversed(members):  # a parent arrives before its children
        parent = member.parent if member.parent in names else None
        children[parent].append(member.name)
        family_sizes[parent] += family_sizes[member.name]

    def descendant(name: str, parent: str | None, depth: int, branches: bool = False) -> _Descendant:
        return _Descendant(name, parent, depth, branches, has_children=bool(children[name]))

    ordered = []
    stack = [descendant(name, None, 0) for name in children[None]]
    while stack:
        current = stack.pop()
        ordered.append(current)
        if current.has_children:
            main_line = max(children[current.name], key=family_sizes.__getitem__)
            stack.append(descendant(main_line, current.name, current.depth))
            for child in children[current.name]:
                if child != main_line:
                    stack.append(descendant(child, current.name, current.depth + 1, branches=True))
    return ordered


def _family_tree_line(member: _Descendant, rating: float | None) -> Html:
    indents = member.depth - 1 if member.branches else member.depth
    rails = "│ " * min(indents, _INDENTS)
    if member.branches:
        rails += "├─"
    stems = []
    if member.parent is not None and not member.branches:
        stems.append("up")
    if member.has_children:
        stems.append("down")
    dot = tag("b", "○" if member.parent is None else "●", class_=" ".join(stems))
    notes = []
    if rating is not None:
        notes.append(f"rating {rating:.0f}")
    if member.parent is not None:
        notes.append(f"from {member.parent}")
    return tag("div", tag("i", rails, dot), member.name, tag("small", ", ".join(notes)), class_="line")
