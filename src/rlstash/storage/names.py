"""A folder's names in memory, in order."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Sequence

Range = tuple[str, str]  # the names that sort strictly between these two


class Names:
    def __init__(self, names: Iterable[str]) -> None:
        self.all = set(names)
        self.ordered = sorted(self.all)

    def put(self, name: str, is_there: bool) -> bool:
        """Add or remove a name, and say whether that changed anything."""
        if (name in self.all) == is_there:
            return False
        if is_there:
            self.all.add(name)
            insort(self.ordered, name)
        else:
            self.all.remove(name)
            del self.ordered[bisect_left(self.ordered, name)]
        return True

    def within(self, ranges: Sequence[Range]) -> set[str]:
        found: set[str] = set()
        for start, stop in ranges:
            found.update(self.ordered[bisect_right(self.ordered, start) : bisect_left(self.ordered, stop)])
        return found
