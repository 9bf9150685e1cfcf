"""The output of `verify` and `gc`."""

from dataclasses import asdict

from rlstash.cli import output
from rlstash.commands.upkeep import Deleted, Finding, Verdict


def print_verdict(verdict: Verdict, json: bool) -> None:
    if json:
        findings = list(map(asdict, verdict.findings))
        output.as_json({"ok": not findings, "sound": verdict.undamaged, "findings": findings})
        return
    for finding in verdict.findings:
        output.say(_finding(finding))
    output.say(_damage_found(verdict) if verdict.findings else _no_damage(verdict))


def _finding(finding: Finding) -> str:
    step = "" if finding.step is None else f"step {finding.step}: "
    arrays = f", which damages {', '.join(finding.arrays)}" if finding.arrays else ""
    ranks = f" of {output.ranks(finding.ranks)}" if finding.ranks else ""
    return f"{step}{finding.problem}{arrays}{ranks}"


def _damage_found(verdict: Verdict) -> str:
    line = f"Found {output.count(len(verdict.findings), 'problem')}."
    if verdict.kind == "run" or verdict.undamaged:
        line += f" Undamaged steps: {', '.join(map(str, verdict.undamaged)) or 'none'}."
    return line


def _no_damage(verdict: Verdict) -> str:
    noun = "member" if verdict.kind == "pool" else "checkpoint"
    line = f"No damage in {output.count(len(verdict.undamaged), noun)}."
    if verdict.may_lack_checksums:
        line += " Another tool's format may lack checksums, and then a changed bit goes unseen."
    return line


def print_deleted(deleted: Deleted, dry_run: bool, json: bool) -> None:
    if json:
        steps = {"steps": deleted.steps, "thinned": list(deleted.thinned)}
        output.as_json({"dry_run": dry_run, **steps, "files": deleted.files, "bytes": deleted.size})
        return
    if not deleted.files:
        if not deleted.failures:
            output.say("Nothing to delete.")
        return
    what = f"{output.count(len(deleted.files), 'file')}, {output.size(deleted.size)}"
    if deleted.steps:
        what += f", with the checkpoints of steps {', '.join(map(str, deleted.steps))}"
    if deleted.thinned:
        what += f", with the dropped parts of steps {', '.join(map(str, deleted.thinned))}"
    if dry_run:
        for name in deleted.files:
            output.say(name)
        output.say(f"Would delete {what}.")
    else:
        output.say(f"Deleted {what}.")
