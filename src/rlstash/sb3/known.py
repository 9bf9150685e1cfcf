"""The code that a stored name may pick: the policies, extractors and activations of a fixed list of modules."""

import importlib
from types import ModuleType
from typing import Any

import torch
from stable_baselines3.common import policies, torch_layers

from rlstash.errors import UnsupportedState
from rlstash.tree import registry

_FORMER_NAMES = {"PPOPolicy": "ActorCriticPolicy"}
_POLICY_MODULES = frozenset(
    [f"stable_baselines3.{part}.policies" for part in ("dqn", "sac", "td3")]
    + [f"sb3_contrib.{part}.policies" for part in ("ars", "common.maskable", "common.recurrent")]
    + [f"sb3_contrib.{part}.policies" for part in ("crossq", "qrdqn", "tqc")]
    + [f"sbx.{part}.policies" for part in ("common", "crossq", "dqn", "ppo", "sac", "td3", "tqc")]
    + ["sbx.common.jax_layers"]
)
_DISTRIBUTIONS = {"sb3_contrib": "sb3-contrib", "sbx": "sbx-rl", "jax": "jax"}


def find(name: str) -> Any:
    """Return the known or registered class or function that has this full name, or None."""
    return _known(name) or _registered(name)


def short_name(name: str) -> str:
    _, _, short = name.rpartition(".")
    return short


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _known(name: str) -> Any:
    module, _, short = name.rpartition(".")
    package, _, _ = module.partition(".")
    if module in _POLICY_MODULES:
        return _network_class(_imported(module), short)
    if package == "stable_baselines3":  # these have moved between its modules
        return _network_class(policies, _FORMER_NAMES.get(short, short)) or _network_class(torch_layers, short)
    if package == "torch":
        return torch.nn.Identity if short == "Identity" else _network_class(torch.nn.modules.activation, short)
    if package == "jax":
        function = vars(_imported("jax.nn")).get(short)
        return function if callable(function) and not short.startswith("_") else None
    return None


def _network_class(module: ModuleType, name: str) -> type | None:
    """Return it only if it derives from torch's or flax's `Module`."""
    cls = vars(module).get(name)
    if isinstance(cls, type) and any(base.__name__ == "Module" for base in cls.__mro__):
        return cls
    return None


def _imported(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package, _, _ = module.partition(".")
        raise UnsupportedState(
            f"its policy needs {module}, whose import raised {error!r}. "
            f"Run `pip install --upgrade {_DISTRIBUTIONS.get(package, package)}`."
        ) from error


def _registered(name: str) -> type | None:
    allowed = [cls for cls in registry.registered_directly() if issubclass(cls, torch.nn.Module)]
    exact = [cls for cls in allowed if full_name(cls) == name]
    moved = [cls for cls in allowed if cls.__name__ == short_name(name)]  # as a script's class may have
    found = exact or moved
    return found[0] if found else None
