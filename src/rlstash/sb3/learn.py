"""One call of `model.learn`: it resumes before the first rollout, and saves between later ones.

The state is whole only just before `collect_rollouts`, and no callback method runs there or when `learn` raises. So
for the length of the call, hooks go around a few of the model's methods.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, ProgressBarCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from rlstash import sources
from rlstash.checkpoint import Checkpoint, of_each_rank, reader_of
from rlstash.errors import CorruptCheckpoint, InexactWarning, StateMismatch, warn
from rlstash.run.autosave import Schedule
from rlstash.run.run import Run, autosave_for, manager_of
from rlstash.run.start import announce
from rlstash.run.warm_start import WarmStart, is_function
from rlstash.sb3 import workers
from rlstash.sb3.ars import is_ars, share_weights
from rlstash.sb3.calls import Call, calls_of, stored_calls
from rlstash.sb3.hooks import Hooks, around_of
from rlstash.sb3.iterations import Iterations
from rlstash.sb3.state import TrainingState, flatten
from rlstash.store import in_flight
from rlstash.tree.adapters.stable_baselines3 import RowCount

# The arguments of `collect_rollouts` that `learn` reads from the model, with the names of those attributes.
_ROLLOUT_ARGUMENTS = {
    "n_rollout_steps": "n_steps",
    "train_freq": "train_freq",
    "action_noise": "action_noise",
    "learning_starts": "learning_starts",
}


class _Phase(Enum):
    NOT_BEGUN = auto()  # the first rollout is still to come
    TRAINING = auto()
    STOPPED = auto()  # by another callback in mid-rollout, where the state is not whole
    SKIPPED = auto()  # the script completed this call before it was restarted


class LearnCall:
    """Resumes and saves for one call of `learn`, from `attach` until its hooks are removed.

    Args:
        resume: the `Resume` callback, which SB3 has just given the model and `learn`'s variables.
        hooks: where its hooks go.
        run, schedule, warm_start: as the user gave them to `Resume`.
    """

    def __init__(self, resume: BaseCallback, hooks: Hooks, run: Run, schedule: Schedule, warm_start: WarmStart) -> None:
        self.hooks = hooks
        self._run = run
        self._manager = manager_of(run)
        self._autosave = autosave_for(run, schedule)
        self._warm_start = warm_start
        self._model = resume.model
        self._root = resume.locals["callback"]
        self._total = resume.locals["total_steps" if is_ars(self._model) else "total_timesteps"]
        self._resets_count = resume.locals.get("reset_num_timesteps", True)
        self._callback = resume
        self._calls = calls_of(self._model, self._manager.url)
        self._iterations = Iterations(self._model, resume.locals.get("log_interval"))
        self._phase = _Phase.NOT_BEGUN
        self._saved_step: int | None = None  # the run's newest
        self._totals: set[int] = set()  # of every `learn` that has had a part in the run
        self._state: TrainingState  # made before the first rollout, when the other callbacks have set themselves up

    def attach(self) -> None:
        model = self._model
        # An earlier `learn` that failed before its first rollout has left its hooks behind.
        around = around_of(model, "collect_rollouts") or around_of(model, "_do_one_update")
        earlier = getattr(around, "__self__", None)
        if isinstance(earlier, LearnCall):
            earlier.hooks.remove()
        self.hooks.remove()
        self.hooks.remove_on_error(self._add_hooks)

        manager = self._manager
        self.hooks.on_removal(partial(setattr, manager, "script_variables", manager.script_variables))
        manager.script_variables = lambda: {"logger": model.logger, "callback": self._root}
        manager.logs.claim(None)  # also for a call that is skipped, whose new log folder would show as a run

    def _add_hooks(self) -> None:
        hooks = self.hooks
        model = self._model
        if is_ars(model):
            share_weights(model)
            hooks.add(model, "_do_one_update", self._around_ars_update)
        else:
            hooks.add(model, "collect_rollouts", self._around_rollout)
            hooks.add(model, "train", partial(hooks.remove_on_error, self._iterations.around_train))
        hooks.add(model, self._iterations.dump_method, partial(hooks.remove_on_error, self._iterations.around_dump))
        hooks.keep_out_of_saves(model)
        hooks.add(self._root, "on_training_end", self._around_training_end)
        hooks.add(self._callback, "_on_step", self._around_step)

    # While it trains

    def _around_step(self, on_step: Callable[[], bool]) -> bool:
        if self._phase is _Phase.NOT_BEGUN:
            self.hooks.remove()
            raise TypeError(
                f"{type(self._model).__name__}.learn takes steps without calling self.collect_rollouts(env, callback, "
                "...), which is where Resume resumes and saves. Call that, or write the loop with run.steps."
            )
        return on_step()

    def _around_ars_update(self, update: Callable[..., None], callback: Any, async_eval: Any) -> None:
        if callback is not self._root:
            self.hooks.remove()
            update(callback, async_eval)
        elif self.hooks.remove_on_error(self.between_rollouts):
            total = self._callback.locals["total_timesteps"]  # again, since `learn` did this before the resume
            self._model._update_current_progress_remaining(self._model.num_timesteps, total)
            self.hooks.remove_on_error(update, callback, async_eval)
        else:
            self._iterations.is_muted = True

    def _around_rollout(self, collect: Callable[..., Any], env: Any, callback: Any, *args: Any, **kwargs: Any) -> Any:
        if callback is not self._root:  # a later `learn`, without this callback
            self.hooks.remove()
            return collect(env, callback, *args, **kwargs)
        is_first = self._phase is _Phase.NOT_BEGUN
        if not self.hooks.remove_on_error(self.between_rollouts):
            return self._end_of_training()
        if is_first:  # `learn` read these before the resume
            names = list(inspect.signature(collect).parameters)[2:]
            args = tuple(map(self._resumed_argument, names, args)) + args[len(names) :]
            kwargs = {name: self._resumed_argument(name, value) for name, value in kwargs.items()}
        result = self.hooks.remove_on_error(collect, env, callback, *args, **kwargs)
        goes_on = getattr(result, "continue_training", result)  # an on-policy algorithm returns a bool
        self._phase = _Phase.TRAINING if goes_on else _Phase.STOPPED
        return result

    def _resumed_argument(self, name: str, given: Any) -> Any:
        return getattr(self._model, _ROLLOUT_ARGUMENTS[name]) if name in _ROLLOUT_ARGUMENTS else given

    def _end_of_training(self) -> Any:
        """Return what makes `learn` stop, as a result of `collect_rollouts`."""
        if isinstance(self._model, OffPolicyAlgorithm):
            return RolloutReturn(episode_timesteps=0, n_episodes=0, continue_training=False)
        return False

    def between_rollouts(self) -> bool:
        """Resume, or save if that is due. Return whether there is more to train."""
        if self._phase is _Phase.NOT_BEGUN:  # not at the start of training, since later callbacks may set things up
            self._phase = self._begin()
            return self._phase is _Phase.TRAINING and bool(self._model.num_timesteps < self._total)
        if self._autosave.is_due(self._model.num_timesteps):
            self.save()
        return True

    def _around_training_end(self, on_training_end: Callable[[], None]) -> None:
        try:
            if self._phase is _Phase.NOT_BEGUN:
                self._phase = self._begin()
            if self._phase is _Phase.TRAINING:
                if self._saved_step != self._model.num_timesteps:
                    self.save(final=True)
                self._run.finish()
            else:
                self._run.flush()
            self._calls.done.append(Call(int(self._total), int(self._model.num_timesteps)))
            self._calls.unfinished = None
        finally:
            self.hooks.remove()
        on_training_end()
        if self._phase is not _Phase.SKIPPED:
            self._note_what_was_trained()  # again, since a callback may have summed up

    def save(self, *, final: bool = False) -> None:
        returns = [episode["r"] for episode in self._model.ep_info_buffer if "r" in episode]
        if returns and not self._manager.has_recorded("return"):
            self._run.record({"return": float(np.mean(returns))})
        step = self._model.num_timesteps
        self._saved_step = step
        self._autosave.save(step, self._state.build(self._notes()), final=final)

    def _notes(self) -> dict[str, Any]:
        earlier = self._calls.earlier(int(self._total))
        return {
            "earlier": dict(earlier),  # as older versions read it
            "calls": list(map(list, earlier)),
            "totals": sorted(self._totals),
            "iterations": self._iterations.count,
        }

    # Before the first rollout

    def _begin(self) -> _Phase:
        """Bring the model to where the run is, and return the phase that follows."""
        model = self._model
        total = int(self._total)
        first_step = int(model.num_timesteps)
        calls = self._calls
        in_flight.join_all()  # an earlier Run in this process may still be committing what the resume will find
        newest, notes = _newest_with_notes(sources.checkpoints(self._run), self._manager.ranks.rank)
        self._saved_step = None if newest is None else newest.step

        continues = self._continues()
        completed = None if continues else calls.completed_before(total, stored_calls(notes))
        if newest is not None and completed is not None:  # a later `learn` of this script holds the state
            newest.restore(model.policy, "policy")
            model.num_timesteps = completed.end
            calls.holds_state = False
            return _Phase.SKIPPED

        self._state = TrainingState(model, self._root, self._callback, frozenset(calls.trained))
        self._totals = {total, *notes.get("totals", ())}
        self._manager.fresh.names_edits = False  # `Settings` applies them, or names them
        if continues:
            self._manager.look_at(self._state.target({}, skip_callbacks=[]))
            if calls.unfinished is not None:
                calls.done.append(Call(calls.unfinished, first_step))
        elif newest is None:
            self._resume(self._notes_of_warm_start())
        else:
            self._resume(notes)
            if first_step < total <= model.num_timesteps:
                self._warn_if_never_trained(total, notes)
        calls.holds_state = True
        calls.unfinished = total
        model._num_timesteps_at_start = model.num_timesteps
        self._advance_progress_bars(min(total, model.num_timesteps) - first_step)
        self._start_saving()
        return _Phase.TRAINING

    def _continues(self) -> bool:
        """Say whether the live model goes on from its last `learn`, with nothing newer in the run to resume."""
        if not self._calls.holds_state or self._resets_count:
            return False
        return bool((self._saved_step or 0) <= self._model.num_timesteps)

    def _warn_if_never_trained(self, total: int, notes: dict[str, Any]) -> None:
        """The run is past this call's total. That is as it should be only if a finished script is run again."""
        is_repeated = any(call.total == total for call in self._calls.done)
        is_unknown = total not in notes.get("totals", [total])  # older checkpoints do not say
        if is_repeated or is_unknown:
            warn(
                f"This learn() trains nothing: it stops at step {total}, and {self._run!r} is at step "
                f"{self._model.num_timesteps}. The model and its env now hold that step's state. To train further, "
                "pass reset_num_timesteps=False or a larger total. To count from 0 again, use another Run.",
                InexactWarning,
            )

    def _notes_of_warm_start(self) -> dict[str, Any]:
        if not sources.is_source(self._warm_start):
            return {}
        parent = sources.open(self._warm_start)
        _, notes = _newest_with_notes([parent], self._manager.ranks.rank)
        if not notes:
            raise StateMismatch(
                f"{reader_of(parent).where} was not saved by Resume, so it cannot be restored whole. To start from "
                'its weights, pass warm_start=lambda state: rlstash.load_weights(state["policy"], source).'
            )
        return notes

    def _resume(self, notes: dict[str, Any]) -> None:
        live_callbacks = set(self._state.other_callbacks())
        stored_callbacks = set(notes.get("callbacks", live_callbacks))
        changed = sorted(live_callbacks ^ stored_callbacks)
        target = self._state.target(notes, skip_callbacks=changed)
        resumed, start = self._manager.resume(target, _returning_the_state(self._warm_start))
        self._saved_step = self._manager.own_step
        is_fork = start > 0 and self._saved_step is None
        remarks = [f"Its warm start is at step {start - 1}."] if is_fork else []
        announce(self._manager.url, self._manager.ranks, self._saved_step, remarks)
        if start == 0:
            return
        if changed:
            warn(
                f"The callbacks differ from those at step {start - 1} of {self._run!r}, by {', '.join(changed)}. "
                "New ones keep their initial state, and the stored state of missing ones is dropped.",
                InexactWarning,
            )
        self._state.put_back(resumed, f"step {start - 1} of {self._run!r}")
        self._calls.stored = stored_calls(resumed["learn"])
        self._iterations.go_on_from(resumed["learn"].get("iterations", 0))
        self._model._total_timesteps = self._total
        self._manager.note_rings(resumed)

    def _advance_progress_bars(self, steps: int) -> None:
        for callback in flatten(self._root):
            if isinstance(callback, ProgressBarCallback):
                callback.pbar.update(steps)

    def _count_rows(self) -> None:
        """Make the replay buffer a ring."""
        buffer = getattr(self._model, "replay_buffer", None)
        if isinstance(buffer, ReplayBuffer):
            self.hooks.add(buffer, "add", RowCount())

    def _start_saving(self) -> None:
        self._count_rows()
        # This is undone after the workers' shields, since a signal that it delivers may end the process.
        self.hooks.on_removal(self._autosave.stop)
        for env in self._subprocess_envs():
            self.hooks.on_removal(workers.shield(env))
        self.hooks.on_removal(self._note_what_was_trained)
        self._autosave.start(after=self._model.num_timesteps)

    def _note_what_was_trained(self) -> None:
        """A later `learn` starts from these values, and must not take them for the script's."""
        self._calls.trained |= self._state.settings.trained()

    def _subprocess_envs(self) -> list[SubprocVecEnv]:
        """Return the model's, and those that callbacks hold, such as `EvalCallback`'s. Each comes once."""
        held = [self._model.env]
        for callback in self._state.other_callbacks().values():
            held += vars(callback).values()
        innermost = dict.fromkeys(each.unwrapped for each in held if isinstance(each, VecEnv))
        return [env for env in innermost if isinstance(env, SubprocVecEnv)]


def _newest_with_notes(checkpoints: list[Checkpoint], rank: int) -> tuple[Checkpoint | None, dict[str, Any]]:
    """Return the newest readable checkpoint and its part `learn`. The resume will report what is wrong with one.

    Both are as this rank saved them, or as the first did if it had no part in them.
    """
    if not checkpoints:
        return None, {}
    for checkpoint in reversed(checkpoints):
        with suppress(CorruptCheckpoint, StateMismatch):
            each_ranks = of_each_rank(checkpoint)
            own = each_ranks[rank] if rank < len(each_ranks) else checkpoint
            return own, own.load("learn")
    return checkpoints[-1], {}


def _returning_the_state(warm_start: WarmStart) -> WarmStart:
    """`Resume`'s function changes the state in place, whereas `Run.resume` wants one that returns it."""
    if not is_function(warm_start):
        return warm_start

    def change_and_return(state: dict[str, Any]) -> dict[str, Any]:
        warm_start(state)
        return state

    return change_and_return
