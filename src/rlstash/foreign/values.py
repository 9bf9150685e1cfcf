"""What readers put in their data beside plain values: placeholders, and arrays that are not read yet."""

import math
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

from rlstash.foreign.files import File

TYPE = "__type__"


class Placeholder(dict[Any, Any]):
    """Stands for an object, class or function that a pickle names: a dict of its fields, which are attributes too.

    The entry `"__type__"` is the full name of the class or function, and constructor arguments are entries 0, 1 and so
    on. A subclass of dict has just its own entries, and a torch module those of its `state_dict`; their other fields
    and their `__type__` are attributes only.
    """

    __slots__ = ("_attributes",)

    def __init__(self, entries: Any = ()) -> None:
        super().__init__(entries)
        self._attributes: dict[Any, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if name != "_attributes" and (name == TYPE or not name.startswith("__")):
            for fields in (self, getattr(self, "_attributes", {})):
                for key in (name, f"_{name}"):  # a property cannot run, but `shape` is kept in `_shape`
                    if key in fields:
                        return fields[key]
        raise AttributeError(f"This placeholder for {self.get(TYPE, 'an object')} has no field {name!r}.")


def type_name(value: object) -> str:
    """Return the name of what a placeholder stands for, or "" for any other value."""
    name = getattr(value, TYPE, "") if isinstance(value, Placeholder) else ""
    return name if isinstance(name, str) else ""


@dataclass(eq=False)
class Lazy:
    """An array that is still in its file. `read` gets the arrays of `needs`, and returns one that is its own."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    read: Callable[..., Any]
    needs: tuple["Lazy", ...] = ()


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | Lazy)


def checked_shape(sizes: Iterable[Any]) -> tuple[int, ...]:
    shape = tuple(sizes)
    if len(shape) > 32 or not all(isinstance(size, int | np.integer) and 0 <= size < 1 << 62 for size in shape):
        raise ValueError("an array has an impossible shape")
    if math.prod(int(size) or 1 for size in shape) >= 1 << 56:
        raise ValueError(f"an array has the impossible shape {shape}")
    return tuple(map(int, shape))


def named_dtype(name: str) -> np.dtype[Any]:
    """Return a numeric dtype by its NumPy name, such as `float32` or `bfloat16`."""
    if not name.isidentifier():
        raise ValueError(f"{name!r} is not the name of a dtype")
    extended = name.startswith(("bfloat", "float", "int", "uint")) and vars(ml_dtypes).get(name)
    dtype: np.dtype[Any] = np.dtype(extended or name)
    if dtype.hasobject or not dtype.itemsize:
        raise ValueError(f"{name!r} is not a numeric dtype")
    return dtype


def view_bytes(raw: Any, dtype: np.dtype[Any], shape: tuple[int, ...], fortran: bool = False) -> np.ndarray:
    if dtype.hasobject or dtype.subdtype:  # bytes must never be taken for pointers
        raise ValueError(f"raw bytes cannot hold the dtype {dtype}")
    if len(raw) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{len(raw):,} bytes do not make a {dtype} array of shape {shape}")
    return np.ndarray(shape, dtype, raw, order="F" if fortran else "C")


def lazy_range(file: File, start: int, dtype: np.dtype[Any], shape: tuple[int, ...], fortran: bool = False) -> Lazy:
    size = math.prod(shape) * dtype.itemsize
    file.expect(start + size, f"an array of shape {shape}")
    file.budget.spend(size or math.prod(shape))
    return Lazy(dtype, shape, lambda: view_bytes(file.read_range(start, size), dtype, shape, fortran))


def owned(data: Any, read: bool = True, plain: bool = False) -> Any:
    """Copy data, keeping what is shared. Without `read`, arrays are stand-ins that take no memory.

    With `plain`, a placeholder is an ordinary dict of its fields.
    """
    done: dict[int, Any] = {}

    def copy(value: Any) -> Any:
        if value is None or isinstance(value, str | int | float | bytes):
            return value
        if (key := id(value)) in done:
            return done[key]
        result: Any = value
        if isinstance(value, Lazy) and read:
            result = value.read(*map(copy, value.needs))
        elif isinstance(value, Lazy):
            result = np.broadcast_to(np.zeros((), value.dtype), value.shape)
        elif isinstance(value, np.ndarray) and (value.dtype == object or (value.dtype.hasobject and not read)):
            result = done[key] = np.empty(value.shape, object)
            for index, item in np.ndenumerate(value):
                result[index] = copy(item) if value.dtype == object else None
        elif isinstance(value, np.ndarray | np.void):
            result = value.copy("K") if read else value
        elif isinstance(value, dict):
            kind = dict if isinstance(value, Placeholder) and (plain or not read) else type(value)
            result = done[key] = defaultdict(value.default_factory) if kind is defaultdict else kind()  # type: ignore[attr-defined]
            for name, item in value.items():
                result[name] = copy(item)
            if plain and kind is not type(value):
                result.pop(TYPE, None)
            if isinstance(result, Placeholder):
                result._attributes = copy(value._attributes)  # type: ignore[attr-defined]
        elif type(value) in (Namespace, SimpleNamespace):
            result = done[key] = type(value)()
            vars(result).update(copy(vars(value)))
        elif type(value) in (list, deque):
            result = done[key] = deque(maxlen=value.maxlen) if type(value) is deque else []
            result.extend(map(copy, value))
        elif type(value) is tuple:
            result = tuple(map(copy, value))
        elif type(value) in (set, bytearray):
            result = value.copy()
        return done.setdefault(key, result)

    return copy(data)
