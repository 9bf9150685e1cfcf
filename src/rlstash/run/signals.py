"""Holding back the signals that announce a preemption, until every run of the process is safe."""

import logging
import os
import signal
import sys
import threading
import time

from rlstash import exiting
from rlstash.run import handlers
from rlstash.store import in_flight
from rlstash.threads import at_exit, flushers

log = logging.getLogger("rlstash")

PATIENCE_SECONDS = 5.0  # how long a signal waits for a loop that has saved every step but the one under way

_holders: list["Signals"] = []
_held: dict[int, float] = {}  # the signals that have come and are not delivered yet, and when each came
_sent_by_threads: set[int] = set()  # a signal that only asks the main thread to deliver
_adopted: set[int] = set()  # those of `_held` that have come only to another rank
_postponed_errors: list[Exception] = []


class Signals:
    """One run's hold on the process's stop signals, from `hold` until `release`. A second Ctrl-C is not held back.

    A signal is delivered once each run that holds it has called `saved` or `release`.

    Attributes:
        pending: the signals that this run has yet to save for.
        is_up_to_date: whether every step that its loop has completed is known to be saved.
        is_active: False once the run is finished or taken over. No signal waits for it to save then.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self.pending: list[int] = []
        self.is_up_to_date = False
        self.is_active = True

    def have_come(self) -> bool:
        """Say whether a signal is held back, for this run or another. A hand-written loop asks at each step."""
        if handlers.needs_renewal:
            handlers.renew()
        return bool(self.pending) or (bool(_held) and self in _holders)

    def hold(self) -> None:
        """Begin to hold signals back. Only the main thread can catch them, but a run in another shares in that."""
        if self not in _holders:
            at_exit(_deliver_at_exit)
            _holders.append(self)
            self.pending = list(_held)
        if _in_main_thread():
            handlers.guard(_intercept)

    def adopt(self, numbers: set[int]) -> None:
        """Go on as if signals that another rank got had come here."""
        for number in sorted(numbers.difference(_held)):
            if _intercept(number):
                _adopted.add(number)

    def activate(self) -> None:
        """Note that the run is being written, and so no longer by an earlier `Run` of the same location."""
        for holder in list(_holders):
            if holder.url == self.url:
                holder.is_active = False
        self.is_active = True

    def saved(self, is_late: bool) -> float | None:
        """Deliver the signals, unless another run has yet to save. The hold goes on, in case the process does.

        Return the time, on `time.monotonic`, at which the loop should save and call this again, if any.
        `is_late` says whether the time that it last returned has come.
        """
        deadline = min(list(_held.values()), default=0) + PATIENCE_SECONDS
        has_saved_before = not self.pending  # so a loop that runs beside this one has had its turn
        self.pending = []
        out_of_patience = has_saved_before and is_late
        if out_of_patience:
            _stop_waiting_for_the_up_to_date()
        _deliver_when_safe()
        return deadline if _held and not out_of_patience else None

    def release(self) -> None:
        """End the hold. Deliver the signals, unless another run has yet to save."""
        self.pending = []
        if self not in _holders:
            return
        _holders.remove(self)
        try:
            _deliver_when_safe()
        finally:
            _unguard_if_unused()

    def postpone(self, error: Exception) -> bool:
        """If raising `error` now would cost another run its save, keep it for the delivery and return True."""
        others_must_save = any(holder is not self for holder in _awaited())
        if others_must_save:
            _postponed_errors.append(error)
        return others_must_save


def _awaited() -> list[Signals]:
    """Return the runs that must save before the signals are delivered."""
    return [holder for holder in list(_holders) if holder.pending and holder.is_active]


def _stop_waiting_for_the_up_to_date() -> None:
    """A step with an inner loop may take hours, and to end within it loses no completed step."""
    for holder in _awaited():
        if holder.is_up_to_date:
            holder.pending = []


def _intercept(number: int) -> bool:
    """Take a signal as it comes. Return False to let it through."""
    if number in _sent_by_threads:
        _sent_by_threads.remove(number)
        _deliver()
        return True
    if not _holders:
        return False
    if number == signal.SIGINT and number in _held and number not in _adopted:
        _forget(number)
        return False
    _adopted.discard(number)
    _held.setdefault(number, time.monotonic())
    for holder in list(_holders):
        if number not in holder.pending:
            holder.pending.append(number)
    handlers.cancel_native_alarm(number)
    return True


def _forget(number: int) -> None:
    _held.pop(number, None)
    _adopted.discard(number)
    for holder in list(_holders):
        holder.pending = [each for each in holder.pending if each != number]


def _deliver_when_safe() -> None:
    numbers = list(_held)
    if not numbers or _awaited():
        return
    if _in_main_thread():
        _deliver()
    elif not _sent_by_threads:
        _sent_by_threads.add(numbers[0])
        os.kill(os.getpid(), numbers[0])  # handlers run only in the main thread


def _deliver() -> None:
    """Run the handlers of the held signals, which normally ends the process."""
    numbers = sorted(_held, key=lambda number: number == signal.SIGINT)  # Ctrl-C's exception comes last
    for number in numbers:
        _forget(number)
    postponed = _postponed_errors.copy()
    _postponed_errors.clear()
    errors = [error for error in (*postponed, sys.exception()) if isinstance(error, Exception)]
    _prepare_to_end(errors)
    try:
        for number in numbers:
            handlers.run_handler(number)
    except SystemExit as request:
        if errors and not request.code:  # the handler does not know that the job has failed
            request.code = 1
        raise
    if postponed:
        raise postponed[0]


def _prepare_to_end(errors: list[Exception]) -> None:
    """A signal may end the process with no exit handlers, and with no traceback for the error being raised."""
    for error in errors:
        log.error("An error came while a signal was held back.", exc_info=error)
    in_flight.join_all()
    for flush in list(flushers):
        flush()


def _deliver_at_exit() -> None:
    """A loop that was left, but whose iterator was kept, still holds its signals."""
    with exiting.errors_set_exit_code():
        if _held:
            _deliver()


def _unguard_if_unused() -> None:
    if not _holders and _in_main_thread():
        handlers.unguard()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _stop_holding_in_child() -> None:
    for number in list(_held):
        _forget(number)
    _holders.clear()
    _sent_by_threads.clear()
    _postponed_errors.clear()
    handlers.unguard()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_holding_in_child)
