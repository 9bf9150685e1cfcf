"""Bringing in a payoff table that NXDO wrote, with its policies. `rlstash pool import` calls `import_table`."""

import itertools
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rlstash.errors import CheckpointNotFound, UnsupportedFormat, warn
from rlstash.pool import arguments
from rlstash.pool.pool import Pool, core_of
from rlstash.pool.results import Floats, Ints
from rlstash.storage import Location, Storage, locate, locate_file


class Imported(NamedTuple):
    """What was new to the pool."""

    members: int
    games: int


class _Table(NamedTuple):
    axes: list[list[str]]  # each player's strategy ids
    metadata: dict[str, dict[str, Any]]
    payoffs: Floats
    games: Ints  # per player too, since NXDO updates one player's matrix at a time


def import_table(
    pool: Pool,
    table: Location,
    policies: Location | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Imported:
    """Add a table's strategies as members, and its cells as results.

    Importing it again adds nothing, and importing a later checkpoint of it adds only the games played since.

    Args:
        pool: Where they go.
        table: A `payoff_table_checkpoint_*.json` file.
        policies: The folder in or under which the policy files now lie; by default the table's own.
        progress: Hears of the members done, and in all.
    """
    storage, name = locate_file(table)
    axes, metadata, payoffs, games = _read(storage, name)
    files = _find_policies(storage if policies is None else locate(policies), metadata)
    core_of(pool).refresh()
    players = core_of(pool).ledger.players()
    if players not in (0, len(axes)):
        raise ValueError(
            f"The table has {len(axes)} players, but the games in {pool!r} have {players}."
        )

    # A pool's member belongs to one player, except that a single population serves all seats.
    members: dict[str, tuple[str, int]] = {}
    seats: list[list[str]] = []
    for player, axis in enumerate(axes[:1] if all(axis == axes[0] for axis in axes) else axes):
        seats.append([f"{strategy}:{player}" if strategy in members else strategy for strategy in axis])
        members.update((name, (strategy, player)) for name, strategy in zip(seats[-1], axis, strict=True))
    seats *= len(axes) // len(seats)

    before = len(core_of(pool).roster.names)
    for done, (name, (strategy, player)) in enumerate(members.items(), 1):
        pool.add(files.get(strategy, {}), name=name, player=player, meta=metadata[strategy])
        progress(done, len(members))
    if uneven := np.count_nonzero(games.min(axis=0) != games.max(axis=0)):
        warn(f"In {uneven} cells the players' counts of games differ; the least is taken.")
    counts, new = games.min(axis=0), 0
    for cell in map(tuple, np.argwhere(counts).tolist()):
        names = tuple(seat[position] for seat, position in zip(seats, cell, strict=True))
        new += _top_up(pool, names, np.moveaxis(payoffs, 0, -1)[cell], int(counts[cell]))
    pool.flush()
    return Imported(len(core_of(pool).roster.names) - before, new)


def _top_up(pool: Pool, names: tuple[str, ...], means: Floats, games: int) -> int:
    """Record what a cell has gained since it was last imported. Each import's id holds the count that it began at."""
    results, have, totals = core_of(pool).ledger.results, 0, np.zeros(len(names))
    while (row := results.matches.get(match_id := f"nxdo:{names!a}:{have}".encode())) is not None:
        have += results.games[row]
        totals += np.array(results.payoffs[row * len(names) : (row + 1) * len(names)]) * results.games[row]
    if games > have:
        new = (means * games - totals) / (games - have) if have else means
        core_of(pool).record(*arguments.result(names, new), games - have, False, match_id)
    return max(0, games - have)


def _read(storage: Storage, name: str) -> _Table:
    where = f"{storage.url}/{name}"
    try:
        storage.stat(name)
        data = storage.read(name)
    except FileNotFoundError:
        raise CheckpointNotFound(f"There is no file {where!r}. Give a payoff_table_checkpoint_*.json file.") from None
    try:
        found = json.loads(data)
        matrices, counts = found["payoff_matrices_per_player"], found["games_played_matrices_per_player"]
        if not 2 <= found["n_players"] == len(matrices) == len(counts):
            raise ValueError("it needs two or more players, and matrices for each")
        ids = found["player_and_strat_index_to_strat_id"]
        axes: list[list[str]] = []
        for player in range(len(matrices)):
            keys = itertools.takewhile(ids.__contains__, map(f"({player}, {{}})".format, itertools.count()))
            axes.append([arguments.name(ids[key]) for key in keys])
        if sum(len(set(axis)) for axis in axes) != len(ids):
            raise ValueError("a player's strategies are repeated, or not numbered from 0")
        metadata = {strategy: dict(found["strat_ids_to_specs"][strategy]["metadata"]) for strategy in ids.values()}
        shape = (len(axes), *map(len, axes))
        payoffs, games = (np.array(a, np.float64) if all(shape) else np.zeros(shape) for a in (matrices, counts))
        if not payoffs.shape == games.shape == shape:
            raise ValueError(f"its matrices have the shapes {payoffs.shape} and {games.shape}, not {shape}")
        if not (np.isfinite(payoffs).all() and ((games >= 0) & (games < 1 << 40) & (games == games.round())).all()):
            raise ValueError("a payoff is not finite, or a count of games is not a whole number")
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UnsupportedFormat(f"{where!r} is not a payoff table of NXDO's: {why}.") from None
    return _Table(axes, metadata, payoffs, games.astype(np.int64))


def _find_policies(folder: Storage, metadata: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Match each stale path to the file under `folder` whose own path ends most like it."""
    by_name: dict[str, list[list[str]]] = {}
    pending: list[list[str]] = [[]]
    for parts in pending:
        for name in folder.list("/".join(parts)):
            if not name.endswith("/"):
                by_name.setdefault(name, []).append([*parts, name])
            elif len(parts) < 6:  # links can form a cycle
                pending.append([*parts, name[:-1]])

    files = {}
    for strategy, notes in metadata.items():
        if not isinstance(path := notes.get("checkpoint_path"), str):
            warn(f"The strategy {strategy!r} names no policy file, so its member is empty.")
            continue
        stale = re.split(r"[/\\]", path)
        if not (best := by_name.get(stale[-1])):
            raise CheckpointNotFound(
                f"The policy of {strategy!r}, {stale[-1]!r}, is nowhere under {folder.url!r}. "
                "Give the folder that the policy files now lie in."
            )
        for depth in range(2, len(stale) + 1):
            best = [parts for parts in best if parts[-depth:] == stale[-depth:]] or best
        best = [parts for parts in best if len(parts) == min(map(len, best))]
        if len(best) > 1:
            shown = " or ".join(sorted(repr("/".join(parts)) for parts in best))
            raise ValueError(f"The policy of {strategy!r} could be {shown}. Give the folder that holds the right one.")
        files[strategy] = "/".join([folder.url, *best[0]])
    return files
