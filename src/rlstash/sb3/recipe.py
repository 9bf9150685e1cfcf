"""How a policy is built, as data. It has the form that the reader of SB3's zips gives: a class is `{TYPE: name}`.

A stored name only ever picks among what `known.py` lists.
"""

import inspect
import sys
from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import policies

from rlstash.errors import UnsupportedState
from rlstash.sb3 import known
from rlstash.tree.adapters import is_a

TYPE = "__type__"
_REQUIRED = ("policy_class", "observation_space", "action_space")
_FOR_TRAINING = ("optimizer_class", "optimizer_kwargs", "device")
_SPACE_FIELDS = ("low", "high", "n", "start", "nvec", "dtype", "spaces")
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
            return {TYPE: known.full_name(value)}
        case _:
            return {TYPE: _function_name(value) or f"(a {type(value).__name__})"}


def _function_name(value: Any) -> str | None:
    """Return the full name under which its module has it, as JAX has its activations."""
    module = getattr(value, "__module__", "")
    name = getattr(value, "__name__", "")
    return f"{module}.{name}" if getattr(sys.modules.get(module), name, None) is value else None


def _describe_space(space: spaces.Space[Any]) -> dict[str, Any]:
    base = next(cls for cls in type(space).__mro__ if cls.__module__.startswith("gymnasium."))
    fields = {name: _describe(vars(space)[name]) for name in _SPACE_FIELDS if name in vars(space)}
    return {TYPE: known.full_name(base), **fields}


def is_recipe(value: object) -> TypeGuard[Mapping[str, Any]]:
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
    positional = [_space(recipe["observation_space"]), _space(recipe["action_space"])]
    if not is_a(cls, "sb3_contrib", "ARSPolicy"):  # which has no optimizer
        positional.append(_no_learning)
    policy = cls(*positional, **arguments)
    if is_of_sbx(policy):
        _make_train_states(policy)
    return policy


def is_of_sbx(policy: Any) -> bool:
    return is_a(type(policy), "sbx", "BaseJaxPolicy")


def _make_train_states(policy: Any) -> None:
    """SBX leaves that to `build`. After the key and the schedule, it takes only numbers for its optimizers."""
    _key, _schedule, *numbers = inspect.signature(policy.build).parameters
    policy.build(sys.modules["jax"].random.PRNGKey(0), _no_learning, *[0.0 for _ in numbers])


def _no_learning(progress_remaining: float) -> float:
    """The learning rate schedule that a policy asks for."""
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
    cls = known.find(name)
    if cls is None:
        raise UnsupportedState(
            f"its {keyword} is {name!r}, which is no library's own, and no file chooses code to run. Pass it, "
            f"as in load_policy(source, {keyword}=...), or allow a torch module's class with rlstash.register(cls)."
        )
    return cls


def _stored_name(placeholder: dict[Any, Any]) -> str:
    name = str(placeholder[TYPE])
    if name.endswith("_make_skeleton_class"):  # cloudpickle's copy of a class from the main script
        return f"__main__.{placeholder.get(_SKELETON_NAME)}"
    if name.endswith(".custom_jvp"):  # a function of JAX with its own derivative, such as relu
        return f"{placeholder.get('__module__')}.{placeholder.get('__name__')}"
    is_an_instance = len(placeholder) > 1
    return f"(a {name})" if is_an_instance else name


def _space(fields: Mapping[Any, Any]) -> Any:
    """Gym's spaces become Gymnasium's."""
    kind = known.short_name(str(fields.get(TYPE)))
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
