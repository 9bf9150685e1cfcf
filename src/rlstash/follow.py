"""Getting each new checkpoint of a run in another process, and sending scores back."""

import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from concurrent import futures
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

from rlstash import sources
from rlstash.arguments import check_executor, whole_number
from rlstash.checkpoint import Checkpoint, checkpoint_of, reader_of
from rlstash.errors import (
    UNREADABLE,
    CheckpointNotFound,
    CorruptCheckpoint,
    DamageWarning,
    is_about,
    warn,
)
from rlstash.jobs import Jobs
from rlstash.readers import ForeignReader, Reader, RunReader, foreign_steps
from rlstash.sources import Source
from rlstash.storage import locate_file, locate_for_writing
from rlstash.store.following import Position
from rlstash.store.format import Id
from rlstash.store.history import CONTROL

if TYPE_CHECKING:
    from rlstash.weights.updating import Updater

Score = Callable[[Checkpoint], Mapping[str, Any]]

_FOREIGN_POLL_SECONDS = 0.2  # other tools write in place, which changes nothing in the folder
_SCORING_POLL_SECONDS = 0.2
_MAX_SCORING = 256
_UPDATE_RETRIES = 3
_FOLDERS_TO_SEARCH = 8  # of each level, for runs below a location that is none


class Follower:
    """The iterator that `follow` returns. It is also a context manager."""

    def __init__(self, location: Source, name: str | None, after: int | None, timeout: float | None) -> None:
        if name is not None and (not isinstance(name, str) or not name):
            error = ValueError if name == "" else TypeError
            raise error(f"A follower's name is a non-empty str, not {name!r}.")
        if timeout is not None and not (isinstance(timeout, Real) and timeout >= 0):
            raise ValueError(f"timeout must be None or a number of seconds, not {timeout!r}.")
        after = -1 if after is None else whole_number("after", after, least=-1)
        self._storage = locate_for_writing(sources.whole_run(location))  # it writes holds
        self._patience = math.inf if timeout is None else timeout
        self._after = after
        self._lock = threading.RLock()  # for actors in threads
        self._newest: Reader | None = None  # as of the last update
        self._updater: Updater | None = None
        self._watch = self._storage.watch("")
        self._is_run = False  # until it is known to be one, it may be another tool's folder
        self._look_for_run()
        if not self._is_run:
            self._warn_of_runs_below()
        self._position = Position(self._storage, name, after)
        self._close = weakref.finalize(self, self._position.close)

    def poll(self) -> Checkpoint | None:
        """Return the next checkpoint, or None if there is none yet. It does not wait.

        Example:
            if checkpoint := follower.poll():
                checkpoint.restore(policy, "policy")
        """
        with self._lock:
            self._position.finish_with(self._position.taken)
            return self._take()

    def update(self, target: Any, part: str | None = None) -> Checkpoint | None:
        """Put the newest weights into `target`, and return their checkpoint; or None at once, if it has them already.

        It reads only what has changed, for which it keeps one copy of the weights in host memory.

        Args:
            target: as for `load_weights`, or a table. It is changed in place, so keep an immutable one in a dict.
            part: where the weights lie in the checkpoint. Without it, the one part that fits the target best.

        Example:
            follower = rlstash.follow("runs/grpo-weights")
            while True:
                follower.update(model)
                generate_rollouts(model)
        """
        with self._lock:
            self._look_for_newest()
            for _ in range(_UPDATE_RETRIES):
                try:
                    return self._put_newest(target, part)
                except CheckpointNotFound:  # a follower that may not write cannot hold what it reads
                    if not self._look_for_newest():
                        raise
            return self._put_newest(target, part)

    def close(self) -> None:
        """Let go of what is held. A named follower starts again with the checkpoint that it was last given."""
        with self._lock:
            self._updater = None
            self._close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Checkpoint:
        deadline = time.monotonic() + self._patience
        while (checkpoint := self.poll()) is None:
            seconds_left = deadline - time.monotonic()
            if self._position.ended or seconds_left <= 0:
                self._position.pause()
                raise StopIteration
            self._watch(seconds_left if self._is_run else min(seconds_left, _FOREIGN_POLL_SECONDS))
        return checkpoint

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __rlstash_reference__(self) -> str:
        return self._storage.url

    def _look_for_run(self) -> None:
        if not self._is_run and sources.is_run(self._storage):
            self._is_run = True
            self._watch = self._storage.watch(CONTROL)

    def _warn_of_runs_below(self) -> None:
        """It is no error, since a run may yet start there, above a side run of its own."""
        runs = [each.url for each in sources.runs_below(self._storage, _FOLDERS_TO_SEARCH) if each.kind == "run"]
        if runs:
            warn(
                f"{self._storage.url!r} is not a run, but holds runs, and this follower gets none of their "
                f"checkpoints. Name one, as in {runs[0]!r}. `rlstash ls` on the folder lists them all."
            )

    def _check_open(self) -> None:
        if not self._close.alive:
            raise ValueError("This follower is closed.")

    def _take(self) -> Checkpoint | None:
        self._check_open()
        self._look_for_run()
        reader = self._take_from_run() if self._is_run else self._take_from_folder()
        if reader is None:
            return None
        return checkpoint_of(reader, holder=self)

    def _take_from_run(self) -> Reader | None:
        stored = self._position.take()
        return None if stored is None else RunReader(stored)

    def _take_from_folder(self) -> Reader | None:
        steps = self._position.steps_to_try(self._foreign_steps())
        reader = self._first_readable(steps)
        if reader is not None and reader.step is not None:
            self._position.take_step(reader.step, skipped=reader.step != steps[0])
        return reader

    def _foreign_steps(self) -> list[int]:
        return foreign_steps(*locate_file(self._storage.url)) or []

    def _first_readable(self, steps: list[int]) -> Reader | None:
        for step in steps:
            reader = ForeignReader(*locate_file(self._storage.url), step)
            with suppress(*UNREADABLE):  # it is still being written, or never will be
                reader.outline()
                return reader
        return None

    def _look_for_newest(self) -> bool:
        """Say whether there is another than at the last look."""
        self._check_open()
        self._look_for_run()
        found: Reader | None
        if self._is_run:
            stored = self._position.take_newest()
            found = None if stored is None else RunReader(stored)
        else:
            had = self._after if self._newest is None else self._newest.step or 0
            found = self._first_readable([step for step in reversed(self._foreign_steps()) if step > had])
        self._newest = found or self._newest
        return found is not None

    def _put_newest(self, target: Any, part: str | None) -> Checkpoint | None:
        if self._updater is None:
            from rlstash.weights.updating import Updater  # here, to keep `import rlstash` quick

            self._updater = Updater()
        if self._newest is None or not self._updater.update(target, self._newest, part):
            return None
        return checkpoint_of(self._newest, holder=self)


def follow(
    location: Source, *, name: str | None = None, after: int | None = None, timeout: float | None = None
) -> Follower:
    """Iterate over a run's checkpoints as they commit, until it is finished. `.poll()` gives one or None at once.

    Args:
        location: a run, or a Dopamine or Trax folder. It need not exist yet.
        name: without one, each checkpoint is the newest, and is held until the next is asked for. With one, every
            checkpoint comes, in order and at least once, from where that name stopped. The backlog is held while
            the follower lives, and for an hour after.
        after: give only later steps than this.
        timeout: also stop when nothing has come for this many seconds.

    Example:
        for checkpoint in rlstash.follow("runs/ppo"):
            checkpoint.restore(policy, "policy")
    """
    return Follower(location, name, after, timeout)


def evaluate(
    location: Source,
    score: Score,
    *,
    name: str = "eval",
    executor: futures.Executor | None = None,
    timeout: float | None = None,
) -> None:
    """Record `score(checkpoint)`, a dict of numbers, on every checkpoint of a run, as the named follower `name`.

    It returns when the run is finished and scored, or nothing has come for `timeout` seconds. With an `executor`,
    checkpoints are scored in parallel. An error in `score` is raised, and the next start retries that checkpoint.

    Example:
        rlstash.evaluate("runs/ppo", lambda checkpoint: {"return": play(checkpoint.restore(policy, "policy"))})
    """
    if not callable(score) or name is None:
        raise TypeError("evaluate needs a function from a Checkpoint to a dict of numbers, and a name.")
    check_executor(executor)
    with follow(location, name=name, timeout=timeout) as follower:
        if executor is None:
            for checkpoint in follower:
                _record(checkpoint, partial(score, checkpoint))
        else:
            _evaluate_in_parallel(follower, score, executor)


def _evaluate_in_parallel(follower: Follower, score: Score, executor: futures.Executor) -> None:
    position = follower._position
    given: deque[Id] = deque()
    recorded: set[Id] = set()

    def record(job: tuple[Id, Checkpoint], future: futures.Future[Any]) -> None:
        id, checkpoint = job
        _record(checkpoint, future.result)
        recorded.add(id)

    with Jobs(executor, record, _MAX_SCORING) as jobs:
        while True:
            checkpoint = None
            if jobs.is_idle():
                checkpoint = next(follower, None)
                if checkpoint is None:
                    return
            elif jobs.has_room():
                checkpoint = follower._take()  # not `poll`, which would move the cursor past those in flight
            if checkpoint is not None:
                jobs.submit((position.taken, checkpoint), score, checkpoint)
                given.append(position.taken)
            jobs.record_done(0 if checkpoint else _SCORING_POLL_SECONDS)
            while given and given[0] in recorded:  # the cursor passes only what is recorded
                recorded.remove(given[0])
                position.finish_with(given.popleft())


def _record(checkpoint: Checkpoint, scores: Callable[[], Mapping[str, Any]]) -> None:
    try:
        checkpoint.record(scores())
    except (CheckpointNotFound, CorruptCheckpoint) as error:
        if not is_about(error, reader_of(checkpoint).where):  # `score` may read others, such as an opponent
            raise
        warn(f"Step {checkpoint.step} cannot be scored. {error}", DamageWarning)
