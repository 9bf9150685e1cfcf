"""`Run`: the writing side."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

from rlstash import sources, tree
from rlstash.arguments import real_numbers, whole_number
from rlstash.errors import (
    CheckpointNotFound,
    CorruptCheckpoint,
    DamageWarning,
    InexactWarning,
    WriterConflict,
    about,
    warn,
)
from rlstash.readers import Reader, RunReader
from rlstash.run import context
from rlstash.run.loop import ForgottenEntries, Schedule, adopt, check_mutable, check_started
from rlstash.run.signals import Signals
from rlstash.sources import Source
from rlstash.storage import locate
from rlstash.store import mark
from rlstash.store.keep import Keep
from rlstash.store.stored import StoredCheckpoint
from rlstash.store.writer import Notes, Writer, join_all
from rlstash.threads import at_exit, flushers
from rlstash.tree.nodes import no_gc

State = TypeVar("State")
WarmStart = Source | Callable[[Any], Any] | None


class Run:
    """The checkpoints of one training run.

    It becomes the run's one writer at its first `resume`, `steps`, `save`, `rewind` or `finish`.

    Args:
        location: a folder, or an `s3://`, `gs://` or `az://` URL. It is made if need be.
        keep: which checkpoints stay. None keeps all.
        config: a mapping, Namespace or dataclass of settings, stored with each checkpoint as it is now.
        global_rng: whether Python's, NumPy's and torch's global generators are saved, and set by a resume.
    """

    def __init__(self, location: Source, *, keep: Keep | None = None, config: Any = None, global_rng: bool = True):
        if keep is not None and not isinstance(keep, Keep):
            raise TypeError(f"keep must be None or a Keep, such as rlstash.Keep(last=3), not {keep!r}.")
        self._storage = locate(sources.location_of(location))
        self._config = None if config is None else context.capture_config(config)
        mark(self._storage, "run")
        self._keep, self._global_rng = keep, global_rng
        self._pid, self._closed, self._lock = os.getpid(), False, threading.RLock()
        self._writer: Writer | None = None
        self._signals = Signals()
        self._polled = False
        self._sums: dict[str, tuple[float, int]] = {}
        self._own_step: int | None = None  # the one that may be saved again
        self._own_metrics: dict[str, float] = {}
        self._parent: str | None = None

    def save(self, step: int, state: Any, *, metrics: Mapping[str, Any] | None = None) -> None:
        """Copy `state`, and commit it in the background. A failure there is raised by the next call."""
        self._save(step, state, metrics)

    def flush(self) -> None:
        """Wait until every save is durable."""
        if self._writer is not None and self._pid == os.getpid():
            with self._lock:
                self._writer.wait()

    def close(self) -> None:
        """Flush, stop being the writer, and let a signal that `stop_requested` held back take its course."""
        if self._pid != os.getpid():
            return
        try:
            self.flush()
        finally:
            if self._writer is not None:
                self._writer.unlock()
            self._writer, self._closed, self._polled = None, True, False
            _holding_signals.discard(self)
            self._release_signals()

    def resume(self, state: State, *, warm_start: WarmStart = None) -> tuple[State, int]:
        """Restore the newest sound checkpoint into `state`. Return the state, and the step to go on from.

        Args:
            state: the tree to fill. Use the one returned: immutable parts are rebuilt.
            warm_start: counts only while the run has no checkpoint. A source is restored whole, and its numbering
                goes on. A function takes the state and returns the one to start from, at step 0.
        """
        if warm_start is not None and not sources.is_source(warm_start) and not callable(warm_start):
            raise TypeError(f"warm_start must be a source or a function of the state, not {warm_start!r}.")
        with self._open_lock():
            writer = self._own_writer()
            history, damage = writer.reload(), []
            self._sums.clear()
            for manifest in reversed(history.lineage):
                checkpoint = StoredCheckpoint(self._storage, manifest, history)
                try:
                    writer.metric_history = checkpoint.metric_history()
                    state = self._restore(RunReader(checkpoint), state)
                except CorruptCheckpoint as error:
                    damage.append(str(error))
                    continue
                if damage:
                    warn(
                        f"Resuming from step {checkpoint.step}: {len(damage)} later checkpoint(s) are damaged, and are "
                        f"set aside. {' '.join(damage[:3])}",
                        DamageWarning,
                    )
                self._warn_of_config(checkpoint)
                writer.start(manifest)
                self._own_step, self._own_metrics, self._parent = checkpoint.step, {}, checkpoint.body.parent
                return state, checkpoint.step + 1
            if damage or history.base.epoch_ends:
                raise CorruptCheckpoint(
                    f"The run {self._storage.url!r} has no sound checkpoint, so it is not started afresh. Restore it "
                    f"from a copy, or use a new location. {' '.join(damage[:3]) or 'Its manifests are missing.'}"
                )
            writer.start()
        return self._start(state, warm_start)

    def steps(
        self,
        state: Any,
        stop: int,
        *,
        every: int | None = None,
        every_seconds: float | None = None,
        warm_start: WarmStart = None,
    ) -> Iterator[int]:
        """Resume `state` in place, then yield the steps that remain below `stop`, saving as they go.

        Only `state` is saved: a loop must write `state.obs = ...`, not `obs = ...`.

        A save follows a step's body when `step % every == 0`, when `every_seconds` have passed, after the last step,
        and after SIGTERM, SIGUSR1 or a first Ctrl-C, which then takes its course. An exception or a `break` saves
        nothing. At the end the run is durable and marked as finished; a larger `stop` reopens it.
        """
        stop, schedule = whole_number("stop", stop), Schedule(every, every_seconds)
        check_mutable(state)
        resumed, start = self.resume(state, warm_start=warm_start)
        adopt(state, resumed)
        return self._steps(state, start, stop, schedule)

    @property
    def stop_requested(self) -> bool:
        """Whether SIGTERM, SIGUSR1 or Ctrl-C has come. From the first read on, they wait for `close`."""
        if not self._polled and not self._closed and self._pid == os.getpid():
            self._polled = True
            self._signals.catch()
            _holding_signals.add(self)
            at_exit(_close_holders)
        return bool(self._signals.pending)

    def record(self, metrics: Mapping[str, Any]) -> None:
        """Note real numbers for the next checkpoint, which stores each key's mean."""
        self._check_open()
        for name, value in real_numbers(metrics).items():
            total, count = self._sums.get(name, (0.0, 0))
            self._sums[name] = total + value, count + 1
        if self._writer is not None:
            self._writer.wait(block=False)

    def rewind(self, step: int) -> None:
        """Make `step` the newest checkpoint, for the next `resume`. Later ones are set aside, not deleted."""
        step = whole_number("step", step)
        with self._open_lock():
            writer = self._own_writer()
            history = writer.reload()
            manifest = next((each for each in history.current if each.number == step), None)
            if manifest is None:
                raise CheckpointNotFound(
                    f"The run {self._storage.url!r} has no step {step} to rewind to. Its steps: {history.steps()}."
                )
            checkpoint = StoredCheckpoint(self._storage, manifest, history)
            self._parent, writer.metric_history = checkpoint.body.parent, checkpoint.metric_history()
            writer.rewind(manifest)
            self._own_step = None
            self._sums.clear()

    def finish(self) -> None:
        """Flush, and tell followers that nothing more comes. A later save or resume reopens the run."""
        with self._open_lock():
            writer = self._own_writer()
            writer.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Run({self._storage.url!r})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process serves as a location, and refuses writes."""
        return {"_storage": self._storage, "_pid": None, "_writer": None, "_polled": True, "_signals": Signals()}

    def __rlstash_source__(self) -> str:
        if self._writer is not None and self._pid == os.getpid():
            self._writer.join()  # so that a reader sees what was just saved
        return self._storage.url

    def __rlstash_reference__(self) -> str:
        return self._storage.url

    def _save(self, step: int, state: Any, metrics: Mapping[str, Any] | None = None, *, last: bool = False) -> None:
        """A `last` save, like a signalled one, trusts no ring hint."""
        self._check_open()
        step, given = whole_number("step", step), {} if metrics is None else real_numbers(metrics)
        with no_gc():
            self._stage(step, state, given, last)

    def _stage(self, step: int, state: Any, given: dict[str, float], last: bool) -> None:
        trees = {"state": tree.capture(state)}  # before anything is claimed, since it may refuse
        if self._global_rng:
            trees["rng"] = tree.capture_global_rng()
        if self._config is not None:
            trees["config"] = self._config
        with self._open_lock():
            writer = self._own_writer()
            writer.wait()
            writer.check_takeover()
            newest = writer.newest.number if writer.newest else -1
            if step < newest or (step == newest and step != self._own_step):
                raise ValueError(
                    f"Cannot save step {step}: the run {self._storage.url!r} is at step {newest}. Go on with "
                    "run.resume(state), go back with run.rewind(step), or start anew in another location."
                )
            means = {name: total / count for name, (total, count) in self._sums.items()}
            notes = Notes(means | given, context.versions(), self._parent)
            writer.save(step, trees, notes, scan=last or bool(self._signals.pending))
            self._own_step, self._own_metrics = step, notes.metrics
            self._sums.clear()

    def _steps(self, state: Any, start: int, stop: int, schedule: Schedule) -> Iterator[int]:
        every, signals, forgotten = schedule.every, self._signals, ForgottenEntries(state)
        schedule.restart()
        signals.catch()
        try:
            for step in range(start, stop):
                yield step
                last = step == stop - 1
                if last or signals.pending or (every and step % every == 0) or schedule.time_is_up():
                    self._save_on_time(step, state, schedule, last)
                    forgotten.check(sys._getframe().f_back)
            self.finish()
        finally:
            if not self._polled and self._pid == os.getpid():
                self._release_signals()

    def _save_on_time(self, step: int, state: Any, schedule: Schedule, last: bool = False) -> None:
        """Save from a loop that catches signals, and then let one that came take its course."""
        signalled = bool(self._signals.pending)
        self._save(step, state, self._own_metrics if step == self._own_step else None, last=last)
        schedule.restart()
        if self._signals.pending:
            if not signalled and not last:  # it came during a save that trusted ring hints
                self._save(step, state, self._own_metrics)
            self.finish() if last else self.flush()
            self._release_signals()
            self._signals.catch()  # the user's own handler let the run go on

    def _release_signals(self) -> None:
        if self._signals.pending:
            if isinstance(error := sys.exception(), Exception):  # the process may end before anyone sees it
                logging.getLogger("rlstash").error("An error came while a signal was held back.", exc_info=error)
            for flush in (join_all, *flushers):
                flush()
        self._signals.release()

    def _restore(self, checkpoint: Reader, state: State) -> State:
        native = checkpoint.stored
        checkpoint.config()  # damage to it should show before the state is touched
        state = checkpoint.restore(state)
        if not native:
            return state
        if self._global_rng and "rng" in native.body.trees:  # last, since restoring an env may draw from them
            with about(native.where):
                tree.restore(*native.tree("rng"), tree.global_rng())
        elif self._global_rng:
            warn(f"{native.where} has no global generators, so they are left as they are.", InexactWarning)
        if changes := context.version_changes(native.body.versions):
            warn(
                f"{native.where} was saved under other conditions, so the run may not go on bit for bit: {changes}.",
                InexactWarning,
            )
        return state

    def _warn_of_config(self, checkpoint: StoredCheckpoint) -> None:
        if self._config is None:
            if "config" in checkpoint.body.trees:
                self._config = context.capture_config(RunReader(checkpoint).config())
        elif changes := context.config_changes(RunReader(checkpoint).config(), self._config):
            warn(
                f"The config differs from that of {checkpoint.where}: {changes}. Stored state beats new arguments: a "
                "learning rate in the optimizer, say, keeps its stored value unless you set it after resuming."
            )

    def _start(self, state: State, warm_start: WarmStart) -> tuple[State, int]:
        if warm_start is None:
            return state, 0
        if callable(warm_start) and not sources.is_source(warm_start):
            started = warm_start(state)
            check_started(state, started)
            return started, 0
        parent = sources.reader(warm_start)
        state = self._restore(parent, state)
        if self._config is not None and parent.stored and parent.config():
            self._warn_of_config(parent.stored)
        self._parent = parent.where.encode(errors="backslashreplace").decode()
        return state, 0 if parent.step is None else parent.step + 1

    def _check_open(self) -> None:
        if self._pid != os.getpid():
            raise WriterConflict(
                f"This Run of {self._storage.url!r} belongs to another process, and only that one may write. "
                "A worker can read it with rlstash.open, or make a Run of its own."
            )
        if self._closed:
            raise ValueError(f"This Run of {self._storage.url!r} is closed. Make a new one to go on.")

    def _open_lock(self) -> AbstractContextManager[bool]:
        self._check_open()  # first, since a forked child may inherit the lock held
        return self._lock

    def _own_writer(self) -> Writer:
        if self._writer is None:
            key = self._pid, self._storage.url
            if (earlier := _writers.get(key)) is not None:
                earlier.join()  # a notebook cell that is run again gets its last save
            self._writer = _writers[key] = Writer(self._storage, self._keep)
        return self._writer


_writers: WeakValueDictionary[tuple[int, str], Writer] = WeakValueDictionary()
_holding_signals: set[Run] = set()


def _close_holders() -> None:
    with ExitStack() as stack:  # one's failure must not stop the others
        for run in list(_holding_signals):
            stack.callback(run.close)
