"""Saving on a schedule, and on a signal. Every loop that rlstash drives or hooks into saves through this."""

import time
from collections.abc import Callable
from numbers import Real
from typing import Any

from rlstash.arguments import whole_number
from rlstash.run import handlers
from rlstash.run.checkpoint_manager import CheckpointManager
from rlstash.run.observed import ObservedManager


class Schedule:
    """The user's `every` and `every_seconds`, checked."""

    def __init__(self, every: int | None, every_seconds: float | None) -> None:
        self._every = None if every is None else whole_number("every", every, least=1)
        if every_seconds is not None:
            if isinstance(every_seconds, bool) or not isinstance(every_seconds, Real):
                raise TypeError(f"every_seconds must be a number, not {every_seconds!r}.")
            if not every_seconds > 0:
                raise ValueError(f"every_seconds must be above 0, not {every_seconds!r}.")
        self._every_seconds = every_seconds

    def next_step(self, after: int) -> int | None:
        """Return the first multiple of `every` above `after`."""
        if self._every is None:
            return None
        return (after // self._every + 1) * self._every

    def next_time(self) -> float | None:
        """Return the time, on `time.monotonic`, at which `every_seconds` will have passed from now."""
        if self._every_seconds is None:
            return None
        return time.monotonic() + self._every_seconds


class Autosave:
    """Says when a training loop should save, and holds SIGTERM, SIGUSR1 and Ctrl-C back until it has.

        autosave = autosave_for(run, Schedule(every, every_seconds))
        state, start = run.resume(state)
        autosave.start(after=start - 1)
        try:
            for step in range(start, stop):
                train(state)
                if step == stop - 1 or autosave.is_due(step):
                    autosave.save(step, state, final=step == stop - 1)
            run.finish()
        finally:
            autosave.stop()

    Steps may grow by more than one. A save is then due at the first step that reaches or passes a multiple of `every`.

    Args:
        manager: what saves.
        schedule: when.
        flush, finish: the `Run`'s own methods, which a subclass may have overridden.
    """

    def __init__(
        self, manager: CheckpointManager, schedule: Schedule, *, flush: Callable[[], None], finish: Callable[[], None]
    ) -> None:
        self._manager = manager
        self._observed = manager if isinstance(manager, ObservedManager) else None
        self._forced_schedule = None if self._observed is None else self._observed.forced_schedule
        self._signals = manager.signals
        self._schedule = schedule
        self._flush = flush
        self._finish = finish
        self._due_step: int | None = None
        self._due_time: float | None = None
        self._retry_time: float | None = None  # when to try again to deliver a signal that waits for another run

    def start(self, after: int) -> None:
        """Begin to hold signals back, and count the schedule from now and from the step `after`."""
        self._signals.hold()
        self._plan_next(after)
        if self._observed is not None:
            self._observed.loop_starts(has_schedule=self._due_step is not None or self._due_time is not None)

    def is_due(self, step: int) -> bool:
        """Say whether to save now. It runs at every step of training, so it does no more than compare."""
        self._signals.is_up_to_date = False
        if handlers.needs_renewal:
            handlers.renew()
        if self._signals.pending:
            return True
        if self._retry_time is not None and self._signals.have_come() and self._is_late():
            return True
        if self._forced_schedule is not None:
            return self._forced_schedule(step)
        if self._due_step is not None and step >= self._due_step:
            return True
        return self._due_time is not None and time.monotonic() >= self._due_time

    def save(self, step: int, state: Any, *, final: bool = False) -> None:
        """Save. If a signal has come, wait until the save is durable and deliver it, which normally ends the process.

        A signal after the `final` step finishes the run first. If another run has yet to save, this loop goes on.
        """
        signals = self._signals
        try:
            is_for_signal = self._save(step, state, final)
        except Exception as error:
            if final or not signals.postpone(error):
                raise
            is_for_signal = True
        self._plan_next(step)
        if is_for_signal:
            self._retry_time = signals.saved(self._is_late())

    def stop(self) -> None:
        """Give back the staging memory, stop holding signals back, and deliver any that came since the last save."""
        manager = self._manager
        if not manager.in_own_process():
            return
        manager.release_staging()
        if self._observed is not None:
            self._observed.loop_ends()
        if not manager.holds_signals_until_close:
            self._signals.release()

    def _save(self, step: int, state: Any, final: bool) -> bool:
        """Return whether a signal has come. If so, the save is durable."""
        manager = self._manager
        trusted_hints = not final and not self._is_stopping()
        kept_metrics = manager.own_metrics if step == manager.own_step else None  # the loop saved this step itself
        manager.save(step, state, kept_metrics, final=final)
        if not self._is_stopping():
            return False

        if trusted_hints:  # the signal came during that save, and a save before an exit trusts no ring hint
            manager.save(step, state, manager.own_metrics)
        if final:
            self._finish()
        else:
            self._flush()
        return True

    def _is_stopping(self) -> bool:
        return self._signals.have_come()

    def _is_late(self) -> bool:
        return self._retry_time is not None and time.monotonic() >= self._retry_time

    def _plan_next(self, saved_step: int) -> None:
        self._signals.is_up_to_date = not self._manager.holds_signals_until_close
        self._due_step = self._schedule.next_step(saved_step)
        self._due_time = self._schedule.next_time()
