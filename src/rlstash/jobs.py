"""Feeding a user's executor: jobs run there, and their results are recorded in the calling thread."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from typing import Any, Generic, Self, TypeVar

Job = TypeVar("Job")


class Jobs(Generic[Job]):
    """The jobs in flight in an executor. Leaving the `with` block cancels those that have not started.

    Args:
        executor: runs them.
        record: is given each job that is done, and its future.
        limit: how many may be in flight, for `has_room`.
    """

    def __init__(self, executor: Executor, record: Callable[[Job, Future[Any]], None], limit: int) -> None:
        self._executor = executor
        self._record = record
        self._limit = limit
        self._running: dict[Future[Any], Job] = {}

    def is_idle(self) -> bool:
        return not self._running

    def has_room(self) -> bool:
        return len(self._running) < self._limit

    def submit(self, job: Job, function: Callable[..., Any], *args: Any) -> None:
        self._running[self._executor.submit(function, *args)] = job

    def record_done(self, timeout: float | None = None) -> None:
        """Wait for one job, and record all that are done. The oldest failure is raised once the rest are recorded."""
        done = wait(self._running, timeout, FIRST_COMPLETED).done
        failures = []
        for future in [each for each in self._running if each in done]:
            try:
                self._record(self._running.pop(future), future)
            except Exception as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def cancel_waiting(self) -> None:
        """Drop the jobs that have not started."""
        self._running = {future: job for future, job in self._running.items() if not future.cancel()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel_waiting()
