"""`ls` and `show`."""

import math
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Any

import numpy as np

from rlstash import sources, tree
from rlstash.cli import output, places
from rlstash.errors import UNREADABLE, CorruptCheckpoint
from rlstash.readers import Reader
from rlstash.storage import locate
from rlstash.store import collection, lookup, retention
from rlstash.store.history import ControlFile, History
from rlstash.store.races import StaleListing, despite_races

_DEEP_IN_A_SEQUENCE = re.compile(r"(^|/)[1-9]\d{2,}(/|$)")


@dataclass
class Row:
    step: int | None
    format: str = "rlstash"
    time: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    new_bytes: int | None = None
    total_bytes: int | None = None
    kept: list[str] = field(default_factory=list)  # the reasons; a run's next collection takes one that has none
    tags: list[str] = field(default_factory=list)
    problem: str | None = None

    @property
    def why(self) -> str:
        reasons = [f"tagged {', '.join(self.tags)}" if each == "tagged" and self.tags else each for each in self.kept]
        return ", ".join(reasons)


def run_rows(history: History, manifests: list[ControlFile]) -> list[Row]:
    why, rows = retention.reasons(history, collection.ages(history.storage)), []
    for manifest in manifests:
        row = Row(manifest.number, kept=why[manifest.id])
        try:
            head = history.head(manifest)
            row.time, row.new_bytes, row.total_bytes = head.time, head.new_bytes, head.total_bytes
            row.metrics = head.metrics
            row.metrics = history.metrics(manifest)
            row.tags = history.tag_names(manifest)
        except CorruptCheckpoint as error:
            row.problem = str(error)
        except FileNotFoundError:
            if row.time is None:
                continue  # collected meanwhile
        rows.append(row)
    return rows


def _whole_run(history: History, everything: bool) -> tuple[list[Row], History]:
    manifests = list(history.manifests.values()) if everything else history.current
    if not manifests:
        raise lookup.EmptyRun
    found = run_rows(history, manifests)
    if not found:
        raise StaleListing
    return found, history


def rows(source: str, everything: bool = False) -> tuple[list[Row], History | None]:
    """Describe what a source holds. The history is that of a whole run."""
    if places.kind(source) == "run":
        try:
            return despite_races(lambda: _whole_run(History(locate(source)), everything), source)
        except lookup.EmptyRun:
            return [], History(locate(source))
    checkpoints = sources.readers(source, required=True)
    if one := checkpoints[0].stored:
        return run_rows(one.history, [one.manifest]), None
    found: list[Row] = []
    alone = len(checkpoints) == 1
    with output.progress("Reading") as progress:
        while checkpoints:  # each is let go once it is read
            progress(len(found), len(found) + len(checkpoints))
            each = checkpoints.pop(0)
            try:
                found.append(Row(each.step, each.format(), None, each.metrics(), None, total_bytes(each.outline())))
            except UNREADABLE as error:
                if alone:
                    raise
                found.append(Row(each.step, "unreadable", problem=str(error)))
    return found, None


def ls(source: str, everything: bool, json: bool) -> int:
    found, history = rows(source, everything)
    metrics = list(dict.fromkeys(name for row in found for name in row.metrics))
    if json:
        output.as_json(list(map(asdict, found)))
    elif any(row.kept or row.time is not None for row in found):
        lines = [
            [
                *(row.step, output.moment(row.time)),
                *(output.number(row.metrics.get(name)) for name in metrics),
                *(output.size(row.new_bytes), output.size(row.total_bytes), row.why or "no: goes at the next gc"),
            ]
            for row in found
        ]
        output.table(["step", "time", *metrics, "new", "total", "kept"], lines, left=(1, -1), fold=True)
    elif found:
        lines = [
            [
                *("-" if row.step is None else row.step, row.format),
                *(output.number(row.metrics.get(name)) for name in metrics),
                output.size(row.total_bytes),
            ]
            for row in found
        ]
        output.table(["step", "format", *metrics, "total"], lines, left=(1,), fold=True)
    if history and not json:
        aside = len(history.manifests) - len(history.lineage)
        notes = ["No checkpoints yet."] * (not found) + ["The run is finished."] * history.finished
        notes += [f"{output.count(aside, 'more checkpoint')} set aside: see --all."] * bool(aside and not everything)
        if notes:
            output.say(" ".join(notes))
    problems = [row.problem for row in found if row.problem]
    for problem in problems:
        output.complain("error", problem)
    return int(bool(problems))


def show(checkpoint: Reader, part: str | None, everything: bool, json: bool) -> None:
    entries = checkpoint.outline(part)
    facts: dict[str, Any] = {"source": checkpoint.where, "format": checkpoint.format(), "step": checkpoint.step}
    facts |= {"time": None, "parent": None, "tags": [], "bytes": total_bytes(entries)}
    facts |= {"metrics": checkpoint.metrics(), "config": checkpoint.config(), "versions": {}}
    if stored := checkpoint.stored:
        facts |= {"time": stored.head.time, "parent": stored.body.parent, "tags": stored.tags()}
        facts["versions"] = stored.body.versions
    if json:
        leaves = [
            {"path": each.path, "type": each.kind, "shape": each.shape, "bytes": nbytes(each), "value": each.value}
            for each in entries
        ]
        return output.as_json({**facts, "tree": leaves})

    sections = {name: facts.pop(name) for name in ("metrics", "config", "versions")}
    facts |= {"time": output.moment(facts["time"]), "tags": ", ".join(facts["tags"])}
    facts["bytes"] = output.size(facts["bytes"])
    output.table(["", ""], [pair for pair in facts.items() if pair[1] not in (None, "")], left=(0, 1))
    spellings: list[Callable[[Any], str]] = [output.number, output.brief, str]
    for (name, values), spell in zip(sections.items(), spellings, strict=True):
        if values:
            output.say()
            output.table([name, ""], [(f"  {key}", spell(value)) for key, value in values.items()], left=(0, 1))
    shown = (
        entries if everything or len(entries) < 1000 else [e for e in entries if not _DEEP_IN_A_SEQUENCE.search(e.path)]
    )
    lines = [
        (e.path or part or "(root)", e.kind, e.value if e.shape is None else e.shape, output.size(nbytes(e)))
        for e in shown
    ]
    output.say()
    output.table(["path", "size", "type", "shape or value"], [(a, d, b, c) for a, b, c, d in lines], left=(0, 2, 3))
    if len(shown) < len(entries):
        output.say(f"{len(entries) - len(shown):,} more entries lie further down long sequences: see --all.")


def nbytes(entry: tree.Entry) -> int | None:
    return None if entry.shape is None else math.prod(entry.shape) * _itemsize(entry.kind)


def total_bytes(entries: list[tree.Entry]) -> int:
    """An array that lies at several paths counts once."""
    return sum({each.path if each.blob is None else each.blob: nbytes(each) or 0 for each in entries}.values())


@cache
def _itemsize(kind: str) -> int:
    import ast

    import ml_dtypes  # noqa: F401 - teaches NumPy names such as bfloat16

    if void := re.fullmatch(r"void(\d+)", kind):
        return int(void[1]) // 8
    try:  # an outline spells a structured dtype as a literal
        return np.dtype(ast.literal_eval(kind) if kind[0] in "[{" else kind).itemsize or 1
    except (TypeError, ValueError, SyntaxError):
        return 0
