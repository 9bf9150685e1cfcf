"""Where a checkpoint has code: the target keeps its own, unless training had bound the name to another function."""

import functools
from typing import Any

from rlstash.tree import adapters, digests, functions
from rlstash.tree.nodes import CodeNode, ObjectNode, ReferenceNode, UnsavedNode, show
from rlstash.tree.ownership import Ownership
from rlstash.tree.plan import Plan, now
from rlstash.tree.planner import describe
from rlstash.tree.targets import ABSENT, is_code, live_adapter


def compare_kinds(plan: Plan, node: object, target: Any, path: str, foreign: bool) -> None:
    """There is code or a reference on one side at least. Note it if the other side has something else."""
    if target is ABSENT or target is None:
        _note_missing(plan, node, path)
    elif _cannot_stand_for(node, target):
        stored = f"a reference to {node.location!r}" if isinstance(node, ReferenceNode) else describe(node)
        if isinstance(node, CodeNode) and node.type_name == type(target).__name__:
            plan.problem(path, f"an older rlstash took this {node.type_name} for code, and stored nothing of it")
        else:
            plan.problem(path, f"stored {stored}, but the target has a {type(target).__name__}")
    elif not foreign and not _is_counterpart(node, target):
        plan.notes.append(f"{show(path)} was {describe(node)}, but the target's {type(target).__name__} stays")


def compare_unsaved(plan: Plan, node: UnsavedNode, target: Any, path: str) -> None:
    if target is ABSENT or target is None:  # what holds it would be of no use without it
        plan.problem(path, f"it was {describe(node)}, which cannot be saved")
    elif node.digest != digests.NO_STATE and not _stands_as_saved(node, target):
        plan.notes.append(
            f"{show(path)} was {describe(node)}, which cannot be saved, and the object's own methods do not bring "
            "it back as it was"
        )


def _stands_as_saved(node: UnsavedNode, target: object) -> bool:
    return type(target).__name__ == node.type_name and digests.of_unsavable(target) == node.digest


class Rebinding:
    """The step that gives a place the function that it had when it was saved.

    Args:
        may_look_up: whether the stored name may choose a function, as it may only in a run's own checkpoints.
        results: the planner's, where the owner of a method is found once all is planned.
    """

    def __init__(self, plan: Plan, ownership: Ownership, may_look_up: bool, results: dict[Any, Any]) -> None:
        self._plan = plan
        self._ownership = ownership
        self._may_look_up = may_look_up
        self._results = results

    def choose(self, node: CodeNode, owner_node: object, target: Any, path: str) -> Any:
        assert node.name is not None
        owner = now(self._results.get(owner_node, ABSENT))
        if functions.without_module(functions.name_of(target)) == functions.without_module(node.name):
            chosen = target
            if owner is not ABSENT and functions.owner_of(target) is not owner:
                chosen = functions.bind(owner, node.name) or target
        else:
            chosen = self._look_up(node, owner, target)
        if chosen is None:
            self._note_other(node, target, path)
            return target
        looked_alike = self._ownership.saw_fresh_state == self._ownership.fresh.known  # see `FreshState.carried`
        if node.carried is not None and looked_alike:
            self._plan.checks.append(functools.partial(self._compare_carried, node, chosen, path))
        return chosen

    def _look_up(self, node: CodeNode, owner: object, target: object) -> Any:
        """Another function in the target may be an edit of the script, and then it stays."""
        name = node.name or ""
        has_none = target is ABSENT or target is None
        if not self._may_look_up or not (has_none or self._ownership.edited is False):
            return None
        if owner is not ABSENT:
            return functions.bind(owner, name)
        fresh = self._ownership.fresh
        found = fresh.functions.get(name) or fresh.own_classes.find_function(name)
        is_the_same = type(found).__name__ == node.type_name and functions.name_of(found) == name
        return found if is_the_same else None

    def _note_other(self, node: CodeNode, target: object, path: str) -> None:
        if not is_code(target):
            compare_kinds(self._plan, node, target, path, foreign=False)
            return
        own = _readable(functions.name_of(target)) or type(target).__name__
        stored = _readable(node.name)
        if own == stored:
            own = "another one"
        self._plan.notes.append(f"{show(path)} was {stored}, but code is not stored, and the target has {own}")

    def _compare_carried(self, node: CodeNode, code: object, path: str) -> None:
        if self._ownership.fresh.carried(code) != node.carried:
            self._plan.notes.append(
                f"{show(path)} had other values in its closure, its arguments or its object, which are not stored"
            )


def is_same_method(node: object, method: object) -> bool:
    """Where no name was stored, any method will do."""
    if not isinstance(node, CodeNode) or not node.type_name == type(method).__name__ == "method":
        return False
    return node.name is None or functions.without_module(node.name) == functions.without_module(
        functions.name_of(method)
    )


def fits_code(target: object) -> bool:
    return not _cannot_stand_for(CodeNode("code", ""), target)


def _readable(name: str | None) -> str:
    return (functions.without_module(name) or "").partition("#")[0]


def _note_missing(plan: Plan, node: object, path: str) -> None:
    if isinstance(node, ReferenceNode):
        what = f"reference: {node.location}"
    elif isinstance(node, CodeNode) and not _is_optional_code(node.type_name):
        what = f"code: {node.type_name}"
    else:
        return
    plan.notes.append(f"{show(path)} was not stored ({what}), and the target has none of its own")


def _cannot_stand_for(node: object, target: object) -> bool:
    if isinstance(node, ReferenceNode):
        return not hasattr(target, "__rlstash_reference__")
    if isinstance(node, CodeNode):
        return live_adapter(target) is not None and not callable(target)
    return isinstance(node, ObjectNode)


def _is_counterpart(node: object, target: object) -> bool:
    if isinstance(node, CodeNode):
        return callable(target) or is_code(target)
    return isinstance(node, ReferenceNode)


def _is_optional_code(type_name: str) -> bool:
    is_weak_reference = type_name == "ReferenceType"
    return is_weak_reference or any(type_name in framework.optional_code for framework in adapters.frameworks())
