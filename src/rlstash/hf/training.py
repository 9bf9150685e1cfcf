"""`train`: one call of `trainer.train()`, with hooks around a few methods for as long as it lasts.

The trainer always begins as it does at a first start. The resume follows `on_train_begin`, and the hooks then pass over
the epochs and batches that are done. A save comes between two steps, after the first one's logs and evaluation.
"""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rlstash.errors import InexactWarning, warn
from rlstash.hf import support
from rlstash.hf.feed import Feed, empty_loader
from rlstash.hf.state import Progress, TrainingState, progress_of
from rlstash.readers import Reader
from rlstash.run.autosave import Schedule
from rlstash.run.run import Run, autosave_for, manager_of
from rlstash.run.start import announce
from rlstash.storage import Location


def train(trainer: Any, run: Run | Location, *, every: int | None = None, every_seconds: float | None = None) -> Any:
    """Stand in for `trainer.train()`, and go on bit for bit from the run's newest checkpoint. Return what that returns.

    The step is `global_step`. A save follows each multiple of `every`, `every_seconds`, the last step, and SIGTERM,
    SIGUSR1 or a first Ctrl-C. The signal is then delivered, which normally ends the process. What the trainer logs
    becomes the checkpoints' metrics.

    Args:
        trainer: a transformers `Trainer`, or one of a subclass such as TRL's `GRPOTrainer`.
        run: where the checkpoints go: a `Run`, or the location of one that keeps them all. For a trainer on several
            ranks, a `Run` must have `ranks=True`.
        every: optimizer steps between saves.
        every_seconds: seconds between saves.

    Example:
        rlstash.hf.train(trainer, "runs/grpo", every=50)
    """
    if not isinstance(run, Run | str | os.PathLike):
        raise TypeError(f'train takes a Run or a location, as in train(trainer, "runs/grpo"), not {run!r}.')
    schedule = Schedule(every, every_seconds)
    support.check_trainer(trainer)
    if isinstance(run, Run):
        return _Call(trainer, run, schedule).train()
    with Run(run, ranks=True if trainer.args.world_size > 1 else None) as own_run:
        return _Call(trainer, own_run, schedule).train()


def _stand_in(output_dir: str, logs_folder: Path) -> str:
    """Return an empty `output_dir` for all ranks, with the folders that the trainer may have made already."""
    scratch = logs_folder.parent / "trainer"
    scratch.mkdir(parents=True, exist_ok=True)
    for path in Path(output_dir).glob("*"):
        if path.is_dir() and not path.name.startswith("checkpoint-"):
            (scratch / path.name).mkdir(exist_ok=True)
    return str(scratch)


class _Call:
    def __init__(self, trainer: Any, run: Run, schedule: Schedule) -> None:
        self._trainer = trainer
        self._run = run
        self._manager = manager_of(run)
        support.check_ranks(trainer, self._manager)
        self._autosave = autosave_for(run, schedule)
        self._undo = ExitStack()
        self._has_begun = False
        self._has_had_an_epoch = False
        self._is_done = False  # the checkpoint leaves nothing to train
        self._data_differs = False
        self._epoch = -1  # the trainer's, which a resume leaves behind the feed's
        self._asked_step = 0  # the last one of which the schedule was asked
        self._evaluates_on_start = trainer.args.eval_on_start
        self._state: TrainingState  # both are made once training has begun
        self._feed: Feed
        self._stored: Progress  # of the checkpoint that it has resumed

    def train(self) -> Any:
        trainer = self._trainer
        manager = self._manager
        handler = trainer.callback_handler
        with self._undo:
            self._hook(handler, "on_train_begin", self._around_train_begin)
            self._hook(handler, "on_epoch_begin", self._around_epoch_begin)
            self._hook(handler, "on_step_begin", self._around_step_begin)
            self._hook(trainer, "_run_epoch", self._around_epoch)
            self._hook(trainer, "get_batch_samples", self._around_fetch)
            self._hook(trainer, "_load_rng_state", lambda *_: None)
            self._replace(trainer.args, "eval_on_start", self._evaluates_on_start)
            self._replace(manager, "script_variables", lambda: {"callbacks": handler.callbacks})
            if manager.logs_folder is not None:  # under `rlstash check`, the trainer's real checkpoints stay as is
                self._replace(trainer.args, "output_dir", _stand_in(trainer.args.output_dir, manager.logs_folder))
            output = trainer.train()
            if not self._has_had_an_epoch:
                raise support.has_own_loop(trainer)
            self._run.finish()
            self._state.warn_if_best_is_lost()
        return output

    def _hook(self, obj: Any, name: str, around: Callable[..., Any]) -> None:
        """Make `obj.name(...)` call `around(method, ...)`."""
        self._replace(obj, name, functools.partial(around, getattr(obj, name)))

    def _replace(self, obj: Any, name: str, value: object) -> None:
        if name in vars(obj):
            self._undo.callback(setattr, obj, name, vars(obj)[name])
        else:
            self._undo.callback(delattr, obj, name)
        setattr(obj, name, value)

    # Resuming

    def _around_train_begin(self, on_train_begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        control = on_train_begin(*args, **kwargs)
        trainer = self._trainer
        manager = self._manager
        self._feed = Feed(trainer.callback_handler.train_dataloader)
        self._state = TrainingState(trainer, support.HOOKED)
        fresh = self._state.build(None)
        manager.look_at(fresh)
        restored, start = manager.resume_looked_at(fresh, None, functools.partial(self._go_to_data_of, fresh))
        remarks = self._go_on_from(restored) if start else []
        announce(manager.url, manager.ranks, manager.own_step, remarks)
        self._has_begun = True
        self._asked_step = trainer.state.global_step
        self._undo.callback(self._autosave.stop)
        self._autosave.start(after=self._asked_step)
        return control

    def _go_to_data_of(self, target: dict[str, Any], checkpoint: Reader) -> dict[str, Any]:
        """This precedes the restore, which undoes whatever else the reading changes."""
        self._stored = progress_of(checkpoint)
        self._state.compare_adapter(checkpoint)
        # One rank may read for all, and send the batches. Then all must take the same number of them.
        data = self._stored.data
        data.has_memory = any(self._manager.ranks.gather("compare the data", data.has_memory))
        if checkpoint.step is None or checkpoint.step < self._trainer.state.max_steps:
            self._data_differs = not self._feed.go_to(data)
        return target

    def _go_on_from(self, restored: dict[str, Any]) -> list[str]:
        """Return what to tell the user."""
        trainer = self._trainer
        where = f"step {self._manager.own_step} of {self._run!r}"
        self._state.put_back(restored, where)
        self._manager.note_rings(restored)
        trainer.args.eval_on_start = False  # until the first epoch begins
        stopped_by = self._stored.stopped_by
        is_at_end = trainer.state.global_step >= trainer.state.max_steps
        # Each rank has callbacks of its own, and all must come to one answer.
        is_stopped = all(self._manager.ranks.gather("compare callbacks", stopped_by == self._state.callbacks_as_built))
        self._is_done = is_at_end or is_stopped
        if is_at_end:
            return ["No step is left."]
        if is_stopped:
            return ["A callback ended the training there. To go on, change or remove that callback."]
        if self._data_differs:
            warn(
                f"The training data differs from that of {where}: the last batch before it is another one now. Give "
                "the same data set, seed, batch size and number of ranks. If the data draws random numbers as it is "
                "read, give it a seeded generator of its own.",
                InexactWarning,
            )
        remarks = self._state.compare_arguments(self._stored, where)
        if stopped_by is not None:
            remarks.append("A callback had ended the training there, but the callbacks differ now.")
        return remarks

    def _around_epoch_begin(self, on_epoch_begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._trainer.args.eval_on_start = self._evaluates_on_start
        self._epoch += 1
        position = self._feed.position
        if self._is_done or self._epoch < position.epoch or position.batches:  # the callbacks have heard of it
            return self._trainer.control
        return on_epoch_begin(*args, **kwargs)

    # Training

    def _around_epoch(self, run_epoch: Callable[..., None], **arguments: Any) -> None:
        trainer = self._trainer
        feed = self._feed
        self._has_had_an_epoch = True
        if self._is_done:
            trainer.control.should_training_stop = True
            return
        if arguments["epoch"] < feed.position.epoch:
            return
        if feed.resumed_iterator is None:
            feed.begin_epoch()
        else:  # the trainer counts on from there, and skips the batches of a loader that has none
            arguments["train_dataloader"] = empty_loader()
            arguments["resume_from_checkpoint"] = self._manager.url
            arguments["epochs_trained"] = arguments["epoch"]
            batches = feed.position.updates * trainer.args.gradient_accumulation_steps
            arguments["steps_trained_in_current_epoch"] = batches
        run_epoch(**arguments)

        stops = trainer.control.should_training_stop
        if not stops or feed.is_exhausted():
            feed.end_epoch()
            feed.position.has_memory = feed.position.has_memory or self._state.has_data_changed()
        if stops or arguments["epoch"] + 1 >= trainer.state.num_train_epochs:
            self._save(final=True)
        else:
            self._save_if_due()

    def _around_fetch(self, get_batch_samples: Callable[..., Any], *args: Any) -> Any:
        if not self._feed.is_exhausted():  # otherwise the epoch's logs and evaluation come first
            self._save_if_due()
        return self._feed.fetch(get_batch_samples, *args)

    def _around_step_begin(self, on_step_begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (self._has_begun and self._has_had_an_epoch):
            raise support.has_own_loop(self._trainer)
        return on_step_begin(*args, **kwargs)

    def _save_if_due(self) -> None:
        step = self._trainer.state.global_step
        if step > self._asked_step:
            self._asked_step = step
            if self._autosave.is_due(step):
                self._save(final=False)

    def _save(self, *, final: bool) -> None:
        state = self._trainer.state
        for name, value in self._state.new_metrics().items():
            if not self._manager.has_recorded(name):
                self._run.record({name: value})
        is_cut_short = final and state.global_step < state.max_steps
        stopped_by = self._state.callbacks_as_built if is_cut_short else None
        progress = Progress(self._feed.position, self._state.arguments, stopped_by)
        self._autosave.save(state.global_step, self._state.build(progress), final=final)
