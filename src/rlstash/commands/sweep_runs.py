"""What a sweep shows of one run, read from its manifests."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlstash.errors import UNREADABLE, CorruptCheckpoint, Error, StorageError, UnsupportedFormat
from rlstash.readers import RunReader
from rlstash.storage import Storage, locate
from rlstash.store import kind_of, lost_manifests
from rlstash.store.format import Head, Pack
from rlstash.store.history import ControlFile, History, stem
from rlstash.store.metric_history import MetricHistory
from rlstash.store.races import StaleListing, despite_races
from rlstash.store.stored import StoredCheckpoint
from rlstash.store.walk import Found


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


def summary_or_problem(found: Found) -> RunSummary:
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
