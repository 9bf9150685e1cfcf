"""What a checkpoint records beside the state, and the warnings when a resume finds it changed."""

import dataclasses
import os
import platform
import reprlib
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from rlstash import tree
from rlstash.compare import differences
from rlstash.errors import UnsupportedState
from rlstash.tree.memory import fill_from, to_bytes

_LIBRARIES = (
    *("numpy", "torch", "jax", "jaxlib", "flax", "optax", "equinox", "stable_baselines3"),
    *("gymnasium", "ale_py", "mujoco", "Box2D", "pettingzoo"),
)
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def versions() -> dict[str, str]:
    """Return the facts that bit-for-bit arithmetic depends on. It imports and starts nothing."""
    facts, modules = dict(_machine()), sys.modules
    for name in _LIBRARIES:
        if name in modules and (version := getattr(modules[name], "__version__", None)):
            facts[name] = str(version)
    if (torch := modules.get("torch")) is not None:
        facts["torch threads"] = str(torch.get_num_threads())
        if torch.cuda.is_initialized():
            facts["torch device"] = torch.cuda.get_device_name()
        else:
            facts["torch device"] = "cpu"
    if getattr(modules.get("jax._src.xla_bridge"), "_backends", None):
        devices = modules["jax"].devices()
        facts["jax devices"] = f"{len(devices)} x {devices[0].device_kind}"
    return facts


@cache
def _machine() -> dict[str, str]:
    processor = platform.machine()
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        processor = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), processor)
    threads = {name: os.environ.get(name, "unset") for name in _THREAD_VARIABLES}
    return {"python": platform.python_version(), "processor": processor, **threads}


def version_changes(stored: Mapping[str, str]) -> str:
    now = versions()
    changed = [name for name in stored if now.get(name, stored[name]) != stored[name]]
    return "; ".join(f"{name} was {stored[name]!r}, is {now[name]!r}" for name in changed)


def capture_config(config: Any) -> tree.Snapshot:
    """Return `config` as a snapshot of a dict, which later changes to it do not reach."""
    is_dataclass = dataclasses.is_dataclass(config) and not isinstance(config, type)
    if not is_dataclass and not isinstance(config, Mapping | Namespace | SimpleNamespace):
        raise TypeError(f"config must be a mapping, a Namespace or a dataclass, not {type(config).__name__}.")
    try:
        snapshot = tree.capture(_settings(vars(config) if isinstance(config, Namespace | SimpleNamespace) else config))
    except UnsupportedState as error:
        raise UnsupportedState(f"In the config, {error}") from None
    except RecursionError:
        raise UnsupportedState(
            "The config contains itself. Give plain settings, and keep the rest in the state."
        ) from None
    blobs = [tree.Blob(f"(config)/{path}", np.frombuffer(to_bytes(data), np.uint8)) for path, data, _ in snapshot.blobs]
    return tree.Snapshot(snapshot.structure, blobs)


def config_changes(stored: Mapping[str, Any], now: tree.Snapshot) -> str:
    changes = differences(stored, tree.load(now.structure, fill_from([blob.data for blob in now.blobs])))
    return "; ".join(f"{path!r} was {reprlib.repr(old)}, is {reprlib.repr(new)}" for path, old, new in changes)


def _settings(value: Any) -> Any:
    """Turn the containers of configuration libraries into dicts and lists."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: _settings(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if type(value).__module__.startswith("gym"):  # some spaces are mappings or sequences
        return value
    if isinstance(value, Mapping):
        return {name: _settings(item) for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | tuple | range | bytearray):
        return [_settings(item) for item in value]
    return value
