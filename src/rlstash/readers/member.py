"""A pool's member."""

from typing import Any

import msgspec
import numpy as np

from rlstash import store, tree
from rlstash.members.cache import CachedStorage
from rlstash.members.policies import Policy, read_policy
from rlstash.members.roster import Added, Inline, Roster, to_text
from rlstash.readers.base import TreeReader
from rlstash.storage import Storage
from rlstash.store.reading import Request
from rlstash.threads import lazy

# What Python's own objects add to a cached member's size.
_BYTES_PER_BLOB = 500
_BYTES_PER_MEMBER = 2000


class MemberReader(TreeReader):
    """It takes what it can from the pool's cache. Unless `keep` is false, what it reads goes in there too."""

    def __init__(self, pool: CachedStorage, entry: Added, keep: bool = True) -> None:
        self.where = f"member {to_text(entry.name)!r} of the pool {pool.storage.url!r}"
        self._pool = pool
        self._entry = entry
        self._keep = keep

    @classmethod
    def named(cls, storage: Storage, name: str) -> "MemberReader":
        return cls(CachedStorage(storage, cache_bytes=0), Roster(storage).find(name))

    def __reduce__(self) -> tuple[Any, ...]:
        return MemberReader, (self._pool, self._entry)

    def config(self) -> dict[str, Any]:
        policy, _ = self._cached()
        return load_inline(policy.config) | load_inline(self._entry.meta)

    def encoded(self) -> tuple[Any, tree.Fill]:
        policy, blobs = self._cached()
        with tree.distrust():
            structure = msgspec.msgpack.decode(policy.structure)
        read = store.reader(self._pool.storage, policy.contents, self.where)
        sizes = [blob.size for blob in policy.contents.blobs]
        overhead = len(policy.structure) + _BYTES_PER_BLOB * len(sizes) + _BYTES_PER_MEMBER
        worth_keeping = self._keep and overhead + sum(sizes) <= self._pool.cache.limit
        if not blobs and not worth_keeping:
            return structure, read

        def keep() -> None:
            size = sum(map(len, list(blobs.values())))  # a copy, since another thread may add to it
            self._pool.cache.put(policy.key, (policy, blobs), overhead + size)

        @tree.distrust()
        def fill(requests: list[Request]) -> None:
            new = {index: np.empty(sizes[index], np.uint8) for index, _, _ in requests if index not in blobs}
            if new:
                read([(index, 0, blob) for index, blob in new.items()])
                blobs.update(new)
                keep()
            tree.fill_from(blobs)(requests)

        keep()
        return structure, fill

    def _cached(self) -> tuple[Policy, dict[int, np.ndarray]]:
        """Return the policy's file, and those of its blobs that are in the cache."""
        return self._pool.cache.get(self._entry.key) or (self._policy, {})

    @lazy
    def _policy(self) -> Policy:
        return read_policy(self._pool.storage, self._entry.key, self.where)


@tree.distrust()
def load_inline(stored: Inline) -> dict[str, Any]:
    """Return a member's meta or config."""
    structure, blobs = stored
    return dict(tree.load(structure, tree.fill_from(blobs)))
