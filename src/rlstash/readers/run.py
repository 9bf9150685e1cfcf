"""A checkpoint of a run."""

from argparse import Namespace
from types import SimpleNamespace
from typing import Any

from rlstash import containers, tree
from rlstash.errors import about
from rlstash.readers.base import TreeReader
from rlstash.store.format import ORIGIN
from rlstash.store.stored import StoredCheckpoint
from rlstash.tree.nodes import no_gc


class RunReader(TreeReader):
    stored: StoredCheckpoint

    def __init__(self, stored: StoredCheckpoint) -> None:
        self.stored = stored
        self.where = stored.where
        self.step = stored.step

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RunReader):
            return False
        return self.where == other.where and self.stored.manifest.id == other.stored.manifest.id

    def __hash__(self) -> int:
        return hash(self.stored.manifest.id)

    def metrics(self) -> dict[str, float]:
        return self.stored.metrics()

    def config(self) -> dict[str, Any]:
        if "config" not in self.stored.body.trees:
            return {}
        with about(self.where), tree.distrust():
            config = tree.load(*self.stored.tree("config"))
            return dict(vars(config) if isinstance(config, Namespace | SimpleNamespace) else config)

    def encoded(self) -> tuple[Any, tree.Fill]:
        stored = self.stored
        structure, fill = stored.tree("state")
        if not tree.has_shards(structure):
            return structure, fill
        with about(self.where):
            return tree.joined(structure, fill, stored.rank, stored.ranks, lambda rank: stored.of_rank(rank).tree())

    def restore(self, target: Any, part: str | None = None) -> Any:
        """A copy of another tool's file restores as that file does, where the target's types win."""
        if not self.is_copy_of_a_file():
            return super().restore(target, part)
        data = self.load(part)
        _drop_type_names(data)
        with about(self.where):
            return tree.restore_plain(data, target, self.config())

    def resume(self, state: Any, fresh: tree.FreshState, own_run: bool) -> Any:
        if self.is_copy_of_a_file():
            return self.restore(state)
        with about(self.where):
            return tree.restore(*self.encoded(), state, fresh=fresh, own_run=own_run)

    def is_copy_of_a_file(self) -> bool:
        """What a `Run` saved has its libraries' versions too, however often it was copied."""
        with no_gc():  # this decodes the manifest
            return self.stored.body.versions.keys() == {ORIGIN}


def _drop_type_names(data: Any) -> None:
    """Leave only the fields in each dict that stands for a pickled object."""
    from rlstash.foreign.values import TYPE  # slow to import

    todo = [data]
    seen = set()
    while todo:
        value = todo.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            value.pop(TYPE, None)
        todo += [child for _, child in containers.children(value) or []]
