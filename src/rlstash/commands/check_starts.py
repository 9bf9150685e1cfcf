"""For `rlstash check`: starting the command by a plan, and keeping what each start wrote."""

import math
import os
import shutil
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from rlstash import sources
from rlstash.commands import Progress
from rlstash.commands.process_tree import ProcessTree
from rlstash.errors import warn
from rlstash.members.roster import Roster
from rlstash.run import check_messages, comparison
from rlstash.run.check_messages import Crashed, Event, Made, Plan, Resumed, Saved, Stopped, Warned
from rlstash.storage import Folder, Storage, locate
from rlstash.storage.scratch import VARIABLE, Scratch
from rlstash.store import kind_at

Stages = Callable[[str], AbstractContextManager[Progress]]  # shows the progress of one stage, under a title
Kind = TypeVar("Kind")

_OUTPUT_LINES = 20
_PROGRESS_TOTAL = 1000
_PATIENCE_SECONDS = 60
_SPARE_SECONDS = 10  # that a later start may take to make its runs, beyond twice the first start's time
_CRASH_SECONDS = 2  # for a traceback to pass through a pipe


@dataclass
class Start:
    """What happened in one start of the command. `exit_code` is None if the check has killed it."""

    hash_seed: int
    events: list[Event] = field(default_factory=list)
    exit_code: int | None = None
    output: list[str] = field(default_factory=list)

    def all(self, kind: type[Kind]) -> list[Kind]:
        return [event for event in self.events if isinstance(event, kind)]

    def stop(self) -> Stopped | None:
        return next(iter(self.all(Stopped)), None)

    def why_stopped(self) -> str | None:
        stop = self.stop()
        return None if stop is None else stop.why

    def crash(self) -> Crashed | None:
        """One that follows the stop may be caused by it."""
        first = next((event for event in self.events if isinstance(event, Crashed | Stopped)), None)
        return first if isinstance(first, Crashed) else None

    def runs_beside_the_stop(self) -> set[str]:
        """Return those that other processes were at work on while the stopped one was."""
        stop = self.stop()
        if stop is None:
            return set()
        later = self.events[self.events.index(Made(stop.moment.run)) :]
        runs = {event.run for event in later if isinstance(event, Resumed)}
        runs |= {event.moment.run for event in later if isinstance(event, Saved)}
        return runs - set(stop.runs)

    def new_runs(self, known: Collection[str]) -> list[str]:
        return [event.run for event in self.all(Resumed) if event.run not in known]

    def missing_runs(self, known: Collection[str]) -> list[str]:
        made = {event.run for event in self.all(Made)}
        return [run for run in known if run not in made]


class Starter:
    """Starts the command, always on the folder `live`, since a state may hold its run's location.

    Attributes:
        warnings: those of rlstash that any start gave, each once.
    """

    def __init__(self, command: Sequence[str], folder: Path, stages: Stages) -> None:
        self.scratch = Scratch(folder)
        self.warnings: list[Warned] = []
        self._command = command
        self._stages = stages
        self._count = 0
        self._first_seconds = 0.0  # how long the first start took
        self._given = folder / "given"  # what `live` holds before a first start
        self._given.mkdir()

    def start(
        self, title: str, plan: Plan, *, hash_seed: int | None = None, variables: Mapping[str, str] | None = None
    ) -> Start:
        """Run the command until it ends or asks to be killed. No process of it is left."""
        self._count += 1
        start = Start(self._count if hash_seed is None else hash_seed)
        environment = {"PYTHONHASHSEED": str(start.hash_seed), **os.environ, **(variables or {})}
        environment |= {VARIABLE: str(self.scratch.folder), "PYTHONUNBUFFERED": "1"}
        check_messages.prepare(self.scratch.folder, plan)
        with self._stages(title) as progress:
            processes = ProcessTree(self._command, environment, marker=VARIABLE)
            try:
                self._follow(processes, start, plan, progress)
            finally:
                processes.kill(event.process_group for event in start.all(Stopped))
        start.output = processes.last_lines(_OUTPUT_LINES)
        for warning in start.all(Warned):
            if warning not in self.warnings:
                self.warnings.append(warning)
        return start

    def _follow(self, processes: ProcessTree, start: Start, plan: Plan, progress: Progress) -> None:
        began = time.monotonic()
        offset = 0
        has_warned = False
        deadline = math.inf
        while start.exit_code is None and start.stop() is None and time.monotonic() < deadline:
            start.exit_code = processes.poll()
            events, offset = check_messages.read_events(self.scratch.folder, offset)
            start.events += events
            if saves := [event for event in events if isinstance(event, Saved)]:
                progress(round(_PROGRESS_TOTAL * _share_done(saves[-1], plan)), _PROGRESS_TOTAL)
            if any(isinstance(event, Crashed) for event in events):  # a launcher may try again for ever
                deadline = min(deadline, time.monotonic() + _CRASH_SECONDS)

            seconds = time.monotonic() - began
            if plan.saves is None:
                self._first_seconds = seconds
            elif self._is_in_other_runs(start, plan.saves, seconds):
                return
            if not has_warned and (notice := self._why_it_waits(start, plan, seconds)):
                has_warned = True
                warn(f"{notice} Its last line: {''.join(processes.last_lines(1))!r}")

    def _is_in_other_runs(self, start: Start, known: Collection[str], seconds: float) -> bool:
        """The plan never stops a run that it does not know. But a known one may yet come, in another process."""
        is_overdue = seconds > 2 * self._first_seconds + _SPARE_SECONDS
        return is_overdue and bool(start.new_runs(known)) and bool(start.missing_runs(known))

    def _why_it_waits(self, start: Start, plan: Plan, seconds: float) -> str:
        """Return "" while the wait is as expected. It sets no deadline, since a slow start may be a sound one."""
        if plan.saves is not None:
            if seconds <= 2 * self._first_seconds + _PATIENCE_SECONDS:
                return ""
            return (
                f"This start has taken {seconds:.0f} s, and the first took {self._first_seconds:.0f} s. The check "
                "goes on waiting, but the command may hang, such as on a lock that has outlived a kill."
            )
        if seconds <= _PATIENCE_SECONDS:
            return ""
        if not start.all(Made):
            return f"The command has made no rlstash.Run in {seconds:.0f} s, and the check waits for more to happen."
        if (saves := len(start.all(Saved))) >= 2:
            return ""
        return (  # nothing can make a hand-written loop save, or stop it between its saves
            f"The command has saved {saves} time(s) in {seconds:.0f} s, and the check waits for more. If it calls "
            "run.save itself, press Ctrl-C and make it save more often."
        )

    # The folders

    def begin_anew(self) -> None:
        self.go_back_to(self._given.name)

    def keep_as(self, name: str) -> None:
        """Set a copy of `live` aside."""
        _replace(self.scratch.folder / name, self.scratch.live)

    def go_back_to(self, name: str) -> None:
        _replace(self.scratch.live, self.scratch.folder / name)

    def checkpoints(self, name: str, run: str, steps: Sequence[int] | None = None) -> comparison.CheckpointsByStep:
        """Return what a run has in `live` or in a copy: all of it, or only these steps."""
        folder = self.scratch.folder / name / run
        found = sources.checkpoints(folder) if folder.exists() else []
        by_step = {checkpoint.step or 0: checkpoint for checkpoint in found}
        return by_step if steps is None else {step: by_step[step] for step in steps if step in by_step}

    def pools(self) -> list[str]:
        return [name for name in self.scratch.real_urls() if kind_at(Folder(str(self.scratch.live / name))) == "pool"]

    def give_real_pools(self) -> bool:
        """A pool that the script has added nothing to is its input. Copy those for later starts, and say if any is."""
        for name in self.pools():
            real = locate(self.scratch.real_urls()[name])
            if not _has_members(Folder(str(self.scratch.live / name))) and kind_at(real) == "pool":
                _copy(real, Folder(str(self._given / name)))
        return any(self._given.iterdir())

    # Names

    def name_of(self, run: str) -> str:
        """Return the real location, as short as the user would write it."""
        url = self.scratch.real_urls()[run]
        is_below = Path(url).is_relative_to(Path.cwd())
        return os.path.relpath(url) if is_below else url

    def with_real_names(self, text: str) -> str:
        for run in self.scratch.real_urls():
            text = text.replace(str(self.scratch.live / run), self.name_of(run))
        return text


def _share_done(latest: Saved, plan: Plan) -> float:
    if plan.saves is None:
        return min(latest.done, 1)
    run, step = latest.moment
    steps = plan.saves.get(run) or [step]
    return min((step - min(steps) + 1) / (max(steps) - min(steps) + 1), 1)


def _replace(folder: Path, source: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)
    shutil.copytree(source, folder, copy_function=_link)


def _link(source: str, destination: str) -> None:
    """A stored file never changes, so a link is as good as a copy."""
    try:
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)


def _has_members(pool: Storage) -> bool:
    roster = Roster(pool)
    roster.refresh()
    return bool(roster.names)


def _copy(source: Storage, destination: Storage, folder: str = "") -> None:
    for entry in source.list(folder.rstrip("/")):
        name = folder + entry
        if name.endswith("/"):
            _copy(source, destination, name)
        else:
            destination.create(name, [source.read(name)], durable=False)
