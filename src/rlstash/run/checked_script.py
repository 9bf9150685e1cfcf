"""A script's side of `rlstash check`: its runs save when the plan says, tell what they do, and stop to be killed."""

import functools
import os
import signal
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Literal

from rlstash import logs
from rlstash.arguments import whole_number
from rlstash.errors import StashWarning
from rlstash.ranks.team import Team
from rlstash.readers import Reader
from rlstash.run import check_messages
from rlstash.run.check_messages import (
    Crashed,
    Event,
    LoopEnded,
    LoopStarted,
    Made,
    Moment,
    Observed,
    Resumed,
    Saved,
    Stopped,
    Warned,
)
from rlstash.run.check_schedule import FirstSchedule, Span
from rlstash.run.observed import UNUSUAL_SEED, ObservedManager, scramble_generators
from rlstash.run.warm_start import State, WarmStart
from rlstash.storage import Storage
from rlstash.storage.scratch import Scratch
from rlstash.store import in_flight
from rlstash.text import encodable
from rlstash.threads import flushers

_PATIENCE_SECONDS = 10  # for the kill, which fails to come only if the check itself was killed


class CheckedManager(ObservedManager):
    """Stands behind each `Run` of a script that `rlstash check` has started. `storage` is the run's stand-in."""

    def __init__(self, scratch: Scratch, storage: Storage, **options: Any) -> None:
        super().__init__(storage, **options)
        logs.divert_under_check()
        self._name = Path(storage.url).name
        self._script = _script_under(scratch.folder, os.getpid())
        self.logs_folder = scratch.live / "logs" / self._name / str(self.ranks.rank)
        self.forced_schedule = functools.partial(self._script.reach, self._name)
        plan = self._script.plan
        scramble = functools.partial(scramble_generators, UNUSUAL_SEED) if plan.scrambles else None
        self.watch([step for run, step in plan.watched if run == self._name], None, scramble)
        self._records: Counter[str] = Counter()  # since the last save
        self._script.made(self._name, self.ranks)

    def resume_looked_at(
        self, state: State, warm_start: WarmStart, target_for: Callable[[Reader], State]
    ) -> tuple[State, int]:
        resumed = super().resume_looked_at(state, warm_start, target_for)
        self._records.clear()
        self._script.resumed(self._name)
        return resumed

    def loop_starts(self, has_schedule: bool) -> None:
        super().loop_starts(has_schedule)
        self._script.tell_of(self._name, LoopStarted(self._name, has_schedule))

    def loop_ends(self) -> None:
        self._script.loop_ended(self._name)

    def record(self, metrics: Mapping[str, Any]) -> None:
        super().record(metrics)
        self._records.update(encodable(name) for name in metrics)

    def save(self, step: int, state: Any, metrics: Mapping[str, Any] | None = None, *, final: bool = False) -> None:
        """All that the script saves by hand is saved, since it may read that back. Only some of it is compared."""
        moment = Moment(self._name, whole_number("step", step))
        is_chosen = self._script.reach(*moment) or final
        began = time.monotonic()
        super().save(step, state, metrics, final=final)
        if is_chosen:
            self.flush()
            if moment.step in self.observations.at_step:
                self._script.tell(Observed(self.ranks.rank, self.observations))
            self._script.span.leave_out(time.monotonic() - began)
        records: Counter[str] = Counter()
        for counts in self.ranks.gather("count the records", self._records):
            records.update(counts)
        self._records.clear()
        self._script.saved(moment, records, is_chosen=is_chosen, final=final)


class _Turns:
    """Where one run stands."""

    def __init__(self, schedule: FirstSchedule) -> None:
        self.ranks = Team()  # those of its latest `Run`
        self.count = 0
        self.step: int | None = None
        self.is_due = False
        self.schedule = schedule


class _Script:
    """What the runs of one process share."""

    def __init__(self, folder: Path) -> None:
        self.plan = check_messages.read_plan(folder)
        self.span = Span(self.plan.steps)
        self._folder = folder
        self._turns: dict[str, _Turns] = {}
        self._resumed: set[str] = set()
        self._lost_after: Moment | None = None  # the save before the plan's kill, once that is made
        self._show_exception = sys.excepthook
        sys.excepthook = self._pass_on_exception
        self._show_warning = warnings.showwarning
        warnings.showwarning = self._pass_on_warning
        filtered = [category for _, _, category, _, _ in warnings.filters if isinstance(category, type)]
        if not any(issubclass(category, StashWarning) for category in filtered):
            warnings.simplefilter("default", StashWarning)  # many scripts silence all warnings, without meaning ours

    def tell(self, event: Event) -> None:
        check_messages.tell(self._folder, event)

    def tell_of(self, run: str, event: Event) -> None:
        """Tell what all ranks of a run do alike."""
        if self._turns[run].ranks.rank == 0:
            self.tell(event)

    def made(self, run: str, ranks: Team) -> None:
        self._turns.setdefault(run, _Turns(FirstSchedule(self.span, self.plan.late_turns.get(run))))
        self._turns[run].ranks = ranks
        self.tell_of(run, Made(run))

    def resumed(self, run: str) -> None:
        self._resumed.add(run)
        self.tell_of(run, Resumed(run))

    def loop_ended(self, run: str) -> None:
        self.tell_of(run, LoopEnded(run, self._turns[run].count))

    def reach(self, run: str, step: int) -> bool:
        """Take note of a chance to save, and say whether it is one to compare."""
        turns = self._turns[run]
        if step == turns.step:
            return turns.is_due
        if self._lost_after is not None and step > self._lost_after.step:  # so runs side by side have all saved
            self._stop("kill", self._lost_after, turns.ranks)
        turns.count += 1
        turns.step = step
        if self.plan.saves is None:
            turns.is_due = turns.schedule.is_due(turns.count, step, turns.ranks)
        else:
            is_stop = any(_has_reached(Moment(run, step), planned) for planned in (self.plan.kill, self.plan.end))
            turns.is_due = is_stop or step in self.plan.saves.get(run, ())
        return turns.is_due

    def saved(self, moment: Moment, records: dict[str, int], *, is_chosen: bool, final: bool) -> None:
        turns = self._turns[moment.run]
        self.tell_of(moment.run, Saved(moment, turns.count, turns.schedule.done, is_chosen, dict(records)))
        if _has_reached(moment, self.plan.kill):
            self._lost_after = moment
        if self.plan.saves is None:
            is_side_run = bool(self._resumed) and moment.run not in self._resumed  # such as one for the best weights
            is_end = turns.schedule.is_at_end and not is_side_run and not final
        else:
            is_end = _has_reached(moment, self.plan.end)
        if is_end:
            self._stop("end", moment, turns.ranks)

    def _stop(self, why: Literal["end", "kill"], moment: Moment, ranks: Team) -> None:
        """What is under way is written first, so that the same things outlast the kill each time."""
        in_flight.join_all()
        for flush in list(flushers):
            flush()
        runs = [run for own_runs in ranks.gather("stop for the check", list(self._turns)) for run in own_runs]
        if ranks.rank == 0:
            self.tell(Stopped(why, moment, runs, os.getpgrp()))
        time.sleep(_PATIENCE_SECONDS)
        os.killpg(os.getpgrp(), signal.SIGKILL)

    def _pass_on_warning(self, message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if issubclass(category, StashWarning):
            self.tell(Warned(category.__name__, encodable(str(message))))
        self._show_warning(message, category, *where, **more)

    def _pass_on_exception(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        self._show_exception(kind, error, trace)
        if isinstance(error, Exception):  # a launcher may end its helpers with Ctrl-C
            self.tell(Crashed(encodable(kind.__name__)))


def _has_reached(moment: Moment, planned: Moment | None) -> bool:
    """A script that saves by the clock, or is not deterministic, may pass over the very step."""
    return planned is not None and moment.run == planned.run and moment.step >= planned.step


@functools.cache
def _script_under(folder: Path, process: int) -> _Script:
    """A forked child gets its own."""
    return _Script(folder)
