"""For `check_resume`: which of a training function's variables a resume failed to bring back."""

import itertools
import re
import sys
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import xxhash

from rlstash.errors import Error
from rlstash.tree.adapter import attributes
from rlstash.tree.packed import pack

UNKNOWN = "Something that changes during training is missing from the state, or is overwritten after the resume."
_LIBRARIES = ("rlstash", "stable_baselines3")
_GENERATORS = ("Generator", "RandomState", "Random", "PRNGKeyArray")
_MAX_OBJECTS, _MAX_ITEMS = 20_000, 100


class Variable(NamedTuple):
    digest: bytes
    in_state: bool  # the very object can be reached from the state
    is_generator: bool
    is_env: bool  # two new ones may differ, since spaces are seeded from entropy


Variables = dict[str, Variable]


def variables(state: Any, outermost: CodeType) -> Variables:
    """Digest the variables of the user's functions below `outermost`, and the generators that they lead to."""
    named: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not outermost:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            named |= _globals(frame.f_code, frame.f_globals) | dict(frame.f_locals)
        frame = frame.f_back
    named.pop("_", None)
    inside, found = {id(value): value for _, value in _reach([("", state)])}, {}
    for path, value in _reach(named.items()):
        generator = _is_generator(path, value)
        if (generator or path in named) and (digest := _digest(value)):
            in_state = id(value) in inside and not isinstance(value, int | str | None)
            found[path] = Variable(digest, in_state, generator, _is_a(value, ("Env", "VectorEnv", "VecEnv")))
    return found


def explain(whole: dict[int | str, Variables], broken: dict[int | str, Variables], start: int, step: int) -> str:
    """Both are by step, with "new" and "resumed" for either side of the resume. `broken` went on from `start`."""
    saved, later, fresh = whole[start], whole[step], broken.get("resumed", {})
    lost = []
    for name, end in later.items():
        differs = _differ(end, broken.get(step, {}).get(name))
        if name in fresh:
            steady = end.is_env or not _differ(whole["new"].get(name), broken["new"].get(name))  # unlike a clock
            if steady and _differ(fresh[name], saved.get(name)) and (differs or not end.is_generator):
                lost.append(name)
        elif differs and not end.in_state and _differ(end, saved.get(name)):  # made after the resume, or a temporary
            lost.append(name)
    others = [name for name in lost if not later[name].is_generator]
    for better in (lambda name: not later[name].in_state), fresh.__contains__:
        others = [name for name in others if better(name)] or others
    if generators := [name for name in lost if later[name].is_generator]:
        also = [name for name in others if name in fresh and not later[name].in_state]
        return f"The cause is a forgotten generator: {_names(generators)}. Put it in the state." + (
            f" A resume does not bring back {_names(also)} either." if also else ""
        )
    if others:
        return (
            f"The cause is a loop variable left out of the state: {'one of ' * (len(others) > 1)}{_names(others)}. "
            "Keep it in the state, and read it from there."
        )
    return UNKNOWN


def _differ(one: Variable | None, other: Variable | None) -> bool:
    return one is not None and other is not None and one.digest != other.digest


def _names(names: list[str]) -> str:
    return ", ".join(map(repr, names[:8])) + ", ..." * (len(names) > 8)


def _globals(code: CodeType, namespace: dict[str, Any]) -> dict[str, Any]:
    return {name: namespace[name] for name in code.co_names if name in namespace}


def _reach(roots: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Every root, and then each object that they lead to, by its shortest path."""
    todo = deque(roots)
    seen = {id(value): value for _, value in todo}
    while todo and len(seen) < _MAX_OBJECTS:
        path, value = todo.popleft()
        if isinstance(value, type | ModuleType) or hasattr(type(value), "__rlstash_reference__"):
            continue
        yield path, value
        for step, child in _children(value):
            if id(child) not in seen:
                seen[id(child)] = child
                todo.append((path + step, child))


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple | deque):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        yield from ((f"[{key!r}]", item) for key, item in itertools.islice(items, _MAX_ITEMS))
    elif isinstance(value, FunctionType):
        if "site-packages" not in value.__code__.co_filename and not value.__module__.startswith(_LIBRARIES):
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            used = {name: _contents(cell) for name, cell in cells}
            used |= _globals(value.__code__, value.__globals__)
            yield from ((f"().{name}", item) for name, item in used.items())
    elif _is_a(value, ("LRScheduler",)):  # it points to its optimizer, but does not save it
        return
    elif not type(value).__module__.startswith(("logging", "jax", "numpy")):
        skip = frozenset(["locals", "globals"])  # of an SB3 callback
        yield from ((f".{name}", item) for name, item in attributes(value, skip).items())


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not bound yet
        return None


def _is_a(value: Any, names: tuple[str, ...]) -> bool:
    return any(cls.__name__ in names for cls in type(value).__mro__)


def _is_generator(path: str, value: Any) -> bool:
    if _is_a(value, _GENERATORS):
        return True
    raw_key = type(value).__module__.startswith("jax") and getattr(value, "dtype", None) == np.uint32
    return bool(raw_key and re.search("key|rng", path, re.IGNORECASE))


def _digest(value: Any) -> bytes:
    """Empty for what cannot be saved anyway."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return xxhash.xxh3_128_digest(pack(value))
    except (Error, RuntimeError):  # JAX raises the second for a donated array
        return b""
