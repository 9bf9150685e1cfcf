"""The pool's members in storage: a numbered log, to which a process appends by creating the next file."""

import difflib
import math
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, TypeVar

import msgspec

from rlstash import store, threads
from rlstash.errors import CheckpointNotFound, CorruptCheckpoint, DamageWarning, StorageError, warn
from rlstash.storage import Storage

T = TypeVar("T")
Inline = tuple[Any, list[bytes]]  # a small tree: its structure and its blobs

PAGE = 128  # entries per catalogue file
_SINGLE_READS = 8  # new entries that a refresh asks for one by one, before it lists the rest
_SUGGESTED_FROM = 1000  # the newest names, among which a misspelt one is looked for


class Added(msgspec.Struct, tag="added", frozen=True):
    """A member."""

    name: bytes
    player: int
    parent: bytes | None
    meta: Inline
    key: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]+\Z")]  # names the policy's files
    digest: str
    time: float


class Cleared(msgspec.Struct, tag="cleared", frozen=True):
    """The files of these keys are being deleted as orphans, so no later entry may use them."""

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


def read_page(storage: Storage, page: int) -> dict[int, Entry | None]:
    """Return a catalogue page's entries by their indices in the log."""
    entries = _read(storage, page_file(page), list[Entry | None]) or []
    return dict(enumerate(entries, page * PAGE))


def _read(storage: Storage, name: str, kind: type[T]) -> T | None:
    try:
        return store.decode(storage.read(name), kind, f"{storage.url}/{name}")
    except FileNotFoundError:
        return None


class Roster:
    """What has been read of the log. It only grows, so it may be read without the lock."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.lock = threading.RLock()
        self.entries: list[Entry | None] = []  # None where a file has been lost
        self.added: dict[str, Added] = {}
        self.names: list[str] = []  # in order of arrival
        self.by_player: dict[int, list[str]] = {}
        self.cleared: set[str] = set()
        self.refreshed = -math.inf  # by `time.monotonic`

    def refresh(self) -> None:
        with self.lock:
            started = time.monotonic()
            is_first_read = self.refreshed == -math.inf
            if is_first_read or not self._read_next():
                self._read_listed()
            self.refreshed = started

    def has(self, name: object) -> bool:
        if name not in self.added:
            self.refresh()
        return name in self.added

    def find(self, name: str) -> Added:
        if self.has(name):
            return self.added[name]
        near = difflib.get_close_matches(name, self.names[-_SUGGESTED_FROM:], n=1)
        advice = f"Did you mean {near[0]!r}?" if near else "pool.members() and `rlstash pool members` list them."
        raise UnknownMember(f"The pool {self.storage.url!r} has no member named {name!r}. {advice}")

    def append(self, propose: Callable[[], Entry | None]) -> Entry | None:
        """Append what `propose` returns, if anything. It is asked again whenever another entry got in first."""
        with self.lock:
            self.refresh()
            while (entry := propose()) is not None:
                index = len(self.entries)
                if self._create(index, entry):
                    self._write_page_if_full(index)
                    break
            return entry

    def _create(self, index: int, entry: Entry) -> bool:
        """Return False if another entry got the place. Either way, the roster then holds the one that did."""
        data = store.encode(entry)
        try:
            self.storage.create(entry_file(index), [data])
        except FileExistsError:
            self.refresh()
            if len(self.entries) == index:  # NFS remembers that a file was not found
                self._read_listed()
            if len(self.entries) == index:
                where = f"{self.storage.url}/{entry_file(index)}"
                raise StorageError(f"{where} can be neither made nor read. Try again.") from None
            return store.encode(self.entries[index]) == data  # it may have lost to its own retried request
        self._take(entry)
        return True

    def _write_page_if_full(self, index: int) -> None:
        stop = index + 1
        if stop % PAGE == 0:
            with suppress(FileExistsError, StorageError):  # without the page, opening is only slower
                self.storage.create(page_file(index // PAGE), [store.encode(self.entries[stop - PAGE : stop])])

    def _read_next(self) -> bool:
        """Return whether a few more entries reached the end. Asking for one is one request, however long the log."""
        for _ in range(_SINGLE_READS):
            entry = read_entry(self.storage, len(self.entries))
            if entry is None:
                return True
            self._take(entry)
        return False

    def _read_listed(self) -> None:
        storage = self.storage
        start = len(self.entries)
        found = self._read_pages(start)
        stop = max(found.keys() | numbered(storage, "members"), default=-1) + 1
        rest = [index for index in range(start, stop) if index not in found]  # a listing may miss what was just made
        entries = threads.parallel(partial(read_entry, storage), rest, storage.streams)
        found.update(zip(rest, entries, strict=True))
        lost = [entry_file(index) for index in rest if found[index] is None]
        if lost:
            warn(
                f"{len(lost)} members are missing from the pool {storage.url!r}, starting with the file {lost[0]}. "
                "Going on without them.",
                DamageWarning,
            )
        for index in range(start, stop):
            self._take(found[index])

    def _read_pages(self, start: int) -> dict[int, Entry | None]:
        """Return, by index, the entries of the catalogue pages that reach past `start`."""
        numbers = sorted(number for number in numbered(self.storage, "catalogue") if (number + 1) * PAGE > start)
        found: dict[int, Entry | None] = {}
        for entries in threads.parallel(self._page_if_undamaged, numbers, self.storage.streams):
            found.update(entries)
        return found

    def _page_if_undamaged(self, page: int) -> dict[int, Entry | None]:
        try:
            return read_page(self.storage, page)
        except CorruptCheckpoint as error:
            warn(f"{error} It is only a copy, so the members' own files are read instead.", DamageWarning)
            return {}

    def _take(self, entry: Entry | None) -> None:
        self.entries.append(entry)
        if isinstance(entry, Cleared):
            self.cleared.update(entry.keys)
        elif entry is not None and (name := to_text(entry.name)) not in self.added:
            self.added[name] = entry
            self.names.append(name)
            self.by_player.setdefault(entry.player, []).append(name)
