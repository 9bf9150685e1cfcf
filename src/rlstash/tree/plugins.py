"""Adapters that other packages ship: entry points that call `rlstash.register`.

One is named after the package whose classes it serves, and is loaded when such a class is met. A class that only a
file names is not met, so whoever looks up a stored name must pass over those that `are_waiting_for`.
"""

import contextvars
import functools
import sys
import threading
from typing import TYPE_CHECKING

from rlstash.errors import UnsupportedState
from rlstash.tree import adapters

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "rlstash.adapters"
_NEVER_SERVED = frozenset({"__main__", "numpy", "rlstash", *sys.stdlib_module_names})

loaded: set["EntryPoint"] = set()
_loading: contextvars.ContextVar[frozenset["EntryPoint"]] = contextvars.ContextVar("loading", default=frozenset())
_lock = threading.RLock()


@functools.cache
def _installed() -> list["EntryPoint"]:
    from importlib.metadata import entry_points  # slow to import, and plain data never needs it

    return list(entry_points(group=GROUP))


def serving(cls: type) -> list["EntryPoint"]:
    """Return those of the class's package, and of its bases' packages."""
    packages = set(adapters.packages(cls)) - _NEVER_SERVED
    if not packages:
        return []
    return [plugin for plugin in _installed() if plugin.name in packages]


def are_waiting_for(cls: type) -> bool:
    return not loaded.issuperset(serving(cls))


def is_loading() -> bool:
    """Say whether the caller is a plugin's code."""
    return bool(_loading.get())


def load_for(cls: type) -> None:
    for plugin in serving(cls):
        with _lock:
            if plugin not in loaded and plugin not in _loading.get():
                _load(plugin)


def _load(plugin: "EntryPoint") -> None:
    token = _loading.set(_loading.get() | {plugin})
    try:
        module_or_function = plugin.load()
        if plugin.attr:
            module_or_function()
    except Exception as error:
        owner = plugin.dist.name if plugin.dist else plugin.module
        raise UnsupportedState(
            f"The adapter that {owner} ships for {plugin.name}'s objects ({plugin.value}) raised {error!r}. "
            f"Upgrade {owner}, or tell its authors."
        ) from error
    finally:
        _loading.reset(token)
    loaded.add(plugin)
