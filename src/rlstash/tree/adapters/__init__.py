"""One file for each framework, named as its top-level package is. Nothing lists the files: they are found by name.

Each has `adapter_for(cls) -> Adapter | None` (see `tree/adapter.py`). For a new class, the files of the packages in its
MRO are asked in that order, and the first answer is cached. If none answers, the general rules apply. A file may also
have a `FRAMEWORK`, for what belongs to none of its classes.
"""

import contextlib
import functools
import importlib
import pkgutil
import sys
from types import ModuleType

from rlstash.errors import InexactWarning, UnsupportedState, warn
from rlstash.tree import releases
from rlstash.tree.adapter import BY_KIND, Adapter, Framework
from rlstash.tree.array_adapter import NUMPY, ArrayAdapter

_WITH_GLOBAL_GENERATORS = {"torch"}


@functools.cache
def _files() -> tuple[str, ...]:
    return tuple(file.name for file in pkgutil.iter_modules(__path__))


@functools.cache
def _module(file: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{file}")


def has_file(package: str) -> bool:
    return package in _files()


def packages(cls: type) -> list[str]:
    """Return the top-level packages of a class and its bases, nearest first."""
    names = [str(getattr(base, "__module__", "")).partition(".")[0] for base in cls.__mro__]  # SWIG's have none
    return list(dict.fromkeys(names))


def is_a(cls: type, package: str, *names: str) -> bool:
    """Say whether it derives from a package's class of such a name, without importing the module that has it."""
    return any(base.__name__ in names and packages(base)[0] == package for base in cls.__mro__)


def frameworks() -> list[Framework]:
    """Return the frameworks that this process has imported."""
    found = []
    for file in _files():
        if sys.modules.get(file) is None:
            continue
        try:
            framework = vars(_module(file)).get("FRAMEWORK")
        except (ImportError, AttributeError) as error:
            if file in _WITH_GLOBAL_GENERATORS:
                warn(f"{releases.lacks(file, str(error))} Its global generators are not saved.", InexactWarning)
            continue  # otherwise a release that its file does not support matters only once one of its objects is met
        if framework is not None:
            found.append(framework)
    return found


def find(cls: type) -> Adapter | None:
    for package in packages(cls):
        if adapter := _ask(package, cls):
            return adapter
    return next((framework.adapter_for(cls) for framework in frameworks() if framework.owns(cls)), None)


def _ask(package: str, cls: type) -> Adapter | None:
    if package in _files():
        return _checked(_module(package).adapter_for(cls), package)
    for framework in frameworks():
        if package in framework.related_packages:
            return framework.adapter_for(cls)
    return None


def _checked(adapter: object, file: str) -> Adapter | None:
    if adapter is not None and not isinstance(adapter, Adapter):
        raise TypeError(f"adapter_for in {file}.py must return an instance of Adapter or None, not {adapter!r}.")
    if isinstance(adapter, ArrayAdapter) and adapter.kind.partition(".")[0] != file:  # no restore would find it
        raise TypeError(f"The kind of {type(adapter).__name__} must be {file!r} or start with '{file}.'.")
    return adapter


def load_kind(kind: str) -> None:
    """Import what a stored kind such as "torch.Generator" needs. Only a package that has a file here can be named."""
    package = kind.partition(".")[0]
    try:
        if package == NUMPY.kind:
            importlib.import_module("numpy.random")
        elif package in _files():
            _module(package)
    except ImportError as error:
        raise UnsupportedState(f"restoring this needs {package}: install it, or use load() for plain data") from error


def for_kind(kind: str) -> type[Adapter]:
    """Return the class of adapters that declares a stored kind, or else the base class."""
    if kind not in BY_KIND:
        with contextlib.suppress(UnsupportedState):
            load_kind(kind)
    return BY_KIND.get(kind, Adapter)


@functools.cache
def array_adapter_for_kind(kind: str) -> ArrayAdapter:
    load_kind(kind)
    cls = for_kind(kind)
    if not issubclass(cls, ArrayAdapter):
        raise ValueError(f"unknown kind of array {kind!r}")
    return cls()
