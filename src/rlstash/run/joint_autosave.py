"""Saving on a signal or by the clock, when several ranks must all choose the same step."""

from collections.abc import Callable
from typing import Any

from rlstash.run.autosave import Autosave, Schedule
from rlstash.run.checkpoint_manager import CheckpointManager


class JointAutosave(Autosave):
    """Only rank 0's clock counts."""

    def __init__(
        self, manager: CheckpointManager, schedule: Schedule, *, flush: Callable[[], None], finish: Callable[[], None]
    ) -> None:
        super().__init__(manager, schedule, flush=flush, finish=finish)
        self._stops = manager.joint_stops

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
