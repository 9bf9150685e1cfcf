"""The later rounds of a restore, for what objects' own methods leave out.

They come after those methods have run, so they work on whatever the methods made. Such a program used to resume
without them, so a part that does not fit is named in a warning, and never stops the resume.
"""

import functools
import os
from typing import Any

from rlstash.tree.adapter import attributes
from rlstash.tree.digests import NO_STATE
from rlstash.tree.filling import Filling, LeftOut
from rlstash.tree.nodes import CodeNode, Encoded, MapNode, UnsavedNode, join, show
from rlstash.tree.paths import named_children
from rlstash.tree.plan import Entries, Mode, as_dict
from rlstash.tree.restore_planner import RestorePlanner


def next_round(waiting: list[LeftOut]) -> tuple[list[LeftOut], list[LeftOut]]:
    """Return those to restore now, and the rest. An optimizer waits for whatever else may hold its parameters."""
    first = [each for each in waiting if not each.filling.adapter.wiring]
    if not first:
        return waiting, []
    return first, [each for each in waiting if each.filling.adapter.wiring]


def plan(planner: RestorePlanner, objects: list[LeftOut], given_up: set[str], whole: bool) -> None:
    """Plan the parts whose paths are not `given_up`. Unless the `whole` state is restored, no wiring is."""
    for filling, node, path, _ in objects:
        adapter = filling.adapter
        obj = filling.successor.value
        stored = named_children(planner.structure, node.changed)
        parts = _parts(filling)
        lacking = [name for name in stored if join(path, name) in given_up]
        if not filling.is_new:
            lacking += [name for name in stored if _is_made_on_use(planner, stored[name]) and parts.get(name) is None]
            for name in stored:
                if name not in lacking and parts.get(name) is None and _is_lost_scratch(stored[name]):
                    lacking.append(name)
                    planner.plan.notes.append(f"{show(join(path, name))} stays None, since {stored[name]!r} is gone")
        guards = []
        if lacking:
            guards = [name for name in stored if name not in lacking and _may_be_a_guard(stored[name], parts, name)]
        for name in guards:
            why = f"since {lacking[0]!r} does not come back"
            planner.plan.notes.append(f"{show(join(path, name))} stays {parts[name]}, {why}")
        passed_over = {*lacking, *guards, *(() if whole else node.wiring)}
        wanted = {name: value for name, value in stored.items() if name not in passed_over and not adapter.skips(name)}
        for name in wanted:
            planner.ownership.fresh.baseline.note_change(obj, name)
        own = {name: part for name, part in parts.items() if name in wanted}
        entries, _ = planner.entries(MapNode.of(wanted), own, path, Mode(rebinds=adapter.rebinds, inside=True))
        planner.plan.add_step(functools.partial(_set, filling, entries, node.removed))


def _may_be_a_guard(stored: Encoded, parts: dict[str, Any], name: str) -> bool:
    """A value that is no longer None or False may tell the object that it has made the lacking part already."""
    return name in parts and (parts[name] is None or parts[name] is False) and stored is not parts[name]


def _is_made_on_use(planner: RestorePlanner, encoded: Encoded) -> bool:
    """Say whether it is a writer, a thread, a compiled function or the like, which is made when it is needed."""
    node = planner.structure.read(encoded)
    if isinstance(node, UnsavedNode):
        return node.digest == NO_STATE
    return isinstance(node, CodeNode) and node.name is None


def _is_lost_scratch(stored: Encoded) -> bool:
    """Say whether it is the path of a temporary folder, which went with the process that made it."""
    import tempfile  # here, to keep `import rlstash` quick

    return isinstance(stored, str) and stored.startswith(tempfile.gettempdir() + os.sep) and not os.path.exists(stored)


def _parts(filling: Filling) -> dict[str, Any]:
    return filling.adapter.left_out(filling.successor.value) or {}


def _set(filling: Filling, entries: Entries, removed: list[str]) -> None:
    obj = filling.successor.value
    filling.adapter.set_left_out(obj, as_dict(entries))
    for name in attributes(obj).keys() & removed:
        object.__delattr__(obj, name)


def paths(planner: RestorePlanner, objects: list[LeftOut]) -> list[str]:
    return [join(each.path, name) for each in objects for name in named_children(planner.structure, each.node.changed)]


def at_fault(part_paths: list[str], problems: list[str]) -> set[str]:
    """Return the parts that the problems lie in, or all of them if that cannot be told."""
    found = set()
    for path in part_paths:
        quoted = show(path)
        if any(problem.startswith((f"{quoted}:", f"{quoted[:-1]}/")) for problem in problems):
            found.add(path)
    return found or set(part_paths)


def check_unchanged(planner: RestorePlanner, objects: list[LeftOut]) -> list[str]:
    """See to the parts that were not stored, since training had left them alone. Name those that are different now.

    One without arrays that is still as the script built it is a setting, and the script's value counts.
    """
    baseline = planner.ownership.fresh.baseline
    notes = []
    for filling, node, path, before in objects:
        obj = filling.successor.value
        for name, part in _parts(filling).items() if node.unchanged else ():
            saved_digest = node.unchanged.get(name)
            if saved_digest is None or (digest := baseline.digest(obj, part)).value == saved_digest:
                continue
            first_digest = baseline.first_digest(obj, name)
            if name in before and before[name] is not part and baseline.digest(obj, before[name]).value == saved_digest:
                filling.adapter.set_left_out(obj, {name: before[name]})  # its loading method had set it to another
            elif digest.array_bytes or first_digest in (None, saved_digest):
                notes.append(
                    f"{show(join(path, name))} differs from when it was saved. The {type(obj).__name__}'s own methods "
                    "leave it out, and it was not stored"
                )
    return notes
