"""Checks of what callers pass in. Nothing is stored until they have passed."""

import math
import numbers
import operator
import uuid
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from rlstash.arguments import whole_number
from rlstash.pool.member import Member

MOST_PLAYERS = 1024
MOST_GAMES = 1 << 40  # in one result, so that sums of them stay exact


def name(value: Any) -> str:
    if isinstance(value, Member):
        return value.name
    if not isinstance(value, str):
        raise TypeError(f"A name is a str or a member, not {value!r}.")
    if not value:
        raise ValueError("A name cannot be empty.")
    return str.__str__(value)


def as_int(value: Any) -> Any:
    """Convert for `whole_number`: a pool takes whatever can index a list, such as a bool for whose turn it is."""
    try:
        return operator.index(value)
    except TypeError:
        return value


def games(value: Any) -> int:
    return whole_number("games", as_int(value), 1, MOST_GAMES)


def cache_bytes(value: Any) -> int:
    if isinstance(value, float) and value.is_integer():  # such as 2e9
        value = int(value)
    return whole_number("cache_bytes", as_int(value))


def rng(value: Any) -> Any:
    """Return something with a `random()` method."""
    if value is None:
        return np.random
    if isinstance(value, int | np.integer):
        return np.random.default_rng(value)
    if not hasattr(value, "random"):
        raise TypeError(f"rng must be a NumPy generator, a random.Random or a seed, not {value!r}.")
    return value


def result(names: Any, payoffs: Any) -> tuple[tuple[str, ...], tuple[float, ...]]:
    """Return a result's names and payoffs, one of each per player."""
    names = tuple(map(name, _per_player(names, "names")))
    payoffs = _per_player(payoffs, "payoffs")
    if len(names) < 2 or len(names) != len(payoffs):
        raise ValueError(
            f"A result has one name and one payoff for each of two or more players, but this has {len(names)} names "
            f"and {len(payoffs)} payoffs: {names!r} and {payoffs!r}."
        )
    try:
        finite = all(map(math.isfinite, payoffs))
    except (TypeError, OverflowError):
        raise TypeError(f"The payoffs of {names!r} must be real numbers, not {payoffs!r}.") from None
    if not finite:
        raise ValueError(f"The payoffs of {names!r} must be finite (no NaN or infinity), not {payoffs!r}.")
    return names, tuple(map(float, payoffs))


def _per_player(values: Any, what: str) -> tuple[Any, ...]:
    if type(values) in (tuple, list):  # the common case, without the slower checks below
        return tuple(values)
    if not isinstance(values, str | bytes | Mapping | Set):
        try:
            return tuple(values)
        except TypeError:
            pass
    raise TypeError(f"{what} must be a sequence with one item per player, in the order of seats, not {values!r}.")


def match_id(value: Any) -> str:
    """Return text that is equal in all processes for equal ids."""
    if isinstance(value, str):
        return ascii(str.__str__(value))
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, bytes | uuid.UUID):
        return repr(value)
    if isinstance(value, tuple):
        return f"({','.join(map(match_id, value))})"
    raise TypeError(f"A match_id is a str, an int, bytes, a UUID or a tuple of those, not {value!r}.")
