"""Looking after a pool, for the command line: `verify` and `clear_orphans`."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from rlstash import store, threads
from rlstash.errors import CorruptCheckpoint
from rlstash.members.policies import policy_file, read_policy
from rlstash.members.roster import (
    Added,
    Cleared,
    Entry,
    Roster,
    entry_file,
    numbered,
    page_file,
    read_entry,
    read_page,
    to_text,
)
from rlstash.pool.ledger import Ledger
from rlstash.pool.pool import Pool, core_of
from rlstash.pool.result_files import ResultFile, list_files, read_batch, uncovered
from rlstash.storage import Storage
from rlstash.store.reading import chunks_of, fetch

_MEMBERS_PER_STEP = 64  # between reports of progress
_ABANDONED_SECONDS = 3600  # after which a half-written control file has no live writer

_TEMPORARY_SUFFIX = r"\.[0-9a-f]{12}\.tmp"
_TOP_FILE = r"players|rlstash-pool|rlstash-probe"
_NUMBERED_FILE = r"[a-z]+/[0-9]+"  # an entry of the roster, or a page of the catalogue
_RESULT_FILE = r"[a-z]+/[0-9a-f]{16}-[0-9]+-[0-9]+"
_TEMPORARY = re.compile(rf"({_TOP_FILE}|{_NUMBERED_FILE}|{_RESULT_FILE}){_TEMPORARY_SUFFIX}")
_POLICY_FILE = re.compile(rf"(?P<key>[0-9a-f]{{24}})(-[0-9]+\.pack|\.policy)(?P<temporary>{_TEMPORARY_SUFFIX})?")


class Finding(NamedTuple):
    file: str
    problem: str
    member: str | None = None


def verify(pool: Pool, progress: Callable[[int, int], None] = lambda done, total: None) -> list[Finding]:
    """Reread every byte and return the damage. It writes nothing. `progress` hears of members done, and in all."""
    verifier = _Verifier(core_of(pool).storage)
    verifier.check_settings()
    verifier.check_catalogue()
    verifier.check_members(progress)
    verifier.check_results()
    return sorted(dict.fromkeys(verifier.findings), key=lambda finding: finding.file)


class _Verifier:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.findings: list[Finding] = []
        self.catalogued: dict[int, Entry | None] = {}  # the entries in undamaged pages, by index

    @contextmanager
    def checking(self, file: str, member: str | None = None) -> Iterator[None]:
        try:
            yield
        except CorruptCheckpoint as error:
            self.findings.append(Finding(file, str(error), member))

    def check_settings(self) -> None:
        with self.checking("rlstash-pool"):
            store.decode(self.storage.read("rlstash-pool"), str, "rlstash-pool")
        with self.checking("players"):
            Ledger(self.storage).players()

    def check_catalogue(self) -> None:
        for number in sorted(numbered(self.storage, "catalogue")):
            with self.checking(page_file(number)):
                self.catalogued.update(read_page(self.storage, number))

    def check_members(self, progress: Callable[[int, int], None]) -> None:
        indices = numbered(self.storage, "members") | self.catalogued.keys()
        count = max(indices, default=-1) + 1
        for start in range(0, count, _MEMBERS_PER_STEP):
            stop = min(start + _MEMBERS_PER_STEP, count)
            threads.parallel(self.check_member, range(start, stop), self.storage.streams)
            progress(stop, count)

    def check_member(self, index: int) -> None:
        with self.checking(entry_file(index)):
            entry = read_entry(self.storage, index)
            if entry is None:
                if index not in self.catalogued:
                    raise CorruptCheckpoint(f"{entry_file(index)} is missing.")
                entry = self.catalogued[index]
            if isinstance(entry, Added):
                self.check_policy(entry.key, to_text(entry.name))

    def check_policy(self, key: str, name: str) -> None:
        where = f"member {name!r}"
        with self.checking(policy_file(key), name):
            contents = read_policy(self.storage, key, where).contents
            wanted = [chunk for blob in contents.blobs for chunk in chunks_of(blob, where)]
            for damage in fetch(self.storage, contents.pack_names(), wanted):
                problem = f"{where}: the array {damage.wanted.path!r} is damaged: {damage.pack} {damage.why}."
                self.findings.append(Finding(damage.pack, problem, name))

    def check_results(self) -> None:
        reached: dict[int, int] = {}  # per writer, the sequence number that its next file should start at
        for file in uncovered(list_files(self.storage) | list_files(self.storage)):  # one listing can miss some
            expected = reached.get(file.writer, 0)
            if file.first > expected:
                gap = ResultFile(file.writer, expected, file.first).name
                self.findings.append(Finding(gap, f"{gap} is missing, and with it {file.first - expected} results."))
            reached[file.writer] = file.stop
            with self.checking(file.name):
                read_batch(self.storage, file)


def clear_orphans(pool: Pool, *, dry_run: bool = False) -> list[tuple[str, int]]:
    """Delete what killed processes left, and return those files with their sizes. It is safe in a pool in use.

    A damaged entry or merged file raises `CorruptCheckpoint`, and then nothing is deleted.
    """
    core = core_of(pool)
    storage = core.storage
    orphans = _merged_results(storage) + _abandoned_writes(storage) + _unused_policies(core.roster, dry_run)

    def remove(name: str) -> tuple[str, int] | None:
        try:
            size = storage.stat(name).size
            if not dry_run:
                storage.delete(name)
        except FileNotFoundError:
            return None
        return name, size

    return list(filter(None, threads.parallel(remove, sorted(orphans), storage.streams)))


def _merged_results(storage: Storage) -> list[str]:
    """Return the results files that lie within a merged one, once that has been read and found undamaged."""
    files = list_files(storage)
    kept = uncovered(files)
    merged = files.difference(kept)
    writers = {file.writer for file in merged}
    still_merging = {file.writer for file in kept if file.writer in writers and read_batch(storage, file) is None}
    return [file.name for file in merged if file.writer not in still_merging]


def _abandoned_writes(storage: Storage) -> list[str]:
    names = storage.list()
    for folder in ("members", "catalogue", "results"):
        names = names + [f"{folder}/{name}" for name in storage.list(folder)]
    abandoned = []
    for name in filter(_TEMPORARY.fullmatch, names):
        with suppress(FileNotFoundError):  # should the clocks differ by an hour, a live write fails and says so
            if time.time() - storage.stat(name).time > _ABANDONED_SECONDS:
                abandoned.append(name)
    return abandoned


def _unused_policies(roster: Roster, dry_run: bool) -> list[str]:
    """Return the policies' files that no member uses. Unless `dry_run`, first make sure that none ever will."""
    files = list(filter(None, map(_POLICY_FILE.fullmatch, roster.storage.list("packs"))))
    keys = {file["key"] for file in files}

    def propose() -> Cleared | None:
        new = _unused(roster, keys) - roster.cleared
        return Cleared(sorted(new)) if new else None

    if dry_run:
        roster.refresh()
        unused = _unused(roster, keys)
    else:
        # An `add` in flight looks just like an orphan. It will meet this entry before it can append its own, and
        # start again.
        roster.append(propose)
        unused = roster.cleared
    used = _keys_of_members(roster)
    orphans = []
    for file in files:
        left_by_a_finished_add = file["temporary"] and file["key"] in used
        if file["key"] in unused or left_by_a_finished_add:
            orphans.append(f"packs/{file.string}")
    return orphans


def _unused(roster: Roster, keys: set[str]) -> set[str]:
    if None in roster.entries:  # the lost entry may come back from a copy, and would need its files
        return set()
    return keys - _keys_of_members(roster)


def _keys_of_members(roster: Roster) -> set[str]:
    return {entry.key for entry in roster.added.values()}
