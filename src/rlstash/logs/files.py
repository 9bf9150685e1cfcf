"""Log files on disk: telling one from another, and moving and cutting them."""

import errno
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

_FIRST_TIME = struct.Struct("<13xd")  # after a record's length and checksum, and the tag of an event's first field
_BLOCK_BYTES = 1 << 20


class EventFile(NamedTuple):
    """The first `size` bytes of one of TensorBoard's files."""

    path: Path
    identity: str
    size: int

    @classmethod
    def whole(cls, path: Path) -> "EventFile":
        size = path.stat().st_size
        return cls(path, identity_of(path) or "", size)

    def in_folder(self, folder: Path, rank: int) -> "EventFile":
        """TensorBoard reads files by name. This one sorts by age, and before any that a writer makes in that second.

        Ranks that share a folder make their files at the same moment, and so may have equal identities.
        """
        seconds, _, fraction = self.identity.partition(".")
        name = f"events.out.tfevents.{seconds}.-{fraction}.rlstash"
        return self._replace(path=folder / (f"{name}.{rank}" if rank else name))


def is_event_file(path: Path) -> bool:
    return "tfevents" in path.name


def identity_of(path: Path) -> str | None:
    """Return what tells a log from any other, however it grows or moves: its first event's time, or its first row.

    It is empty if the log is, and None if there is no such file.
    """
    try:
        with path.open("rb") as file:
            if not is_event_file(path):
                return first_row(file)
            head = file.read(_FIRST_TIME.size)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    if len(head) < _FIRST_TIME.size:
        return ""
    (time,) = _FIRST_TIME.unpack(head)
    return f"{time:.6f}"


def first_row(table: BinaryIO) -> str:
    line = table.readline()
    if not line.startswith(b"{"):  # a CSV file's header
        line = table.readline()
    return line.rstrip(b",\r\n").decode(errors="replace")  # each new column adds a comma to the old rows


def move(source: Path, target: EventFile) -> None:
    """Cut a file to the target's size, and give it the target's path. After a kill it is at one path, or at both."""
    if source.stat().st_size > target.size:
        os.truncate(source, target.size)
    target.path.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.replace(target.path)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        copy(source, target)
        source.unlink()


def copy(source: Path, target: EventFile) -> None:
    target.path.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.path.with_name(f".rlstash-{target.identity}.tmp")  # TensorBoard would read the usual name
    with source.open("rb") as old, temporary.open("wb") as new:
        while block := old.read(min(_BLOCK_BYTES, target.size - new.tell())):
            new.write(block)
    temporary.replace(target.path)


def remove_if_empty(folder: Path) -> None:
    """Empty subfolders go with it, since a kill may have come between moving their files and removing them."""
    if not any(names for _, _, names in os.walk(folder)):
        for path, _, _ in os.walk(folder, topdown=False):
            with suppress(OSError):
                os.rmdir(path)
