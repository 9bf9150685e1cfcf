"""Which checkpoints a `Keep` wants. Each one that comes or goes costs the same, however many there are."""

import math
from bisect import bisect_left, insort

from rlstash.store.format import Id
from rlstash.store.history import ControlFile
from rlstash.store.keep import Keep
from rlstash.store.lineage import Lineage

BY_SCORE = frozenset({"best", "unscored"})  # a late score can end these

_Merit = tuple[float, ...]


class Rules:
    """Applies a `Keep` to the manifests that are added. Each change returns the ids whose rules it may have changed."""

    def __init__(self, keep: Keep | None) -> None:
        self._keep = keep
        self._lineage = Lineage([])
        self._added: dict[Id, tuple[ControlFile, dict[str, float]]] = {}
        self._newest = _Ranking(1)
        self._last = _Ranking(keep.last if keep else 0)
        self._best = _Ranking(keep.best if keep else 0)
        self._unscored = _Ranking(keep.unscored if keep else 0)

    def add(self, manifest: ControlFile, metrics: dict[str, float]) -> set[Id]:
        self._added[manifest.id] = manifest, metrics
        return self._rank_anew(self._lineage.add(manifest))

    def discard(self, id: Id) -> set[Id]:
        if id not in self._added:
            return set()
        manifest, _ = self._added.pop(id)
        return self._rank_anew(self._lineage.discard(manifest))

    def keeping(self, id: Id) -> list[str]:
        """Return the rules that want a checkpoint."""
        if id not in self._newest:  # it was never added, or its step was saved again
            return []
        manifest, _ = self._added[id]
        rules = []
        if self._newest.is_winner(id):
            rules.append("newest")
        elif self._keep is None:
            rules.append("all")
        elif self._last.is_winner(id):
            rules.append("last")
        if self._keep and self._keep.every and manifest.number % self._keep.every == 0:
            rules.append("every")
        if self._best.is_winner(id):
            rules.append("best")
        if self._unscored.is_winner(id):
            rules.append("unscored")
        return rules

    def _rank_anew(self, manifests: list[ControlFile]) -> set[Id]:
        touched = {each.id for each in manifests}
        for manifest in manifests:
            if self._lineage.is_current(manifest):
                for ranking, merit in self._merits(manifest.id):
                    touched.update(ranking.add(manifest.id, merit))
            else:
                for ranking in (self._newest, self._last, self._best, self._unscored):
                    touched.update(ranking.discard(manifest.id))
        return touched

    def _merits(self, id: Id) -> list[tuple["_Ranking", _Merit]]:
        merits: list[tuple[_Ranking, _Merit]] = [(self._newest, id), (self._last, id)]
        if self._keep is None or self._keep.by is None:
            return merits
        _, metrics = self._added[id]
        score = metrics.get(self._keep.by)
        if score is None:
            merits.append((self._unscored, id))
        elif not math.isnan(score):  # NaN never wins, and a tie goes to the earlier one
            epoch, sequence = id
            merits.append((self._best, (score if self._keep.mode == "max" else -score, -epoch, -sequence)))
        return merits


class _Ranking:
    """Ids by merit, of which the highest few win. Each change returns the other id that starts or stops winning."""

    def __init__(self, winners: int) -> None:
        self._winners = winners
        self._merits: dict[Id, _Merit] = {}
        self._rising: list[tuple[_Merit, Id]] = []

    def __contains__(self, id: Id) -> bool:
        return id in self._merits

    def add(self, id: Id, merit: _Merit) -> list[Id]:
        self._merits[id] = merit
        insort(self._rising, (merit, id))
        return self._highest_loser()

    def discard(self, id: Id) -> list[Id]:
        if id not in self._merits:
            return []
        next_in_line = self._highest_loser()
        del self._rising[bisect_left(self._rising, (self._merits.pop(id), id))]
        return next_in_line

    def is_winner(self, id: Id) -> bool:
        if id not in self._merits:
            return False
        return bisect_left(self._rising, (self._merits[id], id)) >= len(self._rising) - self._winners

    def _highest_loser(self) -> list[Id]:
        if len(self._rising) <= self._winners:
            return []
        _, id = self._rising[-self._winners - 1]
        return [id]
