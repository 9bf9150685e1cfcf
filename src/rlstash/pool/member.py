"""A frozen policy: a small handle, which is a source."""

from typing import Any

from rlstash import tree
from rlstash.checkpoint import Checkpoint, checkpoint_of
from rlstash.errors import UnsupportedState
from rlstash.members.roster import Added, to_text
from rlstash.pool.core import PoolCore, open_pools
from rlstash.readers.member import MemberReader, load_inline
from rlstash.threads import lazy


class Member:
    """A frozen policy in a pool. It is a source, and pickles as a small handle.

    Attributes:
        name: its name in the pool.
        player: the seat whose population it is in.
        parent: the name of the member that it descends from, or None.

    Example:
        member = pool.add(policy, name="gen-3", parent="gen-2")
        rlstash.load_weights(opponent, member)
    """

    def __init__(self, core: PoolCore, entry: Added) -> None:
        self._core = core
        self._entry = entry
        self.name = to_text(entry.name)
        self.player = entry.player
        self.parent = None if entry.parent is None else to_text(entry.parent)

    @lazy
    def meta(self) -> dict[str, Any]:
        """The plain data that was given to `Pool.add`."""
        return load_inline(self._entry.meta)

    def __rlstash_source__(self) -> Checkpoint:
        return checkpoint_of(member_reader(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Member, (self._core, self._entry)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Member) and self._entry.key == other._entry.key

    def __hash__(self) -> int:
        return hash(self._entry.key)

    def __repr__(self) -> str:
        return f"Member({self.name!r}, player={self.player})"


def member_named(core: PoolCore, name: str) -> Member:
    """Return a member. For a name that is new to this process, it looks in storage."""
    return Member(core, core.roster.find(name))


def entry_of(member: Member) -> Added:
    return member._entry


def member_reader(member: Member, keep: bool = True) -> MemberReader:
    return MemberReader(member._core, member._entry, keep)


def _address(member: Member) -> dict[str, str]:
    return {"pool": member._core.storage.url, "name": member.name}


def _look_up(_: Member, address: dict[str, str]) -> Member:
    """Only in pools that are open, since a checkpoint must not choose what is read. One of them may have moved."""
    url, name = address["pool"], address["name"]
    pools = {core.storage.url: core for core in open_pools()}
    candidates = [pools[url]] if url in pools else [core for core in pools.values() if core.roster.has(name)]
    if len(candidates) != 1:
        raise UnsupportedState(f"it is the member {name!r} of the pool {url!r}. Open that pool before the restore")
    return member_named(candidates[0], name)


tree.register(Member, get=_address, set=_look_up)
