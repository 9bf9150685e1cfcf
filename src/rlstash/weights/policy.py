"""`load_policy`: build a model from the stored settings, then load its weights."""

import functools
import importlib
import inspect
from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np

from rlstash import sources
from rlstash.checkpoint import Config, reader_of
from rlstash.tree import adapters
from rlstash.weights.load import load_weights

_SPACES = {"observation_space": "ob_space", "action_space": "ac_space"}
_WHOLE_CONFIG = ("config", "cfg", "args")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def load_policy(
    source: sources.Source,
    build: Callable[..., Any],
    *,
    env: Any = None,
    device: Any = None,
    overrides: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Call `build` with the stored config entries that it accepts, load the weights, and return the policy.

    A torch module is also put in eval mode.

    Args:
        source: whatever `rlstash.open` takes.
        build: a class or a function that makes the policy.
        env: gives `observation_space` (or `ob_space`) and `action_space` (or `ac_space`), in place of stored ones.
        device: where the policy goes. Without it, a stored device that this machine lacks gives way to the CPU.
        overrides: arguments for `build`, which beat all others.
        options: for `load_weights`.

    Example:
        policy = rlstash.load_policy("runs/ppo@best", Agent, env=env)
    """
    _check_call(build, source, options)
    checkpoint = sources.open(source)
    signature = inspect.signature(build)
    arguments = _arguments(signature, checkpoint.config, env, device, overrides or {})
    if isinstance(build, functools.partial):  # what the caller has bound beats what is stored
        arguments = arguments | build.keywords | dict(overrides or {})
    positional = _take_positional(signature, arguments)
    try:
        signature.bind(*positional, **arguments)
    except TypeError as error:
        raise TypeError(
            f"Cannot call {getattr(build, '__name__', 'build')} with the config of {reader_of(checkpoint).where}: "
            f"{error}. Pass env= or overrides=. The config has: {', '.join(map(repr, checkpoint.config)) or 'nothing'}."
        ) from None
    policy = build(*positional, **arguments)
    policy = load_weights(policy, checkpoint, **options).target
    if device is not None:
        policy = _to_device(policy, device)
    if _has_eval_mode(policy):
        policy.eval()
    return policy


def _check_call(build: Any, source: sources.Source, options: dict[str, Any]) -> None:
    if not callable(build):
        raise TypeError(f"build is a class or a function that makes the policy, not {build!r}.")
    if not isinstance(build, type) and hasattr(build, "load_state_dict"):
        raise TypeError(
            f"build is a class or a function, but this {type(build).__name__} is built already. Pass its class, or "
            "fill it with rlstash.load_weights(policy, source)."
        )
    try:
        inspect.signature(load_weights).bind(None, source, **options)
    except TypeError as error:
        raise TypeError(f"load_policy {error}. Give build its arguments with env= or overrides={{...}}.") from None


def _arguments(
    signature: inspect.Signature, config: Config, env: Any, device: Any, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    named = _named_parameters(signature)
    required = [name for name, parameter in named.items() if parameter.default is parameter.empty]
    known = _known_values(config, named, env, device)
    arguments = _accepted(known, signature)
    for name in "env", "envs":
        if name in required and env is not None:  # in place of a stored name such as "CartPole-v1"
            arguments[name] = env
    for name in _WHOLE_CONFIG:
        if name in required and name not in arguments:
            arguments[name] = Config({**known, **overrides})
            overrides = _only(overrides, named)
    return {**arguments, **overrides}


def _named_parameters(signature: inspect.Signature) -> dict[str, inspect.Parameter]:
    return {name: parameter for name, parameter in signature.parameters.items() if parameter.kind not in _VARIADIC}


def _known_values(config: Config, named: Container[str], env: Any, device: Any) -> dict[str, Any]:
    """Return the stored config, with the env's spaces and the device in place of stored ones."""
    known = {key: real_spaces(value) for key, value in config.items() if isinstance(key, str)}
    known = _with_usable_devices(known, "cpu" if device is None else device)
    for long, short in _SPACES.items():
        _put_space(known, long, short, named, env)
    if device is not None and ("device" in known or "device" in named):
        known["device"] = device
    return known


def _with_usable_devices(settings: dict[Any, Any], instead: Any) -> dict[Any, Any]:
    """Replace the devices that this machine lacks, under keys such as "device" and "sim_device", at any depth."""
    usable = dict(settings)
    for key, value in settings.items():
        if type(value) is dict:
            usable[key] = _with_usable_devices(value, instead)
        elif isinstance(value, str) and "device" in str(key).lower() and _is_missing(value):
            usable[key] = instead
    return usable


def _is_missing(device: str) -> bool:
    return any(framework.lacks_device(device) for framework in adapters.frameworks())


def _put_space(known: dict[str, Any], long: str, short: str, named: Container[str], env: Any) -> None:
    """Put a space under each of its two names that the config or `build` uses."""
    space = known.get(long, known.get(short))
    if env is not None:
        space = getattr(env, f"single_{long}", getattr(env, long, space))  # a vector env has both
    if space is not None:
        used = [name for name in (long, short) if name in known or name in named]
        known.update(dict.fromkeys(used or [long], space))


def _accepted(values: dict[str, Any], signature: inspect.Signature) -> dict[str, Any]:
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    return dict(values) if takes_any else _only(values, _named_parameters(signature))


def _only(values: Mapping[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in names}


def _take_positional(signature: inspect.Signature, arguments: dict[str, Any]) -> list[Any]:
    """Take out the arguments that cannot be passed by name."""
    positional = []
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.POSITIONAL_ONLY and name in arguments:
            positional.append(arguments.pop(name))
    return positional


def _to_device(policy: Any, device: Any) -> Any:
    if callable(getattr(policy, "to", None)):
        moved = policy.to(device)
        return policy if moved is None else moved
    for framework in adapters.frameworks():
        policy = framework.to_device(policy, device)
    return policy


def _has_eval_mode(policy: Any) -> bool:
    """An `eval` that needs arguments evaluates something instead."""
    if not callable(getattr(policy, "eval", None)):
        return False
    parameters = inspect.signature(policy.eval).parameters.values()
    return not any(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)


def real_spaces(value: Any) -> Any:
    """Turn a placeholder for a Gym or Gymnasium space into Gymnasium's own, if that is installed."""
    name = value.get("__type__") if isinstance(value, dict) else None
    if isinstance(name, str) and name.startswith(("gym.spaces.", "gymnasium.spaces.")):
        return _real_space(name.rpartition(".")[2], value)
    if type(value) is dict:
        return {key: real_spaces(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(real_spaces, value))
    return value


def _real_space(name: str, value: dict[str, Any]) -> Any:
    try:
        spaces = importlib.import_module("gymnasium.spaces")
    except ImportError:
        return value
    match name, value:
        case "Box", {"low": low, "high": high}:
            low = np.asarray(low, value.get("dtype") or None)
            return spaces.Box(low, np.asarray(high, low.dtype), dtype=low.dtype)
        case "Discrete", {"n": n}:
            return spaces.Discrete(int(n), start=int(value.get("start", 0)))
        case "MultiDiscrete", {"nvec": nvec}:
            return spaces.MultiDiscrete(nvec, dtype=value.get("dtype") or np.int64, start=value.get("start"))
        case "MultiBinary", {"n": n}:
            return spaces.MultiBinary(np.asarray(n).tolist())
        case "Tuple", {"spaces": inner}:
            return spaces.Tuple(list(map(real_spaces, inner)))
        case "Dict", {"spaces": inner}:
            return spaces.Dict(list(real_spaces(dict(inner)).items()))
    return value
