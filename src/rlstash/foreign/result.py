"""What every reader returns."""

from argparse import Namespace
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from rlstash.foreign.limits import reading
from rlstash.foreign.values import TYPE, Lazy, owned, type_name

_STEPS = (
    *("step", "global_step", "global_steps", "num_timesteps", "timesteps", "total_steps", "timesteps_training_br"),
    *("timesteps_training", "current_iteration", "iteration", "update", "steps", "num_epoch", "epoch", "episode"),
)
_CONFIGS = ("config", "args", "cfg", "hyper_parameters", "hparams", "hyperparameters", "train_config")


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

    def read(self, part: Any) -> Any:
        """Return a copy of `data`, or of a part of it, with its arrays read."""
        with reading(self.where):
            return owned(part)

    def read_plain(self, part: Any) -> Any:
        """Like `read`, with ordinary dicts for placeholders."""
        with reading(self.where):
            return owned(part, plain=True)

    def sketch(self, part: Any) -> Any:
        """Like `read`, but arrays are stand-ins that take no memory."""
        with reading(self.where):
            return owned(part, read=False)


def described(format: str, where: str, data: Any, weights: str | None = None) -> Foreign:
    """Wrap data that has no fixed layout, taking the step, config and metrics from under their usual keys."""
    root = fields(data)
    config = next((found for key in _CONFIGS if (found := fields(_unwrapped(root.get(key))))), {})
    return Foreign(format, where, data, find_step(root), owned(config), numbers(root.get("metrics")), weights)


def _unwrapped(value: Any) -> Any:
    """Take the settings out of Hydra's and ml_collections' containers, whose own fields are bookkeeping."""
    if not type_name(value).startswith(("omegaconf.", "ml_collections.")):
        return value
    inner = next((value[key] for key in ("_content", "_val", "_fields", "_value") if key in value), value)
    if type(inner) is dict:
        return {key: _unwrapped(item) for key, item in inner.items()}
    return list(map(_unwrapped, inner)) if type(inner) is list else inner


def fields(value: Any) -> dict[str, Any]:
    """Return the named entries of a dict, namespace or placeholder; none for anything else."""
    entries = vars(value) if isinstance(value, Namespace | SimpleNamespace) else value
    return {k: v for k, v in entries.items() if isinstance(k, str) and k != TYPE} if isinstance(entries, dict) else {}


def find_step(root: dict[str, Any]) -> int | None:
    return next((step for key in _STEPS if (step := as_step(root.get(key))) is not None), None)


def as_step(value: Any) -> int | None:
    if isinstance(value, Lazy | np.ndarray) and value.shape == () and value.dtype.kind in "iu":
        value = owned(value)[()]
    if isinstance(value, float | np.floating) and value < 1e18 and float(value).is_integer():  # as in steps=1e6
        value = int(value)
    return int(value) if isinstance(value, int | np.integer) and not isinstance(value, bool) and value >= 0 else None


def numbers(entries: Any) -> dict[str, float]:
    real = (int, float, np.integer, np.floating)
    return {k: float(v) for k, v in fields(entries).items() if isinstance(v, real) and not isinstance(v, bool)}
