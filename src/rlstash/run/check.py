"""`check_resume`: does a training function resume exactly, and if not, why not?"""

import fnmatch
import itertools
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlstash import sources, tree
from rlstash.checkpoint import Checkpoint, reader_of
from rlstash.compare import differences
from rlstash.errors import InexactWarning, StateMismatch, warn
from rlstash.run import leftovers
from rlstash.run.run import Run, State, WarmStart
from rlstash.tree.packed import pack, unpack

_INTERRUPTIONS = 4
# What Gymnasium's episode statistics and SB3's monitors time.
_STOPWATCH = re.compile(r"(^|/)(episode_start_times?|time_queue|(episode|ep_info_buffer/\d+)/t)(/|$)")
# Vector envs seed their spaces from entropy, even those that nobody samples. A draw that matters shows elsewhere.
_SPACE_GENERATOR = re.compile(r"space/(.*/)?_np_random/")
_CLOCKS = (time.time, time.monotonic, time.perf_counter)


class _Difference(NamedTuple):
    step: int
    text: str


class _Trial(Run):
    """A run that can look at its caller's variables, around the resume and at the saves of chosen steps."""

    def __init__(self, location: Path, watched: Iterable[int], after_resume: Callable[[], None]) -> None:
        super().__init__(location)
        self._watched, self._after_resume = set(watched), after_resume
        self._seen: dict[int | str, leftovers.Variables] = {}
        self._resumed = False

    def resume(self, state: State, *, warm_start: WarmStart = None) -> tuple[State, int]:
        if watching := self._watched and not self._resumed:
            self._seen["new"] = leftovers.variables(state, _Check.call.__code__)
        state, start = super().resume(state, warm_start=warm_start)
        if watching:
            self._seen["resumed"] = leftovers.variables(state, _Check.call.__code__)
            self._after_resume()
        self._resumed = True
        return state, start

    def _save(self, step: int, state: Any, metrics: Mapping[str, Any] | None = None, *, last: bool = False) -> None:
        super()._save(step, state, metrics, last=last)
        if step in self._watched:
            self._seen[int(step)] = leftovers.variables(state, _Check.call.__code__)


def check_resume(train: Callable[[Run], Any], *, ignore: Iterable[str] = ()) -> None:
    """Raise `StateMismatch` unless `train(run)` goes on from a checkpoint exactly as if it had never stopped.

    `train` runs unbroken twice, and then from up to four of its checkpoints, in temporary folders. It must build and
    seed everything itself, as a new process would, and save at least twice. Give it a small budget.

    Args:
        train: a function that uses `run.steps`, `run.resume` with `run.save`, or `rlstash.sb3.Resume(run)`.
        ignore: globs of paths in the state that may differ, such as durations.
    """
    if not callable(train):
        raise TypeError(f"check_resume takes a function train(run), not {train!r}.")
    generators = pack(tree.global_rng())
    try:
        with tempfile.TemporaryDirectory(prefix="rlstash-check-") as folder:
            _Check(train, Path(folder), [ignore] if isinstance(ignore, str) else list(ignore)).run()
    finally:
        unpack(generators, tree.global_rng())


class _Check:
    def __init__(self, train: Callable[[Run], Any], folder: Path, ignore: list[str]) -> None:
        self.train, self.folder, self.ignore = train, folder, ignore
        self.seeds = itertools.count(2_718_281_828)
        self.began = [clock() for clock in _CLOCKS]

    def run(self) -> None:
        if not self.call("unbroken")._resumed:
            raise ValueError("train(run) never resumes the run that it is given. Use run.steps or run.resume on it.")
        unbroken = self.saved("unbroken")
        if len(unbroken) < 2:
            raise ValueError(
                f"train(run) saved {len(unbroken)} checkpoint(s), so there is nowhere to interrupt it. Make it save "
                "before its end too, with a smaller `every`."
            )
        self.call("again")
        again = self.saved("again")
        if found := self.compare(unbroken, again):
            raise StateMismatch(
                f"train(run) is not deterministic: two unbroken runs differ first at step {found.step}, {found.text}. "
                "Seed everything inside train, the env and its action space too, and keep nothing from call to call. "
                "If that path only measures time, pass it in ignore=."
            )
        # Each resume follows a whole run, so whatever lingers in this process is not what the checkpoint needs.
        steady, start = _metric_changes(unbroken, again), -1
        for turn in range(_INTERRUPTIONS):
            steps = sorted(self.saved("again"))[:-1]
            if steps and (step := steps[round(turn * (len(steps) - 1) / (_INTERRUPTIONS - 1))]) > start:
                start = step
                self.call("again", start)
                resumed = self.saved("again")
                if found := self.compare(unbroken, resumed, start):
                    raise StateMismatch(
                        f"Resumed from step {start}, train(run) differs from an unbroken run first at step "
                        f"{found.step}, {found.text}. {self.explain(start, found.step, unbroken, resumed)}"
                    )
                if changed := _metric_changes(unbroken, resumed) - steady:
                    steady |= changed
                    warn(
                        f"Resumed from step {start}, the state is exact but the metrics {sorted(changed)} are not. "
                        "What they are summed from may be missing from the state.",
                        InexactWarning,
                    )

    def call(self, name: str, start: int | None = None, watched: Iterable[int] = ()) -> _Trial:
        """Run `train` as a new process would: on the checkpoints up to `start`, with unknown global generators."""
        if start is not None:
            with Run(self.folder / name) as run:
                run.rewind(start)
        self.scramble()
        with _Trial(self.folder / name, watched, self.scramble if start is not None else lambda: None) as trial:
            self.train(trial)
        return trial

    def scramble(self) -> None:
        seed = next(self.seeds)
        random.seed(seed)
        np.random.seed(seed)
        if "torch" in sys.modules:
            sys.modules["torch"].manual_seed(seed)

    def saved(self, name: str) -> dict[int, Checkpoint]:
        return {each.step or 0: each for each in sources.checkpoints(self.folder / name)}

    def compare(self, one: dict[int, Checkpoint], other: dict[int, Checkpoint], after: int = -1) -> _Difference | None:
        """Steps that only one run saved do not count, since `every_seconds` picks them by chance; but the last does."""
        for step in sorted(step for step in one if step in other and step > after):
            if found := list(itertools.islice(self.differences(one[step].load(), other[step].load()), 4)):
                (path, ours, theirs), others = found[0], ", ".join(repr(each[0]) for each in found[1:])
                return _Difference(step, f"in {path!r}: {_values(ours, theirs)}" + (others and f" (also in {others})"))
        ends = max(one), max(other, default=-1)
        return None if ends[0] == ends[1] else _Difference(min(ends), "where one ends: at step {} or {}".format(*ends))

    def differences(self, one: Any, other: Any) -> Iterator[tuple[str, Any, Any]]:
        for path, ours, theirs in differences(one, other):
            ignored = any(fnmatch.fnmatchcase(f"{path}/", f"{glob}/*") for glob in self.ignore)
            noise = _STOPWATCH.search(path) or _SPACE_GENERATOR.search(path) or self.are_clock_readings(ours, theirs)
            if not (ignored or noise):
                yield path, ours, theirs

    def are_clock_readings(self, *values: Any) -> bool:
        spans = [(began, clock()) for began, clock in zip(self.began, _CLOCKS, strict=True)]
        return any(all(isinstance(x, float) and began <= x <= now for x in values) for began, now in spans)

    def explain(self, start: int, step: int, unbroken: dict[int, Checkpoint], resumed: dict[int, Checkpoint]) -> str:
        """Run both ways once more, this time watching the variables."""
        whole = self.call("watched", watched=(start, step))._seen
        if start not in whole or step not in whole or step not in unbroken or step not in resumed:
            return leftovers.UNKNOWN
        broken = self.call("watched", start, watched=(step,))._seen
        # That run's global generators were scrambled after the resume, so only seeding can have made them agree.
        ours, theirs, scrambled = (_generators(each.get(step)) for each in (unbroken, resumed, self.saved("watched")))
        if reseeded := [name for name in ours if ours[name] != theirs.get(name) == scrambled.get(name)]:
            return (
                f"The cause is the global generator of {' and '.join(reseeded)}, which is seeded after the resume has "
                "restored it. Seed it before run.resume or run.steps."
            )
        return leftovers.explain(whole, broken, start, step)


def _generators(checkpoint: Checkpoint | None) -> dict[str, Any]:
    stored = reader_of(checkpoint).stored if checkpoint else None
    return tree.load(*stored.tree("rng")) if stored else {}


def _metric_changes(one: dict[int, Checkpoint], other: dict[int, Checkpoint]) -> set[str]:
    if one.keys() != other.keys():  # then the means are over different stretches
        return {name for each in one.values() for name in each.metrics}
    return {name for step in one for name, _, _ in differences(one[step].metrics, other[step].metrics)}


def _values(ours: Any, theirs: Any) -> str:
    if isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray):
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return f"{ours.dtype} {ours.shape} against {theirs.dtype} {theirs.shape}"
        index = tuple(map(int, np.unravel_index(np.argmax(ours != theirs), ours.shape)))
        return f"{ours[index]} against {theirs[index]} at {list(index)}"
    return f"{ours!r:.60} against {theirs!r:.60}"
