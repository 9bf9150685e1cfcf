"""The library versions, thread counts and devices that bit-for-bit arithmetic depends on. Each save records them."""

import os
import platform
import sys
from contextlib import suppress
from functools import cache

from rlstash.errors import InexactWarning, warn
from rlstash.store.stored import StoredCheckpoint

_LIBRARIES = (
    *("numpy", "torch", "jax", "jaxlib", "flax", "optax", "equinox", "stable_baselines3"),
    *("gymnasium", "ale_py", "mujoco", "Box2D", "pettingzoo", "minigrid", "envpool", "pyspiel"),
    *("sb3_contrib", "sbx", "torchrl", "tensordict", "tianshou", "skrl"),
    *("transformers", "trl", "peft", "accelerate", "datasets", "torchdata"),
)
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def current() -> dict[str, str]:
    """Return those of this process. It imports no library and starts no device."""
    facts = dict(_machine())
    modules = sys.modules
    for name in _LIBRARIES:
        if name in modules and (version := getattr(modules[name], "__version__", None)):
            facts[name] = str(version)
    torch = modules.get("torch")
    if torch is not None:
        facts["torch threads"] = str(torch.get_num_threads())
        facts["torch device"] = torch.cuda.get_device_name() if torch.cuda.is_initialized() else "cpu"
    jax_has_started = getattr(modules.get("jax._src.xla_bridge"), "_backends", None)
    if jax_has_started:
        devices = modules["jax"].devices()
        facts["jax devices"] = f"{len(devices)} x {devices[0].device_kind}"
    return facts


def warn_of_changes(checkpoint: StoredCheckpoint) -> None:
    now = current()
    changes = []
    for name, stored in checkpoint.body.versions.items():
        if name in now and now[name] != stored:
            changes.append(f"{name} was {stored!r}, is {now[name]!r}")
    if changes:
        warn(
            f"{checkpoint.where} was saved under other conditions, so the run may not go on bit for bit: "
            f"{'; '.join(changes)}.",
            InexactWarning,
        )


@cache
def _machine() -> dict[str, str]:
    threads = {name: os.environ.get(name, "unset") for name in _THREAD_VARIABLES}
    return {"python": platform.python_version(), "processor": _processor(), **threads}


def _processor() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            label, _, value = line.partition(":")
            if label.startswith("model name"):
                return value.strip()
    return platform.machine()
