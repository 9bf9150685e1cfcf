"""Small values that are stored as simpler ones and made anew from them."""

import array
import datetime as dt
import importlib
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np

from rlstash.tree.nodes import decode_dtype, encode_dtype


def _new(module: str, name: str) -> Callable[..., Any]:
    return lambda *args: getattr(importlib.import_module(module), name)(*args)  # on use: they are slow to import


def _moment(value: Any) -> Any:
    zone = getattr(value.tzinfo, "key", None)
    return (value.replace(tzinfo=None) if zone else value).isoformat(), zone, value.fold


def _from_moment(cls: Any, text: str, zone: str | None, fold: int) -> Any:
    value = cls.fromisoformat(text).replace(fold=fold)
    return value.replace(tzinfo=_new("zoneinfo", "ZoneInfo")(zone)) if zone else value


# kind: (to the simpler value, from it)
VALUES: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "int": (hex, lambda text: int(text, 16)),
    "str": (lambda text: text.encode("utf-8", "surrogatepass"), lambda raw: raw.decode("utf-8", "surrogatepass")),
    "complex": (lambda z: (z.real, z.imag), lambda pair: complex(*pair)),
    "range": (lambda r: (r.start, r.stop, r.step), lambda parts: range(*parts)),
    "slice": (lambda s: (s.start, s.stop, s.step), lambda parts: slice(*parts)),
    "ellipsis": (lambda _: None, lambda _: ...),
    "Path": (str, pathlib.Path),
    "PurePosixPath": (str, pathlib.PurePosixPath),
    "PureWindowsPath": (str, pathlib.PureWindowsPath),
    "date": (dt.date.isoformat, dt.date.fromisoformat),
    "datetime": (_moment, lambda parts: _from_moment(dt.datetime, *parts)),
    "time": (_moment, lambda parts: _from_moment(dt.time, *parts)),
    "timedelta": (lambda d: (d.days, d.seconds, d.microseconds), lambda parts: dt.timedelta(*parts)),
    "Decimal": (str, _new("decimal", "Decimal")),
    "Fraction": (lambda f: (f.numerator, f.denominator), lambda pair: _new("fractions", "Fraction")(*pair)),
    "UUID": (str, _new("uuid", "UUID")),
    "dtype": (encode_dtype, decode_dtype),
    "bytearray": (bytes, lambda raw: bytearray(memoryview(raw))),
    "array": (lambda a: (a.typecode, a.tobytes()), lambda pair: array.array(*pair)),
}
_MODULES = {"builtins", "pathlib", "datetime", "decimal", "fractions", "uuid", "array"}


def value_kind(cls: type) -> str | None:
    if issubclass(cls, np.dtype):
        return "dtype"
    if issubclass(cls, pathlib.Path):
        return "Path"
    return cls.__name__ if cls.__name__ in VALUES and cls.__module__.partition(".")[0] in _MODULES else None
