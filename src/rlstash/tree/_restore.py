"""From a structure back to plain data, or into live objects."""

import math
from types import SimpleNamespace
from typing import Any

from rlstash.errors import InexactWarning, StateMismatch, UnsupportedState, warn
from rlstash.text import listed
from rlstash.tree import memory, paths, placement, rings, roots
from rlstash.tree._capture import capture
from rlstash.tree.nodes import Encoded, Fill, Snapshot, distrust, no_gc, show
from rlstash.tree.plan import Plan, now
from rlstash.tree.planner import load_node
from rlstash.tree.registry import is_registered
from rlstash.tree.restore_planner import RestorePlanner
from rlstash.tree.targets import is_code, live_adapter, live_parts

_PROBLEMS_SHOWN = 30
_NOTES_SHOWN = 5


class CannotRebuild(StateMismatch, UnsupportedState):
    """The target lacks an object that cannot be made."""


def load(structure: object, fill: Fill, part: str | None = None) -> Any:
    """Return plain data, with NumPy arrays that the caller owns."""
    found = paths.open_part(structure, part)
    with no_gc():
        data = load_node(found.structure, fill, found.node)
    if type(data) is SimpleNamespace and not part:
        return vars(data)  # as a dataclass root would be
    return data


def restore(structure: object, fill: Fill, target: Any, part: str | None = None) -> Any:
    """Fill `target` in place as far as it is mutable, and return the tree."""
    found = paths.open_part(structure, part)
    return _restore(found, fill, target, (part or "").strip("/"), foreign=False)


def plain(obj: object) -> Any:
    """Return `obj` as plain data that shares nothing with it."""
    snapshot = capture(obj)
    return load(snapshot.structure, _fill_of(snapshot))


def restore_plain(data: object, target: Any) -> Any:
    """`restore` for plain data: dicts go into live objects, and arrays take the kind of those they replace."""
    snapshot = capture(data)
    return _restore(paths.open_part(snapshot.structure, None), _fill_of(snapshot), target, "", foreign=True)


def _fill_of(snapshot: Snapshot) -> Fill:
    return memory.fill_from([blob.data for blob in snapshot.blobs])


def _restore(part: paths.Part, fill: Fill, target: Any, path: str, foreign: bool) -> Any:
    if is_code(target):
        raise TypeError(f"the target must be the state to fill, but {target!r} is code")
    with distrust():
        node = roots.node_for(part, target)

    def make_plan(prepared: bool, copy_budget: float = placement.COPY_BUDGET) -> tuple[Plan, Any]:
        planner = RestorePlanner(part.structure, fill, foreign, prepared)
        with distrust(), no_gc():
            return planner.plan, _make_plan(planner, node, target, path, copy_budget)

    plan, result = make_plan(prepared=False)
    if plan.preparations:  # they change the target, so plan again
        for prepare in plan.preparations:
            prepare()
        plan, result = make_plan(prepared=True)
    lent_arrays_survived = _carry_out(plan, fill)
    if not lent_arrays_survived:  # a `load_state_dict` wiped its own array before copying from it: give it copies
        plan, result = make_plan(prepared=True, copy_budget=math.inf)
        _carry_out(plan, fill)
    result = now(result)
    if plan.notes:
        warn(f"In this restore, {listed(dict.fromkeys(plan.notes), _NOTES_SHOWN, '; ')}.", InexactWarning)
    return result


def _carry_out(plan: Plan, fill: Fill) -> bool:
    """Read the arrays and run the steps. Say whether the arrays that objects lent us still hold what was read."""
    places = list(plan.places.values())
    placement.read(places, fill)
    digests = placement.lent_digests(places)
    plan.run()
    return digests == placement.lent_digests(places)


def _make_plan(planner: RestorePlanner, node: Encoded, target: Any, path: str, copy_budget: float) -> Any:
    """Plan the whole restore and return its result to come, or raise with every difference."""
    plan = planner.plan
    result = roots.plan_root(planner, node, target, path)
    planner.visit_postponed()
    _check_dropped(planner)
    places = list(plan.places.values())
    plan.problems += placement.choose(places, _ring_ids(planner), copy_budget)
    if plan.problems:
        error = CannotRebuild if planner.cannot_rebuild else StateMismatch
        raise error(_mismatch_text(plan.problems))
    if not plan.preparations:
        placement.allocate(places)
    return result


def _check_dropped(planner: RestorePlanner) -> None:
    """Data in the target may give way in silence. A live object or a parameter may not, unless it can be rebuilt."""
    for value, path, stored in planner.dropped:
        in_a_list = path.rpartition("/")[2].isdigit()  # lists of records vary
        for where, obj in live_parts(value, path, planner.claimed):
            there = "there" if where == path else f"at {show(path)}"
            text = f"the target has a {type(obj).__name__}, but the checkpoint has {stored} {there}"
            adapter = live_adapter(obj)
            registered = is_registered(type(obj))
            if adapter is None or not (adapter.rebuilds or registered):
                planner.plan.problem(where, text)
            elif registered and not in_a_list:
                planner.plan.notes.append(f"{show(where)}: {text}")


def _ring_ids(planner: RestorePlanner) -> set[int]:
    def claimed(key: int) -> object:
        obj, _ = planner.claimed.get(key, (None, ""))
        return obj

    marked = [array for array, _, _ in rings.marked(claimed)]
    return set(map(id, planner.rings + marked))


def _mismatch_text(problems: list[str]) -> str:
    first_by_path: dict[str, str] = {}
    for problem in problems:
        first_by_path.setdefault(problem.partition(": ")[0], problem)
    lines = listed(first_by_path.values(), _PROBLEMS_SHOWN, "\n  ")
    return (
        f"the stored state does not fit the target:\n  {lines}\n"
        "Build the target as it was built when saved, restore one part with part=, or take only weights with "
        "rlstash.load_weights."
    )
