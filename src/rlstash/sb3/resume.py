"""`Resume`: the callback.

The state is whole only just before `collect_rollouts`, and no callback method runs there or when `learn` raises. So
for the length of one `learn`, the callback puts hooks around a few of the model's methods.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ProgressBarCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecNormalize

from rlstash import sources
from rlstash.checkpoint import Checkpoint, reader_of
from rlstash.errors import CorruptCheckpoint, InexactWarning, StateMismatch, warn
from rlstash.run import Run
from rlstash.run.loop import Schedule
from rlstash.run.run import WarmStart
from rlstash.sb3 import recipe, workers
from rlstash.store.writer import join_all
from rlstash.tree.adapter import set_attributes
from rlstash.tree.adapters.stable_baselines3 import Hook, RowCount, hook, without_hooks
from rlstash.tree.registry import adapter_for, register

_SCALAR = (type(None), int, float, str, PurePath, np.generic)
# Of the model's attributes: stored under another name, views of the policy's tensors, or empty between rollouts.
_ELSEWHERE = ("env", "_vec_normalize_env", "replay_buffer", "rollout_buffer", "_num_timesteps_at_start")


class _Call(NamedTuple):
    """The last `learn` that a model really ran."""

    url: str
    total: int
    earlier: dict[int, int]  # total: where it ended, for the calls that this one continues


class Callbacks:
    """The other callbacks, by name. It is no dict, so that a resume can skip those that the script has dropped."""


_calls: weakref.WeakKeyDictionary[Any, _Call] = weakref.WeakKeyDictionary()


class Resume(BaseCallback):  # type: ignore[misc]
    """Makes `model.learn(total, callback=Resume(run))` go on bit for bit from the run's newest checkpoint.

    The step is `num_timesteps`. A save comes between two rollouts: the first such place after each multiple of
    `every`, after `every_seconds`, at the end, and after SIGTERM, SIGUSR1 or a first Ctrl-C, which then takes its
    course. Each records SB3's `rollout/ep_rew_mean` as the metric `return`.

    Args:
        run: where the checkpoints go.
        every: timesteps between saves.
        every_seconds: seconds between saves.
        warm_start: counts only while the run has no checkpoint. Either a checkpoint that `Resume` saved, to fork from,
            or a function that changes the state in place: a dict with `policy`, `env` and `replay_buffer`.
    """

    def __init__(
        self, run: Run, *, every: int | None = None, every_seconds: float | None = None, warm_start: WarmStart = None
    ) -> None:
        super().__init__()
        if not isinstance(run, Run):
            raise TypeError(f'Resume takes a Run, as in Resume(rlstash.Run("runs/ppo")), not {run!r}.')
        if warm_start is not None and not sources.is_source(warm_start) and not callable(warm_start):
            raise TypeError(f"warm_start must be a source or a function of the state, not {warm_start!r}.")
        self._run, self._schedule, self._warm_start = run, Schedule(every, every_seconds), warm_start
        self._undo = ExitStack()

    def __rlstash_reference__(self) -> str:
        return self._run._storage.url

    def _on_step(self) -> bool:
        return True

    def _on_training_start(self) -> None:
        model, self._root = self.model, self.locals["callback"]
        if not isinstance(model, OnPolicyAlgorithm | OffPolicyAlgorithm):
            raise TypeError(f"Resume needs an on-policy or off-policy algorithm, not a {type(model).__name__}.")
        if sum(isinstance(each, Resume) for each in _members(self._root)) > 1:
            raise ValueError("One learn() takes one Resume. To keep a second copy of a run, use `rlstash cp`.")
        if isinstance(stale := vars(model).get("collect_rollouts"), Hook):  # that learn failed before its first rollout
            stale.func.__self__._undo.close()  # type: ignore[attr-defined]
        self._undo.close()
        self._begun = self._cut_short = self._past = False
        self._hook(model, collect_rollouts=self._collect, train=self._guard, dump_logs=self._guard)
        self._hook(model, _excluded_save_params=self._excluded)
        self._hook(self._root, on_training_end=self._end)

    def _hook(self, obj: Any, **arounds: Callable[..., Any]) -> None:
        """Pickles and copies of `obj` get none of the hooks."""
        for name, around in (arounds | {"__getstate__": lambda method: without_hooks(method())}).items():
            if hasattr(obj, name) and not isinstance(vars(obj).get(name), Hook):
                hidden = hook(obj, name, around).hidden
                self._undo.callback(setattr, obj, name, hidden) if hidden else self._undo.callback(delattr, obj, name)

    def _excluded(self, method: Callable[[], list[str]]) -> list[str]:
        return [*method(), *(name for name, value in vars(self.model).items() if isinstance(value, Hook))]

    def _guard(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException:
            self._undo.close()
            raise

    def _collect(self, method: Callable[..., Any], env: Any, callback: Any, *args: Any, **kwargs: Any) -> Any:
        if callback is not self._root:  # a later learn, without this callback
            self._undo.close()
            return method(env, callback, *args, **kwargs)
        if not self._guard(self._between_rollouts):
            return RolloutReturn(0, 0, False) if isinstance(self.model, OffPolicyAlgorithm) else False
        result = self._guard(method, env, callback, *args, **kwargs)
        self._cut_short = not getattr(result, "continue_training", result)
        return result

    def _between_rollouts(self) -> bool:
        """Resume or save. Return whether there is more to do."""
        if not self._begun:  # not at the start of training, since later callbacks may set things up there
            self._begin()
            return not self._past and bool(self.model.num_timesteps < self.locals["total_timesteps"])
        step, every = self.model.num_timesteps, self._schedule.every
        if self._run._signals.pending or (every and step // every > self._step // every) or self._schedule.time_is_up():
            self._save(last=False)
        return True

    def _end(self, method: Callable[[], None]) -> None:
        with self._undo:
            if not self._begun:
                self._begin()
            if self._cut_short or self._past:
                self._run.flush()
            else:
                if self._stored != self.model.num_timesteps:
                    self._save(last=True)
                self._run.finish()
        method()

    def _save(self, last: bool) -> None:
        returns = [episode["r"] for episode in self.model.ep_info_buffer if "r" in episode]
        if returns and "return" not in self._run._sums:
            self._run.record({"return": float(np.mean(returns))})
        self._step = self._stored = self.model.num_timesteps
        self._run._save_on_time(self._step, self._state(), self._schedule, last)

    def _begin(self) -> None:
        model, run, total = self.model, self._run, int(self.locals["total_timesteps"])
        self._begun, first, url = True, int(model.num_timesteps), run._storage.url
        self._given = {path: value for path, _, _, value in self._scalars()}
        join_all()  # an earlier Run in this process may still be committing what the resume will find
        newest, notes = _newest(sources.checkpoints(run))
        last, self._stored = _calls.pop(model, None), newest.step if newest else None
        goes_on = last and last.url == url and not self.locals.get("reset_num_timesteps", True)
        if last and goes_on and (self._stored or 0) <= first:
            self._earlier = last.earlier | {last.total: first}
        elif newest and total in notes.get("earlier", ()):  # a later learn() of this script holds the state
            newest.restore(model.policy, "policy")
            model.num_timesteps, self._past = notes["earlier"][total], True
            return
        else:
            self._resume(notes if newest or not sources.is_source(self._warm_start) else self._notes_of_parent())
        _calls[model] = _Call(url, total, {key: end for key, end in self._earlier.items() if key < total})
        self._step = model._num_timesteps_at_start = model.num_timesteps
        for each in _members(self._root):
            if isinstance(each, ProgressBarCallback):
                each.pbar.update(min(total, self._step) - first)
        if isinstance(buffer := getattr(model, "replay_buffer", None), ReplayBuffer):
            self._hook(buffer, add=RowCount())
        self._undo.callback(lambda: None if run._polled else run._release_signals())
        held = [model.env, *(value for each in self._siblings().values() for value in vars(each).values())]
        for env in dict.fromkeys(env.unwrapped for env in held if isinstance(env, VecEnv)):
            if isinstance(env, SubprocVecEnv):
                self._undo.callback(workers.shield(env))
        run._signals.catch()
        self._schedule.restart()

    def _notes_of_parent(self) -> dict[str, Any]:
        parent = sources.open(self._warm_start)  # type: ignore[arg-type]
        if notes := _newest([parent])[1]:
            return notes
        raise StateMismatch(
            f"{reader_of(parent).where} was not saved by Resume, so it cannot be restored whole. "
            'To start from its weights, pass warm_start=lambda state: rlstash.load_weights(state["policy"], source).'
        )

    def _resume(self, notes: dict[str, Any]) -> None:
        warm_start: Any = self._warm_start
        self._earlier = {}
        state, mine = self._state(), self._siblings().keys()
        stored = notes.get("callbacks", mine)
        if changed := sorted(set(stored) ^ mine):
            state["callbacks"] = register(type("Callbacks", (), {}), skip=changed)()
            set_attributes(state["callbacks"], self._siblings())
        if callable(warm_start) and not sources.is_source(warm_start):
            state, start = self._run.resume(state, warm_start=lambda state: (warm_start(state), state)[1])
        else:
            state, start = self._run.resume(state, warm_start=warm_start)
        self._stored = self._run._own_step
        if not start:
            return
        if changed:
            warn(
                f"The callbacks differ from those at step {start - 1} of {self._run!r}, by {', '.join(changed)}. "
                "New ones start afresh, and the state of missing ones is dropped.",
                InexactWarning,
            )
        set_attributes(self.model, state["model"])
        settings, self._earlier = set(state["learn"]["settings"]), state["learn"]["earlier"]
        for path, obj, name, _ in self._scalars():
            if path in settings and path in self._given:
                vars(obj)[name] = self._given[path]
        self.model._total_timesteps = self.locals["total_timesteps"]

    def _state(self) -> dict[str, Any]:
        model, siblings = self.model, Callbacks()
        set_attributes(siblings, self._siblings())
        parts = {id(module) for module in model.policy.modules()}
        attributes = {
            name: value
            for name, value in adapter_for(type(model)).get(model).items()
            if name not in _ELSEWHERE and id(value) not in parts and "batch_norm_stats" not in name
        }
        # What training has left alone is a setting, such as gamma or a log's path, and a later script may change it.
        settings = [path for path, _, _, now in self._scalars() if path in self._given and self._given[path] == now]
        return {
            "policy": model.policy,
            "recipe": recipe.describe(model),
            "normalizer": _normalizer(model.env),
            "model": attributes,
            "replay_buffer": getattr(model, "replay_buffer", None),
            "env": model.env,
            "callbacks": siblings,
            "learn": {"callbacks": list(vars(siblings)), "settings": sorted(settings), "earlier": self._earlier},
        }

    def _siblings(self) -> dict[str, Any]:
        found = {}
        for each in _members(self._root):
            if not isinstance(each, Resume | ProgressBarCallback):
                name = type(each).__name__
                while name in found:
                    name += "'"
                found[name] = each
        return found

    def _scalars(self) -> Iterator[tuple[str, Any, str, Any]]:
        """(path, holder, name, value) for the numbers and strings of the model and of the other callbacks."""
        todo = [("model", self.model), *((f"callbacks/{name}", each) for name, each in self._siblings().items())]
        seen = {id(self)}
        for path, obj in todo:  # grows as it goes
            if id(obj) not in seen:
                seen.add(id(obj))
                for name, value in adapter_for(type(obj)).get(obj).items():
                    if isinstance(value, _SCALAR) and name != "_num_timesteps_at_start":
                        yield f"{path}/{name}", obj, name, value
                    elif isinstance(value, BaseCallback):
                        todo += [(f"{path}/{name}/{index}", each) for index, each in enumerate(_members(value))]


def _members(callback: Any) -> list[Any]:
    if isinstance(callback, CallbackList):
        return [member for each in callback.callbacks for member in _members(each)]
    return [callback]


def _newest(checkpoints: list[Checkpoint]) -> tuple[Checkpoint | None, dict[str, Any]]:
    """The newest readable checkpoint and its notes on `learn`. What is wrong with one is for the resume to report."""
    for checkpoint in reversed(checkpoints):
        with suppress(CorruptCheckpoint, StateMismatch):
            return checkpoint, checkpoint.load("learn")
    return checkpoints[-1] if checkpoints else None, {}


def _normalizer(env: Any) -> dict[str, Any] | None:
    while env is not None and not (isinstance(env, VecNormalize) and env.norm_obs):
        env = vars(env).get("venv")
    return env and {name: getattr(env, name) for name in ("obs_rms", "norm_obs", "clip_obs", "epsilon")}
