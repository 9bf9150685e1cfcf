"""Adding a member: first its policy's files, then the roster's entry that names them."""

import itertools
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from rlstash import tree
from rlstash.errors import StorageError
from rlstash.members.policies import write_policy
from rlstash.members.roster import Added, Inline, Roster, to_bytes
from rlstash.pool.core import PoolCore
from rlstash.pool.digest import digest
from rlstash.tree.packed import inline
from rlstash.weights.freeze import FrozenPolicy

_KEY_BYTES = 12


class Candidate(NamedTuple):
    """A member that is not in the pool yet."""

    name: str | None  # None takes the first free "member-N"
    player: int
    parent: str | None
    meta: Inline
    policy: FrozenPolicy
    digest: str

    @classmethod
    def of(
        cls, policy: FrozenPolicy, name: str | None, player: int, parent: str | None, meta: Mapping[str, Any] | None
    ) -> "Candidate":
        return cls(name, player, parent, inline(dict(meta or {})), policy, digest(tree.plain(policy.state)).hex())


def add(core: PoolCore, candidate: Candidate) -> Added:
    """Return the entry that has the candidate's name: a new one, unless the name is taken."""
    while candidate.name not in core.roster.added:
        entry = _try_to_add(core, candidate)
        if entry is not None:
            return entry
    return core.roster.added[candidate.name]


def check_player(core: PoolCore, player: int) -> None:
    players = core.ledger.players()
    if players and player >= players:
        raise ValueError(f"The games in {core!r} have {players} players, so there is no player {player}.")


def check_is_same(core: PoolCore, candidate: Candidate, entry: Added) -> None:
    """Adding a member again changes nothing, but its name must not stand for something else."""
    if entry.player != candidate.player:
        difference = f"player {entry.player}, not {candidate.player}"
    elif entry.digest != candidate.digest:
        difference = "other content"
    else:
        return
    raise ValueError(
        f"{core!r} already has a member named {candidate.name!r}, with {difference}. "
        "Choose another name, or pass if_exists='keep' to get the existing member."
    )


def _try_to_add(core: PoolCore, candidate: Candidate) -> Added | None:
    """Return None if another process took the name first, or cleared the new files as orphans."""
    roster = core.roster
    key = os.urandom(_KEY_BYTES).hex()
    try:
        snapshot = tree.capture(candidate.policy.state, playing=True)
        files = write_policy(core.storage, key, snapshot, inline(candidate.policy.config))
    except StorageError:
        roster.refresh()
        if key in roster.cleared:  # its half-written file was deleted under it
            return None
        raise

    def propose() -> Added | None:
        if candidate.name in roster.added or key in roster.cleared:
            return None
        return Added(
            name=to_bytes(candidate.name or _free_name(roster)),
            player=candidate.player,
            parent=None if candidate.parent is None else to_bytes(candidate.parent),
            meta=candidate.meta,
            key=key,
            digest=candidate.digest,
            time=time.time(),
        )

    entry = roster.append(propose)
    if isinstance(entry, Added):
        return entry
    with suppress(StorageError):  # `rlstash gc` clears what stays
        for file in files:
            core.storage.delete(file)
    return None


def _free_name(roster: Roster) -> str:
    names = (f"member-{number}" for number in itertools.count(len(roster.names)))
    return next(name for name in names if name not in roster.added)
