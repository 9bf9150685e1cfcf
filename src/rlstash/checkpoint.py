"""`Checkpoint`: one saved state, whoever wrote it."""

from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from numpy.typing import NDArray

from rlstash import tree
from rlstash.errors import CorruptCheckpoint, Error, UnsupportedFormat
from rlstash.storage import Storage
from rlstash.store import Fill, pins, reader
from rlstash.store.format import Body, Head, read_body, real_numbers
from rlstash.store.history import File, History
from rlstash.store.trail import Trail
from rlstash.threads import lazy
from rlstash.tree.nodes import distrust


class Config(dict[str, Any]):
    """A dict whose keys can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The config has no {name!r}. It has: {', '.join(map(repr, self)) or 'nothing'}.")
        return self[name]


class Checkpoint(ABC):
    """One saved state. Get one from `rlstash.open`, `rlstash.checkpoints` or `rlstash.follow`.

    Attributes:
        step: its step, or None for a file that does not say.
        metrics: real numbers by name, late scores included.
        config: the run's settings; its keys can also be read as attributes.
        format: "rlstash", or the name of another tool's format.
    """

    step: int | None
    metrics: dict[str, float]
    config: Config
    format: str
    _where: str  # its name in messages

    @abstractmethod
    def load(self, part: str | None = None) -> Any:
        """Return the state, or the part at a `/`-joined path, as plain data with NumPy arrays that the caller owns."""

    def arrays(self, part: str | None = None) -> dict[str, NDArray[Any]]:
        """Return the arrays of `load(part)` by their paths within it."""
        return tree.arrays(self.load(part))

    @abstractmethod
    def restore(self, target: Any, part: str | None = None) -> Any:
        """Fill `target` in place, and return it, rebuilt where it is immutable. A mismatch leaves it untouched."""

    @abstractmethod
    def _outline(self, part: str | None = None) -> list[tree.Entry]: ...

    def record(self, metrics: Mapping[str, Any]) -> None:
        """Add a late score. It overrides earlier values, and counts for `Keep(best=...)`."""
        raise self._outside_a_run("scored")

    def tag(self, name: str) -> None:
        """Name this checkpoint, so that `"run@name"` opens it and retention keeps it. Giving a name again moves it."""
        raise self._outside_a_run("tagged")

    def __repr__(self) -> str:
        return f"<Checkpoint {self._where}>"

    def __rlstash_reference__(self) -> str:
        return self._where

    def _outside_a_run(self, verb: str) -> UnsupportedFormat:
        return UnsupportedFormat(f"{self._where} is not in a run, so it cannot be {verb}. Use `rlstash cp` first.")

    @contextmanager
    def _named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if error.args and self._where not in str(error.args[0]):
                error.args = (f"{self._where}: {error.args[0]}", *error.args[1:])
            raise


class TreeCheckpoint(Checkpoint):
    """A state that rlstash stored."""

    format = "rlstash"

    @abstractmethod
    def _open(self) -> tuple[Any, Fill]:
        """Return the state's structure, and the reader of its blobs."""

    def load(self, part: str | None = None) -> Any:
        with self._named_in_errors():
            return tree.load(*self._open(), part)

    def restore(self, target: Any, part: str | None = None) -> Any:
        with self._named_in_errors():
            return tree.restore(*self._open(), target, part)

    def _outline(self, part: str | None = None) -> list[tree.Entry]:
        with self._named_in_errors():
            return tree.outline(self._open()[0], part)


class RunCheckpoint(TreeCheckpoint):
    """A checkpoint of a run. It reads nothing until it is asked."""

    step: int

    def __init__(self, storage: Storage, manifest: File, history: History | None = None) -> None:
        self.step = manifest.number
        self._storage, self._manifest, self._history = storage, manifest, history
        self._where = f"{storage.url}@{self.step}"

    def __reduce__(self) -> tuple[Any, ...]:
        return RunCheckpoint, (self._storage, self._manifest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RunCheckpoint) and (self._where, self._manifest) == (other._where, other._manifest)

    def __hash__(self) -> int:
        return hash(self._manifest)

    @lazy
    def metrics(self) -> dict[str, float]:
        with self._present():
            return self._listing().metrics(self._manifest)

    @lazy
    def config(self) -> Config:
        if "config" not in self._body.trees:
            return Config()
        with self._named_in_errors(), distrust():
            return as_config(tree.load(*self._open("config")))

    def record(self, metrics: Mapping[str, Any]) -> None:
        pins.add_score(self._storage, self._manifest, real_numbers(metrics))
        self._history = None
        vars(self).pop("metrics", None)

    def tag(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A tag is a str, not {name!r}.")
        if not name or name in ("best", "latest") or name.lstrip("-").isdecimal():
            raise ValueError(f"{name!r} cannot be a tag: after an @, 'best', 'latest' and numbers mean other things.")
        pins.add_tag(self._storage, self._manifest, name)

    @lazy
    def _head(self) -> Head:
        with self._present():
            return self._listing().head(self._manifest)

    @lazy
    def _body(self) -> Body:
        with self._present():
            body = read_body(self._storage, self._manifest.name)
        if "state" not in body.trees:
            raise CorruptCheckpoint(f"{self._where} is damaged: it holds no state.")
        return body

    def _open(self, name: str = "state") -> tuple[Any, Fill]:
        stored, read = self._body.trees[name], reader(self._storage, self._body.contents, self._where)

        def fill(requests: list[tuple[int, int, NDArray[Any]]]) -> None:
            with self._present():
                read([(stored.first_blob + blob, start, array) for blob, start, array in requests])

        return stored.structure, fill

    def _trail(self) -> Trail:
        """The saved metrics of this checkpoint, and a sample of those that led to it."""
        return self._body.trail | {self.step: self._head.metrics}

    def _listing(self) -> History:
        if self._history is None:
            self._history = History(self._storage)
        return self._history

    @contextmanager
    def _present(self) -> Iterator[None]:
        """A missing file is damage only while the manifest stays."""
        try:
            with self._named_in_errors():
                yield
        except FileNotFoundError:
            raise pins.gone(self._storage, self._manifest) from None
        except CorruptCheckpoint:
            if pins.exists(self._storage, self._manifest.name):
                raise
            raise pins.gone(self._storage, self._manifest) from None


def as_config(data: Any) -> Config:
    return Config(vars(data) if isinstance(data, Namespace | SimpleNamespace) else data)
