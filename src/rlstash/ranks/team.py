"""The ranks that write one run, as its manager sees them. `Team` itself is the team of one."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any


class Team:
    """All ranks make the same calls, in the same order. Each says what it is `doing`, as in "save step 5".

    Attributes:
        expects_job: whether it was to be all ranks of the job, and is alone only because no job had begun.
    """

    rank = 0
    size = 1
    members: Sequence[int] = ()  # their ranks in the whole job, if there are several

    def __init__(self, expects_job: bool = False) -> None:
        self.expects_job = expects_job

    def gather(self, doing: str, value: object) -> list[Any]:
        """Return every rank's value. They travel as MessagePack, so tuples come back as lists."""
        return [value]

    def meet(self, doing: str) -> None:
        """Wait for all ranks."""

    def together(self, doing: str) -> AbstractContextManager[None]:
        """Wait at the end of the block for all ranks. If one has raised, all do. The block may make calls too."""
        return nullcontext()

    def preparing(self, doing: str) -> AbstractContextManager[None]:
        """If the block raises on this rank alone, the others raise at their next call."""
        return nullcontext()

    def end_turns(self) -> set[int]:
        """Say that all ranks' loops have ended. Return the signals that came too late for their last turn."""
        return set()

    def leave(self) -> None:
        """Make no more calls."""
