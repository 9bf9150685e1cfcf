"""What `rlstash check` does: run a command unbroken twice, then with kills, and compare what its runs saved."""

import os
import signal
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from rlstash.checkpoint import of_each_rank
from rlstash.commands import check_causes, check_kills
from rlstash.commands.check_starts import Stages, Start, Starter
from rlstash.commands.check_states import flat_state, unchanged_parts
from rlstash.commands.process_tree import unwinding_on_signals
from rlstash.errors import InexactWarning
from rlstash.run import comparison, missing_variables
from rlstash.run.check_messages import LoopEnded, LoopStarted, Made, Moment, Plan, Resumed, Saved
from rlstash.run.comparison import Comparison, Difference, different_ends, saves_at_other_steps
from rlstash.run.start import holds_present_time
from rlstash.text import listed, quoted

_CLOSER_SAVES = 16
_IGNORE_ADVICE = "If that path only measures time, pass it with --ignore."
_OTHER_STEPS = (
    "Its starts save at different steps, so there is nothing to compare. If it saves by the clock, make it save by "
    "the step for the check. Otherwise, seed whatever decides when it saves."
)
_SIDE_BY_SIDE = "If it trains in several processes at once, check one at a time."

# The copies of the scratch runs. "live" is the one that the command writes.
_FIRST, _SECOND, _LIVE, _BEFORE_RESUME, _RESUMED, _WATCHED = "first", "second", "live", "killed", "resumed", "watched"


class Verdict(NamedTuple):
    finding: str  # a few words
    sentences: list[str]
    warnings: list[str]  # those that the script got from rlstash
    output: list[str]  # the end of the command's, where that helps

    @property
    def is_exact(self) -> bool:
        return self.finding == "exact"


class _Failure(Exception):
    def __init__(self, finding: str, *sentences: str, output: Sequence[str] = ()) -> None:
        self.finding = finding
        self.sentences = sentences
        self.output = output


def check(command: Sequence[str], steps: int | None, ignore: list[str], stages: Stages) -> Verdict:
    """`steps` is how far each run goes, or None for a few seconds. `ignore` has globs of paths that may differ."""
    if os.name != "posix":
        raise OSError("rlstash check needs process groups and SIGKILL. Here, use rlstash.check_resume.")
    with unwinding_on_signals(), tempfile.TemporaryDirectory(prefix="rlstash-check-") as folder:
        starter = Starter(command, Path(folder).resolve(), stages)
        try:
            finding, sentences, output = "exact", _Check(starter, steps, ignore).run(), []
        except _Failure as failure:
            finding, sentences, output = failure.finding, list(failure.sentences), list(failure.output)
        warnings = [f"{warning.category}: {warning.message}" for warning in starter.warnings]
        real = starter.with_real_names
        return Verdict(finding, list(map(real, sentences)), list(map(real, warnings)), list(map(real, output)))


class _Check:
    def __init__(self, starter: Starter, steps: int | None, ignore: list[str]) -> None:
        self._starter = starter
        self._steps = steps
        self._comparison = Comparison(ignore, load=flat_state)
        self._saves: dict[str, list[int]] = {}  # the steps to compare, for each run that the first start made
        self._end: Moment | None = None  # where the first start was stopped, unless the script ended by itself
        self._kills: list[Moment] = []  # so far
        self._resumed: set[str] = set()  # the others are side runs, such as one for the best weights
        self._irregular: set[str] = set()  # the runs whose two unbroken starts saved at different steps
        self._unknown: set[str] = set()  # those that only a later start got to
        self._compared: dict[str, set[int]] = defaultdict(set)  # the steps that agree, in the starts with kills
        self._tested: set[str] = set()  # the runs that agree after going on from a checkpoint

    def run(self) -> list[str]:
        """Return what there is to say of an exact script."""
        first = self._first_start()
        kills = self._plan(first)
        self._second_start()
        resumed_saves = self._start_with_kills(kills)
        self._compare_metrics(first.all(Saved), resumed_saves)
        return self._sum_up(first)

    # The unbroken starts

    def _first_start(self) -> Start:
        """It is repeated if it shows that the script needs other scratch folders, or other saves, than it got."""
        first = self._try_first_start()
        if self._starter.scratch.was_read_before_written():
            first = self._try_first_start()
        if self._starter.give_real_pools():
            first = self._try_first_start()
        late_turns = check_kills.late_turns(check_kills.to_compare(first.all(Saved)), first.all(LoopEnded))
        if late_turns and not first.exit_code and not first.crash():
            first = self._try_first_start(late_turns)
        self._starter.keep_as(_FIRST)
        _check_exit(first, "the command fails", "It")
        return first

    def _try_first_start(self, late_turns: dict[str, int] | None = None) -> Start:
        self._starter.begin_anew()
        self._starter.warnings.clear()
        return self._starter.start("Unbroken, 1 of 2", Plan(steps=self._steps, late_turns=late_turns or {}))

    def _plan(self, first: Start) -> list[Moment]:
        """Take over the first start's choices, and return the saves to kill after."""
        self._saves = {event.run: [] for event in first.all(Made)}
        saves = check_kills.to_compare(first.all(Saved))
        for event in saves:
            self._saves[event.moment.run].append(event.moment.step)
        if stop := first.stop():
            self._end = stop.moment

        self._resumed = {event.run for event in first.all(Resumed)}
        runs = quoted(map(self._starter.name_of, self._saves))
        if not self._saves:
            reason = "It ended without making an rlstash.Run, so there is nothing to check."
            raise _Failure("the command never makes a Run", reason, output=first.output)
        if not saves:
            raise _Failure("the command never saves", f"It ended with no checkpoint in {runs}.", output=first.output)
        if not self._resumed:
            reason = f"It saves to {runs}, but a new start would not go on from there."
            advice = (
                "Use run.loop or run.steps, or call run.resume before the loop. Call it without asking whether the "
                "folder exists: it is safe on a new run, and the check never makes the real folder."
            )
            raise _Failure("the command never resumes", reason, advice)
        kills = check_kills.choose([event for event in saves if event.moment.run in self._resumed])
        if not kills:
            reason = f"It saves fewer than two steps of {runs}, so there is nowhere to kill it. Let it train longer."
            raise _Failure("the command saves too seldom", reason, output=first.output)
        return kills

    def _second_start(self) -> None:
        variables = {}
        if any(map(holds_present_time, self._starter.scratch.real_urls().values())):
            time.sleep(1)  # so that a name from the clock is another, whether it counts seconds or days
            variables["TZ"] = _zone_on_another_day()
        self._starter.begin_anew()
        second = self._starter.start("Unbroken, 2 of 2", self._whole_plan(), variables=variables)
        self._starter.keep_as(_SECOND)
        self._check_same_runs(second)
        _check_exit(second, "the command fails", "Its second unbroken start")
        for run in self._saves:
            one, other = (self._starter.checkpoints(name, run) for name in (_FIRST, _SECOND))
            is_side_run = run not in self._resumed
            if saves_at_other_steps(one, other) or (is_side_run and one.keys() != other.keys()):
                self._irregular.add(run)
            found = self._comparison.first_in_common(self._saved(_FIRST, run), other, finds_timings=True)
            if found := found or self._different_steps(second, run):
                raise self._not_deterministic(run, found)

    def _not_deterministic(self, run: str, found: Difference) -> _Failure:
        advice = (
            "Seed everything, the env and its action space too. "
            "Make buffers with `zeros`: the unused rows of an `empty` array hold whatever was in memory."
        )
        if "PYTHONHASHSEED" not in os.environ:
            advice += " The order of a set of strings differs between processes: sort it, or set PYTHONHASHSEED."
        return _Failure(
            "not deterministic",
            f"Two unbroken runs of {self._starter.name_of(run)!r} differ {_where(found, self._saves[run])}.",
            f"{advice} {_IGNORE_ADVICE}",
        )

    def _check_same_runs(self, start: Start) -> None:
        """Where processes go side by side, a stop may come before one of them has made its run."""
        new = start.new_runs(self._saves)
        self._unknown.update(new)
        if stop := start.stop():
            new = [run for run in new if run in stop.runs]
        earlier = start.missing_runs(self._saves)
        if new and earlier:
            old_name, new_name = map(self._starter.name_of, (earlier[0], new[0]))
            raise _Failure(
                "the next start does not find the run",
                f"One start wrote to {old_name!r} and the next to {new_name!r}, so each start begins anew.",
                "Name the run by what stays the same, such as env and seed, and not by the time or a random id.",
            )

    # The starts with kills

    def _start_with_kills(self, kills: list[Moment]) -> list[Saved]:
        """Return the saves that follow the first kill."""
        self._starter.begin_anew()
        resumed_saves = []
        reached: dict[str, int] = {}  # each run's last compared step
        for kill in [*kills, None]:
            if kill is not None and kill.step <= reached.get(kill.run, -1):  # it was killed beside another run
                continue
            title = f"Resumed from step {self._kills[-1].step}" if self._kills else "Up to the first kill"
            start = self._starter.start(title, replace(self._whole_plan(), kill=kill))
            self._check_same_runs(start)
            self._compare_with_unbroken(start, reached)
            reached |= dict(event.moment for event in start.all(Saved) if event.is_chosen)
            if self._kills:
                resumed_saves += start.all(Saved)
            stop = start.stop()
            if stop is None or stop.why != "kill":
                break
            self._kills.append(stop.moment)
            self._starter.keep_as(_BEFORE_RESUME)
        return resumed_saves

    def _compare_with_unbroken(self, start: Start, reached: dict[str, int]) -> None:
        if self._kills:
            _check_exit(start, "the command fails after a kill", f"Started again after step {self._kills[-1].step}, it")
        else:
            _check_exit(start, "the command fails", "Its third start")
        for run in self._saves:
            after = reached.get(run, -1)
            unbroken, live = self._saved(_FIRST, run), self._saved(_LIVE, run)
            found = self._comparison.first_in_common(unbroken, live, after)
            if found is None and start.why_stopped() != "kill":
                found = self._different_steps(start, run)
            if found is not None:
                raise self._not_saved(start, run, found) if self._kills else self._not_deterministic(run, found)
            steps = {step for step in unbroken.keys() & live.keys() if step > after}
            self._compared[run] |= steps
            if steps and run in reached and run in self._resumed:
                self._tested.add(run)

    def _different_steps(self, start: Start, run: str) -> Difference | None:
        """When a run is saved matters little, except for its end. But each checkpoint of a side run is a result."""
        if run in self._irregular:
            return None
        unbroken, live = (self._starter.checkpoints(name, run) for name in (_FIRST, _LIVE))
        stop = start.stop()
        if stop is None:
            went_as_far = self._end is None or self._end.run == run
        else:  # it may have caught another process anywhere
            went_as_far = stop.moment == self._end and run in stop.runs
        if run not in self._resumed:
            for step in sorted(live.keys() - unbroken.keys()):
                if went_as_far or step < max(unbroken, default=-1):
                    return Difference(step, "which only one of them saves")
        if went_as_far and not saves_at_other_steps(unbroken, live):
            return different_ends(unbroken, live)
        return None

    def _compare_metrics(self, unbroken: list[Saved], resumed: list[Saved]) -> None:
        """A mean over another stretch may differ: what is recorded between a save and the kill is lost with it."""
        records = {event.moment: event.records for event in unbroken}
        resumed_records = {event.moment: event.records for event in resumed}
        for run, steps in self._saves.items():
            if self._saves_irregularly(run):
                continue
            first, second, live = (self._saved(name, run) for name in (_FIRST, _SECOND, _LIVE))
            unsteady = {name for _, name, _ in self._comparison.metric_differences(first, second)}
            for step, name, text in self._comparison.metric_differences(first, live):
                moment = Moment(run, step)
                if name in unsteady or moment not in resumed_records:
                    continue
                if records[moment].get(name) == resumed_records[moment].get(name):
                    raise _Failure(
                        "not saved",
                        self._differs(run, Difference(step, text), steps),
                        "The state agrees, but lacks what that metric is worked out from, such as a running sum. "
                        "If the metric may differ, pass that path with --ignore.",
                    )

    def _saves_irregularly(self, run: str) -> bool:
        unbroken, live = (self._starter.checkpoints(name, run) for name in (_FIRST, _LIVE))
        return run in self._irregular or saves_at_other_steps(unbroken, live)

    # Explaining a difference

    def _not_saved(self, resumed: Start, run: str, found: Difference) -> _Failure:
        """Run both ways once more, with more saves before the difference, and watching the variables."""
        starter = self._starter
        starter.keep_as(_RESUMED)
        steps = self._saves[run]
        start = max(starter.checkpoints(_BEFORE_RESUME, run, steps), default=-1)
        cause = missing_variables.UNKNOWN
        if run not in self._resumed and found.step not in starter.checkpoints(_FIRST, run):
            cause = "What decides when that run is saved, such as the best score so far, is missing from the state."
        elif 0 <= start < found.step and found.step in self._saved(_RESUMED, run):
            end = Moment(run, found.step)
            steps = sorted({*steps, *_steps_before(found.step, steps)})
            plan = Plan(saves=self._saves | {run: steps}, end=end, watched=[Moment(run, start), end])

            starter.begin_anew()
            unbroken = starter.start("Looking for the cause, 1 of 2", plan, hash_seed=resumed.hash_seed)
            starter.keep_as(_WATCHED)
            if by_chance := self._comparison.first_in_common(self._saved(_FIRST, run), self._saved(_WATCHED, run)):
                return self._not_deterministic(run, by_chance)

            starter.go_back_to(_BEFORE_RESUME)
            resumed = starter.start("Looking for the cause, 2 of 2", plan, hash_seed=resumed.hash_seed)
            closer = starter.checkpoints(_WATCHED, run, steps), starter.checkpoints(_LIVE, run, steps)
            found = self._comparison.first_in_common(*closer, after=start) or found
            steps = sorted(closer[0])
            cause = self._reseeding(plan, end, resumed.hash_seed)
            cause = cause or check_causes.missing_variable(unbroken, resumed, start, end.step)

        sentences = [self._differs(run, found, steps), cause]
        if starter.pools():
            sentences.append("A pool is not part of the state: it keeps what the script gave it after the last save.")
        return _Failure("not saved", *sentences)

    def _differs(self, run: str, found: Difference, compared: list[int]) -> str:
        earlier = [kill for kill in self._kills if kill.step < found.step] or self._kills
        killed = f"Killed after step {earlier[-1].step} and resumed"
        return f"{killed}, {self._starter.name_of(run)!r} differs from an unbroken run {_where(found, compared)}."

    def _reseeding(self, plan: Plan, end: Moment, hash_seed: int) -> str:
        """Return "" unless the script seeds a global generator after its resume."""
        first, second, resumed = (self._saved(name, end.run).get(end.step) for name in (_FIRST, _SECOND, _RESUMED))
        if first is None or second is None or resumed is None:
            return ""
        if not check_causes.may_be_reseeded(first, second, resumed):
            return ""
        self._starter.go_back_to(_BEFORE_RESUME)
        self._starter.start("Looking at the global generators", replace(plan, scrambles=True), hash_seed=hash_seed)
        scrambled = self._saved(_LIVE, end.run).get(end.step)
        return "" if scrambled is None else check_causes.reseeding(first, resumed, scrambled)

    # What was shown

    def _sum_up(self, first: Start) -> list[str]:
        if not self._tested and any(map(self._saves_irregularly, self._resumed)):
            raise _Failure("not proved", _OTHER_STEPS)
        if not self._tested:
            reason = "The command was over before a run had been killed, resumed and compared."
            raise _Failure("not proved", reason, _SIDE_BY_SIDE)
        unchanged = {run: self._unchanged(run) for run in self._saves}
        sentences = []
        for run in self._saves:
            sentences += [self._how_far(run), *_gaps(run, unchanged[run], first)]
        if all(unchanged[run] == [""] for run in self._tested):
            advice = "Either training leaves the saved objects behind, or it has not begun: then raise --steps."
            raise _Failure("not proved", *sentences, advice)
        if cut_short := (self._unknown | (first.runs_beside_the_stop() & self._resumed)) - self._tested:
            names = quoted(sorted(map(self._starter.name_of, cut_short)))
            reason = f"The command was stopped before {names} had been through a resume."
            raise _Failure("not proved", *sentences, reason, _SIDE_BY_SIDE)
        if self._end is not None:
            sentences.append(
                "The command was stopped there, so what it does later, such as another phase or seed, is not checked. "
                "To look further, raise --steps."
            )
        if self._comparison.clock_paths:
            sentences.append(
                f"Taken for clock readings, and not compared: {quoted(sorted(self._comparison.clock_paths))}."
            )
        if any(warning.category == InexactWarning.__name__ for warning in self._starter.warnings):
            reason = "What was saved agrees, but the InexactWarning above is about what was not, and is not compared."
            raise _Failure("not proved", reason, *sentences)
        return sentences

    def _unchanged(self, run: str) -> list[str]:
        """What changes only after the last kill has not been through a resume."""
        saved = self._saved(_FIRST, run)
        last_kill = max((kill.step for kill in self._kills if kill.run == run), default=-1)
        before = {step: checkpoint for step, checkpoint in saved.items() if step <= last_kill}
        if len(before) > 1:
            return unchanged_parts(before)
        return unchanged_parts(saved) if len(saved) > 1 else []

    def _how_far(self, run: str) -> str:
        name = self._starter.name_of(run)
        steps = sorted(self._compared[run])
        if not steps:
            return f"{name!r} is not checked: it has no save that the starts have in common."
        text = f"{name!r} agrees with an unbroken run at {len(steps)} save(s), from step {steps[0]} to {steps[-1]}"
        if (ranks := len(of_each_rank(self._saved(_FIRST, run)[steps[0]]))) > 1:
            text += f", on each of its {ranks} ranks"
        if run not in self._resumed:
            return f"{text}. It is never resumed: if it holds training and not just results, call run.resume on it."
        if run not in self._tested:
            return f"{text}. But none of them follows a kill, so its resume is not checked."
        kills = [str(kill.step) for kill in self._kills if kill.run == run and kill.step < steps[-1]]
        if kills:
            text += f", with a kill -9 after step {listed(kills)}"
        return f"{text}."

    def _whole_plan(self) -> Plan:
        return Plan(saves=self._saves, end=self._end)

    def _saved(self, name: str, run: str) -> comparison.CheckpointsByStep:
        return self._starter.checkpoints(name, run, self._saves[run])


def _check_exit(start: Start, finding: str, subject: str) -> None:
    if crash := start.crash():
        raise _Failure(finding, f"{subject} raised {crash.error}.", output=start.output)
    code = start.exit_code
    if not code or start.why_stopped():
        return
    how = f"exited with code {code}" if code > 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"
    raise _Failure(finding, f"{subject} {how}.", output=start.output)


def _gaps(run: str, unchanged: list[str], first: Start) -> list[str]:
    """Return what a run's agreement does not show."""
    sentences = []
    if unchanged == [""]:
        sentences.append("Nothing in its state had changed by then, so that shows nothing.")
    elif unchanged:
        sentences.append(f"Untested, since they had not changed by then: {quoted(unchanged)}.")
    if LoopStarted(run, has_schedule=False) in first.all(LoopStarted):
        sentences.append(
            "Its loop has neither every= nor every_seconds=, so outside the check it saves only at its end, on a "
            "signal, or where the script calls run.save. A real kill -9 would lose all the training since."
        )
    return sentences


def _steps_before(step: int, compared: list[int]) -> list[int]:
    """Return steps between `step` and the compared one before it: the first few, and some that are spread evenly."""
    gap = range(max(each for each in compared if each < step) + 1, step)
    return [*gap[:_CLOSER_SAVES], *gap[:: len(gap) // _CLOSER_SAVES + 1]]


def _where(found: Difference, compared: list[int]) -> str:
    earlier = [step for step in compared if step < found.step]
    if earlier and max(earlier) < found.step - 1:
        return f"first at step {found.step} (the save before is step {max(earlier)}), {found.text}"
    return f"first at step {found.step}, {found.text}"


def _zone_on_another_day() -> str:
    """Return a value for TZ. The two are over a day apart, so one has another date than ours."""
    in_the_west = datetime.now(UTC) - timedelta(hours=12, minutes=7)
    return "WEST+12:07" if in_the_west.date() != datetime.now().date() else "EAST-13:07"
