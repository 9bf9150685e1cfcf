"""The output of `ls` and `show`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from rlstash import tree
from rlstash.cli import output
from rlstash.commands.listing import Description, Listing, Row, entry_bytes, total_bytes

_LONG_TREE = 1000  # entries
_FAR_DOWN_A_SEQUENCE = re.compile(r"(^|/)[1-9]\d{2,}(/|$)")  # an index of 100 or more


def print_listing(listing: Listing, everything: bool, json: bool) -> None:
    if json:
        output.as_json(list(map(asdict, listing.rows)))
    else:
        _print_rows(listing)
        if notes := _notes(listing, everything):
            output.say(" ".join(notes))
    for row in listing.rows:
        if row.problem:
            output.complain("error", row.problem)


def why_kept(row: Row) -> str:
    reasons = list(row.kept)
    if row.tags and "tagged" in reasons:
        reasons[reasons.index("tagged")] = f"tagged {', '.join(row.tags)}"
    if reasons and row.dropped:
        return f"{', '.join(reasons)}; dropped {', '.join(row.dropped)}"
    return ", ".join(reasons)


def metric_cells(row: Row, names: list[str]) -> list[str]:
    return [output.number(row.metrics.get(name)) for name in names]


def size_titles(with_ranks: bool) -> list[str]:
    return ["ranks", "new", "total"] if with_ranks else ["new", "total"]


def size_cells(row: Row, with_ranks: bool) -> list[str]:
    sizes = [output.size(row.new_bytes), output.size(row.total_bytes)]
    return [str(row.ranks or ""), *sizes] if with_ranks else sizes


def _print_rows(listing: Listing) -> None:
    metrics = listing.metric_names()
    in_a_run = any(row.kept or row.time is not None for row in listing.rows)
    if in_a_run:
        with_ranks = listing.has_ranks()
        lines = [_run_line(row, metrics, with_ranks) for row in listing.rows]
        output.table(["step", "time", *metrics, *size_titles(with_ranks), "kept"], lines, left=(1, -1), fold=True)
    elif listing.rows:
        lines = [_file_line(row, metrics) for row in listing.rows]
        output.table(["step", "format", *metrics, "total"], lines, left=(1,), fold=True)


def _run_line(row: Row, metrics: list[str], with_ranks: bool) -> list[object]:
    kept = why_kept(row) or "no: goes at the next gc"
    return [row.step, output.moment(row.time), *metric_cells(row, metrics), *size_cells(row, with_ranks), kept]


def _file_line(row: Row, metrics: list[str]) -> list[object]:
    step = "-" if row.step is None else row.step
    return [step, row.format, *metric_cells(row, metrics), output.size(row.total_bytes)]


def _notes(listing: Listing, everything: bool) -> list[str]:
    if listing.run is None:
        return []
    notes = []
    if not listing.rows:
        notes.append("No checkpoints yet.")
    if listing.run.finished:
        notes.append("The run is finished.")
    if listing.run.set_aside and not everything:
        notes.append(f"{output.count(listing.run.set_aside, 'more checkpoint')} set aside: see --all.")
    return notes


def print_description(found: Description, part: str | None, everything: bool, json: bool) -> None:
    size = total_bytes(found.entries)
    facts = {
        "source": found.source,
        "format": found.format,
        "step": found.step,
        "time": found.time,
        "parent": found.parent,
        "tags": found.tags,
        "dropped": found.dropped,
        "ranks": found.ranks,
        "bytes": size,
    }
    if json:
        sections = {"metrics": found.metrics, "config": found.config, "versions": found.versions}
        output.as_json({**facts, "rank": found.rank, **sections, "tree": list(map(_entry_as_json, found.entries))})
        return
    facts["time"] = output.moment(found.time)
    facts["tags"] = ", ".join(found.tags)
    facts["dropped"] = ", ".join(found.dropped)
    facts["ranks"] = f"{found.ranks}; this is the state of rank {found.rank}: see --rank" if found.ranks > 1 else ""
    facts["bytes"] = output.size(size)
    output.table(["", ""], [(name, fact) for name, fact in facts.items() if fact not in (None, "")], left=(0, 1))
    _print_section("metrics", found.metrics, output.number)
    _print_section("config", found.config, output.brief)
    _print_section("versions", found.versions, str)
    _print_tree(found.entries, part, everything)


def _entry_as_json(entry: tree.Entry) -> dict[str, Any]:
    size = entry_bytes(entry)
    return {"path": entry.path, "type": entry.kind, "shape": entry.shape, "bytes": size, "value": entry.value}


def _print_section(title: str, values: Mapping[str, Any], spell: Callable[[Any], str]) -> None:
    if values:
        output.say()
        output.table([title, ""], [(f"  {key}", spell(value)) for key, value in values.items()], left=(0, 1))


def _print_tree(entries: list[tree.Entry], part: str | None, everything: bool) -> None:
    shown = entries
    if len(entries) >= _LONG_TREE and not everything:
        shown = [entry for entry in entries if not _FAR_DOWN_A_SEQUENCE.search(entry.path)]
    output.say()
    lines = [_entry_line(entry, part) for entry in shown]
    output.table(["path", "size", "type", "shape or value"], lines, left=(0, 2, 3))
    if len(shown) < len(entries):
        output.say(f"{len(entries) - len(shown):,} more entries lie further down long sequences: see --all.")


def _entry_line(entry: tree.Entry, part: str | None) -> list[object]:
    shape_or_value = entry.value if entry.shape is None else entry.shape
    return [entry.path or part or "(root)", output.size(entry_bytes(entry)), entry.kind, shape_or_value]
