"""What `Run.publish` stores, and where it may."""

from typing import Any

from rlstash import tree
from rlstash.errors import UNREADABLE
from rlstash.run.config import capture_config
from rlstash.storage import Storage
from rlstash.store.history import History
from rlstash.store.stored import StoredCheckpoint
from rlstash.tree.casting import capture_weights, float_dtype
from rlstash.weights.freeze import freeze


def capture(weights: Any, dtype: Any, config: tree.Snapshot | None) -> dict[str, tree.Snapshot]:
    """`config` is the run's own. Without one, a source's goes along."""
    floats = None if dtype is None else float_dtype(dtype)
    frozen = freeze(weights, part=None, rename=None)
    trees = {"state": capture_weights(frozen.state, floats)}
    if config is not None or frozen.config:
        trees["config"] = config or capture_config(frozen.config)
    return trees


def check_holds_no_state(storage: Storage, rank: int) -> None:
    """A publish would take the place of the checkpoint that training resumes from. One rank's look serves for all."""
    if rank:
        return
    history = History(storage)
    for manifest in reversed(history.lineage):
        try:
            is_published = StoredCheckpoint(storage, manifest, history).is_published
        except UNREADABLE:
            continue
        if not is_published:
            raise needs_own_run(storage.url)
        return


def needs_own_run(url: str) -> ValueError:
    return ValueError(
        f"The run {url!r} keeps the state of training, which published weights would push out. Publish to a run of "
        f"their own, as in out = rlstash.Run({url + '-weights'!r})."
    )
