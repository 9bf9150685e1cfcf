"""Why each checkpoint stays. The writer, `gc` and `ls` all ask here."""

import math
from collections.abc import Callable

from rlstash.errors import CorruptCheckpoint
from rlstash.store.format import Id
from rlstash.store.history import ControlFile, History, control_file, replaced
from rlstash.store.keep import Keep
from rlstash.store.pins import CURSOR_SECONDS, HOLD_SECONDS

SET_ASIDE, DAMAGED = "set aside", "damaged"


def reasons(history: History, age: Callable[[ControlFile], float]) -> dict[Id, list[str]]:
    """Return each manifest's reasons to stay; none means that it may go. `age` gives a file's, in seconds."""
    why: dict[Id, list[str]] = {id: [] for id in history.manifests}
    metrics = {}
    for id, manifest in history.manifests.items():
        try:
            metrics[id] = history.head(manifest).metrics  # a damaged score does not cost it its place
            metrics[id] = history.metrics(manifest)
        except CorruptCheckpoint:
            why[id].append(DAMAGED)
        except FileNotFoundError:
            why[id].append("being collected")
    for id in history.manifests.keys() - {each.id for each in history.lineage}:
        why[id].append(SET_ASIDE)

    sound = [each for each in history.lineage if each.id in metrics]
    # A writer that is still starting may not have seen its predecessor's very last save.
    starting = history.last_claim > history.epoch
    for view in [sound, sound[:-1]] if starting else [sound]:
        old = replaced(view)
        steps = {each.id: each.number for each in view if each.id not in old}
        for id, rule in apply(history.base.keep, steps, metrics):
            why[id].append(rule)

    pins = [(each.id, "tagged") for each in history.files["tag"]]
    pins += [(each.id, "held") for each in history.files["hold"] if age(each) < HOLD_SECONDS]
    cursors = {each.fields[0]: each for each in history.files["cursor"]}  # each name's furthest
    for name, cursor in cursors.items():
        if any(age(each) < CURSOR_SECONDS for each in history.files["cursor"] if each.fields[0] == name):
            # Set aside or not: the follower may have been given it before a rewind.
            pins += [(id, "held") for id in history.manifests if id > cursor.id]
    for id, rule in pins:
        if id in why:
            why[id].append(rule)
    if starting and age(control_file((history.last_claim, 0), "claim")) < HOLD_SECONDS:  # it may go on from any of them
        why.update((id, [*rules, "a writer is starting"]) for id, rules in why.items() if rules in ([], [SET_ASIDE]))
    return {id: list(dict.fromkeys(rules)) for id, rules in why.items()}


def apply(keep: Keep | None, steps: dict[Id, int], metrics: dict[Id, dict[str, float]]) -> list[tuple[Id, str]]:
    """Return (checkpoint, rule) for each that `keep` wants of `steps`, which is oldest first."""
    newest_first = list(steps)[::-1]
    kept = [(id, "newest") for id in newest_first[:1]]
    if keep is None:
        return kept + [(id, "all") for id in newest_first[1:]]
    kept += [(id, "last") for id in newest_first[1 : keep.last]]
    kept += [(id, "every") for id, step in steps.items() if keep.every and step % keep.every == 0]
    if keep.by is not None:
        scores = {id: metrics[id][keep.by] for id in steps if keep.by in metrics[id]}
        sign = -1 if keep.mode == "max" else 1
        ranked = sorted((sign * score, id) for id, score in scores.items() if not math.isnan(score))
        kept += [(id, "best") for _, id in ranked[: keep.best]]
        kept += [(id, "unscored") for id in [id for id in newest_first if id not in scores][: keep.unscored]]
    return kept
