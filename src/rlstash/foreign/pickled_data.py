"""The unpickler's rules for the standard library's containers and values."""

import datetime
import decimal
import os
import pathlib
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from types import SimpleNamespace
from typing import Any

from rlstash.foreign.opcodes import Call, Pairs
from rlstash.foreign.unpickle import Unpickler, as_bytes, check_hashes, is_key, name_of, rule, state_parts

_FACTORIES = {f"builtins.{kind.__name__}": kind for kind in (list, dict, set, int, float, str, bool)}
_MOMENTS = {f"datetime.{name}": getattr(datetime, name) for name in ("datetime", "date", "time")}
_VALUES = {
    f"{kind.__module__}.{kind.__name__}": kind
    for kind in (complex, range, slice, decimal.Decimal, datetime.timedelta, datetime.timezone)
} | {"builtins.xrange": range}
_MAPPINGS: dict[str, type] = {"collections.OrderedDict": OrderedDict, "collections.Counter": Counter}
_PATHS = ("Path", "PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")
_PATH_BYTES_PER_CHARACTER = 100  # each may become a part of its own


@rule("collections.OrderedDict", "collections.Counter", "builtins.dict", "flax.core.frozen_dict.FrozenDict")
def _mapping(reader: Unpickler, call: Call) -> Any:
    name = name_of(call.maker)
    result = _MAPPINGS.get(name, dict)()
    reader.keep(call, result)
    initial = call.args[0] if call.args else Pairs()
    if type(initial) is Pairs:
        reader.fill(result, initial)
    elif type(initial) is list:  # Python 2 lists an OrderedDict's pairs
        reader.fill(result, [node for key, value in initial for node in (key, value)])
    else:
        result.update(dict.items(reader.build(initial)))  # which refuses anything but a dict
    if name.endswith("FrozenDict") and call.state:
        fields, slots = state_parts(reader.build(call.state))
        result.update(dict.items((slots or fields)["_dict"]))
    return reader.fill(result, call.pairs)


@rule("collections.defaultdict")
def _defaultdict(reader: Unpickler, call: Call) -> Any:
    """It becomes a plain dict unless its factory is a built-in type."""
    factory = call.args[0] if call.args else None
    name = name_of(factory)
    result: dict[Any, Any] = {}
    if name in _FACTORIES:
        result = defaultdict(_FACTORIES[name])
    elif factory is not None:
        reader.unknown.add(name or "a defaultdict's factory")
    return reader.fill(reader.keep(call, result), call.pairs)


@rule("builtins.set", "builtins.frozenset", "builtins.list", "builtins.tuple", "collections.deque", "torch.Size")
def _collection(reader: Unpickler, call: Call) -> Any:
    name = name_of(call.maker)
    initial, *maxlen = reader.args(call) or [()]
    if not isinstance(initial, list | tuple | set | frozenset):
        raise ValueError(f"a {name} is made of {type(initial).__name__}")
    if name == "collections.deque":
        result = reader.keep(call, deque(initial, *maxlen))
        result.extend(map(reader.build, call.items))
        return result
    items = [*initial, *map(reader.build, call.items)]
    if name.endswith("set") and all(map(_hashable, items)):
        check_hashes(items)
        return set(items) if name == "builtins.set" else frozenset(items)
    return tuple(items) if name in ("builtins.tuple", "torch.Size") else items


def _hashable(value: Any) -> bool:
    """A set whose items have become placeholders or arrays has to be a list."""
    return all(map(_hashable, value)) if type(value) is tuple else is_key(value)


@rule("_codecs.encode", "builtins.bytes", "builtins.bytearray")
def _bytes(reader: Unpickler, call: Call) -> Any:
    text, *encoding = reader.args(call) or [b""]
    if encoding not in ([], ["latin1"], ["latin-1"]):
        raise ValueError("its pickle spells bytes in an encoding other than latin1")
    reader.budget.spend(len(text))
    data = as_bytes(text)
    return bytearray(data) if name_of(call.maker) == "builtins.bytearray" else data


@rule(*_VALUES)
def _value(reader: Unpickler, call: Call) -> Any:
    args = reader.args(call)
    if all(arg is None or isinstance(arg, int | float | str | datetime.timedelta) for arg in args):
        reader.budget.spend(sum(len(arg) for arg in args if isinstance(arg, str)))
        return _VALUES[name_of(call.maker)](*args)
    return NotImplemented


@rule(*_MOMENTS)
def _moment(reader: Unpickler, call: Call) -> Any:
    raw, *zone = reader.args(call)
    if zone and not isinstance(zone[0], datetime.timezone):
        return NotImplemented
    return _MOMENTS[name_of(call.maker)](as_bytes(raw), *zone).replace()  # which checks its fields


@rule("argparse.Namespace", "types.SimpleNamespace")
def _namespace(reader: Unpickler, call: Call) -> Any:
    cls = Namespace if name_of(call.maker) == "argparse.Namespace" else SimpleNamespace
    result = reader.keep(call, cls())
    state = reader.build(call.state) or {}
    vars(result).update({str(key): value for key, value in state.items()})
    return result


@rule(*(f"{module}.{name}" for module in ("pathlib", "pathlib._local") for name in _PATHS))
def _path(reader: Unpickler, call: Call) -> Any:
    """A path of another operating system becomes a pure one."""
    name = name_of(call.maker)
    parts = reader.args(call)
    reader.budget.spend(_PATH_BYTES_PER_CHARACTER * sum(map(len, parts)))
    is_windows = "Windows" in name
    is_native = is_windows == (os.name == "nt")
    if is_native and "Pure" not in name:
        return pathlib.Path(*parts)
    return pathlib.PureWindowsPath(*parts) if is_windows else pathlib.PurePosixPath(*parts)
