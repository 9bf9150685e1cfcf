"""Ctrl-C and job schedulers signal every process at once, but a SubprocVecEnv's workers must live until the save."""

import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import Any

from rlstash.errors import Error
from rlstash.tree.adapters.stable_baselines3 import in_workers

_NAMES = ("SIGTERM", "SIGUSR1", "SIGINT")
_previous: dict[int, Any] = {}  # in a worker: the handlers to put back


def shield(env: Any) -> Callable[[], None]:
    """Make the workers sit out those signals. Return the function that ends this."""
    # At exit, multiprocessing sends its children SIGTERM and then waits for them.
    killers = [Finalize(None, process.kill, exitpriority=0) for process in env.processes]
    in_workers(env, _sit_out, [True] * env.num_envs)

    def end() -> None:
        with suppress(Error, EOFError, OSError):  # an exception cut a step short, or a worker is dead
            in_workers(env, _sit_out, [False] * env.num_envs)
            for killer in killers:
                killer.cancel()

    return end


def _sit_out(env: Any, on: bool) -> None:
    while _previous:
        signal.signal(*_previous.popitem())
    for number in (getattr(signal, name) for name in _NAMES if on and hasattr(signal, name)):
        if signal.getsignal(number) is not None:
            _previous[number] = signal.signal(number, lambda *_: None)  # SIG_IGN would pass on to its own children
