"""The interface that every source of a checkpoint offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from rlstash import tree
from rlstash.errors import about
from rlstash.store.stored import StoredCheckpoint


class Reader(ABC):
    """Reads one saved state. Its errors name `where`, and `tree/parts.py` says what a `part` means.

    Attributes:
        where: its name in messages.
        step: None if it has none.
        stored: the checkpoint in a run that it reads, if it is one. Only those have tags, scores and a history.
    """

    where: str
    step: int | None = None
    stored: StoredCheckpoint | None = None

    def format(self) -> str:
        return "rlstash"

    def metrics(self) -> dict[str, float]:
        return {}

    def config(self) -> dict[str, Any]:
        return {}

    def weights_part(self) -> str | None:
        """Return the part that holds the policy's weights, where the format says."""
        return None

    def side_files(self) -> dict[str, bytes]:
        """Return the files that go with a model in its folder, such as a tokenizer."""
        return {}

    def encoded(self) -> tuple[Any, tree.Fill] | None:
        """Return the structure and the reader of its blobs, if the state is in rlstash's own encoding."""
        return None

    @abstractmethod
    def load(self, part: str | None = None) -> Any:
        """Return plain data, with NumPy arrays that the caller owns."""

    def load_each(self, parts: list[str]) -> list[Any]:
        return [self.load(part) for part in parts]

    @abstractmethod
    def restore(self, target: Any, part: str | None = None) -> Any:
        """Fill `target`, and return it or its successor."""

    def resume(self, state: Any, fresh: tree.FreshState, own_run: bool) -> Any:
        """Like `restore`, for the state of a run that goes on from here. See `tree.restore`."""
        return self.restore(state)

    @abstractmethod
    def outline(self, part: str | None = None) -> list[tree.Entry]:
        """Return the leaves, without reading arrays."""


class TreeReader(Reader):
    """Reads a state in rlstash's own encoding."""

    @abstractmethod
    def encoded(self) -> tuple[Any, tree.Fill]: ...

    def load(self, part: str | None = None) -> Any:
        with about(self.where):
            return tree.load(*self.encoded(), part)

    def load_each(self, parts: list[str]) -> list[Any]:
        with about(self.where):
            return self.loader()(parts)

    def loader(self) -> Callable[[list[str]], list[Any]]:
        return tree.loader(*self.encoded())

    def restore(self, target: Any, part: str | None = None) -> Any:
        with about(self.where):
            return tree.restore(*self.encoded(), target, part)

    def outline(self, part: str | None = None) -> list[tree.Entry]:
        with about(self.where):
            return tree.outline(*self.encoded(), part)
