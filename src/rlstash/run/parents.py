"""The checkpoint that a run goes on from, as each of its ranks reads it. All take the very same warm start."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TypeGuard

import msgspec

from rlstash import sources
from rlstash.errors import RanksDisagree
from rlstash.ranks.team import Team
from rlstash.readers import ForeignReader, Reader, RunReader
from rlstash.run.warm_start import WarmStart, is_function
from rlstash.sources import Source
from rlstash.store.history import ControlFile
from rlstash.store.stored import StoredCheckpoint
from rlstash.text import encodable


class _Found(msgspec.Struct):
    """What a rank has found at the source."""

    place: str  # a run's location; for anything else its whole name
    step: int | None
    manifest: ControlFile | None = None
    digest: bytes | None = None  # of another tool's file, which may be written anew at any time


def own_part(team: Team, checkpoint: StoredCheckpoint) -> StoredCheckpoint:
    """Return this rank's body, or rank 0's if it had none."""
    return checkpoint.of_rank(team.rank if team.rank < checkpoint.ranks else 0)


def needs_regrouping(reader: Reader, team: Team) -> TypeGuard[RunReader]:
    """Another tool's file is taken whole, and so is the rank that one process has opened by its number."""
    if not isinstance(reader, RunReader) or reader.stored.ranks == team.size:
        return False
    return not (reader.is_copy_of_a_file() or (team.size == 1 and reader.stored.rank > 0))


def check_alike(team: Team, warm_start: WarmStart) -> None:
    if isinstance(warm_start, str | os.PathLike):
        given = repr(encodable(os.fspath(warm_start)))
    elif warm_start is None:
        given = "none"
    else:
        given = "a function" if is_function(warm_start) else "a source"
    _check_equal(team.gather("compare warm starts", given))


def opened(team: Team, source: Source) -> AbstractContextManager[Reader]:
    if team.size > 1:
        return _opened_together(team, source)
    reader = sources.reader(source)
    if needs_regrouping(reader, team):  # that edits the trees, and the user may have this reader too
        reader = RunReader(StoredCheckpoint(reader.stored.storage, reader.stored.manifest))
    return nullcontext(reader)


@contextmanager
def _opened_together(team: Team, source: Source) -> Iterator[Reader]:
    """Yield this rank's reader of the checkpoint that rank 0 finds. A live run cannot delete that meanwhile."""
    with ExitStack() as hold:
        with team.together("open the warm start"):
            reader = sources.reader(source) if team.rank else hold.enter_context(sources.held(source))
            if reader.stored is not None and reader.stored.rank not in (0, team.rank):
                raise ValueError(
                    f"Rank {team.rank} has the warm_start {reader.where}, but in a job each rank takes its own part. "
                    "To choose another, give all a function, as in "
                    "warm_start=lambda state: rlstash.open(source, rank=1).restore(state)."
                )
            own = msgspec.to_builtins(_found(reader), builtin_types=[bytes])
        found = msgspec.convert(team.gather("agree on the warm start", own), list[_Found])
        _check_equal([repr(each.place) for each in found])
        manifest = found[0].manifest
        if reader.stored is not None and manifest is not None:
            with team.together("find rank 0's warm start"):
                reader = RunReader(own_part(team, StoredCheckpoint(reader.stored.storage, manifest)))
        elif any(each != found[0] for each in found):
            raise RanksDisagree(
                f"The warm start {found[0].place!r} is not the same on all ranks. If it is still being written, copy "
                "it, and start from the copy."
            )
        yield reader


def _found(reader: Reader) -> _Found:
    if reader.stored is not None:
        return _Found(encodable(reader.stored.storage.url), reader.step, reader.stored.manifest)
    digest = reader.read_ahead() if isinstance(reader, ForeignReader) else None
    return _Found(encodable(reader.where), reader.step, digest=digest)


def _check_equal(given: list[str]) -> None:
    for rank, each in enumerate(given):
        if each != given[0]:
            raise RanksDisagree(
                f"The ranks differ in their warm_start: rank 0 has {given[0]}, and rank {rank} has {each}. Give all "
                "the same. For a source on each rank, give all a function, as in "
                'warm_start=lambda state: rlstash.open(f"old/rank{rank}").restore(state).'
            )
