"""Telling a run that has lost its manifests from one that never had any."""

from rlstash.errors import CorruptCheckpoint
from rlstash.store.history import PACK, History

_LISTINGS = 3


def check(history: History) -> None:
    """Raise if the run has had a checkpoint and has none. Only its writer may trust one listing for that."""
    if not history.lineage and _has_had_a_checkpoint(history):
        raise CorruptCheckpoint(
            f"Every checkpoint of the run {history.storage.url!r} is damaged: its manifests are missing. It will not "
            "restart from step 0, and its packs are kept. Restore the run from a copy, or use a new location."
        )


def check_despite_races(history: History) -> None:
    """Beside a live writer, a listing may miss every manifest. So a loss counts only if several show it."""
    for _ in range(_LISTINGS - 1):
        try:
            return check(history)
        except CorruptCheckpoint:
            history = history.again()
    return check(history)


def _has_had_a_checkpoint(history: History) -> bool:
    """A first save that was cut off leaves packs too, but only of sequence 1, and in an epoch that has a base."""
    if history.base.epoch_ends:
        return True
    if any(pin.epoch >= history.epoch for pin in (*history.files["score"], *history.files["tag"])):
        return True
    first_save = history.epoch, 1
    for match in filter(None, map(PACK.fullmatch, history.storage.list("packs"))):
        save = int(match["epoch"]), int(match["sequence"])
        if save > first_save or (save == first_save and history.finished):
            return True
    return False
