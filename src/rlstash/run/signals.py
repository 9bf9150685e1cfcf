"""Holding back the signals that announce a preemption, until the state is safe."""

import logging
import os
import signal
import sys
import threading
import weakref
from types import FrameType
from typing import Any

from rlstash.store import in_flight
from rlstash.threads import flushers

log = logging.getLogger("rlstash")

# Windows has no SIGUSR1.
STOP_SIGNALS: list[int] = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)]


class Signals:
    """From `catch` until `deliver`, a signal only joins `pending`. A second Ctrl-C is not held back."""

    def __init__(self) -> None:
        self.pending: list[int] = []
        self._previous: dict[int, Any] = {}  # by signal: the handler that ours has replaced
        self._catching = False

    def catch(self) -> None:
        """Begin to hold signals back. Python allows that only in the main thread."""
        if self._catching or not _in_main_thread():
            return
        self._catching = True
        _ever_caught.add(self)
        for number in STOP_SIGNALS:
            previous = signal.getsignal(number)
            if previous is not None and number not in self._previous:  # None: set from C, and cannot be put back
                self._previous[number] = previous
                signal.signal(number, self._handle)

    def deliver(self) -> None:
        """Put the earlier handlers back, and give them the pending signals, which normally ends the process."""
        if self.pending:
            _prepare_to_end()
        self._put_handlers_back()
        pending = self.pending
        self.pending = []
        for number in sorted(pending, key=lambda number: number == signal.SIGINT):  # Ctrl-C's exception comes last
            if _in_main_thread() and number in self._previous:
                self._handle(number, None)  # a later handler has seen it, and would only pass it on again
            else:
                signal.raise_signal(number)

    def _put_handlers_back(self) -> None:
        self._catching = False
        if not _in_main_thread():
            return
        for number in list(self._previous):
            if signal.getsignal(number) == self._handle:  # else a later handler has the place, and may call ours
                signal.signal(number, self._previous.pop(number))

    def _handle(self, number: int, frame: FrameType | None) -> None:
        second_ctrl_c = number == signal.SIGINT and number in self.pending
        if self._catching and not second_ctrl_c:
            if number not in self.pending:
                self.pending.append(number)
            return
        if number in self.pending:
            self.pending.remove(number)
        previous = self._previous.get(number)
        if callable(previous):
            previous(number, frame)
        elif previous == signal.SIG_DFL:
            signal.signal(number, previous)
            signal.raise_signal(number)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _prepare_to_end() -> None:
    """A signal may end the process with no exit handlers, and with no traceback for the error being raised."""
    error = sys.exception()
    if isinstance(error, Exception):
        log.error("An error came while a signal was held back.", exc_info=error)
    in_flight.join_all()
    for flush in list(flushers):
        flush()


_ever_caught: weakref.WeakSet[Signals] = weakref.WeakSet()


def _stop_catching_in_child() -> None:
    inherited = list(_ever_caught)
    for _ in inherited:  # they may be stacked in any order, and each pass removes at least the top one
        for signals in inherited:
            signals.pending.clear()
            signals.deliver()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_catching_in_child)
