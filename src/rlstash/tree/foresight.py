"""What a save can tell of a later resume. It says so now, and not when the job is requeued at night."""

import dataclasses
from collections import Counter

from rlstash.errors import InexactWarning, warn
from rlstash.tree import functions
from rlstash.tree.adapter import Adapter
from rlstash.tree.fresh import FreshState
from rlstash.tree.nodes import class_name, show
from rlstash.tree.refusals import Holder
from rlstash.tree.registry import adapter_for, is_registered
from rlstash.tree.targets import entries_of, is_code

_GETTERS = "state_dict", "get_state", "getstate", "get_weights", "parameters", "named_parameters"


class Foresight:
    """Gathers the warnings of one save. Each is given once in a run."""

    def __init__(self, fresh: FreshState) -> None:
        self._fresh = fresh
        self._counts: Counter[type] = Counter()
        self._last_paths: dict[type, str] = {}
        self._messages: dict[object, str] = {}  # by what they are about

    def note_object(self, adapter: Adapter, obj: object, path: str, above: list[Holder]) -> None:
        if caveat := adapter.caveat(obj):
            self._messages[type(obj)] = f"{show(path)} {caveat}."
        if self._fresh.known and not adapter.rebuilds and not any(_makes_its_parts(each) for each, _, _ in above):
            self._counts[type(obj)] += 1
            self._last_paths[type(obj)] = path

    def warn(self, state: object) -> None:
        self._note_code(state)
        for cls, count in self._counts.items():
            if count > self._fresh.counts[class_name(cls)] and not self._can_be_made(cls):
                self._messages[cls] = _lacking(cls, self._last_paths[cls])
        for subject, message in self._messages.items():
            if subject not in self._fresh.warned:
                self._fresh.warned.add(subject)
                warn(message, InexactWarning)

    def _can_be_made(self, cls: type) -> bool:
        can_be_copied = adapter_for(cls).when_registered == "copy" and self._fresh.counts[class_name(cls)] > 0
        return self._fresh.own_classes.may_make(cls) or (can_be_copied and is_registered(cls))

    def _note_code(self, state: object) -> None:
        if is_code(state):
            self._messages[""] = _code_as_state("", state)
        entries = entries_of(state) or {}
        if len(entries) > _MOST_ENTRIES:
            return
        for key, value in entries.items():
            if callable(value) and functions.owner_of(value) is not None and value.__name__ in _GETTERS:
                self._messages[key] = _code_as_state(str(key), value)


_MOST_ENTRIES = 1000  # a larger root is a table of data


def _makes_its_parts(adapter: Adapter) -> bool:
    """Its own code or its framework may make them during the resume."""
    return bool(adapter.prepare) or adapter.opaque or adapter.is_model or adapter.strict


def _code_as_state(path: str, code: object) -> str:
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
    if tag != "list" or dataclasses.is_dataclass(cls):
        warn(
            f"{show(path)} holds {cls.__name__} instances. They are saved, but a resume can rebuild those that a "
            f"fresh state lacks only with your permission: call rlstash.register({cls.__name__}).",
            InexactWarning,
        )
