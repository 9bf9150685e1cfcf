"""Which ranks of the job make the save or the resume that is under way. Adapters ask."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

_MEMBERS: ContextVar[Sequence[int]] = ContextVar("members", default=())


@contextlib.contextmanager
def among(members: Sequence[int]) -> Iterator[None]:
    token = _MEMBERS.set(members)
    try:
        yield
    finally:
        _MEMBERS.reset(token)


def has_several_ranks() -> bool:
    return len(_MEMBERS.get()) > 1


def includes(ranks: Sequence[int]) -> bool:
    """Say whether all these ranks, of which this is one, are sure to be doing the same."""
    return len(ranks) == 1 or set(ranks).issubset(_MEMBERS.get())
