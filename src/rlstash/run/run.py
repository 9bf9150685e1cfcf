"""`Run`: the writing side, as users see it."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, Self

from rlstash import exiting
from rlstash.arguments import whole_number
from rlstash.run import roots
from rlstash.run.autosave import Autosave, Schedule
from rlstash.run.checkpoint_manager import CheckpointManager
from rlstash.run.forgotten import ForgottenVariables, warn_if_zipped_late
from rlstash.run.managers import new_manager
from rlstash.run.warm_start import State, WarmStart
from rlstash.script import frames, scopes
from rlstash.sources import Source
from rlstash.store.keep import Keep
from rlstash.threads import at_exit


class Run:
    """The checkpoints of one training run.

    It becomes the run's one writer at its first `resume`, `loop`, `steps`, `save`, `publish`, `rewind` or `finish`.

    Args:
        location: a folder, or an `s3://`, `gs://` or `az://` URL. It is made if need be.
        keep: which checkpoints stay. None keeps all.
        config: a mapping, Namespace or dataclass of settings, stored with each checkpoint as it is now.
        global_rng: whether Python's, NumPy's and torch's global generators are saved, and set by a resume.
        ranks: True if all processes of a torch.distributed or jax.distributed job write this run together, or a torch
            `ProcessGroup` for some of them. Each must then make the same calls, with the same steps. False if this
            process has a run of its own. None is like False, but warns inside a job.

    Example:
        run = rlstash.Run("runs/dqn", keep=rlstash.Keep(last=3))
        for step in run.loop(range(1_000_000), every=10_000):
            obs = agent.act_and_learn(env, obs)
    """

    def __init__(
        self,
        location: Source,
        *,
        keep: Keep | None = None,
        config: Any = None,
        global_rng: bool = True,
        ranks: Any = None,
    ):
        if keep is not None and not isinstance(keep, Keep):
            raise TypeError(f"keep must be None or a Keep, such as rlstash.Keep(last=3), not {keep!r}.")
        self._manager = new_manager(location, keep, config, global_rng, ranks)

    def save(self, step: int, state: Any, *, metrics: Mapping[str, Any] | None = None) -> None:
        """Copy `state`, and commit it in the background.

        A failure in the background is raised by the next `flush` or `close`, or by the next `save` once that is done.

        Example:
            run.save(step, {"model": model, "optim": optim}, metrics={"return": 21.0})
        """
        self._manager.save(step, state, metrics)

    def publish(self, step: int, weights: Any, *, dtype: Any = None, metrics: Mapping[str, Any] | None = None) -> None:
        """Like `save`, for weights that actors take with `Follower.update`. It stores what changed since the last.

        Give it a run of its own. It keeps one copy of the weights in host memory. The step may go back, as when the
        learner has been restarted. The later checkpoints then no longer count.

        Args:
            weights: whatever `Pool.add` takes. With `ranks`, they may be sharded.
            dtype: what floats are cast to: "bfloat16", "float16", "float32" or "float64".

        Example:
            out = rlstash.Run("runs/grpo-weights", keep=rlstash.Keep(last=2))
            out.publish(step, model, dtype="bfloat16")
        """
        self._manager.publish(step, weights, dtype, metrics)

    def flush(self) -> None:
        """Wait until every save is durable."""
        self._manager.flush()

    def close(self) -> None:
        """Flush, stop being the writer, and deliver a signal that `stop_requested` has held back."""
        if not self._manager.in_own_process():
            return
        try:
            self.flush()
        finally:
            _close_at_exit.discard(self)
            self._manager.close()

    def resume(self, state: State, *, warm_start: WarmStart = None) -> tuple[State, int]:
        """Restore the newest undamaged checkpoint into `state`. Return the state, and the step to go on from.

        Args:
            state: the tree to fill. Use the one returned: immutable parts are rebuilt.
            warm_start: counts only while the run has no checkpoint. A source is restored whole, and its numbering
                goes on. A function takes the state and returns the one to start from, at step 0.

        Example:
            state, start = run.resume({"model": model, "episodes": 0})
        """
        state, start = self._manager.resume(state, warm_start)
        self._manager.note_rings(state)
        return state, start

    def steps(
        self,
        state: Any,
        stop: int,
        *,
        every: int | None = None,
        every_seconds: float | None = None,
        warm_start: WarmStart = None,
    ) -> Iterator[int]:
        """Resume `state` in place, then yield the steps that remain below `stop`, saving as they go.

        Only `state` is saved: a loop must write `state.obs = ...`, not `obs = ...`.

        A save follows a step's body when `step % every == 0`, when `every_seconds` have passed, after the last step,
        and after SIGTERM, SIGUSR1 or a first Ctrl-C. The signal is then delivered, which normally ends the process.
        An exception or a `break` saves nothing. At the end the run is durable and marked as finished; a larger `stop`
        reopens it.

        Example:
            state = SimpleNamespace(agent=agent, env=env, obs=obs)
            for step in run.steps(state, 100_000, every_seconds=600):
                state.obs = agent.act_and_learn(env, state.obs)
        """
        stop = whole_number("stop", stop)
        autosave = autosave_for(self, Schedule(every, every_seconds))
        roots.check_mutable(state)
        self._manager.script_variables = frames.by_name
        resumed, start = self.resume(state, warm_start=warm_start)
        roots.copy_entries(resumed, state)
        self._manager.fresh.root_persists = True
        return self._steps(state, start, stop, autosave, ForgottenVariables(self._manager, state, sys._getframe(1)))

    def loop(
        self,
        items: Iterable[Any] | Callable[[], object],
        *,
        every: int | None = None,
        every_seconds: float | None = None,
        skip: Iterable[str] = (),
        warm_start: WarmStart = None,
    ) -> Iterable[Any]:
        """Like `steps`, but it finds the state itself: the variables that the `for` loop around it carries.

        A resume rebinds them, and goes on with the items that remain. Each is a part of the checkpoint, by its name.

        Args:
            items: a range, a sequence, an `itertools.count` or a TorchRL collector, bare or in tqdm; or a function that
                says whether to go on. A checkpoint's step is the item of a rising range or count, and otherwise its
                position.
            every: save after each step that is a multiple of this.
            every_seconds: save when this long has passed since the last save.
            skip: the names of variables to leave out.
            warm_start: as for `resume`. A function gets the variables as a dict.

        Example:
            for step in run.loop(range(100_000), every_seconds=600):
                obs = agent.act_and_learn(env, obs)
        """
        from rlstash.run.loop import Loop  # here, to keep `import rlstash` quick

        scopes.check_python()
        scopes.check_result_is_used(sys._getframe(1))
        autosave = autosave_for(self, Schedule(every, every_seconds))
        return Loop(self._manager, autosave, self.finish, items, skip, warm_start)

    @property
    def stop_requested(self) -> bool:
        """Whether SIGTERM, SIGUSR1 or Ctrl-C has come.

        From the first read on, these signals are held back until `close`, of this and of every other such `Run`.
        With `ranks`, all must read it equally often. It turns True at the same read on each, whichever got the signal.

        Example:
            while not run.stop_requested:
                train(state)
        """
        manager = self._manager
        if not manager.holds_signals_until_close and manager.is_open():
            manager.holds_signals_until_close = True
            manager.signals.is_up_to_date = False  # only the user knows what is left to save
            manager.signals.hold()
            _close_at_exit.add(self)
            at_exit(_close_all)
        if manager.ranks.size > 1 and manager.is_open():
            return manager.joint_stops.are_requested()
        return manager.signals.have_come()

    def record(self, metrics: Mapping[str, Any]) -> None:
        """Note real numbers for the next checkpoint. It stores their means.

        With `ranks`, a mean is over the values of all ranks, and each may record as often as it likes.

        Example:
            run.record({"return": episode_return})
        """
        self._manager.record(metrics)

    def rewind(self, step: int) -> None:
        """Make `step` the newest checkpoint, for the next `resume`.

        Later checkpoints are set aside, not deleted.

        Example:
            run.rewind(40_000)
            state, start = run.resume(state)  # start is 40_001
        """
        self._manager.rewind(whole_number("step", step))

    def finish(self) -> None:
        """Flush, and tell followers that nothing more comes. A later save or resume reopens the run.

        Example:
            run.save(last_step, state)
            run.finish()
        """
        self._manager.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Run({self._manager.url!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {"_storage": self._manager.storage}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy serves as a location, and refuses writes."""
        self._manager = CheckpointManager(state.pop("_storage"), writable=False)
        vars(self).update(state)  # what a subclass has added

    def __rlstash_source__(self) -> str:
        self._manager.join()  # so that a reader sees what was just saved
        return self._manager.url

    def __rlstash_reference__(self) -> str:
        return self._manager.url

    def _steps(
        self, state: Any, start: int, stop: int, autosave: Autosave, forgotten: ForgottenVariables
    ) -> Iterator[int]:
        forgotten.begin(sys._getframe().f_back)
        warn_if_zipped_late(sys._getframe())
        last = stop - 1
        autosave.start(after=start - 1)
        try:
            for step in range(start, stop):
                yield step
                if step == last or autosave.is_due(step):
                    autosave.save(step, state, final=step == last)
                    forgotten.check()
            self.finish()
        finally:
            self._manager.script_variables = dict
            autosave.stop()


def manager_of(run: Run) -> CheckpointManager:
    """Return what stands behind a `Run`, for rlstash's own use."""
    return run._manager


def autosave_for(run: Run, schedule: Schedule) -> Autosave:
    """Return what a training loop needs to save `run` on a schedule, and on a signal."""
    manager = manager_of(run)
    if manager.ranks.size > 1:
        from rlstash.run.joint_autosave import JointAutosave  # here, to keep `import rlstash` quick

        return JointAutosave(manager, schedule, flush=run.flush, finish=run.finish)
    return Autosave(manager, schedule, flush=run.flush, finish=run.finish)


_close_at_exit: set[Run] = set()  # those that hold signals back for `stop_requested`


def _close_all() -> None:
    with exiting.errors_set_exit_code(), ExitStack() as stack:  # one's failure must not stop the others
        for run in list(_close_at_exit):
            stack.callback(run.close)
