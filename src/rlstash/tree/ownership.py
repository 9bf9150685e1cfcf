"""Which of the target's objects a stored node may be written into.

A restore repeats what training did. It fills an object in place if training kept that object, wherever it moved it.
It keeps off one that training let go of, and off constants and data sets that training left unchanged.
"""

from typing import Any

import msgspec
import numpy as np

from rlstash.tree import constants, digests, settings
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.baseline import ITSELF
from rlstash.tree.dtypes import raw_dtype
from rlstash.tree.fresh import FreshState
from rlstash.tree.nodes import ArrayNode, Node, Structure, show
from rlstash.tree.plan import Mode
from rlstash.tree.spans import span_of
from rlstash.tree.targets import ABSENT, adapter_of, children_of, have_one_core, live_adapter
from rlstash.tree.ties import Ties


class Ownership:
    """It answers for one restore. `fresh` is the target as the script built it, which only a resume knows.

    Attributes:
        checked: whether the checkpoint has ties. One without them is restored by position, into whatever is there.
        edited: whether the script builds another state than the one that the run was saved from; None if unknown.
        same_devices: whether the script is known to build its arrays on the same devices as when it saved.
        origins: the target's object that a node was, when the run began.
        reserved: the ids of those objects.
    """

    def __init__(self, structure: Structure, target: object, fresh: FreshState | None) -> None:
        self.checked = structure.ties is not None
        ties = msgspec.convert(structure.ties or {}, Ties)
        self.fresh = fresh or FreshState()
        self.saw_fresh_state = ties.layout is not None
        self.edited = ties.layout != self.fresh.layout if ties.layout and self.fresh.known else None
        self.same_devices = ties.devices is not None and ties.devices == self.fresh.devices
        self.origins: dict[Node, Any] = {}
        for number, path in ties.origins:
            if (value := self.fresh.tracker.at(path)) is not None:
                self.origins[structure.shared(number)] = value
        self.reserved = set(map(id, self.origins.values()))
        self._let_go = {id(value): value for value in map(self.fresh.tracker.at, ties.let_go) if value is not None}
        self.fresh.tracker.let_go.update(ties.let_go)  # those may be gone before the next save can see them
        self._saved_constants = {structure.shared(number): digest for number, digest in ties.constants}
        self._saved_settings = {structure.shared(number): keys for number, keys in ties.settings}
        self._views = {structure.shared(view.number): view for view in ties.views}
        # Where a save did not see that others hold a value, only its name can make it a constant.
        were_constants = {id(self.origins[node]) for node in self._saved_constants if node in self.origins}
        self._constants = self.fresh.named_constants | self.fresh.config.keys() | were_constants
        self._target = target
        self._classes: set[type] = set()

    def note_class(self, cls: type) -> None:
        """Call it for each live object, before its parts are planned."""
        if cls in self._classes:
            return
        self._classes.add(cls)
        if not self.checked:
            self._constants.update(id(value) for base in cls.__mro__ for value in vars(base).values())
        elif not self.fresh.known:
            found = constants.of_classes([cls])
            for _, entry in (children_of(self._target) or ()) if found else ():
                found.pop(id(entry), None)  # the caller has handed it over to be filled
            self._constants.update(found)

    def is_class_constant(self, array: object) -> bool:
        """The one rule for a checkpoint without ties."""
        return not self.checked and id(array) in self._constants

    def changed_settings(self, node: Node, target: object) -> list[str] | None:
        """If both are the script's settings, return the keys that training changed."""
        return self._saved_settings.get(node) if self.fresh.is_settings(target) else None

    def origin_of(self, node: Node, target: object) -> Any:
        """Return the node's object in `origins`, or the target if the script now has that in a wrapper."""
        origin = self.origins[node]
        return target if self.edited and have_one_core(target, origin) else origin

    def is_plainly_free(self, node: ArrayNode, target: object) -> bool:
        """The usual case, of which a state may have very many: an array that nothing else points at or looks into."""
        if type(target) is not np.ndarray or target.base is not None or node in self.origins:
            return False
        return not (id(target) in self._constants or id(target) in self.reserved or id(target) in self._let_go)

    def must_keep_off(self, node: Node, target: object, path: str, mode: Mode, notes: list[str]) -> bool:
        if id(target) in self._let_go:
            return True
        if target is ABSENT:
            return False
        if self.fresh.is_settings(target):
            return self._must_keep_off_config(node, target, path, notes)
        if node not in self._saved_constants and self.origins.get(node) is target:
            return False
        if type(node) is ArrayNode and isinstance(adapter := adapter_of(target), ArrayAdapter):
            return self._must_keep_off_array(node, adapter, target, path, mode, notes)
        return id(target) in self._constants and self._is_to_stay(node, target, path, notes)

    def _must_keep_off_array(
        self, node: ArrayNode, adapter: ArrayAdapter, target: object, path: str, mode: Mode, notes: list[str]
    ) -> bool:
        was_constant = node in self._saved_constants
        if adapter.offset_in_larger(target) is not None:
            if not was_constant or "view" in node.flags:
                return not self._is_same_view(node, adapter, target, mode)
        elif constants.is_reopened_file(target):
            if not (mode.inside or was_constant) or digests.is_blank(adapter, target):
                return False
        elif id(target) not in self._constants:
            return False
        return self._is_to_stay(node, target, path, notes)

    def _must_keep_off_config(self, node: Node, target: object, path: str, notes: list[str]) -> bool:
        if node in self._saved_settings or id(target) not in self.fresh.config:
            return False
        if self.edited is not False:
            notes.append(f"{show(path)} gets the stored values, and so is no longer the script's config")
        return True

    def _is_same_view(self, node: ArrayNode, adapter: ArrayAdapter, target: object, mode: Mode) -> bool:
        if adapter.is_parameter(target) or mode.strict or node.flags.get("offset") == adapter.offset_in_larger(target):
            return True
        handed_over = not mode.inside and "offset" not in node.flags  # by the caller, as a place to read into
        return handed_over or (not self.saw_fresh_state and digests.is_blank(adapter, target))

    def _is_to_stay(self, node: Node, constant: object, path: str, notes: list[str]) -> bool:
        """A constant is written to only if the node was that constant, and training changed it or it is equal."""
        if node not in self._saved_constants:
            return True
        saved_digest = self._saved_constants[node]
        if saved_digest is None:  # training writes to it, so it is state
            self.fresh.baseline.note_change(constant, ITSELF)
            return False
        digest = self.fresh.baseline.digest(constant, constant)
        caller_puts_edit_back = not self.fresh.names_edits and not digest.array_bytes
        if digest.value == saved_digest or caller_puts_edit_back:
            return False
        notes.append(
            f"{show(path)} differs from the saved one. The script holds it too, so it is left as it is, and the state "
            "gets a copy with the saved values"
        )
        return True

    def view_of_unstored(self, node: ArrayNode, adapter: ArrayAdapter) -> Any:
        """If the node was a view of an array that training left unchanged, return the same view of the target's."""
        if node not in self._views:
            return None
        _, path, offset, strides = self._views[node]
        base = self.fresh.tracker.at(path)
        dtype = raw_dtype(node.dtype)
        span = span_of(offset, node.shape, strides, dtype.itemsize)
        base_adapter = adapter_of(base)
        if not isinstance(base_adapter, ArrayAdapter) or not base_adapter.contiguous(base):
            return None
        if not span or span.low < 0 or span.high > base_adapter.nbytes(base) or base_adapter.dtype(base) != dtype:
            return None
        return adapter.view_of(base, span, dtype, node.shape)

    def dropped_objects(self) -> list[Any]:
        """Return the fresh state's live objects that the checkpoint lacks, and that nobody else holds."""
        found = []
        for key, tracked in self.fresh.tracker.by_id.items():
            is_needed = key in self.reserved or key in self._let_go or key in self._constants
            if not (is_needed or tracked.is_left_out or tracked.is_outside) and live_adapter(obj := tracked.get()):
                found.append(obj)
        return found

    def note_changed_settings(self, table: object, keys: list[str]) -> None:
        for key in keys:
            if key in settings.entries(table):
                self.fresh.baseline.note_change(table, key)
