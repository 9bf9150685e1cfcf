"""The ring buffers of a state that has just been resumed, so that its first save can go by their hints too."""

from collections import Counter
from typing import Any, NamedTuple

from rlstash.tree._capture import Capture
from rlstash.tree.fresh import FreshState
from rlstash.tree.memory import Window
from rlstash.tree.nodes import Blob, no_gc
from rlstash.tree.placement import Place
from rlstash.tree.spans import permuted


class ResumedRing(NamedTuple):
    blob: Blob
    is_as_read: bool  # the restore read its bytes into this very memory, so it need not be compared with them


def note_restored(places: list[Place], fresh: FreshState) -> None:
    """Remember where the arrays went that the script had marked as rings when they were saved."""
    fresh.restored_rings = {}
    for place in places:
        if "next_row" in place.flags:
            # An object's own methods may do as they like with a new array. What they do to their own is checked.
            window = Window(place.array, place.adapter, place.stored_axes) if place.kept else None
            fresh.restored_rings[place.path] = place.flags["next_row"], window and _memory_of(window)


def resumed_rings(state: object, fresh: FreshState) -> list[ResumedRing]:
    """Return those that stand where they stood when saved. Call it once, before the script has the state back."""
    restored = fresh.restored_rings
    fresh.restored_rings = {}
    if not restored:
        return []
    try:
        with no_gc():
            blobs = _Look(playing=False).snapshot(state).blobs
    except Exception:  # a count may need a variable that the script has yet to set; the save tells of any real fault
        return []
    uses = Counter(blob.path for blob in blobs)  # keys with slashes can spell one path twice
    found = []
    for blob in blobs:
        rows, added = blob.ring or (0, None)
        if added is not None and blob.path in restored and uses[blob.path] == 1:
            next_row, memory = restored[blob.path]
            if added % rows == next_row:
                found.append(ResumedRing(blob, memory is not None and memory == _memory_of(blob.data)))
    return found


class _Look(Capture):
    """Nothing is saved, so there is nothing to warn of."""

    def note_records(self, item: object, tag: str, path: str) -> None:
        pass


def _memory_of(data: Any) -> object:
    """Return a value that is equal for arrays whose blobs are the same memory in the same order; None if unknown."""
    window = data if isinstance(data, Window) else Window(data)
    span = window.adapter.span(window.array)
    return span and (span.address, permuted(window.shape, window.axes), permuted(span.strides, window.axes))
