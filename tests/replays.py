"""Replays of the usual kinds, and a picture of a value that shows its types and its sharing."""

import dataclasses
import enum
import itertools
from collections import OrderedDict, defaultdict, deque, namedtuple
from numbers import Number
from types import SimpleNamespace

import numpy as np

from rlstash.tree.adapter import attributes

ROWS = 600

Transition = namedtuple("Transition", "obs action reward next_obs done")


class Move(enum.Enum):
    LEFT = 0
    RIGHT = 1


@dataclasses.dataclass
class Step:
    obs: object
    action: object
    reward: object
    next_obs: object
    done: object


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenStep:
    obs: object
    action: object
    reward: object
    next_obs: object
    done: object


def fields(*values):
    return dict(zip(Transition._fields, values, strict=True))


ROW_TYPES = {
    "namedtuple": Transition,
    "tuple": lambda *values: values,
    "list": lambda *values: list(values),
    "dict": fields,
    "OrderedDict": lambda *values: OrderedDict(fields(*values)),
    "namespace": lambda *values: SimpleNamespace(**fields(*values)),
    "dataclass": Step,
    "frozen dataclass with slots": FrozenStep,
}


def vector(rng):
    return rng.standard_normal(8, np.float32)


def episodes(rng, row=Transition, observe=vector):
    """Yield them without end. Each observation is the one before's `next_obs`, and the last is None."""
    while True:
        seen = [observe(rng) for _ in range(rng.integers(1, 60))] + [None]
        steps = itertools.pairwise(seen)
        yield [row(obs, int(rng.integers(4)), rng.random(), after, after is None) for obs, after in steps]


def transitions(seed=0, row=Transition, observe=vector):
    for episode in episodes(np.random.default_rng(seed), row, observe):
        yield from episode


def replay(row=Transition, observe=vector, rows=ROWS):
    source = transitions(0, row, observe)
    return deque((next(source) for _ in range(rows)), maxlen=rows)


def of_every_column():
    """A small state that has each kind of column, if so few rows may go by columns."""
    batch = np.ones((3, 2))
    rows = [Transition(batch[index], Move.LEFT, np.float32(1), batch[index], "é") for index in range(3)]
    table = {(0, b"a"): {1: [0.5, None]}, (1, b""): {"name": b"b", "other": 1j}}
    return {"rows": deque([*rows, rows[0]]), "last": rows[-1].obs, "table": table}


def picture(value, seen=None):
    """Two values have equal pictures if they have the same types and bits, and the same parts are one object."""
    seen = {} if seen is None else seen
    cls = type(value)
    if cls in (type(None), bool, int, float, str, bytes) or isinstance(value, enum.Enum | Number | np.generic):
        return cls, repr(value)
    if not isinstance(value, tuple | frozenset):
        if id(value) in seen:
            return "again", seen[id(value)][0]
        seen[id(value)] = len(seen), value

    def inside(values):
        return [picture(each, seen) for each in values]

    if isinstance(value, np.ndarray):
        return cls, value.dtype, value.shape, inside(value.flat) if value.dtype == object else value.tobytes()
    if hasattr(value, "dtype"):
        return cls, value.dtype, tuple(value.shape), str(value.tolist())
    if isinstance(value, set | frozenset):
        return cls, sorted(map(repr, value))
    if isinstance(value, dict):
        factory = value.default_factory.__name__ if cls is defaultdict else None
        return cls, factory, inside(value), inside(value.values())
    if isinstance(value, list | tuple | deque):
        return cls, getattr(value, "maxlen", None), inside(value)
    return cls, list(attributes(value)), inside(attributes(value).values())
