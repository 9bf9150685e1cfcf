"""What `rlstash report` finds out about a run, beside its listing. It reads none of the state's arrays."""

from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from rlstash import sources, tree
from rlstash.commands.listing import total_bytes
from rlstash.errors import UNREADABLE, about
from rlstash.readers import Reader
from rlstash.store.metric_history import MetricHistory
from rlstash.store.places import Place, place_of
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
    ranks: int  # the sizes are of them all


def newest_details(source: str) -> Details | None:
    """Describe the newest checkpoint that can be read, if there is one."""
    for reader in reversed(sources.readers(source, required=True)):
        with suppress(*UNREADABLE):  # the listing says which are damaged
            return _details(reader)
    return None


def _details(reader: Reader) -> Details:
    stored = reader.stored
    parts: dict[str, _Part] = defaultdict(_Part)  # by top-level name
    for rank in range(stored.ranks if stored else 1):
        view = sources.of_rank(reader, rank)
        for name, entries in _arrays_by_part(view).items():
            with about(view.where), tree.distrust():
                parts[name].add(view.stored, entries)

    def size_of(names: list[str]) -> PartSize:
        chosen = [parts[name] for name in names]
        places = set().union(*(part.places for part in chosen))  # a chunk that several share counts once
        return PartSize(
            names,
            arrays=sum(len(part.paths) for part in chosen),
            in_memory=sum(part.in_memory for part in chosen),
            stored=sum(place.length for place in places) if stored else None,
        )

    largest_first = sorted(parts, key=lambda name: -parts[name].in_memory)
    others = largest_first[_MOST_PARTS:]
    return Details(
        step=reader.step,
        parts=[size_of([name]) for name in largest_first[:_MOST_PARTS]],
        other_parts=size_of(others) if others else None,
        config=reader.config(),
        parent=stored.body.parent if stored else None,
        metric_history=stored.of_rank(0).metric_history() if stored else {},
        ranks=stored.ranks if stored else 1,
    )


def _arrays_by_part(reader: Reader) -> dict[str, list[tree.Entry]]:
    arrays = defaultdict(list)
    for entry in reader.outline():
        if entry.shape is not None:
            name, _, _ = entry.path.partition("/")
            arrays[name].append(entry)
    return arrays


class _Part:
    """The arrays of a top-level part, on the ranks that have been added."""

    def __init__(self) -> None:
        self.paths: set[str] = set()
        self.in_memory = 0
        self.places: set[Place] = set()

    def add(self, stored: StoredCheckpoint | None, entries: list[tree.Entry]) -> None:
        self.paths.update(entry.path for entry in entries)
        if stored is None:
            self.in_memory += total_bytes(entries)
            return
        contents = stored.body.contents
        first_blob = stored.body.trees["state"].first_blob
        blobs = [contents.blobs[first_blob + blob] for blob in {blob for entry in entries for blob in entry.lies_in}]
        names = contents.pack_names()
        self.places.update(place_of(chunk, names) for chunk in replace(contents, blobs=blobs).in_packs())
        # An entry has a sharded array's whole shape, of which one rank held only its blobs.
        self.in_memory += total_bytes(entries) if stored.ranks == 1 else sum(blob.size for blob in blobs)
