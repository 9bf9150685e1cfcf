"""Ctrl-C and job schedulers signal every process at once, but a SubprocVecEnv's workers must live until the save."""

import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import Any

from stable_baselines3.common.vec_env import SubprocVecEnv

from rlstash.errors import Error
from rlstash.run.handlers import STOP_SIGNALS
from rlstash.tree.adapters.stable_baselines3 import in_workers

_previous: dict[int, Any] = {}  # in a worker: the handlers to put back


def shield(env: SubprocVecEnv) -> Callable[[], None]:
    """Make the workers ignore those signals. Return the function that ends this."""
    # At exit, multiprocessing sends its children SIGTERM and then waits for them.
    killers = [Finalize(None, process.kill, exitpriority=0) for process in env.processes]
    in_workers(env, _ignore_signals, [True] * env.num_envs)

    def end() -> None:
        with suppress(Error, EOFError, OSError):  # an exception cut a step short, or a worker is dead
            in_workers(env, _ignore_signals, [False] * env.num_envs)
            for killer in killers:
                killer.cancel()

    return end


def _ignore_signals(env: Any, ignore: bool) -> None:
    """Runs in a worker."""
    while _previous:
        number, handler = _previous.popitem()
        signal.signal(number, handler)
    if not ignore:
        return
    for number in STOP_SIGNALS:
        if signal.getsignal(number) is not None:  # None: set from C, and cannot be put back
            _previous[number] = signal.signal(number, lambda *_: None)  # SIG_IGN would pass on to its own children
