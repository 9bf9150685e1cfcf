"""Agreeing on a turn of the training loop at which all ranks act, with no message and no wait in the other turns.

A thread on each rank listens for a request. Then it names the next turn that its loop has not passed, and holds the
loop there until the outcome is known. The latest of these turns is the one.
"""

import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from rlstash.errors import RankError
from rlstash.ranks.calls import Call
from rlstash.ranks.link import Cancelled, Link
from rlstash.threads import spawn_or_skip

_POLLS_OF_NOTICE = 2  # by then every rank has seen a request


class Turns:
    """Every rank's loop calls `take` equally often.

    Attributes:
        alarm: a time on `time.monotonic`, at which this rank asks for a turn with no reason given. It rings once.
    """

    def __init__(self, link: Link) -> None:
        self.alarm: float | None = None
        self._link = link
        self._reasons: Callable[[], list[int]] = list
        self._changed = threading.Condition()  # guards the next five
        self._passed = 0
        self._held_from: int | None = None  # the turn that this rank has named, while the outcome is open
        self._agreed: dict[int, set[int]] = {}  # the reasons, by turn
        self._known_reasons: set[int] = set()  # they need no further request
        self._failure: RankError | None = None
        self._stops = 0  # each gives the next listener keys of its own
        self._listener: Future[None] | None = None
        self._wake = threading.Event()
        self._cancel = threading.Event()

    def listen(self, reasons: Callable[[], list[int]]) -> None:
        """Begin to answer requests. A new number from `reasons` asks for the earliest turn that all can still make."""
        if self._listener is None:
            self._reasons = reasons
            self._cancel.clear()
            self._listener = spawn_or_skip(self._listen)

    def take(self) -> set[int] | None:
        """Pass a turn. If it is an agreed one, return the reasons that ranks gave for it."""
        with self._changed:
            turn = self._passed + 1
            while self._failure is None and self._must_wait(turn):
                self._wake.set()
                self._changed.wait()
            self._passed = turn
            if self._failure is not None and turn not in self._agreed:
                raise self._failure.with_traceback(None)
            return self._agreed.pop(turn, None)

    def forget(self, reasons: set[int]) -> None:
        """Say that these have been dealt with, so that they count anew."""
        with self._changed:
            self._known_reasons -= reasons

    def stop(self) -> set[int]:
        """Stop listening, as all ranks must at this point. Return the reasons of the agreed turns that never came."""
        self.cancel()
        if self._listener is not None:
            self._listener.result()
        reasons: set[int] = set().union(*self._agreed.values())
        self._listener = None
        self._failure = None
        self._passed = 0
        self._agreed = {}
        self._known_reasons = set()
        self._stops += 1
        return reasons

    def cancel(self) -> None:
        self._cancel.set()
        self._wake.set()

    def _must_wait(self, turn: int) -> bool:
        if self._held_from is not None and turn >= self._held_from:
            return True
        return self._listener is not None and bool(self._new_reasons())

    def _new_reasons(self) -> set[int]:
        return set(self._reasons()) - self._known_reasons

    def _listen(self) -> None:
        try:
            with suppress(Cancelled):
                for number in itertools.count():
                    self._await_request_and_agree(f"turn.{self._stops}.{number}")
        except RankError as error:
            self._failure = error
        finally:
            with self._changed:
                self._held_from = None
                self._changed.notify_all()

    def _await_request_and_agree(self, key: str) -> None:
        link = self._link
        # If all answer at the same time, none holds its loop until another looks. Hosts' clocks may differ, though.
        notice = _POLLS_OF_NOTICE * link.poll_seconds
        answer_at = self._await_request(f"{key}.request", notice)
        self._wake.wait(min(answer_at - time.time(), notice))
        with self._changed:
            self._held_from = self._passed + 1
            own = self._held_from, self._new_reasons()

        turn, reasons = Call(link, key, "agree on when to save", self._cancel).conclude(own, _latest)
        with self._changed:
            self._agreed.setdefault(turn, set()).update(reasons)
            self._known_reasons.update(reasons)
            self._held_from = None
            self._changed.notify_all()
        if link.rank == 0:
            link.delete(f"{key}.request")

    def _await_request(self, key: str, notice: float) -> float:
        """Return when to answer it, on `time.time`. The alarm is in no hurry, and gives notice."""
        while True:
            self._wake.clear()
            if self._cancel.is_set():
                raise Cancelled
            is_urgent = bool(self._new_reasons())
            alarm = self.alarm
            if is_urgent or (alarm is not None and time.monotonic() >= alarm):
                self.alarm = None
                answer_at = 0.0 if is_urgent else time.time() + notice
                self._link.put(key, answer_at)
                return answer_at
            request = self._link.get(key, float)
            if request is not None:
                return request
            self._wake.wait(self._link.poll_seconds)


def _latest(named: list[tuple[int, list[int]]]) -> tuple[int, list[int]]:
    return max(turn for turn, _ in named), sorted({reason for _, reasons in named for reason in reasons})
