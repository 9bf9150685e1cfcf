"""Why each checkpoint stays. The writer, `gc` and `ls` all ask here."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import islice

from rlstash.errors import CorruptCheckpoint
from rlstash.store.format import Base, Id
from rlstash.store.history import THINNING, ControlFile, History, control_file
from rlstash.store.pins import CURSOR_SECONDS, HOLD_SECONDS
from rlstash.store.rules import BY_SCORE, Rules

SET_ASIDE = "set aside"
DAMAGED = "damaged"
_BEING_DELETED = "being deleted"
_BEING_THINNED = "being thinned"
_NEEDS_NO_PARTS = BY_SCORE | {"every"}  # any other reason to stay keeps a checkpoint whole
_MAY_END_UNSEEN = BY_SCORE | {"tagged", DAMAGED, _BEING_DELETED}  # by another process's doing

Age = Callable[[ControlFile], float]  # in seconds


def reasons(history: History, age: Age) -> dict[Id, list[str]]:
    """Return each manifest's reasons to stay; none means that it may go."""
    return Retention(history).reasons(history.manifests, age)


class Retention:
    """Follows a history through its refreshes, and looks again only at the checkpoints that a change can concern.

    Reasons that depend on the time, such as a hold, are worked out on each call. The others are remembered.
    """

    def __init__(self, history: History) -> None:
        self._history = history
        self._changed = history.track()
        self._start: tuple[int, Base] | None = None  # the epoch and the base that the rules are for
        self._rules = Rules(None)
        self._metrics: dict[Id, dict[str, float]] = {}
        self._unreadable: dict[Id, str] = {}
        self._to_judge: set[Id] = set()
        self._unclaimed: list[Id] = []  # in order: those with no reason but, perhaps, one that depends on the time
        self._unsure: set[Id] = set()  # those that no rule keeps for sure
        self._to_thin: list[Id] = []  # in order: those that lose parts, unless a hold or the like forbids it

    def reasons(self, ids: Iterable[Id], age: Age) -> dict[Id, list[str]]:
        """Return these manifests' reasons to stay."""
        self._update()
        history = self._history
        cursor = _slowest_cursor(history, age)
        is_starting = history.last_claim > history.epoch
        without_newest = self._rules_without_newest() if is_starting else Rules(None)
        why = {}
        for id in ids:
            found = list(dict.fromkeys(self._lasting_reasons(id) + without_newest.keeping(id)))
            # Set aside or not: the follower may have been given it before a rewind.
            in_a_backlog = cursor is not None and id > cursor
            if in_a_backlog or any(age(hold) < HOLD_SECONDS for hold in history.pinned("hold", id)):
                found.append("held")
            if any(age(pin) < HOLD_SECONDS for pin in history.pinned(THINNING, id)):
                found.append(_BEING_THINNED)
            # A writer that has claimed the run, and has no base yet, may go on from any checkpoint.
            if is_starting and found in ([], [SET_ASIDE]) and self._claim_is_recent(age):
                found.append("a writer is starting")
            why[id] = found
        return why

    def unwanted(self, age: Age) -> set[Id]:
        """Return the checkpoints with no reason to stay."""
        self._update()
        cursor = _slowest_cursor(self._history, age)
        candidates = self._unclaimed if cursor is None else self._unclaimed[: bisect_right(self._unclaimed, cursor)]
        return {id for id, why in self.reasons(candidates, age).items() if not why}

    def to_thin(self, age: Age, limit: int | None = None) -> list[Id]:
        """Return the checkpoints that should lose the parts in `Keep.drop` now, or the newest `limit` of them."""
        self._update()
        history = self._history
        if not self._to_thin:
            return []
        if history.last_claim > history.epoch and self._claim_is_recent(age):  # that writer may go on from any
            return []
        cursor = _slowest_cursor(history, age)
        stop = len(self._to_thin) if cursor is None else bisect_right(self._to_thin, cursor)
        candidates = (self._to_thin[place] for place in reversed(range(stop)))
        return list(islice((id for id in candidates if self.may_thin(id, age)), limit))

    def may_thin(self, id: Id, age: Age) -> bool:
        why = set(self.reasons([id], age)[id])
        # A slow collector that set out from a whole manifest can only write the very one that comes next.
        if id in self._history.manifests and not self._history.manifests[id].generation:
            why.discard(_BEING_THINNED)
        return bool(why) and why <= _NEEDS_NO_PARTS

    def depends_on_readers(self) -> bool:
        """Say whether a pin or a score that comes or goes could free a checkpoint. Only a listing shows those."""
        self._update()
        return bool(self._unsure or self._to_thin)

    def _update(self) -> None:
        """It may fail at any read, and then goes on from there the next time."""
        history = self._history
        if self._start != (history.epoch, history.base):
            self._start = history.epoch, history.base
            self._rules = Rules(history.base.keep)
            self._changed.update(history.manifests)
        self._changed.update(self._unreadable)
        for id in sorted(self._changed):
            self._read_metrics(id)
            self._to_judge |= {id} | self._rules.discard(id)
            if id in self._metrics and history.counts(id):
                self._to_judge |= self._rules.add(history.manifests[id], self._metrics[id])
            self._changed.remove(id)
        self._changed.clear()  # or a set that was once large stays slow to walk
        for id in sorted(self._to_judge):
            self._judge(id)
        self._to_judge.clear()

    def _read_metrics(self, id: Id) -> None:
        """This also refuses a format that this version does not know."""
        self._metrics.pop(id, None)
        self._unreadable.pop(id, None)
        manifest = self._history.manifests.get(id)
        if manifest is None:
            return
        try:
            self._metrics[id] = self._history.head(manifest).metrics  # a damaged score does not cost it its place
            self._metrics[id] = self._history.metrics(manifest)
        except CorruptCheckpoint:
            self._unreadable[id] = DAMAGED
        except FileNotFoundError:
            self._unreadable[id] = _BEING_DELETED

    def _judge(self, id: Id) -> None:
        """File a checkpoint by its lasting reasons."""
        for ordered in (self._unclaimed, self._to_thin):
            place = bisect_left(ordered, id)
            if ordered[place : place + 1] == [id]:
                del ordered[place]
        self._unsure.discard(id)
        if id not in self._history.manifests:
            return
        lasting = self._lasting_reasons(id)
        if not lasting:
            insort(self._unclaimed, id)
        elif _NEEDS_NO_PARTS.issuperset(lasting) and self._has_parts_to_drop(id):
            insort(self._to_thin, id)
        if _MAY_END_UNSEEN.issuperset(lasting):
            self._unsure.add(id)

    def _has_parts_to_drop(self, id: Id) -> bool:
        history = self._history
        return any(name not in history.head(history.manifests[id]).drop for name in history.base.drop)

    def _lasting_reasons(self, id: Id) -> list[str]:
        found = [self._unreadable[id]] if id in self._unreadable else []
        if not self._history.counts(id):
            found.append(SET_ASIDE)
        found += self._rules.keeping(id)
        if self._history.pinned("tag", id):
            found.append("tagged")
        return found

    def _rules_without_newest(self) -> Rules:
        """A writer that is starting may not have seen its predecessor's very last save."""
        rules = Rules(self._history.base.keep)
        readable = [each for each in self._history.lineage if each.id in self._metrics]
        for manifest in readable[:-1]:
            rules.add(manifest, self._metrics[manifest.id])
        return rules

    def _claim_is_recent(self, age: Age) -> bool:
        return age(control_file((self._history.last_claim, 0), "claim")) < HOLD_SECONDS


def _slowest_cursor(history: History, age: Age) -> Id | None:
    """Return the id up to which all named followers that still count are done."""
    cursors: dict[str, list[ControlFile]] = defaultdict(list)
    for cursor in history.files["cursor"]:
        cursors[cursor.key].append(cursor)
    live = [own for own in cursors.values() if any(age(cursor) < CURSOR_SECONDS for cursor in own)]
    return min((own[-1].id for own in live), default=None)
