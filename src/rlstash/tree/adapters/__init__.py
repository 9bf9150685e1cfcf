"""One file per framework, imported when one of its objects is met.

Each file has `adapter_for(cls) -> Adapter | None` (see `rlstash.tree.adapter`). For a new class, the files of the
packages in its MRO are asked in that order, and the first answer is cached. If none answers, the general rules apply.
"""

import importlib
from collections.abc import Iterable
from typing import Any

from rlstash.errors import UnsupportedState
from rlstash.tree.adapter import Adapter

# top-level package: file
FILES = {
    "torch": "torch",
    "jax": "jax",
    "jaxlib": "jax",
    "flax": "jax",
    "equinox": "jax",
    "gymnasium": "gymnasium",
    "mujoco": "mujoco",
    "ale_py": "ale_py",
    "Box2D": "box2d",
    "pettingzoo": "pettingzoo",
    "stable_baselines3": "stable_baselines3",
}
_modules: dict[str, Any] = {}


def module(file: str) -> Any:
    if file not in _modules:
        _modules[file] = importlib.import_module(f"{__name__}.{file}")
    return _modules[file]


def find(cls: type, packages: Iterable[str]) -> Adapter | None:
    for package in packages:
        if package in FILES:
            adapter: Adapter | None = module(FILES[package]).adapter_for(cls)
            if adapter is not None:
                return adapter
    return None


def load_kind(kind: str) -> None:
    """Import the framework that a stored kind such as "torch.Generator" needs. Only those listed here can be named."""
    package = kind.partition(".")[0]
    try:
        if package == "numpy":
            importlib.import_module("numpy.random")
        elif package in ("torch", "jax", "gymnasium"):
            module(package)
    except ImportError as error:
        raise UnsupportedState(f"restoring this needs {package}: install it, or use load() for plain data") from error


def arrays(kind: str) -> Any:
    """The adapter for a framework's arrays."""
    if kind not in ("torch", "jax"):
        raise ValueError(f"unknown kind of array {kind!r}")
    if kind not in _modules:
        load_kind(kind)
    return module(kind).ARRAYS
