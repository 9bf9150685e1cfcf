"""`verify` and `gc`."""

from dataclasses import asdict, dataclass

from rlstash import sources
from rlstash.cli import output, places
from rlstash.errors import UNREADABLE, CheckpointNotFound, CorruptCheckpoint
from rlstash.storage import locate
from rlstash.store import collection
from rlstash.store.history import ControlFile, History
from rlstash.store.verify import verify as reread


@dataclass
class Finding:
    file: str
    problem: str
    step: int | None = None
    member: str | None = None
    arrays: tuple[str, ...] = ()


def verify(source: str, json: bool) -> int:
    kind, note = places.kind(source), ""
    sound: list[int | str | None] = []
    with output.progress("Verifying") as progress:
        if kind == "pool":
            from rlstash.pool import upkeep

            pool = places.pool(source)
            found = [Finding(each.file, each.problem, member=each.member) for each in upkeep.verify(pool, progress)]
            if not found:
                sound += [member.name for member in pool.members()]
        elif kind == "run":
            found = _verify_run(History(locate(source)), None, sound, progress)
        else:
            try:
                checkpoints = sources.readers(source, required=True)
                found = []
            except CorruptCheckpoint as error:
                checkpoints, found = [], [Finding(source, str(error))]
            total = len(checkpoints)
            while checkpoints:  # each is let go once it is read
                each = checkpoints.pop(0)
                if each.stored:
                    found += _verify_run(each.stored.history, [each.stored.manifest], sound, progress)
                    continue
                try:
                    each.load()
                    sound.append(each.step)
                    if each.format() != "rlstash":
                        note = " Another tool's format may lack checksums, and then a changed bit goes unseen."
                except UNREADABLE as error:
                    found.append(Finding(each.where, str(error), each.step))
                progress(total - len(checkpoints), total)

    if json:
        output.as_json({"ok": not found, "sound": sound, "findings": list(map(asdict, found))})
        return int(bool(found))
    for finding in found:
        step = "" if finding.step is None else f"step {finding.step}: "
        arrays = f", which damages {', '.join(finding.arrays)}" if finding.arrays else ""
        output.say(f"{step}{finding.problem}{arrays}")
    if not found:
        output.say(f"No damage in {output.count(len(sound), 'member' if kind == 'pool' else 'checkpoint')}.{note}")
    else:
        rest = f" Sound steps: {', '.join(map(str, sound)) or 'none'}." * (kind == "run" or bool(sound))
        output.say(f"Found {output.count(len(found), 'problem')}.{rest}")
    return int(bool(found))


def _verify_run(
    history: History, manifests: list[ControlFile] | None, sound: list[int | str | None], progress: output.Progress
) -> list[Finding]:
    heads = map(history.sound_head, manifests or history.manifests.values())
    done, total = 0, sum(head.total_bytes for head in heads if head)

    def advance(size: int) -> None:
        nonlocal done
        progress(done := done + size, total)

    damage = reread(history, manifests, advance)
    damaged = {each.manifest for each in damage}
    sound += [each.number for each in manifests or history.current if each not in damaged]
    found = []
    for each in damage:
        aside = " (a set-aside checkpoint)" * (each.manifest is not None and each.manifest not in history.lineage)
        found.append(
            Finding(each.file, each.problem + aside, each.manifest and each.manifest.number, None, each.arrays)
        )
    return found


def gc(location: str, dry_run: bool, set_aside: bool, json: bool) -> None:
    kind = places.kind(location)
    if kind is None:
        raise CheckpointNotFound(f"There is no run or pool at {location!r}. gc touches only rlstash's own files.")
    with output.progress("Collecting"):
        if kind == "run":
            done = collection.gc(locate(location), set_aside=set_aside, dry_run=dry_run)
        else:
            from rlstash.pool import upkeep

            litter = dict(upkeep.clear_orphans(places.pool(location), dry_run=dry_run))
            done = collection.Collected(files=list(litter), sizes=list(litter.values()))
    steps = [each.number for each in done.manifests]
    if json:
        output.as_json({"dry_run": dry_run, "steps": steps, "files": done.files, "bytes": done.size})
    elif done.files:
        for name in done.files if dry_run else ():
            output.say(name)
        which = f", with the checkpoints of steps {', '.join(map(str, steps))}" if steps else ""
        what = f"{output.count(len(done.files), 'file')}, {output.size(done.size)}{which}"
        output.say(f"{'Would delete' if dry_run else 'Deleted'} {what}.")
    elif not done.failures:
        output.say("Nothing to delete.")
    if done.failures:
        raise done.failures[0]
