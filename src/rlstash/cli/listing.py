"""The output of `ls`."""

from dataclasses import asdict

from rlstash.cli import output
from rlstash.commands.listing import Listing, Row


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
