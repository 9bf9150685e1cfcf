"""The walk for a run's checkpoint. To the state itself it adds what an exact resume needs.

That is what objects' own methods leave out, the names of functions, and the state's ties to what lies outside it.
"""

import sys
from typing import Any

from rlstash.errors import UnsupportedState
from rlstash.text import as_prefix, below, encodable
from rlstash.tree import constants, digests, foresight, functions, memory, plugins, ties
from rlstash.tree._capture import LOWEST_ID, Capture
from rlstash.tree.adapter import Adapter, Extra, attributes
from rlstash.tree.array_notes import ArrayNotes
from rlstash.tree.fresh import FreshState
from rlstash.tree.nodes import Encoded, Snapshot, join, shortened
from rlstash.tree.own_classes import OwnClasses
from rlstash.tree.records.choosing import may_go_by_columns
from rlstash.tree.records.recorder import Recorder
from rlstash.tree.registry import holds_no_state, is_service
from rlstash.tree.targets import adapter_of, children_of

_MOST_GRAPHS = 8


def checked_capture(state: object, fresh: FreshState) -> Snapshot:
    return CheckedCapture(fresh).snapshot(state)


class CheckedCapture(Capture):
    def __init__(self, fresh: FreshState) -> None:
        super().__init__(playing=False)
        self.fresh = fresh
        self.to_drop = [as_prefix(name) for name in fresh.to_drop]
        self.ties: ties.Ties | None = None
        self.objects: list[tuple[Adapter, Any, list[Any], str]] = []  # each live object, with its node and path
        self.methods: list[tuple[list[Any], Any]] = []  # each bound method's node and owner
        self.counts: foresight.Counts = {}
        self.has_code = False
        self.in_graph: list[tuple[Any, str]] = []  # some of the tensors that were computed with gradients on
        self.large_keys: list[tuple[list[Any], Any, str, bool]] = []  # each dict whose keys may be ids
        self.main_blobs = sys.maxsize  # how many belong to the state itself, and not to left-out parts
        self.unstored: set[int] = set()  # see `ties.record`
        self.in_left_out = False  # here nothing fails the save
        self.recorder: Recorder | None = None  # made for the first long container

    def snapshot(self, state: object) -> Snapshot:
        snapshot = super().snapshot(state)
        snapshot.structure["ties"] = self.ties
        if self.recorder and self.recorder.columns:
            snapshot.structure["columns"] = self.recorder.columns
        return snapshot

    def add_the_rest(self, state: object) -> None:
        foresight.warn_of_root(self.fresh, state)
        if self.objects or self.has_code or self.in_graph or self.large_keys or self.recorder:
            main_objects = len(self.objects)
            self.add_left_out()
            if self.recorder:
                self.recorder.finish()
            for node, owner in self.methods:
                if id(owner) in self.met:
                    node[3] = self.link(owner)
            foresight.warn_of_objects(self.fresh, self.objects, main_objects, self.counts)
            foresight.warn_of_the_rest(self.fresh, state, self.met, self.in_graph, self.keyed_by_id())
        foresight.warn_of_frameworks(self.fresh)  # last, since an answer may depend on what was saved
        self.ties = ties.record(state, self.fresh, self.met, self.unstored, self.number, self.constants(state))

    def add_left_out(self) -> None:
        self.in_left_out = True
        self.main_blobs = len(self.blobs)
        in_main = None
        for adapter, obj, node, path in self.objects:  # grows as it goes
            if (adapter.has_own_methods or adapter.wiring) and (parts := adapter.left_out(obj)):
                in_main = in_main or {id(each) for _, each, _, _ in self.objects}
                node.append(self.left_out(adapter, obj, parts, join(shortened(path), "~"), in_main))
                self.walk_deeper()
        if len(self.blobs) > self.main_blobs:
            ArrayNotes(self.met, self.blobs).share_blobs(self.main_blobs)

    def records(
        self, container: Any, empty: list[Any], items: list[Any], path: str, keys: list[Any] | None = None
    ) -> list[Any] | None:
        if not (items and may_go_by_columns(container, items, keys, path, self.above, self.to_drop)):
            return None
        self.recorder = self.recorder or Recorder(self)
        node = self.recorder.add(container, empty, items, keys, path)
        if node is not None:
            self.version = 2
            if keys and type(keys[0]) is int and keys[0] > LOWEST_ID:
                self.note_large_keys(node, container, path)
        return node

    def add_kept_first(self, nodes: list[Any], keys: list[Any], values: list[Any], path: str) -> bool:
        """Shared rows lie in the columns of the first container to have them. Those would stay, with all their rows."""
        names = below(path, self.to_drop)
        if not names:
            return False
        children = [as_prefix(join(path, key)) for key in keys]
        comes_last = [any(name.startswith(child) for name in names) for child in children]
        order = sorted(range(len(keys)), key=comes_last.__getitem__)
        walked: list[Any] = []
        self.add_children(walked, [keys[index] for index in order], [values[index] for index in order], path)
        by_index = dict(zip(order, walked, strict=True))
        nodes += map(by_index.get, range(len(keys)))
        return True

    def keyed_by_id(self) -> list[str]:
        """Return the paths of the dicts whose keys mean nothing in another process. Left-out ones are not stored."""
        paths = []
        for node, table, path, is_left_out in self.large_keys:
            if not all(map(self.is_id_in_state, table)):
                continue
            if is_left_out:
                node[:] = "unsaved", type(table).__name__, digests.of_unsavable(table)
            else:
                paths.append(path)
        return paths

    def is_id_in_state(self, key: object) -> bool:
        return key in self.met or key in self.unstored or (self.recorder is not None and key in self.recorder.seen)

    def note_views(self, notes: ArrayNotes) -> None:
        for flags, base, blob in notes.note_views(self.usual_bounds, offsets=True):
            if blob >= self.main_blobs:
                flags["base"] = self.link(base)

    def left_out(self, adapter: Adapter, obj: object, parts: dict[str, Any], path: str, in_main: set[int]) -> Encoded:
        changed = {}
        unchanged = {}
        wiring = []
        for name, value in parts.items():
            if name in adapter.wiring or id(value) in in_main:
                wiring.append(name)
            elif id(value) not in self.met and (digest := self.digest_if_not_stored(obj, name, value)):
                unchanged[name] = digest
                self.unstored.update(self.fresh.baseline.objects_in(obj, name))
                continue
            changed[name] = value
        if any(self.fresh.was_built_otherwise(part) for part in parts.values() if _has_build(part)):
            # A flag may say that this is done. Without the flag, the object does it again.
            changed = {name: part for name, part in changed.items() if part is not True}
        self.version = 2
        return ["left out", self.mapping(changed, path), unchanged, wiring, self.fresh.baseline.removed(obj, parts)]

    def digest_if_not_stored(self, obj: object, name: str, value: object) -> bytes | None:
        if self.fresh.stores_large:
            return self.fresh.baseline.unchanged(obj, name, value)
        digest = self.fresh.baseline.digest(obj, value)
        return digest.value if digest.array_bytes > memory.SMALL else None

    def number(self, value: object) -> int:
        self.link(value)
        index, _ = self.shared[id(value)]
        return index

    def constants(self, state: object) -> list[Any]:
        if self.fresh.known:
            return [value for key, value in self.fresh.living_constants().items() if key in self.met]
        if not self.objects:
            return []
        found = [value for key, value in self.possible_constants().items() if key in self.met]
        entries = {id(child) for _, child in children_of(state) or ()} if found else set()
        return [value for value in found if id(value) not in entries and value is not state]

    def possible_constants(self) -> dict[int, Any]:
        """By id, for a save that has not seen the fresh state."""
        possible = constants.of_classes({type(obj) for _, obj, _, _ in self.objects}) | self.fresh.config_values()
        return possible | {id(data): data for data in self.memory_maps if constants.is_reopened_file(data)}

    def note_object(self, adapter: Adapter, obj: object, node: list[Any], path: str, alike: int = 1) -> None:
        """`alike` is the number of objects in a column that it stands for."""
        self.objects.append((adapter, obj, node, path))
        rebuilds = adapter.rebuilds and not (plugins.loaded and self.fresh.own_classes.lacks_plugin(type(obj)))
        if self.fresh.known and not (self.in_left_out or rebuilds or foresight.may_be_made_by(self.above)):
            if (tracked := self.fresh.tracker.by_id.get(id(obj))) and tracked.is_outside:
                return
            count, new_path = self.counts.get(type(obj), (0, None))
            self.counts[type(obj)] = count + alike, new_path if self.fresh.is_in_state(obj) else path

    def note_graph(self, array: Any, path: str) -> None:
        if path.partition("/")[0] in self.fresh.temporaries:
            return
        is_the_scripts = all(adapter.holds_weights and not adapter.rebinds for adapter, _, _ in self.above)
        if is_the_scripts and len(self.in_graph) < _MOST_GRAPHS:  # a framework's own are left over from a last call
            self.in_graph.append((array, path))

    def note_large_keys(self, node: list[Any], table: object, path: str) -> None:
        self.large_keys.append((node, table, path, self.in_left_out))

    def note_records(self, item: object, tag: str, path: str) -> None:
        if self.in_left_out or self.fresh.known or self.fresh.own_classes.may_make(type(item)):
            return
        holders = [type(obj) for _, obj, _ in self.above]  # a fresh state will have these, and so their packages
        if not (holders and OwnClasses(holders).may_make(type(item))):
            foresight.warn_of_records(item, tag, path)

    def add_attributes(self, node: list[Any], table: object, path: str) -> None:
        if own := attributes(table):
            self.version = 2
            node.append(self.mapping(own, join(path, "~")))

    def code(self, value: object, path: str) -> Encoded:
        self.has_code = True
        name = functions.name_of(value)
        if name is None:
            return super().code(value, path)
        node = ["code", type(value).__name__, encodable(name), None, self.fresh.carried_if_new(value)]
        if (owner := functions.owner_of(value)) is not None:
            self.methods.append((node, owner))
        self.version = 2
        return node

    def ask(self, adapter: Adapter, obj: object) -> tuple[Any, Extra | None, Any]:
        if is_service(type(obj)) and (self.in_left_out or self.may_pass_over(obj)):
            raise UnsupportedState("it holds no state")
        return Capture.ask(self, adapter, obj)

    def refuse(self, value: object, path: str, error: Exception, adapter: Adapter | None = None) -> Encoded:
        if self.in_left_out or self.may_pass_over(value):
            self.version = 2
            return ["unsaved", type(value).__name__, digests.of_unsavable(value)]
        return super().refuse(value, path, error, adapter)

    def may_pass_over(self, value: object) -> bool:
        """A loop takes objects as the script has them, with their progress bars and locks."""
        return self.fresh.has_variables and holds_no_state(value)


def _has_build(value: object) -> bool:
    adapter = adapter_of(value)
    return adapter is not None and adapter.has_build
