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


@rule("collections.OrderedDict", "collections.Counter", "collections.defaultdict", "builtins.dict")
@rule("flax.core.frozen_dict.FrozenDict")
def _mapping(reader: Unpickler, call: Call) -> Any:
    name, first = name_of(call.maker), call.args[0] if call.args else Pairs()
    result: Any = {"collections.OrderedDict": OrderedDict, "collections.Counter": Counter}.get(name, dict)()
    if name == "collections.defaultdict":
        if name_of(first) in _FACTORIES:
            result = defaultdict(_FACTORIES[name_of(first)])
        elif call.args and first is not None:
            reader.unknown.add(name_of(first) or "a defaultdict's factory")
    elif type(first) is Pairs:
        reader.fill(reader.keep(call, result), first)
    elif type(first) is list:  # Python 2 lists an OrderedDict's pairs
        reader.fill(reader.keep(call, result), [node for key, value in first for node in (key, value)])
    else:
        result.update(dict.items(reader.build(first)))
    if name.endswith("FrozenDict") and call.state:
        result.update(dict.items(state_parts(reader.build(call.state))[-1]["_dict"]))
    return reader.fill(reader.keep(call, result), call.pairs)


@rule("builtins.set", "builtins.frozenset", "builtins.list", "builtins.tuple", "collections.deque", "torch.Size")
def _collection(reader: Unpickler, call: Call) -> Any:
    name = name_of(call.maker)
    first, *maxlen = reader.args(call) or [()]
    if not isinstance(first, list | tuple | set | frozenset):
        raise ValueError(f"a {name} is made of {type(first).__name__}")
    if name == "collections.deque":
        result = reader.keep(call, deque(first, *maxlen))
        result.extend(map(reader.build, call.items))
        return result
    items = [*first, *map(reader.build, call.items)]
    if name.endswith("set") and all(map(_hashable, items)):
        check_hashes(items)
        return set(items) if name == "builtins.set" else frozenset(items)
    return tuple(items) if name in ("builtins.tuple", "torch.Size") else items


def _hashable(value: Any) -> bool:
    """A set of what is now placeholders or arrays has to be a list."""
    return all(map(_hashable, value)) if type(value) is tuple else is_key(value)


@rule("_codecs.encode", "builtins.bytes", "builtins.bytearray")
def _bytes(reader: Unpickler, call: Call) -> Any:
    text, *encoding = reader.args(call) or [b""]
    if encoding not in ([], ["latin1"], ["latin-1"]):
        raise ValueError("its pickle spells bytes in an encoding other than latin1")
    reader.budget.spend(len(text))
    return bytearray(as_bytes(text)) if name_of(call.maker) == "builtins.bytearray" else as_bytes(text)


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
    result = reader.keep(call, Namespace() if name_of(call.maker) == "argparse.Namespace" else SimpleNamespace())
    vars(result).update({str(key): value for key, value in (reader.build(call.state) or {}).items()})
    return result


_PATHS = ("Path", "PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")


@rule(*(f"{module}.{name}" for module in ("pathlib", "pathlib._local") for name in _PATHS))
def _path(reader: Unpickler, call: Call) -> Any:
    name, parts = name_of(call.maker), reader.args(call)
    reader.budget.spend(100 * sum(map(len, parts)))
    if "Pure" not in name and ("Windows" in name) == (os.name == "nt"):
        return pathlib.Path(*parts)
    return pathlib.PureWindowsPath(*parts) if "Windows" in name else pathlib.PurePosixPath(*parts)
