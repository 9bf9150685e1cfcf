"""One view of a folder, whether it lies in a storage or in an archive."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from rlstash.errors import CheckpointNotFound, CorruptCheckpoint
from rlstash.foreign.files import InputFile, stored_file
from rlstash.foreign.limits import check_depth
from rlstash.storage import Storage, locate_file
from rlstash.threads import lazy

FILE_MANAGER_PREFIXES = ("._", ".DS_Store", "__MACOSX")
_LEVELS_PER_FOLDER = 10  # a folder counts as this many levels of nesting


@dataclass(frozen=True)
class InputFolder:
    """A folder that another tool wrote. `lister` and `getter` take paths from the root of its storage or archive."""

    where: str
    path: str  # empty, or ends in a slash
    lister: Callable[[str], list[str]]
    getter: Callable[[str], InputFile]
    on_disk: bool = False  # if so, `where` is its path
    # Only at an archive's root: all its files, by the names that they have in it.
    members: dict[str, InputFile] = field(default_factory=dict)
    storage: Storage | None = None  # None in an archive

    @property
    def name(self) -> str:
        return self.where.rpartition("/")[2]

    @lazy
    def names(self) -> list[str]:
        """What is directly inside, with `/` after folders, and without what file managers leave behind."""
        found = self.lister(self.path.rstrip("/"))
        return sorted(name for name in found if not name.startswith(FILE_MANAGER_PREFIXES))

    def __contains__(self, name: str) -> bool:
        return name in self._name_set

    @lazy
    def _name_set(self) -> set[str]:
        return set(self.names)

    def file(self, name: str) -> InputFile:
        if name not in self:
            raise self.incomplete(name)
        return self.getter(self.path + name)

    def incomplete(self, missing: str) -> CorruptCheckpoint:
        return CorruptCheckpoint(f"{self.where} is incomplete: {missing!r} is missing. Copy or download it again.")

    def folder(self, name: str) -> "InputFolder":
        name = name.rstrip("/")
        check_depth(_LEVELS_PER_FOLDER * self.path.count("/"))  # links can make a folder hold itself
        return replace(self, where=f"{self.where}/{name}", path=f"{self.path}{name}/", members={})

    def parent(self) -> "InputFolder | None":
        """Return the folder that holds this one. Nothing leads out of an archive."""
        if self.path:
            above = self.path.rstrip("/").rpartition("/")[0]
            return replace(self, where=self.where.rpartition("/")[0], path=above and f"{above}/", members={})
        if self.storage is None:
            return None
        storage, name = locate_file(self.storage.url)
        return stored_folder(storage, "") if name else None

    def find(self, path: str) -> InputFile | None:
        """Return the file at `path` below this folder, if it is there. It takes no listing."""
        try:
            return self.getter(self.path + path)
        except (KeyError, CheckpointNotFound):
            return None

    def subfolders(self) -> list["InputFolder"]:
        return [self.folder(name) for name in self.names if name.endswith("/") and not name.startswith(".")]


def stored_folder(storage: Storage, name: str) -> InputFolder:
    where = f"{storage.url.rstrip('/')}/{name}".rstrip("/")
    path = f"{name}/" if name else ""
    on_disk = "://" not in storage.url
    return InputFolder(where, path, storage.list, partial(stored_file, storage), on_disk, storage=storage)
