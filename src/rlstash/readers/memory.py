"""A live value that stands in for a checkpoint, such as a dict of arrays or a policy."""

from typing import Any

from rlstash import tree
from rlstash.readers.base import TreeReader


class MemoryReader(TreeReader):
    """It copies no array until that is read, so the value must not change while this is in use."""

    def __init__(self, value: Any, where: str) -> None:
        self.where = where
        self._snapshot = tree.capture(value)

    def encoded(self) -> tuple[Any, tree.Fill]:
        return self._snapshot.structure, tree.fill_from([blob.data for blob in self._snapshot.blobs])
