"""Standing in front of the process's own handlers of the stop signals, whoever sets them and whenever."""

import importlib
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from rlstash.exiting import exit_now

# Windows has no SIGUSR1.
STOP_SIGNALS: list[int] = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)]

_KILLED_BY_SIGNAL = 128  # plus its number, as a shell reports it

# `signal.signal` ends in this module's function, under whatever name it was imported. SIG_DFL is a plain int here.
_native: Any = importlib.import_module("_signal")
_set_handler = _native.signal

_intercept: Callable[[int], bool] | None = None
_in_handler = False
needs_renewal = False  # a handler has been set since the last `renew`


def guard(intercept: Callable[[int], bool]) -> None:
    """Until `unguard`, show each stop signal to `intercept`. If that returns True, the signal's handler does not run.

    A handler that is set meanwhile is guarded as it is set. Looking for one between steps would be too late for a
    signal that comes in the same step.
    """
    global _intercept
    _intercept = intercept
    _native.signal = _set_guarded_handler
    for number in STOP_SIGNALS:
        handler = _native.getsignal(number)
        if handler is not None and not isinstance(handler, _Guard):  # None: set from C, and cannot be put back
            _set_handler(number, _Guard(handler))
    renew()


def renew() -> None:
    """Set the guards again. A library that sets a handler may then put native code in front of it, as Ray does."""
    global needs_renewal
    if threading.current_thread() is not threading.main_thread():
        return
    needs_renewal = False
    for number in STOP_SIGNALS:
        handler = _native.getsignal(number)
        if isinstance(handler, _Guard):
            _set_handler(number, handler)


def cancel_native_alarm(number: int) -> None:
    """Ray's native handler passes a signal on to Python's, but sets an alarm that aborts the process 3 s later.

    Python does not know of a native handler, so the system is asked. An alarm of the program's own stays.
    """
    if not hasattr(signal, "SIGALRM"):
        return
    try:
        import ctypes

        address_of_handler = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    except (ImportError, AttributeError):  # a Python that was built without them
        return
    if address_of_handler(signal.SIGALRM) not in (signal.SIG_DFL, signal.SIG_IGN, address_of_handler(number)):
        signal.alarm(0)


def unguard() -> None:
    """Leave each signal to the handler that was set last."""
    global _intercept, _in_handler
    if _intercept is None:
        return
    _intercept = None
    _in_handler = False  # for a child that a handler has forked
    _native.signal = _set_handler
    for number in STOP_SIGNALS:
        handler = _native.getsignal(number)
        if isinstance(handler, _Guard):
            _set_handler(number, handler.guarded)


def run_handler(number: int) -> None:
    """Do what the signal would have done."""
    handler = _native.getsignal(number)
    if isinstance(handler, _Guard):
        handler.pass_on(number, sys._getframe())
    else:
        signal.raise_signal(number)


class _Guard:
    """A library may keep one as "the previous handler", and call it or set it again at any later time."""

    def __init__(self, guarded: Any) -> None:
        self.guarded = guarded

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _intercept is None or _in_handler or not _intercept(number):
            self.pass_on(number, frame)

    def pass_on(self, number: int, frame: FrameType | None) -> None:
        global _in_handler
        was_in_handler = _in_handler
        _in_handler = True  # it may call an earlier handler, or send the signal again
        try:
            if callable(self.guarded):
                self.guarded(number, frame)
            elif self.guarded == signal.SIG_DFL:
                _die_of(number)
        finally:
            _in_handler = was_in_handler


def _set_guarded_handler(number: int, handler: Any) -> Any:
    global needs_renewal
    # SIG_IGN is left bare: it ends no process, and is often set only for a child to inherit.
    may_end_process = callable(handler) or handler == signal.SIG_DFL
    if number in STOP_SIGNALS and may_end_process and not isinstance(handler, _Guard):
        handler = _Guard(handler)
        needs_renewal = True
    return _set_handler(number, handler)


def _die_of(number: int) -> None:
    _set_handler(number, _native.SIG_DFL)
    signal.raise_signal(number)
    exit_now(_KILLED_BY_SIGNAL + number)  # a container's first process survives that
