"""Zips and tars, as folders. Nothing is ever unpacked to disk."""

import io
import struct
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

from rlstash.errors import UnsupportedFormat, warn
from rlstash.foreign.files import InputFile, Opener, Stream
from rlstash.foreign.folders import FILE_MANAGER_PREFIXES, InputFolder
from rlstash.foreign.limits import NotRead, check_depth
from rlstash.text import quoted

ZIP_MAGIC = b"PK\3\4"
_ZIP_HEADER = struct.Struct("<4s22xHH")  # the magic, and the lengths of the name and of the extra field
_END_MAGIC = b"PK\5\6"
_END_SIZE = 22  # of the record that ends a zip
_ZIP_ENCRYPTED = 1  # a flag
_MAX_EXPANSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1040}
_SKIPPED_AT_ONCE = 4 << 20
_TAR_HEADER_COST = 100  # in values: tarfile is slow


class _Member(NamedTuple):
    opener: Opener
    size: int


def open_zip(file: InputFile) -> InputFolder:
    file = file.seekable()
    with file.open() as stream:
        entries = _zip_entries(stream)
        for entry in entries:
            _check_zip_entry(file, entry)
        if sum(entry.compress_size for entry in entries) > file.measure():
            raise ValueError("its members overlap")
        file.budget.check(sum(entry.file_size for entry in entries))
    members = {entry.filename: _Member(partial(_open_in_zip, file, entry), entry.file_size) for entry in entries}
    return _as_folder(file, members)


def _zip_entries(stream: Stream) -> list[zipfile.ZipInfo]:
    try:
        entries = zipfile.ZipFile(stream).infolist()
    except zipfile.BadZipFile as error:
        raise EOFError(f"it starts as a zip, but the list of members at its end is not there ({error})") from None
    first_offset = min((entry.header_offset for entry in entries), default=0)
    if first_offset != 0:  # zipfile takes the last list that it finds
        stream.seek(max(0, first_offset - _END_SIZE))
        if stream.read(len(_END_MAGIC)) == _END_MAGIC:
            raise NotRead("it is several zips in a row, as two `torch.save` calls on one open file write")
        raise EOFError("it starts as a zip, but the list of members at its end is that of a zip inside it")
    return entries


def _check_zip_entry(file: InputFile, entry: zipfile.ZipInfo) -> None:
    if entry.flag_bits & _ZIP_ENCRYPTED or entry.compress_type not in _MAX_EXPANSION:
        raise UnsupportedFormat(f"{file.where} is encrypted, or compressed in a rare way. Unzip it first.")
    file.expect(entry.header_offset + entry.compress_size, f"the member {entry.filename!r}")
    if entry.file_size > entry.compress_size * _MAX_EXPANSION[entry.compress_type]:
        raise ValueError(f"the member {entry.filename!r} claims more bytes than it can hold")


@contextmanager
def _open_in_zip(file: InputFile, entry: zipfile.ZipInfo) -> Iterator[Stream]:
    """Not through a ZipFile, which would have to stay open, or list its members anew for each one."""
    with file.opener() as raw:
        raw.seek(entry.header_offset)
        magic, name_length, extra_length = _ZIP_HEADER.unpack(file.take(raw, _ZIP_HEADER.size))
        if magic != ZIP_MAGIC:
            raise ValueError("its header in the zip is not where it should be")
        raw.seek(name_length + extra_length, io.SEEK_CUR)
        yield cast(Stream, _ZipStream(raw, entry))


class _ZipStream(zipfile.ZipExtFile):
    """Seeks by reading. From Python 3.12 on, zipfile's own seek skips bytes, and so turns the checksum off."""

    def __init__(self, raw: Stream, entry: zipfile.ZipInfo) -> None:
        self._raw = raw
        self._entry = entry
        self._start = raw.tell()
        self._rewind()

    def _rewind(self) -> None:
        self._raw.seek(self._start)
        super().__init__(self._raw, "r", self._entry)
        if not self._entry.CRC:  # torch can be told to write none
            self._expected_crc = None

    def seek(self, offset: int, whence: int = 0) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self.tell(), io.SEEK_END: self._entry.file_size}
        target = origins[whence] + offset
        if target < self.tell():
            self._rewind()
        while self.tell() < target and self.read(min(_SKIPPED_AT_ONCE, target - self.tell())):
            pass
        return self.tell()


def open_tar(file: InputFile) -> InputFolder:
    file = file.seekable()
    members = {}
    left_out = []
    with file.open() as stream:
        try:
            with tarfile.open(fileobj=stream, mode="r:", tarinfo=_checked_header(file)) as archive:
                for entry in archive:
                    if entry.isreg() and not entry.issparse():  # never links
                        members[entry.name] = _Member(partial(_open_in_tar, file, entry), entry.size)
                    elif entry.islnk() or entry.issparse():
                        left_out.append(entry.name)
        except tarfile.ReadError as error:
            raise EOFError(f"it starts as a tar, but is not whole ({error})") from None
    if left_out:
        warn(f"The hard links and sparse files in {file.where} are left out: {quoted(left_out)}. Unpack it first.")
    return _as_folder(file, members)


def _open_in_tar(file: InputFile, entry: tarfile.TarInfo) -> Stream:
    with file.opener() as raw:
        raw.seek(entry.offset_data)
        return io.BytesIO(file.take(raw, entry.size))


def _checked_header(file: InputFile) -> type[tarfile.TarInfo]:
    class Header(tarfile.TarInfo):
        def _proc_member(self, archive: tarfile.TarFile) -> object:
            # tarfile trusts sizes: it allocates that of a long name, and a negative one makes it loop.
            if self.size < 0:
                raise ValueError("a member's size is negative")
            file.expect(self.size, f"the member {self.name!r}")
            file.budget.count(_TAR_HEADER_COST)
            return super()._proc_member(archive)  # type: ignore[misc]

    return Header


def _as_folder(archive: InputFile, members: dict[str, _Member]) -> InputFolder:
    by_path: dict[str, InputFile] = {}
    by_own_name: dict[str, InputFile] = {}
    listings: dict[str, set[str]] = {}
    for name, member in members.items():
        parts = _path_parts(name)
        if not parts or name.endswith("/"):
            continue
        *folders, base = parts
        if parts[0].startswith(FILE_MANAGER_PREFIXES) or base.startswith(FILE_MANAGER_PREFIXES):
            continue
        path = "/".join(parts)
        file = replace(archive.inner(member.opener, member.size), name=base, where=f"{archive.where}/{path}")
        by_path[path] = file
        by_own_name[name] = file
        for depth, folder in enumerate(folders):
            listings.setdefault("/".join(folders[:depth]), set()).add(f"{folder}/")
        listings.setdefault("/".join(folders), set()).add(base)

    def lister(path: str) -> list[str]:
        return list(listings.get(path, ()))

    return InputFolder(archive.where, "", lister, by_path.__getitem__, members=by_own_name)


def _path_parts(name: str) -> list[str]:
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
    if ".." in parts:
        raise ValueError(f"the name of its member {name!r} leads outside the archive")
    check_depth(len(parts))
    return parts
