"""What `Run.publish` stores, and where it may."""

from collections.abc import Callable
from typing import Any

from rlstash import tree
from rlstash.errors import UNREADABLE
from rlstash.ranks.team import Team
from rlstash.run.config import capture_config, with_entries
from rlstash.storage import Storage
from rlstash.store.history import History, control_file
from rlstash.store.keep import Keep
from rlstash.store.saver import Saver
from rlstash.store.stored import StoredCheckpoint
from rlstash.tree.casting import capture_weights, float_dtype
from rlstash.weights.freeze import freeze

_BEFORE_ALL = control_file((0, 0), "manifest", 0)
_NOTES = "rlstash."  # how the keys begin that an export or `load_policy` needs in a config


def capture(weights: Any, dtype: Any, config: tree.Snapshot | None) -> dict[str, tree.Snapshot]:
    """`config` is the run's own. Without one, a source's goes along. What describes the weights always does."""
    floats = None if dtype is None else float_dtype(dtype)
    frozen = freeze(weights, part=None, rename=None)
    trees = {"state": capture_weights(frozen.state, floats)}
    notes = {key: value for key, value in frozen.config.items() if str(key).startswith(_NOTES)}
    if config is not None:
        trees["config"] = with_entries(config, notes) if notes else config
    elif frozen.config:
        trees["config"] = capture_config(frozen.config)
    return trees


def make_room(become_writer: Callable[[], Saver], storage: Storage, ranks: Team, keep: Keep | None, step: int) -> None:
    """Call it before a first publish, and before one that goes back.

    What a publish replaces is deleted. So if the run keeps more than its last few, later steps are set aside instead.
    """
    with ranks.together("look at the run"):
        if ranks.rank == 0:  # before any claim, which would stop a job that is training there
            _check_holds_no_state(History(storage))
    if keep is not None and not (keep.every or keep.best):
        return
    writer = become_writer()
    current = writer.reload().current
    if current and current[-1].number > step:
        earlier = [manifest for manifest in current if manifest.number < step]
        writer.start(earlier[-1] if earlier else _BEFORE_ALL)


def _check_holds_no_state(history: History) -> None:
    """A publish would take the place of the checkpoint that training resumes from."""
    for manifest in reversed(history.lineage):
        try:
            is_published = StoredCheckpoint(history.storage, manifest, history).is_published
        except UNREADABLE:
            continue
        if not is_published:
            raise needs_own_run(history.storage.url)
        return


def needs_own_run(url: str) -> ValueError:
    return ValueError(
        f"The run {url!r} keeps the state of training, which published weights would push out. Publish to a run of "
        f"their own, as in out = rlstash.Run({url + '-weights'!r})."
    )
