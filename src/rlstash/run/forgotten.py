"""Naming the variables that a loop over `Run.steps` carries outside its state."""

import itertools
from types import FrameType
from typing import Any

import numpy as np

from rlstash.errors import InexactWarning, UnsupportedState, warn
from rlstash.run import changes
from rlstash.run.checkpoint_manager import CheckpointManager
from rlstash.run.clocks import is_clock_reading
from rlstash.script import bytecode, kinds, scopes, wrappers
from rlstash.script.carried import Analysis, Carried
from rlstash.script.variables import UNBOUND
from rlstash.text import quoted
from rlstash.tree.nodes import SCALARS
from rlstash.tree.survey import Survey
from rlstash.tree.targets import children_of

_CONSTANTS = "LOAD_CONST", "LOAD_SMALL_INT"


def warn_if_zipped_late(steps: FrameType) -> None:
    """`steps` saves when it is asked for the next step. By then, `zip(batches, steps)` has made the next batch."""
    asking = steps.f_back
    may_zip = asking is not None and "zip" in asking.f_code.co_names  # the search is slow
    if may_zip and wrappers.is_zipped_after_generator(steps):
        warn(
            "zip() takes its next item before run.steps can save, so a resume loses that item. Put the steps first: "
            "zip(run.steps(...), items).",
            InexactWarning,
        )


class ForgottenVariables:
    """Spots a loop that says `obs = ...` where it means `state.obs = ...`, or whose optimizer is not in the state.

    Make it in `steps`, after the resume, with the frame that called that.
    """

    def __init__(self, manager: CheckpointManager, state: Any, caller: FrameType) -> None:
        self._manager = manager
        self._state = state
        self._call = caller.f_code, caller.f_lasti
        self._suspects: dict[str, tuple[Carried, changes.Sign]] = {}

    def begin(self, asking: FrameType | None) -> None:
        """Call it when the loop asks for its first step."""
        if not self._manager.names_variables:
            return
        try:
            loops = scopes.of_frames(scopes.asking_frames(asking))
        except UnsupportedState:  # there is no `for` statement to read
            return
        try:
            self._find_suspects(loops)
        except Exception as error:  # the script's variables are not ours to save, so they must not stop the run
            warn(f"steps could not look for variables that its loop carries outside the state: {error!r}.")

    def _find_suspects(self, loops: list[scopes.Scope]) -> None:
        set_after_resume = self._names_after_resume(loops[-1])
        accumulated = {scope.variable(name) for scope in loops for name in scope.flow.accumulated}
        in_body = {scope.variable(read.name) for scope in loops for read in scope.flow.reads if read.in_body}
        variables = Analysis(loops).carried
        self._manager.logs.claim_used({name: each.variable.get() for name, each in variables.items() if each.is_used})
        for name, each in variables.items():
            if each.outlasts_turns and name not in set_after_resume:
                sign = self._sign_for(each, each.variable in in_body, each.variable in accumulated)
                if sign is not None:
                    self._suspects[name] = each, sign

    def _sign_for(self, each: Carried, is_in_body: bool, is_accumulated: bool) -> changes.Sign | None:
        fresh = self._manager.fresh
        value = each.variable.get()
        if value is UNBOUND and not is_accumulated:  # it is often assigned and read under one condition
            return None
        if each.is_assigned:
            return None if _holds_no_training_state(value) else changes.any_change(value, fresh)
        if value is self._state or fresh.is_in_state(value):
            return None
        sign = changes.of_learner_or_generator(value, fresh)
        if sign is None and is_in_body:
            return changes.of_other_value(value, fresh, is_accumulated)
        return sign

    def _names_after_resume(self, scope: scopes.Scope) -> set[str]:
        """Return those that the script mentions between the call and the loop, where it may set them from the state."""
        code, offset = self._call
        if code is not scope.code:
            return {name.text for name in scope.flow.assigned if self._is_in_state(scope.variable(name).get())}
        between = bytecode.instructions(code)[bytecode.index_at(code, offset) : scope.head]
        unless_constant = [each for before, each in itertools.pairwise(between) if before.opname not in _CONSTANTS]
        return {name.text for instruction in unless_constant for name, _ in instruction.accesses}

    def check(self) -> None:
        """Call it after a save."""
        forgotten = []
        for name, (each, has_changed) in list(self._suspects.items()):
            value = each.variable.get()
            if value is UNBOUND or not has_changed(value):
                continue
            del self._suspects[name]
            if not (_holds_no_training_state(value) or self._is_filled_by_a_resume(each, value)):
                forgotten.append(name)
        if forgotten:
            warn(
                f"The loop changes {quoted(forgotten, 100)} and carries that from step to step, but only the state is "
                "saved, so a resume starts from the script's first value. Put the thing itself in the state (not its "
                "state_dict()) and use it from there, as in `state.obs = ...`. Or let run.loop find the state.",
                InexactWarning,
            )

    def _is_in_state(self, value: object) -> bool:
        fresh = self._manager.fresh
        if fresh.is_in_state(value) or (fresh.tracker.has(value) and not fresh.tracker.by_id[id(value)].is_outside):
            return True
        entries = [child for _, child in children_of(self._state) or ()]
        if any(value is entry for entry in entries):
            return True
        seen = Survey(self._state).seen
        is_vars_of_one = type(value) is dict and any(getattr(each, "__dict__", None) is value for each in seen.values())
        return id(value) in seen or is_vars_of_one or (type(value) is np.ndarray and id(value.base) in seen)

    def _is_filled_by_a_resume(self, each: Carried, value: object) -> bool:
        """After `obs = state.obs = ...`, it fills the array that the variable had at first."""
        followed = {name for keys in self._manager.fresh.tracker.variables.values() for _, name in keys}
        is_fillable = not each.is_assigned or each.variable.key in followed
        return is_fillable and type(value) not in SCALARS and self._is_in_state(value)


def _holds_no_training_state(value: object) -> bool:
    return is_clock_reading(value) or kinds.is_tool(value)
