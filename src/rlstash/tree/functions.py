"""Telling one function from another. Code is never stored, but which function a name is bound to is state."""

import functools
import types
from typing import Any

from xxhash import xxh3_64_hexdigest

from rlstash.tree.nodes import SCALARS, class_name

_METHODS = types.MethodType, types.BuiltinMethodType


def name_of(code: Any) -> str | None:
    """Return "module:qualified.name", or None for code that has no name, such as a logger or a regex."""
    cls = type(code)
    if cls is functools.partial:
        return name_of(code.func)
    if cls is types.MethodType:
        return name_of(code.__func__) or f":{getattr(code, '__qualname__', '')}"
    if cls is types.FunctionType and code.__name__ == "<lambda>":
        return f"{code.__module__}:{code.__qualname__}#{_body_digest(code.__code__)}"
    if cls in (types.FunctionType, types.BuiltinFunctionType):
        return f"{code.__module__ or ''}:{code.__qualname__}"
    if cls.__name__ == "ufunc":
        return f":{code.__name__}"
    return class_name(code) if issubclass(cls, type) else None


@functools.lru_cache(maxsize=1024)
def _body_digest(body: types.CodeType) -> str:
    """All the lambdas of one function have the same name."""
    constants = [constant for constant in body.co_consts if type(constant) in SCALARS]
    return xxh3_64_hexdigest(ascii([body.co_code, constants, body.co_names, body.co_freevars]).encode())


def without_module(name: str | None) -> str | None:
    """Names compare without it, since a script is `__main__` in one start and may be imported in the next."""
    return name and name.partition(":")[2]


def owner_of(code: Any) -> Any:
    """Return the object that a method is bound to, or None."""
    return code.__self__ if type(code) in _METHODS else None


def bind(owner: object, name: str) -> Any:
    """Return the owner's method of a stored name, or None if it has none."""
    short = name.rpartition(":")[2].rpartition(".")[2]
    for base in type(owner).__mro__:
        function = vars(base).get(short)
        if callable(function) and hasattr(function, "__get__"):
            method = function.__get__(owner)
            if without_module(name_of(method)) == without_module(name):
                return method
    return None


def contents_of(cell: types.CellType) -> Any:
    """Return the value of a closure's variable, or None if it has none yet."""
    try:
        return cell.cell_contents
    except ValueError:
        return None


def carried_by(code: Any) -> list[Any]:
    """Return the values that come with a function: a closure's variables and defaults, or a partial's arguments."""
    if type(code) is functools.partial:
        return [*code.args, *code.keywords.values()]
    if type(code) is not types.FunctionType:
        return []
    values = list(code.__defaults__ or ())
    for cell in code.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # not bound yet
            continue
    return values
