"""Bringing in a payoff table that NXDO wrote, with its policies. `rlstash pool import` calls `import_table`."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rlstash.errors import CheckpointNotFound, UnsupportedFormat, warn
from rlstash.pool import arguments
from rlstash.pool.core import PoolCore
from rlstash.pool.pool import Pool, core_of
from rlstash.pool.results import Floats, Ints
from rlstash.storage import Location, Storage, locate, locate_file

_DEEPEST_FOLDER = 6  # in the search for policies, since links can form a cycle

_Path = list[str]  # as its parts


class Imported(NamedTuple):
    """What was new to the pool."""

    members: int
    games: int


class Table(NamedTuple):
    axes: list[list[str]]  # each player's strategy ids
    metadata: dict[str, dict[str, Any]]  # by strategy id
    payoffs: Floats  # one matrix per player
    games: Ints  # per player too, since NXDO updates one player's matrix at a time


class _Strategy(NamedTuple):
    id: str
    player: int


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
    core = core_of(pool)
    found = read_table(table)
    table_folder, _ = locate_file(table)
    files = _find_policies(table_folder if policies is None else locate(policies), found.metadata)
    core.refresh()
    players = core.ledger.players()
    if players not in (0, len(found.axes)):
        raise ValueError(f"The table has {len(found.axes)} players, but the games in {pool!r} have {players}.")

    strategies, axes = _name_members(found.axes)
    members_before = len(core.roster.names)
    for done, (name, strategy) in enumerate(strategies.items(), 1):
        pool.add(files.get(strategy.id, {}), name=name, player=strategy.player, meta=found.metadata[strategy.id])
        progress(done, len(strategies))
    new_games = _record_cells(core, found, axes)
    pool.flush()
    return Imported(len(core.roster.names) - members_before, new_games)


def _name_members(axes: list[list[str]]) -> tuple[dict[str, _Strategy], list[list[str]]]:
    """Return the strategies by their names in the pool, and the axes in those names.

    A pool's member belongs to one player, except that a single population serves all seats.
    """
    if all(axis == axes[0] for axis in axes):
        return {strategy: _Strategy(strategy, 0) for strategy in axes[0]}, axes
    strategies: dict[str, _Strategy] = {}
    named_axes = []
    for player, axis in enumerate(axes):
        names = [f"{strategy}:{player}" if strategy in strategies else strategy for strategy in axis]
        for name, strategy in zip(names, axis, strict=True):
            strategies[name] = _Strategy(strategy, player)
        named_axes.append(names)
    return strategies, named_axes


def _record_cells(core: PoolCore, table: Table, axes: list[list[str]]) -> int:
    """Return the number of games that were new."""
    games = table.games.min(axis=0)
    uneven = np.count_nonzero(games != table.games.max(axis=0))
    if uneven:
        warn(f"In {uneven} cells the players' counts of games differ; the least is taken.")
    means = np.moveaxis(table.payoffs, 0, -1)
    new_games = 0
    for cell in map(tuple, np.argwhere(games).tolist()):
        names = tuple(axis[position] for axis, position in zip(axes, cell, strict=True))
        new_games += _top_up(core, names, means[cell], int(games[cell]))
    return new_games


def _top_up(core: PoolCore, names: tuple[str, ...], means: Floats, games: int) -> int:
    """Record what a cell has gained since it was last imported. Each import's id holds the count that it began at."""
    results = core.ledger.results
    old_games = 0
    old_totals = np.zeros(len(names))
    while True:
        match_id = f"nxdo:{names!a}:{old_games}".encode()
        row = results.matches.get(match_id)
        if row is None:
            break
        old_means = np.array(results.payoffs[row * len(names) : (row + 1) * len(names)])
        old_totals += old_means * results.games[row]
        old_games += results.games[row]
    new_games = games - old_games
    if new_games <= 0:
        return 0
    if old_games:
        means = (means * games - old_totals) / new_games
    names, payoffs = arguments.result(names, means)
    core.record(names, payoffs, new_games, symmetric=False, match_id=match_id)
    return new_games


def read_table(location: Location) -> Table:
    storage, name = locate_file(location)
    where = f"{storage.url}/{name}"
    try:
        storage.stat(name)
        data = storage.read(name)
    except FileNotFoundError:
        raise CheckpointNotFound(f"There is no file {where!r}. Give a payoff_table_checkpoint_*.json file.") from None
    try:
        return _parse(json.loads(data))
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UnsupportedFormat(f"{where!r} is not a payoff table of NXDO's: {why}.") from None


def _parse(found: Any) -> Table:
    payoff_matrices = found["payoff_matrices_per_player"]
    game_matrices = found["games_played_matrices_per_player"]
    if not 2 <= found["n_players"] == len(payoff_matrices) == len(game_matrices):
        raise ValueError("it needs two or more players, and matrices for each")
    ids = found["player_and_strat_index_to_strat_id"]
    axes = [_strategies_of(player, ids) for player in range(len(payoff_matrices))]
    if sum(len(set(axis)) for axis in axes) != len(ids):
        raise ValueError("a player's strategies are repeated, or not numbered from 0")
    metadata = {strategy: dict(found["strat_ids_to_specs"][strategy]["metadata"]) for strategy in ids.values()}
    payoffs, games = _matrices(payoff_matrices, game_matrices, shape=(len(axes), *map(len, axes)))
    return Table(axes, metadata, payoffs, games)


def _strategies_of(player: int, ids: dict[str, Any]) -> list[str]:
    """The keys of `ids` are the text of pairs: "(player, index)"."""
    strategies: list[str] = []
    while (key := f"({player}, {len(strategies)})") in ids:
        strategies.append(arguments.name(ids[key]))
    return strategies


def _matrices(payoff_matrices: Any, game_matrices: Any, shape: tuple[int, ...]) -> tuple[Floats, Ints]:
    if not all(shape):  # a player has no strategy yet
        return np.zeros(shape), np.zeros(shape, np.int64)
    payoffs = np.array(payoff_matrices, np.float64)
    games = np.array(game_matrices, np.float64)
    if not payoffs.shape == games.shape == shape:
        raise ValueError(f"its matrices have the shapes {payoffs.shape} and {games.shape}, not {shape}")
    is_count = (games >= 0) & (games < arguments.MOST_GAMES) & (games == games.round())
    if not np.isfinite(payoffs).all() or not is_count.all():
        raise ValueError("a payoff is not finite, or a count of games is not a whole number")
    return payoffs, games.astype(np.int64)


def _find_policies(folder: Storage, metadata: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Match each strategy's old path to the file under `folder` whose own path ends most like it."""
    paths_by_name = _files_under(folder)
    files = {}
    for strategy, notes in metadata.items():
        stored_path = notes.get("checkpoint_path")
        if not isinstance(stored_path, str):
            warn(f"The strategy {strategy!r} names no policy file, so its member is empty.")
            continue
        old_path = re.split(r"[/\\]", stored_path)
        name = old_path[-1]
        if name not in paths_by_name:
            raise CheckpointNotFound(
                f"The policy of {strategy!r}, {name!r}, is nowhere under {folder.url!r}. "
                "Give the folder that the policy files now lie in."
            )
        best = _most_alike(paths_by_name[name], old_path)
        if len(best) > 1:
            shown = " or ".join(sorted(repr("/".join(path)) for path in best))
            raise ValueError(f"The policy of {strategy!r} could be {shown}. Give the folder that holds the right one.")
        files[strategy] = "/".join([folder.url, *best[0]])
    return files


def _files_under(folder: Storage) -> dict[str, list[_Path]]:
    paths_by_name: dict[str, list[_Path]] = {}
    pending: list[_Path] = [[]]
    while pending:
        parent = pending.pop()
        for name in folder.list("/".join(parent)):
            if not name.endswith("/"):
                paths_by_name.setdefault(name, []).append([*parent, name])
            elif len(parent) < _DEEPEST_FOLDER:
                pending.append([*parent, name.removesuffix("/")])
    return paths_by_name


def _most_alike(paths: list[_Path], old_path: _Path) -> list[_Path]:
    """Of the paths that share the longest ending with `old_path`, return the shortest."""
    for length in range(2, len(old_path) + 1):
        alike = [path for path in paths if path[-length:] == old_path[-length:]]
        if alike:
            paths = alike
    shortest = min(map(len, paths))
    return [path for path in paths if len(path) == shortest]
