"""After a resume, gives the script's edits their effect, or warns of them.

Each value is known three times: as the saving script first had it, as this script first has it, and as it was resumed.
Where the first two agree, nothing was edited and the resumed value stays, whatever training did with it. Otherwise the
script's value counts if training had left the old one alone.
"""

import re
from collections.abc import Callable, Set

import msgspec

from rlstash.errors import InexactWarning, warn
from rlstash.sb3.survey import ARGUMENTS, SHAPE, Found
from rlstash.text import encodable, listed
from rlstash.tree.nodes import distrust

Values = dict[str, Found]  # by path

_TRAINED = "(trained)"  # the mark of a value that an earlier `learn` changed, so that it tells nothing of the script
_SHOWN = 6
_NOT_TYPED = re.compile(r"\.\d{12}|\b[0-9a-f]{16}$")  # in a mark: a fraction of full length, or the digest of much data


class Settings:
    """The first values of one `learn`.

    Args:
        survey: lists the live values.
        trained: the paths of those that this process's earlier calls of `learn` changed.

    Attributes:
        encoded: the first values' marks, for a checkpoint. They are encoded once, so that a save has no work to do.
    """

    def __init__(self, survey: Callable[[], Values], trained: Set[str]) -> None:
        self._survey = survey
        self.script = survey()
        self._trained = trained
        self._keep(_marks(self.script) | dict.fromkeys(trained, _TRAINED))

    def _keep(self, marks: dict[str, str]) -> None:
        self._first = marks
        self.encoded = msgspec.msgpack.encode({encodable(path): encodable(mark) for path, mark in marks.items()})

    def trained(self) -> set[str]:
        """Return the paths of the values that training has changed by now."""
        now = _marks(self._survey())
        return {path for path in now.keys() | self._first.keys() if now.get(path) != self._first.get(path)}

    def merge(self, old: dict[str, str], where: str, *, is_later_call: bool, other_callbacks: bool) -> None:
        """Apply the edits since the script whose first values were `old`. The state has just been resumed.

        Args:
            where: the checkpoint, for the warning.
            is_later_call: earlier calls of `learn` were skipped, so the callbacks have not seen what those left.
            other_callbacks: callbacks have come or gone, and with them what they set when training starts.
        """
        new = _marks(self.script)
        unknown = {*self._trained, *(path for path, mark in old.items() if mark == _TRAINED)}
        if is_later_call:
            unknown.update(path for path, found in self.script.items() if found.place.is_copied)
        edited = [path for path in new | old if old.get(path) != new.get(path) and path not in unknown]
        merge = _Merge(old, self.script, self._survey() if edited else {})
        merge.run(edited)
        self._keep(merge.first | dict.fromkeys(self._trained, _TRAINED))
        lost = merge.lost if other_callbacks else merge.lost + merge.overtaken
        if lost:
            warn(
                f"The script has changed since {where}, but the stored values count: "
                f"{listed(lost, _SHOWN, '; ')}. To change one, set it from a callback, or start another run.",
                InexactWarning,
            )


def decode(encoded: bytes) -> dict[str, str]:
    with distrust():
        return msgspec.msgpack.decode(encoded, type=dict[str, str])


class _Merge:
    """Sorts out the edits of one resume.

    Attributes:
        first: the marks to store from now on. An edit that did not count is found again by the next resume.
        lost: for each edit that cannot be applied, its part of the warning.
        overtaken: the same for edits of values that training has changed since.
    """

    def __init__(self, old: dict[str, str], script: Values, resumed: Values) -> None:
        self._old = old
        self._script = script
        self._resumed = resumed
        self._new = _marks(script)
        self._now = _marks(resumed)
        self.first = dict(old)
        self.lost: list[str] = []
        self.overtaken: list[str] = []

    def run(self, edited: list[str]) -> None:
        edited_set = set(edited)
        outermost = [path for path in edited if not _lies_in(path, edited_set)]
        by_env: dict[str | None, list[str]] = {}
        for path in outermost:
            if found := self._script.get(path) or self._resumed.get(path):
                by_env.setdefault(found.place.env, []).append(path)
        for path in by_env.pop(None, []):
            self._settle(path, allowed=True)
        for paths in by_env.values():
            self._settle_env(paths)

    def _settle_env(self, paths: list[str]) -> None:
        """An env's values depend on each other, so it takes all of its edits or none."""
        arguments = [path for path in paths if f"/{ARGUMENTS}" in path]
        shapes = [path for path in paths if path.endswith(SHAPE)]
        values = [path for path in paths if path not in arguments and path not in shapes]
        has_new_argument = any(path in self._script and self._script[path].place.is_given for path in values)
        # The stored state may not fit other shapes.
        allowed = has_new_argument and not shapes and not any(map(self._may_be_drawn, values))
        taken = [path for path in values if self._settle(path, allowed)]
        shown = {self._new.get(path) for path in values} | {self._old.get(path) for path in taken}
        for path in arguments:
            if (self._new.get(path) or self._old[path]) in shown:  # an attribute has spoken for it
                self._adopt(path)
            else:
                self.lost.append(f"{self._edit(path)}, an argument that may have no effect")

    def _may_be_drawn(self, path: str) -> bool:
        """Say whether the script may have drawn an env's argument at random, so that nobody edited it."""
        seed = self._new.get("model/seed")
        if seed == repr(None) or seed != self._old.get("model/seed"):
            return True
        return bool(_NOT_TYPED.search(self._new.get(path, "")))

    def _settle(self, path: str, allowed: bool) -> bool:
        """Return whether the script's value counts."""
        script = self._script.get(path)
        resumed = self._resumed.get(path)
        if _subtree(self._now, path) == _subtree(self._new, path):
            self._adopt(path)
            return True
        if _subtree(self._now, path) != _subtree(self._old, path):
            if script is not None and script.place.is_given:
                self.overtaken.append(f"{self._edit(path)}, which training has changed")
            return False
        if allowed and _put(script, resumed):
            self._adopt(path)
            return True
        self.lost.append(f"{self._edit(path)}, which is not safe to change in mid-run")
        return False

    def _adopt(self, path: str) -> None:
        for each in _subtree(self.first, path):
            del self.first[each]
        self.first |= _subtree(self._new, path)

    def _edit(self, path: str) -> str:
        old = self._old.get(path, "nothing")
        new = self._new.get(path) or "nothing"
        return f"{path!r} ({old} to {new})"


def _marks(values: Values) -> dict[str, str]:
    return {path: found.mark for path, found in values.items()}


def _subtree(marks: dict[str, str], path: str) -> dict[str, str]:
    prefix = f"{path}/"
    return {each: mark for each, mark in marks.items() if each == path or each.startswith(prefix)}


def _lies_in(path: str, others: set[str]) -> bool:
    while path := path.rpartition("/")[0]:
        if path in others:
            return True
    return False


def _put(script: Found | None, resumed: Found | None) -> bool:
    """Put the script's value in the place of the resumed one. Either may be missing. Return whether that worked."""
    found = resumed or script
    if found is None or found.place.holder is None:
        return False
    place = found.place
    if script is None:
        if isinstance(place.holder, dict):  # whereas an attribute that nothing reads does no harm
            del place.holder[place.key]
        return True
    if resumed is not None and script.value is resumed.value:
        return False  # the restore has refilled the script's own container
    place.put(script.value)
    return True
