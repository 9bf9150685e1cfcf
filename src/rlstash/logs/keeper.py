"""`LogKeeper`: what a run does about logs at a resume, at a save, and in between.

A run touches a log only while it trains, and only if that training alone writes to the log. In doubt, points repeat.
"""

import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from rlstash import tree
from rlstash.errors import warn
from rlstash.logs import files, listening, summary_writer
from rlstash.logs.events import Events
from rlstash.logs.record import TREE, Names, Record
from rlstash.logs.search import Found, WeakState, search
from rlstash.logs.site import Site, files_of
from rlstash.logs.summary_writer import Writer
from rlstash.logs.tables import Tables
from rlstash.storage import Storage
from rlstash.store.stored import StoredCheckpoint

_turns = itertools.count()


class Caller(NamedTuple):
    """What resumes a run.

    Attributes:
        call: for a bare `resume`, a digest of its code and of the command line. For rlstash's own loops it is empty.
        uses_all: whether it uses all of the script's variables that it gives. If not, it can merely see them.
    """

    call: str
    uses_all: bool


class Script(Protocol):
    script_variables: Callable[[], dict[str, Any]]  # `dict` while nothing trains
    logs_folder: Path | None

    def caller(self) -> Caller: ...


class _Goal(NamedTuple):
    """What the logs have yet to go back to. Beside the recorded files, those older than `keep_until` stay."""

    record: Record
    keep_until: float


_KEEP_ALL = _Goal(Record(), keep_until=math.inf)


class LogKeeper:
    """Keeps one run's logs in step with its checkpoints. A run with no logs costs its storage nothing.

        keeper.claim(state)  # as early as can be: a log that a kill leaves unclaimed is never cleared
        keeper.resume(state, checkpoint)
        trees |= keeper.capture(state)
        keeper.warn_of_problems()

    Only the last of these raises, and only if warnings are errors, so that no log can cost a checkpoint.
    """

    def __init__(self, storage: Storage, script: Script, rank: int) -> None:
        self._url = storage.url
        self._script = script
        self._site = Site(storage, rank)
        self._events = Events(self._site)
        self._tables = Tables(self._site)
        self._state = WeakState()
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._libraries = 0  # how many had been imported at the last save's search
        self._warned: set[str] = set()
        self._caller: Caller | None = None  # None for a run that only saves
        self._turn = 0  # orders the runs of a process by when they resumed
        self._thread: int | None = None  # the one that resumed
        self._is_training = False
        self._has_logged = False  # under the present mark
        self._is_repeating = False  # it has resumed from a checkpoint
        self._shares_a_writer = False
        self._goal: _Goal | None = _KEEP_ALL  # with no resume, all stays as it is
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()  # the writers that a save flushes
        self._used: weakref.WeakSet[Any] = weakref.WeakSet()  # the writers and tables that the training writes to
        self._at_resume: weakref.WeakKeyDictionary[Any, Names] = weakref.WeakKeyDictionary()  # those open by then

    def claim(self, state: object) -> None:
        """Take the logs of a caller that is known to use them."""
        with self._guarded():
            if self._script.caller().uses_all:
                self._begin()
                self._take(self._search(state))
                self._libraries = 0

    def claim_used(self, variables: dict[str, Any]) -> None:
        """Take the logs in these variables, which the loop uses, without waiting for their next write."""
        with self._guarded():
            if self._at_resume:
                found = search(variables)
                self._used.update([*found.writers, *found.tables])
                self._go_on(search(self._state.get(), self._script.script_variables()))

    def resume(self, state: object, checkpoint: StoredCheckpoint | None) -> None:
        """Put the logs back to a checkpoint, or to before the first. The run must have set later ones aside."""
        with self._guarded():
            has_only_saved = self._has_logged and self._caller is None
            caller = self._begin()
            if self._has_logged:
                self._events.change_mark()
            self._has_logged = True
            self._is_repeating = checkpoint is not None
            self._shares_a_writer = False
            self._goal = _KEEP_ALL  # so that nothing is deleted after a failure here
            self._libraries = 0
            found = self._search(state)
            self._goal = _goal_at(checkpoint, self._site.rank)

            claims = self._site.claims
            if found != Found() or self._goal.record != Record() or claims.plainly_exist():
                claims.read(self._site.problems)
            # A bare `resume` may be there to load a teacher, or to evaluate. Then only a save shows that it trains.
            is_known = not caller.call or caller.call in claims.calls_read or has_only_saved
            self._is_training = is_known or checkpoint is None or self._site.scratch is not None
            writers = {each: names for each, names in found.writers.items() if summary_writer.wrap(each).is_open()}
            self._at_resume = weakref.WeakKeyDictionary(writers | found.tables)
            for each in self._at_resume:
                listening.count_writes_anew(each)
            if self._is_training:
                self._used.update(each for each, names in self._at_resume.items() if names & claims.names_read)
                self._go_on(found, is_at_resume=True)

    def capture(self, state: object) -> dict[str, tree.Snapshot]:
        """Return the tree to store beside the state, if there are logs."""
        self._has_logged = True
        self._is_training = True
        has_none_yet = self._goal is not None and self._goal.record == _KEEP_ALL.record
        if has_none_yet and not listening.is_any_library_imported():  # a small save must stay quick
            return {}
        with self._guarded():
            if listening.wrap_imported_libraries() != self._libraries:  # otherwise `listening` tells of anything new
                self._go_on(self._search(state))
                self._libraries = listening.wrap_imported_libraries()
            for writer in list(self._seen):  # another's too, since what precedes a checkpoint is never logged again
                summary_writer.wrap(writer).flush()
            record = Record() if self._goal is None else self._goal.record
            if self._goal is None:
                self._events.add_to(record)
                self._tables.add_to(record)
            if record != Record():
                return {TREE: record.capture()}
        return {}

    def hear_of_new_log(self, writer: Any = None) -> None:
        """`writer` is the `SummaryWriter` that is about to write, if that is known."""
        if self._pid == os.getpid() and self._has_logged and self._is_training:
            with self._guarded():
                self._libraries = 0  # the next save searches too, since it has the whole state
                variables = self._script.script_variables()
                found = search(self._state.get(), variables)
                if writer is not None and variables and self._is_the_one_that_runs():
                    found.writers.setdefault(writer, {summary_writer.wrap(writer).name_by_folder()})
                self._go_on(found)
            self.warn_of_problems()

    def stop_listening(self) -> None:
        """A writer that the script makes from now on may be for its next run."""
        listening.listeners.discard(self)
        self._libraries = 0

    def warn_of_problems(self) -> None:
        if not self._site.problems:
            return
        problems = [problem for problem in dict.fromkeys(self._site.problems) if problem not in self._warned]
        self._site.problems.clear()
        if problems:
            self._warned.update(problems)
            warn(f"The logs of {self._url!r} may differ from those of an unbroken run. {' '.join(problems)}")

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        with self._lock:
            try:
                self._site.scratch = self._script.logs_folder
                yield
            except Exception as error:
                self._site.problems.append(f"Keeping them in step failed with {type(error).__name__}: {error}.")

    def _begin(self) -> Caller:
        self._caller = self._script.caller()
        self._site.claims.call = self._caller.call
        self._turn = next(_turns)
        self._thread = threading.get_ident()
        self._is_training = self._caller.uses_all
        return self._caller

    def _search(self, state: object) -> Found:
        if not listening.wrap_imported_libraries():
            return Found()
        listening.listeners.add(self)
        self._state = WeakState(state)
        return search(state, self._script.script_variables())

    # Whose a writer is

    def _take(self, found: Found) -> tuple[Found, dict[Path, Names]]:
        """Return what is this run's, and the folders of those writers."""
        own = Found(loggers=found.loggers, texts=found.texts)
        for each, names in found.writers.items():
            writer = summary_writer.wrap(each)
            if not self._events.can_follow(writer):
                continue
            self._seen.add(each)
            is_free = self._caller is not None or not writer.mark  # a run that only saves takes none from another
            may_take = is_free and writer.is_open() and self._uses(each)
            if (may_take or self._events.has(writer)) and self._has_alone(writer):
                own.writers[each] = names | self._at_resume.get(each, set())
        if self._shares_a_writer:
            own.writers.clear()
        for each, names in found.tables.items():
            if self._uses(each):
                self._used.add(each)
                own.tables[each] = names | self._at_resume.get(each, set())

        for each in *own.writers, *own.tables:
            self._site.claims.names |= self._at_resume.get(each, set())
        folders = self._events.take(own.writers)
        self._tables.take(own)
        return own, folders

    def _uses(self, log: object) -> bool:
        """To be in sight is not enough: a script's variables may hold the writer of a sweep, or of an earlier seed."""
        if self._caller is None or self._caller.uses_all:
            return True
        is_on_trial = self._site.scratch is not None  # then no log may stay in its real folder
        return is_on_trial or log in self._used or listening.has_written(log)

    def _has_alone(self, writer: Writer) -> bool:
        """If two runs train with one writer at once, neither checkpoint says what will be logged again."""
        others = [each for each in list(listening.listeners) if isinstance(each, LogKeeper) and each._url != self._url]
        others = [each for each in others if writer.writer in each._used and each._is_under_way()]
        if any(self._gives_way_to(each) for each in others):
            return False
        self._used.add(writer.writer)
        rivals = [each for each in others if not each._gives_way_to(self)]
        if rivals and not self._shares_a_writer and any(each._is_repeating for each in (self, *rivals)):
            self._site.problems.append(
                f"The writer of {writer.location!r} may as well be that of {rivals[0]._url!r}. It is left alone, so "
                "points may repeat."
            )
        for each in (self, *rivals) if rivals else ():
            each._give_up_files()
        return not rivals

    def _is_the_one_that_runs(self) -> bool:
        """Then a writer that gets a point is its own, also where no variable leads to it, as in a logging handler."""
        keepers = [each for each in list(listening.listeners) if isinstance(each, LogKeeper) and each._is_under_way()]
        return self._thread == threading.get_ident() and self is max(keepers, key=lambda each: each._turn, default=None)

    def _is_under_way(self) -> bool:
        return self._is_training and self._script.script_variables is not dict

    def _gives_way_to(self, other: "LogKeeper") -> bool:
        """A run that only saves does so, and one that was resumed before a loop, as for the best weights."""
        if self._caller is None or other._caller is None:
            return self._caller is None
        return bool(self._caller.call) and not other._caller.call and self._turn < other._turn

    def _give_up_files(self) -> None:
        if not self._shares_a_writer:
            self._shares_a_writer = True
            self._events = Events(self._site)
            if self._goal is not None:
                record = self._goal.record
                self._goal = _Goal(Record(tables=record.tables, pending=record.pending), keep_until=math.inf)
            self._site.claims.read(self._site.problems)
            self._site.claims.replace([])

    # Going back

    def _go_on(self, found: Found, is_at_resume: bool = False) -> None:
        """Take what is new. Only a script that has a log goes back, since no other logs the points again."""
        found, folders = self._take(found)
        if self._goal is not None and (folders or found.tables or found.loggers):
            goal = self._goal
            self._goal = _KEEP_ALL  # as in `resume`
            self._go_back(goal, found, folders, is_at_resume)
            self._goal = None
        self._events.go_on(folders)
        self._tables.go_on(keeps_new_rows=True)
        self._remove_vacated_folders(found, folders)

    def _go_back(self, goal: _Goal, found: Found, folders: dict[Path, Names], is_at_resume: bool) -> None:
        claims = self._site.own_claims()
        self._events.go_back(goal.record, folders, files_of(claims), is_at_resume)
        self._tables.go_back(goal.record, is_at_resume)
        own = self._site.own_files()
        has_kept = self._keep(own, goal.keep_until)
        if goal.keep_until == math.inf:
            return
        if has_kept:
            self._site.problems.append("The checkpoint does not say how far they had come, so points may repeat.")

        wanted = self._events.claims() | self._tables.claims({path for path in own if not files.is_event_file(path)})
        for path in own - files_of(wanted):
            path.unlink()
            self._site.vacated.add(path.parent)
        self._site.vacated.update(claim.path if claim.kind == "folder" else claim.path.parent for claim in claims)
        self._remove_vacated_folders(found, folders)
        self._site.claims.replace(claim for claim in wanted if claim.kind == "folder" or claim.path in own)

    def _keep(self, own: set[Path], until: float) -> bool:
        """Count the files that are older than `until`, whole. Say whether TensorBoard has any such."""
        if until == -math.inf:
            return False
        events = [path for path in own if files.is_event_file(path) and float(files.identity_of(path) or 0) < until]
        self._tables.keep([path for path in own if not files.is_event_file(path)])
        return self._events.keep(events)

    def _remove_vacated_folders(self, found: Found, folders: dict[Path, Names]) -> None:
        if folders or found.tables:  # until the script has a log, an old folder may be the one that it counts on
            for folder in self._site.vacated.difference(folders):
                if not any(folder.name in text for text in found.texts):  # a restored `self.log_dir` may name it
                    files.remove_if_empty(folder)
            self._site.vacated.clear()


def _goal_at(checkpoint: StoredCheckpoint | None, rank: int) -> _Goal:
    if checkpoint is None:
        return _Goal(Record(), keep_until=-math.inf)
    if checkpoint.rank == rank and TREE in checkpoint.body.trees:  # a new rank resumes from another's body
        return _Goal(Record.of(checkpoint), keep_until=-math.inf)
    return _Goal(Record(), keep_until=checkpoint.head.time)  # there were no logs yet, or it was saved without them
