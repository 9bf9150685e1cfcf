"""A `concurrent.futures` executor on a Ray cluster, for `Pool.fill` and `evaluate`."""

import concurrent.futures
import pickle
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

from rlstash.errors import import_extra
from rlstash.threads import spawn

__all__ = ["Executor"]

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Executor(concurrent.futures.Executor):
    """Runs each call as a task on the cluster that `ray.init` joined, or else would join or start.

    `options` are those of a Ray task, such as `num_cpus`, `num_gpus`, `resources`, `runtime_env` and `max_retries`.
    A task whose worker or node dies runs again elsewhere, by default up to 3 times; one that raises does not.
    Ray does not tell when a task starts, so a future can be cancelled until it is done, which interrupts its task.

    Example:
        with rlstash.ray.Executor(num_cpus=1) as executor:
            pool.fill(play, games=100, executor=executor)
    """

    def __init__(self, **options: Any) -> None:
        if "num_returns" in options:
            raise TypeError("A future has one result, so an Executor does not take num_returns.")
        self._ray = import_extra("ray", "ray")
        # Not through `.options`: only here does `num_gpus` give each task a new process, which has no GPU chosen yet.
        self._task = self._ray.remote(**options)(_call) if options else self._ray.remote(_call)
        self._lock = threading.Lock()
        self._pending: set[Future[Any]] = set()
        self._closed = False

    def submit(self, function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        """Schedule `function(*args, **kwargs)`. Lambdas and closures travel too."""
        call = _pickled((function, args, kwargs))
        future: Future[_T] = Future()
        with self._lock:
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            reference = self._task.remote(call)
            self._pending.add(future)
        references = [reference]  # emptied once done, so that a kept future does not pin a result in Ray's store

        def release(future: Future[_T]) -> None:
            if future.cancelled():
                self._ray.cancel(references[0])
            references.clear()

        def finish_in_background(reply: Future[bytes]) -> None:
            # Ray calls back on its own network thread, where a user's callback must not run.
            spawn(lambda: self._finish(future, reply))

        future.add_done_callback(release)
        reference.future().add_done_callback(finish_in_background)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. The cluster, and the connection to it, stay as they are."""
        with self._lock:
            self._closed = True
            futures = list(self._pending)
        if cancel_futures:
            for future in futures:
                future.cancel()
        if wait:
            concurrent.futures.wait(futures)

    def _finish(self, future: Future[Any], reply: Future[bytes]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                result = pickle.loads(reply.result())
            except BaseException as error:
                future.set_exception(self._original(error))
            else:
                future.set_result(result)
        with self._lock:
            self._pending.discard(future)

    def _original(self, error: BaseException) -> BaseException:
        """Return what the task raised, with the worker's traceback as its cause."""
        if not isinstance(error, self._ray.exceptions.RayTaskError):
            return error
        original: BaseException = error.cause
        original.__cause__ = _RemoteTraceback(f"\n{error}")
        return original


class _RemoteTraceback(Exception):
    pass


def _call(call: bytes) -> bytes:
    # Ray cancels a task through Python's SIGINT handler, and a node that a script starts with `&` has none.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.default_int_handler)
    function, args, kwargs = pickle.loads(call)
    return _pickled(function(*args, **kwargs))


def _pickled(value: object) -> bytes:
    """Bytes, because arrays that Ray itself carries arrive read-only, as they do from no other executor."""
    data: bytes = import_extra("ray.cloudpickle", "ray").dumps(value)
    return data
