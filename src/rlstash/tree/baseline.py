"""How parts of the fresh state looked, so that a save can tell which of them training has changed."""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from rlstash.tree import digests
from rlstash.tree.digests import Digest
from rlstash.tree.nodes import SCALARS
from rlstash.tree.references import Reference, reference

log = logging.getLogger("rlstash")

ITSELF = ""  # as the name of a part: the whole object
_SLOW_SECONDS = 0.5
_SLOW = "Each save takes %.1f s to see that %r is unchanged. If it always is, call rlstash.register(%s, skip=[%r])."


class _Look(NamedTuple):
    digest: bytes
    objects: tuple[int, ...]  # the ids of the tracked objects in it: to point at an equal one is a change too


class _Holder(NamedTuple):
    get: Reference
    looks: dict[str, _Look | None]  # by the part's name; None once it has changed


class Baseline:
    """A part goes by its holder and its name there. One that was never noted counts as changed.

    Args:
        is_in_state: tells the live objects that are stored in any case. A digest stops at those.
        is_tracked: tells the objects whose identity counts.
    """

    def __init__(self, is_in_state: Callable[[object], bool], is_tracked: Callable[[object], bool]) -> None:
        self._is_in_state = is_in_state
        self._is_tracked = is_tracked
        self._has_advised = False
        self._holders: dict[int, _Holder] = {}

    def note(self, holder: object, parts: dict[str, Any]) -> None:
        _, looks = self._holders.setdefault(id(holder), _Holder(reference(holder), {}))
        for name, part in parts.items():
            is_a_buffer = digests.holds_blank_buffer(part, partial(self._stops_at, holder))
            looks[name] = None if is_a_buffer else self._look(holder, part)

    def inherit(self, earlier: "Baseline", but: Callable[[object], bool]) -> None:
        """Go by an earlier look for the objects that it saw too, which training may have changed since."""
        for key, holder in earlier._holders.items():
            if key in self._holders and holder.get() is self._holders[key].get() and not but(holder.get()):
                self._holders[key] = holder

    def note_change(self, holder: object, name: str) -> None:
        looks = self._looks(holder)
        if name in looks:
            looks[name] = None

    def unchanged(self, holder: object, name: str, part: object) -> bytes | None:
        """Return the digest of a part that is still as the script built it, and else None."""
        first = self._looks(holder).get(name)
        if first is None:
            return None
        began = time.perf_counter()
        if first != self._look(holder, part):
            self.note_change(holder, name)
            return None
        seconds = time.perf_counter() - began
        if seconds > _SLOW_SECONDS and name != ITSELF and not self._has_advised:
            self._has_advised = True
            log.warning(_SLOW, seconds, name, type(holder).__name__, name)
        return first.digest

    def forget(self, key: int) -> None:
        self._holders.pop(key, None)

    def first_digest(self, holder: object, name: str) -> bytes | None:
        """Return the digest that a part had in the fresh state, unless it has been seen to change."""
        first = self._looks(holder).get(name)
        return first and first.digest

    def objects_in(self, holder: object, name: str) -> tuple[int, ...]:
        """Return the ids of the tracked objects in an unchanged part."""
        first = self._looks(holder).get(name)
        return first.objects if first else ()

    def removed(self, holder: object, parts: dict[str, Any]) -> list[str]:
        return [name for name in self._looks(holder) if name not in parts and name != ITSELF]

    def digest(self, holder: object, part: object) -> Digest:
        return digests.digest(part, partial(self._stops_at, holder))

    def _looks(self, holder: object) -> dict[str, _Look | None]:
        noted = self._holders.get(id(holder))
        return noted.looks if noted is not None and noted.get() is holder else {}

    def _stops_at(self, holder: object, value: object) -> bool:
        return value is holder or self._is_in_state(value)

    def _look(self, holder: object, part: object) -> _Look:
        if type(part) in SCALARS:
            return _Look(digests.of_scalar(part), ())
        objects = [id(part)] if self._is_tracked(part) else []

        def stops_at(value: object) -> bool:
            if self._is_tracked(value):
                objects.append(id(value))
            return self._stops_at(holder, value)

        return _Look(digests.digest(part, stops_at).value, tuple(objects))
