"""A team of several ranks."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rlstash.errors import CorruptCheckpoint
from rlstash.ranks.calls import Call, has_ended_a_call
from rlstash.ranks.job import Group
from rlstash.ranks.link import Link
from rlstash.ranks.team import Team
from rlstash.ranks.turns import Turns

_teams: weakref.WeakSet["JointTeam"] = weakref.WeakSet()


class JointTeam(Team):
    """Calls are matched by their order. Only the training thread begins one, but another may end it.

    Attributes:
        turns: agrees on a turn of the training loop.
    """

    def __init__(self, group: Group) -> None:
        super().__init__()
        self._link = Link(group)
        self.rank = self._link.rank
        self.size = self._link.size
        self.members = group.members
        self.turns = Turns(self._link)
        self._pid = os.getpid()
        self._call_count = 0
        self._open_calls: list[Call] = []
        weakref.finalize(self, self.turns.cancel)
        _teams.add(self)
        group.before_end(_leave_all)

    def call(self, doing: str) -> Call:
        self._call_count += 1
        call = Call(self._link, f"call.{self._call_count}", doing)
        self._open_calls = [each for each in (*self._open_calls, call) if not each.has_ended.is_set()]
        return call

    def on_first(self, doing: str, work: Callable[[], object]) -> Any:
        """Once all ranks are here, run `work` on rank 0. Return its result on each, as plain data."""
        return self.call(doing).conclude(None, lambda _: work())

    def gather(self, doing: str, value: object) -> list[Any]:
        return list(self.call(doing).conclude(value, lambda values: values))

    def meet(self, doing: str) -> None:
        self.on_first(doing, lambda: None)

    @contextmanager
    def together(self, doing: str) -> Iterator[None]:
        """The call begins only after the block. So an error there takes the place of the block's own next call."""
        is_done = threading.Event()
        self._link.beat_until(is_done)
        with self.preparing(doing):
            try:
                yield
            except CorruptCheckpoint as damage:  # a resume goes on after it, unless another rank has met worse
                if not has_ended_a_call(damage):
                    self.call(doing).fail(damage)
                raise
            finally:
                is_done.set()
        self.meet(doing)

    @contextmanager
    def preparing(self, doing: str) -> Iterator[None]:
        """It does not wait, since the others may be in a collective that this rank will never join."""
        try:
            yield
        except BaseException as error:
            if not has_ended_a_call(error):
                self.call(doing).abort(error)
            raise

    def end_turns(self) -> set[int]:
        return self.turns.stop()

    def leave(self, is_exiting: bool = False) -> None:
        if self._pid != os.getpid():  # a forked worker is no rank
            return
        for call in self._open_calls:  # a save in the background
            call.has_ended.wait()
        self.turns.stop()
        self._link.leave(is_exiting)


def _leave_all() -> None:
    for team in list(_teams):
        team.leave(is_exiting=True)
