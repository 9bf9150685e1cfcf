"""How a policy is built, as data. It has the form that the reader of SB3's zips gives: a class is `{TYPE: name}`.

A stored name only ever picks among SB3's policies and extractors, torch's activations, and registered classes.
"""

import importlib
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import policies, torch_layers

from rlstash.errors import UnsupportedState
from rlstash.tree import registry

TYPE = "__type__"
_FOR_TRAINING = ("optimizer_class", "optimizer_kwargs", "device")
_SPACE_FIELDS = ("low", "high", "n", "start", "nvec", "dtype", "spaces")
_FORMER_NAMES = {"PPOPolicy": policies.ActorCriticPolicy}


def describe(model: Any) -> dict[str, Any]:
    return {
        "policy_class": _describe(type(model.policy)),
        "policy_kwargs": _describe({k: v for k, v in model.policy_kwargs.items() if k not in _FOR_TRAINING}),
        "observation_space": _describe(model.policy.observation_space),
        "action_space": _describe(model.policy.action_space),
        "use_sde": model.use_sde,
    }


def _describe(value: Any) -> Any:
    if isinstance(value, spaces.Space):
        base = next(cls for cls in type(value).__mro__ if cls.__module__.startswith("gymnasium."))
        return _describe(base) | {name: _describe(vars(value)[name]) for name in _SPACE_FIELDS if name in vars(value)}
    if isinstance(value, Mapping):
        return {key: _describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(_describe, value))
    if isinstance(value, np.ndarray):
        return value.copy()
    if value is None or isinstance(value, int | float | str | np.generic | np.dtype):
        return value
    return {TYPE: _name(value) if isinstance(value, type) else f"(a {type(value).__name__})"}


def build(recipe: Mapping[str, Any], policy_class: Any, given: dict[str, Any]) -> Any:
    """Make the policy, with fresh weights. What the caller has `given` takes the place of stored arguments."""
    cls = policy_class or _value(recipe["policy_class"], "policy_class")
    accepted = inspect.signature(cls).parameters
    stored = dict(recipe.get("policy_kwargs") or {})
    if issubclass(cls, policies.ActorCriticPolicy):
        stored["use_sde"] = recipe.get("use_sde", False)
    arguments = {
        name: _value(value, name)
        for name, value in stored.items()
        if name not in (*given, *_FOR_TRAINING) and (value is not None or name in accepted)  # some are long gone
    }
    return cls(_space(recipe["observation_space"]), _space(recipe["action_space"]), lambda _: 0.0, **arguments | given)


def _value(value: Any, keyword: str) -> Any:
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(_value(item, keyword) for item in value)
    if not isinstance(value, dict):
        return value
    if TYPE not in value:
        return {key: _value(item, keyword) for key, item in value.items()}
    name = str(value[TYPE])
    if name.endswith("_make_skeleton_class"):  # cloudpickle's copy of a class from the main script
        name = f"__main__.{value.get(1)}"
    elif len(value) > 1:
        name = f"(a {name})"
    if cls := _find(name):
        return cls
    raise UnsupportedState(
        f"its {keyword} is {name!r}, which is not SB3's or torch's own, and no file chooses code to run. Pass it, as "
        f"in load_policy(source, {keyword}=...), or allow a class with rlstash.register(cls)."
    )


def _find(name: str) -> Any:
    package, short = name.partition(".")[0], name.rpartition(".")[2]
    if package == "stable_baselines3":
        files = [importlib.import_module(f"{package}.{each}.policies") for each in ("dqn", "sac", "td3")]
        module = next((each for each in files if name.startswith(f"{each.__name__}.")), policies)
        known, base = _FORMER_NAMES | vars(torch_layers) | vars(module), torch.nn.Module
    elif package == "torch":
        known, base = vars(torch.nn.modules.activation) | {"Identity": torch.nn.Identity}, torch.nn.Module
    else:
        known, base = {}, object
    if isinstance(cls := known.get(short), type) and issubclass(cls, base):
        return cls
    allowed = [cls for cls in reversed(registry._registered) if issubclass(cls, torch.nn.Module)]
    exact = [cls for cls in allowed if _name(cls) == name]
    return next(iter(exact or [cls for cls in allowed if cls.__name__ == short]), None)  # a script's class may move


def _name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _space(fields: Mapping[Any, Any]) -> Any:
    """Gym's spaces become Gymnasium's."""
    kind = str(fields.get(TYPE)).rpartition(".")[2]
    if kind == "Box":
        return spaces.Box(fields["low"], fields["high"], dtype=fields["dtype"])
    if kind == "Discrete":
        return spaces.Discrete(int(fields["n"]), start=int(fields.get("start", 0)))
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(fields["nvec"], start=fields.get("start"))
    if kind == "MultiBinary":
        return spaces.MultiBinary(fields["n"])
    if kind == "Dict":  # pairs keep their order, which is that of the features
        return spaces.Dict([(key, _space(space)) for key, space in fields["spaces"].items()])
    raise UnsupportedState(f"it has a space of the unknown kind {fields.get(TYPE)!r}. Use rlstash.load_weights.")
