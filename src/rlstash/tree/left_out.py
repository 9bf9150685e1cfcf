"""The later rounds of a restore, for what objects' own methods leave out.

They come after those methods have run, so they work on whatever the methods made. Such a program used to resume
without them, so a part that does not fit is named in a warning, and never stops the resume.
"""

import functools
from typing import Any

from rlstash.tree.filling import LeftOut
from rlstash.tree.nodes import MapNode, join, show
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
    for filling, node, path in objects:
        adapter = filling.adapter
        obj = filling.successor.value
        changed = planner.structure.read_map(node.changed)
        wanted = MapNode.of({})
        for name, value in zip(changed.keys, changed.values, strict=True):
            if not (adapter.skips(str(name)) or join(path, name) in given_up or (name in node.wiring and not whole)):
                wanted.keys.append(name)
                wanted.values.append(value)
                planner.ownership.fresh.note_change(obj, str(name))
        own = {name: value for name, value in _parts(filling).items() if name in wanted.keys}
        entries, _ = planner.entries(wanted, own, path, Mode(rebinds=adapter.rebinds, inside=True))
        planner.plan.add_step(functools.partial(_set, filling, entries))


def _parts(filling: Any) -> dict[str, Any]:
    return filling.adapter.left_out(filling.successor.value) or {}


def _set(filling: Any, entries: Entries) -> None:
    filling.adapter.set_left_out(filling.successor.value, as_dict(entries))


def paths(planner: RestorePlanner, objects: list[LeftOut]) -> list[str]:
    return [join(path, name) for _, node, path in objects for name in planner.structure.read_map(node.changed).keys]


def at_fault(part_paths: list[str], problems: list[str]) -> set[str]:
    """Return the parts that the problems lie in, or all of them if that cannot be told."""
    found = set()
    for path in part_paths:
        quoted = show(path)
        if any(problem.startswith((f"{quoted}:", f"{quoted[:-1]}/")) for problem in problems):
            found.add(path)
    return found or set(part_paths)


def check_unchanged(planner: RestorePlanner, objects: list[LeftOut]) -> list[str]:
    """Name the parts that were not stored since training had left them alone, and that are different now.

    One without arrays that is still as the script built it is a setting, and the script's value counts.
    """
    fresh = planner.ownership.fresh
    notes = []
    for filling, node, path in objects:
        obj = filling.successor.value
        parts = _parts(filling) if node.unchanged else {}
        for name, saved_digest in node.unchanged.items():
            if name not in parts:
                continue
            digest = fresh.digest(obj, parts[name])
            is_setting = not digest.array_bytes and fresh.first_digest(obj, name) is not None
            if digest.value != saved_digest and not is_setting:
                notes.append(
                    f"{show(join(path, name))} differs from when it was saved. The {type(obj).__name__}'s own methods "
                    "leave it out, and it was not stored"
                )
    return notes
