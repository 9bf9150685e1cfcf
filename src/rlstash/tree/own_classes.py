"""The classes and functions that a resume may use without `rlstash.register`: the script's, and its libraries'."""

import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

from rlstash.errors import is_users_file
from rlstash.tree import plugins
from rlstash.tree.nodes import class_name, imported, imported_class, short_name
from rlstash.tree.registry import adapter_for, with_subclasses

_NEVER = frozenset({"numpy", "torch", "jax", "jaxlib", *sys.stdlib_module_names}) - {"__main__"}


class OwnClasses:
    """Make it while the script is on the call stack. `classes` are those of the fresh state's objects."""

    def __init__(self, classes: Iterable[type]) -> None:
        self._by_name = {class_name(cls): cls for cls in classes}
        self._packages = {_package(name.partition(":")[0]) for name in self._by_name}
        self._script = _script_modules()
        self._plugins = set(plugins.loaded)

    def lacks_plugin(self, cls: type) -> bool:
        """Say whether the class has a plugin that a resume does not load, since it meets none of its objects."""
        return not self._plugins.issuperset(plugins.serving(cls))

    def has_module(self, module: str) -> bool:
        package = _package(module)
        return package not in _NEVER and (module in self._script or package in self._packages)

    def may_make(self, cls: type) -> bool:
        """Say whether an instance may be made with no `__init__`, and is whole once its stored state is in it."""
        if not self.has_module(str(cls.__module__)) or hasattr(cls, "__del__") or self.lacks_plugin(cls):
            return False
        adapter = adapter_for(cls)
        if adapter.when_registered == "copy":
            return class_name(cls) in self._by_name
        return adapter.when_registered == "new" and adapter.stores_all_of(cls)

    def find(self, name: str) -> type | None:
        """Return the class of a stored name, if its instances may be made. Nothing is imported."""
        if not self.has_module(name.partition(":")[0]):
            return None
        cls = self._by_name.get(name) or imported_class(name)
        if cls is None or class_name(cls) != name:
            cls = _newest_living(name)  # one that a function has defined
        return cls if cls is not None and self.may_make(cls) else None

    def find_function(self, name: str) -> Any:
        return imported(name) if self.has_module(name.partition(":")[0]) else None


def _package(module: str) -> str:
    return module.partition(".")[0]


def _script_modules() -> set[str]:
    """The main module, and those of the user's own files that led to this call."""
    modules = {"__main__"}
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if is_users_file(frame.f_code.co_filename):
            modules.add(str(frame.f_globals.get("__name__")))
        frame = frame.f_back
    return modules


def _newest_living(name: str) -> type | None:
    short = short_name(name)
    living = [cls for cls in with_subclasses([object]) if cls.__name__ == short and class_name(cls) == name]
    return living[-1] if living else None
