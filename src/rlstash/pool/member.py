"""A frozen policy: a small handle, which is a source."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from rlstash import tree
from rlstash.checkpoint import Checkpoint, checkpoint_of
from rlstash.errors import UnsupportedState
from rlstash.members.roster import Added, to_text
from rlstash.readers.member import MemberReader, load_inline
from rlstash.threads import lazy
from rlstash.tree.packed import pack

if TYPE_CHECKING:
    from rlstash.pool.pool import Pool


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


class Member:
    """A frozen policy in a pool. It is a source, and pickles as a small handle."""

    def __init__(self, pool: "Pool", entry: Added) -> None:
        self._pool, self._entry = pool, entry
        self.name = to_text(entry.name)
        self.player = entry.player
        self.parent = None if entry.parent is None else to_text(entry.parent)

    @lazy
    def meta(self) -> dict[str, Any]:
        return load_inline(self._entry.meta)

    def __rlstash_source__(self) -> Checkpoint:
        return checkpoint_of(member_reader(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Member, (self._pool, self._entry)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Member) and self._entry.key == other._entry.key

    def __hash__(self) -> int:
        return hash(self._entry.key)

    def __repr__(self) -> str:
        return f"Member({self.name!r}, player={self.player})"


def member_reader(member: Member, keep: bool = True) -> MemberReader:
    return MemberReader(member._pool._storage, member._entry, member._pool._cache, keep)


def _refuse(*_: object) -> None:
    raise UnsupportedState("a member is a handle, not state. Keep member.name, and look it up with pool[name]")


tree.register(Member, get=_refuse, set=_refuse)  # else a restore would rewrite a handle that others hold
