"""What a save can tell of a later resume. It says so now, and not when the job is requeued at night."""

import dataclasses
import sys
import traceback
from collections.abc import Container, Iterator
from typing import Any, cast

from rlstash.errors import InexactWarning, warn
from rlstash.text import quoted
from rlstash.tree import adapters, functions
from rlstash.tree.adapter import Adapter, Framework
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.fresh import FreshState, root_names
from rlstash.tree.nodes import class_name, show
from rlstash.tree.refusals import Holder
from rlstash.tree.registry import adapter_for, is_registered
from rlstash.tree.targets import entries_of, is_code

Counts = dict[type, tuple[int, str | None]]

_GRAPH = object()  # what a warning is about
_GETTERS = "state_dict", "get_state", "getstate", "get_weights", "parameters", "named_parameters"


def warn_of_objects(fresh: FreshState, objects: list[tuple[Adapter, Any, Any, str]], main: int, counts: Counts) -> None:
    """Warn of the live objects that a resume will not give back as they are.

    Args:
        objects: each with its adapter, its node and its path. Those after the first `main` are left-out parts.
        counts: by class, how many of them a fresh state must have or a resume must make, and the path of one
            that training made.
    """
    messages: dict[object, str] = {}  # by what they are about
    for index, (adapter, obj, _, path) in enumerate(objects):
        if adapter.caveat and index < main and not fresh.has_variables:
            messages[type(obj)] = f"{show(path)} {adapter.caveat}."
        if why := adapter.why_inexact(obj):
            messages[type(obj)] = f"{show(path)} {why}."
        if adapter.has_build and path not in fresh.warned and fresh.was_built_otherwise(obj):
            messages[path] = (
                f"Training has changed what the {type(obj).__name__} at {show(path)} is built from: its layers, hooks, "
                "groups or static fields. A resume cannot do that to a fresh one, so build it as it is now."
            )
    for cls, (count, new_path) in counts.items():
        if new_path is not None and count > fresh.counts[class_name(cls)] and not _can_be_made(fresh, cls):
            messages[cls] = _lacking(cls, new_path)
    _warn(fresh, messages)


def warn_of_the_rest(
    fresh: FreshState, state: object, met: Container[int], in_graph: list[tuple[Any, str]], keyed_by_id: list[str]
) -> None:
    """`in_graph` has tensors that were computed with gradients on, and their paths."""
    messages: dict[object, str] = dict(_code_as_state(state))
    if fresh.known:
        messages.update(_calls_under_way())
    for name in fresh.changed_class_values(met):
        messages[name] = f"Training changes the class attribute {name}, which is not saved. Set it on the instance."
    for path in keyed_by_id:
        messages[path] = f"The keys of {show(path)} are ids, which differ in the next process. Use names or indices."
    for array, path in in_graph if _GRAPH not in fresh.warned else ():
        if cast(ArrayAdapter, adapter_for(type(array))).awaits_backward(array):
            messages[_GRAPH] = (
                f"{show(path)} is part of an autograd graph, which is not saved, so after a resume no gradient flows "
                "through it. Save after backward(), or detach() it if none is meant to."
            )
            break
    _warn(fresh, messages)


def warn_of_frameworks(fresh: FreshState) -> None:
    """They are asked once, since an answer may be slow. So a worker, which has no fresh state, does not ask."""
    if not fresh.known or Framework in fresh.warned:
        return
    fresh.warned.add(Framework)
    for framework in adapters.frameworks():
        if why := framework.why_inexact():
            warn(why, InexactWarning)


def warn_of_root(fresh: FreshState, state: object) -> None:
    if fresh.root_names is None or (type(state) is dict and state.keys() == fresh.root_names):
        return
    names = root_names(state)
    if names is None or names == fresh.root_names:
        return
    if added := names - fresh.root_names:
        message = (
            f"The loop added {quoted(sorted(added, key=str))} to the state, so a resume will refuse a fresh state, "
            "which lacks it. Put it in the state before the loop; None will do."
        )
    else:
        message = (
            f"The saved state lacks {quoted(sorted(fresh.root_names - names, key=str))}, so a resume will refuse a "
            "fresh state, which has it. Keep it in the state; None will do."
        )
    _warn(fresh, {FreshState: message})


def _warn(fresh: FreshState, messages: dict[object, str]) -> None:
    for subject, message in messages.items():
        if subject not in fresh.warned:
            fresh.warned.add(subject)
            warn(message, InexactWarning)


def may_be_made_by(above: list[Holder]) -> bool:
    """Say whether the code of an object around a place, or its framework, may make what is there during a resume."""
    for adapter, _, _ in above:  # noqa: SIM110 - it runs for every object, and a generator takes twice as long
        if adapter.prepare or adapter.opaque or adapter.is_model or adapter.strict:
            return True
    return False


def _can_be_made(fresh: FreshState, cls: type) -> bool:
    can_be_copied = adapter_for(cls).when_registered == "copy" and fresh.counts[class_name(cls)] > 0
    return fresh.own_classes.may_make(cls) or (can_be_copied and is_registered(cls))


def _calls_under_way() -> Iterator[tuple[str, str]]:
    """A save from a trainer's hook lacks where that trainer stands, which only its local variables know."""
    for framework in adapters.frameworks():
        for frame, _ in traceback.walk_stack(sys._getframe()) if framework.training_calls else ():
            call = frame.f_code.co_qualname
            if advice := framework.training_calls.get(f"{frame.f_globals.get('__name__')}:{call}"):
                yield advice, f"This save comes from inside {call}(), and no resume can go on from there. {advice}."


def _code_as_state(state: object) -> Iterator[tuple[str, str]]:
    if is_code(state):
        yield "", _is_code("", state)
    for key, value in (entries_of(state) or {}).items():
        if functions.owner_of(value) is not None and value.__name__ in _GETTERS:
            yield str(key), _is_code(str(key), value)


def _is_code(path: str, code: object) -> str:
    name = getattr(code, "__qualname__", type(code).__name__)
    return f"{show(path)} is {name}, which is code, so nothing of it is saved. Put the object itself in the state."


def _lacking(cls: type, path: str) -> str:
    text = f"{show(path)} is a {cls.__name__} that the fresh state lacks, so a resume will refuse this checkpoint."
    match adapter_for(cls).when_registered:
        case "new":
            return f"{text} Allow it to be rebuilt: rlstash.register({cls.__name__})."
        case "copy":
            return f"{text} Create it before the resume, or have another one copied: rlstash.register({cls.__name__})."
    return f"{text} Create it before the resume."


def warn_of_records(item: object, tag: str, path: str) -> None:
    """For a save that has not seen the fresh state. Records pile up as a run goes, so that will lack them."""
    cls = type(item)
    if adapter_for(cls).rebuilds or is_registered(cls):
        return
    if tag != "list" or (dataclasses.is_dataclass(cls) and not callable(item)):  # a layer may be a dataclass too
        warn(
            f"{show(path)} holds {cls.__name__} instances. They are saved, but a resume can rebuild those that a "
            f"fresh state lacks only with your permission: call rlstash.register({cls.__name__}).",
            InexactWarning,
        )
