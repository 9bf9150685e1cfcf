"""The output of `diff`."""

import math
from typing import Any, NamedTuple

from rlstash.cli import output
from rlstash.commands.diff import ArrayType, Change, Comparison
from rlstash.compare import ABSENT

_KINDS = ("added", "removed", "changed")


class _Line(NamedTuple):
    """A change, and the ranks that have one which reads the same. None are named unless several were compared."""

    change: Change
    ranks: list[int]


def print_comparison(comparison: Comparison, json: bool) -> None:
    lines = _lines(comparison)
    groups = {kind: [line for line in lines if line.change.kind == kind] for kind in _KINDS}
    old_ranks, new_ranks = comparison.ranks
    if json:
        listed = {kind: list(map(_as_json, group)) for kind, group in groups.items()}
        ranks = {"ranks": {"old": old_ranks, "new": new_ranks}} if max(comparison.ranks) > 1 else {}
        output.as_json({**listed, "unchanged": comparison.unchanged, **ranks})
        return
    if lines:
        rows = list(map(_row, lines))
        output.table([""] * len(rows[0]), rows, left=range(len(rows[0])))
        counts = ", ".join(f"{len({each.change.path for each in group}):,} {kind}" for kind, group in groups.items())
        output.say(f"{counts}, {comparison.unchanged:,} the same.")
    else:
        on_all = f", on all {max(comparison.ranks):,} ranks" if max(comparison.ranks) > 1 else ""
        output.say(f"Identical: {output.count(comparison.unchanged, 'value')}, bit for bit{on_all}.")
    if old_ranks != new_ranks:
        output.say(
            f"OLD has {output.count(old_ranks, 'rank')} and NEW has {new_ranks:,}. "
            "A side's rank 0 stood in for those that it lacks."
        )


def _lines(comparison: Comparison) -> list[_Line]:
    if max(comparison.ranks) == 1:
        return [_Line(change, []) for change in comparison.changes]
    lines: dict[str, _Line] = {}
    for change in comparison.changes:
        wording = repr(_as_json(_Line(change, [])))
        lines.setdefault(wording, _Line(change, [])).ranks.append(change.rank)
    return list(lines.values())


def _row(line: _Line) -> list[str]:
    change = line.change
    ranks = [output.ranks(line.ranks)] if line.ranks else []
    return [change.kind, *ranks, change.path or "(root)", _as_text(change)]


def _as_json(line: _Line) -> dict[str, Any]:
    change = line.change
    fields: dict[str, Any] = {"change": change.kind, "path": change.path, **_sides(change)}
    if line.ranks:
        fields["ranks"] = line.ranks
    if change.amounts is not None:
        fields |= {name: value for name, value in change.amounts._asdict().items() if value is not None}
    return fields


def _as_text(change: Change) -> str:
    distinct_sides = dict.fromkeys(_sides(change).values())
    words = [" -> ".join(distinct_sides)]
    if amounts := change.amounts:
        words.append(f"{amounts.differing:,} of {amounts.elements:,} differ")
        if amounts.max_abs is not None and math.isnan(amounts.max_abs):
            words.append("with NaN among them")
        elif amounts.differing and amounts.relative is not None:
            words.append(f"by at most {amounts.max_abs:.3g}")
            if math.isfinite(amounts.relative):
                words.append(f"{100 * amounts.relative:.3g}% in norm")
    return ", ".join(words)


def _sides(change: Change) -> dict[str, str]:
    """Spell the sides that there are. Values that look alike get their types too."""
    values = {side: value for side, value in (("old", change.old), ("new", change.new)) if value is not ABSENT}
    spelled = {side: _spell(value) for side, value in values.items()}
    if spelled.get("old") == spelled.get("new") and type(change.old) is not type(change.new):
        return {side: f"{type(value).__name__} {spelled[side]}" for side, value in values.items()}
    return spelled


def _spell(value: object) -> str:
    return f"{value.dtype} {value.shape}" if isinstance(value, ArrayType) else output.brief(value)
