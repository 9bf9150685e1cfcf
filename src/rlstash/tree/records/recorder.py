"""A save's records: how the values in its columns are tied to the rest of the state."""

import itertools
import weakref
from collections.abc import KeysView
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from rlstash.text import encodable
from rlstash.tree import rings, ties
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.nodes import join
from rlstash.tree.records import overlaps
from rlstash.tree.records.arrays import Waiting
from rlstash.tree.records.numbering import UNSEEN, Numbering
from rlstash.tree.records.splitter import Source, Splitter, Tangled, Unsuitable
from rlstash.tree.records.writing import Stored, Values, Writer
from rlstash.tree.registry import adapter_for, key_label
from rlstash.tree.targets import live_adapter

if TYPE_CHECKING:
    from rlstash.tree.checked_capture import CheckedCapture

_LINKS = 2  # in a stored column


class Recorder:
    """It serves one walk.

    Attributes:
        seen: the ids of the objects in columns.
    """

    def __init__(self, walk: "CheckedCapture") -> None:
        fresh = walk.fresh
        self._walk: CheckedCapture = weakref.proxy(walk)  # a cycle would keep the rows alive that a replay drops
        self._held_by_others = fresh.living_constants() | fresh.config | fresh.arguments | fresh.tracker.successors()
        # The ids of the objects that need nodes even among records. The views grow with their dicts.
        self._known: list[KeysView[int]] = [
            walk.met.keys(),
            fresh.tracker.by_id.keys(),
            self._held_by_others.keys(),
            rings.marked_ids(),
        ]
        self._writer = Writer(walk.blobs)
        self.seen = Numbering()
        self._sources: list[Source] = []
        self._waiting: list[Waiting] = []
        self._with_nodes: set[int] = set()  # the ids of those in `seen` that a column names a node for
        self._tangled: dict[type, str] = {}  # by its items' class: how the paths in the last such container begin
        self._links: list[tuple[int, int, Any]] = []  # a column, an index in it, and that value's node

    @property
    def columns(self) -> list[Stored]:
        return self._writer.columns

    def add(
        self, container: object, empty: list[Any], items: list[Any], keys: list[Any] | None, path: str
    ) -> list[Any] | None:
        """Return the container's node, if its items are records. `empty` is the node that it has without any."""
        walk = self._walk
        columns: list[int] = []
        node = ["records", empty, columns]
        walk.met[id(container)] = node, container
        splitter = self._split(container, items, keys, path)
        if splitter is None:
            return None
        columns += splitter.top
        self.seen = splitter.seen
        self._sources = splitter.sources
        self._waiting += splitter.waiting
        for nodes, values in splitter.others:
            self._with_nodes.update(map(id, values.items))
            walk.add_children(nodes, map(values.path_of, range(len(values.items))), values.items, "")
        for values in splitter.objects:
            last = values.items[-1]  # it stands for them all
            count = len(values.items)
            walk.note_object(adapter_for(type(last)), last, [], values.path_of(count - 1), count)
        own_last_item = [] if keys else [(items[-1], "list" if empty[0] == "objects" else empty[0], path)]
        for item, tag, where in [*own_last_item, *splitter.last_items]:
            if live_adapter(item):
                walk.note_records(item, tag, where)
        return node

    def _split(self, container: object, items: list[Any], keys: list[Any] | None, path: str) -> Splitter | None:
        cls = type(items[-1])
        if cls in self._tangled and path.startswith(self._tangled[cls]):
            return None  # or each level of a search tree would be tried, with all that lies below it
        writer = self._writer
        writer.path = encodable(path)
        columns_before = len(writer.columns)
        blobs_before = len(writer.blobs)
        splitter = Splitter(writer, self.seen, self._sources, self._known, lambda member: self._walk.node(member, ""))
        try:
            splitter.split(container, items, keys, lambda index: join(path, key_label(keys[index]) if keys else index))
        except Unsuitable as error:
            del writer.columns[columns_before:]
            del writer.blobs[blobs_before:]
            if isinstance(error, Tangled):
                self._tangled[cls] = join(path, "")
            return None
        return splitter

    def finish(self) -> None:
        """Call it once the walk has met everything else."""
        walk = self._walk
        self._held_by_others.update({id(owner): owner for _, owner in walk.methods})
        if not walk.fresh.known:
            self._held_by_others.update(walk.possible_constants())
        unstored = [array for array, _ in walk.fresh.tracker.unstored_arrays(walk.met)] if walk.unstored else []
        self._link_known()
        if self._waiting:
            self._write_arrays([array for array in unstored if ties.is_dense(array)])
        for column, index, node in self._links:
            self.columns[column][_LINKS].append([index, node])

    def _link_known(self) -> None:
        """An object that was met after its column was made gets a node too. So, in turn, do its parts."""
        looked_at = 0
        while looked_at < (count := sum(map(len, self._known))):
            looked_at = count
            ids = np.fromiter(itertools.chain(*self._known), np.intp)
            numbers = self.seen.find(ids)
            firsts = np.array([source.first for source in self._sources])
            for number in np.unique(numbers[numbers != UNSEEN]).tolist():
                source = self._sources[firsts.searchsorted(number, "right") - 1]
                self._link(cast(int, source.column), source.values, number - source.first)
            self._walk.walk_deeper()

    def _link(self, column: int, values: Values, index: int) -> None:
        value = values.items[index]
        if id(value) not in self._with_nodes:
            self._with_nodes.add(id(value))
            node = self._walk.node(value, values.path_of(index))
            self._links.append((column, index, self._walk.link(value) if id(value) in self._walk.met else node))

    def _write_arrays(self, unstored_arrays: list[Any]) -> None:
        """Those in columns may be views of the arrays that have nodes, and of `unstored_arrays`."""
        columns = self._waiting
        stored_arrays = [value for node, value in self._walk.met.values() if node[0] == "array"]
        outside = [(cast(ArrayAdapter, adapter_for(type(each))), each) for each in stored_arrays + unstored_arrays]
        firsts = np.cumsum([0, *(len(column.picks) for column in columns)])
        originals = np.arange(firsts[-1])
        if overlaps.may_overlap(columns, outside, self.seen):
            originals, entangled = overlaps.find(columns, outside)
            for position in entangled.tolist() + overlaps.few_views(columns, originals):
                which = firsts.searchsorted(position, "right") - 1
                self._link(columns[which].number, columns[which].values, position - int(firsts[which]))
        self._write_once_each(firsts, originals)

    def _write_once_each(self, firsts: np.ndarray, originals: np.ndarray) -> None:
        """Store the bytes of each piece of memory once. Another array that is just that memory refers to the first."""
        writer = self._writer
        is_original = originals == np.arange(len(originals))
        originals_before = np.concatenate(([0], np.cumsum(is_original)))
        sources: list[int] = []
        for column, first, end in zip(self._waiting, firsts, firsts[1:], strict=False):
            writer.path = column.path
            is_own = is_original[first:end]
            if is_own.all():
                self.columns[column.number] = column.written(writer)
                sources.append(column.number)
                continue
            variants = [writer.add(column.subset(np.flatnonzero(is_own)).written(writer))] if is_own.any() else []
            sources.append(variants[0] if variants else UNSEEN)
            positions = originals_before[originals[first:end][~is_own]]
            variants.append(writer.repeats(positions, originals_before[firsts[: len(sources)]], sources, True))
            picks = ~is_own & is_own.any()
            self.columns[column.number] = ["choice", len(picks), [], writer.integers(picks), [], variants]
