"""A frozen policy: its files, the cache of its bytes, and its face as a source."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import xxhash

from rlstash import store, tree
from rlstash.checkpoint import Config, TreeCheckpoint
from rlstash.errors import CorruptCheckpoint, UnsupportedState
from rlstash.pool.results import to_text
from rlstash.pool.roster import Added, Inline
from rlstash.storage import Storage
from rlstash.threads import lazy
from rlstash.tree.memory import fill_from
from rlstash.tree.nodes import distrust
from rlstash.tree.packed import inline, pack

if TYPE_CHECKING:
    from rlstash.pool.pool import Pool

Requests = list[tuple[int, int, np.ndarray]]


class Cache:
    """Values of a bounded total size; the least recently used go first."""

    def __init__(self, limit: int) -> None:
        self.limit, self.size, self.lock = limit, 0, threading.Lock()
        self.items: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def get(self, key: Hashable) -> Any:
        with self.lock:
            if key not in self.items:
                return None
            self.items.move_to_end(key)
            return self.items[key][0]

    def put(self, key: Hashable, value: Any, size: int) -> None:
        with self.lock:
            self.size -= self.items.pop(key, (None, 0))[1]
            if size <= self.limit:
                self.items[key], self.size = (value, size), self.size + size
            while self.size > self.limit:
                self.size -= self.items.popitem(last=False)[1][1]


class Policy(msgspec.Struct):
    """The file beside a member's packs."""

    key: str
    structure: bytes
    contents: store.Contents
    config: Inline


def policy_file(key: str) -> str:
    return f"packs/{key}.policy"


def write_policy(storage: Storage, key: str, snapshot: tree.Snapshot, config: Inline) -> list[str]:
    """Write a policy durably, and return the names of its files."""
    contents = store.write_blobs(storage, key, snapshot.blobs)
    policy = Policy(key, msgspec.msgpack.encode(snapshot.structure), contents, config)
    storage.create(policy_file(key), [store.encode(policy)])
    return [policy_file(key), *(each.name for each in contents.packs)]


def read_policy(storage: Storage, key: str, where: str) -> Policy:
    where = f"{where} (file {policy_file(key)})"
    try:
        policy = store.decode(storage.read(policy_file(key)), Policy, where)
    except FileNotFoundError:
        raise CorruptCheckpoint(f"{where} is missing. Bring the file back from a copy of the pool.") from None
    if policy.key != key:
        raise CorruptCheckpoint(f"{where} belongs to another member. Bring the file back from a copy of the pool.")
    return policy


def digest(data: Any, above: tuple[int, ...] = ()) -> bytes:
    """Hash plain data, whatever the kinds and the order of its mappings."""
    inner = partial(digest, above=(*above, id(data)))
    if id(data) in above:
        parts = [b"cycle %d" % above.index(id(data))]
    elif isinstance(data, Mapping):
        parts = [b"map", *sorted(inner(key) + inner(value) for key, value in data.items())]
    elif isinstance(data, set | frozenset):
        parts = [b"set", *sorted(map(inner, data))]
    elif isinstance(data, np.ndarray) and not data.dtype.hasobject:
        parts = [repr((data.dtype, data.shape)).encode(), xxhash.xxh3_128_digest(data.tobytes())]
    elif isinstance(data, list | tuple):
        parts = [b"list", *map(inner, data)]
    elif type(data) in (str, float, bool, type(None)) or (type(data) is int and data.bit_length() < 64):
        parts = [ascii(data).encode()]
    else:
        parts = [pack(data)]
    return xxhash.xxh3_128_digest(b"\0".join(parts))


@distrust()
def _unpack(stored: Inline) -> dict[str, Any]:
    return dict(tree.load(stored[0], fill_from(stored[1])))


class Unsaved(TreeCheckpoint):
    """A copy of a live policy, as a checkpoint."""

    def __init__(self, policy: Any) -> None:
        self._structure, self._blobs = inline(policy)
        self.step, self.metrics, self.config, self._where = None, {}, Config(), "the policy"

    def _open(self) -> tuple[Any, tree.Fill]:
        return self._structure, fill_from(self._blobs)


class Member:
    """A frozen policy in a pool. It is a source, and pickles as a small handle."""

    def __init__(self, pool: "Pool", entry: Added) -> None:
        self._pool, self._entry = pool, entry
        self.name = to_text(entry.name)
        self.player = entry.player
        self.parent = None if entry.parent is None else to_text(entry.parent)

    @lazy
    def meta(self) -> dict[str, Any]:
        return _unpack(self._entry.meta)

    def __rlstash_source__(self) -> "Frozen":
        return Frozen(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Member, (self._pool, self._entry)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Member) and self._entry.key == other._entry.key

    def __hash__(self) -> int:
        return hash(self._entry.key)

    def __repr__(self) -> str:
        return f"Member({self.name!r}, player={self.player})"


def _refuse(*_: object) -> None:
    raise UnsupportedState("a member is a handle, not state. Keep member.name, and look it up with pool[name]")


tree.register(Member, get=_refuse, set=_refuse)  # else a restore would rewrite a handle that others hold


class Frozen(TreeCheckpoint):
    """A member as a checkpoint. What it reads goes into the pool's cache, unless `cached` is false."""

    def __init__(self, member: Member, cached: bool = True) -> None:
        self._member, self._cached = member, cached
        self.step, self.metrics = None, {}
        self._where = f"member {member.name!r} of the pool {member._pool._storage.url!r}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Frozen, (self._member,)

    @lazy
    def config(self) -> Config:
        return Config(_unpack(self._stored()[0].config) | self._member.meta)

    @lazy
    def _policy(self) -> Policy:
        return read_policy(self._member._pool._storage, self._member._entry.key, self._where)

    def _stored(self) -> tuple[Policy, dict[int, np.ndarray]]:
        """Return the policy's file, and those of its blobs that are in the cache."""
        return self._member._pool._cache.get(self._member._entry.key) or (self._policy, {})

    def _open(self) -> tuple[Any, tree.Fill]:
        pool, (policy, blobs) = self._member._pool, self._stored()
        with distrust():
            structure = msgspec.msgpack.decode(policy.structure)
        read, sizes = store.reader(pool._storage, policy.contents, self._where), [b.size for b in policy.contents.blobs]
        overhead = len(policy.structure) + 500 * len(sizes) + 2000  # Python's own objects
        if not blobs and (not self._cached or overhead + sum(sizes) > pool._cache.limit):
            return structure, read

        def keep() -> None:
            pool._cache.put(policy.key, (policy, blobs), overhead + sum(map(len, list(blobs.values()))))

        @distrust()
        def fill(requests: Requests) -> None:
            if new := {index: np.empty(sizes[index], np.uint8) for index, _, _ in requests if index not in blobs}:
                read([(index, 0, blob) for index, blob in new.items()])
                blobs.update(new)
                keep()
            fill_from(blobs)(requests)

        keep()
        return structure, fill
