"""Keeping up with a folder of many names, at a cost that follows what changed in it."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from rlstash.storage.base import Storage
from rlstash.storage.mirror import Mirror
from rlstash.storage.names import Names, Range

FEW = 200  # this many names may be listed on every occasion


class Allowance:
    """Spreads the cost of full listings: a folder of ten times `FEW` names gets one on every tenth occasion."""

    def __init__(self) -> None:
        self._saved_up = 0

    def covers(self, names: int) -> bool:
        self._saved_up += FEW
        if self._saved_up < names:
            return False
        self._saved_up = 0
        return True


class Listing:
    """The names in a folder, as far as they are known. Changes are given as `{name: whether it is there}`.

    Attributes:
        is_complete: the last `refresh` covered the whole folder.
    """

    def __init__(self, storage: Storage, folder: str, names: Iterable[str]) -> None:
        self.is_complete = True
        self._storage = storage
        self._folder = folder
        self._names = Names(names)
        self._allowance = Allowance()
        self._mirror: Mirror | None = None
        self._count: int | None = None  # how far the mirror's changes have been taken

    @property
    def names(self) -> list[str]:
        return self._names.ordered

    def refresh(self, ranges: Sequence[Range] | None = None) -> dict[str, bool]:
        """List again, and return what changed. With `ranges`, the other names are left for later if they are costly."""
        changes = self._ask_mirror()
        self.is_complete = changes is not None or ranges is None or self._allowance.covers(len(self._names.all))
        if changes is None:
            changes = self._list(None if self.is_complete else ranges)
        return self._put(changes)

    def assume(self, changes: dict[str, bool]) -> dict[str, bool]:
        """Take the caller's word for its own writes, unless a mirror will show them. Return what changed."""
        return {} if self._mirror else self._put(changes)

    def _ask_mirror(self) -> dict[str, bool] | None:
        mirror = self._storage.mirror(self._folder) if len(self._names.all) > FEW else None
        count = self._count if mirror is self._mirror else None
        self._mirror = None
        if mirror is None:
            return None
        with suppress(OSError):  # a listing will do, or say what is wrong
            changes, self._count = mirror.differences(self._names.all, count)
            self._mirror = mirror
            return changes
        return None

    def _list(self, ranges: Sequence[Range] | None) -> dict[str, bool]:
        if ranges is None:
            known = self._names.all
            listed = set(self._storage.list(self._folder))
        else:
            known = self._names.within(ranges)
            listed = self._storage.list_within(self._folder, ranges) if ranges else set()
        return {name: name in listed for name in known ^ listed}

    def _put(self, changes: dict[str, bool]) -> dict[str, bool]:
        return {name: changes[name] for name in sorted(changes) if self._names.put(name, changes[name])}
