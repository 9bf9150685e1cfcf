"""A follower's place in a run: which checkpoint comes next, and keeping that one from being deleted."""

from bisect import bisect_right
from functools import partial
from operator import attrgetter

from rlstash.errors import warn
from rlstash.storage import Storage
from rlstash.storage.base import Stat
from rlstash.storage.names import Range
from rlstash.store import pins
from rlstash.store.format import Id
from rlstash.store.history import DELETE_MARKER, ControlFile, History, control_file, files_from, files_of, key
from rlstash.store.stored import StoredCheckpoint

_START: Id = (0, 0)  # before every checkpoint
_ID = attrgetter("id")
_STEP = attrgetter("number")


class Position:
    """Where one follower stands.

    Without a name it takes the newest checkpoint each time, and holds just that. With one it takes them all in turn,
    and a stored cursor holds those after the last that it has finished with.
    """

    def __init__(self, storage: Storage, name: str | None, after: int) -> None:
        self.taken = _START
        self.ended = False  # the run is finished, and nothing is left to take
        self._storage = storage
        self._name = name
        self._after = after
        self._history = History(storage)
        self._lease = pins.Lease(storage, name)
        self._last_newest: tuple[ControlFile, Stat | None] | None = None  # what `take_newest` gave
        if name is not None:
            self._take_up_cursor(name)
        self._finished_with = self.taken

    def take(self) -> StoredCheckpoint | None:
        """Return the next checkpoint, protected, or None if there is none yet."""
        try:
            return self._take()
        finally:
            if self._name is None:  # only now: the one that looked newest may have turned out to be set aside
                self._lease.keep_only(self.taken)

    def take_newest(self) -> StoredCheckpoint | None:
        """Return the newest checkpoint, protected, unless the last call gave that or there is none.

        It passes over a backlog, and goes back too: before a cursor, after a rewind, or if the run was made anew.
        """
        if self._last_newest is not None and self._last_newest != self._stamped(self._last_newest[0]):
            self._history = History(self._storage)  # in a new run, the same names stand for other files
            self._last_newest = None
        else:
            self._history.refresh(self._names_that_matter())
        current = self._history.current
        if not current or current[-1].number <= self._after:
            return None
        if self._last_newest is not None and self._last_newest[0] == current[-1]:
            return None
        epoch, sequence = current[-1].id
        self.taken = self._finished_with = epoch, sequence - 1
        if self._name is not None:
            self._lease.move(self.taken)
        newest = self.take()
        if newest is not None:
            self._last_newest = self._stamped(newest.manifest)
        return newest

    def _stamped(self, manifest: ControlFile) -> tuple[ControlFile, Stat | None]:
        try:
            return manifest, self._storage.stat(manifest.name)
        except FileNotFoundError:
            return manifest, None

    def steps_to_try(self, steps: list[int]) -> list[int]:
        """Of the steps in another tool's folder, return the new ones, in the order in which to try them."""
        new = [step for step in steps if _id_of_step(step) > self.taken and step > self._after]
        return new[::-1] if self._name is None else new

    def take_step(self, step: int, skipped: bool) -> None:
        """Move to a step of another tool's folder."""
        if skipped and self._name is not None:
            self._warn_of_gap(step)
        self.taken = _id_of_step(step)

    def finish_with(self, id: Id) -> None:
        """Store that this checkpoint, and all before it, need not be given again."""
        if self._name is not None and id > self._finished_with:
            self._lease.move(id)
            self._finished_with = id

    def pause(self) -> None:
        """Let go of the hold, until the next checkpoint is taken. A cursor stays."""
        if self._name is None:
            self._lease.release()

    def close(self) -> None:
        self._lease.close()

    def _take_up_cursor(self, name: str) -> None:
        cursors = [each for each in self._history.files["cursor"] if each.key == key(name)]
        if cursors:
            self.taken = cursors[-1].id
        elif self._history.lineage:  # what was deleted before a name's first start is no gap
            epoch, sequence = self._history.lineage[0].id
            self.taken = epoch, sequence - 1
        self._lease.adopt(cursors)
        self._lease.move(self.taken)

    def _take(self) -> StoredCheckpoint | None:
        """A listing may miss files, so an end, a takeover, a gap or a delete marker counts once it shows twice."""
        seen_once: set[tuple[str, object]] = set()
        while True:
            in_doubt = bool(seen_once) and not self.ended
            self._history.refresh(None if in_doubt else self._names_that_matter())
            manifest = self._next()
            if manifest is None:
                finished = self._history.finished
                if finished and self._is_first_sight(seen_once, "end", self._history.epoch):
                    continue
                self.ended = finished
                return None
            self.ended = False
            if self._accept(manifest, seen_once):
                self.taken = manifest.id
                return StoredCheckpoint(self._storage, manifest, self._history.excerpt(manifest.id))

    def _names_that_matter(self) -> list[Range]:
        """What has come since the newest checkpoint that is known, and the pins of the next one in a backlog."""
        if not self._history.lineage:
            return [files_from(_START)]
        newest = self._history.lineage[-1]
        upcoming = self._next()
        if upcoming is None or upcoming == newest:
            return [files_from(newest.id)]
        return [files_of(upcoming.id), files_from(newest.id)]

    def _accept(self, manifest: ControlFile, seen_once: set[tuple[str, object]]) -> bool:
        """Protect a checkpoint, and say whether it can be given without another listing."""
        # A marker that outlasts our patience, on a checkpoint that is still there, is a killed collector's.
        if ("marker", manifest) not in seen_once and not self._protect(manifest):
            seen_once.add(("marker", manifest))
            return False
        if self._is_taken_over() and self._is_first_sight(seen_once, "takeover", manifest):
            return False
        if self._has_gap_before(manifest):
            if self._is_first_sight(seen_once, "gap", manifest):
                return False
            self._warn_of_gap(manifest.number)
        return True

    def _is_first_sight(self, seen_once: set[tuple[str, object]], what: str, about: object) -> bool:
        if (what, about) in seen_once:
            return False
        seen_once.add((what, about))
        if not self.ended:  # else each poll of a finished run would write
            self._lease.renew()  # after a write, NFS does not repeat its cached listing
        return True

    def _next(self) -> ControlFile | None:
        current = self._history.current
        first_new = max(bisect_right(current, self.taken, key=_ID), bisect_right(current, self._after, key=_STEP))
        if first_new == len(current):
            return None
        return current[-1] if self._name is None else current[first_new]

    def _protect(self, manifest: ControlFile) -> bool:
        if self._name is None:
            hold = partial(self._lease.move, manifest.id)
            return pins.protect(self._storage, manifest, hold, pins.BRIEF_PATIENCE_SECONDS)
        # The cursor was there before the listing. A listing can miss a marker, but then the manifest is gone.
        if not self._history.pinned(DELETE_MARKER, manifest.id) and self._storage.exists(manifest.name):
            return True
        return pins.protect(self._storage, manifest, lambda: None, pins.BRIEF_PATIENCE_SECONDS)

    def _is_taken_over(self) -> bool:
        """Say whether a newer writer is starting, whose rewind may set the listed checkpoints aside."""
        return self._storage.exists(control_file((self._history.epoch + 1, 0), "claim").name)

    def _has_gap_before(self, manifest: ControlFile) -> bool:
        """Say whether a named follower has missed a checkpoint that is gone by now."""
        if self._name is None:
            return False
        lineage = self._history.lineage
        for each in lineage[bisect_right(lineage, self.taken, key=_ID) : bisect_right(lineage, manifest)]:
            if each.number > self._after + 1:
                head = self._history.head_or_none(each)
                previous = head.previous if head else None
                if previous and previous > self.taken and previous not in self._history.manifests:
                    return True
        return False

    def _warn_of_gap(self, step: int) -> None:
        warn(
            f"The follower {self._name!r} has missed checkpoints of {self._storage.url!r} before step {step}: they "
            "are gone, or were never whole. Keep(unscored=...) protects them while a follower is away."
        )


def _id_of_step(step: int) -> Id:
    """Another tool's checkpoints count as those of epoch 0, which no run has."""
    return 0, step + 1
