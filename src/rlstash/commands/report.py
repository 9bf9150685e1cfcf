"""What `rlstash report` finds out about a run, beside its listing. It reads none of the state's arrays."""

from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

from rlstash import sources, tree
from rlstash.commands.listing import total_bytes
from rlstash.errors import UNREADABLE
from rlstash.readers import Reader
from rlstash.store.metric_history import MetricHistory
from rlstash.store.stored import StoredCheckpoint

_MOST_PARTS = 30


class PartSize(NamedTuple):
    """The arrays of a top-level part, or of all the parts beyond the limit."""

    names: list[str]
    arrays: int
    in_memory: int  # in bytes
    stored: int | None  # in bytes, if it is in a run


class Details(NamedTuple):
    """One checkpoint. Only those in a run have a parent and a metric history."""

    step: int | None
    parts: list[PartSize]  # largest first
    other_parts: PartSize | None
    config: dict[str, Any]
    parent: str | None
    metric_history: MetricHistory


def newest_details(source: str) -> Details | None:
    """Describe the newest checkpoint that can be read, if there is one."""
    for reader in reversed(sources.readers(source, required=True)):
        with suppress(*UNREADABLE):  # the listing says which are damaged
            return _details(reader)
    return None


def _details(reader: Reader) -> Details:
    arrays: dict[str, list[tree.Entry]] = defaultdict(list)  # by top-level part
    for entry in reader.outline():
        if entry.shape is not None:
            name, _, _ = entry.path.partition("/")
            arrays[name].append(entry)
    stored = reader.stored

    def size_of(names: list[str]) -> PartSize:
        entries = [entry for name in names for entry in arrays[name]]
        stored_bytes = _stored_bytes(stored, entries) if stored else None
        return PartSize(names, len(entries), total_bytes(entries), stored_bytes)

    largest_first = sorted(arrays, key=lambda name: -total_bytes(arrays[name]))
    others = largest_first[_MOST_PARTS:]
    return Details(
        step=reader.step,
        parts=[size_of([name]) for name in largest_first[:_MOST_PARTS]],
        other_parts=size_of(others) if others else None,
        config=reader.config(),
        parent=stored.body.parent if stored else None,
        metric_history=stored.metric_history() if stored else {},
    )


def _stored_bytes(stored: StoredCheckpoint, entries: list[tree.Entry]) -> int:
    """A chunk that several arrays share counts once."""
    first_blob = stored.body.trees["state"].first_blob
    blobs = stored.body.contents.blobs[first_blob:]
    used = {blob for entry in entries for blob in entry.lies_in}
    chunks = {chunk for blob in used for chunk in blobs[blob].chunks}
    return sum(chunk.length for chunk in chunks)
