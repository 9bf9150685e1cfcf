"""What a `Run` says about `Keep(drop=)`: a name that frees nothing, and a checkpoint that is not whole."""

from collections.abc import Collection

from rlstash import tree
from rlstash.errors import CorruptCheckpoint, DroppedPart, warn
from rlstash.store.history import ControlFile, History
from rlstash.store.keep import Keep
from rlstash.store.stored import StoredCheckpoint
from rlstash.text import first_errors, listed
from rlstash.tree import dropping

_BY_PARTS = "Start a new run from its other parts, with rlstash.open(...).restore(target, part=...)."


class NameCheck:
    """Warns, once for each, of the names in `Keep.drop` that would free nothing."""

    def __init__(self, keep: Keep | None) -> None:
        self._drop = keep.drop if keep else ()
        self._names = list(self._drop)  # those that have not been warned of
        self._looked_up: set[str] = set()
        self._saves = 0

    def before_save(self, state: tree.Snapshot, unstored: Collection[str]) -> None:
        """It looks at saves 1, 2, 4 and so on, since sharing shows only once a buffer has filled.

        Args:
            unstored: a loop's variables that have not joined the state yet.
        """
        self._saves += 1
        if not self._names or self._saves.bit_count() > 1:
            return
        names = [name for name in self._names if name.partition("/")[0] not in unstored]
        problems = dropping.unmatched(state, [name for name in names if name not in self._looked_up])
        problems |= dropping.still_kept(state, self._drop)
        problems = {name: problem for name, problem in problems.items() if name in self._names}
        self._looked_up.update(names)
        self._names = [name for name in self._names if name not in problems]
        if problems:
            warn(f"In Keep's drop, {' '.join(problems.values())}")


def check_whole(checkpoint: StoredCheckpoint, refusal: str) -> None:
    """Raise if it has lost parts. `refusal` says what cannot be done then."""
    if checkpoint.head.dropped:
        history = checkpoint.history
        others = [each for each in history.current if each.id != checkpoint.manifest.id]
        advice = f"So {refusal}. {_BY_PARTS}"
        if steps := _whole_steps(history, others):
            advice += f" Or choose a step that is whole: {steps}."
        raise DroppedPart.of(checkpoint.head.dropped, advice, checkpoint.where)


def stop_resume(checkpoint: StoredCheckpoint, damage: list[str]) -> Exception:
    """Return the error of a resume that has come to one that lost parts. To go further would set milestones aside."""
    history = checkpoint.history
    earlier = [each for each in history.current if each.id < checkpoint.manifest.id]
    advice = f"So the run cannot resume from it, and nothing was set aside. {_BY_PARTS}"
    if steps := _whole_steps(history, earlier):
        advice += f" Or go back with run.rewind(step), to a step that is whole: {steps}."
    error = DroppedPart.of(checkpoint.head.dropped, advice, checkpoint.where)
    if not damage:
        return error
    return CorruptCheckpoint(f"{len(damage)} later checkpoint(s) are damaged. {error} {first_errors(damage)}")


def _whole_steps(history: History, manifests: list[ControlFile]) -> str:
    heads = map(history.head_or_none, reversed(manifests))
    steps = [str(head.step) for head in heads if head is not None and not head.dropped]
    return listed(steps) if steps else ""
