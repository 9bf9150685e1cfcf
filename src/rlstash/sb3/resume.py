"""`Resume`: the callback. `learn.py` does its work, once for each call of `learn`."""

import os

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from rlstash.errors import UnsupportedState
from rlstash.run.autosave import Schedule
from rlstash.run.run import Run, manager_of
from rlstash.run.warm_start import WarmStart, check_warm_start
from rlstash.sb3.ars import is_ars
from rlstash.sb3.hooks import Hooks
from rlstash.sb3.learn import LearnCall
from rlstash.sb3.state import Callbacks, flatten
from rlstash.storage import Location

__all__ = ["Callbacks", "Resume"]  # stored states name `Callbacks` as a class of this module


class Resume(BaseCallback):  # type: ignore[misc]
    """Makes `learn` go on bit for bit from the run's newest checkpoint.

    The step is `num_timesteps`. A save comes between two rollouts: the first such place after each multiple of
    `every`, after `every_seconds`, at the end, and after SIGTERM, SIGUSR1 or a first Ctrl-C. The signal is then
    delivered, which normally ends the process. Each save records SB3's `rollout/ep_rew_mean` as the metric `return`.

    Args:
        run: where the checkpoints go: a `Run`, or the location of one that keeps them all.
        every: timesteps between saves.
        every_seconds: seconds between saves.
        warm_start: counts only while the run has no checkpoint. Either a checkpoint that `Resume` saved, to fork from,
            or a function that changes the state in place: a dict with `policy`, `env` and `replay_buffer`.

    Example:
        model.learn(1_000_000, callback=rlstash.sb3.Resume(rlstash.Run("runs/ppo"), every=50_000))
    """

    def __init__(
        self,
        run: Run | Location,
        *,
        every: int | None = None,
        every_seconds: float | None = None,
        warm_start: WarmStart = None,
    ) -> None:
        super().__init__()
        if not isinstance(run, Run | str | os.PathLike):
            raise TypeError(f'Resume takes a Run or a location, as in Resume("runs/ppo"), not {run!r}.')
        check_warm_start(warm_start)
        self._schedule = Schedule(every, every_seconds)
        self._run = run if isinstance(run, Run) else Run(run)
        self._warm_start = warm_start
        self._hooks = Hooks()

    def __rlstash_reference__(self) -> str:
        return manager_of(self._run).url

    def _on_training_start(self) -> None:
        if not isinstance(self.model, OnPolicyAlgorithm | OffPolicyAlgorithm) and not is_ars(self.model):
            raise TypeError(f"Resume needs an on-policy or off-policy algorithm, not a {type(self.model).__name__}.")
        if self.locals.get("async_eval") is not None:
            raise UnsupportedState("Resume cannot save the envs in ARS's workers. Call learn() without async_eval.")
        resumes = [each for each in flatten(self.locals["callback"]) if isinstance(each, Resume)]
        if len(resumes) > 1:
            raise ValueError("One learn() takes one Resume. To keep a second copy of a run, use `rlstash cp`.")
        LearnCall(self, self._hooks, self._run, self._schedule, self._warm_start).attach()

    def _on_step(self) -> bool:
        return True
