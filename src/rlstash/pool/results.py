"""Match results in memory: columns that grow by one row per `record`."""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from rlstash.members.roster import to_bytes, to_text

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


class Result(NamedTuple):
    names: tuple[str, ...]
    payoffs: tuple[float, ...]
    games: int
    symmetric: bool
    match_id: bytes | None
    time: int  # nanoseconds since 1970


class Batch(msgspec.Struct):
    """Consecutive results of one writer, as they are stored. The columns are little-endian."""

    writer: int
    first: int
    players: int
    names: list[bytes]
    seats: bytes
    payoffs: bytes
    games: bytes
    times: bytes
    symmetric: bytes
    match_ids: list[bytes | None]

    @classmethod
    def of(cls, writer: int, first: int, results: Sequence[Result]) -> "Batch":
        names, payoffs, games, symmetric, match_ids, times = zip(*results, strict=True)
        numbers: dict[str, int] = {}
        seats = [numbers.setdefault(name, len(numbers)) for name in itertools.chain.from_iterable(names)]
        columns = [(seats, "<u4"), (payoffs, "<f8"), (games, "<i8"), (times, "<i8"), (symmetric, "u1")]
        a, b, c, d, e = (np.array(column, dtype).tobytes() for column, dtype in columns)
        return cls(writer, first, len(names[0]), list(map(to_bytes, numbers)), a, b, c, d, e, list(match_ids))


class Cells(NamedTuple):
    """Results summed per match-up."""

    seats: Ints  # (match-ups, players): the numbers of names
    totals: Floats  # (match-ups, players)
    games: Ints


class Results:
    """The columns are `array`s, which append and index at Python's speed and convert to NumPy by a copy."""

    def __init__(self) -> None:
        self.players = 0  # until the first result
        self.names: list[str] = []
        self.numbers: dict[str, int] = {}
        self.seats, self.payoffs = array("q"), array("d")  # `players` items per row
        self.games, self.times, self.writers, self.symmetric = array("q"), array("q"), array("q"), array("b")
        self.matches: dict[bytes, int] = {}  # the row that counts for each match id; the others have 0 games
        self.revoked = 0  # rows that counted until an earlier result with their id came in

    def __len__(self) -> int:
        return len(self.games)

    def number(self, name: str) -> int:
        if name not in self.numbers:
            self.numbers[name] = len(self.names)
            self.names.append(name)
        return self.numbers[name]

    def moment(self, row: int) -> tuple[int, int]:
        """The order of results, on which all processes agree."""
        return self.times[row], self.writers[row]

    def seats_in(self, row: int) -> "array[int]":
        """Return the numbers of the names in a row, seat by seat."""
        start = row * self.players
        return self.seats[start : start + self.players]

    def payoff_of(self, number: int, row: int) -> float:
        """Return a name's payoff in a row: the mean, if it had several seats."""
        start = row * self.players
        seats = self.seats[start : start + self.players]
        if seats.count(number) == 1:
            return self.payoffs[start + seats.index(number)]
        own = [self.payoffs[start + seat] for seat in range(self.players) if seats[seat] == number]
        return sum(own) / len(own)

    def append(self, writer: int, result: Result) -> None:
        self.players = len(result.names)
        if result.match_id is not None:
            self.matches[result.match_id] = len(self)
        self.seats.extend(map(self.number, result.names))
        self.payoffs.extend(result.payoffs)
        self.times.append(result.time)
        self.writers.append(writer)
        self.symmetric.append(result.symmetric)
        self.games.append(result.games)

    def extend(self, batch: Batch, wanted: NDArray[np.bool_]) -> None:
        start, self.players = len(self), batch.players
        numbers = np.array([self.number(to_text(name)) for name in batch.names])
        for column, values in (
            (self.seats, numbers[np.frombuffer(batch.seats, "<u4")]),
            (self.payoffs, np.frombuffer(batch.payoffs, "<f8")),
            (self.times, np.frombuffer(batch.times, "<i8")),
            (self.writers, np.full(len(wanted), batch.writer)),
            (self.symmetric, np.frombuffer(batch.symmetric, "u1")),
            (self.games, np.frombuffer(batch.games, "<i8")),
        ):
            column.frombytes(values.reshape(len(wanted), -1)[wanted].astype(column.typecode).tobytes())
        for row, match_id in enumerate(itertools.compress(batch.match_ids, wanted.tolist()), start):
            if match_id is not None and (rival := self.matches.setdefault(match_id, row)) != row:
                self.matches[match_id], loser = sorted((rival, row), key=self.moment)
                self.games[loser] = 0
                self.revoked += loser < start

    def rows_with(self, number: int, start: int) -> Sequence[int]:
        """Return the rows from `start` on in which a name sat."""
        players = self.players
        if len(self) - start < 16:  # not worth a call into NumPy
            return [row for row in range(start, len(self)) if number in self.seats[row * players : (row + 1) * players]]
        seats = np.array(self.seats[start * players :]).reshape(-1, players)
        rows = np.flatnonzero((seats == number).any(axis=1))
        return list((rows[np.argsort(np.array(self.times[start:])[rows], kind="stable")] + start).tolist())

    def cells(self, *, mirrored: bool, until: int | None = None) -> Cells:
        """Sum the results up to a time. `mirrored` counts a symmetric one in each of its seatings."""
        players, times, games = self.players or 2, np.array(self.times), np.array(self.games)
        rows = np.lexsort((np.array(self.writers), times))  # one order of summing gives all processes the same bits
        rows = rows[(games[rows] > 0) & (until is None or times[rows] <= until)]
        seats, games = np.array(self.seats).reshape(-1, players)[rows], games[rows]
        totals = np.array(self.payoffs).reshape(-1, players)[rows] * games[:, None]
        symmetric = np.array(self.symmetric, bool)[rows]
        if mirrored and symmetric.any():
            parts = [(seats, totals, games), *_mirrors(seats[symmetric], totals[symmetric], games[symmetric])]
            seats, totals, games = map(np.concatenate, zip(*parts, strict=True))
        cell = np.zeros(len(seats), np.int64)
        for seat in seats.T:  # renumbered at each seat, so that no number of players overflows
            _, first, cell = np.unique(cell * len(self.names) + seat, return_index=True, return_inverse=True)
        summed = np.stack([np.bincount(cell, column) for column in totals.T], axis=1).astype(np.float64)
        return Cells(seats[first], summed, np.bincount(cell, games).astype(np.int64))

    def positions(self, names: Sequence[str]) -> Ints:
        """Return each name number's position in `names`, or -1."""
        index = {name: position for position, name in enumerate(names)}
        return np.array([index.get(name, -1) for name in self.names], np.int64)


def _mirrors(seats: Any, totals: Any, games: Any) -> Iterator[tuple[Ints, Floats, Ints]]:
    """Yield every other seating. Seats of one name keep their order, so that each seating comes once."""
    for order in itertools.islice(itertools.permutations(range(seats.shape[1])), 1, None):
        new = np.ones(len(seats), bool)
        for one, other in itertools.combinations(order, 2):
            if one > other:
                new &= seats[:, one] != seats[:, other]
        yield seats[new][:, order], totals[new][:, order], games[new]
