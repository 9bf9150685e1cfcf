"""What a save notes of its arrays once it has met them all: which share memory, and which are ring buffers."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from rlstash.errors import warn
from rlstash.tree import rings
from rlstash.tree.adapter import Ring
from rlstash.tree.array_adapter import ArrayAdapter, Bounds, overlaps
from rlstash.tree.memory import Window
from rlstash.tree.nodes import Blob, Flags, has_tag
from rlstash.tree.registry import adapter_for
from rlstash.tree.sharded import Sharded
from rlstash.tree.spans import Span
from rlstash.tree.targets import adapter_of

_MOST_OFFSETS = 1000  # more views than this are a replay's transitions, which a fresh state does not have
_ARRAY_TAGS = "array", "sharded"
_BLOB = 1  # in an array's node
_BOXES = 5  # in a sharded one's


class _Met(NamedTuple):
    """An array that has been captured."""

    array: Any
    blob: int
    flags: Flags  # of its node
    is_sharded: bool = False  # `blob` is then that of its first box


class _Found(NamedTuple):
    """A captured array that is a ring buffer."""

    met: _Met
    axis: int
    added: int | None
    cursor: Any = None
    is_marked: bool = False  # by the script, which thereby vouches for its old rows

    def fits(self, known: "_Found") -> bool:
        """Say whether a script's hint agrees with what an adapter knows of the same array."""
        if known.cursor is None or self.added is None:
            return True
        rows = self.met.array.shape[self.axis]
        sharded = _sharded(known.cursor)
        cursors = [known.cursor] if sharded is None else [piece.array for piece in sharded.pieces]
        next_row = self.added % max(1, rows)
        return self.axis == known.axis and all(np.all(np.asarray(cursor) == next_row) for cursor in cursors)


class ArrayNotes:
    """`met` has the node and the object of all that was captured, by the object's id."""

    def __init__(self, met: dict[int, tuple[list[Any], Any]], blobs: list[Blob]) -> None:
        self._met = met
        self._blobs = blobs

    def _array_nodes(self) -> list[tuple[list[Any], Any]]:
        return [(node, value) for node, value in self._met.values() if node[0] == "array"]

    def _sharded_nodes(self) -> list[tuple[list[Any], Any]]:
        """Return those that have boxes, and memory of their own to show for them."""
        return [(node, value) for node, value in self._met.values() if node[0] == "sharded" and node[_BOXES]]

    def note_views(self, usual: dict[int, Bounds], offsets: bool) -> list[tuple[Flags, Any, int]]:
        """Record which arrays share memory, and how, so that a restore can tell views from mere aliases.

        `usual` has, by id, the bounds of the arrays that `ArrayAdapter.usual` has answered for.
        Return, for each view that was met before the array that it looks into: its flags, that array, and its blob.
        """
        early_views = []
        items: list[Any] = [(adapter_for(type(array)), array, (node, array)) for node, array in self._array_nodes()]
        shards: list[Any] = [(adapter_for(type(array)), array, (node, array)) for node, array in self._sharded_nodes()]
        for group in overlaps(items + shards, usual):
            members = [(span, _met_array(node, array)) for span, (node, array) in group]
            blobs = {met.blob for _, met in members}
            lowest = min(span.low for span, _ in members)
            if len(blobs) > 1:  # else they are one array, which an object's own methods and its attributes both gave
                first_blob = min(blobs)
                for span, met in members:
                    met.flags["local_view" if met.is_sharded else "view"] = [
                        first_blob,
                        span.address - lowest,
                        span.strides,
                    ]
                largest, base = max(members, key=lambda member: member[0].size)
                views = [met for span, met in members if met.blob < base.blob and span.size < largest.size]
                early_views += [(met.flags, base.array, base.blob) for met in views if not base.is_sharded]
        if offsets:
            _note_offsets([item for item in items if id(item[1]) not in usual])
        return early_views

    def share_blobs(self, first: int) -> None:
        """Drop the blobs from `first` on that are the very memory of an earlier one, as a `state_dict` gives it."""
        earlier: dict[object, int] = {}
        for blob, holder, position, key in sorted(self._blob_uses(), key=lambda use: use[0]):
            if blob < first:
                earlier.setdefault(key, blob)
            elif key and key in earlier:
                holder[position] = earlier[key]
                self._blobs[blob] = Blob(self._blobs[blob].path, _NOTHING)

    def _blob_uses(self) -> Iterator[tuple[int, list[Any], int, object]]:
        """Yield each blob, the list that names it, its place there, and a value that is equal for the same memory."""
        for node, array in self._array_nodes():
            _tag, blob, dtype, shape, _flags = node
            span = _span(array)
            yield blob, node, _BLOB, span and (span.address, str(dtype), *shape, *span.strides)
        for node, array in self._sharded_nodes():
            _tag, dtype, _shape, _flags, _group, boxes = node
            span = _span(array)
            for box in boxes:
                start, shape, blob = box
                yield blob, box, -1, span and (span.address, str(dtype), *shape, *span.strides, tuple(start))

    def note_rings(self, declared: list[Ring]) -> bool:
        """Mark the ring buffers, and say whether any is stored in another order than it has in memory.

        `declared` are those that adapters know of. The script's own hints take precedence.
        """
        found = self._unmarked_rings(declared)
        for array, hint, obj in rings.marked(self._met_object):
            if met := self._find_array(array):
                marked = _Found(met, hint.axis_of(array), hint.added(obj), is_marked=True)
                known = found.get(met.blob)
                if known is None or marked.fits(known):
                    found[met.blob] = marked
                else:
                    _warn_of_misfit(hint, known.axis)
        found = self._views_of(found.values()) | found
        reordered = {blob: flags for blob, ring in found.items() if (flags := self._mark_ring(ring))}
        if reordered:
            nodes = self._array_nodes() + self._sharded_nodes()
            for met in itertools.starmap(_met_array, nodes):  # several may name one blob
                met.flags.update(reordered.get(met.blob, ()))
        return bool(reordered)

    def _unmarked_rings(self, declared: list[Ring]) -> dict[int, _Found]:
        found: dict[int, _Found] = {}  # by blob
        for array, axis in rings.like_marked(value for node, value in self._met.values() if node[0] in _ARRAY_TAGS):
            if met := self._find_array(array):
                found[met.blob] = _Found(met, axis, added=None)
        for arrays, added, axis, cursor in declared:
            for array in rings.leaves(arrays):
                if axis < len(array.shape) and (met := self._find_array(array)):
                    found[met.blob] = _Found(met, axis, added, cursor)
        return found

    def _views_of(self, found: Iterable[_Found]) -> dict[int, _Found]:
        """Return the arrays that run along a ring's rows in its own memory. Each is stored too, so by rows as well."""
        row_strides = {}  # by the group of arrays that share memory
        for ring in found:
            if "view" in ring.met.flags and ring.axis:
                group, _offset, strides = ring.met.flags["view"]
                row_strides[group] = strides[ring.axis]
        views = {}
        for met in itertools.starmap(_met_array, self._array_nodes() if row_strides else ()):
            group, _offset, strides = met.flags.get("view", (None, 0, ()))
            if row_strides.get(group) in strides:
                views[met.blob] = _Found(met, strides.index(row_strides[group]), added=None)
        return views

    def _met_object(self, key: int) -> object:
        _, value = self._met.get(key, (None, None))
        return value

    def _mark_ring(self, ring: _Found) -> Flags:
        """Put the hint on its blob, which must hold one row after another. Return the flags that say so, if any."""
        array, blob, own_flags, is_sharded = ring.met
        if is_sharded:
            return self._mark_boxes(ring)
        adapter = cast(ArrayAdapter, adapter_for(type(array)))
        shape = adapter.shape(array)
        if not math.prod(shape):
            return {}
        layout = own_flags.get("axes") or list(range(len(shape)))
        axes = _rows_first(layout, shape, ring.axis)
        path, data, *_ = self._blobs[blob]
        rows = shape[ring.axis]
        if ring.is_marked and ring.added is not None:
            own_flags["next_row"] = ring.added % rows
        if axes != layout:
            data = _reordered(adapter, array, axes)
        self._blobs[blob] = Blob(path, data, (rows, ring.added))
        return {} if axes == layout else {"axes": axes, "layout": layout}

    def _mark_boxes(self, ring: _Found) -> Flags:
        """Each box of a sharded ring is a ring too. The count holds only for one that has all the rows."""
        node, array = self._met[id(ring.met.array)]
        sharded = cast(Sharded, _sharded(array))
        layout = list(range(len(sharded.shape)))
        axes = _rows_first(layout, sharded.shape, ring.axis)
        for (_, shape, blob), piece in zip(node[_BOXES], sharded.filled_pieces(), strict=True):
            path, data, _, twin = self._blobs[blob]
            if axes != layout:
                data = _reordered(piece.adapter, piece.array, axes)
            rows = shape[ring.axis]
            added = ring.added if rows == sharded.shape[ring.axis] else None
            self._blobs[blob] = Blob(path, data, (rows, added), twin)
        return {} if axes == layout else {"box_axes": axes}

    def _find_array(self, array: Any) -> _Met | None:
        if id(array) in self._met:
            node, _ = self._met[id(array)]
            has_blobs = has_tag(node, "array") or (has_tag(node, "sharded") and node[_BOXES])
            return _met_array(node, array) if has_blobs else None
        if span := _span(array):  # a state_dict may give another view of the same memory
            for node, other in self._array_nodes():
                if other.shape == array.shape and _span(other) == span:
                    return _met_array(node, other)
        return None


_NOTHING = np.empty(0, np.uint8)  # blobs go by number, so a dropped one leaves an empty one in its place


def _warn_of_misfit(hint: rings.Hint, axis: int) -> None:
    warn(
        f"The ring hint for a {hint.cls.__name__} does not fit the buffer's own cursor, so a save compares all rows. "
        f"Give axis={axis}, and make `added` count the rows along it that were written since the buffer was made."
    )


def _rows_first(layout: list[int], shape: tuple[int, ...], row_axis: int) -> list[int]:
    """Return an order of the axes in which each row is in one piece. That is `layout`, if it will do."""
    outer_axes = layout[: layout.index(row_axis)]
    if all(shape[axis] == 1 for axis in outer_axes):
        return layout
    return [row_axis, *(axis for axis in layout if axis != row_axis)]


def _reordered(adapter: ArrayAdapter, array: Any, axes: list[int]) -> Window:
    host = adapter.host(array)
    return Window(array, adapter, axes) if host is None else Window(host, axes=axes)


def _note_offsets(items: list[tuple[ArrayAdapter, Any, tuple[list[Any], Any]]]) -> None:
    noted = 0
    for adapter, array, (node, _) in items:
        offset = adapter.offset_in_larger(array)
        if offset is not None:
            _met_array(node, array).flags["offset"] = offset
            noted += 1
            if noted == _MOST_OFFSETS:
                return


def _met_array(node: list[Any], array: object) -> _Met:
    if node[0] == "sharded":
        _tag, _dtype, _shape, flags, _group, boxes = node
        return _Met(array, boxes[0][-1], flags, is_sharded=True)
    _tag, blob, _dtype, _shape, flags = node
    return _Met(array, blob, flags)


def _sharded(array: object) -> Sharded | None:
    adapter = adapter_of(array)
    return adapter.sharded(array) if isinstance(adapter, ArrayAdapter) else None


def _span(array: object) -> Span | None:
    adapter = adapter_for(type(array))
    return adapter.span(array) if isinstance(adapter, ArrayAdapter) else None
