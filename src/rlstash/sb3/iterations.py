"""The count of an on-policy `learn`'s rollouts, which decides when it writes its logs."""

from collections.abc import Callable
from typing import Any

from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm


def _dump_method(model: Any) -> str:
    """Before SB3 2.6 it was private, and ARS had a name of its own for it."""
    for name in "dump_logs", "_dump_logs", "_log_and_dump":
        if hasattr(model, name):
            return name
    return "dump_logs"


class Iterations:
    """`learn` counts in a local variable, which starts at 0 after a resume too. So from then on this writes the logs.

    Its methods go around the model's `train` and `dump_logs`. Other models go by counts that are stored.

    Attributes:
        dump_method: the name of `dump_logs` in this release.
        is_muted: set where `learn` would write logs though it has trained nothing.
    """

    def __init__(self, model: Any, log_interval: int | None) -> None:
        self.count = 0
        self.dump_method = _dump_method(model)
        self.is_muted = False
        self._model = model
        self._log_interval = log_interval
        self._is_ahead_of_learn = False
        self._is_dumping = False

    def go_on_from(self, count: int) -> None:
        self.count = count
        self._is_ahead_of_learn = count > 0

    def around_train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if isinstance(self._model, OnPolicyAlgorithm):
            self.count += 1
        if self._is_ahead_of_learn and self._log_interval and self.count % self._log_interval == 0:
            self._is_dumping = True
            try:
                getattr(self._model, self.dump_method)(self.count)
            finally:
                self._is_dumping = False
        return train(*args, **kwargs)

    def around_dump(self, dump_logs: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        is_from_learn = bool(args and args[0]) and not self._is_dumping  # a callback gives no iteration
        if not self.is_muted and not (self._is_ahead_of_learn and is_from_learn):
            dump_logs(*args, **kwargs)
