"""Small values that are stored as simpler ones and made anew from them."""

import array
import datetime as dt
import importlib
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rlstash.tree.dtypes import decode_dtype, encode_dtype


class Codec(NamedTuple):
    simplify: Callable[[Any], Any]
    make: Callable[[Any], Any]


def _lazy(module: str, name: str) -> Callable[..., Any]:
    """Return a constructor that is imported on use, since these modules are slow to import."""
    return lambda *args: getattr(importlib.import_module(module), name)(*args)


def _moment(value: dt.datetime | dt.time) -> tuple[str, str | None, int]:
    zone = getattr(value.tzinfo, "key", None)
    local = value.replace(tzinfo=None) if zone else value
    return local.isoformat(), zone, value.fold


def _from_moment(cls: type[dt.datetime | dt.time], text: str, zone: str | None, fold: int) -> dt.datetime | dt.time:
    value = cls.fromisoformat(text).replace(fold=fold)
    return value.replace(tzinfo=_lazy("zoneinfo", "ZoneInfo")(zone)) if zone else value


VALUES = {  # by kind
    "int": Codec(hex, lambda text: int(text, 16)),
    "str": Codec(lambda text: text.encode("utf-8", "surrogatepass"), lambda raw: raw.decode("utf-8", "surrogatepass")),
    "complex": Codec(lambda z: (z.real, z.imag), lambda pair: complex(*pair)),
    "range": Codec(lambda r: (r.start, r.stop, r.step), lambda parts: range(*parts)),
    "slice": Codec(lambda s: (s.start, s.stop, s.step), lambda parts: slice(*parts)),
    "ellipsis": Codec(lambda _: None, lambda _: ...),
    "Path": Codec(str, pathlib.Path),
    "PurePosixPath": Codec(str, pathlib.PurePosixPath),
    "PureWindowsPath": Codec(str, pathlib.PureWindowsPath),
    "date": Codec(dt.date.isoformat, dt.date.fromisoformat),
    "datetime": Codec(_moment, lambda parts: _from_moment(dt.datetime, *parts)),
    "time": Codec(_moment, lambda parts: _from_moment(dt.time, *parts)),
    "timedelta": Codec(lambda d: (d.days, d.seconds, d.microseconds), lambda parts: dt.timedelta(*parts)),
    "Decimal": Codec(str, _lazy("decimal", "Decimal")),
    "Fraction": Codec(lambda f: (f.numerator, f.denominator), lambda pair: _lazy("fractions", "Fraction")(*pair)),
    "UUID": Codec(str, _lazy("uuid", "UUID")),
    "dtype": Codec(encode_dtype, decode_dtype),
    "bytearray": Codec(bytes, lambda raw: bytearray(memoryview(raw))),
    "array": Codec(lambda a: (a.typecode, a.tobytes()), lambda pair: array.array(*pair)),
}
MUTABLE_VALUES = ("bytearray", "array")  # so they can be shared, and filled in place
_MODULES = {"builtins", "pathlib", "datetime", "decimal", "fractions", "uuid", "array"}


def value_kind(cls: type) -> str | None:
    if issubclass(cls, np.dtype):
        return "dtype"
    if issubclass(cls, pathlib.Path):
        return "Path"
    if cls.__name__ in VALUES and cls.__module__.partition(".")[0] in _MODULES:
        return cls.__name__
    return None
