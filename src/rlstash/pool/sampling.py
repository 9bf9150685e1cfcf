"""Drawing one of a player's members by a rule."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlstash.pool import arguments
from rlstash.pool.core import NoMembers, PoolCore
from rlstash.pool.results import Floats
from rlstash.storage import Folder

Rule = str | Mapping[Any, float]

_NAMED_RULES = ("uniform", "latest", "nash", "pfsp")


def check_rule(rule: Any, against: object) -> None:
    known = rule in _NAMED_RULES if isinstance(rule, str) else isinstance(rule, Mapping)
    if not known:
        raise ValueError(f"rule must be 'uniform', 'latest', 'nash', 'pfsp' or weights by name, not {rule!r}.")
    if rule == "pfsp" and against is None:
        raise ValueError("The rule 'pfsp' needs against=, the name under which the learner's games are recorded.")


def draw(core: PoolCore, rule: Rule, player: int, against: object, window: int, rng: Any) -> str:
    """Return a member's name. Every rule but "latest" takes exactly one number from `rng`."""
    names = _fresh_names(core, rule, player)
    if rule == "latest":
        return names[-1]
    if rule == "uniform":
        return _uniformly(names, rng)
    if rule == "pfsp":
        sums = core.pfsp(arguments.name(against), player, window)
    elif isinstance(rule, str):
        sums = np.cumsum(list(core.nash()[player].values()))
    else:
        names, sums = _given_weights(core, rule, player)
    total = sums[-1]
    if not total:  # the learner always beats every member
        return _uniformly(names, rng)
    return names[int(sums.searchsorted(rng.random() * total, "right"))]


def _fresh_names(core: PoolCore, rule: Rule, player: int) -> list[str]:
    """Return a player's members, after reading as much as the rule needs."""
    core.refresh_if_stale(results=rule in ("nash", "pfsp"))
    look_now = rule == "latest" and isinstance(core.storage, Folder)  # where a look costs little
    if look_now or player not in core.roster.by_player:
        core.roster.refresh()
    names = core.roster.by_player.get(player)
    if not names:
        raise NoMembers(f"Cannot sample: {core!r} is empty for player {player}, with no members. Add one first.")
    return names


def _uniformly(names: list[str], rng: Any) -> str:
    return names[int(rng.random() * len(names))]


def _given_weights(core: PoolCore, rule: Mapping[Any, float], player: int) -> tuple[list[str], Floats]:
    """Return the names, and the running sums of their weights."""
    names = list(map(arguments.name, rule))
    weights = np.array(list(rule.values()), np.float64)
    for name in names:
        if not core.roster.has(name) or core.roster.added[name].player != player:
            raise NoMembers(f"{core!r} has no member named {name!r} for player {player}. Check rule and player=.")
    if weights.ndim != 1 or not (weights >= 0).all() or not 0 < weights.sum() < math.inf:
        raise ValueError(f"Weights must be finite numbers, none negative and not all 0, but are {dict(rule)!r}.")
    return names, (weights / weights.sum()).cumsum()
