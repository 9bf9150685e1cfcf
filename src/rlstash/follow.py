"""Getting each new checkpoint of a run in another process, and sending scores back."""

import math
import re
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from concurrent import futures
from functools import partial
from numbers import Real
from typing import Any, Self

from rlstash import sources
from rlstash.checkpoint import Checkpoint, RunCheckpoint
from rlstash.errors import UNREADABLE, CheckpointNotFound, CorruptCheckpoint
from rlstash.sources import ForeignCheckpoint, Source
from rlstash.storage import locate, locate_file
from rlstash.store import pins
from rlstash.store.format import Id, whole_number
from rlstash.store.history import CONTROL, File, History, file, key

_START: Id = (0, 0)  # before every checkpoint. Step n of another tool's folder counts as (0, n + 1).
_FOREIGN_POLL_SECONDS = 0.2  # other tools write in place, which changes nothing in the folder
_MAX_SCORING = 256


class Follower:
    """The iterator that `follow` returns. It is also a context manager."""

    def __init__(self, location: Source, name: str | None, after: int | None, timeout: float | None) -> None:
        if name is not None and (not isinstance(name, str) or not name):
            raise (ValueError if name == "" else TypeError)(f"A follower's name is a non-empty str, not {name!r}.")
        if timeout is not None and not (isinstance(timeout, Real) and timeout >= 0):
            raise ValueError(f"timeout must be None or a number of seconds, not {timeout!r}.")
        self._after = -1 if after is None else whole_number("after", after, least=-1)
        self._storage = locate(sources.location_of(location))
        split = sources._split(self._storage.url)
        if split and re.fullmatch("best|[0-9]+", split[1]):  # else it would wait for ever for a run of that name
            raise ValueError(f"A follower takes a whole run, {split[0]!r}. To start later, pass after=STEP.")
        self._name, self._timeout = name, math.inf if timeout is None else timeout
        self._watch, self._native = self._storage.watch(""), False
        self._look_for_run()
        self._history = History(self._storage)
        self._taken = self._finished_with = _START
        self._ended = False
        self._lease = pins.Lease(self._storage, name)
        self._close = weakref.finalize(self, self._lease.close)
        if name is not None:
            cursors = [each for each in self._history.files["cursor"] if each.fields[0] == key(name)]
            if cursors:
                self._taken = cursors[-1].id
            elif self._history.lineage:  # what was collected before a name's first start is no gap
                epoch, sequence = self._history.lineage[0].id
                self._taken = epoch, sequence - 1
            self._lease.adopt(cursors)
            self._lease.move(self._taken)
            self._finished_with = self._taken

    def poll(self) -> Checkpoint | None:
        """Return the next checkpoint, or None if there is none yet. It does not wait."""
        self._finish_with(self._taken)
        return self._take()

    def close(self) -> None:
        """Let go of what is held. A named follower starts again with the checkpoint that it was last given."""
        self._close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Checkpoint:
        deadline = time.monotonic() + self._timeout
        while (checkpoint := self.poll()) is None:
            if self._ended or (left := deadline - time.monotonic()) <= 0:
                if self._name is None:
                    self._lease.release()
                raise StopIteration
            self._wait(left)
        return checkpoint

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __rlstash_reference__(self) -> str:
        return self._storage.url

    def _wait(self, seconds: float) -> None:
        self._watch(seconds if self._native else min(seconds, _FOREIGN_POLL_SECONDS))

    def _finish_with(self, id: Id) -> None:
        if self._name is not None and id > self._finished_with:
            self._lease.move(id)
            self._finished_with = id

    def _look_for_run(self) -> bool:
        if not self._native and sources.run_at(self._storage.url):
            self._watch, self._native = self._storage.watch(CONTROL), True
        return self._native

    def _take(self) -> Checkpoint | None:
        if not self._close.alive:
            raise ValueError("This follower is closed.")
        try:
            checkpoint = self._take_native() if self._look_for_run() else self._take_foreign()
        finally:
            if self._name is None:  # only now: the one that looked newest may have turned out to be set aside
                self._lease.keep_only(self._taken)
        if checkpoint is not None:
            vars(checkpoint)["_follower"] = self  # the hold lasts while either is in use
        return checkpoint

    def _take_native(self) -> Checkpoint | None:
        doubted: set[tuple[str, object]] = set()

        def doubt(what: str, about: object) -> bool:
            """A listing may miss files, so some things have to show twice. Say whether this is the first time."""
            if (what, about) in doubted:
                return False
            doubted.add((what, about))
            if not self._ended:  # else each poll of a finished run would write
                self._lease.move()  # after a write, NFS does not repeat its cached listing
            return True

        while True:
            history = self._history = self._history.again()
            new = [each for each in history.current if each.id > self._taken and each.number > self._after]
            if not new:
                if history.finished and doubt("end", history.epoch):
                    continue
                self._ended = history.finished
                return None
            manifest, self._ended = new[-1] if self._name is None else new[0], False
            if self._name is None:
                self._lease.move(manifest.id)
            successor = file((history.epoch + 1, 0), "claim")  # its base may have set this manifest aside
            if pins.exists(self._storage, successor.name) and doubt("takeover", manifest):
                continue
            gap = self._name is not None and self._has_gap(history, manifest)
            if gap and doubt("gap", manifest):
                continue
            # A cursor was there before this listing; a hold was not.
            safe = self._name is not None and not history.pinned("doom", manifest.id)
            safe = safe and pins.exists(self._storage, manifest.name)  # a listing can miss the marker, and not this
            if safe or ("doom", manifest) in doubted or pins.survives(history, manifest, patience=0.5):
                if gap:
                    self._warn_of_gap(manifest.number)
                self._taken = manifest.id
                return RunCheckpoint(self._storage, manifest, history)
            doubted.add(("doom", manifest))  # if it is still the one after that, the marker is a killed collector's

    def _has_gap(self, history: History, manifest: File) -> bool:
        passed = [each for each in history.lineage if self._taken < each.id <= manifest.id]
        wanted = [each for each in passed if each.number > self._after + 1]
        previous = [head.previous for each in wanted if (head := history.sound_head(each)) and head.previous]
        return any(id > self._taken and id not in history.manifests for id in previous)

    def _warn_of_gap(self, step: int) -> None:
        warnings.warn(
            f"The follower {self._name!r} has missed checkpoints of {self._storage.url!r} before step {step}: they "
            "are gone, or were never whole. Keep(unscored=...) protects them while a follower is away.",
            stacklevel=4,
        )

    def _take_foreign(self) -> Checkpoint | None:
        from rlstash import foreign

        storage, name = locate_file(self._storage.url)
        listed = foreign.steps(storage, name) or ()
        steps = [step for step in listed if (0, step + 1) > self._taken and step > self._after]
        for step in steps if self._name is not None else reversed(steps):
            checkpoint = ForeignCheckpoint(storage, name, step)
            try:
                checkpoint._outline()
            except UNREADABLE:
                continue  # it is still being written, or never will be
            if self._name is not None and step != steps[0]:
                self._warn_of_gap(step)
            self._taken = 0, step + 1
            return checkpoint
        return None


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
    """
    return Follower(location, name, after, timeout)


def evaluate(
    location: Source,
    score: Callable[[Checkpoint], Mapping[str, Any]],
    *,
    name: str = "eval",
    executor: futures.Executor | None = None,
    timeout: float | None = None,
) -> None:
    """Record `score(checkpoint)`, a dict of numbers, on every checkpoint of a run, as the named follower `name`.

    It returns when the run is finished and scored, or nothing has come for `timeout` seconds. With an `executor`,
    checkpoints are scored in parallel. An error in `score` is raised, and the next start retries that checkpoint.
    """
    if not callable(score) or name is None:
        raise TypeError("evaluate needs a function from a Checkpoint to a dict of numbers, and a name.")
    if executor is not None and not hasattr(executor, "submit"):
        raise TypeError(f"executor must be one of concurrent.futures, such as ThreadPoolExecutor(4), not {executor!r}.")
    with follow(location, name=name, timeout=timeout) as follower:
        if executor is None:
            for checkpoint in follower:
                _record(checkpoint, partial(score, checkpoint))
        else:
            _evaluate_in_parallel(follower, score, executor)


def _evaluate_in_parallel(
    follower: Follower, score: Callable[[Checkpoint], Mapping[str, Any]], executor: futures.Executor
) -> None:
    running: dict[futures.Future[Mapping[str, Any]], Checkpoint] = {}
    order: deque[tuple[Id, futures.Future[Mapping[str, Any]]]] = deque()
    try:
        while True:
            room = len(running) < _MAX_SCORING
            checkpoint = (follower._take() if room else None) if running else next(follower, None)
            if checkpoint is not None:
                future = executor.submit(score, checkpoint)
                running[future] = checkpoint
                order.append((follower._taken, future))
            elif not running:
                return
            done, _ = futures.wait(running, 0 if checkpoint else 0.2, futures.FIRST_COMPLETED)
            for future in sorted(done, key=lambda each: each.exception() is not None):  # keep the good ones
                _record(running.pop(future), future.result)
            while order and order[0][1] not in running:  # the cursor passes only what is recorded
                follower._finish_with(order.popleft()[0])
    finally:
        for future in running:
            future.cancel()


def _record(checkpoint: Checkpoint, scores: Callable[[], Mapping[str, Any]]) -> None:
    try:
        checkpoint.record(scores())
    except (CheckpointNotFound, CorruptCheckpoint) as error:
        if not re.match(re.escape(checkpoint._where) + r"\D", str(error)):  # it is about some other checkpoint
            raise
        warnings.warn(f"Step {checkpoint.step} cannot be scored. {error}", stacklevel=3)
