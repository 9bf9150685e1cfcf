"""A run's page: metric curves, bytes per part, checkpoints and config."""

import math
from typing import NamedTuple

from rlstash.cli import output
from rlstash.cli.listing import metric_cells, size_cells, size_titles, why_kept
from rlstash.cli.report import page
from rlstash.cli.report.page import COLOURS, Html, section, tag
from rlstash.commands.listing import Listing, Row, list_checkpoints
from rlstash.commands.report import Details, newest_details
from rlstash.store.metric_history import MetricHistory

_MOST_CHARTS = 40
_MOST_KEPT_MARKS = 300  # more than this only thicken the line
_MOST_ROWS = 2000
_LARGEST_DRAWN = 1e300  # more overflows an axis
_CHART_HEIGHT_INCHES = 2.8


class _Mark(NamedTuple):
    """How a checkpoint shows on a curve."""

    label: str
    symbol: str  # in the legend
    marker: str  # Matplotlib's
    colour: str
    size: int


_BEST = _Mark("best", "★", "*", COLOURS[1], 14)
_TAGGED = _Mark("tagged", "◆", "D", COLOURS[2], 6)
_KEPT = _Mark("kept", "●", "o", COLOURS[0], 4)
_DUE = _Mark("to be deleted", "●", "o", "#94a3b8", 4)
_MARKS = [_BEST, _TAGGED, _KEPT, _DUE]  # the earlier ones are drawn on top


def run_page(location: str) -> str:
    listing = list_checkpoints(location)
    summary = output.count(len(listing.rows), "checkpoint")
    if listing.rows and (listing.rows[-1].ranks or 1) > 1:
        summary += f", {listing.rows[-1].ranks:,} ranks"
    if listing.run and listing.run.finished:
        summary += ", finished"
    sections = _sections(listing, newest_details(location)) if listing.rows else []
    return page.document(listing.run.url if listing.run else location, summary, *sections)


def _sections(listing: Listing, newest: Details | None) -> list[Html]:
    if newest is None:
        return [_curves(listing.rows, {}), _checkpoints(listing)]
    return [_curves(listing.rows, newest.metric_history), _parts(newest), _checkpoints(listing), _config(newest)]


def _curves(rows: list[Row], metric_history: MetricHistory) -> Html:
    metric_history = metric_history | {row.step or 0: row.metrics for row in rows}
    current_first = [*(row.metrics for row in rows), *metric_history.values()]
    names = list(dict.fromkeys(name for metrics in current_first for name in metrics))
    if not names:
        return section("Metrics", "None were recorded. Add them with run.record(...) or run.save(..., metrics=...).")
    width = page.INCHES if len(names) == 1 else page.INCHES / 2
    charts = []
    for name in names[:_MOST_CHARTS]:
        curve = _curve(rows, metric_history, name, width)
        charts.append(tag("div", tag("h3", name), curve))
    note = "The marks are the checkpoints that remain. Each line also runs through a sample of the deleted ones."
    if len(names) > _MOST_CHARTS:
        note += f" {_MOST_CHARTS} metrics are drawn; the table has all that remain."
    return section("Metrics", note, _legend(rows), tag("div", *charts, class_="charts"))


def _legend(rows: list[Row]) -> Html:
    used = set(map(_mark, rows))
    return page.legend((mark.symbol, mark.colour, mark.label) for mark in _MARKS if mark in used)


def _mark(row: Row) -> _Mark:
    if "best" in row.kept:
        return _BEST
    if "tagged" in row.kept:
        return _TAGGED
    outside_a_run = row.time is None
    return _KEPT if row.kept or outside_a_run else _DUE


def _curve(rows: list[Row], metric_history: MetricHistory, name: str, width: float) -> Html:
    steps = [step for step in sorted(metric_history) if _can_draw(metric_history[step], name)]
    if not steps:
        return tag("p", "No finite value.")
    chart = page.axes(width, _CHART_HEIGHT_INCHES)
    chart.plot(steps, [metric_history[step][name] for step in steps], color=COLOURS[0], linewidth=1.3)
    for mark in reversed(_MARKS):
        if points := _points(rows, name, mark):
            marked_steps, values = zip(*points, strict=True)
            chart.plot(marked_steps, values, mark.marker, color=mark.colour, markersize=mark.size)
    chart.margins(x=0.04, y=0.12)
    page.count_along_x(chart)
    return page.svg(chart, "step")


def _can_draw(metrics: dict[str, float], name: str) -> bool:
    return abs(metrics.get(name, math.nan)) < _LARGEST_DRAWN


def _points(rows: list[Row], name: str, mark: _Mark) -> list[tuple[int, float]]:
    marked = [row for row in rows if _mark(row) is mark]
    points = [(row.step or 0, row.metrics[name]) for row in marked if _can_draw(row.metrics, name)]
    if mark is _KEPT and len(points) > _MOST_KEPT_MARKS:
        return []
    return points


def _checkpoints(listing: Listing) -> Html:
    names = listing.metric_names()
    newest_first = listing.rows[::-1]
    older = newest_first[_MOST_ROWS:]
    shown = newest_first[:_MOST_ROWS] + [row for row in older if _mark(row) in (_BEST, _TAGGED)]
    note = "Newest first."
    if left_out := len(newest_first) - len(shown):
        note += f" {left_out:,} older ones are left out."
    with_ranks = listing.has_ranks()
    lines = [_line(row, names, with_ranks) for row in shown]
    table = page.table(["step", "time", *names, *size_titles(with_ranks), "kept"], lines, left=(1, -1))
    return section("Checkpoints", note, table)


def _line(row: Row, metrics: list[str], with_ranks: bool) -> list[str]:
    step = "-" if row.step is None else f"{row.step:,}"
    sizes = size_cells(row, with_ranks)
    return [step, output.moment(row.time), *metric_cells(row, metrics), *sizes, why_kept(row) or row.problem or ""]


def _parts(newest: Details) -> Html:
    labelled = [(part.names[0] or "(root)", part) for part in newest.parts]
    if others := newest.other_parts:
        labelled.append((output.count(len(others.names), "other part"), others))
    largest = max((part.in_memory for _, part in labelled), default=0)
    lines = []
    for label, part in labelled:
        bar = page.bar(part.in_memory / (largest or 1))
        lines.append((label, part.arrays, output.size(part.in_memory), output.size(part.stored), bar))
    note = "Arrays only." if newest.step is None else f"Arrays only, at step {newest.step:,}."
    if newest.ranks > 1:
        note += f" Sizes are summed over {newest.ranks:,} ranks, which store once what they have in common."
    return section("Bytes per part", note, page.table(["part", "arrays", "in memory", "stored", ""], lines))


def _config(newest: Details) -> Html:
    lines = [(key, output.brief(value, page.CONFIG_WIDTH)) for key, value in newest.config.items()]
    if not lines and not newest.parent:
        return Html()
    note = f"Started from {newest.parent}." if newest.parent else ""
    table = page.table(["name", "value"], lines, left=(0, 1)) if lines else ""
    return section("Config", note, table)
