"""One thing that all ranks do together. Each reports to rank 0, which tells all the same outcome."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import msgspec

from rlstash import errors
from rlstash.errors import CorruptCheckpoint, RankError, RanksDisagree
from rlstash.ranks.link import Link
from rlstash.text import encodable, listed, named_ranks

T = TypeVar("T")

_HAS_ENDED_A_CALL = "_has_ended_a_call"
_RECEIPT_SECONDS = 5.0
_LONGEST_FAILURE = 4000  # characters
_ERRORS = {name: cls for name, cls in vars(errors).items() if isinstance(cls, type) and issubclass(cls, errors.Error)}


class Failure(msgspec.Struct):
    """An error, on its way to the other ranks."""

    rank: int
    kind: str
    text: str

    @classmethod
    def of(cls, error: BaseException, rank: int, doing: str) -> "Failure":
        kind = next((each.__name__ for each in type(error).__mro__ if each in _ERRORS.values()), RankError.__name__)
        text = str(error) if isinstance(error, errors.Error) else f"{type(error).__name__}: {error}"
        if not isinstance(error, RankError):  # which names the rank at fault
            text = f"Rank {rank} could not {doing}. {text}"
        return cls(rank, kind, encodable(text[:_LONGEST_FAILURE]))

    def is_damage(self) -> bool:
        return self.kind == CorruptCheckpoint.__name__

    def error(self) -> errors.Error:
        return _ERRORS[self.kind](self.text)


class Abandoned(Exception):
    """Another rank has given up the call, or is making another. The outcome will say why."""


class _Report(msgspec.Struct):
    doing: str
    value: Any = None
    failure: Failure | None = None


class _Outcome(msgspec.Struct):
    value: Any = None
    failure: Failure | None = None


class Call:
    """Any one thread ends it, in one of three ways.

    `conclude` waits for all ranks, and returns their result or raises their error. `fail` waits too, so that it can
    raise the error that matters most. `abort` waits for none, since they may be in a collective with this rank.

    Args:
        key: names it among the link's calls, alike on all ranks.
        doing: what it is, as in "save step 5". Ranks that differ in this get an error.
        cancel: ends its waits with `Cancelled`. Only a call without one may take longer than the job's timeout.

    Attributes:
        failure: why it has failed, if that is known.
    """

    def __init__(self, link: Link, key: str, doing: str, cancel: threading.Event | None = None) -> None:
        self.link = link
        self.doing = doing
        self.failure: Failure | None = None
        self.has_ended = threading.Event()
        self._key = key
        self._cancel = cancel
        self._sent: list[str] = []
        if cancel is None:
            link.beat_until(self.has_ended)

    def send(self, topic: str, value: object) -> None:
        """Leave a message for any rank to `receive`."""
        self._put(f"{topic}.{self.link.rank}", (self.doing, value))

    def receive(self, sender: int, topic: str, kind: type[T]) -> T:
        """Wait for a message, or raise `Abandoned` if it will not come."""
        key = f"{self._key}.{topic}.{sender}"

        def look(_: int) -> tuple[str, Any] | None:
            message = self.link.get(key, tuple[str, Any])
            if message is None and self._report_of(sender) is not None:  # which follows all its messages
                return self.link.get(key, tuple[str, Any]) or ("", None)
            return message

        doing, value = self.link.wait_for([sender], look, self.doing, self._cancel)[sender]
        if doing != self.doing:
            raise Abandoned
        return msgspec.convert(value, kind)

    def conclude(self, value: object, decide: Callable[[list[Any]], object]) -> Any:
        """Report `value`. Rank 0 gives all ranks' to `decide`, whose result is returned on each, as plain data."""
        return self._end(_Report(self.doing, value), decide, own_error=None)

    def fail(self, error: Exception) -> None:
        """Report an error, wait for the others, and raise it, or whatever has caused it."""
        failure = None if isinstance(error, Abandoned) else Failure.of(error, self.link.rank, self.doing)
        self._end(_Report(self.doing, failure=failure), _never_decided, error if failure else None)

    def abort(self, error: BaseException) -> None:
        """Make the others raise, and do not wait for them."""
        self.failure = Failure.of(error, self.link.rank, self.doing)
        vars(error)[_HAS_ENDED_A_CALL] = True
        with self._ending(), suppress(RankError):
            self._put(f"report.{self.link.rank}", _Report(self.doing, failure=self.failure))
            if self.link.rank == 0:
                self._put("outcome", _Outcome(failure=self.failure))

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """End the call if the block raises."""
        try:
            yield
        except Exception as error:
            self.fail(error)
            raise
        except BaseException as error:
            self.abort(error)
            raise

    def _end(self, report: _Report, decide: Callable[[list[Any]], object], own_error: Exception | None) -> Any:
        with self._ending():
            try:
                self._put(f"report.{self.link.rank}", report)
                outcome = self._lead(decide) if self.link.rank == 0 else self._hear_outcome()
            except RankError:
                if own_error is None:
                    raise
                raise own_error from own_error.__cause__
            self.failure = outcome.failure
            if self.failure is None:
                with suppress(RankError):
                    self._tidy()
                return outcome.value
            # A resume goes on after damage. So all must raise that, or none.
            another_met_worse = isinstance(own_error, CorruptCheckpoint) and not self.failure.is_damage()
            if own_error is None or another_met_worse:
                raise self.failure.error() from None
            raise own_error

    def _lead(self, decide: Callable[[list[Any]], object]) -> _Outcome:
        try:
            by_rank = self.link.wait_for(list(range(self.link.size)), self._report_of, self.doing, self._cancel)
            reports = [by_rank[rank] for rank in range(self.link.size)]
            failure = _first_failure(reports)
            value = None if failure else decide([report.value for report in reports])
            outcome = _Outcome(msgspec.to_builtins(value, builtin_types=[bytes]), failure)
        except BaseException as error:
            self.failure = Failure.of(error, 0, self.doing)
            self._announce(_Outcome(failure=self.failure), [])
            raise
        self._announce(outcome, [rank for rank, report in enumerate(reports) if rank and not report.failure])
        return outcome

    def _announce(self, outcome: _Outcome, waiting: list[int]) -> None:
        """Stay until the waiting ranks have it, since the job's store may end with this process."""

        def receipt_of(rank: int) -> bool | None:
            return self.link.get(f"{self._key}.receipt.{rank}", bool)

        with suppress(RankError):
            self._put("outcome", outcome)
            self._sent.remove(f"{self._key}.outcome")
            self.link.wait_for(waiting, receipt_of, self.doing, self._cancel, _RECEIPT_SECONDS)
            self._sent += [f"{self._key}.outcome", *(f"{self._key}.receipt.{rank}" for rank in waiting)]

    def _hear_outcome(self) -> _Outcome:
        key = f"{self._key}.outcome"
        outcome = self.link.wait_for([0], lambda _: self.link.get(key, _Outcome), self.doing, self._cancel)[0]
        with suppress(RankError):
            self.link.put(f"{self._key}.receipt.{self.link.rank}", True)
        return outcome

    def _report_of(self, rank: int) -> _Report | None:
        return self.link.get(f"{self._key}.report.{rank}", _Report)

    def _put(self, name: str, value: object) -> None:
        self._sent.append(f"{self._key}.{name}")
        self.link.put(f"{self._key}.{name}", value)

    def _tidy(self) -> None:
        """Only after a success is every message known to have been read."""
        for key in self._sent:
            self.link.delete(key)

    @contextmanager
    def _ending(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            vars(error)[_HAS_ENDED_A_CALL] = True
            raise
        finally:
            self.has_ended.set()


def has_ended_a_call(error: BaseException) -> bool:
    """If so, the other ranks have an error too, and need not be told."""
    return _HAS_ENDED_A_CALL in vars(error)


def _first_failure(reports: list[_Report]) -> Failure | None:
    failures = [report.failure for report in reports if report.failure]
    if failures:
        return next((failure for failure in failures if not failure.is_damage()), failures[0])
    ranks_by_call = defaultdict(list)
    for rank, report in enumerate(reports):
        ranks_by_call[report.doing].append(rank)
    if len(ranks_by_call) == 1:
        return None
    calls = listed((f"{named_ranks(ranks)} came to {doing}" for doing, ranks in ranks_by_call.items()), 4)
    text = f"The ranks differ: {calls}. Every rank must make the same calls, and none may save a different step."
    return Failure(0, RanksDisagree.__name__, text)


def _never_decided(values: list[Any]) -> None:
    raise AssertionError("a call that a rank has failed has no result")
