"""What a checkpoint of a trainer holds, and how it goes back into a fresh one."""

import os
from collections import defaultdict
from collections.abc import Iterable
from numbers import Real
from typing import Any

import msgspec

from rlstash.errors import InexactWarning, StateMismatch, about, warn
from rlstash.hf.attributes import Attributes
from rlstash.hf.feed import Position
from rlstash.readers import Reader
from rlstash.text import quoted
from rlstash.tree import distrust
from rlstash.tree.adapters import is_a
from rlstash.weights.pretrained import other_scales
from rlstash.weights.stored import StoredWeights

_PROGRESS = "progress"
_DATA = "trainer.data_collator", "trainer.train_dataset"
_OF_THE_OPTIMIZER = "learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"


class Progress(msgspec.Struct):
    """How far a trainer has come, beside its step."""

    data: Position
    arguments: dict[str, Any]  # the numbers among the training arguments, as the script gave them
    stopped_by: bytes | None = None  # if a callback has ended the training: a digest of how the script built them


def progress_of(checkpoint: Reader) -> Progress:
    try:
        stored = checkpoint.load(_PROGRESS)
    except StateMismatch:
        raise StateMismatch(
            f"{checkpoint.where} was not saved by rlstash.hf.train, so a trainer cannot go on from it. To start from "
            "its weights, call rlstash.load_weights(model, source), and train in another run."
        ) from None
    with about(checkpoint.where), distrust():
        return msgspec.convert(stored, Progress)


class TrainingState:
    """Make it when training has begun, and no step was taken. `hooked` names the trainer's methods that have hooks."""

    def __init__(self, trainer: Any, hooked: Iterable[str]) -> None:
        self._trainer = trainer
        self._attributes = Attributes(trainer, self._main_parts(), hooked)
        self.callbacks_as_built = self._attributes.digest("callbacks.")
        self.arguments = {name: value for name, value in vars(trainer.args).items() if type(value) in (int, float)}
        self._data_as_built = self._attributes.digest(*_DATA)
        self._named: set[str] = set()  # in a warning
        self._logs_seen = 0
        self._lost_best: str | None = None

    def build(self, progress: Progress | None) -> dict[str, Any]:
        self._attributes.gather()
        if new := [name for name in self._attributes.beyond_reach() if name not in self._named]:
            self._named.update(new)
            warn(
                f"Training has put a data set, a loader or the like into {quoted(new)}, which a resume cannot make. "
                "The trainer does so for its evaluations if dataloader_persistent_workers=True.",
                InexactWarning,
            )
        plain_progress = msgspec.to_builtins(progress, builtin_types=[bytes])
        return self._main_parts() | {"attributes": self._attributes.parts, _PROGRESS: plain_progress}

    def _main_parts(self) -> dict[str, Any]:
        trainer = self._trainer
        optimizer = trainer.optimizer
        while is_a(type(optimizer), "accelerate", "AcceleratedOptimizer"):
            optimizer = optimizer.optimizer
        return {
            "model": trainer.model,
            "optimizer": optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "log_history": trainer.state.log_history,
        }

    def put_back(self, restored: dict[str, Any], where: str) -> None:
        state = self._trainer.state
        state.log_history[:] = restored["log_history"]
        self._logs_seen = len(state.log_history)
        if lost := self._attributes.put_back():
            warn(
                f"The resume from {where} does not bring back {quoted(lost)}. Either the script no longer has that, or "
                "training put a data set, a loader or the like there, which a resume cannot make.",
                InexactWarning,
            )
        if state.best_model_checkpoint is not None and not os.path.isdir(state.best_model_checkpoint):
            self._lost_best = state.best_model_checkpoint
            state.best_model_checkpoint = None

    def compare_arguments(self, stored: Progress, where: str) -> list[str]:
        """Warn of the script's edits that the resume has undone. Return a remark on the others."""
        edited = [name for name, value in self.arguments.items() if stored.arguments.get(name, value) != value]
        if undone := [name for name in edited if name in _OF_THE_OPTIMIZER]:
            warn(f"The optimizer keeps its values of {where}, and not the script's new ones for {quoted(undone)}.")
        others = [name for name in edited if name not in undone]
        return [f"The script gives other values than before to {quoted(others)}."] if others else []

    def compare_adapter(self, checkpoint: Reader) -> None:
        """Call it before the restore, which undoes such an edit."""
        for difference in other_scales(self._trainer.model, StoredWeights.at(checkpoint, "model")):
            warn(f"The adapter of {checkpoint.where} has {difference}. The stored value stays.")

    def has_data_changed(self) -> bool:
        """Say whether reading has changed the data set or the collator, as it does if one has a generator."""
        self._attributes.gather()
        return self._attributes.digest(*_DATA) != self._data_as_built

    def new_metrics(self) -> dict[str, float]:
        """Return the means of what was logged since the last call. An evaluation counts only for its own step."""
        state = self._trainer.state
        values = defaultdict(list)
        for entry in state.log_history[self._logs_seen :]:
            for name, value in entry.items():
                is_outdated = name.startswith("eval_") and entry.get("step") != state.global_step
                if isinstance(value, Real) and name not in ("step", "epoch") and not is_outdated:
                    values[name].append(float(value))
        self._logs_seen = len(state.log_history)
        return {name: sum(each) / len(each) for name, each in values.items()}

    def warn_if_best_is_lost(self) -> None:
        trainer = self._trainer
        if self._lost_best and trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint is None:
            warn(
                f"load_best_model_at_end needs the trainer's own folder {self._lost_best!r}, which is gone. The model "
                "keeps its last weights.",
                InexactWarning,
            )
