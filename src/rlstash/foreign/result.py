"""What every reader returns."""

import json
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from rlstash.foreign.files import InputFile
from rlstash.foreign.limits import reading
from rlstash.foreign.values import TYPE, Lazy, owned, owned_plain, sketched, type_name

REAL = (int, float, np.integer, np.floating)

# The usual keys, in order of preference.
_STEPS = (
    *("step", "global_step", "global_steps", "num_timesteps", "timesteps", "total_steps", "timesteps_training_br"),
    *("timesteps_training", "current_iteration", "iteration", "update", "steps", "num_epoch", "epoch", "episode"),
)
_CONFIGS = ("config", "args", "cfg", "hyper_parameters", "hparams", "hyperparameters", "train_config")
_MAX_FLOAT_STEP = 1e18
_MAX_CONFIG_TEXT = 1 << 20


@dataclass
class Foreign:
    """A checkpoint that another tool wrote."""

    format: str
    where: str
    data: Any  # with `Lazy` for arrays that are not read yet
    step: int | None = None
    config: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    weights: str | None = None  # the part that holds the policy's weights, where the format says
    side_files: Callable[[], dict[str, bytes]] = dict  # reads what goes with a model in its folder

    def default_step(self, step: int | None) -> None:
        """Take `step`, unless the content has given one."""
        if self.step is None:
            self.step = step

    def read(self, part: Any) -> Any:
        """Return a copy of `data`, or of a part of it, with its arrays read."""
        with reading(self.where):
            return owned(part)

    def read_plain(self, part: Any) -> Any:
        """Like `read`, with ordinary dicts for placeholders."""
        with reading(self.where):
            return owned_plain(part)

    def sketch(self, part: Any) -> Any:
        """Like `read`, but arrays are stand-ins that take no memory."""
        with reading(self.where):
            return sketched(part)


# `detect.read_file`, which is passed to the readers that it imports, for the files inside their formats.
FileReader = Callable[[InputFile], Foreign]


def described(format: str, where: str, data: Any, weights: str | None = None) -> Foreign:
    """Wrap data that has no fixed layout, taking the step, config and metrics from under their usual keys."""
    root = fields(data)
    config = owned(_find_config(root))
    metrics = numbers(root.get("metrics"))
    return Foreign(format, where, data, step=find_step(root), config=config, metrics=metrics, weights=weights)


def _find_config(root: dict[str, Any]) -> dict[str, Any]:
    for key in _CONFIGS:
        if config := fields(_unwrapped(_parsed(root.get(key)))):
            return config
    return {}


def _parsed(value: Any) -> Any:
    """d3rlpy, for one, keeps its config as JSON."""
    if isinstance(value, str) and len(value) <= _MAX_CONFIG_TEXT:
        with suppress(ValueError):
            return json.loads(value)
    return value


def _unwrapped(value: Any) -> Any:
    """Take the settings out of Hydra's and ml_collections' containers, whose own fields are bookkeeping."""
    if not type_name(value).startswith(("omegaconf.", "ml_collections.")):
        return value
    inner = next((value[key] for key in ("_content", "_val", "_fields", "_value") if key in value), value)
    if type(inner) is dict:
        return {key: _unwrapped(item) for key, item in inner.items()}
    if type(inner) is list:
        return list(map(_unwrapped, inner))
    return inner


def fields(value: Any) -> dict[str, Any]:
    """Return the named entries of a dict, namespace or placeholder; none for anything else."""
    entries = vars(value) if isinstance(value, Namespace | SimpleNamespace) else value
    if not isinstance(entries, dict):
        return {}
    return {key: item for key, item in entries.items() if isinstance(key, str) and key != TYPE}


def find_step(root: dict[str, Any]) -> int | None:
    for key in _STEPS:
        step = as_step(root.get(key))
        if step is not None:
            return step
    return None


def as_step(value: Any) -> int | None:
    """Return the value as an int if it is a whole number from 0 up, also one such as 1e6."""
    if isinstance(value, Lazy | np.ndarray) and value.shape in ((), (1,)) and value.dtype.kind in "iu":
        value = owned(value).item()
    if isinstance(value, float | np.floating):
        is_whole = value < _MAX_FLOAT_STEP and float(value).is_integer()
    else:
        is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    return int(value) if is_whole and value >= 0 else None


def numbers(entries: Any) -> dict[str, float]:
    """Return those of the named entries that are real numbers."""
    return {
        name: float(value)
        for name, value in fields(entries).items()
        if isinstance(value, REAL) and not isinstance(value, bool)
    }
