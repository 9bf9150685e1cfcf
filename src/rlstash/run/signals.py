"""Holding back the signals that announce a preemption, until the state is safe."""

import os
import signal
import threading
import weakref
from types import FrameType
from typing import Any

_NAMES = ("SIGTERM", "SIGUSR1", "SIGINT")


class Signals:
    """While it is catching, a signal only joins `pending`. A second Ctrl-C is not held back."""

    def __init__(self) -> None:
        self.pending: list[int] = []
        self._previous: dict[int, Any] = {}
        self._catching = False

    def catch(self) -> None:
        if self._catching or threading.current_thread() is not threading.main_thread():
            return
        self._catching = True
        _all.add(self)
        for number in (getattr(signal, name) for name in _NAMES if hasattr(signal, name)):
            previous = signal.getsignal(number)
            if previous is not None and number not in self._previous:  # None: set from C, and cannot be put back
                self._previous[number] = previous
                signal.signal(number, self._handle)

    def release(self) -> None:
        """Put the earlier handlers back, and let the pending signals take their course."""
        self._catching = False
        if main := threading.current_thread() is threading.main_thread():
            for number in list(self._previous):
                if signal.getsignal(number) == self._handle:  # else a later handler has the place, and may call ours
                    signal.signal(number, self._previous.pop(number))
        pending, self.pending = self.pending, []
        for number in sorted(pending, key=lambda number: number == signal.SIGINT):  # Ctrl-C's exception comes last
            if main and number in self._previous:  # that later handler has seen it, and would only pass it on again
                self._handle(number, None)
            else:
                signal.raise_signal(number)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._catching and not (number == signal.SIGINT and number in self.pending):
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


_all: weakref.WeakSet[Signals] = weakref.WeakSet()


def _release_in_child() -> None:
    for each in list(_all) * len(_all):  # they may be stacked in any order
        each.pending.clear()
        each.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)
