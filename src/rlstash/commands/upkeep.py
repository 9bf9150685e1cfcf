"""What `rlstash verify` and `rlstash gc` do. The pool is slow to import, so that waits until one is met."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rlstash import sources
from rlstash.commands import Progress, counting, no_progress
from rlstash.errors import UNREADABLE, CheckpointNotFound, CorruptCheckpoint, StorageError
from rlstash.readers import Reader
from rlstash.storage import locate
from rlstash.store import collection, kind_at
from rlstash.store.format import Bodies
from rlstash.store.history import ControlFile, History
from rlstash.store.verify import verify as find_damage
from rlstash.tree import dropping


@dataclass
class Finding:
    """One piece of damage. The fields are keys of `verify --json`."""

    file: str
    problem: str
    step: int | None = None
    member: str | None = None
    arrays: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()  # whose bytes those are, if several saved the checkpoint


@dataclass
class Verdict:
    kind: str | None  # "run" or "pool", if the source is a whole one
    findings: list[Finding] = field(default_factory=list)
    undamaged: list[int | str | None] = field(default_factory=list)  # steps, or the members of an undamaged pool
    may_lack_checksums: bool = False  # as another tool's format may


def verify(source: str, progress: Progress = no_progress) -> Verdict:
    """Reread every byte of a run, a checkpoint, a pool, a member, or what another tool wrote."""
    storage = locate(source)
    kind = kind_at(storage)
    if kind == "pool":
        return _verify_pool(source, progress)
    if kind == "run":
        return _verify_run(History(storage), None, progress)
    try:
        readers = sources.readers(source, required=True)
    except CorruptCheckpoint as error:
        return Verdict(None, [Finding(source, str(error))])
    if stored := readers[0].stored:
        return _verify_run(stored.history, stored.manifest, progress)
    return _verify_files(readers, progress)


def _verify_pool(location: str, progress: Progress) -> Verdict:
    from rlstash.pool import Pool, upkeep

    pool = Pool(location, cache_bytes=0)
    findings = [Finding(each.file, each.problem, member=each.member) for each in upkeep.verify(pool, progress)]
    if findings:
        return Verdict("pool", findings)
    return Verdict("pool", undamaged=[member.name for member in pool.members()])


def _verify_run(history: History, only: ControlFile | None, progress: Progress) -> Verdict:
    """Verify one checkpoint, or with None the whole run. Set-aside ones are read too, but are never listed as steps."""
    chosen = None if only is None else [only]
    advance = _counting_bytes(history, chosen or history.manifests.values(), progress)
    verdict = Verdict("run" if only is None else None)
    damaged = set()
    for damage in find_damage(history, chosen, advance):
        finding = Finding(damage.file, damage.problem, arrays=damage.arrays, ranks=damage.ranks)
        if damage.manifest is not None:
            damaged.add(damage.manifest)
            finding.step = damage.manifest.number
            if damage.file == damage.manifest.name and not damage.ranks:
                finding.ranks = _ranks_with_a_damaged_body(history, damage.manifest)
            if damage.manifest not in history.lineage:
                finding.problem += " (a set-aside checkpoint)"
        verdict.findings.append(finding)
    verdict.undamaged = [manifest.number for manifest in chosen or history.current if manifest not in damaged]
    return verdict


def _ranks_with_a_damaged_body(history: History, manifest: ControlFile) -> tuple[int, ...]:
    """Return none if one process saved it, or if the damage hides how many did."""
    head = history.head_or_none(manifest)
    if head is None or head.ranks == 1:
        return ()
    try:
        bodies = Bodies(history.storage, manifest.name)
    except (CorruptCheckpoint, FileNotFoundError):  # every rank's is read with the help of rank 0's
        return tuple(range(head.ranks))
    damaged = []
    for rank in range(head.ranks):
        try:
            bodies.of(rank)
        except (CorruptCheckpoint, FileNotFoundError):
            damaged.append(rank)
    return tuple(damaged)


def _counting_bytes(history: History, manifests: Iterable[ControlFile], progress: Progress) -> Callable[[int], None]:
    heads = map(history.head_or_none, manifests)
    return counting(progress, total=sum(head.total_bytes for head in heads if head))


def _verify_files(readers: list[Reader], progress: Progress) -> Verdict:
    """Each is taken out of `readers`, so that it is freed before the next is read."""
    verdict = Verdict(None)
    total = len(readers)
    while readers:
        reader = readers.pop(0)
        try:
            reader.load()
        except UNREADABLE as error:
            verdict.findings.append(Finding(reader.where, str(error), reader.step))
        else:
            verdict.undamaged.append(reader.step)
            if reader.format() != "rlstash":
                verdict.may_lack_checksums = True
        progress(total - len(readers), total)
    return verdict


class Deleted(NamedTuple):
    """What `gc` deleted, or would."""

    steps: list[int]
    files: list[str]
    size: int  # in bytes
    failures: list[StorageError]  # of the files that could not be deleted
    thinned: Sequence[int] = ()  # the steps that lost the parts in `Keep.drop`


def gc(location: str, *, dry_run: bool = False, set_aside: bool = False) -> Deleted:
    """Delete what a run's `Keep` rule no longer wants, and what killed jobs left in a run or a pool."""
    storage = locate(location)
    kind = kind_at(storage)
    if kind == "run":
        done = collection.gc(storage, set_aside=set_aside, dry_run=dry_run, cutter=dropping.cut)
        steps = [manifest.number for manifest in done.manifests]
        return Deleted(steps, done.files, done.size, done.failures, [manifest.number for manifest in done.thinned])
    if kind == "pool":
        from rlstash.pool import Pool, upkeep

        sizes = dict(upkeep.clear_orphans(Pool(location, cache_bytes=0), dry_run=dry_run))
        return Deleted(steps=[], files=list(sizes), size=sum(sizes.values()), failures=[])
    raise CheckpointNotFound(f"There is no run or pool at or below {location!r}. gc touches only rlstash's own files.")
