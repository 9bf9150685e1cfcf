"""What a checkpoint of a Stable-Baselines3 training holds. Its keys are stored, so they are part of the format."""

from collections import deque
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ProgressBarCallback
from stable_baselines3.common.vec_env import VecNormalize

from rlstash.sb3 import recipe
from rlstash.tree.adapter import set_attributes
from rlstash.tree.registry import adapter_for, register

_SCALAR_TYPES = (type(None), int, float, str, PurePath, np.generic)
# Of the model's attributes: stored under another name, views of the policy's tensors, or empty between rollouts.
_ELSEWHERE = ("env", "_vec_normalize_env", "replay_buffer", "rollout_buffer", "_num_timesteps_at_start")
_NORMALIZER_ATTRIBUTES = ("obs_rms", "norm_obs", "clip_obs", "epsilon")


class Callbacks:
    """The other callbacks, by name. It is no dict, so that a resume can skip those that the script has dropped."""

    __module__ = "rlstash.sb3.resume"  # stored states name the class so


class _Scalar(NamedTuple):
    """A number or string that is an attribute of the model, or of a callback."""

    path: str
    owner: Any
    name: str
    value: Any


class TrainingState:
    """Builds the state of a model in training, and puts a resumed one back.

    A scalar that training has left alone is a setting, such as gamma or a log's path. A later script may change it.

    Args:
        model: the algorithm.
        root: the one callback that `learn` calls, which is usually a list of others.
        resume: the `Resume` among them, which is no part of the state.
    """

    def __init__(self, model: Any, root: BaseCallback, resume: BaseCallback) -> None:
        self._model = model
        self._root = root
        self._resume = resume
        self._from_script: dict[str, Any] = {}  # by path: each scalar before any resume or training

    def note_script_values(self) -> None:
        self._from_script = {scalar.path: scalar.value for scalar in self._scalars()}

    def build(self, earlier_calls: dict[int, int], skip_callbacks: list[str] | None = None) -> dict[str, Any]:
        """Return the tree to save or to resume into. A resume passes over the stored or live `skip_callbacks`."""
        model = self._model
        callbacks = self.other_callbacks()
        return {
            "policy": model.policy,
            "recipe": recipe.describe(model),
            "normalizer": _normalizer(model.env),
            "model": _own_attributes(model),
            "replay_buffer": getattr(model, "replay_buffer", None),
            "env": model.env,
            "callbacks": _as_attributes(callbacks, skip_callbacks),
            "learn": {"callbacks": list(callbacks), "settings": self._settings(), "earlier": earlier_calls},
        }

    def put_back(self, resumed: dict[str, Any]) -> None:
        """Give the model its resumed attributes, and every setting the script's value."""
        set_attributes(self._model, resumed["model"])
        settings = set(resumed["learn"]["settings"])
        for scalar in self._scalars():
            if scalar.path in settings and scalar.path in self._from_script:
                vars(scalar.owner)[scalar.name] = self._from_script[scalar.path]

    def other_callbacks(self) -> dict[str, BaseCallback]:
        """Return the callbacks that have state, by class name. A second one of a class gets a prime."""
        found = {}
        for callback in flatten(self._root):
            if callback is self._resume or isinstance(callback, ProgressBarCallback):
                continue
            name = type(callback).__name__
            while name in found:
                name += "'"
            found[name] = callback
        return found

    def _settings(self) -> list[str]:
        paths = []
        for scalar in self._scalars():
            if scalar.path in self._from_script and self._from_script[scalar.path] == scalar.value:
                paths.append(scalar.path)
        return sorted(paths)

    def _scalars(self) -> Iterator[_Scalar]:
        todo = deque([("model", self._model)])
        todo.extend((f"callbacks/{name}", callback) for name, callback in self.other_callbacks().items())
        seen = {id(self._resume)}
        while todo:
            path, owner = todo.popleft()
            if id(owner) in seen:
                continue
            seen.add(id(owner))
            for name, value in adapter_for(type(owner)).get(owner).items():
                if isinstance(value, _SCALAR_TYPES) and name != "_num_timesteps_at_start":
                    yield _Scalar(f"{path}/{name}", owner, name, value)
                elif isinstance(value, BaseCallback):
                    todo.extend((f"{path}/{name}/{index}", each) for index, each in enumerate(flatten(value)))


def flatten(callback: BaseCallback) -> list[BaseCallback]:
    """Return the callbacks in a list of them, however deeply nested, or the one that is given."""
    if isinstance(callback, CallbackList):
        return [member for each in callback.callbacks for member in flatten(each)]
    return [callback]


def _as_attributes(callbacks: dict[str, BaseCallback], skip: list[str] | None) -> object:
    cls: type = Callbacks
    if skip:  # a registration lasts, so it gets a class of its own with the same name
        cls = register(type(Callbacks.__name__, (), {"__module__": Callbacks.__module__}), skip=skip)
    holder = cls()
    set_attributes(holder, callbacks)
    return holder


def _own_attributes(model: Any) -> dict[str, Any]:
    policy_parts = {id(module) for module in model.policy.modules()}
    return {
        name: value
        for name, value in adapter_for(type(model)).get(model).items()
        if name not in _ELSEWHERE and id(value) not in policy_parts and "batch_norm_stats" not in name
    }


def _normalizer(env: Any) -> dict[str, Any] | None:
    """Return what `load_policy` needs of the wrapper that normalises observations, if there is one."""
    while env is not None:
        if isinstance(env, VecNormalize) and env.norm_obs:
            return {name: getattr(env, name) for name in _NORMALIZER_ATTRIBUTES}
        env = vars(env).get("venv")
    return None
