"""A checkpoint of a run."""

from argparse import Namespace
from types import SimpleNamespace
from typing import Any

from rlstash import tree
from rlstash.errors import about
from rlstash.readers.base import TreeReader
from rlstash.store.stored import StoredCheckpoint


class RunReader(TreeReader):
    stored: StoredCheckpoint

    def __init__(self, stored: StoredCheckpoint) -> None:
        self.stored = stored
        self.where = stored.where
        self.step = stored.step

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RunReader):
            return False
        return self.where == other.where and self.stored.manifest == other.stored.manifest

    def __hash__(self) -> int:
        return hash(self.stored.manifest)

    def metrics(self) -> dict[str, float]:
        return self.stored.metrics()

    def config(self) -> dict[str, Any]:
        if "config" not in self.stored.body.trees:
            return {}
        with about(self.where), tree.distrust():
            config = tree.load(*self.stored.tree("config"))
            return dict(vars(config) if isinstance(config, Namespace | SimpleNamespace) else config)

    def encoded(self) -> tuple[Any, tree.Fill]:
        return self.stored.tree("state")
