"""One checkpoint of a run, as the store has it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlstash.errors import CorruptCheckpoint, about
from rlstash.storage import Storage
from rlstash.store import pins
from rlstash.store.format import Body, Head, read_body
from rlstash.store.history import ControlFile, History
from rlstash.store.metric_history import MetricHistory
from rlstash.store.reading import Fill, Request, reader
from rlstash.threads import lazy


class StoredCheckpoint:
    """A manifest, and what is pinned to it. It reads nothing until it is asked.

    Args:
        history: the listing that showed it, or an excerpt with its files. What is lacking is listed when it is needed.

    Attributes:
        ranges_read: each (blob, start, stop) that has been read, and found undamaged.
    """

    def __init__(self, storage: Storage, manifest: ControlFile, history: History | None = None) -> None:
        self.storage = storage
        self.manifest = manifest
        self.step = manifest.number
        self.where = f"{storage.url}@{self.step}"
        self.ranges_read: set[tuple[int, int, int]] = set()
        self._history = history

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredCheckpoint, (self.storage, self.manifest)

    @property
    def history(self) -> History:
        """The whole run's."""
        if self._history is None or self._history.is_excerpt:
            self._history = History(self.storage)
        return self._history

    @property
    def _own_files(self) -> History:
        if self._history is None:
            self._history = History.of_one(self.storage, self.manifest.id)
        return self._history

    @lazy
    def head(self) -> Head:
        with self._reading():
            return self._own_files.head(self.manifest)

    @lazy
    def body(self) -> Body:
        with self._reading():
            body = read_body(self.storage, self.manifest.name)
            if "state" not in body.trees:
                raise CorruptCheckpoint(f"{self.where} is damaged: it holds no state.")
        return body

    def tree(self, name: str = "state") -> tuple[Any, Fill]:
        """Return the structure of "state", "config" or "rng", and the reader of its blobs."""
        stored = self.body.trees[name]

        def fill(requests: list[Request]) -> None:
            self.fill([(stored.first_blob + blob, start, array) for blob, start, array in requests])

        return stored.structure, fill

    def fill(self, requests: list[Request]) -> None:
        """Read blobs by their numbers in the whole checkpoint."""
        read = self._read_blobs
        with self._reading():
            read(requests)
        self.ranges_read.update((blob, start, start + array.nbytes) for blob, start, array in requests)

    def metrics(self) -> dict[str, float]:
        """Return those saved with it, and its late scores."""
        with self._reading():
            return self._own_files.metrics(self.manifest)

    def metric_history(self) -> MetricHistory:
        """Return its saved metrics, and a sample of those of the checkpoints that led to it."""
        return self.body.metric_history | {self.step: self.head.metrics}

    def tags(self) -> list[str]:
        if not self._own_files.pinned("tag", self.manifest.id):
            return []
        return self.history.tag_names(self.manifest)

    def add_score(self, metrics: dict[str, float]) -> None:
        with about(self.where):
            pins.add_score(self.storage, self.manifest, metrics)
        self._history = None  # it lacks the new score

    def add_tag(self, name: str) -> None:
        with about(self.where):
            pins.add_tag(self.storage, self.manifest, name)

    @lazy
    def _read_blobs(self) -> Fill:
        return reader(self.storage, self.body.contents, self.where)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """A missing file is damage only while the manifest is there. Otherwise the checkpoint was deleted."""
        with about(self.where):
            try:
                yield
            except FileNotFoundError:
                raise pins.deleted(self.storage, self.manifest) from None
            except CorruptCheckpoint:
                if self.storage.exists(self.manifest.name):
                    raise
                raise pins.deleted(self.storage, self.manifest) from None
