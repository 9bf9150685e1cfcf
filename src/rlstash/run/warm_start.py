"""The `warm_start` argument, which is a source to fork from or a function of the state."""

import reprlib
from collections.abc import Callable
from typing import Any, TypeGuard, TypeVar

from rlstash.run.roots import entries
from rlstash.sources import Source, is_source

State = TypeVar("State")
WarmStart = Source | Callable[[Any], Any] | None


def is_function(warm_start: WarmStart) -> TypeGuard[Callable[[Any], Any]]:
    return callable(warm_start) and not is_source(warm_start)


def check_warm_start(warm_start: object) -> None:
    if warm_start is not None and not is_source(warm_start) and not callable(warm_start):
        raise TypeError(f"warm_start must be a source or a function of the state, not {warm_start!r}.")


def call_warm_start(function: Callable[[State], State], state: State) -> State:
    """Call it, and check its result: it easily returns what `load_weights` gave, or the one part that it filled."""
    started = function(state)
    names = entries(state).keys()
    missing = names - entries(started).keys()
    is_something_else = missing and (missing == names or type(started) is not type(state))
    if started is None or is_something_else:
        raise TypeError(
            f"The warm_start function returned {reprlib.repr(started)}. It must return the whole state to start from."
        )
    return started
