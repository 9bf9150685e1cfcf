"""Saving on a signal or by the clock, when several ranks must all choose the same step."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rlstash.errors import RankError
from rlstash.ranks.joint_team import JointTeam
from rlstash.run.autosave import Autosave, Schedule
from rlstash.run.checkpoint_manager import CheckpointManager
from rlstash.run.signals import Signals


class JointStops:
    """What the ranks have agreed on so far. A signal counts only from the agreed turn, and then on every rank.

    Attributes:
        signals: those that have come to any rank, and are not delivered yet.
        is_save_due: whether an agreed turn has come since the last save of a loop.
    """

    def __init__(self, team: JointTeam, own_signals: Signals) -> None:
        self.signals: set[int] = set()
        self.is_save_due = False
        self.turns = team.turns
        self._own_signals = own_signals

    def listen(self) -> None:
        own_signals = self._own_signals
        self.turns.listen(lambda: own_signals.pending)

    def take_turn(self) -> None:
        own_signals = self._own_signals
        self.forget_delivered()
        self.listen()
        signals = self.turns.take()
        if signals is not None:
            self.is_save_due = True
            self.signals |= signals
            own_signals.adopt(signals)

    def forget_delivered(self) -> None:
        """The process may outlive the signals, and get them again."""
        if not self._own_signals.have_come() and self.signals:  # asking keeps their handlers in place
            self.turns.forget(self.signals)
            self.signals = set()

    def are_requested(self) -> bool:
        """`Run.stop_requested`. If a rank is lost, the next save raises, and until then own signals count."""
        with suppress(RankError):
            self.take_turn()
            return bool(self.signals)
        return self._own_signals.have_come()


class JointAutosave(Autosave):
    """Only rank 0's clock counts."""

    def __init__(
        self, manager: CheckpointManager, schedule: Schedule, *, flush: Callable[[], None], finish: Callable[[], None]
    ) -> None:
        super().__init__(manager, schedule, flush=flush, finish=finish)
        self._stops = stops_of(manager)

    def start(self, after: int) -> None:
        super().start(after)
        self._stops.listen()

    def is_due(self, step: int) -> bool:
        self._signals.is_up_to_date = False
        self._stops.take_turn()
        if self._stops.is_save_due:
            return True
        if self._forced_schedule is not None:
            return self._forced_schedule(step)
        return self._due_step is not None and step >= self._due_step

    def save(self, step: int, state: Any, *, final: bool = False) -> None:
        stops = self._stops
        if final:  # a loop does not ask whether its last step is due
            stops.take_turn()
        try:
            super().save(step, state, final=final)
        finally:
            stops.is_save_due = False
            stops.forget_delivered()
        if stops.signals and self._manager.ranks.rank == 0:  # they wait for another run
            stops.turns.alarm = self._retry_time or self._due_time

    def stop(self) -> None:
        self._stops.turns.alarm = None
        super().stop()

    def _is_stopping(self) -> bool:
        return bool(self._stops.signals)

    def _is_late(self) -> bool:
        return self._stops.is_save_due  # each rank's own clock would end them at different steps

    def _plan_next(self, saved_step: int) -> None:
        super()._plan_next(saved_step)
        if self._manager.ranks.rank == 0 and self._forced_schedule is None:
            self._stops.turns.alarm = self._due_time


def stops_of(manager: CheckpointManager) -> JointStops:
    if manager.joint_stops is None:
        assert isinstance(manager.ranks, JointTeam)
        manager.joint_stops = JointStops(manager.ranks, manager.signals)
    stops: JointStops = manager.joint_stops
    return stops
