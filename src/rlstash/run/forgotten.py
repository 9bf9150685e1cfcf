"""Warnings for the two commonest slips in a loop over `Run.steps`."""

import math
from argparse import Namespace
from dataclasses import dataclass, field
from types import FrameType, SimpleNamespace
from typing import Any

from rlstash.errors import InexactWarning, warn
from rlstash.run.roots import entries

_REBINDINGS_TO_WARN = 2
_MAX_ELEMENTS = 1 << 16


@dataclass
class _Suspect:
    """A small array in the state that has not changed yet."""

    array: Any
    content: bytes
    rebindings: list[Any] = field(default_factory=list)  # the other arrays that the loop's variable has held

    def is_unchanged(self, entry: Any) -> bool:
        return entry is self.array and _content(self.array) == self.content

    def is_rebound_to(self, variable: Any) -> bool:
        """Say whether the loop's variable is an array like this one, which no earlier check has seen."""
        if type(variable) is not type(self.array) or variable.shape != self.array.shape:
            return False
        return all(variable is not seen for seen in (self.array, *self.rebindings))


class ForgottenEntries:
    """Spots a loop that says `obs = ...` where it means `state.obs = ...`.

    The sign is an array entry that stays as it is from save to save, while the loop's variable of the same name and
    shape is bound to one new array after another. It also spots an entry that the loop adds, which no resume will fit.
    """

    def __init__(self, state: Any) -> None:
        self._state = state
        self._first_names: set[Any] | None = None
        if isinstance(state, dict | SimpleNamespace | Namespace):  # other roots may grow
            self._first_names = set(entries(state))
        self._suspects: dict[str, _Suspect] = {}
        for name, value in entries(state).items():
            if isinstance(name, str) and hasattr(value, "shape") and (content := _content(value)):
                self._suspects[name] = _Suspect(value, content)

    def check(self, loop: FrameType | None) -> None:
        """Call this after a save, with the frame that runs the loop."""
        self._check_added_entries()
        if self._suspects and loop is not None:
            self._check_variables(loop.f_locals)

    def _check_added_entries(self) -> None:
        if self._first_names is None:
            return
        added = [name for name in entries(self._state) if name not in self._first_names]
        if added:
            self._first_names = None  # one warning is enough
            warn(
                f"The loop added {added[0]!r} to the state, so a resume will refuse a fresh state, which lacks it. Put "
                "it in the state before the loop; None will do.",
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


def _content(value: Any) -> bytes:
    """Return the content of a small array of any framework, and b"" for anything else."""
    try:
        if not 0 < math.prod(value.shape) <= _MAX_ELEMENTS:
            return b""
        return repr(value.tolist()).encode()
    except (AttributeError, TypeError, RuntimeError, ValueError):  # not an array, a donated one, or a JAX key
        return b""
