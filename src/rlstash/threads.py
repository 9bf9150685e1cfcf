"""Worker threads that outlast `concurrent.futures`' shutdown, so that a save in flight at exit can finish."""

import atexit
import os
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from functools import cached_property
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_BoxedTask = list[Callable[[], Any]]  # a list of one, so that its thread can take the only reference out

_MAX_CORES = 8


def _available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # a job scheduler may have given this process only some
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


CORES = min(_MAX_CORES, _available_cores())


class lazy(cached_property[T]):
    """Drops the lock that Python 3.11 shares among all instances: a forked child could inherit it, held for ever."""

    lock = property(lambda self: nullcontext(), lambda self, lock: None)


class _Workers:
    """Daemon threads, one more whenever none is idle, so that a task never waits behind another."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[tuple[Future[Any], _BoxedTask]] = queue.SimpleQueue()
        self._idle: list[None] = []  # one entry per idle thread: append and pop are atomic

    def submit(self, future: Future[Any], task: _BoxedTask) -> bool:
        """Return False if there is no thread for it."""
        try:
            self._idle.pop()
        except IndexError:
            try:
                threading.Thread(target=self._work, name="rlstash", daemon=True).start()
            except RuntimeError:  # Python 3.12 starts no threads during shutdown
                return False
        self._tasks.put((future, task))
        return True

    def run_here(self, future: Future[Any], task: _BoxedTask) -> None:
        self._run(future, task)
        self._idle.pop()  # the calling thread does not stay for more

    def _work(self) -> None:
        while True:
            self._run(*self._tasks.get())

    def _run(self, future: Future[Any], task: _BoxedTask) -> None:
        future.set_running_or_notify_cancel()
        try:
            # Let go of the task before it counts as done: a thread that frees a tensor as Python exits aborts it.
            result = task.pop()()
        except BaseException as error:
            self._idle.append(None)
            future.set_exception(error)
        else:
            self._idle.append(None)
            future.set_result(result)


_workers = _Workers()


def _forget_workers() -> None:
    """A forked child inherits no threads."""
    global _workers
    _workers = _Workers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)


def spawn(task: Callable[[], R]) -> Future[R]:
    """Start `task` in the background, or run it now if no thread can be had."""
    future: Future[R] = Future()
    boxed: _BoxedTask = [task]
    if not _workers.submit(future, boxed):
        _workers.run_here(future, boxed)
    return future


def spawn_or_skip(task: Callable[[], R]) -> Future[R] | None:
    """For a task that goes on until its caller stops it."""
    future: Future[R] = Future()
    return future if _workers.submit(future, [task]) else None


def parallel(function: Callable[[T], R], items: Sequence[T], threads: int = CORES) -> list[R]:
    """Map over `items` on up to `threads` threads, this one included. No call is still running when it raises."""
    if threads < 2 or len(items) < 2:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    todo = iter(range(len(items)))

    def drain() -> None:
        try:
            for index in todo:
                results[index] = function(items[index])
        except BaseException:
            list(todo)  # leaves nothing for the others
            raise

    helper_count = min(threads, len(items)) - 1
    helpers = [spawn(drain) for _ in range(helper_count)]
    try:
        drain()
    finally:
        errors = [helper.exception() for helper in helpers]
    _raise_first(errors)
    return results


def _raise_first(errors: list[BaseException | None]) -> None:
    for error in errors:
        if error is not None:
            raise error


flushers: set[Callable[[], None]] = set()  # run before a signal that was held back may end the process
_registered: set[tuple[int, Callable[[], None]]] = set()


def at_exit(function: Callable[[], None]) -> None:
    """Call `function`, perhaps twice, when this process ends normally. Asking again changes nothing."""
    key = os.getpid(), function
    if key in _registered:
        return
    _registered.add(key)
    atexit.register(function)
    if "multiprocessing.util" in sys.modules:  # its children leave through os._exit, past atexit
        sys.modules["multiprocessing.util"].Finalize(None, function, exitpriority=100)
