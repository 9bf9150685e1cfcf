"""Finding the runs and pools that lie below a folder or a bucket's prefix."""

import os
import re
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

from rlstash.errors import StorageError
from rlstash.storage import Folder, Storage, locate
from rlstash.store.marks import kind_of
from rlstash.threads import parallel

_OWN_FOLDERS = {
    "run": {"control/", "packs/", "rlstash-damaged/"},
    "pool": {"members/", "catalogue/", "results/", "packs/"},
}
_BUCKET_THREADS = 32  # these requests are tiny, so their latency is all that counts
_SAMPLED_LEVELS = 8


class Found(NamedTuple):
    name: str  # its path from the folder that was searched
    url: str
    kind: str | None  # "run" or "pool"; None for a folder that cannot be listed
    problem: str | None = None  # why not
    is_outside: bool = False  # a link leads to it, out of the folder that was searched


def below(root: Storage, sample: int | None = None) -> list[Found]:
    """Return each run and pool once, by name, with the folders that cannot be listed. Hidden folders are skipped.

    Args:
        sample: look into only this many folders on each level, for a quick answer that may miss some.
    """
    if isinstance(root, Folder) and not os.path.isdir(root.url):
        return []
    walk = _Walk(root, sample)
    walk.descend(walk.without_links(_subfolders("", root.list())))
    while walk.links:  # last, so that a run is found under its own name and not as "latest"
        walk.descend(walk.take_links())
    return sorted(walk.found, key=lambda each: natural_order(each.name))


def threads_for(root: Storage) -> int:
    """Return how many runs are worth looking at together. On a disk, threads only fight over the interpreter."""
    return 1 if isinstance(root, Folder) else _BUCKET_THREADS


def natural_order(name: str) -> list[tuple[float, str]]:
    """A sort key that puts "seed2" before "seed10", and "0.0003" before "0.001"."""
    pieces = re.split(r"([0-9]+(?:\.[0-9]+)?)", name)
    return [(float(piece) if index % 2 else 0, piece) for index, piece in enumerate(pieces)]


class _Walk:
    def __init__(self, root: Storage, sample: int | None) -> None:
        self.found: list[Found] = []
        self.links: list[str] = []  # to folders, and not followed yet
        self._root = root
        self._sample = sample
        self._is_local = isinstance(root, Folder)
        self._real_root = self._real_path("")
        self._seen = {self._real_root}

    def descend(self, level: list[str]) -> None:
        """List these folders, and those below them, a level at a time."""
        while level := self._chosen(level):
            looks = parallel(partial(_look, self._root), level, threads_for(self._root))
            for found, _ in looks:
                if found is not None:
                    is_inside = self._real_path(found.name).startswith(self._real_root)
                    self.found.append(found._replace(is_outside=not is_inside))
            # Each parent's first child, then each one's second, so that a sample is not used up by one folder of logs.
            in_turns = zip_longest(*(subfolders for _, subfolders in looks))
            level = self.without_links([name for turn in in_turns for name in turn if name is not None])

    def without_links(self, names: list[str]) -> list[str]:
        """Put the links among these folders by for later."""
        links = {name for name in names if self._is_local and os.path.islink(_url(self._root, name))}
        self.links += sorted(links)
        return [name for name in names if name not in links]

    def take_links(self) -> list[str]:
        """One that leads to a folder above the root would bring in all that lies beside the root."""
        links, self.links = self.links, []
        return [name for name in links if not self._real_root.startswith(self._real_path(name))]

    def _chosen(self, level: list[str]) -> list[str]:
        if self._sample is not None:
            level = [name for name in level if name.count("/") < _SAMPLED_LEVELS][: self._sample]
        unseen = []
        for name in level:
            path = self._real_path(name)
            if path not in self._seen:
                self._seen.add(path)
                unseen.append(name)
        return unseen

    def _real_path(self, name: str) -> str:
        """It ends in a separator, so that it starts the paths below it and no others."""
        url = _url(self._root, name)
        return os.path.join(os.path.realpath(url), "") if self._is_local else url


def _look(root: Storage, name: str) -> tuple[Found | None, list[str]]:
    """Return what a folder is, and the folders in it that may hold more. A run may have a pool or a run inside."""
    url = _url(root, name)
    try:
        names = root.list(name)
        kind = _kind(url, names)
    except StorageError as error:
        return Found(name, url, None, str(error)), []
    if kind is None:
        return None, _subfolders(name, names)
    return Found(name, url, kind), _subfolders(name, [each for each in names if each not in _OWN_FOLDERS[kind]])


def _kind(url: str, names: list[str]) -> str | None:
    for kind in _OWN_FOLDERS:
        if f"rlstash-{kind}" in names:
            return kind
    if "control/" not in names:
        return None
    return kind_of(locate(url))  # a run may have lost its mark


def _subfolders(parent: str, names: list[str]) -> list[str]:
    folders = sorted(name.removesuffix("/") for name in names if name.endswith("/") and not name.startswith("."))
    return [f"{parent}/{name}" if parent else name for name in folders if name]


def _url(root: Storage, name: str) -> str:
    return f"{root.url.rstrip('/')}/{name}"
