"""For the checks: where the checkpoints of two runs first differ, apart from clocks and the like."""

import fnmatch
import glob
import itertools
import re
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from rlstash.checkpoint import Checkpoint, of_each_rank
from rlstash.compare import differences
from rlstash.run.start import holds_present_time
from rlstash.text import named_ranks, quoted

CheckpointsByStep = dict[int, Checkpoint]

# What Gymnasium's episode statistics and SB3's monitors time.
_STOPWATCH = re.compile(r"(^|/)(episode_start_times?|time_queue|(episode|ep_info_buffer/\d+)/t)(/|$)")
# Vector envs seed their spaces from entropy, even those that nobody samples. A draw that matters shows elsewhere.
_SPACE_GENERATOR = re.compile(r"space/(.*/)?_np_random/")
_TIMING_WORDS = {"sps", "fps", "t0", "elapsed", "throughput", "wall", "walltime", "wallclock", "runtime"}
# A simulation has times too, such as `survival_time`. So these count only alone, or beside the name of a piece of work.
_TIME_WORDS = {"time", "timer", "timing", "duration", "second", "sec", "clock"}
_WORK_WORDS = {
    *("step", "iter", "iteration", "epoch", "batch", "loop", "run", "update", "train", "training", "learn", "eval"),
    *("rollout", "collect", "collection", "sample", "inference", "forward", "backward", "compile", "save", "log"),
    *("cpu", "gpu", "total", "mean", "avg", "last", "start", "end", "per", "frame", "eta", "ms", "s"),
    *("tot", "test", "algorithm", "env", "stepping"),
}
_RATES = ({"collect", "speed"}, {"update", "speed"})  # other speeds are a robot's
_CLOCKS = (time.time, time.monotonic, time.perf_counter)
_PATHS_SHOWN = 4
_PATHS_COUNTED = 1000


class Difference(NamedTuple):
    step: int
    text: str


class Comparison:
    """Compares runs that begin after it is made. `ignore` has globs of the paths that may differ.

    `load` reads a checkpoint's state.

    Attributes:
        clock_paths: the paths that have differed, and were taken for clock readings or timings.
    """

    def __init__(self, ignore: list[str], load: Callable[[Checkpoint], Any] = Checkpoint.load) -> None:
        self.clock_paths: set[str] = set()
        self._ignore = list(ignore)
        self._load = load
        self._began = {clock: clock() for clock in _CLOCKS}

    def first_difference(self, one: CheckpointsByStep, other: CheckpointsByStep, after: int = -1) -> Difference | None:
        """Steps that only one run saved do not count, since `every_seconds` picks them by chance; but the last does."""
        return self.first_in_common(one, other, after) or different_ends(one, other)

    def first_in_common(
        self, one: CheckpointsByStep, other: CheckpointsByStep, after: int = -1, *, finds_timings: bool = False
    ) -> Difference | None:
        """With `finds_timings`, for two unbroken runs, numbers that differ under a name such as `sps` never count."""
        for step in sorted(one.keys() & other.keys()):
            if step > after and (text := self._describe_ranks(one[step], other[step], finds_timings)):
                return Difference(step, text)
        return None

    def metric_differences(self, one: CheckpointsByStep, other: CheckpointsByStep) -> Iterator[tuple[int, str, str]]:
        """Yield the step, the name and a text for each, apart from timings. A glob names one as `metrics/NAME`."""
        for step in sorted(one.keys() & other.keys()):
            ours, theirs = one[step].metrics, other[step].metrics
            for name in sorted(ours.keys() & theirs.keys()):
                found = list(self._differences({"metrics": {name: ours[name]}}, {"metrics": {name: theirs[name]}}))
                if found and not _is_named_as_timing(name):
                    yield step, name, _describe(found)

    def _describe_ranks(self, one: Checkpoint, other: Checkpoint, finds_timings: bool) -> str:
        """Return "" if all agree. A rank's slip spreads to what all share, so those that differ most are named."""
        our_ranks, their_ranks = of_each_rank(one), of_each_rank(other)
        if len(our_ranks) != len(their_ranks):
            return f"which has {len(our_ranks)} rank(s) against {len(their_ranks)}"
        texts, counts = [], []
        for pair in zip(our_ranks, their_ranks, strict=True):
            ours, theirs = map(self._load, pair)
            if finds_timings:
                self._ignore_timings(ours, theirs)
            found = list(itertools.islice(self._differences(ours, theirs), _PATHS_COUNTED))
            texts.append(_describe(found))
            counts.append(len(found))
        text = texts[counts.index(max(counts))]
        if not text or len(texts) == 1:
            return text
        return f"on {named_ranks([rank for rank, each in enumerate(texts) if each == text])}, {text}"

    def _ignore_timings(self, one: Any, other: Any) -> None:
        for path, ours, theirs in self._differences(one, other):
            if _is_named_as_timing(_of_any_item(path)) and _is_numeric(ours) and _is_numeric(theirs):
                self.clock_paths.add(_of_any_item(path))
                self._ignore.append(_of_any_item(glob.escape(path)))

    def _differences(self, one: Any, other: Any) -> Iterator[tuple[str, Any, Any]]:
        for path, ours, theirs in differences(one, other):
            if self._may_differ(path):
                continue
            if self._are_clock_readings(ours, theirs):
                self.clock_paths.add(_of_any_item(path))
            else:
                yield path, ours, theirs

    def _may_differ(self, path: str) -> bool:
        if _STOPWATCH.search(path) or _SPACE_GENERATOR.search(path):
            return True
        return any(fnmatch.fnmatchcase(f"{path}/", f"{pattern}/*") for pattern in self._ignore)

    def _are_clock_readings(self, *values: Any) -> bool:
        started = self._began[time.time]
        if all(isinstance(value, datetime) for value in values):
            return all(datetime.fromtimestamp(started, each.tzinfo) <= each <= each.now(each.tzinfo) for each in values)
        if all(isinstance(value, str | PurePath) for value in values):  # such as the name of a log folder
            return all(holds_present_time(str(each)) for each in values)
        if all(isinstance(value, int) for value in values):
            return all(int(started) <= each <= time.time() for each in values)
        for clock, began in self._began.items():
            now = clock()
            if all(isinstance(value, float) and began <= value <= now for value in values):
                return True
        return False


def saves_at_other_steps(one: CheckpointsByStep, other: CheckpointsByStep) -> bool:
    """Say whether, before either ends, one has a step that the other lacks. Saving by the clock does that."""
    end = min(max(one, default=-1), max(other, default=-1))
    return any(step < end for step in one.keys() ^ other.keys())


def different_ends(one: CheckpointsByStep, other: CheckpointsByStep) -> Difference | None:
    our_end = max(one, default=-1)
    their_end = max(other, default=-1)
    if our_end == their_end:
        return None
    return Difference(min(our_end, their_end), f"where one ends: at step {our_end} or {their_end}")


def differing_metrics(one: CheckpointsByStep, other: CheckpointsByStep) -> set[str]:
    if one.keys() != other.keys():  # then the means are over different stretches
        return {name for checkpoint in one.values() for name in checkpoint.metrics}
    return {name for step in one for name, _, _ in differences(one[step].metrics, other[step].metrics)}


def _of_any_item(path: str) -> str:
    """Return a glob that fits the same place in the other items of a list, too: they will hold times as well."""
    return re.sub(r"(?<=/)\d+(?=/)", "*", re.sub(r"(/\d+)+$", "", path))


def _is_named_as_timing(path: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", path.rpartition("/")[2]).lower()
    words = set(re.findall(r"t0|[a-z]+", name))
    singular = {word if word in _WORK_WORDS else word.removesuffix("s") for word in words}
    if words & _TIMING_WORDS or words in _RATES:
        return True
    return bool(singular & _TIME_WORDS) and singular <= _TIME_WORDS | _WORK_WORDS


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "iuf"
    return isinstance(value, int | float)


def _describe(found: list[tuple[str, Any, Any]]) -> str:
    if not found:
        return ""
    path, ours, theirs = found[0]
    text = f"in {path!r}: {_both_values(ours, theirs)}"
    other_paths = [path for path, _, _ in found[1:_PATHS_SHOWN]]
    if other_paths:
        text += f" (also in {quoted(other_paths)})"
    return text


def _both_values(ours: Any, theirs: Any) -> str:
    if not (isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray)):
        return f"{ours!r:.60} against {theirs!r:.60}"
    if ours.dtype != theirs.dtype or ours.shape != theirs.shape:
        return f"{ours.dtype} {ours.shape} against {theirs.dtype} {theirs.shape}"
    if not ours.shape:
        return f"{ours} against {theirs}"
    first_unequal = np.argmax(ours != theirs)
    index = tuple(map(int, np.unravel_index(first_unequal, ours.shape)))
    return f"{ours[index]} against {theirs[index]} at {list(index)}"
