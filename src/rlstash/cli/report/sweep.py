"""The page of a folder of runs: curves by setting, a ranking of the settings, the runs, and what they share."""

import math
import statistics
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from rlstash.cli import output
from rlstash.cli.report import page
from rlstash.cli.report.page import COLOURS, Html, section, tag
from rlstash.cli.sweep import best_title, rankings_in_use, score_columns, setting_cell, tally
from rlstash.commands.sweep import Sweep
from rlstash.commands.sweep_curves import LARGEST, MeanCurve, mean_curve
from rlstash.commands.sweep_ranking import metric_names
from rlstash.commands.sweep_runs import Ranking, RunSummary
from rlstash.commands.sweep_settings import Group, Settings
from rlstash.text import listed

_MOST_CHARTS = 60
_MOST_METRICS = 12
_MOST_ROWS = 2000
_MOST_COLUMNS = 8  # of settings
_MOST_VECTOR_LINES = 30  # more grey lines than this become one image
_LEAST_IN_A_LABEL = 3  # settings
_VALUE_WIDTH = 40
_GREY = "#b6c2d2"
_CHART_HEIGHT_INCHES = 3.0


class _Line(NamedTuple):
    """A group, as the page shows it."""

    task: str  # each has charts of its own, since returns in different environments do not compare
    label: str  # the same for one setting in each task
    runs: list[RunSummary]


def sweep_page(sweep: Sweep, runs: list[RunSummary]) -> str:
    settings = Settings(runs)
    ranking = next(iter(rankings_in_use(runs)), None)
    lines = _lines(settings)
    lines.sort(key=lambda line: -_merit(line, ranking))
    tasks: dict[str, list[_Line]] = defaultdict(list)
    for line in sorted(lines, key=lambda line: line.task):
        tasks[line.task].append(line)
    colours = _colours(tasks)
    sections = [_problems(runs)]
    if lines:
        sections += [*_metrics(runs, tasks, colours, ranking), _groups(settings, tasks, colours, ranking)]
    if runs:
        sections += [_runs(runs, settings), _shared(settings)]
    summary = tally(runs)
    if pools := sweep.pools():
        summary += f". Each pool has a report of its own: {listed(pools, 6)}"
    return page.document(sweep.storage.url, summary, *sections)


def _lines(settings: Settings) -> list[_Line]:
    names = [name for name in settings.telling if name != settings.task]
    if not settings.task:  # in a random search the first tells all runs apart, but is not all that one wants to know
        names = settings.choices[: max(len(names), _LEAST_IN_A_LABEL)]

    def label(group: Group) -> str:
        run = group.runs[0]
        said = [
            f"{name}={setting_cell(settings, run, name, _VALUE_WIDTH)}" for name in names if name in settings.of(run)
        ]
        return ", ".join([*said, group.folder] if group.folder else said) or ("others" if names else "all runs")

    def task(group: Group) -> str:
        return setting_cell(settings, group.runs[0], settings.task, None) if settings.task else ""

    return [_Line(task(group), label(group), group.runs) for group in settings.groups()]


def _bests(line: _Line, ranking: Ranking) -> list[float]:
    choose = max if ranking.mode == "max" else min
    return [choose(curve.values()) for run in line.runs if (curve := run.curve(ranking.metric))]


def _lasts(line: _Line, metric: str) -> list[float]:
    """A run that has diverged counts with its NaN."""
    lasts = []
    for run in line.runs:
        if steps := [step for step, metrics in run.curves.items() if metric in metrics]:
            lasts.append(run.curves[max(steps)][metric])
    return lasts


def _merit(line: _Line, ranking: Ranking | None) -> float:
    if ranking is None or not (bests := _bests(line, ranking)):
        return -math.inf
    mean = sum(bests) / len(bests)
    if math.isnan(mean):
        return -math.inf
    return mean if ranking.mode == "max" else -mean


def _colours(tasks: dict[str, list[_Line]]) -> dict[str, str]:
    """Give the colours to the labels with the best mean place in their tasks."""
    places = defaultdict(list)
    for lines in tasks.values():
        for place, line in enumerate(lines):
            places[line.label].append((place + 0.5) / len(lines))
    best_first = sorted(places, key=lambda label: statistics.fmean(places[label]))
    return dict(zip(best_first, COLOURS, strict=False))


def _problems(runs: list[RunSummary]) -> Html:
    rows = [(run.name, run.status, run.problem) for run in runs if run.problem][:_MOST_ROWS]
    if not rows:
        return Html()
    note = "What can be read of these runs is on this page."
    return section("Problems", note, page.table(["run", "status", "problem"], rows, left=(0, 1, 2)))


def _metrics(
    runs: list[RunSummary], tasks: dict[str, list[_Line]], colours: dict[str, str], ranking: Ranking | None
) -> list[Html]:
    names = sorted(metric_names(runs), key=lambda name: ranking is None or name != ranking.metric)
    if not names:
        note = "None were recorded. Add them with run.record(...) or run.save(..., metrics=...)."
        return [section("Metrics", note)]
    drawn_tasks = list(tasks)[:_MOST_CHARTS]
    drawn = names[: min(_MOST_METRICS, _MOST_CHARTS // len(drawn_tasks))]
    note = (
        "A line is the mean over a setting's seeds, and its band one standard deviation. "
        "It is dashed where only some of the seeds have values."
    )
    if left_out := names[len(drawn) :] + list(tasks)[len(drawn_tasks) :]:
        note += f" Not drawn: {listed(left_out)}."
    legend = _legend(tasks, colours, ranking)
    if len(tasks) == 1:
        charts = [(name, _chart(tasks[drawn_tasks[0]], name, colours, len(drawn))) for name in drawn]
        return [section("Metrics", note, legend, _grid(charts))]
    sections: list[Html] = []
    for name in drawn:
        charts = [(task, _chart(tasks[task], name, colours, len(drawn_tasks))) for task in drawn_tasks]
        sections.append(section(name, "" if sections else note, legend, _grid(charts)))
    return sections


def _grid(charts: list[tuple[str, Html]]) -> Html:
    return tag("div", *(tag("div", tag("h3", title), chart) for title, chart in charts), class_="charts")


def _legend(tasks: dict[str, list[_Line]], colours: dict[str, str], ranking: Ranking | None) -> Html:
    keys = [("●", colour, label) for label, colour in colours.items()]
    if others := {line.label for lines in tasks.values() for line in lines} - colours.keys():
        how = f", which rank lower by {best_title(ranking)}" if ranking else ""
        keys.append(("●", _GREY, output.count(len(others), "other setting") + how))
    return page.legend(keys)


def _chart(lines: list[_Line], metric: str, colours: dict[str, str], side_by_side: int) -> Html:
    curves = [(colours.get(line.label), curve) for line in lines if (curve := mean_curve(line.runs, metric))]
    if not curves:
        return tag("p", "No finite value.")
    chart = page.axes(page.INCHES if side_by_side == 1 else page.INCHES / 2, _CHART_HEIGHT_INCHES)
    _draw_grey(chart, [curve for colour, curve in curves if colour is None])
    for colour, curve in reversed(curves):  # the best on top
        if colour is not None:
            _draw(chart, curve, colour)
    chart.margins(x=0.04, y=0.08)
    page.count_along_x(chart)
    return page.svg(chart, "step")


def _draw(chart: Any, curve: MeanCurve, colour: str) -> None:
    steps, mean, deviation, is_of_all = curve
    if len(steps) == 1:
        chart.errorbar(steps, mean, deviation, color=colour, marker="o", markersize=4, linewidth=1)
        return
    if deviation.any():
        chart.fill_between(steps, mean - deviation, mean + deviation, color=colour, alpha=0.13, linewidth=0)
    if not is_of_all.all():
        chart.plot(steps, mean, color=colour, linewidth=1, linestyle="--")
    marker = "o" if is_of_all.sum() == 1 else ""
    chart.plot(steps[is_of_all], mean[is_of_all], color=colour, linewidth=1.5, marker=marker, markersize=4)


def _draw_grey(chart: Any, curves: list[MeanCurve]) -> None:
    """They are one line with gaps, since a thousand lines would take seconds to draw."""
    if not curves:
        return
    style = {"color": _GREY, "zorder": 0.9, "rasterized": len(curves) > _MOST_VECTOR_LINES}
    steps = np.concatenate([np.append(curve.steps, np.nan) for curve in curves])
    means = np.concatenate([np.append(curve.mean, np.nan) for curve in curves])
    chart.plot(steps, means, linewidth=0.6, **style)
    if points := [(curve.steps[0], curve.mean[0]) for curve in curves if len(curve.steps) == 1]:
        chart.plot(*zip(*points, strict=True), "o", markersize=2, **style)


def _groups(
    settings: Settings, tasks: dict[str, list[_Line]], colours: dict[str, str], ranking: Ranking | None
) -> Html:
    lines = [line for some in tasks.values() for line in some]
    header = [settings.task, "setting"] if settings.task else ["setting"]
    left = range(len(header))
    header += ["runs", "finished", "steps"]
    if ranking:
        header += [best_title(ranking), f"last {ranking.metric}"]
    rows = []
    for line in lines[:_MOST_ROWS]:
        dot = tag("b", "● ", style=f"color:{colours.get(line.label, _GREY)}")
        row: list[object] = [line.task] if settings.task else []
        row.append(tag("span", dot, line.label, title=listed(run.name for run in line.runs)))
        row += [len(line.runs), sum(run.status == "finished" for run in line.runs), _steps(line)]
        if ranking:
            row += [_spread(_bests(line, ranking)), _spread(_lasts(line, ranking.metric))]
        rows.append(row)
    note = "The best first, with the mean and the standard deviation over each setting's runs." if ranking else ""
    if ignored := settings.seeds + settings.labels:
        note += f" Runs count as one setting whatever their {listed(ignored)}."
    note += _left_out(len(lines))
    return section("Settings", note.strip(), page.table(header, rows, left=left))


def _steps(line: _Line) -> str:
    steps = [run.step or 0 for run in line.runs]
    return f"{min(steps):,}" if min(steps) == max(steps) else f"{min(steps):,} to {max(steps):,}"


def _spread(values: list[float]) -> str:
    if not values:
        return ""
    mean = sum(values) / len(values)
    if len(values) == 1 or not all(abs(value) < LARGEST for value in values):
        return _rounded(mean, 4)
    return f"{_rounded(mean, 4)} ± {_rounded(statistics.stdev(values), 3)}"


def _rounded(value: float, digits: int) -> str:
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e12 else f"{value:.{digits}g}"


def _runs(runs: list[RunSummary], settings: Settings) -> Html:
    shown = runs[:_MOST_ROWS]
    titles, scores = score_columns(shown)
    names = settings.choices[:_MOST_COLUMNS] + settings.seeds[:1]
    header = ["run", "step", "status", "last saved", *titles, "size", *names]
    rows = []
    for run, score_cells in zip(shown, scores, strict=True):
        step = "-" if run.step is None else f"{run.step:,}"
        cells = [setting_cell(settings, run, name, _VALUE_WIDTH) for name in names]
        size = output.size(run.stored_bytes)
        rows.append([run.name, step, run.status, output.moment(run.time), *score_cells, size, *cells])
    note = ""
    if any(run.best and not run.best.is_kept for run in shown):
        note = "A value in brackets is of a checkpoint that Keep has deleted."
    if hidden := settings.choices[_MOST_COLUMNS:]:
        note += f" They also differ in {listed(hidden)}."
    note += _left_out(len(runs))
    table = page.table(header, rows, left=(0, 2, 3, *range(len(header) - len(names), len(header))))
    return section("Runs", note.strip(), tag("div", table, class_="wide"))


def _left_out(rows: int) -> str:
    return f" {rows - _MOST_ROWS:,} more are left out." if rows > _MOST_ROWS else ""


def _shared(settings: Settings) -> Html:
    rows = [(name, output.brief(value, page.CONFIG_WIDTH)) for name, value in settings.shared.items()][:_MOST_ROWS]
    if not rows:
        return Html()
    return section("Config", "What all runs have in common.", page.table(["name", "value"], rows, left=(0, 1)))
