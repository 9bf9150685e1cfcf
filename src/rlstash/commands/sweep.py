"""A sweep is a folder or a bucket's prefix with runs below it. This finds them, and sums each up from its manifests."""

import math
import re
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlstash import sources
from rlstash.commands import Progress, counting, no_progress
from rlstash.errors import UNREADABLE, CorruptCheckpoint, Error, StashWarning, StorageError, UnsupportedFormat
from rlstash.readers import RunReader
from rlstash.storage import Storage, locate
from rlstash.store import kind_at, kind_of, lost_manifests, walk
from rlstash.store.format import Head, Pack
from rlstash.store.history import ControlFile, History, stem
from rlstash.store.metric_history import MetricHistory
from rlstash.store.races import StaleListing, despite_races
from rlstash.store.stored import StoredCheckpoint
from rlstash.store.walk import Found
from rlstash.threads import parallel

# For runs whose Keep names no metric. A return comes first, and "reward_loss" is a loss.
_LOWER_IS_BETTER = re.compile(r"(?<![a-z])(loss|error|regret|exploitability)(?![a-z])", re.IGNORECASE)
_HIGHER_IS_BETTER = re.compile(r"(?<![a-z])(returns?|rewards?|rew|score|success|win|accuracy|elo)(?![a-z])", re.I)
_A_SPREAD = re.compile(r"(?<![a-z])(std|var|min|max|len|length)(?![a-z])", re.IGNORECASE)


class Sweep(NamedTuple):
    storage: Storage
    found: list[Found]  # its runs and pools, and the folders in it that cannot be listed

    def pools(self) -> list[str]:
        return [each.name for each in self.found if each.kind == "pool"]


def find(location: str) -> Sweep | None:
    """Return None for a run, a pool or a file, and for a folder with no run or pool below it."""
    storage = locate(location)
    if kind_at(storage):
        return None
    found = walk.below(storage)
    return Sweep(storage, found) if any(each.kind for each in found) else None


def find_unless_foreign(location: str) -> Sweep | None:
    """Like `find`, but one run among another tool's checkpoints does not make their folder a sweep."""
    sweep = find(location)
    if sweep is None or sum(each.kind == "run" for each in sweep.found) > 1:
        return sweep
    try:
        with warnings.catch_warnings(action="ignore", category=StashWarning):  # the command itself will read it again
            is_foreign = bool(sources.readers(location))
    except CorruptCheckpoint:
        is_foreign = True
    except Error:
        is_foreign = False
    return None if is_foreign else sweep


class Ranking(NamedTuple):
    metric: str
    mode: str  # "max" or "min"


class Best(NamedTuple):
    ranking: Ranking
    value: float
    step: int
    is_kept: bool  # its checkpoint is still there


@dataclass
class RunSummary:
    """One run. Its step, time, metrics and config are those of its newest checkpoint that can be read."""

    name: str
    url: str
    status: str = "empty"  # or "finished", "unfinished", "damaged", "newer format" or "unreadable"
    problem: str | None = None
    step: int | None = None
    time: float | None = None
    steps: list[int] = field(default_factory=list)  # of its checkpoints
    stored_bytes: int | None = None  # the array data of them all
    metrics: dict[str, float] = field(default_factory=dict)
    curves: MetricHistory = field(default_factory=dict)
    config: dict[str, Any] | None = None
    ranking: Ranking | None = None  # as its Keep says
    best: Best | None = None

    def curve(self, metric: str) -> dict[int, float]:
        """Return the metric's values by rising step, without NaN."""
        values = {step: self.curves[step].get(metric, math.nan) for step in sorted(self.curves)}
        return {step: value for step, value in values.items() if not math.isnan(value)}


def summarise(sweep: Sweep, progress: Progress = no_progress) -> list[RunSummary]:
    """Read the front of each manifest, and all of each run's newest. What cannot be read is a run's `problem`."""
    runs = [each for each in sweep.found if each.kind != "pool"]
    advance = counting(progress, len(runs))
    advance(0)

    def one(found: Found) -> RunSummary:
        summary = _summary_or_problem(found)
        advance(1)
        return summary

    summaries = parallel(one, runs, walk.threads_for(sweep.storage))
    usual = usual_rankings(summaries)
    for summary in summaries:
        summary.best = _best(summary, [summary.ranking] if summary.ranking else usual)
    return summaries


def _summary_or_problem(found: Found) -> RunSummary:
    if found.problem:
        return RunSummary(found.name, found.url, "unreadable", found.problem)
    try:
        return despite_races(lambda: _summary(found), found.url)
    except UnsupportedFormat as error:
        return RunSummary(found.name, found.url, "newer format", str(error))
    except CorruptCheckpoint as error:
        return RunSummary(found.name, found.url, "damaged", str(error))
    except (Error, OSError, ValueError) as error:
        return RunSummary(found.name, found.url, "unreadable", str(error))


def _summary(found: Found) -> RunSummary:
    storage = locate(found.url)
    kind_of(storage)  # which refuses a newer format
    history = History(storage)
    summary = RunSummary(found.name, found.url)
    if not history.current:
        lost_manifests.check_despite_races(history)
        history = history.again()  # beside a live writer, a listing may miss every manifest
        if not history.current:
            return summary
    try:
        heads = _read_heads(history, summary)
        packs = _read_newest(history, list(heads), summary)
        summary.stored_bytes = _stored_bytes(storage, heads, packs)
    except FileNotFoundError:
        raise StaleListing from None
    keeps = [history.base.keep, *(head.base.keep for head in reversed(heads.values()))]
    summary.ranking = next((Ranking(keep.by, keep.mode) for keep in keeps if keep and keep.by is not None), None)
    if summary.problem:
        summary.status = "damaged"
    else:
        summary.status = "finished" if history.finished else "unfinished"
    return summary


def _read_heads(history: History, summary: RunSummary) -> dict[ControlFile, Head]:
    """Note each checkpoint's metrics, and return the heads that can be read, set-aside ones too."""
    heads = {}
    for manifest in history.manifests.values():
        try:
            head = heads[manifest] = history.head(manifest)
            if history.is_current(manifest):
                summary.steps.append(head.step)
                summary.step = head.step
                summary.time = head.time
                summary.curves[head.step] = head.metrics  # these stay if a late score is damaged
                summary.curves[head.step] = history.metrics(manifest)
        except CorruptCheckpoint as error:
            if history.is_current(manifest):
                summary.problem = str(error)
    if summary.step is not None:
        summary.metrics = summary.curves[summary.step]
    return heads


def _read_newest(history: History, manifests: list[ControlFile], summary: RunSummary) -> list[Pack]:
    """Note the config and the metrics of deleted checkpoints, and return the packs that the newest one uses."""
    for manifest in filter(history.is_current, reversed(manifests)):
        stored = StoredCheckpoint(history.storage, manifest, history)
        try:
            summary.config = RunReader(stored).config()
        except CorruptCheckpoint as error:
            summary.problem = str(error)
            continue
        except UNREADABLE:
            if not history.storage.exists(manifest.name):
                raise StaleListing from None
            raise
        summary.curves = stored.body.metric_history | summary.curves
        return stored.body.contents.packs
    return []


def _stored_bytes(storage: Storage, heads: dict[ControlFile, Head], known: list[Pack]) -> int:
    """A size costs a request in a bucket, so ask only for those that the manifests have not told."""
    whole = {stem(manifest.id): head for manifest, head in heads.items() if not manifest.generation}
    total = sum(head.new_bytes for head in whole.values())
    sizes = {pack.name: pack.size for pack in known}
    for name in {name for head in heads.values() for name in head.packs}:
        save = "-".join(name.removeprefix("packs/").split("-")[:2])
        if name.startswith("packs/") and save not in whole:
            with suppress(FileNotFoundError, StorageError):  # `verify` is for that
                total += sizes[name] if name in sizes else storage.stat(name).size
    return total


def usual_rankings(runs: list[RunSummary]) -> list[Ranking]:
    """Return the metrics to rank by: those that the runs' Keep rules name, then those whose names say which way."""
    named = Counter(run.ranking for run in runs if run.ranking)
    names = [name for name in metric_names(runs) if not _A_SPREAD.search(name)]
    lower = [name for name in names if _LOWER_IS_BETTER.search(name)]
    higher = [name for name in names if _HIGHER_IS_BETTER.search(name) and name not in lower]
    higher.sort(key=lambda name: "eval" not in name.lower())
    guessed = [Ranking(name, "max") for name in higher] + [Ranking(name, "min") for name in lower]
    return [ranking for ranking, _ in named.most_common()] + guessed


def metric_names(runs: list[RunSummary]) -> list[str]:
    """Return them with those that most runs have first."""
    counts: Counter[str] = Counter()
    for run in runs:
        counts.update(list(dict.fromkeys(name for metrics in run.curves.values() for name in metrics)))
    return [name for name, _ in counts.most_common()]


def _best(run: RunSummary, rankings: list[Ranking]) -> Best | None:
    """Rank by the first that the run has a number for. A tie goes to a kept checkpoint, and then to the earlier."""
    kept = set(run.steps)
    for ranking in rankings:
        if curve := run.curve(ranking.metric):
            value = max(curve.values()) if ranking.mode == "max" else min(curve.values())
            steps = [step for step in curve if curve[step] == value]
            step = next((step for step in steps if step in kept), steps[0])
            return Best(ranking, value, step, step in kept)
    return None
