"""The output of `diff`."""

import math
from typing import Any

from rlstash.cli import output
from rlstash.commands.diff import ArrayType, Change, Comparison
from rlstash.compare import ABSENT

_KINDS = ("added", "removed", "changed")


def print_comparison(comparison: Comparison, json: bool) -> None:
    groups = {kind: [change for change in comparison.changes if change.kind == kind] for kind in _KINDS}
    if json:
        listed = {kind: list(map(_as_json, changes)) for kind, changes in groups.items()}
        output.as_json({**listed, "unchanged": comparison.unchanged})
    elif comparison.changes:
        lines = [(change.kind, change.path or "(root)", _as_text(change)) for change in comparison.changes]
        output.table(["", "", ""], lines, left=(0, 1, 2))
        counts = ", ".join(f"{len(changes):,} {kind}" for kind, changes in groups.items())
        output.say(f"{counts}, {comparison.unchanged:,} the same.")
    else:
        output.say(f"Identical: {output.count(comparison.unchanged, 'value')}, bit for bit.")


def _as_json(change: Change) -> dict[str, Any]:
    fields: dict[str, Any] = {"change": change.kind, "path": change.path, **_sides(change)}
    if change.amounts is not None:
        fields |= {name: value for name, value in change.amounts._asdict().items() if value is not None}
    return fields


def _as_text(change: Change) -> str:
    distinct_sides = dict.fromkeys(_sides(change).values())
    words = [" -> ".join(distinct_sides)]
    if amounts := change.amounts:
        words.append(f"{amounts.differing:,} of {amounts.elements:,} differ")
        if amounts.differing and amounts.relative is not None:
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
