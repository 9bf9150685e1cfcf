"""The state of `Run.loop`: which of the carried variables a checkpoint holds, and how a resume rebinds them.

Those that the loop rebinds, and live objects such as models, are always stored. The others are watched: each is stored
once it has changed, and until then it is a setting, which takes the script's value.
"""

import copy
import sys
from collections import deque
from typing import Any

import msgspec

from rlstash import tree
from rlstash.errors import InexactWarning, UnsupportedState, about, is_users_file, warn
from rlstash.readers import Reader
from rlstash.run.autosave import Autosave
from rlstash.run.checkpoint_manager import CheckpointManager
from rlstash.run.warm_start import WarmStart
from rlstash.run.watch import Watch
from rlstash.script import kinds, wrappers
from rlstash.script.carried import Analysis, Carried
from rlstash.script.scopes import CannotTell, Scope
from rlstash.script.variables import UNBOUND, values_of
from rlstash.text import quoted
from rlstash.tree import paths
from rlstash.tree.fresh import Watched
from rlstash.tree.nodes import SCALARS, class_name
from rlstash.tree.survey import Survey


class LoopNotes(msgspec.Struct):
    """What a checkpoint of a loop has beside the state. Variables go by their names."""

    assigned: list[str] = []  # the loop rebinds them
    unstored: list[str] = []  # they were unchanged, had no value, or hold no state
    lost: list[str] = []  # those of them whose values a resume could not have made
    digests: dict[str, bytes] = {}  # of the unchanged ones
    numbers: dict[str, str] = {}  # stored ones that are as the script gave them, so that an edit of one shows
    routes: dict[str, tuple[str, kinds.Route]] = {}  # a name that the loop gave to a part of another variable
    copies: dict[str, str] = {}  # a model that the loop made, and a variable with another that is built alike
    bars: dict[str, float] = {}  # where the progress bars stood that the script moves itself
    code: str = ""  # see `Analysis.code_digest`


class LoopState:
    def __init__(self, manager: CheckpointManager, scopes: list[Scope], items: object, skip: list[str]) -> None:
        """`items` is as for `Analysis`."""
        analysis = self._analysis = Analysis(scopes, items)
        _check_skip(skip, analysis, scopes)
        self._manager = manager
        self._scopes = scopes
        self._items = items
        self._skip = set(skip)
        self._all: dict[str, Carried] = {}
        self._carried: dict[str, Carried] = {}  # all but the skipped
        self._not_wanted = analysis.temporaries.union(skip)
        self._add(analysis.carried)
        self._watch = Watch()
        self._blank: set[str] = set()  # those that the script leaves without a value for a resume to fill
        self._starts_as_none: set[str] = set()
        self._lost: set[str] = set()
        self._targets: set[str] = set()  # in any checkpoint that the resume has tried
        self._resumed: tuple[LoopNotes | None, list[str]] | None = None  # the checkpoint's notes and parts

    def values(self) -> dict[str, Any]:
        """Return the variables that have a value, saved or not."""
        return values_of({name: each.variable for name, each in self._all.items()})

    def _carried_values(self) -> dict[str, Any]:
        return {name: value for name, value in self.values().items() if name in self._carried}

    def _add(self, found: dict[str, Carried]) -> None:
        self._all |= found
        for name, each in found.items():
            if self._skip.isdisjoint([name, *each.variable.names]):
                self._carried[name] = each
            else:
                self._not_wanted.add(name)

    def _add_attributes(self, names: list[str] | None = None) -> None:
        found = self._analysis.new_attributes(names)
        self._add(found)
        self._blank.update(found)

    # Resuming

    def resume(self, warm_start: WarmStart) -> tuple[int, list[str]]:
        """Return the step to go on from, and what to tell the user of it."""
        self._look_at_variables()
        given = self._carried_values()
        restored, next_step = self._manager.resume_looked_at(given, warm_start, self._target_for)
        for name, value in restored.items():
            if name in self._carried and self._carried[name].variable.get() is not value:
                self._rebind(name, value)
        self._manager.note_rings(restored)  # only now, since a ring may count by a variable
        if self._resumed is None:
            return next_step, []

        notes, parts = self._resumed
        for name in restored:
            self._watch.forget(name)
        self._warn_of_leftovers(restored)
        self._warn_of_edits(notes, parts, list(restored))
        if notes is None:
            return next_step, []
        for name, count in notes.bars.items():
            if wrappers.is_tqdm(bar := given.get(name)):
                wrappers.advance_bar(bar, count)
        return next_step, self._compare(notes)

    def _look_at_variables(self) -> None:
        manager = self._manager
        values = self._carried_values()
        for name, each in self._carried.items():
            if each.is_assigned and (values.get(name) is None or not each.is_read_later):
                self._blank.add(name)
        self._starts_as_none = {name for name, value in values.items() if value is None}
        always = {name: value for name, value in values.items() if self._is_always_stored(self._carried[name], value)}
        # A second name for a container must get its value back too, in case the loop rebinds the first.
        containers = {id(value) for value in always.values() if isinstance(value, list | dict | set)}
        always |= {name: value for name, value in values.items() if id(value) in containers}
        self._drop_names_of_parts(values, always)
        watched = {name: values[name] for name in self._carried if name in values and name not in always}
        settings = [table for value in watched.values() for table in kinds.settings_in(value)]
        del values  # the look counts who holds what

        manager.look_at(always, Watched(watched, settings))
        manager.fresh.take_for_variables(list(self._carried), self._analysis.functions)
        manager.fresh.temporaries = {name for name in self._blank if not self._carried[name].is_sure}
        self._watch.begin(watched, manager.fresh)
        self._watch.note_numbers({name: value for name, value in (always | watched).items() if name not in self._blank})

    def _is_always_stored(self, carried: Carried, value: object) -> bool:
        if kinds.is_tool(value):
            return False
        if carried.is_assigned:
            return True
        if not carried.is_used or id(value) in self._manager.fresh.config:
            return False
        # When a notebook's cell runs again, a list still has what was added after the last save.
        is_to_be_filled = isinstance(value, list | dict | set | deque) and not value and self._scopes[0].is_a_cell()
        return is_to_be_filled or kinds.is_live(value)

    def _drop_names_of_parts(self, values: dict[str, Any], always: dict[str, Any]) -> None:
        """A variable that no code reads again counts only if its value would not be saved otherwise."""
        unread = [name for name, each in self._carried.items() if not (each.is_used or each.is_read_later)]
        if any(type(values[name]) not in SCALARS and not kinds.is_code(values[name]) for name in unread):
            seen = Survey({name: value for name, value in values.items() if name not in unread}).seen
            for name in unread:
                if seen.keys() >= (self._analysis.reached_in(values[name]) or {id(values[name])}):
                    del self._carried[name]
                    self._not_wanted.add(name)
                    always.pop(name, None)

    def _target_for(self, checkpoint: Reader) -> dict[str, Any]:
        notes = _notes_of(checkpoint)
        parts = _parts_of(checkpoint)
        self._add_attributes(parts)
        values = self._carried_values()
        self._resumed = notes, parts
        target = {}
        for name, each in self._carried.items():
            was_assigned = notes is not None and name in notes.assigned
            is_now_a_setting = was_assigned and not each.is_assigned and type(values.get(name)) in SCALARS
            if name in parts and not is_now_a_setting:
                target[name] = values.get(name)
        for name, (other, route) in notes.routes.items() if notes else ():
            if name in target and target[name] is None:
                target[name] = kinds.at_end_of(route, values.get(other))
        for name, other in notes.copies.items() if notes else ():
            if name in target and target[name] is None and other in values:
                target[name] = copy.deepcopy(values[other])
        self._targets.update(target)
        return target

    def _rebind(self, name: str, value: object) -> None:
        try:
            self._carried[name].variable.set(value)
        except AttributeError as error:
            warn(f"The resume cannot give {name!r} its saved value: {error}.", InexactWarning)

    def _warn_of_leftovers(self, restored: dict[str, Any]) -> None:
        """Arrays are read in place, so a damaged checkpoint may have filled some that the older one does not store."""
        values = self.values()
        unrestored = [name for name in sorted(self._targets - restored.keys()) if self._watch.has(name)]
        if overwritten := [name for name in unrestored if not self._watch.is_unchanged(name, values[name])]:
            warn(
                f"A damaged checkpoint has left its values in {quoted(overwritten)}. It is set aside now, so stop the "
                "script before its next save, and start it again.",
                InexactWarning,
            )

    def _warn_of_edits(self, notes: LoopNotes | None, parts: list[str], restored: list[str]) -> None:
        known = {*parts, *(notes.unstored if notes else ())}
        new = [name for name, value in self.values().items() if name not in known and self._is_state(name, value)]
        gone = [name for name in parts if name not in restored and name not in self._not_wanted]
        said = []
        if new:
            said.append(f"The checkpoint lacks {quoted(new)}, which the loop now carries: the script's value counts.")
        if gone:
            said.append(f"The checkpoint has {quoted(gone)}, which the loop no longer carries: that is not restored.")
        if said:
            warn(f"The script has changed since {self._manager.url!r} was saved. {' '.join(said)}", InexactWarning)
        if notes and notes.lost:
            warn(f"The resume does not bring back {quoted(notes.lost)}, which it cannot make.", InexactWarning)

    def _is_state(self, name: str, value: object) -> bool:
        carried = self._carried.get(name)
        if carried is None or not (carried.is_used and carried.is_read_later) or kinds.is_tool(value):
            return False
        return carried.is_assigned or not self._watch.looks_like_a_setting(name, value)

    def _compare(self, notes: LoopNotes) -> list[str]:
        """Tell of the settings and the code that differ from the checkpoint's."""
        before = self._manager.regrouped_from
        if before is not None and self._manager.ranks.rank >= before:  # the notes are rank 0's
            return []
        arrays, others = self._watch.differing(notes.digests)
        values = self.values()
        if before is not None:  # its share of a data set is another now, say, and a warning has been given
            arrays, others = [], arrays + others
        if reordered := [name for name in others if self._items is not None and values[name] is self._items]:
            warn(
                f"The loop's items, {quoted(reordered)}, differ from the last start's, and it goes on by position. If "
                "they are shuffled, seed that. If they come from a set, sort them.",
                InexactWarning,
            )
        if arrays:
            warn(
                f"The loop had not changed {quoted(arrays)}, so the script's value counts, and that differs from the "
                "last start's. If it is drawn at random, seed that.",
                InexactWarning,
            )
        remarks = [f"The script gives other values than before to {quoted(others)}."] if others else []
        if overridden := self._watch.overridden_numbers(notes.numbers, values):
            replaced = f"The checkpoint's values replace the script's new ones for {quoted(overridden)}."
            if any(path.startswith("len(") for path in overridden):  # a capacity is never drawn at random
                warn(replaced, InexactWarning)
            else:
                remarks.append(replaced)
        python, _, digest = notes.code.partition(" ")
        if self._analysis.code_digest.startswith(python) and not self._analysis.code_digest.endswith(digest):
            remarks.append("The loop's code has changed.")
        return remarks

    # Saving

    def save(self, autosave: Autosave, step: int, final: bool) -> None:
        if not all(scope.is_at_head() for scope in self._scopes):
            raise CannotTell("its items now go to another statement than the `for` that began it")
        notes = LoopNotes(code=self._analysis.code_digest)
        self._add_attributes()
        state = self._state(notes)
        self._manager.loop_notes = msgspec.structs.asdict(notes)
        try:
            autosave.save(step, state, final=final)
        except UnsupportedState as error:
            _advise_skip(error, list(state))
            raise
        finally:
            self._manager.loop_notes = None
        self._warn_of_late_imports()

    def _warn_of_late_imports(self) -> None:
        imported = {name for name in self._analysis.imports if name in sys.modules}
        if not imported:
            return
        self._analysis.imports -= imported
        if not any(is_users_file(getattr(sys.modules[name], "__file__", None) or "") for name in imported):
            return
        followed = {each.variable for each in self._all.values()}
        missed = []
        for name, each in Analysis(self._scopes, self._items).carried.items():
            is_new = each.variable not in followed and name not in self._not_wanted and each.is_used
            if is_new and self._is_always_stored(each, each.variable.get()):
                missed.append(name)
        if missed:
            warn(
                f"The loop uses {quoted(missed)}, from a module that was first imported inside it, so that is not "
                f"saved. Import {quoted(sorted(imported))} before the loop.",
                InexactWarning,
            )

    def _state(self, notes: LoopNotes) -> dict[str, Any]:
        values = self.values()
        state = {}
        for name, each in self._carried.items():
            value = values.get(name, UNBOUND)
            if each.is_assigned:
                notes.assigned.append(name)
            if wrappers.is_tqdm(value) and value.iterable is None:
                notes.bars[name] = float(value.n) if isinstance(value.n, float) else int(value.n)
            if value is UNBOUND or kinds.is_tool(value) or self._watch.is_unchanged(name, value):
                notes.unstored.append(name)
            elif self._can_come_back(name, value, values, notes):
                state[name] = value
            else:
                notes.unstored.append(name)
                self._note_loss(name, value, notes)
        notes.digests = self._watch.digests()
        notes.numbers = self._watch.steady_numbers(state)
        return state

    def _can_come_back(self, name: str, value: object, values: dict[str, Any], notes: LoopNotes) -> bool:
        """A value that has something to be restored into is left to the save, which says what is wrong with it."""
        fresh = self._manager.fresh
        has_a_target = name not in self._blank and self._carried[name].is_used
        if has_a_target or not fresh.known or fresh.tracker.has(value):
            return True
        others = {other: values[other] for other in values if other in self._carried and other not in self._blank}
        if fresh.is_in_state(value):  # but perhaps out of the save's sight, as the model in a pool's slot is
            for other, holder in others.items():
                if route := kinds.route_to(value, holder):
                    notes.routes[name] = other, route
            return True
        for other, model in others.items():
            if kinds.is_same_model(value, model):
                notes.copies[name] = other
                fresh.expect_another(name, class_name(type(value)))
                return True
        return kinds.can_come_back(value, fresh)

    def _note_loss(self, name: str, value: object, notes: LoopNotes) -> None:
        """Where the script reads one that has no value, Python itself says so. So most of them need no warning."""
        carried = self._carried[name]
        if not (carried.is_sure or (carried.is_read_later and name in self._starts_as_none)):
            return
        notes.lost.append(name)
        if name not in self._lost:
            self._lost.add(name)
            warn(
                f"{name!r} gets its {type(value).__name__} inside the loop, and a resume cannot make one, so it is not "
                f"saved. Create it before the loop, or leave it out with skip=[{name!r}].",
                InexactWarning,
            )


def _check_skip(skip: list[str], analysis: Analysis, scopes: list[Scope]) -> None:
    known = {*analysis.carried, *analysis.temporaries}
    known.update(name for each in analysis.carried.values() for name in each.variable.names)
    for scope in scopes:
        known.update(scope.code.co_varnames, scope.code.co_cellvars, scope.frame.f_globals)
    if unknown := [name for name in skip if name not in known]:
        raise ValueError(f"skip names {quoted(unknown)}, but the script has no such variable.")


def _notes_of(checkpoint: Reader) -> LoopNotes | None:
    stored = checkpoint.stored
    if stored is None or "loop" not in stored.body.trees:
        return None
    with about(checkpoint.where), tree.distrust():
        return msgspec.convert(tree.load(*stored.tree("loop")), LoopNotes)


def _parts_of(checkpoint: Reader) -> list[str]:
    encoded = checkpoint.encoded()
    if encoded is None:
        return list(dict.fromkeys(entry.path.partition("/")[0] for entry in checkpoint.outline()))
    with about(checkpoint.where), tree.distrust():
        root = paths.open_part(*encoded, None)
        return list(paths.named_children(root.structure, root.node))


def _advise_skip(error: UnsupportedState, names: list[str]) -> None:
    """Not for a variable of which only a part is at fault, since the rest may be the whole agent."""
    paths_named = " ".join(line.partition(": ")[0] for line in str(error).splitlines())
    if at_fault := [name for name in names if f"'{name}'" in paths_named]:
        advice = f"If training does not depend on a variable, leave it out: run.loop(..., skip={at_fault!r})"
        error.args = (f"{error}\n{advice}",)
