"""What readers put in their data beside plain values: placeholders, and arrays that are not read yet."""

import math
import re
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timezone
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

from rlstash.foreign.files import InputFile
from rlstash.foreign.limits import NotRead, OverLimit

TYPE = "__type__"
_MAX_AXES = 32
_MAX_LENGTH = 1 << 62  # of one axis
_MAX_ITEMS = 1 << 56
_NUMBERS = re.compile(r"(b?float|q?u?int|b?complex|bits)[0-9]{1,3}([_x]\w{1,20})?")  # the names of numeric dtypes
_IMMUTABLE = (str, int, float, bytes)


class Placeholder(dict[Any, Any]):
    """Stands for an object, class or function that a pickle names: a dict of its fields, which are attributes too.

    The entry `"__type__"` is the full name of the class or function, and constructor arguments are entries 0, 1 and so
    on. A subclass of dict has just its own entries, and a torch module those of its `state_dict`; their other fields
    and their `__type__` are attributes only.
    """

    __slots__ = ("_attributes",)  # a public name would hide a field of that name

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


def attributes_of(placeholder: Placeholder) -> dict[Any, Any]:
    """Return the dict of the fields that are attributes only."""
    return placeholder._attributes


def type_name(value: object) -> str:
    """Return the name of what a placeholder stands for, or "" for any other value."""
    name = getattr(value, TYPE, "") if isinstance(value, Placeholder) else ""
    return name if isinstance(name, str) else ""


def short_name(full_name: str) -> str:
    """Return a class's name without its module."""
    _, _, name = full_name.rpartition(".")
    return name


def is_state_dict(value: object) -> bool:
    """Say whether this stands for a torch module or a subclass of dict, and so has only that one's own entries."""
    return isinstance(value, Placeholder) and TYPE not in value


@dataclass(eq=False)
class Lazy:
    """An array that is still in its file. `read` gets the arrays of `needs`, and returns one that is its own."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    read: Callable[..., Any]
    needs: tuple["Lazy", ...] = ()


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | Lazy)


def holds_arrays(data: Any) -> bool:
    todo = [data]
    seen = set()
    while todo:
        value = todo.pop()
        if is_array(value):
            return True
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Namespace | SimpleNamespace):
            todo += vars(value).values()
        elif isinstance(value, dict):
            todo += value.values()
        elif isinstance(value, list | tuple | deque):
            todo += value
    return False


def checked_shape(sizes: Iterable[Any]) -> tuple[int, ...]:
    shape = tuple(sizes)
    if len(shape) > _MAX_AXES:
        raise OverLimit(f"an array has more axes than the limit of {_MAX_AXES}")
    if not all(map(_is_length, shape)):
        raise ValueError("an array has an impossible shape")
    if math.prod(int(size) or 1 for size in shape) >= _MAX_ITEMS:
        raise ValueError(f"an array has the impossible shape {shape}")
    return tuple(map(int, shape))


def _is_length(size: Any) -> bool:
    return isinstance(size, int | np.integer) and bool(0 <= size < _MAX_LENGTH)


def named_dtype(name: str) -> np.dtype[Any]:
    """Return a numeric dtype by its NumPy name, such as `float32` or `bfloat16`."""
    if not name.isidentifier():
        raise ValueError(f"{name!r} is not the name of a dtype")
    dtype: np.dtype[Any]
    if name.startswith(("bfloat", "float", "int", "uint")) and name in vars(ml_dtypes):
        dtype = np.dtype(vars(ml_dtypes)[name])
    elif _NUMBERS.fullmatch(name) and not hasattr(np, name):
        raise NotRead(f"it holds arrays of the dtype {name}")
    else:
        dtype = np.dtype(name)
    if dtype.hasobject or not dtype.itemsize:
        raise ValueError(f"{name!r} is not a numeric dtype")
    return dtype


def view_bytes(raw: Any, dtype: np.dtype[Any], shape: tuple[int, ...], fortran: bool = False) -> np.ndarray:
    if dtype.hasobject or dtype.subdtype:  # bytes must never be taken for pointers
        raise ValueError(f"raw bytes cannot hold the dtype {dtype}")
    if len(raw) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{len(raw):,} bytes do not make a {dtype} array of shape {shape}")
    return np.ndarray(shape, dtype, raw, order="F" if fortran else "C")


def lazy_range(
    file: InputFile, start: int, dtype: np.dtype[Any], shape: tuple[int, ...], fortran: bool = False
) -> Lazy:
    size = math.prod(shape) * dtype.itemsize
    file.expect(start + size, f"an array of shape {shape}")
    file.budget.spend(size or math.prod(shape))  # items of no bytes still take time
    return Lazy(dtype, shape, lambda: view_bytes(file.read_range(start, size), dtype, shape, fortran))


def owned(data: Any) -> Any:
    """Copy data, with its arrays read. What is shared in it stays shared."""
    return _Copier(read_arrays=True, keep_types=True).copy(data)


def owned_plain(data: Any) -> Any:
    """Like `owned`, but a placeholder becomes an ordinary dict of its fields, without its `__type__`."""
    return _Copier(read_arrays=True, keep_types=False).copy(data)


def sketched(data: Any) -> Any:
    """Like `owned`, but arrays are stand-ins that take no memory, and placeholders are ordinary dicts."""
    return _Copier(read_arrays=False, keep_types=True).copy(data)


class _Copier:
    """Each container is noted in `copies` before it is filled, so that its contents may refer back to it."""

    def __init__(self, read_arrays: bool, keep_types: bool) -> None:
        self.read_arrays = read_arrays
        self.keep_types = keep_types
        self.copies: dict[int, Any] = {}  # by the original's id

    def copy(self, value: Any) -> Any:
        if value is None or isinstance(value, _IMMUTABLE):
            return value
        key = id(value)
        if key in self.copies:
            return self.copies[key]
        if isinstance(value, Placeholder):
            result = self._placeholder(value)
        elif isinstance(value, dict):
            empty = defaultdict(value.default_factory) if type(value) is defaultdict else type(value)()
            result = self._fill(empty, value)
        elif isinstance(value, (Lazy, np.ndarray, np.void)):
            result = self._array(value)
        else:
            result = self._other(value)
        return self.copies.setdefault(key, result)  # a tuple in a cycle has been copied meanwhile

    def _fill(self, result: Any, value: dict[Any, Any]) -> Any:
        self.copies[id(value)] = result
        for name, item in value.items():
            result[name] = self.copy(item)
        return result

    def _placeholder(self, value: Placeholder) -> Any:
        if self.keep_types and self.read_arrays:
            result = self._fill(Placeholder(), value)
            attributes_of(result).update(self.copy(attributes_of(value)))
            return result
        result = self._fill({}, value)
        if not self.keep_types:
            result.pop(TYPE, None)
        return result

    def _array(self, value: Lazy | np.ndarray | np.void) -> Any:
        if isinstance(value, Lazy):
            if self.read_arrays:
                return value.read(*map(self.copy, value.needs))
            return np.broadcast_to(np.zeros((), value.dtype), value.shape)
        if isinstance(value, np.ndarray) and value.dtype == object:
            result = np.empty(value.shape, object)
            self.copies[id(value)] = result
            for index, item in np.ndenumerate(value):
                result[index] = self.copy(item)
            return result
        if self.read_arrays:
            return value.copy("K")
        if isinstance(value, np.ndarray) and value.dtype.hasobject:  # records with objects in them
            return np.empty(value.shape, object)
        return value

    def _other(self, value: Any) -> Any:
        kind = type(value)
        result: Any
        if kind is tuple:
            return tuple(map(self.copy, value))
        if kind is list or kind is deque:
            result = [] if kind is list else deque(maxlen=value.maxlen)
            self.copies[id(value)] = result
            result.extend(map(self.copy, value))
            return result
        if kind in (Namespace, SimpleNamespace):
            result = kind()
            self.copies[id(value)] = result
            vars(result).update(self.copy(vars(value)))
            return result
        if kind is timezone and not self.read_arrays:  # a sketch is captured, and no adapter takes one
            return str(value)
        if kind in (set, bytearray):
            return value.copy()
        return value
