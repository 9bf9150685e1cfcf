"""`load_policy`: build a model from the stored settings, then load its weights."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlstash import sources
from rlstash.checkpoint import Config, reader_of
from rlstash.weights.load import load_weights

_SPACES = {"observation_space": "ob_space", "action_space": "ac_space"}
_WHOLE_CONFIG = ("config", "cfg", "args")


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

    Args:
        source: whatever `rlstash.open` takes.
        build: a class or a function that makes the policy.
        env: gives `observation_space` (or `ob_space`) and `action_space` (or `ac_space`), in place of stored ones.
        device: where the policy goes. A torch module is also put in eval mode.
        overrides: arguments for `build`, which beat all others.
        options: for `load_weights`.
    """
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
    checkpoint = sources.open(source)
    signature = inspect.signature(build)
    arguments = _arguments(signature, checkpoint.config, env, device, overrides or {})
    if isinstance(build, functools.partial):  # what the caller has bound beats what is stored
        arguments = arguments | build.keywords | dict(overrides or {})
    only = [name for name, each in signature.parameters.items() if each.kind is each.POSITIONAL_ONLY]
    positional = [arguments.pop(name) for name in only if name in arguments]
    try:
        signature.bind(*positional, **arguments)
    except TypeError as error:
        raise TypeError(
            f"Cannot call {getattr(build, '__name__', 'build')} with the config of {reader_of(checkpoint).where}: "
            f"{error}. Pass env= or overrides=. The config has: {', '.join(map(repr, checkpoint.config)) or 'nothing'}."
        ) from None
    policy = build(*positional, **arguments)
    return _for_playing(load_weights(policy, checkpoint, **options).target, device)


def _arguments(
    signature: inspect.Signature, config: Config, env: Any, device: Any, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    parameters = signature.parameters.values()
    named = {each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    known = {key: real_spaces(value) for key, value in config.items() if isinstance(key, str)}
    for long, short in _SPACES.items():
        spellings = [name for name in (long, short) if name in known or name in named] or [long]
        stored = known.get(long, known.get(short))
        space = stored if env is None else getattr(env, f"single_{long}", getattr(env, long, stored))
        if space is not None:
            known.update(dict.fromkeys(spellings, space))
    if device is not None and ("device" in known or "device" in named):
        known["device"] = device
    arguments = {key: value for key, value in known.items() if takes_any or key in named}
    required = [name for name, each in named.items() if each.default is each.empty]
    if env is not None:  # in place of a stored name such as "CartPole-v1"
        arguments.update({name: env for name in ("env", "envs") if name in required})
    for name in _WHOLE_CONFIG:
        if name in required and name not in arguments:
            arguments[name] = Config({**known, **overrides})
            overrides = {key: value for key, value in overrides.items() if key in named}
    return {**arguments, **overrides}


def _for_playing(policy: Any, device: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch and isinstance(policy, torch.nn.Module):
        policy.to(device).eval()
        return policy
    if device is not None and callable(getattr(policy, "to", None)):
        policy = moved if (moved := policy.to(device)) is not None else policy
    elif device is not None and (jax := sys.modules.get("jax")):
        if isinstance(device, str):
            platform, _, index = device.partition(":")
            device = jax.devices(platform)[int(index or 0)]
        policy = jax.tree.map(lambda x: jax.device_put(x, device) if isinstance(x, jax.Array) else x, policy)
    if callable(getattr(policy, "eval", None)) and not any(
        each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
        for each in inspect.signature(policy.eval).parameters.values()
    ):
        policy.eval()
    return policy


def real_spaces(value: Any) -> Any:
    """Turn a placeholder for a Gym or Gymnasium space into Gymnasium's own, if that is installed."""
    name = value.get("__type__") if isinstance(value, dict) else None
    if not isinstance(name, str) or not name.startswith(("gym.spaces.", "gymnasium.spaces.")):
        if type(value) is dict:
            return {key: real_spaces(item) for key, item in value.items()}
        return type(value)(map(real_spaces, value)) if type(value) in (list, tuple) else value
    try:
        spaces = importlib.import_module("gymnasium.spaces")
    except ImportError:
        return value
    match name.rpartition(".")[2], value:
        case "Box", {"low": low, "high": high}:
            dtype = np.dtype(value.get("dtype") or np.asarray(low).dtype)
            return spaces.Box(np.asarray(low, dtype), np.asarray(high, dtype), dtype=dtype)
        case "Discrete", {"n": n}:
            return spaces.Discrete(int(n), start=int(value.get("start", 0)))
        case "MultiDiscrete", {"nvec": nvec}:
            return spaces.MultiDiscrete(nvec, dtype=value.get("dtype") or np.int64, start=value.get("start"))
        case "MultiBinary", {"n": n}:
            return spaces.MultiBinary(np.asarray(n).tolist())
        case "Tuple", {"spaces": inner}:
            return spaces.Tuple([real_spaces(each) for each in inner])
        case "Dict", {"spaces": inner}:
            return spaces.Dict([(key, real_spaces(each)) for key, each in inner.items()])
    return value
