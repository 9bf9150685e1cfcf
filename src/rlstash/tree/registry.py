"""Which adapter serves a class."""

import copy
import dataclasses
import enum
import functools
import io
import struct
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rlstash.tree import adapters, generators
from rlstash.tree.adapter import Adapter, Code, Frozen, Methods, Refuse, Subclass, methods_of, slots
from rlstash.tree.memory import NUMPY
from rlstash.tree.nodes import MAPS, SCALARS, SEQUENCES, class_name, imported_class, short_name
from rlstash.tree.values import value_kind

_CODE = (
    type,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodType,
    types.ModuleType,
    types.MethodWrapperType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.GenericAlias,
    types.UnionType,
    functools.partial,
    property,
    np.ufunc,
    np.vectorize,
    type(np.sum),
    weakref.ref,
    *weakref.ProxyTypes,
)
_CODE_NAMES = {
    "logging:Logger",
    "logging:LoggerAdapter",
    "torch.utils.tensorboard.writer:SummaryWriter",
    "tensorboardX.writer:SummaryWriter",
    "re:Pattern",
    "functools:_lru_cache_wrapper",
    "operator:itemgetter",
    "operator:attrgetter",
    "operator:methodcaller",
    "typing:_Final",
    "numba.core.dispatcher:Dispatcher",
}
# Their objects look like plain Python, but stand for something that the operating system holds.
_SYSTEM = {"asyncio", "concurrent", "multiprocessing", "socket", "subprocess", "tempfile", "threading"}
_POINTER = struct.calcsize("P")

_registered: dict[type, tuple[Methods | None, frozenset[str]]] = {}
_cache: dict[type, Adapter] = {}
handlers: dict[type, Any] = {}  # the capture's own cache, which a registration also outdates


def register(
    cls: type,
    *,
    get: Callable[[Any], Any] | None = None,
    set: Callable[[Any, Any], Any] | None = None,
    skip: Iterable[str] = (),
) -> type:
    """Say how to save a class and its subclasses, and allow a restore to rebuild instances that the target lacks.

    `get(obj)` returns the state and `set(obj, state)` puts it back, or returns a new instance to take the place
    of `obj`. Without them the usual rules apply, less the attributes named in `skip`. A rebuilt instance comes from
    `__new__`: its `__init__` does not run. Returns `cls`.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register takes a class, not an instance of {type(cls).__name__}")
    if cls in {object, np.ndarray, *SCALARS, *SEQUENCES.values(), *MAPS.values()}:
        raise ValueError(f"{cls.__name__} is plain data and cannot be registered: register the class that holds it")
    if (get is not None or set is not None) and not (callable(get) and callable(set)):
        raise TypeError("register takes both get(obj) and set(obj, state), as functions, or neither")
    names = frozenset([skip] if isinstance(skip, str) else skip)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"skip takes the names of attributes, not {skip!r}")
    _registered[cls] = (Methods("registered", get, set) if get and set else None, names)
    _cache.clear()
    handlers.clear()
    data_tag.cache_clear()
    return cls


def is_registered(cls: type) -> bool:
    return any(base in _registered for base in cls.__mro__)


def adapter_for(cls: type) -> Adapter:
    adapter = _cache.get(cls)
    if adapter is None:
        entries = [_registered[base] for base in cls.__mro__ if base in _registered]
        adapter = next((own for own, _ in entries if own), None) or _built_in(cls)
        if entries and not isinstance(adapter, Refuse):
            adapter = copy.copy(adapter)
            adapter.skip = adapter.skip.union(*(skip for _, skip in entries))
            adapter.rebuilds = adapter.rebuilds or adapter.kind not in ("torch.Module", "torch.Optimizer")
        if len(_cache) > 4096:  # classes that are made on the fly must not pile up
            _cache.clear()
            handlers.clear()
        _cache[cls] = adapter
    return adapter


def _data_tag(cls: Any) -> str | None:
    """The tag of the nodes that hold this class's instances, if they are plain data that needs no adapter."""
    name = cls.__name__
    if cls in SCALARS:
        return ""
    if SEQUENCES.get(name) is cls or MAPS.get(name) is cls:
        return str(name)
    if any(_registered[base][0] for base in cls.__mro__ if base in _registered):
        return None
    if issubclass(cls, tuple) and isinstance(getattr(cls, "_fields", None), tuple) and hasattr(cls, "_make"):
        return "namedtuple"
    if issubclass(cls, enum.Enum):
        return "enum"
    if issubclass(cls, np.generic):
        return "scalar"
    return "value" if value_kind(cls) else None


data_tag: Any = functools.lru_cache(maxsize=4096)(_data_tag)


def registered_classes() -> list[type]:
    """The registered classes, latest first, and then their subclasses."""
    known = list(reversed(_registered))
    for cls in known:  # grows as it goes
        known += type.__subclasses__(cls)
    return known


def find_class(name: str) -> type | None:
    """A class that is registered or imported already. The caller must check what it is."""
    known = list(reversed(_registered))
    for cls in known:  # grows as it goes
        if class_name(cls) == name:
            return cls
        known += type.__subclasses__(cls)
    moved = {class_name(cls): cls for cls in reversed(known) if cls.__name__ == short_name(name)}
    return imported_class(name) or (next(iter(moved.values())) if len(moved) == 1 else None)


def living_classes(base: type, name: str) -> list[type]:
    """The subclasses of `base` with this name, oldest first. No module need hold them under that name."""
    known = [base]
    for cls in known:  # grows as it goes
        known += type.__subclasses__(cls)
    return [cls for cls in dict.fromkeys(known) if class_name(cls) == name]


def _built_in(cls: type) -> Adapter:
    if hasattr(cls, "__rlstash_reference__"):
        return Adapter()
    packages = list(dict.fromkeys(str(base.__module__).partition(".")[0] for base in cls.__mro__))
    adapter = generators.adapter_for(cls) or adapters.find(cls, packages)
    if adapter:
        return adapter
    compiled = cls.__name__ in ("cython_function_or_method", "fused_cython_function")  # each Cython has its own
    if compiled or issubclass(cls, _CODE) or not _CODE_NAMES.isdisjoint(map(class_name, cls.__mro__)):
        return Code()
    if cls in (np.ndarray, np.memmap, np.recarray, np.matrix):
        return NUMPY
    adapter = methods_of(cls) or (adapters.find(cls, ["jax"]) if "jax" in sys.modules else None)
    if adapter:
        return adapter
    base = next((base for base in Subclass.BASES if issubclass(cls, base)), object)
    if _has_native_state(cls, base) or issubclass(cls, io.IOBase) or not _SYSTEM.isdisjoint(packages):
        return Refuse(
            f"a {cls.__module__}.{cls.__qualname__} keeps its state out of Python's sight. Take it out of the state, "
            f"or say how to save it with rlstash.register({cls.__name__}, get=..., set=...)"
        )
    if base is not object:
        return Subclass(base)
    frozen = dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen  # type: ignore[attr-defined]
    return Frozen() if frozen else Adapter()


def _has_native_state(cls: Any, base: Any) -> bool:
    """Whether instances are larger than their slots explain."""
    pointers = len(slots(cls))
    pointers += cls.__weakrefoffset__ > 0 and not base.__weakrefoffset__
    pointers += (
        bool(cls.__dictoffset__) and not base.__dictoffset__ and (cls.__dictoffset__ > 0 or base.__itemsize__ > 0)
    )
    if issubclass(cls, types.SimpleNamespace) or hasattr(cls, "n_sequence_fields"):  # the latter: C's named tuples
        return base is tuple
    return bool(cls.__basicsize__ > base.__basicsize__ + pointers * _POINTER or cls.__itemsize__ > base.__itemsize__)
