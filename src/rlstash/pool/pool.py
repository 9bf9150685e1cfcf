"""The `Pool` that users hold."""

import itertools
import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any, Literal, Self

import numpy as np

from rlstash import store, tree
from rlstash.errors import CheckpointNotFound, StorageError
from rlstash.members.cache import Cache
from rlstash.members.policies import write_policy
from rlstash.members.roster import Added, Roster, to_bytes
from rlstash.pool import arguments
from rlstash.pool.fill import Play, fill
from rlstash.pool.ledger import Ledger
from rlstash.pool.member import Member, digest
from rlstash.pool.payoffs import Payoffs, nash, played, with_guests
from rlstash.pool.ratings import ratings
from rlstash.pool.results import Floats
from rlstash.pool.sampling import Priorities
from rlstash.pool.slot import Slot, freeze
from rlstash.storage import Folder, Location, Storage, locate
from rlstash.tree.packed import inline

_STALE_SECONDS = 0.4  # with the writer's delay, well under a second
_PRIORITIES = 256  # names against which PFSP weights are kept up


class _NoMembers(CheckpointNotFound, ValueError):
    pass


class Pool:
    """Frozen policies and the results of their games, in a folder or a bucket that any number of processes share.

    Args:
        location: A folder, or an `s3://`, `gs://` or `az://` URL. It is created if need be.
        cache_bytes: The most memory that this process spends on members' weights.
    """

    def __init__(self, location: Location, *, cache_bytes: int = 1 << 30) -> None:
        cache_bytes = arguments.size(cache_bytes, "cache_bytes")
        storage = locate(location)
        if store.kind_of(storage) != "pool":  # an existing pool opens without write access
            store.mark(storage, "pool")
        self._attach(storage, cache_bytes, os.urandom(8).hex())

    def _attach(self, storage: Storage, cache_bytes: int, handle: str) -> None:
        self._storage, self._cache, self._handle = storage, Cache(cache_bytes), handle
        self._forget()
        _open[handle] = self

    def _forget(self) -> None:
        self._roster, self._ledger, self._refreshed = Roster(self._storage), Ledger(self._storage), -math.inf
        self._priorities: dict[tuple[str, int, int], Priorities] = {}
        self._nash: tuple[tuple[int, int], int, list[dict[str, float]]] | None = None

    def add(
        self,
        policy: Any,
        *,
        name: str | None = None,
        player: int = 0,
        parent: str | Member | None = None,
        meta: Mapping[str, Any] | None = None,
        part: str | None = None,
        rename: Any = None,
        if_exists: Literal["error", "keep"] = "error",
    ) -> Member:
        """Freeze a live policy or a source as a member, durably, and return it.

        Args:
            policy: A module, a pytree, a table, any other state tree, or a source.
            name: Unique in the pool. The same content under the same name again changes nothing.
            player: The seat whose population it joins.
            parent: The member that it descends from.
            meta: Plain data to keep with it.
            part: The part of `policy` to take.
            rename: Rules for the weights' names, as in `load_weights`.
            if_exists: With "keep", a taken name returns the member that has it, whatever its content.
        """
        roster = self._roster
        name = None if name is None else arguments.name(name)
        player = arguments.integer(player, "player", 0, 1023)
        if if_exists not in ("error", "keep"):
            raise ValueError(f"if_exists must be 'error' or 'keep', not {if_exists!r}.")
        if not isinstance(meta, Mapping | None):
            raise TypeError(f"meta must be a mapping, not {type(meta).__name__}.")
        self._ledger.outbox.raise_failure()
        roster.refresh()
        if name in roster.added and if_exists == "keep":
            return self._member(name)
        if 0 < (players := self._ledger.players()) <= player:
            raise ValueError(f"The games in {self!r} have {players} players, so there is no player {player}.")
        parent_name = None if parent is None else to_bytes(self[parent].name)
        notes, (frozen, config) = inline(dict(meta or {})), freeze(policy, part, rename)
        content = digest(tree.plain(frozen)).hex()

        while name not in roster.added:
            key = os.urandom(12).hex()
            try:
                files = write_policy(self._storage, key, tree.capture(frozen, playing=True), inline(config))
            except StorageError:
                roster.refresh()
                if key not in roster.cleared:  # else its half-written file was taken for litter
                    raise
                continue

            def propose(key: str = key) -> Added | None:
                if name in roster.added or key in roster.cleared:
                    return None
                spare = (f"member-{number}" for number in itertools.count(len(roster.names)))
                chosen = name or next(free for free in spare if free not in roster.added)
                return Added(to_bytes(chosen), player, parent_name, notes, key, content, time.time())

            if isinstance(entry := roster.append(propose), Added):
                return Member(self, entry)
            with suppress(StorageError):  # what stays is litter
                for file in files:
                    self._storage.delete(file)

        member = self._member(name)
        if if_exists == "error" and (member._entry.digest, member.player) != (content, player):
            difference = "other content" if member.player == player else f"player {member.player}, not {player}"
            raise ValueError(
                f"{self!r} already has a member named {name!r}, with {difference}. "
                "Choose another name, or pass if_exists='keep' to get the existing member."
            )
        return member

    def members(self, player: int | None = None) -> list[Member]:
        """Return the members, or one player's, in order of arrival."""
        self._ledger.outbox.raise_failure()
        self._roster.refresh()
        if player is None:
            return [self._member(name) for name in self._roster.names[:]]
        names = self._roster.by_player.get(arguments.integer(player, "player", 0), [])
        return [self._member(name) for name in names[:]]

    def __getitem__(self, name: str | Member) -> Member:
        return Member(self, self._roster.find(arguments.name(name)))

    def __contains__(self, name: object) -> bool:
        return self._roster.has(name.name if isinstance(name, Member) else name)

    def __iter__(self) -> Iterator[Member]:
        return iter(self.members())

    def slot(self, target: Any) -> Slot:
        """Return a slot that swaps members into `target`, a model that only plays."""
        return Slot(self, target)

    def record(
        self,
        names: Sequence[str | Member],
        payoffs: Sequence[float],
        *,
        games: int = 1,
        symmetric: bool = False,
        match_id: Any = None,
    ) -> None:
        """Record a result. It is seen at once here, and within a second in other processes.

        Args:
            names: Who sat in each seat. A name need not be a member's.
            payoffs: Each seat's mean payoff over the games.
            games: How many games the means are over.
            symmetric: Also count the game with the seats exchanged.
            match_id: A str, an int, or a tuple of those. Of the results with one id, only the earliest counts.
        """
        key = None if match_id is None else b"user:" + arguments.match_id(match_id).encode()
        self._record(names, payoffs, games, symmetric, key)

    def _record(self, names: Any, payoffs: Any, games: int, symmetric: bool, match_id: bytes | None) -> None:
        names, payoffs = arguments.result(names, payoffs)
        games = arguments.integer(games, "games", 1)
        self._ledger.outbox.raise_failure()
        if not len(self._ledger.results) and not self._ledger.players():  # this result settles the number of players
            self._roster.refresh()
            if (last := max(self._roster.by_player, default=0)) >= len(names):
                raise ValueError(
                    f"{self!r} has members for player {last}, but {names!r} are only {len(names)} players."
                )
        self._ledger.record(names, payoffs, games, bool(symmetric), match_id)

    def payoffs(self) -> Payoffs:
        """Return the table: `.names[i]`, `.mean[i]` and `.games`. Each axis lists members first, then other names."""
        self._refresh()
        with self._ledger.lock:
            return self._table(with_guests(self._ledger.results, self._axes()))

    def _table(self, axes: list[list[str]]) -> Payoffs:
        """Return the table for some names only, as last refreshed. That of a large pool does not fit in memory."""
        with self._ledger.lock:
            return Payoffs(played(self._ledger.results, axes), axes)

    def fill(
        self,
        play: Play,
        *,
        games: int,
        symmetric: bool = False,
        executor: Executor | None = None,
        players: int | None = None,
    ) -> None:
        """Bring every match-up between members up to `games` games. It can be killed and run again.

        Args:
            play: Called as `play(members, games)` with the number still lacking; returns each seat's mean payoff.
            games: The number of games that each match-up should have.
            symmetric: Play each match-up in one seating, and count it for all.
            executor: Runs `play`, in parallel.
            players: The number of seats, where it is over two and neither members nor results show that.
        """
        games = arguments.integer(games, "games", 1)
        if not callable(play):
            raise TypeError(f"play must be a function play(members, games), not {play!r}.")
        if executor is not None and not hasattr(executor, "submit"):
            raise TypeError(
                f"executor must be one of concurrent.futures, such as ThreadPoolExecutor(4), not {executor!r}."
            )
        self._refresh()
        axes = self._axes(0 if players is None else arguments.integer(players, "players", 2, 1024))
        if players is not None and players != len(axes):
            raise ValueError(f"The games in {self!r} have {len(axes)} players, not {players}.")
        fill(self, axes, play, games, symmetric, executor)

    def sample(
        self,
        rule: str | Mapping[Any, float] = "uniform",
        *,
        player: int = 0,
        against: str | Member | None = None,
        window: int = 1000,
        rng: Any = None,
    ) -> Member:
        """Draw one of a player's members.

        Args:
            rule: "uniform", "latest", "nash", weights by name, or "pfsp", which favours those that beat `against`.
            player: Whose members to draw from.
            against: For "pfsp": the name, usually the learner's, that wants an opponent.
            window: For "pfsp": how many of the latest games with each member count.
            rng: A NumPy generator, a `random.Random` or a seed; by default NumPy's global generator.
        """
        player, window = arguments.integer(player, "player", 0), arguments.integer(window, "window", 1)
        if not (rule in ("uniform", "latest", "nash", "pfsp") if isinstance(rule, str) else isinstance(rule, Mapping)):
            raise ValueError(f"rule must be 'uniform', 'latest', 'nash', 'pfsp' or weights by name, not {rule!r}.")
        if rule == "pfsp" and against is None:
            raise ValueError("The rule 'pfsp' needs against=, the name under which the learner's games are recorded.")
        rng = np.random if rng is None else np.random.default_rng(rng) if isinstance(rng, int | np.integer) else rng
        if not hasattr(rng, "random"):
            raise TypeError(f"rng must be a NumPy generator, a random.Random or a seed, not {rng!r}.")
        self._refresh_if_stale(results=rule in ("nash", "pfsp"))
        if player not in self._roster.by_player or (rule == "latest" and isinstance(self._storage, Folder)):
            self._roster.refresh()
        if not (names := self._roster.by_player.get(player)):
            raise _NoMembers(f"Cannot sample: {self!r} is empty for player {player}, with no members. Add one first.")

        sums: Floats | None = None
        if rule == "latest":
            return self._member(names[-1])
        if rule == "pfsp":
            sums = self._pfsp(arguments.name(against), player, window)
        elif rule == "nash":
            sums = np.cumsum(list(self._mixtures()[player].values()))
        elif not isinstance(rule, str):
            names, sums = self._weights(rule, player)
        if sums is None or not sums[-1]:
            return self._member(names[int(rng.random() * len(names))])
        return self._member(names[sums.searchsorted(rng.random() * sums[-1], "right")])

    def _pfsp(self, against: str, player: int, window: int) -> Floats:
        with self._ledger.lock:
            results, key = self._ledger.results, (against, player, window)
            priorities = self._priorities.pop(key, None)
            if priorities is None or priorities.revoked != results.revoked:
                priorities = Priorities(results, against, window)
            self._priorities[key] = priorities
            if len(self._priorities) > _PRIORITIES:
                del self._priorities[next(iter(self._priorities))]
            return priorities.cumulative(self._roster.by_player[player])

    def _weights(self, rule: Mapping[Any, float], player: int) -> tuple[list[str], Floats]:
        names, weights = list(map(arguments.name, rule)), np.array(list(rule.values()), np.float64)
        for name in names:
            if name not in self or self._roster.added[name].player != player:
                raise _NoMembers(f"{self!r} has no member named {name!r} for player {player}. Check rule and player=.")
        if weights.ndim != 1 or not (weights >= 0).all() or not 0 < weights.sum() < math.inf:
            raise ValueError(f"Weights must be finite numbers, none negative and not all 0, but are {dict(rule)!r}.")
        return names, (weights / weights.sum()).cumsum()

    def nash(self) -> list[dict[str, float]]:
        """Return each player's equilibrium mixture of members, for a two-player constant-sum game. Needs SciPy."""
        self._refresh()
        return [dict(mixture) for mixture in self._mixtures()]

    def _mixtures(self) -> list[dict[str, float]]:
        with self._ledger.lock:
            results, added = self._ledger.results, self._roster.added
            version, (solved, done, mixtures) = (len(added), results.revoked), self._nash or (None, 0, [])
            # A learner's games, which come with every episode, leave the table of members as it was.
            fresh = (results.seats[2 * row : 2 * row + 2] for row in range(done, len(results)))
            if solved != version or any(all(results.names[seat] in added for seat in seats) for seats in fresh):
                axes = self._axes()
                if not all(axes):
                    raise _NoMembers(f"A Nash mixture needs members for each player, but {self!r} is empty for some.")
                mixtures = nash(results, axes)
            self._nash = version, len(results), mixtures
            return mixtures

    def ratings(self) -> dict[str, float]:
        """Return Bradley-Terry ratings on the Elo scale, around 1000, for members and all other names that played."""
        self._refresh()
        with self._ledger.lock:
            return ratings(self._ledger.results, self._roster.names[:])

    def flush(self) -> None:
        """Block until the results recorded here are durable."""
        self._ledger.outbox.flush()

    def close(self) -> None:
        """Flush, and free the cache. The pool and its members can still be used."""
        self._ledger.outbox.flush(merge_all=True)
        if self not in _visiting:  # a worker's next task will want it
            self._cache = Cache(self._cache.limit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Pool({self._storage.url!r})"

    def __rlstash_reference__(self) -> str:
        return self._storage.url

    def __reduce__(self) -> tuple[Any, ...]:
        return _visit, (self._storage, self._cache.limit, self._handle)

    def _member(self, name: str) -> Member:
        return Member(self, self._roster.added[name])

    def _axes(self, players: int = 0) -> list[list[str]]:
        """Return each seat's members. Where all are player 0's, as in self-play, they take every seat."""
        by_player = dict(self._roster.by_player)
        players = (
            self._ledger.results.players or self._ledger.players() or max(2, players, 1 + max(by_player, default=0))
        )
        return [by_player.get(player if any(by_player) else 0, [])[:] for player in range(players)]

    def _refresh(self, *, thorough: bool = True) -> None:
        self._ledger.outbox.raise_failure()
        started = time.monotonic()
        self._roster.refresh()
        self._ledger.refresh(thorough=thorough)
        self._refreshed = started

    def _refresh_if_stale(self, *, results: bool = True) -> None:
        self._ledger.outbox.raise_failure()
        now = time.monotonic()
        if results and now - self._refreshed > _STALE_SECONDS:
            self._refresh(thorough=self._refreshed == -math.inf)
        elif now - self._roster.refreshed > _STALE_SECONDS:
            self._roster.refresh()


_open: weakref.WeakValueDictionary[str, Pool] = weakref.WeakValueDictionary()
_visiting: deque[Pool] = deque(maxlen=8)  # unpickled pools, kept so that a worker's tasks share one cache


def _visit(storage: Storage, cache_bytes: int, handle: str) -> Pool:
    if (pool := _open.get(handle)) is None:
        pool = Pool.__new__(Pool)
        pool._attach(storage, cache_bytes, handle)
        _visiting.append(pool)
    return pool


def _start_afresh() -> None:
    """A forked child keeps the caches, but leaves pending results to its parent, and records as a new writer."""
    for pool in list(_open.values()):
        pool._cache.lock = threading.Lock()
        pool._forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
