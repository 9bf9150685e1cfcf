"""TorchRL keeps its counters in shared memory, even in one process. They are stored as their values."""

from multiprocessing.sharedctypes import Synchronized
from typing import Any


def as_values(parts: dict[str, Any]) -> dict[str, Any]:
    return {name: part.value if isinstance(part, Synchronized) else part for name, part in parts.items()}


def put_back(own: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Give the counters among `own` their stored values, and return the other stored parts."""
    others = {}
    for name, value in stored.items():
        if isinstance(own.get(name), Synchronized):
            own[name].value = value
        else:
            others[name] = value
    return others
