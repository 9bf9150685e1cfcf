"""A run's page: metric curves, bytes per part, checkpoints and config."""

import math
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from rlstash import sources, tree
from rlstash.cli import output
from rlstash.cli.listing import metric_cells, why_kept
from rlstash.cli.report import page
from rlstash.cli.report.page import COLOURS, Html, section, tag
from rlstash.commands.listing import Listing, Row, list_checkpoints, total_bytes
from rlstash.errors import UNREADABLE
from rlstash.readers import Reader
from rlstash.store.metric_history import MetricHistory

_MOST_CHARTS = 40
_MOST_KEPT_MARKS = 300  # more than this only thicken the line
_MOST_ROWS = 2000
_MOST_PARTS = 30
_LARGEST_DRAWN = 1e300  # more overflows an axis
_CONFIG_WIDTH = 300  # characters of a value
_PAGE_INCHES = 10.4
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


class _Newest(NamedTuple):
    """What the page takes from the newest checkpoint that can be read."""

    parts: Html
    config: Html
    metric_history: MetricHistory


def run_page(location: str) -> str:
    listing = list_checkpoints(location)
    summary = output.count(len(listing.rows), "checkpoint")
    if listing.run and listing.run.finished:
        summary += ", finished"
    sections = []
    if listing.rows:
        newest = _newest(location)
        sections = [_curves(listing.rows, newest.metric_history), newest.parts, _checkpoints(listing), newest.config]
    return page.document(listing.run.url if listing.run else location, summary, *sections)


def _newest(location: str) -> _Newest:
    for reader in reversed(sources.readers(location, required=True)):
        with suppress(*UNREADABLE):  # the table says which are damaged
            metric_history = reader.stored.metric_history() if reader.stored else {}
            return _Newest(_parts(reader), _config(reader), metric_history)
    return _Newest(Html(), Html(), {})


def _curves(rows: list[Row], metric_history: MetricHistory) -> Html:
    metric_history = metric_history | {row.step or 0: row.metrics for row in rows}
    current_first = [*(row.metrics for row in rows), *metric_history.values()]
    names = list(dict.fromkeys(name for metrics in current_first for name in metrics))
    if not names:
        return section("Metrics", "None were recorded. Add them with run.record(...) or run.save(..., metrics=...).")
    width = _PAGE_INCHES if len(names) == 1 else _PAGE_INCHES / 2
    charts = [tag("div", tag("h3", name), _curve(rows, metric_history, name, width)) for name in names[:_MOST_CHARTS]]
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
            chart.plot(*zip(*points, strict=True), mark.marker, color=mark.colour, markersize=mark.size)
    chart.margins(x=0.04, y=0.12)
    page.count_along_x(chart)
    return page.svg(chart, "step")


def _can_draw(metrics: dict[str, float], name: str) -> bool:
    return abs(metrics.get(name, math.nan)) < _LARGEST_DRAWN


def _points(rows: list[Row], name: str, mark: _Mark) -> list[tuple[int, float]]:
    points = [(row.step or 0, row.metrics[name]) for row in rows if _mark(row) is mark and _can_draw(row.metrics, name)]
    if mark is _KEPT and len(points) > _MOST_KEPT_MARKS:
        return []
    return points


def _checkpoints(listing: Listing) -> Html:
    names = listing.metric_names()
    newest_first = listing.rows[::-1]
    shown = newest_first[:_MOST_ROWS] + [row for row in newest_first[_MOST_ROWS:] if _mark(row) in (_BEST, _TAGGED)]
    note = "Newest first."
    if left_out := len(newest_first) - len(shown):
        note += f" {left_out:,} older ones are left out."
    lines = [_line(row, names) for row in shown]
    table = page.table(["step", "time", *names, "new", "total", "kept"], lines, left=(1, -1))
    return section("Checkpoints", note, table)


def _line(row: Row, metrics: list[str]) -> list[str]:
    step = "-" if row.step is None else f"{row.step:,}"
    sizes = [output.size(row.new_bytes), output.size(row.total_bytes)]
    return [step, output.moment(row.time), *metric_cells(row, metrics), *sizes, why_kept(row) or row.problem or ""]


def _parts(reader: Reader) -> Html:
    groups = _arrays_by_part(reader)
    largest = max((total_bytes(entries) for _, entries in groups), default=0)
    lines = []
    for name, entries in groups:
        size = total_bytes(entries)
        bar = page.bar(size / (largest or 1))
        lines.append((name, len(entries), output.size(size), output.size(_stored_bytes(reader, entries)), bar))
    note = "Arrays only." if reader.step is None else f"Arrays only, at step {reader.step:,}."
    return section("Bytes per part", note, page.table(["part", "arrays", "in memory", "stored", ""], lines))


def _arrays_by_part(reader: Reader) -> list[tuple[str, list[tree.Entry]]]:
    """Return the top-level parts, largest first. Those beyond the limit are lumped together."""
    parts: dict[str, list[tree.Entry]] = defaultdict(list)
    for entry in reader.outline():
        if entry.shape is not None:
            name, _, _ = entry.path.partition("/")
            parts[name].append(entry)
    names = sorted(parts, key=lambda name: -total_bytes(parts[name]))
    groups = [(name or "(root)", parts[name]) for name in names[:_MOST_PARTS]]
    if rest := names[_MOST_PARTS:]:
        groups.append((output.count(len(rest), "other part"), [entry for name in rest for entry in parts[name]]))
    return groups


def _stored_bytes(reader: Reader, entries: list[tree.Entry]) -> int | None:
    if reader.stored is None:
        return None
    body = reader.stored.body
    blobs = body.contents.blobs[body.trees["state"].first_blob :]
    chunks = {chunk for entry in entries if entry.blob is not None for chunk in blobs[entry.blob].chunks}
    return sum(chunk.length for chunk in chunks)


def _config(reader: Reader) -> Html:
    lines = [(key, output.brief(value, _CONFIG_WIDTH)) for key, value in reader.config().items()]
    parent = reader.stored.body.parent if reader.stored else None
    if not lines and not parent:
        return Html()
    note = f"Started from {parent}." if parent else ""
    table = page.table(["name", "value"], lines, left=(0, 1)) if lines else ""
    return section("Config", note, table)
