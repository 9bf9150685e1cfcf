"""What each command does, as functions that return data and print nothing. `cli/` has their arguments and output."""

from collections.abc import Callable

from rlstash.store.copying import Progress

__all__ = ["Progress", "counting", "no_progress"]


def no_progress(done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


def counting(progress: Progress, total: int) -> Callable[[int], None]:
    """Return a function that takes how much more is done, and tells `progress` the sum so far."""
    done = 0

    def advance(more: int) -> None:
        nonlocal done
        done += more
        progress(done, total)

    return advance
