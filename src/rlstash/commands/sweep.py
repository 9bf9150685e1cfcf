"""A sweep is a folder or a bucket's prefix with runs below it. This finds them, and has each summed up."""

import warnings
from typing import NamedTuple

from rlstash import sources
from rlstash.commands import Progress, counting, no_progress
from rlstash.commands.sweep_ranking import best_of, usual_rankings
from rlstash.commands.sweep_runs import RunSummary, summary_or_problem
from rlstash.errors import CorruptCheckpoint, Error, StashWarning
from rlstash.storage import Storage, locate
from rlstash.store import kind_at, walk
from rlstash.store.walk import Found
from rlstash.threads import parallel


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


def summarise(sweep: Sweep, progress: Progress = no_progress) -> list[RunSummary]:
    """Read the front of each manifest, and all of each run's newest. What cannot be read is a run's `problem`."""
    runs = [each for each in sweep.found if each.kind != "pool"]
    advance = counting(progress, len(runs))
    advance(0)

    def one(found: Found) -> RunSummary:
        summary = summary_or_problem(found)
        advance(1)
        return summary

    summaries = parallel(one, runs, walk.threads_for(sweep.storage))
    usual = usual_rankings(summaries)
    for summary in summaries:
        summary.best = best_of(summary, [summary.ranking] if summary.ranking else usual)
    return summaries
