"""One checkpoint of a run, as the store has it."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from rlstash.errors import CheckpointNotFound, CorruptCheckpoint, DroppedPart, about, where_on
from rlstash.storage import Storage
from rlstash.store import damage_notes, pins
from rlstash.store.blobs import reader
from rlstash.store.format import PUBLISHED, Bodies, Body, Head, count_chunks, read_bodies
from rlstash.store.history import ControlFile, History, thinner
from rlstash.store.metric_history import MetricHistory
from rlstash.store.reading import Damage, Fill, Request
from rlstash.threads import lazy

T = TypeVar("T")
WrapReader = Callable[["StoredCheckpoint", Fill], Fill]


class StoredCheckpoint:
    """A manifest, and what is pinned to it. It reads nothing until it is asked.

    If the checkpoint loses parts meanwhile, `manifest` becomes the thin one.

    Args:
        history: the listing that showed it, or an excerpt with its files. What is lacking is listed when it is needed.
        rank: whose body it reads, if several ranks saved it.

    Attributes:
        ranges_read: each (blob, start, stop) that has been read, and found undamaged.
    """

    def __init__(self, storage: Storage, manifest: ControlFile, history: History | None = None, rank: int = 0) -> None:
        self.storage = storage
        self.rank = rank
        self.manifest = manifest
        self.step = manifest.number
        self.where = where_on(f"{storage.url}@{self.step}", rank)
        self.ranges_read: set[tuple[int, int, int]] = set()
        self._history = history
        self._bodies: dict[ControlFile, Bodies] = {}  # shared with those of the other ranks, if there are any
        self._has_been_thinned = False  # since it was opened, so a caller may have the whole one's structure
        self._wrap_reader: WrapReader | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredCheckpoint, (self.storage, self.manifest, None, self.rank)

    @property
    def ranks(self) -> int:
        """How many saved it together."""
        return self.head.ranks

    def of_rank(self, rank: int) -> "StoredCheckpoint":
        """Return the same checkpoint, as another rank saved it."""
        if rank == self.rank:
            return self
        other = StoredCheckpoint(self.storage, self.manifest, self._history, rank)
        other._has_been_thinned = self._has_been_thinned
        other._bodies = self._bodies
        other._wrap_reader = self._wrap_reader
        return other

    def with_reader(self, wrap: WrapReader) -> "StoredCheckpoint":
        """Return the same checkpoint, whose blobs are read on each rank by what `wrap` makes of the usual reader."""
        other = StoredCheckpoint(self.storage, self.manifest, self._history, self.rank)
        other._wrap_reader = wrap
        return other

    @property
    def is_published(self) -> bool:
        return PUBLISHED in self.body.versions

    @property
    def history(self) -> History:
        """The whole run's."""
        if self._history is None or self._history.is_excerpt:
            self._history = History(self.storage)
        return self._history

    @property
    def own_files(self) -> History:
        """A history that has at least its manifest and pins."""
        if self._history is None:
            self._history = History.of_one(self.storage, self.manifest.id)
        return self._history

    @lazy
    def head(self) -> Head:
        return self._despite_thinning(lambda: self.own_files.head(self.manifest))

    @lazy
    def body(self) -> Body:
        return self._despite_thinning(self._read_body)

    def bodies(self) -> list[Body]:
        """Return every rank's."""
        return self._despite_thinning(lambda: read_bodies(self.storage, self.manifest.name))

    def follow_thinning(self) -> bool:
        """Go on with the thin manifest if one has replaced this, and say so. Raise if the checkpoint is gone."""
        if self.storage.exists(self.manifest.name):
            return False
        self._take_successor(self.manifest)
        return True

    def tree(self, name: str = "state") -> tuple[Any, Fill]:
        """Return the structure of "state", "config" or "rng", and the reader of its blobs."""
        stored = self.body.trees[name]

        def fill(requests: list[Request]) -> None:
            self.fill([(stored.first_blob + blob, start, array) for blob, start, array in requests])

        return stored.structure, fill

    def blobs_of(self, name: str) -> list[NDArray[np.uint8]]:
        """Read all of a small tree's blobs."""
        arrays = {}
        for number in self.body.blob_numbers(name):
            blob = self.body.contents.blobs[number]
            if count_chunks(blob.size, blob.chunk_size) != len(blob.chunks):
                raise CorruptCheckpoint(f"{self.where} is damaged: the size of {blob.path!r} is wrong.")
            arrays[number] = np.empty(blob.size, np.uint8)
        self.fill([(number, 0, array) for number, array in arrays.items()])
        return list(arrays.values())

    def fill(self, requests: list[Request]) -> None:
        """Read blobs by their numbers in the whole checkpoint."""
        self._despite_thinning(lambda: self._fill(requests))
        self.ranges_read.update((blob, start, start + array.nbytes) for blob, start, array in requests)

    def metrics(self) -> dict[str, float]:
        """Return those saved with it, and its late scores."""
        return self._despite_thinning(lambda: self.own_files.metrics(self.manifest))

    def metric_history(self) -> MetricHistory:
        """Return its saved metrics, and a sample of those of the checkpoints that led to it."""
        return self.body.metric_history | {self.step: self.head.metrics}

    def tags(self) -> list[str]:
        if not self.own_files.pinned("tag", self.manifest.id):
            return []
        return self.history.tag_names(self.manifest)

    def add_score(self, metrics: dict[str, float]) -> None:
        self._despite_thinning(lambda: pins.add_score(self.storage, self.manifest, metrics))
        self._history = None  # it lacks the new score

    def add_tag(self, name: str) -> None:
        self._despite_thinning(lambda: pins.add_tag(self.storage, self.manifest, name))

    def _read_body(self) -> Body:
        bodies = self._bodies.get(self.manifest) or Bodies(self.storage, self.manifest.name, self.rank)
        if bodies.ranks > 1:
            self._bodies[self.manifest] = bodies
        body = bodies.of(self.rank)
        if "state" not in body.trees:
            raise CorruptCheckpoint(f"{self.where} is damaged: it holds no state.")
        return body

    def _fill(self, requests: list[Request]) -> None:
        blobs = self.body.contents.blobs
        if self._has_been_thinned and any(
            blob < len(blobs) and blobs[blob].size < start + array.nbytes for blob, start, array in requests
        ):
            advice = "That happened after it was opened. Its other parts can still be read. A tag keeps one whole."
            raise DroppedPart.of(self.head.dropped, advice, self.where)
        self._read_blobs(requests)

    @lazy
    def _read_blobs(self) -> Fill:
        on_damage = partial(_tell_publisher, self.storage) if self.is_published else None
        read = reader(self.storage, self.body.contents, self.where, on_damage)
        return read if self._wrap_reader is None else self._wrap_reader(self, read)

    def _despite_thinning(self, use: Callable[[], T]) -> T:
        """A missing file is damage only while the manifest is there. Otherwise that was deleted, or replaced."""
        with about(self.where):
            while True:
                manifest = self.manifest
                try:
                    return use()
                except DroppedPart:
                    raise
                except FileNotFoundError:
                    pass
                except (CorruptCheckpoint, CheckpointNotFound):
                    if self.storage.exists(manifest.name):
                        raise
                self._take_successor(manifest)

    def _take_successor(self, gone: ControlFile) -> None:
        successor = thinner(gone)
        if not self.storage.exists(successor.name):  # the rule may have changed too, and thinned it again
            successor = History.of_one(self.storage, gone.id).manifests.get(gone.id, gone)
        if successor.generation <= gone.generation:
            raise pins.deleted(self.storage, gone)
        self.manifest = successor
        self._has_been_thinned = True
        for name in ("head", "body", "_read_blobs"):
            vars(self).pop(name, None)


def _tell_publisher(storage: Storage, damage: list[Damage]) -> None:
    damage_notes.leave(storage, [each.pack for each in damage])
