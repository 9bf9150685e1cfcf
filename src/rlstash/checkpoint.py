"""`Checkpoint`: one saved state, whoever wrote it."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from rlstash import tree
from rlstash.arguments import real_numbers
from rlstash.errors import UnsupportedFormat, warn
from rlstash.readers import Reader, RunReader
from rlstash.store.stored import StoredCheckpoint
from rlstash.text import quoted
from rlstash.threads import lazy


class Config(dict[str, Any]):
    """A dict whose keys can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The config has no {name!r}. Its keys: {quoted(self, limit=len(self))}.")
        return self[name]


class Checkpoint:
    """One saved state: a run's, a pool member's, or what another tool wrote.

    A `part` is a path of keys joined by "/". It reaches into flat names too, such as a torch module's "actor.bias".

    Attributes:
        step: its step, or None for a file that does not say.

    Example:
        checkpoint = rlstash.open("runs/ppo@best")
        checkpoint.restore(agent, "agent")
        bias = checkpoint.load("agent/actor/bias")
    """

    step: int | None
    _reader: Reader
    _holder: object

    def __init__(self) -> None:
        raise TypeError("Get a Checkpoint from rlstash.open, rlstash.checkpoints or rlstash.follow.")

    @lazy
    def metrics(self) -> dict[str, float]:
        """Real numbers by name, late scores included."""
        return self._reader.metrics()

    @lazy
    def config(self) -> Config:
        """The run's settings. Its keys can also be read as attributes."""
        return Config(self._reader.config())

    @lazy
    def format(self) -> str:
        """The name of another tool's format, or "rlstash"."""
        return self._reader.format()

    def load(self, part: str | None = None) -> Any:
        """Return the state, or a part of it, as plain data with NumPy arrays that the caller owns.

        Example:
            rewards = checkpoint.load("replay/rewards")
        """
        return self._reader.load(part)

    def arrays(self, part: str | None = None) -> dict[str, NDArray[Any]]:
        """Return the arrays of `load(part)` by their paths within it.

        Example:
            for name, array in checkpoint.arrays("model").items():
                print(name, array.shape)
        """
        return tree.arrays(self.load(part))

    def restore(self, target: Any, part: str | None = None) -> Any:
        """Fill `target` in place, and return it, rebuilt where it is immutable. A mismatch leaves it untouched.

        Example:
            agent = checkpoint.restore(agent, "agent")
        """
        return self._reader.restore(target, part)

    def record(self, metrics: Mapping[str, Any]) -> None:
        """Add a late score. It overrides earlier values, and counts for `Keep(best=...)`.

        Example:
            checkpoint.record({"eval_return": 487.5})
        """
        self._in_its_run("scored").add_score(real_numbers(metrics))
        vars(self).pop("metrics", None)

    def tag(self, name: str) -> None:
        """Name this checkpoint, so that `"run@name"` opens it and it is never deleted. Giving a name again moves it.

        Example:
            rlstash.open("runs/ppo@best").tag("paper")
        """
        stored = self._in_its_run("tagged")
        if not isinstance(name, str):
            raise TypeError(f"A tag is a str, not {name!r}.")
        if not name or name in ("best", "latest") or name.lstrip("-").isdecimal():
            raise ValueError(f"{name!r} cannot be a tag: after an @, 'best', 'latest' and numbers mean other things.")
        stored.add_tag(name)
        if lost := stored.head.dropped:
            warn(
                f"{stored.where} is tagged {name!r}, but it had already lost {quoted(lost)} to the run's "
                "Keep(drop=...) rule. To keep one whole, tag it while it is among the `last`, or a follower holds it."
            )

    def __repr__(self) -> str:
        return f"<Checkpoint {self._reader.where}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and self._reader == other._reader

    def __hash__(self) -> int:
        return hash(self._reader)

    def __reduce__(self) -> tuple[Any, ...]:
        return checkpoint_of, (self._reader,)

    def __rlstash_reference__(self) -> str:
        return self._reader.where

    def _in_its_run(self, verb: str) -> StoredCheckpoint:
        if self._reader.stored is None:
            raise UnsupportedFormat(
                f"{self._reader.where} is not in a run, so it cannot be {verb}. Use `rlstash cp` first."
            )
        return self._reader.stored


def checkpoint_of(reader: Reader, holder: object = None) -> Checkpoint:
    """Return a reader as users see it. `holder` is a follower, whose hold has to last while either is in use."""
    checkpoint = Checkpoint.__new__(Checkpoint)
    checkpoint.step = reader.step
    checkpoint._reader = reader
    checkpoint._holder = holder
    return checkpoint


def of_each_rank(checkpoint: Checkpoint) -> list[Checkpoint]:
    """Return it as each of the ranks that wrote it sees it."""
    stored = reader_of(checkpoint).stored
    if stored is None or stored.ranks == 1:
        return [checkpoint]
    return [checkpoint_of(RunReader(stored.of_rank(rank))) for rank in range(stored.ranks)]


def reader_of(checkpoint: Checkpoint) -> Reader:
    return checkpoint._reader
