"""Schedules as plain data. To the tree they are code, which a resume leaves as the script made it."""

import functools
import hashlib
import warnings
from numbers import Real
from types import CodeType, FunctionType, MethodType
from typing import Any

from stable_baselines3.common import utils

from rlstash.tree.adapter import set_attributes
from rlstash.tree.functions import contents_of

Description = list[Any]  # its kind, then what tells it from others of that kind

_FUNCTION = "function"
_NUMBER = "number"
_WRAPPER = "FloatSchedule"
_PLAIN = ("ConstantSchedule", "LinearSchedule")
_CLASSES: dict[str, type] = {name: getattr(utils, name) for name in (_WRAPPER, *_PLAIN) if hasattr(utils, name)}
# Before 2.7, SB3's schedules are closures that these functions make.
_MAKERS = [name for name in ("get_schedule_fn", "constant_fn", "get_linear_fn") if hasattr(utils, name)]
STORABLE = "ConstantSchedule or LinearSchedule" if _CLASSES else "constant_fn or get_linear_fn"
OWN_TYPES = frozenset(_CLASSES.values())
TYPES = OWN_TYPES | {FunctionType, MethodType, functools.partial}
_DEEPEST = 4  # of functions in each other's closures


def describe(value: Any, depth: int = 0) -> Description | None:
    """Describe a number, a function or one of SB3's schedules. The tree stores an object of the user's own."""
    cls = type(value)
    if isinstance(value, int | float):
        return [_NUMBER, value if type(value) is int else float(value)]
    if cls not in TYPES or depth > _DEEPEST:
        return None
    if cls.__name__ in _PLAIN:
        if not all(isinstance(number, Real) for number in vars(value).values()):
            return None
        return [cls.__name__, {name: float(number) for name, number in vars(value).items()}]
    if cls.__name__ == _WRAPPER:
        inner = describe(value.value_schedule, depth)
        return inner and [_WRAPPER, inner]
    return _describe_own_closure(value, depth) or _describe_function(value, depth)


def rebuild(description: Description) -> Any:
    """Return None if a function is part of it."""
    kind, content, *_ = description
    if kind == _NUMBER:
        return content
    if kind == _WRAPPER:
        inner = rebuild(content)
        return inner and _CLASSES[kind](inner)
    if kind in _MAKERS:
        return _rebuild_own_closure(kind, content)
    if kind not in _CLASSES:
        return None
    schedule: object = object.__new__(_CLASSES[kind])
    set_attributes(schedule, content)
    return schedule


def text(description: Description) -> str:
    kind, content, *digest = description
    if kind == _WRAPPER:
        return text(content)
    if kind in _PLAIN:
        return f"{kind}({', '.join(map(repr, content.values()))})"
    if kind in _MAKERS:
        return f"{kind}({', '.join(map(text, content.values()))})"
    return " ".join([str(content), *digest])


def _describe_own_closure(function: Any, depth: int) -> Description | None:
    """Its variables are the arguments of the function that made it."""
    if not isinstance(function, FunctionType) or function.__module__ != utils.__name__:
        return None
    maker, is_inner, _ = function.__qualname__.partition(".<locals>.")
    if not is_inner or maker not in _MAKERS:
        return None
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    arguments = {name: describe(contents_of(cell), depth + 1) for name, cell in cells}
    return [maker, arguments] if all(arguments.values()) else None


def _rebuild_own_closure(maker: str, described: dict[str, Description]) -> Any:
    arguments = {name: rebuild(description) for name, description in described.items()}
    if None in arguments.values():
        return None
    with warnings.catch_warnings(action="ignore"):  # newer releases say that it is deprecated
        return getattr(utils, maker)(**arguments)


def _describe_function(function: Any, depth: int) -> Description | None:
    if isinstance(function, MethodType):
        return describe(function.__func__, depth)
    if isinstance(function, functools.partial):
        name = "partial"
        code = None
        held = [function.func, *function.args, *function.keywords.values()]
    else:
        name = function.__qualname__
        code = _code(function.__code__)
        held = [*(function.__defaults__ or ()), *map(contents_of, function.__closure__ or ())]
    parts = [code, *(describe(each, depth + 1) for each in held)]
    return [_FUNCTION, name, hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()]


def _code(code: CodeType) -> list[Any]:
    """Line numbers are left out, since an edit elsewhere in the script moves them."""
    numbers = [constant for constant in code.co_consts if isinstance(constant, int | float)]
    return [code.co_code, code.co_names, numbers]
