"""From a structure back to plain data, or into live objects."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from rlstash.errors import InexactWarning, StateMismatch, UnsupportedState, warn
from rlstash.text import listed, quoted
from rlstash.tree import dropping, homes, left_out, memory, paths, placement, releases, rings, roots
from rlstash.tree._capture import capture
from rlstash.tree.filling import LeftOut
from rlstash.tree.fresh import FreshState
from rlstash.tree.nodes import Fill, MapNode, Snapshot, distrust, no_gc, show
from rlstash.tree.ownership import Ownership
from rlstash.tree.plan import Plan, now
from rlstash.tree.planner import load_node
from rlstash.tree.registry import is_registered
from rlstash.tree.restore_planner import RestorePlanner, Terms
from rlstash.tree.resumed_rings import note_restored
from rlstash.tree.targets import is_code, live_adapter, live_parts

_PROBLEMS_SHOWN = 30
_NOTES_SHOWN = 20
_MOST_PLANS = 8  # to find out which places only point at an object

# The `own_run` of the restore that is under way, for adapters that restore a state within the state.
IN_OWN_RUN = ContextVar("in_own_run", default=False)

_AFTER_READING: ContextVar[list[Callable[[], None]]] = ContextVar("after_reading")

Walk = Callable[[RestorePlanner], Any]  # plans what is to be restored, and returns the result to come


class CannotRebuild(StateMismatch, UnsupportedState):
    """The target lacks an object that cannot be made."""


def load(
    structure: object, fill: Fill, part: str | None = None, as_stored: bool = False, allow_dropped: bool = False
) -> Any:
    """Return plain data, with NumPy arrays that the caller owns.

    Args:
        as_stored: see `load_node`.
        allow_dropped: give None for what `Keep(drop=)` has cut out, and do not raise.
    """
    found = paths.open_part(structure, fill, part)
    if not allow_dropped:
        dropping.check_whole(structure, part, restoring=False)
    with no_gc():
        data = load_node(found.structure, found.node, as_stored)
    if type(data) is SimpleNamespace and not part:
        return vars(data)  # as a dataclass root would be
    return data


def loader(structure: object, fill: Fill) -> Callable[[list[str]], list[Any]]:
    """Return a function that does `load` for each of some parts. Those that are arrays are read together."""
    opened = paths.open_part(structure, fill, None).structure
    arrays = paths.array_nodes(opened)

    def load_each(parts: list[str]) -> list[Any]:
        with no_gc():
            loaded = load_node(opened, MapNode.of({part: arrays[part] for part in parts if part in arrays}), False)
        return [loaded[part] if part in loaded else load(structure, fill, part) for part in parts]

    return load_each


@releases.explained()
def restore(
    structure: object,
    fill: Fill,
    target: Any,
    part: str | None = None,
    *,
    fresh: FreshState | None = None,
    own_run: bool = False,
) -> Any:
    """Fill `target` in place as far as it is mutable, and return the tree.

    Args:
        fresh: what is known of the target, if it is the state of a run that is about to go on.
        own_run: the checkpoint is that run's own, so its names may choose among the script's classes and functions.
    """
    found = paths.open_part(structure, fill, part)
    dropping.check_whole(structure, part, restoring=True)
    with distrust():
        terms = Terms(found.structure, Ownership(found.structure, target, fresh), own_run=own_run)
    token = IN_OWN_RUN.set(own_run)
    try:
        return _restore(found, terms, target, (part or "").strip("/"), checks_unchanged=fresh is not None)
    finally:
        IN_OWN_RUN.reset(token)


@contextmanager
def after_reading(call: Callable[[], None]) -> Iterator[None]:
    """Have the block's first restore make a call once it has read the arrays, and before it changes any object."""
    token = _AFTER_READING.set([call])
    try:
        yield
    finally:
        _AFTER_READING.reset(token)


def plain(obj: object) -> Any:
    """Return `obj` as plain data that shares nothing with it."""
    snapshot = capture(obj)
    return load(snapshot.structure, _fill_of(snapshot))


@releases.explained()
def restore_plain(data: object, target: Any, file_config: dict[str, Any] | None = None) -> Any:
    """`restore` for plain data: dicts go into live objects, and arrays take the kind of those they replace."""
    snapshot = capture(data)
    found = paths.open_part(snapshot.structure, _fill_of(snapshot), None)
    ownership = Ownership(found.structure, target, None)
    terms = Terms(found.structure, ownership, foreign=True, file_config=file_config or {})
    return _restore(found, terms, target, "", checks_unchanged=False)


def _fill_of(snapshot: Snapshot) -> Fill:
    return memory.fill_from([blob.data for blob in snapshot.blobs])


def _restore(part: paths.Part, terms: Terms, target: Any, path: str, checks_unchanged: bool) -> Any:
    if is_code(target):
        raise TypeError(f"the target must be the state to fill, but {target!r} is code")
    with distrust():
        node = roots.node_for(part, target)
    planner, result = _round(terms, lambda planner: roots.plan_root(planner, node, target, path), None)
    result = now(result)
    note_restored(list(planner.plan.places.values()), terms.ownership.fresh)
    plans = [planner.plan]
    notes: list[str] = []
    waiting = planner.left_out
    done: list[LeftOut] = []
    while waiting:
        objects, waiting = left_out.next_round(waiting)
        done += objects
        if later := _left_out_round(planner, objects, not path, notes):
            planner = later
            plans.append(planner.plan)
            waiting += planner.left_out
    for plan in plans:
        for check in plan.checks:
            check()
        notes += plan.notes
    if checks_unchanged:
        notes += left_out.check_unchanged(planner, done)
    if notes:
        warn(f"In this restore, {listed(dict.fromkeys(notes), _NOTES_SHOWN, '; ')}.", InexactWarning)
    return result


def _left_out_round(
    earlier: RestorePlanner, objects: list[LeftOut], whole: bool, notes: list[str]
) -> RestorePlanner | None:
    """Restore those of the objects' left-out parts that fit, and name the others."""
    with distrust():
        part_paths = left_out.paths(earlier, objects)
    given_up: set[str] = set()
    for _ in range(len(part_paths) + 1):  # each try but the last gives up a part
        walk = functools.partial(left_out.plan, objects=objects, given_up=given_up, whole=whole)
        try:
            planner, _ = _round(earlier.terms, walk, earlier)
        except (StateMismatch, UnsupportedState) as error:
            problems = getattr(error, "problems", None) or [str(error).removeprefix("cannot restore ")]
            at_fault = left_out.at_fault([path for path in part_paths if path not in given_up], problems)
            given_up |= at_fault
            reasons = listed(problems, _NOTES_SHOWN, "; ")
            notes.append(f"{quoted(sorted(at_fault))}, left out by own methods, cannot come back ({reasons})")
        else:
            return planner
    return None


def _round(terms: Terms, walk: Walk, earlier: RestorePlanner | None) -> tuple[RestorePlanner, Any]:
    """Plan, and carry the plan out. Return the planner, and the walk's result."""

    def make_plan(prepared: bool, copy_budget: float = placement.COPY_BUDGET) -> tuple[RestorePlanner, Any]:
        with distrust(), no_gc():
            planner, result = _walk(terms, walk, prepared, earlier)
            _place_arrays(planner, copy_budget)
        return planner, result

    planner, result = make_plan(prepared=False)
    if planner.plan.preparations:  # they change the target, so plan again
        for prepare in planner.plan.preparations:
            prepare()
        planner, result = make_plan(prepared=True)
    lent_arrays_survived = _carry_out(planner.plan, terms.structure.fill)
    if not lent_arrays_survived:  # a `load_state_dict` wiped its own array before copying from it: give it copies
        planner, result = make_plan(prepared=True, copy_budget=math.inf)
        _carry_out(planner.plan, terms.structure.fill)
    return planner, result


def _walk(terms: Terms, walk: Walk, prepared: bool, earlier: RestorePlanner | None) -> tuple[RestorePlanner, Any]:
    """Walk again for as long as that shows which places only point at an object that belongs to another."""
    for _ in range(_MOST_PLANS):
        known_pointers = len(terms.pointers)
        planner = RestorePlanner(terms, prepared, earlier)
        result = walk(planner)
        planner.visit_postponed()
        if len(terms.pointers) == known_pointers:
            break
    planner.note_aliases()
    return planner, result


def _carry_out(plan: Plan, fill: Fill) -> bool:
    """Read the arrays and run the steps. Say whether the arrays that objects lent us still hold what was read."""
    places = list(plan.places.values())
    plan.read(fill)
    if calls := _AFTER_READING.get(None):
        calls.pop()()
    digests = placement.lent_digests(places)
    plan.run()
    return digests == placement.lent_digests(places)


def _place_arrays(planner: RestorePlanner, copy_budget: float) -> None:
    """Finish the plan, or raise with every difference."""
    plan = planner.plan
    if not planner.is_later_round:
        _check_dropped(planner)
    places = list(plan.places.values())
    same_devices = planner.ownership.same_devices
    if same_devices:
        homes.drop_placeholders(places)
    plan.problems += placement.choose(places, _ring_ids(planner), copy_budget)
    if plan.problems:
        error = (CannotRebuild if planner.cannot_rebuild else StateMismatch)(_mismatch_text(plan.problems))
        vars(error)["problems"] = plan.problems
        raise error
    if not plan.preparations:
        left_whole = homes.shard_new_arrays(places, planner.earlier_places, planner.claimed.values())
        plan.notes += left_whole if planner.terms.own_run else []  # anyone else asks for them so
        homes.settle_new_arrays(places, planner.earlier_places, planner.claimed.values(), same_devices)
        plan.notes += placement.allocate(places, planner.earlier_places, rewire=planner.checked)
        structure = planner.structure
        if sharded := [place for place in places if place.pieces is not None or structure.is_sharded(place.blob)]:
            from rlstash.tree.shards import placing  # few states need it

            plan.notes += placing.rewire(places, planner.earlier_places) if planner.checked else []
            plan.read_pieces = placing.locate(sharded, structure)


def _check_dropped(planner: RestorePlanner) -> None:
    """Data in the target may give way in silence. A live object or a parameter may not, unless it can be rebuilt."""
    if planner.ownership.edited is False:  # training has dropped them
        return
    for value, path, stored in planner.dropped:
        in_a_list = path.rpartition("/")[2].isdigit()  # lists of records vary
        for where, obj in live_parts(value, path, planner.claimed):
            if planner.comes_and_goes(obj, where):
                continue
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
