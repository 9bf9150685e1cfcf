"""Which packs a run's manifests name, counted as manifests come and go."""

from collections import Counter
from collections.abc import Iterable

from rlstash.store.format import Id
from rlstash.store.history import ControlFile, History


class PackUse:
    """A manifest that has gone counts until it is released: a listing may miss both it and the one that replaces it.

    Attributes:
        users: for each pack in use, how many manifests name it.
        unreadable: the manifests whose packs are not known.
    """

    def __init__(self, history: History) -> None:
        self.users: Counter[str] = Counter()
        self.unreadable: set[ControlFile] = set()
        self._history = history
        self._changed = history.track()
        self._counted: dict[Id, dict[ControlFile, list[str]]] = {}
        self._freed: set[str] = set()

    def count_new(self) -> None:
        for id in self._changed | {each.id for each in self.unreadable}:
            for manifest in self._history.pinned("manifest", id):
                self._count(manifest)

    def release_gone(self) -> None:
        """Count the new manifests, and release those that the history no longer has."""
        self.count_new()
        changed = list(self._changed)
        self._changed.clear()
        for id in changed:
            listed = self._history.pinned("manifest", id)
            self._release([each for each in self._counted.get(id, ()) if each not in listed])

    def release(self, manifests: list[ControlFile]) -> None:
        """Release manifests that were just deleted. Any that the next listing still shows count again."""
        self._release(manifests)
        self._changed.update(each.id for each in manifests)

    def take_freed(self) -> set[str]:
        """Return the packs that have lost their last user since the last call."""
        freed = {name for name in self._freed if name not in self.users}
        self._freed.clear()
        return freed

    def _count(self, manifest: ControlFile) -> None:
        if manifest in self._counted.get(manifest.id, ()) and manifest not in self.unreadable:
            return
        head = self._history.head_or_none(manifest)
        packs = head.packs if head else []
        self._counted.setdefault(manifest.id, {})[manifest] = packs
        self.users.update(packs)
        if head is None:
            self.unreadable.add(manifest)
        else:
            self.unreadable.discard(manifest)

    def _release(self, manifests: Iterable[ControlFile]) -> None:
        for manifest in manifests:
            self.unreadable.discard(manifest)
            counted = self._counted.pop(manifest.id, {})
            for name in counted.pop(manifest, ()):
                self.users[name] -= 1
                if not self.users[name]:
                    del self.users[name]
                    self._freed.add(name)
            if counted:
                self._counted[manifest.id] = counted
