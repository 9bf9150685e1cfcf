"""One view of a folder, whether it lies in a storage or in an archive."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from rlstash.errors import CorruptCheckpoint
from rlstash.foreign.files import InputFile, stored_file
from rlstash.foreign.limits import check_depth
from rlstash.storage import Storage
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
        return InputFolder(f"{self.where}/{name}", f"{self.path}{name}/", self.lister, self.getter, self.on_disk)

    def subfolders(self) -> list["InputFolder"]:
        return [self.folder(name) for name in self.names if name.endswith("/") and not name.startswith(".")]


def stored_folder(storage: Storage, name: str) -> InputFolder:
    where = f"{storage.url.rstrip('/')}/{name}".rstrip("/")
    path = f"{name}/" if name else ""
    return InputFolder(where, path, storage.list, partial(stored_file, storage), on_disk="://" not in storage.url)
