"""For the checks: which of the training code's variables a resume failed to bring back."""

import re
import sys
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import xxhash

from rlstash import tree
from rlstash.checkpoint import Checkpoint, reader_of
from rlstash.containers import children
from rlstash.errors import Error
from rlstash.text import quoted
from rlstash.tree.adapter import attributes
from rlstash.tree.functions import contents_of
from rlstash.tree.packed import pack

UNKNOWN = "Something that changes during training is missing from the state, or is overwritten after the resume."
_LIBRARIES = ("rlstash", "stable_baselines3")
_BYSTANDERS = (*_LIBRARIES, "runpy", "tqdm")  # their frames hold none of the user's variables
_GENERATORS = ("Generator", "RandomState", "Random", "PRNGKeyArray")
_ENVS = ("Env", "VectorEnv", "VecEnv")
_SB3_CALLBACK_FRAMES = frozenset(["locals", "globals"])
_MAX_OBJECTS = 20_000
_MAX_ITEMS = 100  # of one container
_NAMES_SHOWN = 8


class Variable(NamedTuple):
    digest: bytes
    in_state: bool  # the very object can be reached from the state
    is_generator: bool
    is_env: bool  # two new ones may differ, since spaces are seeded from entropy


Variables = dict[str, Variable]


@dataclass
class Observations:
    """The variables of one call of the training function, at several moments."""

    is_loop: bool = False  # whether `Run.loop` chose the state
    before_resume: Variables = field(default_factory=dict)
    after_resume: Variables = field(default_factory=dict)
    at_step: dict[int, Variables] = field(default_factory=dict)


def observe(state: Any, outermost: CodeType | None) -> Variables:
    """Digest the variables of the user's functions below `outermost`, and the generators that they lead to."""
    named = _variables_on_the_stack(outermost)
    in_state = {id(value): value for _, value in _reachable([("", state)])}  # holding them keeps their ids unique
    found = {}
    for path, value in _reachable(named.items()):
        is_generator = _is_generator(path, value)
        if (is_generator or path in named) and (digest := _digest(value)):
            shared_by_chance = isinstance(value, int | str | None)  # Python reuses these objects
            is_in_state = id(value) in in_state and not shared_by_chance
            found[path] = Variable(digest, is_in_state, is_generator, _is_a(value, _ENVS))
    return found


def explain(unbroken: Observations, resumed: Observations, start: int, step: int) -> str:
    """Name the variables that made a call that resumed from `start` differ from an unbroken one at `step`."""
    missing = {
        name: variable
        for name, variable in unbroken.at_step[step].items()
        if _is_missing(name, unbroken, resumed, start, step)
    }
    generators = [name for name, variable in missing.items() if variable.is_generator]
    others = _likeliest({name: missing[name] for name in missing if name not in generators}, resumed)
    if unbroken.is_loop and (generators or others):
        return _blame_skipped([*generators, *others])
    if generators:
        return _blame_generators(generators, others, resumed)
    if others:
        return _blame_loop_variables(list(others))
    return UNKNOWN


def is_evident(unbroken: Observations, resumed: Observations, start: int, step: int) -> bool:
    """Say whether a variable was wrong as soon as the resume was over. If none was, `explain` may name mere effects."""
    names = unbroken.at_step[step].keys() & resumed.after_resume.keys()
    return any(_is_missing(name, unbroken, resumed, start, step) for name in names)


def global_generators(checkpoint: Checkpoint | None) -> dict[str, Any]:
    stored = None if checkpoint is None else reader_of(checkpoint).stored
    if stored is None or "rng" not in stored.body.trees:
        return {}
    generators: dict[str, Any] = tree.load(*stored.tree("rng"))
    return generators


def explain_reseeding(unbroken: Checkpoint, resumed: Checkpoint, scrambled: Checkpoint | None) -> str:
    """Name the global generators that are seeded after the resume. Return "" if none is.

    `scrambled` had them scrambled after its resume, so only seeding can make it agree with `resumed`.
    """
    in_unbroken = global_generators(unbroken)
    in_resumed = global_generators(resumed)
    in_scrambled = global_generators(scrambled)
    names = [name for name in in_unbroken if in_unbroken[name] != in_resumed.get(name) == in_scrambled.get(name)]
    if not names:
        return ""
    return (
        f"The cause is the global generator of {' and '.join(names)}, which is seeded after the resume has "
        "restored it. Seed it before run.resume or run.steps."
    )


def _likeliest(variables: Variables, resumed: Observations) -> Variables:
    """Prefer those outside the state, and of them those that were there at the resume."""
    outside = {name: each for name, each in variables.items() if not each.in_state} or variables
    return {name: each for name, each in outside.items() if name in resumed.after_resume} or outside


def _blame_generators(names: list[str], others: Variables, resumed: Observations) -> str:
    text = f"The cause is a forgotten generator: {quoted(names, _NAMES_SHOWN)}. Put it in the state."
    certain = [name for name, each in others.items() if name in resumed.after_resume and not each.in_state]
    if certain:
        text += f" A resume does not bring back {quoted(certain, _NAMES_SHOWN)} either."
    return text


def _blame_loop_variables(names: list[str]) -> str:
    which = quoted(names, _NAMES_SHOWN)
    if len(names) > 1:
        which = f"one of {which}"
    return f"The cause is a loop variable left out of the state: {which}. Keep it in the state, and read it from there."


def _blame_skipped(names: list[str]) -> str:
    return (
        f"A resume does not bring back {quoted(names, _NAMES_SHOWN)}. If training depends on one, take it out of "
        "skip=, or give it a value before the loop."
    )


def _is_missing(name: str, unbroken: Observations, resumed: Observations, start: int, step: int) -> bool:
    at_start = unbroken.at_step[start].get(name)
    at_end = unbroken.at_step[step][name]
    ends_differently = _differ(at_end, resumed.at_step.get(step, {}).get(name))
    if name not in resumed.after_resume:  # it is made after the resume, or is a temporary
        return ends_differently and not at_end.in_state and _differ(at_end, at_start)

    varies_by_itself = _differ(unbroken.before_resume.get(name), resumed.before_resume.get(name))  # as a clock does
    if varies_by_itself and not at_end.is_env:
        return False
    if at_end.is_generator and not ends_differently:
        return False
    return _differ(resumed.after_resume[name], at_start)


def _differ(one: Variable | None, other: Variable | None) -> bool:
    return one is not None and other is not None and one.digest != other.digest


def _variables_on_the_stack(outermost: CodeType | None) -> dict[str, Any]:
    named: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not outermost:
        package, _, _ = str(frame.f_globals.get("__name__")).partition(".")
        if package not in _BYSTANDERS:
            named.update(_globals_used(frame.f_code, frame.f_globals))
            named.update(frame.f_locals)
        frame = frame.f_back
    return {name: value for name, value in named.items() if name != "_" and not name.startswith("__")}


def _globals_used(code: CodeType, namespace: dict[str, Any]) -> dict[str, Any]:
    return {name: namespace[name] for name in code.co_names if name in namespace}


def _reachable(roots: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Yield every root, and then each object that they lead to, by its shortest path."""
    todo = deque(roots)
    seen = {id(value): value for _, value in todo}
    while todo and len(seen) < _MAX_OBJECTS:
        path, value = todo.popleft()
        if isinstance(value, type | ModuleType) or hasattr(type(value), "__rlstash_reference__"):
            continue
        yield path, value
        for suffix, child in _leads_to(value):
            if id(child) not in seen:
                seen[id(child)] = child
                todo.append((path + suffix, child))


def _leads_to(value: Any) -> list[tuple[str, Any]]:
    """Return the objects that `value` holds, each with the Python that gets it, such as `[0]` or `.rng`."""
    items = children(value)
    if items is not None:
        return _contained(value, items)
    if isinstance(value, FunctionType):
        return [(f"().{name}", item) for name, item in _used_by(value).items()]
    if _is_a(value, ("LRScheduler",)):  # it points to its optimizer, but does not save it
        return []
    if type(value).__module__.startswith(("logging", "jax", "numpy")):
        return []
    return [(f".{name}", item) for name, item in attributes(value, _SB3_CALLBACK_FRAMES).items()]


def _contained(container: Any, items: list[tuple[Any, Any]]) -> list[tuple[str, Any]]:
    has_fields = not isinstance(container, Mapping) and all(isinstance(key, str) for key, _ in items)
    if has_fields:
        return [(f".{name}", item) for name, item in items]
    return [(f"[{key!r}]", item) for key, item in items[:_MAX_ITEMS]]


def _used_by(function: FunctionType) -> dict[str, Any]:
    """Return what one of the user's own functions takes from its closure and from its globals."""
    code = function.__code__
    if "site-packages" in code.co_filename or function.__module__.startswith(_LIBRARIES):
        return {}
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    closure = {name: contents_of(cell) for name, cell in cells}
    return closure | _globals_used(code, function.__globals__)


def _is_a(value: Any, class_names: tuple[str, ...]) -> bool:
    return any(cls.__name__ in class_names for cls in type(value).__mro__)


def _is_generator(path: str, value: Any) -> bool:
    if _is_a(value, _GENERATORS):
        return True
    may_be_a_jax_key = type(value).__module__.startswith("jax") and getattr(value, "dtype", None) == np.uint32
    return bool(may_be_a_jax_key and re.search("key|rng", path, re.IGNORECASE))


def _digest(value: Any) -> bytes:
    """Return b"" for what cannot be saved anyway."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return xxhash.xxh3_128_digest(pack(value))
    except (Error, RuntimeError):  # JAX raises the second for a donated array
        return b""
