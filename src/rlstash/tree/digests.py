"""Digests of live values. They show whether training changed a value, and whether a resume brought it back."""

import contextlib
import io
import itertools
import pickle
import types
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_digest, xxh3_64_hexdigest

from rlstash.errors import UnsupportedState
from rlstash.tree import functions, memory
from rlstash.tree.adapter import Adapter, attributes
from rlstash.tree.array_adapter import NUMPY, ArrayAdapter
from rlstash.tree.general import Code, FrozenDataclass
from rlstash.tree.nodes import SCALARS
from rlstash.tree.registry import data_tag, is_service
from rlstash.tree.targets import adapter_of, children_of

NO_STATE = b""  # the digest of a lock, a progress bar and the like
_NUMBERS = frozenset({bool, int, float})
_MANY = 100  # items, from which a container is hashed by pickle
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
    for part, adapter in _off_devices(_parts(value, stops_at)):
        if type(part) is Digest:
            hasher.update(part.value)
            array_bytes += part.array_bytes
        elif isinstance(adapter, ArrayAdapter):
            array_bytes += _add_array(hasher, adapter, part)
        else:
            hasher.update(part if type(part) is bytes else _spelled(part).encode())
    return Digest(hasher.digest(), array_bytes)


def _off_devices(parts: Iterable[Any]) -> Iterator[tuple[Any, Adapter | None]]:
    """Yield each part with its adapter. Small device arrays cross together, and come as copies with equal digests."""
    waiting: list[tuple[Any, Adapter | None]] = []
    size = 0
    for part in parts:
        adapter = adapter_of(part)
        if isinstance(adapter, ArrayAdapter) and _is_small_on_device(adapter, part):
            waiting.append((memory.Window(part, adapter), NUMPY))
            size += adapter.nbytes(part)
        elif waiting:
            waiting.append((part, adapter))
        else:
            yield part, adapter
        if size >= memory.WINDOW:
            yield from _with_copies(waiting)
            waiting = []
            size = 0
    if waiting:
        yield from _with_copies(waiting)


def _is_small_on_device(adapter: ArrayAdapter, array: Any) -> bool:
    if adapter.device(array) is None or not adapter.has_plain_memory(array):
        return False
    try:
        adapter.dtype(array)
    except UnsupportedState:
        return False
    return adapter.nbytes(array) <= memory.SMALL


def _with_copies(parts: list[tuple[Any, Adapter | None]]) -> list[tuple[Any, Adapter | None]]:
    data = memory.Window.read_all([(part, 0, part.nbytes) for part, _ in parts if type(part) is memory.Window])
    copied = []
    for part, adapter in parts:
        if type(part) is memory.Window:
            part = next(data).copy().view(part.dtype).reshape(part.shape)
        copied.append((part, adapter))
    return copied


def of_scalar(value: object) -> bytes:
    return xxh3_64_digest(_spelled(value).encode())


def holds_blank_buffer(value: object, stops_at: Callable[[object], bool]) -> bool:
    """Say whether it leads to a large array of zeros, which is there to be filled, and not worth hashing."""
    for part in _parts(value, stops_at, skims_long=True):
        if isinstance(adapter := adapter_of(part), ArrayAdapter) and not adapter.immutable:
            with contextlib.suppress(Exception):  # an array that has no values yet
                if adapter.nbytes(part) > memory.WINDOW and is_blank(adapter, part):
                    return True
    return False


def is_blank(adapter: ArrayAdapter, array: Any) -> bool:
    """Say whether an array is all zeros, by a sample of it."""
    sample = adapter.sample(array, _SAMPLES)
    return sample is not None and not sample.dtype.hasobject and not any(sample.tobytes())


def _parts(root: object, stops_at: Callable[[object], bool], skims_long: bool = False) -> Iterator[Any]:
    """Yield the arrays that `root` leads to, and plain values that describe the rest.

    With `skims_long`, it looks only at the start of a long container.
    """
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
            description, inside = _open(value, stops_at, skims_long)
            yield description
            todo += inside


def _open(value: Any, stops_at: Callable[[object], bool], skims_long: bool) -> tuple[Any, list[Any]]:
    """Return what stands for a value itself, and the values in it."""
    name = type(value).__name__
    adapter = adapter_of(value)
    if adapter is None or type(value) is np.ndarray:
        return _open_data(value, stops_at, skims_long)
    if isinstance(adapter, ArrayAdapter):
        return value, []
    if isinstance(adapter, Code):
        own = [each for each in functions.carried_by(value) if _is_number_or_code(each)]
        return functions.without_module(functions.name_of(value)), [functions.owner_of(value), *own]
    if hasattr(type(value), "__rlstash_reference__") or is_service(type(value)):
        return name, []
    try:
        return name, _contents(adapter, value)
    except Exception:  # it cannot be saved
        return (name, of_unsavable(value)), []


def _is_number_or_code(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_number_or_code, value))
    return type(value) in _NUMBERS or isinstance(adapter_of(value), Code)


class _NotPlain(Exception):
    pass


class _PlainPickler(pickle.Pickler):
    """Hashes a long container of built-in values, arrays and records, many times faster than a walk in Python."""

    def __init__(self, stops_at: Callable[[object], bool], known: dict[int, Digest]) -> None:
        self.hasher = xxh3_64()
        self.array_bytes = 0
        self.on_devices: list[Any] = []  # those that `known` lacks; with any, the hash is of no use
        self._known = known
        self._stops_at = stops_at
        super().__init__(types.SimpleNamespace(write=self.hasher.update), protocol=4)

    def reducer_override(self, value: Any) -> Any:
        """Pickle asks here about all but its own types. The answer is only hashed, so a list stands for anything."""
        if value is list:
            return NotImplemented
        return list, (), None, iter(self._described(value))

    def _described(self, value: Any) -> Iterable[Any]:
        if type(value) is np.ndarray and value.nbytes <= memory.SMALL and not value.dtype.hasobject:
            self.array_bytes += value.nbytes
            return [f"{value.shape}{value.dtype.str}{xxh3_64_hexdigest(value.tobytes())}"]
        if isinstance(value, np.generic):
            return [value.tobytes()]
        if isinstance(value, tuple):  # a named one
            return value
        adapter = adapter_of(value)
        if isinstance(adapter, ArrayAdapter):
            if id(value) not in self._known and _is_small_on_device(adapter, value):
                self.on_devices.append(value)
                return []
            whole = self._known.get(id(value)) or digest(value)
            self.array_bytes += whole.array_bytes
            return [whole.value]
        if type(adapter) not in (Adapter, FrozenDataclass) or is_service(type(value)):
            raise _NotPlain
        return [] if self._stops_at(value) else [attributes(value, adapter.skip)]  # type: ignore[union-attr]


def _of_long_container(items: list[Any], stops_at: Callable[[object], bool]) -> Digest | None:
    """Return None unless all in it is plain."""
    pickler = _PlainPickler(stops_at, {})
    try:
        pickler.dump(items)
        if arrays := pickler.on_devices:
            digests = [digest(copy) for copy, _ in _off_devices(arrays)]
            pickler = _PlainPickler(stops_at, dict(zip(map(id, arrays), digests, strict=True)))
            pickler.dump(items)
    except (_NotPlain, RuntimeError):  # it is too deep, or another thread has changed a dict in it
        return None
    return Digest(pickler.hasher.digest(), pickler.array_bytes)


def _open_data(value: Any, stops_at: Callable[[object], bool], skims_long: bool) -> tuple[Any, list[Any]]:
    name = type(value).__name__
    children = children_of(value)
    if children is None:
        return value, []
    items = [child for _, child in children]
    if isinstance(value, set | frozenset):  # their order differs from process to process
        return (name, sorted(digest(item).value for item in items)), []
    if not isinstance(value, list | tuple | deque):
        items += [key for key, _ in children]
    if len(items) > _MANY and not skims_long and (whole := _of_long_container(items, stops_at)):
        return whole, []
    if SCALARS.issuperset(map(type, items)):
        return (name, items), []
    return (name, len(items)), items[:_MANY] if skims_long else items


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
    """Return how many bytes it has hashed."""
    if isinstance(array, np.memmap) and array.mode == "r":  # training cannot change it, and it may be huge
        hasher.update(ascii((array.shape, array.dtype)).encode())
        return 0
    try:
        if (sharded := adapter.sharded(array)) is not None:  # only its own pieces are this process's to judge
            hasher.update(ascii(sharded.shape).encode())
            return sum(_add_array(hasher, piece.adapter, piece.array) for piece in sharded.pieces)
        host = adapter.host(array)
        window = memory.Window(array, adapter) if host is None else memory.Window(host)
        hasher.update(ascii((window.shape, window.dtype)).encode())
        if host is not None and host.dtype.hasobject:  # texts, or records with objects in them
            hasher.update(digest(host.tolist()).value)
        elif host is not None and host.flags.c_contiguous and not host.dtype.names:
            hasher.update(memory.flat_bytes(host).data)
        else:
            for start in range(0, window.nbytes, memory.WINDOW):
                hasher.update(window.read(start, start + memory.WINDOW).data)
    except Exception:  # it is sparse, lazy, deleted or on the meta device, and cannot be stored either
        return 0
    return window.nbytes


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
        numbers = {name: each for name, each in frame.f_locals.items() if type(each) in _NUMBERS} if frame else None
        return digest([value.gi_suspended, numbers]).value
    if isinstance(value, dict):  # its keys are ids
        return digest(list(value.values())).value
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
