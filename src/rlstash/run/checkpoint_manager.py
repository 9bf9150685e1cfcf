"""The work behind a `Run`: it joins live objects (`tree`) to a run's writer (`store`)."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakValueDictionary, proxy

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
from rlstash.logs import Caller, LogKeeper
from rlstash.ranks.team import Team
from rlstash.readers import Reader, RunReader
from rlstash.run import dropped, fresh_states, parents, start, versions
from rlstash.run.apart import Apart
from rlstash.run.config import capture_config, warn_of_config_changes
from rlstash.run.signals import Signals
from rlstash.run.teams import new_writer
from rlstash.run.warm_start import State, WarmStart, call_warm_start, check_warm_start, is_function
from rlstash.script import frames
from rlstash.storage import Storage
from rlstash.store.format import PUBLISHED
from rlstash.store.keep import Keep
from rlstash.store.saver import Notes, Saver
from rlstash.store.stored import StoredCheckpoint
from rlstash.text import encodable, first_errors
from rlstash.threads import lazy
from rlstash.tree import joint
from rlstash.tree.fresh import Watched
from rlstash.tree.nodes import no_gc

if TYPE_CHECKING:
    from rlstash.run.joint_stops import JointStops

_Kind = Literal["save", "final", "publish"]

_latest_writers: WeakValueDictionary[tuple[int, int, str], Saver] = WeakValueDictionary()  # by pid, rank and location


class CheckpointManager:
    """Saves and resumes for one `Run`, which documents the methods that they share.

    It is apart from `Run` so that rlstash's own loops and callbacks can use more than the public calls.

    Attributes:
        ranks: the processes that write the run together, which is mostly this one alone.
        writer: None until the first call that writes, and after `close`.
        signals: holds back SIGTERM, SIGUSR1 and Ctrl-C, for an `Autosave` or for `stop_requested`.
        holds_signals_until_close: whether `stop_requested` has been read. If so, a loop's end delivers no signal.
        own_step: the step that it saved or resumed last, which alone may be saved again.
        own_metrics: the metrics that it saved with that step.
        fresh: the state as the script built it, once a resume has seen that. `settings` is the object given as config.
        regrouped_from: how many ranks saved the checkpoint that it restored last, unless it has as many.
        loop_notes: what `Run.loop` stores beside the state, as plain data.
        script_variables: gives the variables that the user's loop uses, by name, whether they are saved or not.
        names_variables: whether `Run.steps` warns of the variables that its loop carries outside the state.
        logs: keeps the script's TensorBoard and SB3 logs in step with the checkpoints.
        logs_folder: if set, the script's logs go under this folder from the resume on, and its real ones stay as is.
    """

    def __init__(
        self,
        storage: Storage,
        *,
        keep: Keep | None = None,
        config: tree.Snapshot | None = None,
        global_rng: bool = True,
        writable: bool = True,
        settings: object = None,
        ranks: Team | None = None,
        apart: Apart | None = None,
    ) -> None:
        self.storage = storage
        self.url = storage.url
        self.ranks = ranks or Team()
        self.writer: Saver | None = None
        self.signals = Signals(self.url)
        self.holds_signals_until_close = False
        self.own_step: int | None = None
        self.own_metrics: dict[str, float] = {}
        self.loop_notes: dict[str, Any] | None = None
        self.script_variables: Callable[[], dict[str, Any]] = dict
        self.names_variables = True
        self.logs_folder: Path | None = None
        self.logs = LogKeeper(storage, proxy(self), self.ranks.rank)  # a cycle would keep a dropped Run's lock
        self.fresh = tree.FreshState(settings)
        self.regrouped_from: int | None = None
        self._apart = apart or Apart(self.url, ranks=False)
        self._settings = settings
        self._keep = keep
        self._drop_names = dropped.NameCheck(keep)
        self._config = config
        self._global_rng = global_rng
        self._pid = os.getpid() if writable else None
        self._closed = False
        self._published_step: int | None = None  # if the last thing that it wrote was a publish
        self._lock = threading.RLock()
        self._recorded: dict[str, tuple[float, int]] = {}  # each metric's sum and count since the last save
        self._own_counts: dict[str, int] = {}  # of how many values each of `own_metrics` is the mean
        self._may_retry_from: int | None = None  # a step whose failure `save` has just raised
        self._parent: str | None = None  # the checkpoint that the run was forked from

    @lazy
    def joint_stops(self) -> "JointStops":
        """Which signals the ranks have agreed on. Only a team of several has them."""
        from rlstash.ranks.joint_team import JointTeam  # here, to keep `import rlstash` quick
        from rlstash.run.joint_stops import JointStops

        assert isinstance(self.ranks, JointTeam)
        return JointStops(self.ranks, self.signals)

    # Saving

    def record(self, metrics: Mapping[str, Any]) -> None:
        self._check_open()
        for name, value in real_numbers(metrics).items():
            total, count = self._recorded.get(name, (0.0, 0))
            self._recorded[name] = total + value, count + 1

    def has_recorded(self, name: str) -> bool:
        """Say whether the next checkpoint has a value for this metric yet."""
        return name in self._recorded

    def save(self, step: int, state: Any, metrics: Mapping[str, Any] | None = None, *, final: bool = False) -> None:
        """A `final` save, like one that follows a signal, trusts no ring hint."""
        self._check_open()
        step = whole_number("step", step)
        with self.ranks.preparing(f"save step {step}"), no_gc():
            given = {} if metrics is None else real_numbers(metrics)
            trees = self._capture(state)  # it may refuse, so it precedes any claim
            self._write(step, trees, given, "final" if final else "save")
        self.logs.warn_of_problems()

    def publish(self, step: int, weights: Any, dtype: Any, metrics: Mapping[str, Any] | None) -> None:
        from rlstash.run import publishing  # here, to keep `import rlstash` quick

        self._check_open()
        step = whole_number("step", step)
        with self.ranks.preparing(f"save step {step}"), no_gc():
            given = {} if metrics is None else real_numbers(metrics)
            if self._is_in_a_loop():
                raise publishing.needs_own_run(self.url)
            with joint.among(self.ranks.members):
                trees = publishing.capture(weights, dtype, self._config)
            if self._published_step is None or step < self._published_step:
                with self._lock_if_open():
                    self.join()
                    publishing.make_room(self._become_writer, self.storage, self.ranks, self._keep, step)
            self._write(step, trees, given, "publish")

    def _is_in_a_loop(self) -> bool:
        """Say whether `loop`, `steps` or a callback is saving to this run."""
        return self.script_variables is not dict and not isinstance(self.script_variables, _CallersVariables)

    def _capture(self, state: Any) -> dict[str, tree.Snapshot]:
        self.fresh.to_drop = self._keep.drop if self._keep else ()
        with joint.among(self.ranks.members):
            trees = {"state": fresh_states.capture_against(state, self.fresh)}
        self._drop_names.before_save(trees["state"], self.loop_notes["unstored"] if self.loop_notes else ())
        if self._global_rng:
            trees["rng"] = tree.capture_global_rng()
        if self._config is not None:
            trees["config"] = self._config
        if self.loop_notes is not None:
            trees["loop"] = tree.capture(self.loop_notes)
        return trees | self.logs.capture(state)

    def _write(self, step: int, trees: dict[str, tree.Snapshot], metrics: dict[str, float], kind: _Kind) -> None:
        with self._lock_if_open():
            writer = self._become_writer()
            try:
                writer.wait()
            except Exception as earlier_failure:  # it may end the program, so this save comes first
                failed_step = self.own_step
                self._stage(writer, step, trees, metrics, kind)
                writer.wait()
                self._may_retry_from = failed_step
                earlier_failure.add_note(f"Step {step} was saved after that.")
                if not self.signals.postpone(earlier_failure):
                    raise
            else:
                self._stage(writer, step, trees, metrics, kind)

    def _stage(
        self, writer: Saver, step: int, trees: dict[str, tree.Snapshot], metrics: dict[str, float], kind: _Kind
    ) -> None:
        writer.check_takeover()
        facts = versions.current() | self._apart.facts()
        if kind == "publish":  # at any step, since a learner goes back to its own last save when it is restarted
            facts[PUBLISHED] = "weights"
        else:
            self._check_order(step, newest=writer.newest.number if writer.newest else -1)
        means = {name: total / count for name, (total, count) in self._recorded.items()}
        counts = {name: count for name, (_, count) in self._recorded.items() if name not in metrics}
        if step == self.own_step and metrics == self.own_metrics:  # a loop saves the step again
            counts |= self._own_counts
        notes = Notes(means | metrics, facts, self._parent, counts=counts)
        trust_hints = kind != "final" and not self.signals.have_come()
        writer.save(step, trees, notes, trust_hints=trust_hints, on_copied=trees.clear)
        self._published_step = step if kind == "publish" else None
        self.own_step = step
        self.own_metrics = notes.metrics
        self._own_counts = counts
        self._may_retry_from = None
        self._recorded.clear()

    def _check_order(self, step: int, newest: int) -> None:
        if self._may_retry_from is not None and step >= self._may_retry_from:
            return
        if step < newest or (step == newest and step != self.own_step):
            raise ValueError(
                f"Cannot save step {step}: the run {self.url!r} is at step {newest}. Go on with "
                "run.resume(state), go back with run.rewind(step), or start anew in another location."
            )

    def flush(self) -> None:
        if self.writer is not None and self.in_own_process():
            with self._lock, self._apart.advising():
                self.writer.wait()

    def join(self) -> None:
        """Wait for the save in flight, and leave its failure to the next call."""
        if self.writer is not None and self.in_own_process():
            self.writer.join()

    def finish(self) -> None:
        with self._lock_if_open():
            self._become_writer().finish()
            self.signals.adopt(self.ranks.end_turns())
            self.signals.is_active = False
            self.logs.stop_listening()

    def release_staging(self) -> None:
        if self.writer is not None:
            self.writer.release_staging()

    # Resuming

    def resume(self, state: State, warm_start: WarmStart) -> tuple[State, int]:
        check_warm_start(warm_start)
        with self._lock_if_open():
            if self.script_variables is dict or isinstance(self.script_variables, _CallersVariables):
                self.script_variables = _CallersVariables()
            self.look_at(state)
        return self.resume_looked_at(state, warm_start, lambda _: state)

    def resume_looked_at(
        self, state: State, warm_start: WarmStart, target_for: Callable[[Reader], State]
    ) -> tuple[State, int]:
        """Resume a state that `look_at` has seen. `target_for` gives what to restore a certain checkpoint into."""
        with self._lock_if_open(), self.ranks.preparing("resume"):
            resumed = self._resume_newest_undamaged(target_for)
            if resumed is None:
                self.logs.resume(state, None)
        self.logs.warn_of_problems()
        if resumed is not None:
            return resumed
        start.warn_if_named_by_time(self.url)
        parents.check_alike(self.ranks, warm_start)
        if sources.is_source(warm_start):
            with parents.opened(self.ranks, warm_start) as parent:
                return self._fork(parent, target_for)
        if is_function(warm_start):
            with self.ranks.together("call the warm_start function"):
                state = call_warm_start(warm_start, state)
        return state, 0

    def note_rings(self, state: object) -> None:
        """Call it when a resume is complete, so that the first save need look only at the rings' new rows."""
        with self._lock_if_open():
            self._become_writer().go_on_with_rings(tree.resumed_rings(state, self.fresh))

    def caller(self) -> Caller:
        """Return what is resuming the run, as its logs need to know it."""
        if isinstance(self.script_variables, _CallersVariables):
            return Caller(self.script_variables.call, uses_all=False)
        return Caller("", uses_all=self.script_variables is not frames.by_name)

    def look_at(self, state: object, watched: Watched | None = None) -> None:
        """Take this for the state that the script would resume into, if it were started again."""
        self.logs.claim(state)
        with no_gc():
            self.fresh = fresh_states.of(state, self.url, self.fresh, self._settings, watched)

    def _resume_newest_undamaged(self, target_for: Callable[[Reader], State]) -> tuple[State, int] | None:
        """Return None if the run has never had a checkpoint."""
        writer = self._become_writer()
        history = writer.reload()
        self._recorded.clear()
        damage: list[str] = []
        for manifest in reversed(history.lineage):
            try:
                with self.ranks.together(f"resume from step {manifest.number}"):
                    checkpoint = parents.own_part(self.ranks, StoredCheckpoint(self.storage, manifest, history))
                    reader = RunReader(checkpoint)
                    with no_gc():  # this decodes the manifest
                        writer.go_on_with_metrics(checkpoint.metric_history())
                    if not checkpoint.head.dropped:
                        reader.config()  # damage to it should show before the state is touched
                        target = target_for(reader)
                if not checkpoint.head.dropped:
                    state = self._restore(reader, target, own_run=True)
            except CorruptCheckpoint as error:
                damage.append(str(error))
                continue
            if checkpoint.head.dropped:
                raise dropped.stop_resume(checkpoint, damage)
            if damage:
                warn(
                    f"Resuming from step {checkpoint.step}: {len(damage)} later checkpoint(s) are damaged, and are "
                    f"set aside. {first_errors(damage)}",
                    DamageWarning,
                )
            self._apart.warn_if_others_are_gone(checkpoint)
            if self._config is None and "config" in checkpoint.body.trees:
                self._config = capture_config(reader.config())
            elif self._config is not None and self.regrouped_from is None:
                warn_of_config_changes(reader, self._config)
            writer.start(manifest, resumed=checkpoint)
            self.own_step = checkpoint.step
            self.own_metrics = {}
            self._parent = checkpoint.body.parent
            self.logs.resume(state, checkpoint)
            return state, checkpoint.step + 1

        if damage:
            raise CorruptCheckpoint(
                f"Every checkpoint of the run {self.url!r} is damaged, so it will not restart from step 0. Restore "
                f"the run from a copy, or use a new location. {first_errors(damage)}"
            )
        writer.start()
        return None

    def _fork(self, parent: Reader, target_for: Callable[[Reader], State]) -> tuple[State, int]:
        with self.ranks.together("look at the warm start"):
            if parent.stored:
                dropped.check_whole(parent.stored, "it cannot be a warm start")
                parent.config()  # damage to it should show before the state is touched
            target = target_for(parent)
        state = self._restore(parent, target, own_run=False)
        if self._config is not None and self.regrouped_from is None and parent.stored and parent.config():
            warn_of_config_changes(parent, self._config)
        self._parent = encodable(parent.where)
        return state, 0 if parent.step is None else parent.step + 1

    def _restore(self, checkpoint: Reader, state: State, own_run: bool) -> State:
        """All ranks call it, and all raise if one does."""
        self.regrouped_from = None
        with joint.among(self.ranks.members), self._restoring(checkpoint, state):
            stored = checkpoint.stored
            # An older checkpoint would not undo all of this one, so damage has to show before any object changes.
            generators = _read_global_rng(stored) if stored is not None and self._global_rng else None
            with tree.after_reading(lambda: self.ranks.meet("read the checkpoint")):
                state = checkpoint.resume(state, self.fresh, own_run)
            if generators is not None:  # last, since restoring an env may draw from them
                with about(checkpoint.where):
                    tree.restore(*generators, tree.global_rng())
            if stored is not None and self.regrouped_from is None:
                versions.warn_of_changes(stored)
        return state

    def _restoring(self, checkpoint: Reader, state: Any) -> AbstractContextManager[None]:
        if not parents.needs_regrouping(checkpoint, self.ranks):
            return self.ranks.together("restore")
        from rlstash.run.regrouping import Regrouping  # here, to keep `import rlstash` quick

        self.regrouped_from = checkpoint.stored.ranks
        targets = {"state": state, "rng": tree.global_rng()} if self._global_rng else {"state": state}
        unbound = state.keys() - self.script_variables().keys() if self.fresh.has_variables else ()
        regrouping = Regrouping(self.ranks, checkpoint)
        regrouping.choose(targets, self.fresh, unbound, self._config)
        return regrouping.restoring()

    def rewind(self, step: int) -> None:
        with self._lock_if_open():
            writer = self._become_writer()
            history = writer.reload()
            with self.ranks.together(f"rewind to step {step}"):
                manifest = next((each for each in history.current if each.number == step), None)
                if manifest is None:
                    raise CheckpointNotFound(
                        f"The run {self.url!r} has no step {step} to rewind to. Its steps: {history.steps()}."
                    )
                checkpoint = StoredCheckpoint(self.storage, manifest, history)
                metric_history = checkpoint.metric_history()
                dropped.check_whole(checkpoint, "the run cannot be rewound to it")
            writer.go_on_with_metrics(metric_history)
            self._parent = checkpoint.body.parent
            writer.rewind(manifest)
            self.own_step = None
            self._recorded.clear()

    # Being the writer

    def in_own_process(self) -> bool:
        """Say whether this is the original, and not a forked or pickled copy."""
        return self._pid == os.getpid()

    def is_open(self) -> bool:
        return not self._closed and self.in_own_process()

    def close(self) -> None:
        """Stop being the writer, and deliver the signals that were held back. The caller flushes first."""
        if self.writer is not None:
            self.writer.release_staging()
            self.writer.unlock()
        self.writer = None
        self.ranks.leave()
        self.fresh = tree.FreshState()  # it holds parts of the state
        self.logs.stop_listening()
        self._closed = True
        self.holds_signals_until_close = False
        self.signals.release()

    def _check_open(self) -> None:
        if self._pid != os.getpid():
            raise WriterConflict(
                f"This Run of {self.url!r} belongs to another process, and only that one may write. "
                "A worker can read it with rlstash.open, or make a Run of its own."
            )
        if self._closed:
            raise ValueError(f"This Run of {self.url!r} is closed. Make a new one to go on.")

    @contextmanager
    def _lock_if_open(self) -> Iterator[None]:
        self._check_open()  # first, since a forked child may inherit the lock held
        with self._lock, self._apart.advising():
            yield

    def _become_writer(self) -> Saver:
        self._apart.warn_once_in_a_job()
        if self.writer is None:
            key = os.getpid(), self.ranks.rank, self.url
            earlier = _latest_writers.get(key)
            if earlier is not None:
                earlier.join()  # a notebook cell that is run again gets its last save
            self.writer = new_writer(self.storage, self._keep, self.ranks)
            _latest_writers[key] = self.writer
        self.signals.activate()
        return self.writer


class _CallersVariables:
    """The `script_variables` of a hand-written loop. Make it in `resume`.

    Nothing tells when such a loop ends, and a notebook may go on to train something else. So it gives none once the
    code that resumed has returned, unless a save is asking.
    """

    def __init__(self) -> None:
        self.call = frames.digest_of_call()
        self._training_code = {code for code, _ in frames.on_the_stack()} | {CheckpointManager.save.__code__}

    def __call__(self) -> dict[str, Any]:
        return frames.by_name() if frames.on_the_stack(self._training_code) else {}


def _read_global_rng(checkpoint: StoredCheckpoint) -> tuple[object, tree.Fill] | None:
    if "rng" not in checkpoint.body.trees:
        warn(f"{checkpoint.where} has no global generators, so they are left as they are.", InexactWarning)
        return None
    return checkpoint.body.trees["rng"].structure, tree.fill_from(checkpoint.blobs_of("rng"))
