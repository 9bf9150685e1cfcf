"""The output of `ls` for a folder of runs."""

import time
from collections import Counter
from pathlib import PurePath
from typing import Any

from rlstash.cli import output
from rlstash.commands.sweep import Sweep
from rlstash.commands.sweep_ranking import metric_names
from rlstash.commands.sweep_runs import Ranking, RunSummary
from rlstash.commands.sweep_settings import Settings
from rlstash.text import listed

_MOST_SETTINGS = 8  # columns, without --all
_MOST_RANKINGS = 3
_VALUE_WIDTH = 28
_LEAST_NAME_WIDTH = 20
_SPANS = (("d", 86_400), ("h", 3600), ("min", 60))


def print_runs(sweep: Sweep, runs: list[RunSummary], everything: bool, json: bool) -> None:
    settings = Settings(runs)
    if json:
        output.as_json([_as_json(run, settings) for run in runs])
    else:
        differing = settings.choices + settings.seeds + settings.labels
        shown = differing if everything else _chosen(settings)
        if runs:
            _print_table(runs, settings, shown, everything)
        for note in _notes(sweep, runs, [name for name in differing if name not in shown]):
            output.say_wrapped(note)
    for run in runs:
        if run.problem:
            output.complain("error", f"{run.name}: {run.problem}")


def _as_json(run: RunSummary, settings: Settings) -> dict[str, Any]:
    best = None
    if run.best:
        best = {**run.best.ranking._asdict(), "value": run.best.value, "step": run.best.step, "kept": run.best.is_kept}
    return {
        "run": run.name,
        "location": run.url,
        "status": run.status,
        "step": run.step,
        "time": run.time,
        "checkpoints": len(run.steps),
        "bytes": run.stored_bytes,
        "metrics": run.metrics,
        "best": best,
        "settings": {name: value for name, value in settings.of(run).items() if name not in settings.shared},
        "problem": run.problem,
    }


def _chosen(settings: Settings) -> list[str]:
    seeds = settings.seeds[:1]
    return settings.choices[: _MOST_SETTINGS - len(seeds)] + seeds


def _print_table(runs: list[RunSummary], settings: Settings, names: list[str], everything: bool) -> None:
    titles, scores = score_columns(runs)
    name_width = None if everything else output.terminal_width()
    lines = []
    for run, score_cells in zip(runs, scores, strict=True):
        name = run.name if name_width is None else output.shortened(run.name, max(_LEAST_NAME_WIDTH, name_width // 2))
        cells = [setting_cell(settings, run, each, None if everything else _VALUE_WIDTH) for each in names]
        step = "-" if run.step is None else run.step
        lines.append([name, step, _status(run), *score_cells, output.size(run.stored_bytes), *cells])
    header = ["run", "step", "status", *titles, "size", *names]
    output.table(header, lines, left=(0, 2, *range(len(header) - len(names), len(header))), fold=True)


def rankings_in_use(runs: list[RunSummary]) -> list[Ranking]:
    """Return the commonest first."""
    return [ranking for ranking, _ in Counter(run.best.ranking for run in runs if run.best).most_common()]


def best_title(ranking: Ranking) -> str:
    return f"best {ranking.metric}" if ranking.mode == "max" else f"lowest {ranking.metric}"


def score_columns(runs: list[RunSummary]) -> tuple[list[str], list[list[str]]]:
    """Return titles, and each run's cells. If nothing says what is best, they have a metric's last value."""
    rankings = rankings_in_use(runs)
    if len(rankings) > _MOST_RANKINGS:
        return ["best"], [[f"{run.best.ranking.metric} {_best_cell(run)}" if run.best else ""] for run in runs]
    if rankings:
        cells = [
            [_best_cell(run) if run.best and run.best.ranking == each else "" for each in rankings] for run in runs
        ]
        return list(map(best_title, rankings)), cells
    names = metric_names(runs)[:1]
    cells = [[output.number(next(reversed(run.curve(name).values()), None)) for name in names] for run in runs]
    return [f"last {name}" for name in names], cells


def _best_cell(run: RunSummary) -> str:
    assert run.best is not None
    number = output.number(run.best.value)
    return number if run.best.is_kept else f"({number})"


def setting_cell(settings: Settings, run: RunSummary, name: str, width: int | None) -> str:
    values = settings.of(run)
    if name not in values:
        return "" if run.config is None else "-"
    value = values[name]
    spelled = str(value if isinstance(value, PurePath) else output.plain(value, finite=False)) or "''"
    return spelled if width is None else output.shortened(spelled, width)


def _status(run: RunSummary) -> str:
    if run.status != "unfinished" or run.time is None:
        return run.status
    seconds = time.time() - run.time
    for unit, length in _SPANS:
        if seconds >= 2 * length:
            return f"saved {seconds // length:.0f} {unit} ago"
    return f"saved {max(0, seconds):.0f} s ago"


def tally(runs: list[RunSummary]) -> str:
    """Return "5 runs: 3 finished, 2 unfinished"."""
    statuses = Counter(run.status for run in runs)
    counts = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
    return f"{output.count(len(runs), 'run')}: {counts}" if runs else "No runs"


def _notes(sweep: Sweep, runs: list[RunSummary], hidden: list[str]) -> list[str]:
    total = sum(run.stored_bytes or 0 for run in runs)
    notes = [f"{tally(runs)}; {output.size(total)} in all." if total else f"{tally(runs)}."]
    if any(run.best and not run.best.is_kept for run in runs):
        notes.append("A value in brackets is of a checkpoint that Keep has deleted.")
    if hidden:
        notes.append(f"They also differ in {listed(hidden, 6)}: see --all.")
    if pools := sweep.pools():
        notes.append(f"{output.count(len(pools), 'pool')}, for `rlstash pool`: {listed(pools, 6)}.")
    return notes
