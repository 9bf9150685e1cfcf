"""Why each checkpoint stays. The writer, `gc` and `ls` all ask here."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from rlstash.errors import CorruptCheckpoint
from rlstash.store.format import Id
from rlstash.store.history import ControlFile, History, control_file, replaced
from rlstash.store.keep import Keep
from rlstash.store.pins import CURSOR_SECONDS, HOLD_SECONDS

SET_ASIDE = "set aside"
DAMAGED = "damaged"

Age = Callable[[ControlFile], float]  # in seconds
Metrics = dict[Id, dict[str, float]]
Reason = tuple[Id, str]


def reasons(history: History, age: Age) -> dict[Id, list[str]]:
    """Return each manifest's reasons to stay; none means that it may go."""
    metrics, unreadable = _read_metrics(history)
    lineage = {each.id for each in history.lineage}
    set_aside = [(id, SET_ASIDE) for id in history.manifests if id not in lineage]
    why: dict[Id, list[str]] = {id: [] for id in history.manifests}
    for id, reason in (*unreadable, *set_aside, *_kept_by_rule(history, metrics), *_pinned(history, age)):
        if id in why and reason not in why[id]:
            why[id].append(reason)
    if _writer_is_starting(history):
        _spare_for_new_writer(history, why, age)
    return why


def apply(keep: Keep | None, steps: dict[Id, int], metrics: Metrics) -> list[Reason]:
    """Return the checkpoints that `keep` wants of `steps`, which is oldest first, each with its rule."""
    newest_first = list(reversed(steps))
    kept = _because("newest", newest_first[:1])
    if keep is None:
        return kept + _because("all", newest_first[1:])
    kept += _because("last", newest_first[1 : keep.last])
    if keep.every:
        kept += _because("every", [id for id, step in steps.items() if step % keep.every == 0])
    if keep.by is not None:
        scores = {id: metrics[id][keep.by] for id in steps if keep.by in metrics[id]}
        unscored = [id for id in newest_first if id not in scores]
        kept += _because("best", _best_first(scores, keep.mode)[: keep.best])
        kept += _because("unscored", unscored[: keep.unscored])
    return kept


def _because(reason: str, ids: list[Id]) -> list[Reason]:
    return [(id, reason) for id in ids]


def _best_first(scores: dict[Id, float], mode: str) -> list[Id]:
    """NaN never wins, and a tie goes to the earlier one."""
    sign = -1 if mode == "max" else 1
    ranked = sorted((sign * score, id) for id, score in scores.items() if not math.isnan(score))
    return [id for _, id in ranked]


def _read_metrics(history: History) -> tuple[Metrics, list[Reason]]:
    """Return the metrics that can be read, and what is wrong with the other checkpoints."""
    metrics = {}
    unreadable = []
    for id, manifest in history.manifests.items():
        try:
            metrics[id] = history.head(manifest).metrics  # a damaged score does not cost it its place
            metrics[id] = history.metrics(manifest)
        except CorruptCheckpoint:
            unreadable.append((id, DAMAGED))
        except FileNotFoundError:
            unreadable.append((id, "being deleted"))
    return metrics, unreadable


def _writer_is_starting(history: History) -> bool:
    return history.last_claim > history.epoch


def _spare_for_new_writer(history: History, why: dict[Id, list[str]], age: Age) -> None:
    """A writer that has claimed the run, and has no base yet, may go on from any checkpoint."""
    if age(control_file((history.last_claim, 0), "claim")) < HOLD_SECONDS:
        for found in why.values():
            if found in ([], [SET_ASIDE]):
                found.append("a writer is starting")


def _kept_by_rule(history: History, metrics: Metrics) -> Iterator[Reason]:
    readable = [each for each in history.lineage if each.id in metrics]
    views = [readable]
    if _writer_is_starting(history):  # it may not have seen its predecessor's very last save
        views.append(readable[:-1])
    for view in views:
        old = replaced(view)
        steps = {each.id: each.number for each in view if each.id not in old}
        yield from apply(history.base.keep, steps, metrics)


def _pinned(history: History, age: Age) -> Iterator[Reason]:
    for tag in history.files["tag"]:
        yield tag.id, "tagged"
    for hold in history.files["hold"]:
        if age(hold) < HOLD_SECONDS:
            yield hold.id, "held"
    cursors: dict[str, list[ControlFile]] = defaultdict(list)
    for cursor in history.files["cursor"]:
        cursors[cursor.key].append(cursor)
    for own in cursors.values():
        if any(age(cursor) < CURSOR_SECONDS for cursor in own):
            furthest = own[-1].id
            # Set aside or not: the follower may have been given it before a rewind.
            yield from _because("held", [id for id in history.manifests if id > furthest])
