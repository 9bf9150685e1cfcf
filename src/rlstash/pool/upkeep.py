"""Looking after a pool, for the command line: `verify`, `clear_orphans` and `ratings_over_time`."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from rlstash import store, threads
from rlstash.errors import CorruptCheckpoint
from rlstash.members import roster
from rlstash.members.policies import policy_file, read_policy
from rlstash.members.roster import to_text
from rlstash.pool import ledger
from rlstash.pool.pool import Pool, core_of
from rlstash.pool.ratings import ratings
from rlstash.store.reading import chunks_of, fetch

_ABANDONED_SECONDS = 3600  # after which a half-written control file has no live writer
_TEMPORARY = re.compile(r"(players|rlstash-(pool|probe)|[a-z]+/([0-9]+|[0-9a-f]{16}-[0-9]+-[0-9]+))\.[0-9a-f]{12}\.tmp")
_POLICY_PART = re.compile(r"([0-9a-f]{24})(?:-[0-9]+\.pack|\.policy)(\.[0-9a-f]{12}\.tmp)?")


class Finding(NamedTuple):
    file: str
    problem: str
    member: str | None = None


def verify(pool: Pool, progress: Callable[[int, int], None] = lambda done, total: None) -> list[Finding]:
    """Reread every byte and return the damage. It writes nothing. `progress` hears of members done, and in all."""
    storage, findings = core_of(pool).storage, []

    def check(file: str, read: Callable[[], object], member: str | None = None) -> None:
        try:
            read()
        except CorruptCheckpoint as error:
            findings.append(Finding(file, str(error), member))

    def check_member(index: int) -> None:
        entry = roster.read_entry(storage, index)
        if entry is None and (page := paged.get(index // roster.PAGE)) is not None:
            entry = page[index % roster.PAGE]
        elif entry is None:
            raise CorruptCheckpoint(f"{roster.entry_file(index)} is missing.")
        if isinstance(entry, roster.Added):
            key, name = entry.key, to_text(entry.name)
            check(policy_file(key), lambda: check_policy(key, name), name)

    def check_policy(key: str, name: str) -> None:
        contents = read_policy(storage, key, f"member {name!r}").contents
        wanted = [chunk for blob in contents.blobs for chunk in chunks_of(blob, f"member {name!r}")]
        for damage in fetch(storage, {pack.number: pack.name for pack in contents.packs}, wanted):
            problem = f"member {name!r}: the array {damage.wanted.path!r} is damaged: {damage.pack} {damage.why}."
            findings.append(Finding(damage.pack, problem, name))

    paged: dict[int, list[roster.Entry | None] | None] = {}
    check("rlstash-pool", lambda: store.decode(storage.read("rlstash-pool"), str, "rlstash-pool"))
    check("players", ledger.Ledger(storage).players)
    for number in sorted(roster.numbered(storage, "catalogue")):
        check(roster.page_file(number), lambda: paged.update({number: roster.read_page(storage, number)}))  # noqa: B023
    count = max(max(roster.numbered(storage, "members"), default=-1) + 1, (max(paged, default=-1) + 1) * roster.PAGE)
    for start in range(0, count, 64):
        some = range(start, min(start + 64, count))
        threads.parallel(lambda i: check(roster.entry_file(i), lambda: check_member(i)), some, storage.streams)
        progress(some.stop, count)

    reached: dict[int, int] = {}
    for file in ledger.uncovered(ledger.list_files(storage) | ledger.list_files(storage)):  # one listing can miss some
        if file.first > (stop := reached.get(file.writer, 0)):
            gap = ledger.File(file.writer, stop, file.first).name
            findings.append(Finding(gap, f"{gap} is missing, and with it {file.first - stop} results."))
        reached[file.writer] = file.stop
        check(file.name, lambda: ledger.read_batch(storage, file))  # noqa: B023
    return sorted(dict.fromkeys(findings), key=lambda finding: finding.file)


def clear_orphans(pool: Pool, *, dry_run: bool = False) -> list[tuple[str, int]]:
    """Delete what killed processes left, and return those files with their sizes. It is safe in a pool in use.

    A damaged entry or merged file raises `CorruptCheckpoint`, and then nothing is deleted.
    """
    storage, log = core_of(pool).storage, core_of(pool).roster
    results = ledger.list_files(storage)
    merged = results.difference(kept := ledger.uncovered(results))
    writers = {file.writer for file in merged}
    unsure = {file.writer for file in kept if file.writer in writers and not ledger.read_batch(storage, file)}
    litter = [file.name for file in merged if file.writer not in unsure]

    names = [f"{folder}/{name}" for folder in ("members", "catalogue", "results") for name in storage.list(folder)]
    for name in filter(_TEMPORARY.fullmatch, storage.list() + names):
        with suppress(FileNotFoundError):  # should the clocks differ by an hour, a live write fails and says so
            if time.time() - storage.stat(name).time > _ABANDONED_SECONDS:
                litter.append(name)

    parts = list(filter(None, map(_POLICY_PART.fullmatch, storage.list("packs"))))

    def unused() -> set[str]:
        if None in log.entries:  # the lost entry may come back from a copy, and would need its files
            return set()
        return {part[1] for part in parts}.difference(entry.key for entry in log.added.values())

    def propose() -> roster.Cleared | None:
        return roster.Cleared(keys) if (keys := sorted(unused() - log.cleared)) else None

    # An `add` in flight looks just like litter. It will meet this entry before it can append its own, and start again.
    log.refresh() if dry_run else log.append(propose)
    doomed = unused() if dry_run else log.cleared
    done = {entry.key for entry in log.added.values()}
    litter += [f"packs/{part[0]}" for part in parts if part[1] in doomed or (part[2] and part[1] in done)]

    def remove(name: str) -> tuple[str, int] | None:
        with suppress(FileNotFoundError):
            size = storage.stat(name).size
            if not dry_run:
                storage.delete(name)
            return name, size
        return None

    return list(filter(None, threads.parallel(remove, sorted(litter), storage.streams)))


def ratings_over_time(pool: Pool, points: int = 20) -> list[tuple[float, dict[str, float]]]:
    """Return (seconds since 1970, the ratings of those who had played by then), at even steps through the results."""
    core_of(pool).refresh()
    with core_of(pool).ledger.lock:
        results, members = core_of(pool).ledger.results, core_of(pool).roster.names[:]
        times = np.sort(np.array(results.times))
        stops = np.unique(times[-(-np.arange(1, points + 1) * len(times) // points) - 1]) if len(times) else times
        return [(stop / 1e9, ratings(results, members, until=stop)) for stop in stops.tolist()]
