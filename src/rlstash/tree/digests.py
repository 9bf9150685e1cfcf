"""Digests of live values. They show whether training changed a value, and whether a resume brought it back."""

import contextlib
import io
import itertools
import pickle
import types
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_digest

from rlstash.tree import functions, memory
from rlstash.tree.adapter import Adapter, attributes
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.general import Code
from rlstash.tree.generators import RandomAdapter
from rlstash.tree.nodes import SCALARS
from rlstash.tree.registry import data_tag, is_service
from rlstash.tree.targets import adapter_of, children_of

NO_STATE = b""  # the digest of a lock, a progress bar and the like
_NUMBERS = frozenset({bool, int, float})
_MOST_CARRIED = 1000  # items in one container of a closure
_SAMPLES = 256


class Digest(NamedTuple):
    value: bytes
    array_bytes: int


def _nowhere(value: object) -> bool:
    return False


def digest(value: object, stops_at: Callable[[object], bool] = _nowhere) -> Digest:
    """Return the digest of all that `value` leads to. It is the same in every process."""
    if type(value) in SCALARS:
        return Digest(of_scalar(value), 0)
    hasher = xxh3_64()
    array_bytes = 0
    for part in _parts(value, stops_at):
        adapter = adapter_of(part)
        if isinstance(adapter, ArrayAdapter):
            array_bytes += _add_array(hasher, adapter, part)
        else:
            hasher.update(part if type(part) is bytes else _spelled(part).encode())
    return Digest(hasher.digest(), array_bytes)


def of_scalar(value: object) -> bytes:
    return xxh3_64_digest(_spelled(value).encode())


def holds_blank_buffer(value: object, stops_at: Callable[[object], bool]) -> bool:
    """Say whether it leads to a large array of zeros, which is there to be filled, and not worth hashing."""
    for part in _parts(value, stops_at):
        if isinstance(adapter := adapter_of(part), ArrayAdapter) and not adapter.immutable:
            with contextlib.suppress(Exception):  # an array that has no values yet
                if adapter.nbytes(part) > memory.WINDOW and is_blank(adapter, part):
                    return True
    return False


def is_blank(adapter: ArrayAdapter, array: Any) -> bool:
    """Say whether an array is all zeros, by a sample of it."""
    host = adapter.host(array)
    if host is None or host.dtype.hasobject:
        return False
    sample = host.flat[:: max(1, host.size // _SAMPLES) | 1]
    return not any(sample.tobytes())


def _parts(root: object, stops_at: Callable[[object], bool]) -> Iterator[Any]:
    """Yield the arrays that `root` leads to, and plain values that describe the rest."""
    todo = [root]
    seen: dict[int, tuple[int, object]] = {}
    while todo:
        value = todo.pop()
        if type(value) in SCALARS:
            yield value if type(value) is not bytes else b"b" + value
        elif id(value) in seen:
            yield "again", seen[id(value)][0]
        elif value is not root and stops_at(value):
            yield "elsewhere"
        else:
            if data_tag(type(value)) not in ("tuple", "scalar", "value", "enum"):  # Python shares these by chance
                seen[id(value)] = len(seen), value
            description, inside = _open(value)
            yield description
            todo += inside


def _open(value: Any) -> tuple[Any, list[Any]]:
    """Return what stands for a value itself, and the values in it."""
    name = type(value).__name__
    adapter = adapter_of(value)
    if adapter is None or type(value) is np.ndarray:
        return _open_data(value)
    if isinstance(adapter, ArrayAdapter):
        return value, []
    if isinstance(adapter, Code):
        return (functions.without_module(functions.name_of(value)), of_carried(value)), [functions.owner_of(value)]
    if hasattr(type(value), "__rlstash_reference__") or is_service(type(value)):
        return name, []
    try:
        return name, _contents(adapter, value)
    except Exception:  # it cannot be saved
        return (name, of_unsavable(value)), []


def _open_data(value: Any) -> tuple[Any, list[Any]]:
    name = type(value).__name__
    children = children_of(value)
    if children is None:
        return value, []
    items = [child for _, child in children]
    if isinstance(value, set | frozenset):  # their order differs from process to process
        return (name, sorted(digest(item).value for item in items)), []
    if isinstance(value, list | tuple | deque):
        return ((name, items), []) if SCALARS.issuperset(map(type, items)) else ((name, len(items)), items)
    return (name, len(items)), [key for key, _ in children] + items


def _contents(adapter: Adapter, obj: object) -> list[Any]:
    if adapter.has_own_methods:  # which are not trusted to show it all
        return [attributes(obj, adapter.skip)]
    return [adapter.get(obj), adapter.extra(obj)]


def _spelled(value: object) -> str:
    try:
        return ascii(value)
    except ValueError:  # an integer with thousands of digits
        return pickle.dumps(value).hex()


def _add_array(hasher: Any, adapter: ArrayAdapter, array: Any) -> int:
    try:
        host = adapter.host(array)
        window = memory.Window(array, adapter) if host is None else memory.Window(host)
    except Exception:  # sparse, lazy or deleted
        return 0
    hasher.update(ascii((window.shape, window.dtype)).encode())
    if isinstance(array, np.memmap) and array.mode == "r":  # training cannot change it, and it may be huge
        return 0
    if host is not None and host.flags.c_contiguous and not window.dtype.names:
        hasher.update(memory.flat_bytes(host).data)
    else:
        for start in range(0, window.nbytes, memory.WINDOW):
            hasher.update(window.read(start, start + memory.WINDOW).data)
    return window.nbytes


def of_carried(code: object) -> bytes | None:
    """Return the digest of the numbers, small arrays and generators that come with a function, if there are any."""
    carried = list(filter(_is_light, functions.carried_by(code)))
    return digest(carried).value if carried else None


def _is_light(value: Any, depth: int = 0) -> bool:
    if type(value) in _NUMBERS or isinstance(value, np.number):
        return True
    adapter = adapter_of(value)
    if isinstance(adapter, ArrayAdapter):
        return type(value) is np.ndarray and not value.dtype.hasobject and value.nbytes <= memory.SMALL
    if adapter is not None:
        return isinstance(adapter, RandomAdapter) or type(value) is itertools.count
    if type(value) not in (list, tuple, dict, deque) or len(value) > _MOST_CARRIED or depth > 1:
        return False
    return all(_is_light(child, depth + 1) for _, child in children_of(value) or ())


def of_unsavable(value: Any) -> bytes | None:
    """Return a digest of where an iterator or a native object stands, or None if it does not show that."""
    if is_service(type(value)) and not _is_being_read(value):
        return NO_STATE
    try:
        with warnings.catch_warnings(action="ignore"):
            return xxh3_64_digest(_position(value))
    except Exception:
        return None


def _is_being_read(value: object) -> bool:
    return isinstance(value, io.IOBase) and not value.closed and value.seekable() and not value.writable()


def _position(value: Any) -> bytes:
    if type(value) is types.GeneratorType:
        frame = value.gi_frame
        numbers = {name: each for name, each in frame.f_locals.items() if _is_light(each)} if frame else None
        return digest([value.gi_suspended, numbers]).value
    if type(value) is itertools.count:
        return repr(value).encode()
    if isinstance(value, io.IOBase):
        return _file_position(value)
    if hasattr(type(value), "__length_hint__"):
        return str(value.__length_hint__()).encode()
    return pickle.dumps(value)  # it is only hashed


def _file_position(file: Any) -> bytes:
    try:
        return str(file.tell()).encode()
    except OSError:  # a text file does not tell while a loop reads it
        return b"in a loop"
