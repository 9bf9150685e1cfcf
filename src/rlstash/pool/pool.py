"""The `Pool` that users hold."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, Literal, Self

from rlstash import store
from rlstash.arguments import check_executor, whole_number
from rlstash.pool import adding, arguments, sampling
from rlstash.pool.arguments import MOST_PLAYERS, as_int
from rlstash.pool.core import PoolCore
from rlstash.pool.fill import Play, fill
from rlstash.pool.member import Member, member_named
from rlstash.pool.payoffs import Payoffs, played, with_non_members
from rlstash.pool.ratings import ratings
from rlstash.pool.slot import Slot
from rlstash.storage import Location, locate_for_writing
from rlstash.weights.freeze import freeze


class Pool:
    """Frozen policies and the results of their games, in a folder or a bucket that any number of processes share.

    Args:
        location: A folder, or an `s3://`, `gs://` or `az://` URL. It is created if need be.
        cache_bytes: The most memory that this process spends on members' weights.

    Example:
        with rlstash.Pool("league") as pool:
            pool.add(policy, name="gen-0")
            opponent = pool.sample()
            pool.record(("learner", opponent), (1, -1))
    """

    def __init__(self, location: Location, *, cache_bytes: int = 1 << 30) -> None:
        cache_bytes = arguments.cache_bytes(cache_bytes)
        storage = locate_for_writing(location)
        if store.kind_of(storage) != "pool":  # an existing pool opens without write access
            store.mark(storage, "pool")
        self._core = PoolCore(storage, cache_bytes)
        _pools[self._core] = self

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

        Example:
            pool.add(policy, name="gen-3", parent="gen-2", meta={"step": 30_000})
        """
        core = self._core
        if name is not None:
            name = arguments.name(name)
        player = whole_number("player", as_int(player), 0, MOST_PLAYERS - 1)
        if if_exists not in ("error", "keep"):
            raise ValueError(f"if_exists must be 'error' or 'keep', not {if_exists!r}.")
        if not isinstance(meta, Mapping | None):
            raise TypeError(f"meta must be a mapping, not {type(meta).__name__}.")

        core.refresh_members()
        if if_exists == "keep" and name in core.roster.added:
            return member_named(core, name)
        adding.check_player(core, player)
        parent_name = None if parent is None else self[parent].name
        candidate = adding.Candidate.of(freeze(policy, part, rename), name, player, parent_name, meta)
        entry = adding.add(core, candidate)
        if if_exists == "error":
            adding.check_is_same(core, candidate, entry)
        return Member(core, entry)

    def members(self, player: int | None = None) -> list[Member]:
        """Return the members, or one player's, in order of arrival.

        Example:
            newest = pool.members(player=1)[-1]
        """
        core = self._core
        core.refresh_members()
        if player is None:
            names = core.roster.names
        else:
            names = core.roster.by_player.get(whole_number("player", as_int(player)), [])
        return [member_named(core, name) for name in list(names)]

    def __getitem__(self, name: str | Member) -> Member:
        return member_named(self._core, arguments.name(name))

    def __contains__(self, name: object) -> bool:
        if isinstance(name, Member):
            name = name.name
        return self._core.roster.has(name)

    def __iter__(self) -> Iterator[Member]:
        return iter(self.members())

    def slot(self, target: Any) -> Slot:
        """Return a slot that swaps members into `target`, a model that only plays.

        Example:
            slot = pool.slot(make_policy())
            opponent = slot.load(pool.sample())
        """
        return Slot(self._core, target)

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

        Example:
            pool.record(("learner", opponent), (1, -1))
        """
        stored_id = None if match_id is None else b"user:" + arguments.match_id(match_id).encode()
        names, payoffs = arguments.result(names, payoffs)
        self._core.record(names, payoffs, arguments.games(games), bool(symmetric), stored_id)

    def payoffs(self) -> Payoffs:
        """Return the table: `.names[i]`, `.mean[i]` and `.games`. Each axis lists members first, then other names.

        Example:
            row_player_payoffs = pool.payoffs().mean[0]
        """
        core = self._core
        core.refresh()
        with core.ledger.lock:
            axes = with_non_members(core.ledger.results, core.axes())
            return Payoffs(played(core.ledger.results, axes), axes)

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

        Example:
            pool.fill(play, games=100, symmetric=True)
        """
        games = arguments.games(games)
        if not callable(play):
            raise TypeError(f"play must be a function play(members, games), not {play!r}.")
        check_executor(executor)
        core = self._core
        core.refresh()
        if players is None:
            axes = core.axes()
        else:
            players = whole_number("players", as_int(players), 2, MOST_PLAYERS)
            axes = core.axes(players)
            if players != len(axes):
                raise ValueError(f"The games in {self!r} have {len(axes)} players, not {players}.")
        fill(core, axes, play, games, bool(symmetric), executor)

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

        Example:
            opponent = pool.sample("pfsp", against="learner")
        """
        player = whole_number("player", as_int(player))
        window = whole_number("window", as_int(window), 1)
        sampling.check_rule(rule, against)
        name = sampling.draw(self._core, rule, player, against, window, arguments.rng(rng))
        return member_named(self._core, name)

    def nash(self) -> list[dict[str, float]]:
        """Return each player's equilibrium mixture of members, for a two-player constant-sum game. Needs SciPy.

        Example:
            rows, columns = pool.nash()  # each like {"rock": 0.33, "paper": 0.33, "scissors": 0.33}
        """
        self._core.refresh()
        return [dict(mixture) for mixture in self._core.nash()]

    def ratings(self) -> dict[str, float]:
        """Return Bradley-Terry ratings on the Elo scale, around 1000, for members and all other names that played.

        Example:
            pool.ratings()["learner"]
        """
        core = self._core
        core.refresh()
        with core.ledger.lock:
            return ratings(core.ledger.results, list(core.roster.names))

    def flush(self) -> None:
        """Block until the results recorded here are durable."""
        self._core.ledger.outbox.flush()

    def close(self) -> None:
        """Flush, and free the cache. The pool and its members can still be used."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return repr(self._core)

    def __rlstash_reference__(self) -> str:
        return self._core.storage.url

    def __reduce__(self) -> tuple[Any, ...]:
        return _pool_of, (self._core,)


_pools: weakref.WeakValueDictionary[PoolCore, Pool] = weakref.WeakValueDictionary()


def core_of(pool: Pool) -> PoolCore:
    return pool._core


def _pool_of(core: PoolCore) -> Pool:
    """Unpickle a pool. Within one process, a copy of a pool is that pool itself."""
    pool = Pool.__new__(Pool)
    pool._core = core
    return _pools.setdefault(core, pool)
