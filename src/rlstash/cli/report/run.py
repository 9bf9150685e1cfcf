"""A run's page: metric curves, bytes per part, checkpoints and config."""

import math
from collections import defaultdict
from contextlib import suppress

from rlstash import sources, tree
from rlstash.cli import listing, output
from rlstash.cli.listing import Row
from rlstash.cli.report import page
from rlstash.cli.report.page import COLOURS, Html, section, tag
from rlstash.errors import UNREADABLE
from rlstash.readers import Reader
from rlstash.store.metric_history import MetricHistory

_CHARTS = 40
_MARKERS = 300  # more plain points than this only thicken the line
_ROWS = 2000
_PARTS = 30
# The reason for keeping, its symbol in the legend, its marker, colour and size. The first that applies is drawn.
_MARKS = [
    ("best", "★", "*", COLOURS[1], 14),
    ("tagged", "◆", "D", COLOURS[2], 6),
    ("kept", "●", "o", COLOURS[0], 4),
    ("due for collection", "●", "o", "#94a3b8", 4),
]


def run_page(location: str) -> str:
    rows, history = listing.rows(location)
    summary = output.count(len(rows), "checkpoint") + ", finished" * bool(history and history.finished)
    metric_history: MetricHistory = {}
    newest = []
    for checkpoint in reversed(sources.readers(location, required=True) if rows else []):
        with suppress(*UNREADABLE):  # the table says which are damaged
            newest = [_parts(checkpoint), _settings(checkpoint)]
            metric_history = checkpoint.stored.metric_history() if checkpoint.stored else {}
            break
    sections = [_curves(rows, metric_history), *newest[:1], _checkpoints(rows), *newest[1:]] if rows else []
    return page.document(history.storage.url if history else location, summary, *sections)


def _curves(rows: list[Row], metric_history: MetricHistory) -> Html:
    metric_history = metric_history | {row.step or 0: row.metrics for row in rows}
    current_first = [*(row.metrics for row in rows), *metric_history.values()]
    names = list(dict.fromkeys(name for metrics in current_first for name in metrics))
    if not names:
        return section("Metrics", "None were recorded. Add them with run.record(...) or run.save(..., metrics=...).")
    charts = [
        tag("div", tag("h3", name), _curve(rows, metric_history, name, len(names) == 1)) for name in names[:_CHARTS]
    ]
    note = "The marks are the checkpoints that remain. Each line also runs through a sample of the collected ones."
    note += f" {_CHARTS} metrics are drawn; the table has all that remain." * (len(names) > _CHARTS)
    used = set(map(_mark, rows))
    keys = page.legend((symbol, colour, why) for why, symbol, _, colour, _ in _MARKS if why in used)
    return section("Metrics", note, keys, tag("div", *charts, class_="charts"))


def _mark(row: Row) -> str:
    kept = "kept" if row.kept or row.time is None else "due for collection"
    return next((why for why in ("best", "tagged") if why in row.kept), kept)


def _curve(rows: list[Row], metric_history: MetricHistory, name: str, wide: bool) -> Html:
    def fits(metrics: dict[str, float]) -> bool:
        return abs(metrics.get(name, math.nan)) < 1e300  # more overflows an axis

    rows, steps = (
        [row for row in rows if fits(row.metrics)],
        [step for step in sorted(metric_history) if fits(metric_history[step])],
    )
    if not steps:
        return tag("p", "No finite value.")
    chart = page.axes(10.4 if wide else 5.2, 2.8)
    chart.plot(steps, [metric_history[step][name] for step in steps], color=COLOURS[0], linewidth=1.3)
    for why, _, marker, colour, size in reversed(_MARKS):
        points = [(row.step or 0, row.metrics[name]) for row in rows if _mark(row) == why]
        if points and (len(points) <= _MARKERS or why != "kept"):
            chart.plot(*zip(*points, strict=True), marker, color=colour, markersize=size)
    chart.margins(0.04, 0.12)
    page.count_along_x(chart)
    return page.svg(chart, "step")


def _checkpoints(rows: list[Row]) -> Html:
    names = list(dict.fromkeys(name for row in rows for name in row.metrics))
    shown = [row for at, row in enumerate(reversed(rows)) if at < _ROWS or _mark(row) in ("best", "tagged")]
    lines = [
        [
            *("-" if row.step is None else f"{row.step:,}", output.moment(row.time)),
            *(output.number(row.metrics.get(name)) for name in names),
            *(output.size(row.new_bytes), output.size(row.total_bytes), row.why or row.problem or ""),
        ]
        for row in shown
    ]
    note = "Newest first." + f" {len(rows) - len(shown):,} older ones are left out." * (len(shown) < len(rows))
    return section("Checkpoints", note, page.table(["step", "time", *names, "new", "total", "kept"], lines, (1, -1)))


def _parts(checkpoint: Reader) -> Html:
    parts: dict[str, list[tree.Entry]] = defaultdict(list)
    for entry in checkpoint.outline():
        if entry.shape is not None:
            parts[entry.path.partition("/")[0]].append(entry)
    names = sorted(parts, key=lambda name: -listing.total_bytes(parts[name]))
    groups = [(name or "(root)", parts[name]) for name in names[:_PARTS]]
    if rest := names[_PARTS:]:
        groups.append((output.count(len(rest), "other part"), [entry for name in rest for entry in parts[name]]))
    sizes = [listing.total_bytes(entries) for _, entries in groups]
    lines = [
        (name, len(entries), output.size(size), _stored(checkpoint, entries), page.bar(size / (max(sizes) or 1)))
        for (name, entries), size in zip(groups, sizes, strict=True)
    ]
    note = "Arrays only" + ("." if checkpoint.step is None else f", at step {checkpoint.step:,}.")
    return section("Bytes per part", note, page.table(["part", "arrays", "in memory", "stored", ""], lines))


def _stored(checkpoint: Reader, entries: list[tree.Entry]) -> str:
    if checkpoint.stored is None:
        return ""
    blobs = checkpoint.stored.body.contents.blobs[checkpoint.stored.body.trees["state"].first_blob :]
    chunks = {chunk for entry in entries if entry.blob is not None for chunk in blobs[entry.blob].chunks}
    return output.size(sum(chunk.length for chunk in chunks))


def _settings(checkpoint: Reader) -> Html:
    lines = [(key, output.brief(value, 300)) for key, value in checkpoint.config().items()]
    parent = checkpoint.stored.body.parent if checkpoint.stored else None
    table = page.table(["name", "value"], lines, (0, 1)) if lines else ""
    return section("Config", f"Started from {parent}." if parent else "", table) if lines or parent else Html()
