"""Ending the process with a code that says "failed", where no exception can."""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

log = logging.getLogger("rlstash")

_CTRL_C_CODE = 130
_AFTER_OTHER_FINALIZERS = -1000  # multiprocessing's own go down to -100


def has_begun() -> bool:
    """Say whether the caller is an exit handler."""
    main = threading.main_thread()
    return threading.current_thread() is main and not main.is_alive()


def exit_now(code: int) -> NoReturn:
    """End the process as a signal would, with no exit handlers."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # it may be closed, or None
            stream.flush()
    os._exit(code)


def set_exit_code(code: int) -> None:
    """From an exit handler, replace the exit code. The other handlers still run, and open files are still flushed."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:  # it may leave by os._exit
        sys.modules["multiprocessing.util"].Finalize(None, exit_now, (code,), exitpriority=_AFTER_OTHER_FINALIZERS)
    else:
        _exit_after_python(code)


@contextmanager
def errors_set_exit_code() -> Iterator[None]:
    """For an exit handler, whose exceptions Python would print and ignore."""
    try:
        yield
    except SystemExit as request:
        if request.code:
            set_exit_code(request.code if isinstance(request.code, int) else 1)
    except KeyboardInterrupt:
        set_exit_code(_CTRL_C_CODE)
    except Exception:
        log.exception("An error came as the process was ending.")
        set_exit_code(1)


def _exit_after_python(code: int) -> None:
    """Python has no call for this, so have C's `exit` call `_exit(code)`, which is after Python's own shutdown."""
    try:
        import ctypes

        libc = ctypes.CDLL(None)
        register = libc["__cxa_atexit"]  # `atexit`, for a function with an argument
    except (ImportError, OSError, TypeError, AttributeError):  # as on Windows
        exit_now(code)
    register(libc["_exit"], ctypes.c_void_p(code), None)
