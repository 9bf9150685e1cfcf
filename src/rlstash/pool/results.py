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

_STORED_TYPES = {"seats": "<u4", "payoffs": "<f8", "games": "<i8", "times": "<i8", "symmetric": "u1"}
_FEW_ROWS = 16  # fewer are not worth a call into NumPy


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
        return cls(
            writer=writer,
            first=first,
            players=len(names[0]),
            names=list(map(to_bytes, numbers)),
            seats=_stored("seats", seats),
            payoffs=_stored("payoffs", payoffs),
            games=_stored("games", games),
            times=_stored("times", times),
            symmetric=_stored("symmetric", symmetric),
            match_ids=list(match_ids),
        )

    @property
    def stop(self) -> int:
        """The sequence number after the last."""
        return self.first + len(self.match_ids)

    def column(self, name: str) -> NDArray[Any]:
        return np.frombuffer(getattr(self, name), _STORED_TYPES[name])

    def has_whole_columns(self) -> bool:
        """Tell whether each column is as long as the numbers of rows and of players say."""
        for name, dtype in _STORED_TYPES.items():
            per_row = self.players if name in ("seats", "payoffs") else 1
            if len(getattr(self, name)) != len(self.match_ids) * per_row * np.dtype(dtype).itemsize:
                return False
        return True


def _stored(column: str, values: Sequence[Any]) -> bytes:
    return np.array(values, _STORED_TYPES[column]).tobytes()


class Cells(NamedTuple):
    """Results summed per match-up, or on their way to that."""

    seats: Ints  # (match-ups, players): the numbers of names
    totals: Floats  # (match-ups, players)
    games: Ints

    def select(self, rows: NDArray[np.bool_]) -> "Cells":
        return Cells(self.seats[rows], self.totals[rows], self.games[rows])


class Results:
    """The columns are `array`s, which append and index at Python's speed and convert to NumPy by a copy."""

    def __init__(self) -> None:
        self.players = 0  # until the first result
        self.names: list[str] = []  # a name's number is its position here
        self.numbers: dict[str, int] = {}
        self.seats = array("q")  # `players` numbers of names per row
        self.payoffs = array("d")  # `players` per row too
        self.games = array("q")
        self.times = array("q")
        self.writers = array("q")
        self.symmetric = array("b")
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
        """Append the `wanted` rows of a batch."""
        start = len(self)
        self.players = batch.players
        numbers = np.array([self.number(to_text(name)) for name in batch.names])

        def extend_column(column: "array[Any]", values: NDArray[Any]) -> None:
            rows = values.reshape(len(wanted), -1)[wanted]
            column.frombytes(rows.astype(column.typecode).tobytes())

        extend_column(self.seats, numbers[batch.column("seats")])
        extend_column(self.payoffs, batch.column("payoffs"))
        extend_column(self.times, batch.column("times"))
        extend_column(self.writers, np.full(len(wanted), batch.writer))
        extend_column(self.symmetric, batch.column("symmetric"))
        extend_column(self.games, batch.column("games"))

        for row, match_id in enumerate(itertools.compress(batch.match_ids, wanted.tolist()), start):
            if match_id is None:
                continue
            rival = self.matches.setdefault(match_id, row)
            if rival != row:
                earlier, later = sorted((rival, row), key=self.moment)
                self.matches[match_id] = earlier
                self.games[later] = 0
                if later < start:
                    self.revoked += 1

    def rows_with(self, number: int, start: int) -> Sequence[int]:
        """Return the rows from `start` on in which a name sat. Where they are many, they come in order of time."""
        if len(self) - start < _FEW_ROWS:
            return [row for row in range(start, len(self)) if number in self.seats_in(row)]
        seats = np.array(self.seats[start * self.players :]).reshape(-1, self.players)
        rows = np.flatnonzero((seats == number).any(axis=1))
        times = np.array(self.times[start:])[rows]
        in_order = rows[np.argsort(times, kind="stable")] + start
        return list(in_order.tolist())

    def cells(self, *, mirrored: bool, until: int | None = None) -> Cells:
        """Sum the results up to a time. `mirrored` counts a symmetric one in each of its seatings."""
        players = self.players or 2
        times = np.array(self.times)
        games = np.array(self.games)
        rows = np.lexsort((np.array(self.writers), times))  # one order of summing gives all processes the same bits
        rows = rows[games[rows] > 0]
        if until is not None:
            rows = rows[times[rows] <= until]
        seats = np.array(self.seats).reshape(-1, players)[rows]
        means = np.array(self.payoffs).reshape(-1, players)[rows]
        counted = Cells(seats, means * games[rows, None], games[rows])
        symmetric = np.array(self.symmetric, bool)[rows]
        if mirrored and symmetric.any():
            parts = [counted, *_other_seatings(counted.select(symmetric))]
            counted = Cells(*map(np.concatenate, zip(*parts, strict=True)))
        return _sum_by_seating(counted, len(self.names))

    def positions(self, names: Sequence[str]) -> Ints:
        """Return each name number's position in `names`, or -1."""
        index = {name: position for position, name in enumerate(names)}
        return np.array([index.get(name, -1) for name in self.names], np.int64)


def _other_seatings(cells: Cells) -> Iterator[Cells]:
    """Yield every other seating. Seats of one name keep their order, so that each seating comes once."""
    orders = itertools.permutations(range(cells.seats.shape[1]))
    next(orders)  # the seating as it is
    for order in orders:
        is_new = np.ones(len(cells.games), bool)
        for one, other in itertools.combinations(order, 2):
            if one > other:
                is_new &= cells.seats[:, one] != cells.seats[:, other]
        new = cells.select(is_new)
        yield Cells(new.seats[:, order], new.totals[:, order], new.games)


def _sum_by_seating(rows: Cells, names: int) -> Cells:
    cell_of_row = np.zeros(len(rows.games), np.int64)
    for numbers in rows.seats.T:  # renumbered at each seat, so that no number of players overflows
        _, first_rows, cell_of_row = np.unique(cell_of_row * names + numbers, return_index=True, return_inverse=True)
    totals = np.stack([np.bincount(cell_of_row, column) for column in rows.totals.T], axis=1)
    games = np.bincount(cell_of_row, rows.games)
    return Cells(rows.seats[first_rows], totals.astype(np.float64), games.astype(np.int64))
