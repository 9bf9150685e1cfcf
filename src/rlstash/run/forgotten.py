"""Warnings for the commonest slips in a loop over `Run.steps`."""

import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from rlstash.errors import InexactWarning, warn
from rlstash.run.roots import entries
from rlstash.run.variables import of_frame
from rlstash.tree import FreshState, digests
from rlstash.tree.adapter import attributes
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.targets import adapter_of

_REBINDINGS_TO_WARN = 2
_SNAPSHOT_CHECKS = 3  # after the first saves
_MAX_ELEMENTS = 1 << 16


@dataclass
class _Suspect:
    """A small array in the state that has not changed yet."""

    array: Callable[[], Any]  # a weak reference, since a save goes by who else holds the array
    cls: type
    shape: Any
    content: bytes
    rebindings: list[Any] = field(default_factory=list)  # the other arrays that the loop's variable has held

    def is_unchanged(self, entry: Any) -> bool:
        return entry is self.array() and _content(entry) == self.content

    def is_rebound_to(self, variable: Any) -> bool:
        """Say whether the loop's variable is an array like this one, which no earlier check has seen."""
        if type(variable) is not self.cls or getattr(variable, "shape", None) != self.shape:
            return False
        return all(variable is not seen for seen in (self.array(), *self.rebindings))


class ForgottenEntries:
    """Spots a loop that says `obs = ...` where it means `state.obs = ...`.

    The sign is an array entry that stays as it is from save to save, while the loop's variable of the same name and
    shape is bound to one new array after another. It also spots an entry that is what `state_dict()` once returned,
    which training leaves behind.
    """

    def __init__(self, state: Any, fresh: FreshState) -> None:
        self._state = state
        self._fresh = fresh
        self._checks_left = _SNAPSHOT_CHECKS
        self._suspects: dict[str, _Suspect] = {}
        self._dicts = {name: id(value) for name, value in entries(state).items() if isinstance(value, dict) and value}
        for name, value in entries(state).items():
            if isinstance(name, str) and _is_array(value) and (content := _content(value)):
                self._suspects[name] = _Suspect(weakref.ref(value), type(value), value.shape, content)

    def check(self, loop: FrameType | None) -> None:
        """Call this after a save, with the frame that runs the loop."""
        if self._dicts and loop is not None:
            self._check_snapshots(loop.f_globals | of_frame(loop))
        if self._suspects and loop is not None:
            self._check_variables(of_frame(loop))

    def _check_snapshots(self, variables: dict[str, Any]) -> None:
        current = entries(self._state)
        kept = {name: current[name] for name, first in self._dicts.items() if id(current.get(name)) == first}
        self._checks_left -= 1
        if not self._checks_left:
            self._dicts = {}
        for variable, now in _state_dicts(variables, self._fresh):
            for name, entry in kept.items():
                if entry.keys() == now.keys() and digests.digest(dict(entry)) != digests.digest(dict(now)):
                    self._dicts = {}
                    warn(
                        f"The state's entry {name!r} looks like what {variable}.state_dict() returned before the loop, "
                        f"and training has left it behind. Put {variable} itself in the state.",
                        InexactWarning,
                    )

    def _check_variables(self, variables: dict[str, Any]) -> None:
        current = entries(self._state)
        for name, suspect in list(self._suspects.items()):
            variable = variables.get(name)
            if not (suspect.is_rebound_to(variable) and suspect.is_unchanged(current.get(name))):
                del self._suspects[name]
                continue
            if _content(variable) != suspect.content:
                suspect.rebindings.append(variable)
            if len(suspect.rebindings) >= _REBINDINGS_TO_WARN:
                del self._suspects[name]
                warn(
                    f"The loop changes a variable {name!r}, but the state's entry {name!r} never changes. Only "
                    f"the state is saved: assign to its entry, or a resume starts from a stale {name!r}.",
                    InexactWarning,
                )


def _state_dicts(variables: dict[str, Any], fresh: FreshState) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Yield the name and the `state_dict()` of each variable that has one and is not in the state."""
    named = dict(variables)
    if "self" in variables:
        named |= {f"self.{name}": value for name, value in attributes(variables["self"]).items()}
    for name, value in named.items():
        if hasattr(type(value), "load_state_dict") and not fresh.is_in_state(value):
            try:
                now = value.state_dict()
            except Exception:  # it is not ours to save, so it need not work
                continue
            if isinstance(now, dict):
                yield name, now


def _is_array(value: object) -> bool:
    return isinstance(adapter_of(value), ArrayAdapter)


def _content(value: Any) -> bytes:
    """Return the content of a small array of any framework, and b"" for anything else."""
    try:
        if not 0 < math.prod(value.shape) <= _MAX_ELEMENTS:
            return b""
        return repr(value.tolist()).encode()
    except (AttributeError, TypeError, RuntimeError, ValueError):  # not an array, a donated one, or a JAX key
        return b""
