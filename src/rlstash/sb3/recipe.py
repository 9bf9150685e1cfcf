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
_REQUIRED = ("policy_class", "observation_space", "action_space")
_FOR_TRAINING = ("optimizer_class", "optimizer_kwargs", "device")
_SPACE_FIELDS = ("low", "high", "n", "start", "nvec", "dtype", "spaces")
_FORMER_NAMES = {"PPOPolicy": policies.ActorCriticPolicy}
_SKELETON_NAME = 1  # the class's name is this argument of cloudpickle's `_make_skeleton_class`


def describe(model: Any) -> dict[str, Any]:
    policy_kwargs = {name: value for name, value in model.policy_kwargs.items() if name not in _FOR_TRAINING}
    return {
        "policy_class": _describe(type(model.policy)),
        "policy_kwargs": _describe(policy_kwargs),
        "observation_space": _describe(model.policy.observation_space),
        "action_space": _describe(model.policy.action_space),
        "use_sde": model.use_sde,
    }


def _describe(value: Any) -> Any:
    match value:
        case spaces.Space():
            return _describe_space(value)
        case Mapping():
            return {key: _describe(item) for key, item in value.items()}
        case list():
            return list(map(_describe, value))
        case tuple():
            return tuple(map(_describe, value))
        case np.ndarray():
            return value.copy()
        case None | int() | float() | str() | np.generic() | np.dtype():
            return value
        case type():
            return {TYPE: _name(value)}
        case _:
            return {TYPE: f"(a {type(value).__name__})"}


def _describe_space(space: spaces.Space[Any]) -> dict[str, Any]:
    base = next(cls for cls in type(space).__mro__ if cls.__module__.startswith("gymnasium."))
    fields = {name: _describe(vars(space)[name]) for name in _SPACE_FIELDS if name in vars(space)}
    return {TYPE: _name(base), **fields}


def is_recipe(value: object) -> bool:
    return isinstance(value, Mapping) and all(key in value for key in _REQUIRED)


def build(recipe: Mapping[str, Any], policy_class: Any, given: dict[str, Any]) -> Any:
    """Make the policy, with fresh weights. What the caller has `given` takes the place of stored arguments."""
    cls = policy_class or _value(recipe["policy_class"], "policy_class")
    accepted = inspect.signature(cls).parameters
    stored = dict(recipe.get("policy_kwargs") or {})
    if issubclass(cls, policies.ActorCriticPolicy):
        stored["use_sde"] = recipe.get("use_sde", False)
    arguments = dict(given)
    for name, value in stored.items():
        dropped_from_sb3 = value is None and name not in accepted
        if name not in given and name not in _FOR_TRAINING and not dropped_from_sb3:
            arguments[name] = _value(value, name)
    return cls(_space(recipe["observation_space"]), _space(recipe["action_space"]), _no_learning, **arguments)


def _no_learning(progress_remaining: float) -> float:
    """The learning rate schedule that every policy asks for."""
    return 0.0


def _value(described: Any, keyword: str) -> Any:
    """The inverse of `_describe`. `keyword` is the argument of `load_policy` that would replace it."""
    if isinstance(described, list):
        return [_value(item, keyword) for item in described]
    if isinstance(described, tuple):
        return tuple(_value(item, keyword) for item in described)
    if not isinstance(described, dict):
        return described
    if TYPE not in described:
        return {key: _value(item, keyword) for key, item in described.items()}
    name = _stored_name(described)
    cls = _known_class(name) or _registered_class(name)
    if cls is None:
        raise UnsupportedState(
            f"its {keyword} is {name!r}, which is not SB3's or torch's own, and no file chooses code to run. Pass it, "
            f"as in load_policy(source, {keyword}=...), or allow a class with rlstash.register(cls)."
        )
    return cls


def _stored_name(placeholder: dict[Any, Any]) -> str:
    name = str(placeholder[TYPE])
    if name.endswith("_make_skeleton_class"):  # cloudpickle's copy of a class from the main script
        return f"__main__.{placeholder.get(_SKELETON_NAME)}"
    is_an_instance = len(placeholder) > 1
    return f"(a {name})" if is_an_instance else name


def _known_class(name: str) -> type | None:
    """Look among SB3's policies and extractors, and torch's activations."""
    package, _, _ = name.partition(".")
    if package == "stable_baselines3":
        known = _FORMER_NAMES | vars(torch_layers) | vars(_policies_module(name))
    elif package == "torch":
        known = vars(torch.nn.modules.activation) | {"Identity": torch.nn.Identity}
    else:
        return None
    cls = known.get(_short(name))
    return cls if isinstance(cls, type) and issubclass(cls, torch.nn.Module) else None


def _policies_module(name: str) -> object:
    for algorithm in ("dqn", "sac", "td3"):
        module = f"stable_baselines3.{algorithm}.policies"
        if name.startswith(f"{module}."):
            return importlib.import_module(module)
    return policies


def _registered_class(name: str) -> type | None:
    allowed = [cls for cls in registry.registered_directly() if issubclass(cls, torch.nn.Module)]
    exact = [cls for cls in allowed if _name(cls) == name]
    moved = [cls for cls in allowed if cls.__name__ == _short(name)]  # as a script's class may have
    found = exact or moved
    return found[0] if found else None


def _short(name: str) -> str:
    _, _, short = name.rpartition(".")
    return short


def _name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _space(fields: Mapping[Any, Any]) -> Any:
    """Gym's spaces become Gymnasium's."""
    kind = _short(str(fields.get(TYPE)))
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
