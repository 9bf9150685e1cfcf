"""The output of `verify` and `gc`."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from rlstash.cli import output
from rlstash.commands.sweep_upkeep import Outcome
from rlstash.commands.upkeep import Deleted, Finding, Verdict
from rlstash.text import listed


def print_verdict(verdict: Verdict, json: bool) -> None:
    if json:
        output.as_json(_verdict_as_json(verdict))
        return
    for line in _verdict_lines(verdict):
        output.say(line)


def print_verdicts(outcomes: Iterable[Outcome[Verdict]], json: bool) -> bool:
    """Print each run's as it comes, and say whether all are undamaged."""
    rows: list[dict[str, Any]] = []
    for outcome in outcomes:
        verdict = outcome.result or Verdict(outcome.found.kind)
        row = _run_as_json(outcome) | _verdict_as_json(verdict)
        row["ok"] = row["ok"] and outcome.error is None
        rows.append(row)
        if not json:
            for line in [f"Not verified: {outcome.error}"] if outcome.error else _verdict_lines(verdict):
                output.say(f"{outcome.found.name}: {line}")
    failed = [row["run"] for row in rows if not row["ok"]]
    if json:
        output.as_json({"ok": not failed, "runs": rows})
    elif failed:
        output.say(f"Problems in {len(failed):,} of {_runs_and_pools(rows)}: {listed(failed)}.")
    else:
        output.say(f"No damage in {_runs_and_pools(rows)}. Other files in the folder were not read.")
    return not failed


def _run_as_json(outcome: Outcome[Any]) -> dict[str, Any]:
    found = outcome.found
    return {"run": found.name, "location": found.url, "kind": found.kind, "error": outcome.error}


def _runs_and_pools(rows: list[dict[str, Any]]) -> str:
    kinds = [row["kind"] or "folder" for row in rows]
    return " and ".join(output.count(kinds.count(kind), kind) for kind in ("run", "pool", "folder") if kind in kinds)


def _verdict_as_json(verdict: Verdict) -> dict[str, Any]:
    findings = list(map(asdict, verdict.findings))
    return {"ok": not findings, "sound": verdict.undamaged, "findings": findings}


def _verdict_lines(verdict: Verdict) -> list[str]:
    return [*map(_finding, verdict.findings), _damage_found(verdict) if verdict.findings else _no_damage(verdict)]


def _finding(finding: Finding) -> str:
    step = "" if finding.step is None else f"step {finding.step}: "
    arrays = f", which damages {', '.join(finding.arrays)}" if finding.arrays else ""
    ranks = f" of {output.ranks(finding.ranks)}" if finding.ranks and finding.arrays else ""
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
        output.as_json({"dry_run": dry_run, **_deleted_as_json(deleted)})
        return
    for name in deleted.files if dry_run else ():
        output.say(name)
    if deleted.files or not deleted.failures:
        output.say(_deleted_line(deleted, dry_run))


def print_deletions(outcomes: Iterable[Outcome[Deleted]], dry_run: bool, json: bool) -> bool:
    """Print what each run has lost as it comes, and say whether nothing failed."""
    rows: list[dict[str, Any]] = []
    for outcome in outcomes:
        deleted = outcome.result or Deleted([], [], 0, [])
        if deleted.failures:
            outcome = outcome._replace(error=str(deleted.failures[0]))
        is_skipped = outcome.result is None and outcome.error is None
        rows.append(_run_as_json(outcome) | {"skipped": is_skipped} | _deleted_as_json(deleted))
        name = outcome.found.name
        if is_skipped and not json:
            output.say(f"{name}: Left alone, since a link leads to it from this folder. To clean it, name it.")
        elif deleted.files and not json:
            output.say(f"{name}: {_deleted_line(deleted, dry_run)}")
        if outcome.error:
            output.complain("error", f"{name}: {outcome.error}")
    size = sum(row["bytes"] for row in rows)
    failed = [row["run"] for row in rows if row["error"]]
    if json:
        output.as_json({"dry_run": dry_run, "bytes": size, "runs": rows})
        return not failed
    files = output.count(sum(len(row["files"]) for row in rows), "file")
    where = f"{sum(bool(row['files']) for row in rows):,} of {_runs_and_pools(rows)}"
    failures = f" It failed for {listed(failed)}." if failed else ""
    if failed or any(row["files"] for row in rows):
        output.say(f"{'Would delete' if dry_run else 'Deleted'} {files}, {output.size(size)}, in {where}.{failures}")
    else:
        output.say(f"Nothing to delete in {_runs_and_pools(rows)}.")
    return not failed


def _deleted_as_json(deleted: Deleted) -> dict[str, Any]:
    return {"steps": deleted.steps, "thinned": list(deleted.thinned), "files": deleted.files, "bytes": deleted.size}


def _deleted_line(deleted: Deleted, dry_run: bool) -> str:
    if not deleted.files:
        return "Nothing to delete."
    what = f"{output.count(len(deleted.files), 'file')}, {output.size(deleted.size)}"
    if deleted.steps:
        what += f", with the checkpoints of steps {', '.join(map(str, deleted.steps))}"
    if deleted.thinned:
        what += f", with the dropped parts of steps {', '.join(map(str, deleted.thinned))}"
    return f"Would delete {what}." if dry_run else f"Deleted {what}."
