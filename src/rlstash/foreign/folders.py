"""One view of a folder, whether it lies in a storage or in an archive. Nothing is ever unpacked to disk."""

import io
import struct
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from rlstash.errors import CorruptCheckpoint, UnsupportedFormat
from rlstash.foreign.files import File, Stream, stored_file
from rlstash.foreign.limits import check_depth
from rlstash.storage import Storage
from rlstash.threads import lazy

_LITTER = ("._", ".DS_Store", "__MACOSX")


@dataclass(frozen=True)
class Folder:
    where: str
    path: str  # empty, or ends in a slash
    lister: Callable[[str], list[str]]
    getter: Callable[[str], File]
    on_disk: bool = False  # if so, `where` is its path
    members: dict[str, File] = field(default_factory=dict)  # of an archive's root: all its files, by their own names

    @property
    def name(self) -> str:
        return self.where.rpartition("/")[2]

    @lazy
    def names(self) -> list[str]:
        """What is directly inside, with `/` after folders, and without what file managers leave behind."""
        found = self.lister(self.path.rstrip("/"))
        return sorted(name for name in found if not name.startswith(_LITTER))

    def __contains__(self, name: str) -> bool:
        return name in self._set

    @lazy
    def _set(self) -> set[str]:
        return set(self.names)

    def file(self, name: str) -> File:
        if name not in self:
            raise CorruptCheckpoint(f"{self.where} is incomplete: {name!r} is missing. Copy or download it again.")
        return self.getter(self.path + name)

    def folder(self, name: str) -> "Folder":
        name = name.rstrip("/")
        check_depth(10 * self.path.count("/"))  # links can make a folder hold itself
        return Folder(f"{self.where}/{name}", f"{self.path}{name}/", self.lister, self.getter, self.on_disk)

    def subfolders(self) -> list["Folder"]:
        return [self.folder(name) for name in self.names if name.endswith("/") and not name.startswith(".")]


def stored_folder(storage: Storage, name: str) -> Folder:
    where = f"{storage.url.rstrip('/')}/{name}".rstrip("/")
    return Folder(
        where, f"{name}/" if name else "", storage.list, partial(stored_file, storage), "://" not in storage.url
    )


class _Member(zipfile.ZipExtFile):
    """Seeks by reading. From Python 3.12 on, zipfile's own seek skips bytes, and so turns the checksum off."""

    def __init__(self, raw: Stream, member: zipfile.ZipInfo) -> None:
        self._raw, self._member, self._start = raw, member, raw.tell()
        self._rewind()

    def _rewind(self) -> None:
        self._raw.seek(self._start)
        super().__init__(self._raw, "r", self._member)
        if not self._member.CRC:  # torch can be told to write none
            self._expected_crc = None

    def seek(self, offset: int, whence: int = 0) -> int:
        target = offset + (0, self.tell(), self._member.file_size)[whence]
        if target < self.tell():
            self._rewind()
        while self.tell() < target and self.read(min(1 << 22, target - self.tell())):
            pass
        return self.tell()


def open_zip(file: File) -> Folder:
    file = file.seekable()
    with file.open() as stream:
        try:
            members = zipfile.ZipFile(stream).infolist()
        except zipfile.BadZipFile as error:
            raise EOFError(f"it starts as a zip, but the list of members at its end is not there ({error})") from None
        if min((member.header_offset for member in members), default=0):  # zipfile takes the last list that it finds
            raise EOFError("it starts as a zip, but the list of members at its end is that of a zip inside it")
        for member in members:
            if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise UnsupportedFormat(f"{file.where} is encrypted, or compressed in a rare way. Unzip it first.")
            file.expect(member.header_offset + member.compress_size, f"the member {member.filename!r}")
            if member.file_size > member.compress_size * (1040 if member.compress_type else 1):
                raise ValueError(f"the member {member.filename!r} claims more bytes than it can hold")
        if sum(member.compress_size for member in members) > file.measure():
            raise ValueError("its members overlap")
        file.budget.check(sum(member.file_size for member in members))

    @contextmanager
    def opener(member: zipfile.ZipInfo) -> Iterator[Stream]:
        # Not through a ZipFile, which would have to stay open, or list its members anew for each one.
        with file.opener() as raw:
            raw.seek(member.header_offset)
            magic, *lengths = struct.unpack("<4s22xHH", file.take(raw, 30))
            if magic != b"PK\3\4":
                raise ValueError("its header in the zip is not where it should be")
            raw.seek(sum(lengths), io.SEEK_CUR)
            yield cast(Stream, _Member(raw, member))

    return _archive(file, {m.filename: (partial(opener, m), m.file_size) for m in members})


def open_tar(file: File) -> Folder:
    file = file.seekable()
    members = {}

    def opener(member: tarfile.TarInfo) -> Stream:
        with file.opener() as raw:
            raw.seek(member.offset_data)
            return io.BytesIO(file.take(raw, member.size))

    with file.open() as stream:
        try:
            with tarfile.open(fileobj=stream, mode="r:", tarinfo=_checked_header(file)) as archive:
                for member in archive:
                    if member.isreg() and not member.issparse():  # never links
                        members[member.name] = (partial(opener, member), member.size)
        except tarfile.ReadError as error:
            raise EOFError(f"it starts as a tar, but is not whole ({error})") from None
    return _archive(file, members)


def _checked_header(file: File) -> type[tarfile.TarInfo]:
    class Header(tarfile.TarInfo):
        def _proc_member(self, archive: tarfile.TarFile) -> object:
            # tarfile trusts sizes: it allocates that of a long name, and a negative one makes it loop.
            if self.size < 0:
                raise ValueError("a member's size is negative")
            file.expect(self.size, f"the member {self.name!r}")
            file.budget.count(100)
            return super()._proc_member(archive)  # type: ignore[misc]

    return Header


def _archive(file: File, members: dict[str, tuple[Any, int]]) -> Folder:
    files: dict[str, File] = {}
    named: dict[str, File] = {}
    listings: dict[str, set[str]] = {}
    for name, (opener, size) in members.items():
        parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
        if ".." in parts:
            raise ValueError(f"the name of its member {name!r} leads outside the archive")
        check_depth(len(parts))
        if parts and not name.endswith("/") and not (parts[0].startswith(_LITTER) or parts[-1].startswith(_LITTER)):
            path = "/".join(parts)
            files[path] = named[name] = file.inner(opener, size, name=parts[-1], where=f"{file.where}/{path}")
            for depth, part in enumerate(parts):
                listings.setdefault("/".join(parts[:depth]), set()).add(part + "/" * (depth < len(parts) - 1))
    return Folder(file.where, "", lambda path: list(listings.get(path, ())), files.__getitem__, members=named)
