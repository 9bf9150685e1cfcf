"""`verify` and `gc` for each run and pool of a sweep. What goes wrong with one is its outcome, and stops nothing."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from rlstash.commands import upkeep
from rlstash.commands.sweep import Sweep
from rlstash.errors import Error
from rlstash.store import walk
from rlstash.threads import parallel

T = TypeVar("T")

_MOST_AT_ONCE = 8  # each has several transfers of its own


class Outcome(NamedTuple, Generic[T]):
    """It has neither a result nor an error if the run was left alone."""

    found: walk.Found
    result: T | None = None
    error: str | None = None


def verify_each(sweep: Sweep) -> Iterator[Outcome[upkeep.Verdict]]:
    return _each(sweep, lambda found: upkeep.verify(found.url))


def gc_each(sweep: Sweep, *, dry_run: bool, set_aside: bool) -> Iterator[Outcome[upkeep.Deleted]]:
    """A run that is only linked into the folder may be someone else's, and is left alone."""

    def collect(found: walk.Found) -> upkeep.Deleted | None:
        return None if found.is_outside else upkeep.gc(found.url, dry_run=dry_run, set_aside=set_aside)

    return _each(sweep, collect)


def _each(sweep: Sweep, work: Callable[[walk.Found], T | None]) -> Iterator[Outcome[T]]:
    """Yield a few at a time, so that an interrupted command has said what it did."""
    at_once = min(_MOST_AT_ONCE, walk.threads_for(sweep.storage))
    for start in range(0, len(sweep.found), at_once):
        yield from parallel(partial(_attempt, work), sweep.found[start : start + at_once], at_once)


def _attempt(work: Callable[[walk.Found], T | None], found: walk.Found) -> Outcome[T]:
    if found.problem:
        return Outcome(found, error=found.problem)
    try:
        return Outcome(found, work(found))
    except (Error, OSError, ValueError) as error:
        return Outcome(found, error=str(error))
