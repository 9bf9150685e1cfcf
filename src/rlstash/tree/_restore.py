"""From a structure back to plain data, or into live objects."""

import math
from types import SimpleNamespace
from typing import Any

from rlstash.errors import InexactWarning, warn
from rlstash.tree import memory, paths, placement
from rlstash.tree._capture import capture
from rlstash.tree.live import Plan
from rlstash.tree.nodes import Fill, Reader, Snapshot, distrust, no_gc
from rlstash.tree.plan import load_node
from rlstash.tree.targets import is_code


def load(structure: Any, fill: Fill, part: str | None = None) -> Any:
    """Plain data, with NumPy arrays that the caller owns."""
    reader, node = paths.open_part(structure, part)
    with no_gc():
        data = load_node(reader, fill, node)
    return vars(data) if type(data) is SimpleNamespace and not part else data  # as a dataclass root would be


def restore(structure: Any, fill: Fill, target: Any, part: str | None = None) -> Any:
    """Fill `target` in place as far as it is mutable, and return the tree."""
    reader, node = paths.open_part(structure, part)
    return _restore(reader, fill, node, target, (part or "").strip("/"), foreign=False)


def plain(obj: Any) -> Any:
    """`obj` as plain data that shares nothing with it."""
    snapshot = capture(obj)
    return load(snapshot.structure, _reader(snapshot))


def restore_plain(data: Any, target: Any) -> Any:
    """`restore` for plain data: dicts go into live objects, and arrays take the kind of those they replace."""
    snapshot = capture(data)
    reader = Reader(snapshot.structure)
    return _restore(reader, _reader(snapshot), reader.root, target, "", foreign=True)


def _restore(reader: Reader, fill: Fill, node: Any, target: Any, path: str, foreign: bool) -> Any:
    if is_code(target):
        raise TypeError(f"the target must be the state to fill, but {target!r} is code")
    prepared, copy_budget = False, float(placement.COPY_BUDGET)
    while True:
        plan = Plan(reader, fill, foreign, prepared)
        with distrust(), no_gc():
            result = plan.make(node, target, path, copy_budget)
        prepared = True
        if plan.preparations:  # they change the target, so plan again
            for prepare in plan.preparations:
                prepare()
            continue
        places = list(plan.places.values())
        placement.read(places, fill)
        lent = placement.lent_digests(places)
        result = plan.run(result)
        if lent == placement.lent_digests(places):
            break
        copy_budget = math.inf  # a `load_state_dict` wiped its own array before copying from it: give it copies
    if notes := list(dict.fromkeys(plan.notes)):
        more = f"; and {len(notes) - 5} more" if len(notes) > 5 else ""
        warn(f"In this restore, {'; '.join(notes[:5])}{more}.", InexactWarning)
    return result


def _reader(snapshot: Snapshot) -> Fill:
    return memory.fill_from([blob.data for blob in snapshot.blobs])
