"""`check_resume`: does a training function resume exactly, and if not, why not?"""

import itertools
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from rlstash import sources, tree
from rlstash.checkpoint import Checkpoint, reader_of
from rlstash.errors import InexactWarning, StateMismatch, warn
from rlstash.ranks import job
from rlstash.run import missing_variables
from rlstash.run.comparison import CheckpointsByStep, Comparison, differing_metrics
from rlstash.run.observed import UNUSUAL_SEED, ObservedManager, scramble_generators
from rlstash.run.run import Run
from rlstash.storage import Folder
from rlstash.store import mark
from rlstash.tree.packed import pack, unpack

_INTERRUPTIONS = 4
_WHOLE_JOB = "put `rlstash check --` before the command that starts the job"


def check_resume(train: Callable[[Run], Any], *, ignore: Iterable[str] = ()) -> None:
    """Raise `StateMismatch` unless `train(run)` goes on from a checkpoint exactly as if it had never stopped.

    `train` runs unbroken twice, and then from up to four of its checkpoints, in temporary folders. It must build and
    seed everything itself, as a new process would, and save at least twice. Give it a small budget. In a job of several
    ranks, each checks its own state.

    Args:
        train: a function that uses `run.loop`, `run.steps`, `run.resume` with `run.save`, or `sb3.Resume(run)`.
        ignore: globs of paths in the state that may differ, such as durations.

    Example:
        rlstash.check_resume(lambda run: train(run, total_steps=500), ignore=["log/seconds"])
    """
    if not callable(train):
        raise TypeError(f"check_resume takes a function train(run), not {train!r}.")
    globs = [ignore] if isinstance(ignore, str) else list(ignore)
    generators = pack(tree.global_rng())
    try:
        with tempfile.TemporaryDirectory(prefix="rlstash-check-") as folder:
            _Check(train, Path(folder), globs).run()
    finally:
        unpack(generators, tree.global_rng())


class _Trial(Run):
    """The run that `train` is given."""

    def __init__(self, location: Path, watched: Iterable[int], after_resume: Callable[[], None] | None) -> None:
        storage = Folder(str(location))
        mark(storage, "run")
        self.observed = ObservedManager(storage)
        self.observed.watch(watched, outermost=_Check.call.__code__, after_resume=after_resume)
        self.observed.names_variables = False  # the check's own error names them
        self._manager = self.observed


class _Check:
    """Calls `train` on three runs: "unbroken" is the reference, "again" is interrupted, and "watched" explains."""

    def __init__(self, train: Callable[[Run], Any], folder: Path, ignore: list[str]) -> None:
        self._train = train
        self._folder = folder
        self._comparison = Comparison(ignore)
        self._seeds = itertools.count(UNUSUAL_SEED)

    def run(self) -> None:
        unbroken = self._run_unbroken()
        again = self._check_deterministic(unbroken)
        excused_metrics = differing_metrics(unbroken, again)
        # Each resume follows a whole run, so whatever lingers in this process is not what the checkpoint needs.
        previous_start = -1
        for turn in range(_INTERRUPTIONS):
            start = self._interruption(turn)
            if start is None or start <= previous_start:
                continue
            previous_start = start
            resumed = self._check_resume_from(start, unbroken)
            if resumed.keys() != unbroken.keys():  # the clock chose other steps, so the means are over other stretches
                continue
            changed = differing_metrics(unbroken, resumed) - excused_metrics
            if changed:
                excused_metrics |= changed  # one warning for each is enough
                warn(
                    f"Resumed from step {start}, the state is exact but the metrics {sorted(changed)} are not. "
                    "What they are summed from may be missing from the state.",
                    InexactWarning,
                )

    def call(self, name: str, start: int | None = None, watched: Iterable[int] = ()) -> ObservedManager:
        """Run `train` as a new process would: on the checkpoints up to `start`, with unknown global generators."""
        after_resume = None
        if start is not None:
            with Run(self._folder / name, ranks=False) as run:
                run.rewind(start)
            after_resume = self._scramble_generators
        self._scramble_generators()
        with _Trial(self._folder / name, watched, after_resume) as trial:
            self._train(trial)
        return trial.observed

    def _run_unbroken(self) -> CheckpointsByStep:
        if not self.call("unbroken").has_resumed:
            raise ValueError("train(run) never resumes the run that it is given. Use run.steps or run.resume on it.")
        unbroken = self._saved("unbroken")
        if len(unbroken) < 2:
            raise ValueError(
                f"train(run) saved {len(unbroken)} checkpoint(s), so there is nowhere to interrupt it. Make it save "
                "before its end too, with a smaller `every`."
            )
        if job.size() > 1 and any(map(_has_shards, unbroken.values())):
            raise ValueError(
                "check_resume checks one process, and this state has arrays that lie on several. To check all ranks, "
                f"{_WHOLE_JOB}."
            )
        return unbroken

    def _check_deterministic(self, unbroken: CheckpointsByStep) -> CheckpointsByStep:
        self.call("again")
        again = self._saved("again")
        found = self._comparison.first_difference(unbroken, again)
        if found is not None:
            raise StateMismatch(
                f"train(run) is not deterministic: two unbroken runs differ first at step {found.step}, {found.text}. "
                "Seed everything inside train, the env and its action space too, and keep nothing from call to call. "
                "Make buffers with `zeros`, not `empty`. If that path only measures time, pass it in ignore=."
            )
        return again

    def _interruption(self, turn: int) -> int | None:
        """Return the step to resume from. The turns spread evenly from the first checkpoint to the last but one."""
        steps = sorted(self._saved("again"))[:-1]
        if not steps:
            return None
        return steps[round(turn * (len(steps) - 1) / (_INTERRUPTIONS - 1))]

    def _check_resume_from(self, start: int, unbroken: CheckpointsByStep) -> CheckpointsByStep:
        self.call("again", start)
        resumed = self._saved("again")
        found = self._comparison.first_difference(unbroken, resumed, after=start)
        if found is not None:
            raise StateMismatch(
                f"Resumed from step {start}, train(run) differs from an unbroken run first at step "
                f"{found.step}, {found.text}. {self._explain(start, found.step, unbroken, resumed)}"
            )
        return resumed

    def _explain(self, start: int, step: int, unbroken: CheckpointsByStep, resumed: CheckpointsByStep) -> str:
        """Run both ways once more, this time watching the variables."""
        if job.size() > 1:  # one rank's further calls would meet the others' collectives out of turn
            return f"To find the cause, {_WHOLE_JOB}."
        seen_unbroken = self.call("watched", watched=(start, step)).observations
        saved_by_all = step in unbroken and step in resumed and step in seen_unbroken.at_step
        if not saved_by_all or start not in seen_unbroken.at_step:
            return missing_variables.UNKNOWN
        seen_resumed = self.call("watched", start, watched=(step,)).observations
        scrambled = self._saved("watched").get(step)
        reseeding = missing_variables.explain_reseeding(unbroken[step], resumed[step], scrambled)
        return reseeding or missing_variables.explain(seen_unbroken, seen_resumed, start, step)

    def _scramble_generators(self) -> None:
        scramble_generators(next(self._seeds))

    def _saved(self, name: str) -> CheckpointsByStep:
        return {checkpoint.step or 0: checkpoint for checkpoint in sources.checkpoints(self._folder / name)}


def _has_shards(checkpoint: Checkpoint) -> bool:
    stored = reader_of(checkpoint).stored
    return stored is not None and tree.has_shards(stored.body.trees["state"].structure)
