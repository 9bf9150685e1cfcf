"""Checks of what callers pass in. Nothing is stored until they have passed."""

import math
import numbers
import operator
import uuid
from collections.abc import Mapping, Set
from typing import Any

from rlstash.pool.member import Member


def name(value: Any) -> str:
    if isinstance(value, Member):
        return value.name
    if not isinstance(value, str):
        raise TypeError(f"A name is a str or a member, not {value!r}.")
    if not value:
        raise ValueError("A name cannot be empty.")
    return str.__str__(value)


def integer(value: Any, what: str, least: int, most: int = 1 << 40) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an int, not {value!r}.") from None
    if not least <= number <= most:
        raise ValueError(f"{what} must be between {least} and {most}, not {number}.")
    return number


def size(value: Any, what: str) -> int:
    return integer(int(value) if isinstance(value, float) and value.is_integer() else value, what, 0, 1 << 62)


def result(names: Any, payoffs: Any) -> tuple[tuple[str, ...], tuple[float, ...]]:
    seated, paid = tuple(map(name, _per_player(names, "names"))), _per_player(payoffs, "payoffs")
    if len(seated) < 2 or len(seated) != len(paid):
        raise ValueError(
            f"A result has one name and one payoff for each of two or more players, but this has {len(seated)} names "
            f"and {len(paid)} payoffs: {seated!r} and {paid!r}."
        )
    try:
        finite = all(map(math.isfinite, paid))
    except (TypeError, OverflowError):
        raise TypeError(f"The payoffs of {seated!r} must be real numbers, not {paid!r}.") from None
    if not finite:
        raise ValueError(f"The payoffs of {seated!r} must be finite (no NaN or infinity), not {paid!r}.")
    return seated, tuple(map(float, paid))


def _per_player(values: Any, what: str) -> tuple[Any, ...]:
    if type(values) in (tuple, list):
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
