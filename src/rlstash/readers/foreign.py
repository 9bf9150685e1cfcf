"""A file or folder that another tool wrote. `rlstash.foreign` is slow to import, so that waits until it is needed."""

from typing import TYPE_CHECKING, Any

from rlstash import tree
from rlstash.errors import CheckpointNotFound, about
from rlstash.readers.base import Reader
from rlstash.storage import Storage
from rlstash.threads import lazy
from rlstash.tree import digests

if TYPE_CHECKING:
    from rlstash.foreign import Foreign


class ForeignReader(Reader):
    """It reads nothing until it is asked.

    Args:
        storage: the folder that holds it.
        name: the file or folder in there.
        step: picks one of a folder's numbered checkpoints.
        best: picks the one that its tool has marked as the best instead.
    """

    def __init__(self, storage: Storage, name: str, step: int | None = None, best: bool = False) -> None:
        self.storage = storage
        self.name = name
        self.step = step
        self.where = f"{storage.url.rstrip('/')}/{name}"
        if step is not None:
            self.where += f"@{step}"
        elif best:
            self.where += "@best"
        self._best = best
        self._chosen_step = step  # `step` may also come from the content
        self._ahead: list[Any] = []  # what `read_ahead` has read, until a restore takes it

    @classmethod
    def opened(cls, storage: Storage, name: str, step: int | None = None, best: bool = False) -> "ForeignReader":
        """Open it now, so that a bad file is refused, and the step that it names is known."""
        reader = cls(storage, name, step, best)
        reader.step = reader._file.step
        return reader

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_file"}
        newest_of_a_folder = self._chosen_step is None and self.step is not None and not self._best
        if newest_of_a_folder and self.step in (foreign_steps(self.storage, self.name) or ()):
            state["_chosen_step"] = self.step  # the folder may gain a newer one before the copy reads it
        return state

    def format(self) -> str:
        return self._file.format

    def metrics(self) -> dict[str, float]:
        return dict(self._file.metrics)

    def config(self) -> dict[str, Any]:
        return self._file.config

    def weights_part(self) -> str | None:
        return self._file.weights

    def side_files(self) -> dict[str, bytes]:
        return self._file.side_files()

    def load(self, part: str | None = None) -> Any:
        with about(self.where):
            return self._file.read(self._select(part))

    def restore(self, target: Any, part: str | None = None) -> Any:
        with about(self.where):
            data = self._ahead.pop() if self._ahead and part is None else self._file.read_plain(self._select(part))
            return tree.restore_plain(data, target, self.config())

    def read_ahead(self) -> bytes:
        """Read now all that the next whole `restore` will give, and return its digest."""
        with about(self.where):
            self._ahead = [self._file.read_plain(self._select(None))]
        return digests.digest(self._ahead).value

    def outline(self, part: str | None = None) -> list[tree.Entry]:
        with about(self.where):
            sketch = self._file.sketch(self._select(part))
            return tree.outline(tree.capture(sketch).structure, tree.fill_from([]))

    def _select(self, part: str | None) -> Any:
        return tree.select(self._file.data, part)

    @lazy
    def _file(self) -> "Foreign":
        from rlstash import foreign

        if self._best:
            return foreign.read_best(self.storage, self.name)
        return foreign.read(self.storage, self.name, self._chosen_step)


def foreign_steps(storage: Storage, name: str) -> list[int] | None:
    """Return the steps of a folder's complete checkpoints, ascending, or None if it is no folder of numbered ones."""
    from rlstash import foreign

    return foreign.steps(storage, name)


def foreign_readers(storage: Storage, name: str) -> list[ForeignReader]:
    """Return those of a folder of numbered checkpoints, or the one that lies there, or none if there are only logs."""
    from rlstash import foreign

    steps = foreign.steps(storage, name, explain=True)
    if steps is not None:
        return [ForeignReader(storage, name, step) for step in steps]
    try:
        return [ForeignReader.opened(storage, name)]
    except CheckpointNotFound:
        if foreign.is_bare(storage, name):
            return []
        raise
