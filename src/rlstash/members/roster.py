"""The pool's members in storage: a numbered log, to which a process appends by creating the next file."""

import difflib
import math
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import msgspec

from rlstash import store, threads
from rlstash.errors import CheckpointNotFound, CorruptCheckpoint, DamageWarning, StorageError, warn
from rlstash.storage import Storage

T = TypeVar("T")
Inline = tuple[Any, list[bytes]]  # a small tree: its structure and its blobs

PAGE = 128  # entries per catalogue file


class Added(msgspec.Struct, tag="added", frozen=True):
    name: bytes
    player: int
    parent: bytes | None
    meta: Inline
    key: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]+\Z")]  # names the policy's files
    digest: str
    time: float


class Cleared(msgspec.Struct, tag="cleared", frozen=True):
    """The files of these keys are being deleted as litter, so no later entry may use them."""

    keys: list[str]


Entry = Added | Cleared


class UnknownMember(CheckpointNotFound, KeyError):
    __str__ = Exception.__str__  # KeyError's shows the message in quotes


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def to_text(data: bytes) -> str:
    try:
        return data.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:
        raise CorruptCheckpoint(f"The pool is damaged: the stored name {data[:40]!r} is not text.") from None


def entry_file(index: int) -> str:
    return f"members/{index:08d}"


def page_file(page: int) -> str:
    return f"catalogue/{page:06d}"


def numbered(storage: Storage, folder: str) -> set[int]:
    return {int(name) for name in storage.list(folder) if re.fullmatch("[0-9]+", name)}


def read_entry(storage: Storage, index: int) -> Entry | None:
    try:
        return _read(storage, entry_file(index), Entry)  # type: ignore[arg-type]
    except CorruptCheckpoint as error:
        raise CorruptCheckpoint(f"{error} Moving the file out of the pool lets it go on without it.") from error


def read_page(storage: Storage, page: int) -> list[Entry | None] | None:
    return _read(storage, page_file(page), list[Entry | None])


def _read(storage: Storage, name: str, kind: type[T]) -> T | None:
    try:
        return store.decode(storage.read(name), kind, f"{storage.url}/{name}")
    except FileNotFoundError:
        return None


class Roster:
    """What has been read of the log. It only grows, so it may be read without the lock."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self.lock = storage, threading.RLock()
        self.entries: list[Entry | None] = []  # None where a file has been lost
        self.added: dict[str, Added] = {}
        self.names: list[str] = []
        self.by_player: dict[int, list[str]] = {}
        self.cleared: set[str] = set()
        self.refreshed, self._listed = -math.inf, False

    def refresh(self) -> None:
        with self.lock:
            started = time.monotonic()
            for _ in range(8 if self._listed else 0):  # asking for the next entry is one request, however long the log
                if (entry := read_entry(self.storage, len(self.entries))) is None:
                    break
                self._take(entry)
            else:
                self._read_listed()
            self.refreshed, self._listed = started, True

    def has(self, name: object) -> bool:
        if name not in self.added:
            self.refresh()
        return name in self.added

    def find(self, name: str) -> Added:
        if self.has(name):
            return self.added[name]
        near = difflib.get_close_matches(name, self.names[-1000:], 1)
        advice = f"Did you mean {near[0]!r}?" if near else "pool.members() and `rlstash pool members` list them."
        raise UnknownMember(f"The pool {self.storage.url!r} has no member named {name!r}. {advice}")

    def append(self, propose: Callable[[], Entry | None]) -> Entry | None:
        """Append what `propose` returns, if anything. It is asked again whenever another entry got in first."""
        with self.lock:
            self.refresh()
            while (entry := propose()) is not None:
                index, data = len(self.entries), store.encode(entry)
                try:
                    self.storage.create(entry_file(index), [data])
                except FileExistsError:
                    self.refresh()
                    if len(self.entries) == index:  # NFS remembers that a file was not found
                        self._read_listed()
                    if len(self.entries) == index:
                        where = f"{self.storage.url}/{entry_file(index)}"
                        raise StorageError(f"{where} can be neither made nor read. Try again.") from None
                    if store.encode(self.entries[index]) != data:  # else it lost to its own retried request
                        continue
                else:
                    self._take(entry)
                if (index + 1) % PAGE == 0:
                    with suppress(FileExistsError, StorageError):  # without the page, opening is only slower
                        page = store.encode(self.entries[index + 1 - PAGE : index + 1])
                        self.storage.create(page_file(index // PAGE), [page])
                break
            return entry

    def _read_listed(self) -> None:
        storage, start = self.storage, len(self.entries)
        pages = sorted(page for page in numbered(storage, "catalogue") if (page + 1) * PAGE > start)
        found: dict[int, Entry | None] = {}
        for page, entries in zip(pages, threads.parallel(self._sound_page, pages, storage.streams), strict=True):
            found.update(enumerate(entries, page * PAGE))
        stop = max(found.keys() | numbered(storage, "members"), default=-1) + 1
        rest = [index for index in range(start, stop) if index not in found]  # a listing may miss what was just made
        found.update(zip(rest, threads.parallel(lambda i: read_entry(storage, i), rest, storage.streams), strict=True))
        if lost := [entry_file(index) for index in rest if found[index] is None]:
            warn(
                f"{len(lost)} members are missing from the pool {storage.url!r}, starting with the file {lost[0]}. "
                "Going on without them.",
                DamageWarning,
            )
        for index in range(start, stop):
            self._take(found[index])

    def _sound_page(self, page: int) -> list[Entry | None]:
        try:
            return read_page(self.storage, page) or []
        except CorruptCheckpoint as error:
            warn(f"{error} It is only a copy, so the members' own files are read instead.", DamageWarning)
            return []

    def _take(self, entry: Entry | None) -> None:
        self.entries.append(entry)
        if isinstance(entry, Cleared):
            self.cleared.update(entry.keys)
        elif entry is not None and (name := to_text(entry.name)) not in self.added:
            self.added[name] = entry
            self.names.append(name)
            self.by_player.setdefault(entry.player, []).append(name)
