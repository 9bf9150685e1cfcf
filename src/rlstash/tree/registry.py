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
from typing import Any, NamedTuple

import numpy as np

from rlstash.tree import adapters, generators, plugins, releases
from rlstash.tree.adapter import Adapter, slots
from rlstash.tree.array_adapter import NUMPY
from rlstash.tree.elsewhere import Elsewhere
from rlstash.tree.general import Code, DictSubclass, FrozenDataclass, Refuse, Registered, Subclass, methods_of
from rlstash.tree.nodes import MAPS, SCALARS, SEQUENCES, class_name
from rlstash.tree.sharded import BARE, Sharded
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
    "re:Pattern",
    "inspect:Signature",
    "numpy.lib.npyio:NpzFile",
    "functools:_lru_cache_wrapper",
    "operator:itemgetter",
    "operator:attrgetter",
    "operator:methodcaller",
    "typing:_Final",
}
_CYTHON_FUNCTIONS = ("cython_function_or_method", "fused_cython_function")  # each Cython has classes of its own
# Their objects look like plain Python, but stand for something that the operating system holds.
_SYSTEM = {"asyncio", "concurrent", "multiprocessing", "socket", "subprocess", "tempfile", "threading"}
# Their objects report or wait, and hold nothing that training needs.
_SERVICES = {
    "_io",
    "_thread",
    "_queue",
    "io",
    "logging",
    "aim",
    "comet_ml",
    "mlflow",
    "neptune",
    "rich",
    "tqdm",
    "wandb",
}
_SERVICES |= _SYSTEM | {"_csv", "csv", "_socket", "sqlite3", "tensorboard", "matplotlib", "loguru", "unittest"}
_BRING_DATA = {"Future", "ApplyResult", "_ConnectionBase", "BaseProcess", "Popen", "socket", "Queue", "SimpleQueue"}
_BRING_DATA |= {"SynchronizedBase", "SharedMemory", "BaseProxy", "reader", "DictReader"}
_LONGEST_DECIMAL = 1024  # bits
_POINTER = struct.calcsize("P")
_CACHED_CLASSES = 4096  # classes that are made on the fly must not pile up


class _Registration(NamedTuple):
    adapter: Registered | None  # if `get` and `set` were given
    skip: frozenset[str]


_registered: dict[type, _Registration] = {}
_shipped: dict[type, _Registration] = {}  # by plugins. The script's own come first, whichever was made first
_adapters: dict[type, Adapter] = {}
handlers: dict[type, Callable[[Any, Any, str], object]] = {}  # the capture's cache, which a registration also outdates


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

    Example:
        rlstash.register(Actor, skip=["lock"])
        rlstash.register(Clock, get=lambda clock: clock.now, set=Clock.__init__)
    """
    if not isinstance(cls, type):
        raise TypeError(f"register takes a class, not an instance of {type(cls).__name__}")
    if cls in {object, np.ndarray, *SCALARS, *SEQUENCES.values(), *MAPS.values()}:
        raise ValueError(f"{cls.__name__} is plain data and cannot be registered: register the class that holds it")
    if (get is not None or set is not None) and not (callable(get) and callable(set)):
        raise TypeError("register takes both get(obj) and set(obj, state), as functions, or neither")
    adapter = Registered(get, set) if get and set else None
    plugins.load_for(cls)
    table = _shipped if plugins.is_loading() else _registered
    table[cls] = _Registration(adapter, _names(skip))
    _clear_caches()
    return cls


def _names(skip: Iterable[str]) -> frozenset[str]:
    names = frozenset([skip] if isinstance(skip, str) else skip)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"skip takes the names of attributes, not {skip!r}")
    return names


def unregister(cls: type) -> None:
    if _registered.pop(cls, None):
        _clear_caches()


def _clear_caches() -> None:
    _adapters.clear()
    handlers.clear()
    _data_tag.cache_clear()


def is_registered(cls: type) -> bool:
    return bool(_registrations(cls))


def _registrations(cls: type) -> list[_Registration]:
    plugins.load_for(cls)
    return [table[base] for base in cls.__mro__ for table in (_registered, _shipped) if base in table]


def registered_directly() -> list[type]:
    """Return the classes that were given to `register`, latest first."""
    return [*reversed(_registered), *reversed(_shipped)]


def registered_classes() -> list[type]:
    """Return those, and then their subclasses."""
    return [cls for cls in with_subclasses(registered_directly()) if not plugins.are_waiting_for(cls)]


def with_subclasses(classes: Iterable[type]) -> list[type]:
    known = list(classes)
    seen = set(map(id, known))
    for cls in known:  # grows as it goes
        subclasses: list[type] = type.__subclasses__(cls)
        new = [subclass for subclass in subclasses if id(subclass) not in seen]
        seen.update(map(id, new))
        known += new
    return known


@functools.lru_cache(maxsize=_CACHED_CLASSES)
def _is_service(cls: type) -> bool:
    return not _SERVICES.isdisjoint(adapters.packages(cls)) and not _is_users_thread(cls)


is_service: Callable[[type], bool] = _is_service


def holds_no_state(value: object) -> bool:
    """Say whether it is a service through which nothing comes back to training, as it may through a pipe."""
    cls = type(value)
    if not is_service(cls) or any(base.__name__ in _BRING_DATA for base in cls.__mro__):
        return False
    is_a_file = isinstance(value, io.IOBase) and not value.closed and value is not sys.stdin
    return not (is_a_file and value.readable() and not value.writable())  # type: ignore[attr-defined]


def _is_users_thread(cls: type) -> bool:
    """An actor that derives from Thread or Process has attributes of its own, which may be state."""
    return hasattr(cls, "is_alive") and adapters.packages(cls)[0] not in _SERVICES


@functools.lru_cache(maxsize=_CACHED_CLASSES)
def _data_tag(cls: type) -> str | None:
    """Return the tag of the nodes that hold this class's instances, if they are plain data that needs no adapter.

    That of a scalar, which stands for itself, is "".
    """
    name = cls.__name__
    if cls in SCALARS:
        return ""
    if cls in (SEQUENCES.get(name), MAPS.get(name)):
        return name
    if any(registration.adapter for registration in _registrations(cls)):
        return None
    if is_namedtuple(cls):
        return "namedtuple"
    if issubclass(cls, enum.Enum):
        return "enum"
    if issubclass(cls, np.generic):
        return "scalar"
    return "value" if value_kind(cls) else None


data_tag: Callable[[type], str | None] = _data_tag


def key_label(key: object) -> object:
    """Return a dict's key as it shows in a path."""
    if type(key) is int and key.bit_length() > _LONGEST_DECIMAL:
        return hex(key)  # Python refuses to print huge integers in decimal
    return key if data_tag(type(key)) is not None else f"<{type(key).__name__}>"


def is_namedtuple(cls: type) -> bool:
    return issubclass(cls, tuple) and isinstance(getattr(cls, "_fields", None), tuple) and hasattr(cls, "_make")


def is_record_class(cls: type) -> bool:
    """Say whether its instances are their attributes and no more."""
    if data_tag(cls) is not None or hasattr(cls, "__rlstash_reference__") or is_service(cls):
        return False
    return type(adapter_for(cls)) in (Adapter, FrozenDataclass)


def adapter_for(cls: type) -> Adapter:
    adapter = _adapters.get(cls)
    if adapter is None:
        adapter = _choose(cls)
        if len(_adapters) > _CACHED_CLASSES:
            _clear_caches()
        _adapters[cls] = adapter
    return adapter


def _choose(cls: type) -> Adapter:
    registrations = _registrations(cls)
    given = [registration.adapter for registration in registrations if registration.adapter]
    adapter = given[0] if given else built_in_adapter(cls)
    if not registrations or isinstance(adapter, Refuse):
        return adapter
    adapter = copy.copy(adapter)
    for registration in registrations:
        adapter.skip |= registration.skip
    if adapter.when_registered == "new":
        adapter.rebuilds = True
    return adapter


@releases.explained()
def built_in_adapter(cls: type) -> Adapter:
    """Return the adapter that a class has unless it is registered."""
    if hasattr(cls, "__rlstash_reference__"):
        return Adapter()
    if adapter := generators.adapter_for(cls) or adapters.find(cls):
        return adapter
    if _is_code(cls) or cls is Elsewhere:
        return Code()
    if cls in (np.ndarray, np.memmap, np.recarray, np.matrix):
        return NUMPY
    if cls is Sharded:
        return BARE
    return methods_of(cls) or _claimed_by_framework(cls) or _by_attributes(cls)


def _is_code(cls: type) -> bool:
    if cls.__name__ in _CYTHON_FUNCTIONS or issubclass(cls, _CODE):
        return True
    return not _CODE_NAMES.isdisjoint(map(class_name, cls.__mro__))


def _claimed_by_framework(cls: type) -> Adapter | None:
    for framework in adapters.frameworks():
        if adapter := framework.adapter_for(cls):
            return adapter
    return None


def _by_attributes(cls: type) -> Adapter:
    base = next((base for base in Subclass.BASES if issubclass(cls, base)), object)
    if has_native_state(cls, base) or issubclass(cls, io.IOBase) or not _SYSTEM.isdisjoint(adapters.packages(cls)):
        return Refuse(why_out_of_sight(cls))
    if issubclass(base, dict):
        return DictSubclass(base)
    if base is not object:
        return Subclass(base)
    return FrozenDataclass() if is_frozen_dataclass(cls) else Adapter()


def why_out_of_sight(cls: type) -> str:
    module, _, name = class_name(cls).partition(":")
    what = f"a {module}.{name} keeps its state out of Python's sight"
    if is_service(cls):
        return f"{what}. Take it out of the state"
    if module in ("builtins", "itertools") and hasattr(cls, "__next__"):
        return f"{what}. Keep its position as a number in the state, and make the iterator from that after the resume"
    return f"{what}. Say how to save it with rlstash.register({cls.__name__}, get=..., set=...)"


def is_frozen_dataclass(cls: type) -> bool:
    if adapters.is_a(cls, "equinox", "Module"):  # newer releases freeze it in a way of their own
        return True
    return dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen  # type: ignore[attr-defined]


def has_native_state(cls: type, base: type = object) -> bool:
    """Say whether instances are larger than their slots explain."""
    is_c_namedtuple = hasattr(cls, "n_sequence_fields")
    if issubclass(cls, types.SimpleNamespace) or is_c_namedtuple:
        return base is tuple
    explained = base.__basicsize__ + _added_pointers(cls, base) * _POINTER
    return cls.__basicsize__ > explained or cls.__itemsize__ > base.__itemsize__


def _added_pointers(cls: type, base: type) -> int:
    pointers = len(slots(cls))
    if cls.__weakrefoffset__ > 0 and not base.__weakrefoffset__:
        pointers += 1
    adds_dict = cls.__dictoffset__ and not base.__dictoffset__
    if adds_dict and (cls.__dictoffset__ > 0 or base.__itemsize__ > 0):  # else Python keeps it before the object
        pointers += 1
    return pointers
