"""What `rlstash ls` and `rlstash show` find out. Neither reads an array of a run."""

import ast
import math
import re
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from rlstash import sources, tree
from rlstash.commands import Progress, no_progress
from rlstash.errors import UNREADABLE, CorruptCheckpoint
from rlstash.readers import Reader
from rlstash.storage import Storage, locate
from rlstash.store import collection, kind_at, lookup, retention
from rlstash.store.history import ControlFile, History
from rlstash.store.races import StaleListing, despite_races


@dataclass
class Row:
    """One checkpoint. The fields are the keys of `ls --json`."""

    step: int | None
    format: str = "rlstash"
    time: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    new_bytes: int | None = None
    total_bytes: int | None = None
    kept: list[str] = field(default_factory=list)  # the reasons; a run's next gc deletes one that has none
    tags: list[str] = field(default_factory=list)
    problem: str | None = None
    dropped: list[str] = field(default_factory=list)  # the parts that it has lost
    ranks: int | None = 1  # how many saved it together; the sizes are of them all. None if it cannot be read


class RunFacts(NamedTuple):
    url: str
    finished: bool
    set_aside: int  # how many checkpoints are


class Listing(NamedTuple):
    rows: list[Row]
    run: RunFacts | None = None  # if the source is a whole run

    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.metrics))

    def has_ranks(self) -> bool:
        return any(row.ranks not in (None, 1) for row in self.rows)


def list_checkpoints(source: str, *, set_aside: bool = False, progress: Progress = no_progress) -> Listing:
    """List a run, one checkpoint, a pool's member, or what another tool wrote. Only the last two report progress."""
    storage = locate(source)
    if kind_at(storage) == "run":
        try:
            return despite_races(lambda: _list_run(storage, set_aside), source)
        except lookup.EmptyRun:
            return Listing([], _run_facts(History(storage)))
    readers = sources.readers(source, required=True)
    if stored := readers[0].stored:
        return Listing(_run_rows(stored.history, [stored.manifest]))
    return Listing(_file_rows(readers, progress))


def _list_run(storage: Storage, set_aside: bool) -> Listing:
    history = History(storage)
    manifests = list(history.manifests.values()) if set_aside else history.current
    if not manifests:
        raise lookup.EmptyRun
    rows = _run_rows(history, manifests)
    if not rows:
        raise StaleListing
    return Listing(rows, _run_facts(history))


def _run_facts(history: History) -> RunFacts:
    return RunFacts(history.storage.url, history.finished, len(history.manifests) - len(history.lineage))


def _run_rows(history: History, manifests: list[ControlFile]) -> list[Row]:
    reasons = retention.reasons(history, collection.ages(history.storage))
    rows = []
    for manifest in manifests:
        row = Row(manifest.number, kept=reasons[manifest.id], ranks=None)
        try:
            head = history.head(manifest)
            row.time = head.time
            row.new_bytes = head.new_bytes
            row.total_bytes = head.total_bytes
            row.dropped = head.dropped
            row.ranks = head.ranks
            row.metrics = head.metrics  # these stay if a late score is damaged
            row.metrics = history.metrics(manifest)
            row.tags = history.tag_names(manifest)
        except CorruptCheckpoint as error:
            row.problem = str(error)
        except FileNotFoundError:
            if row.time is None:
                continue  # deleted meanwhile
        rows.append(row)
    return rows


def _file_rows(readers: list[Reader], progress: Progress) -> list[Row]:
    """Each is taken out of `readers`, so that it is freed before the next is read."""
    total = len(readers)
    rows: list[Row] = []
    while readers:
        progress(len(rows), total)
        reader = readers.pop(0)
        try:
            size = total_bytes(reader.outline())
            rows.append(Row(reader.step, reader.format(), metrics=reader.metrics(), total_bytes=size))
        except UNREADABLE as error:
            if total == 1:
                raise
            rows.append(Row(reader.step, "unreadable", problem=str(error), ranks=None))
    return rows


@dataclass
class Description:
    """One checkpoint. Only those in a run have a time, a parent, tags and versions."""

    source: str
    format: str
    step: int | None
    metrics: dict[str, float]
    config: dict[str, Any]
    entries: list[tree.Entry]  # of the part that was asked for
    time: float | None = None
    parent: str | None = None
    tags: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    ranks: int = 1
    rank: int = 0  # whose tree, config and versions these are


def describe(source: str, part: str | None = None, rank: int | None = None) -> Description:
    with sources.held(source, rank) as reader:
        entries = reader.outline(part)
        found = Description(reader.where, reader.format(), reader.step, reader.metrics(), reader.config(), entries)
        if stored := reader.stored:
            found.time = stored.head.time
            found.dropped = stored.head.dropped
            found.ranks = stored.ranks
            found.rank = stored.rank
            found.parent = stored.body.parent
            found.tags = stored.tags()
            found.versions = stored.body.versions
    return found


def entry_bytes(entry: tree.Entry) -> int | None:
    """Return an array's size in memory, and None for any other value."""
    if entry.shape is None:
        return None
    return math.prod(entry.shape) * _itemsize(entry.kind)


def total_bytes(entries: list[tree.Entry]) -> int:
    """An array that lies at several paths counts once."""
    sizes = {}
    for entry in entries:
        identity = entry.path if entry.blob is None else entry.blob
        sizes[identity] = entry_bytes(entry) or 0
    return sum(sizes.values())


@cache
def _itemsize(kind: str) -> int:
    import ml_dtypes  # noqa: F401 - teaches NumPy names such as bfloat16

    if void := re.fullmatch(r"void(?P<bits>\d+)", kind):
        return int(void["bits"]) // 8
    is_structured = kind.startswith(("[", "{"))  # an outline spells such a dtype as a literal
    try:
        dtype = np.dtype(ast.literal_eval(kind) if is_structured else kind)
    except (TypeError, ValueError, SyntaxError):
        return 0
    return dtype.itemsize or 1  # the kind "bytes" has no size of its own
