"""The variables that a loop uses but does not rebind. Until one is seen to change, it is a setting."""

import os
from typing import Any

from rlstash.run.clocks import is_clock_reading
from rlstash.script import kinds
from rlstash.tree import FreshState, digests
from rlstash.tree.nodes import SCALARS


class Watch:
    def __init__(self) -> None:
        self._numbers: dict[str, str] = {}  # the script's, by path
        self._fresh = FreshState()
        self._code: dict[str, Any] = {}
        self._digests: dict[str, digests.Digest] = {}
        self._compared: set[str] = set()  # with the last start's

    def begin(self, values: dict[str, Any], fresh: FreshState) -> None:
        self._fresh = fresh
        for name, value in values.items():
            if kinds.is_code(value):
                self._code[name] = value
            elif not digests.holds_blank_buffer(value, fresh.is_in_state):
                self._digests[name] = digests.digest(value, fresh.is_in_state)
                if not (id(value) in fresh.config or fresh.is_in_state(value) or _differs_at_each_start(value)):
                    self._compared.add(name)

    def note_numbers(self, values: dict[str, Any]) -> None:
        self._numbers = _numbers(values)

    def steady_numbers(self, state: dict[str, Any]) -> dict[str, str]:
        """Return those that are still as the script gave them, by path."""
        return dict(sorted(_numbers(state).items() & self._numbers.items()))

    def overridden_numbers(self, steady: dict[str, str], restored: dict[str, Any]) -> list[str]:
        """Return those of the last start's steady ones that the script has edited, in vain."""
        still_old = sorted(_numbers(restored).items() & steady.items())
        return [path for path, number in still_old if self._numbers.get(path, number) != number]

    def has(self, name: str) -> bool:
        return name in self._digests

    def is_unchanged(self, name: str, value: object) -> bool:
        """Once it has changed, it is no longer watched."""
        if name in self._code:
            is_unchanged = value is self._code[name]
        else:
            is_unchanged = (
                name in self._digests and digests.digest(value, self._fresh.is_in_state) == self._digests[name]
            )
        if not is_unchanged:
            self.forget(name)
        return is_unchanged

    def forget(self, name: str) -> None:
        self._code.pop(name, None)
        self._digests.pop(name, None)

    def digests(self) -> dict[str, bytes]:
        return {name: digest.value for name, digest in self._digests.items() if name in self._compared}

    def looks_like_a_setting(self, name: str, value: object) -> bool:
        """For a variable that a checkpoint does not know. A list or an array may be there to be filled."""
        if name not in self._digests:
            return name in self._code
        return type(value) in SCALARS or isinstance(value, tuple | os.PathLike) or self._fresh.is_settings(value)

    def differing(self, saved: dict[str, bytes]) -> tuple[list[str], list[str]]:
        """Return those that the script now gives another value: the ones with arrays, and the rest."""
        names = [name for name, digest in self.digests().items() if saved.get(name, digest) != digest]
        arrays = [name for name in names if self._digests[name].array_bytes]
        return arrays, [name for name in names if name not in arrays]


def _numbers(variables: dict[str, Any]) -> dict[str, str]:
    found = [pair for name, value in variables.items() for pair in kinds.numbers_in(name, value)]
    return {path: float(number).hex() for path, number in found if abs(number) < 1e300 and not is_clock_reading(number)}


def _differs_at_each_start(value: object) -> bool:
    """Text is mostly the names of runs and folders."""
    return isinstance(value, str | os.PathLike) or is_clock_reading(value)
