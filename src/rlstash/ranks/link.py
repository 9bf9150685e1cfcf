"""Messages between the ranks of one `Run`, and waits for them that end if the sender is lost."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import msgspec
from xxhash import xxh3_64_hexdigest

from rlstash.errors import RankError
from rlstash.ranks.job import Group, Mailbox
from rlstash.ranks.processes import Process, has_ended, this_process
from rlstash.text import named_ranks
from rlstash.threads import spawn_or_skip

log = logging.getLogger("rlstash")

T = TypeVar("T")

_POLL_SECONDS = 0.04
_POLLS_A_SECOND = 4000  # by all ranks together, since one server answers them
_FIRST_POLLS_A_SECOND = 10_000  # the same, while a wait is young
_POLLS_BETWEEN_CHECKS = 5  # of whether the senders are still there
_REMARK_SECONDS = 60
_EXIT_SECONDS = 10.0  # for an exit handler to make one more call


class Presence(NamedTuple):
    """What a rank says of itself."""

    process: Process
    beats: int = 0  # grows while it takes part in a call
    is_exiting: bool = False
    has_left: bool = False


class Cancelled(Exception):
    """Nobody wants the result of this wait any more."""


class Link:
    """One rank's end. Making it waits for rank 0, which waits for all.

    Attributes:
        poll_seconds: the longest pause between two looks for a message.
    """

    def __init__(self, group: Group) -> None:
        self.rank = group.rank
        self.members = group.members
        self.size = len(group.members)
        self.poll_seconds = max(_POLL_SECONDS, self.size / _POLLS_A_SECOND)
        self._patience = group.patience
        self._presence = Presence(this_process())
        self._break: RankError | None = None
        self._keys = _Keys(group.mailbox, f"rlstash.{xxh3_64_hexdigest(msgspec.msgpack.encode(list(group.members)))}")
        if self.rank == 0:
            self._welcome_all()
        else:
            self._ask_to_join()

    def put(self, key: str, value: object) -> None:
        with self._unless_broken():
            self._keys.put(key, value)

    def get(self, key: str, kind: type[T]) -> T | None:
        with self._unless_broken():
            return self._keys.get(key, kind)

    def delete(self, key: str) -> None:
        with self._unless_broken():
            self._keys.delete(key)

    def wait_for(
        self,
        senders: list[int],
        look: Callable[[int], T | None],
        doing: str,
        cancel: threading.Event | None = None,
        patience: float | None = None,
    ) -> dict[int, T]:
        """Return what `look` finds for each of the ranks, once it finds something for all.

        Args:
            doing: what the senders are awaited for, as in "save step 5".
        """
        found: dict[int, T] = {}
        missing = senders[::-1]
        watch = _Watch(doing, patience or self._patience)
        next_check = watch.began + _POLLS_BETWEEN_CHECKS * self.poll_seconds
        while True:
            while missing and (value := look(missing[-1])) is not None:
                found[missing.pop()] = value
            if not missing:
                return found
            if cancel is not None and cancel.is_set():
                raise Cancelled
            if time.monotonic() >= next_check:
                presences = {rank: self.get(f"presence.{rank}", Presence) for rank in missing}
                ended = {rank for rank, presence in presences.items() if self._has_ended(presence)}
                # Only now, since a rank may send and then end.
                found |= {rank: value for rank in missing if (value := look(rank)) is not None}
                missing = [rank for rank in missing if rank not in found]
                watch.check({rank: presences[rank] for rank in reversed(missing)}, ended)
                next_check = time.monotonic() + _POLLS_BETWEEN_CHECKS * self.poll_seconds
            waited = time.monotonic() - watch.began
            time.sleep(min(self.poll_seconds, max(self.size / _FIRST_POLLS_A_SECOND, waited / 16)))

    def beat_until(self, stop: threading.Event) -> None:
        """Show the others that this rank is at work, however long that takes."""

        def beat() -> None:
            with suppress(RankError):  # the call will find that out too
                while not stop.wait(self._patience / 4):
                    self._say(beats=self._presence.beats + 1)

        if self._presence.is_exiting:  # an exit handler saves once more
            self._say(is_exiting=False)
        spawn_or_skip(beat)

    def leave(self, is_exiting: bool = False) -> None:
        """Tell the others not to wait for this rank, or at an exit not for long."""
        if not self._presence.has_left:
            with suppress(RankError):  # then none can
                self._say(is_exiting=is_exiting, has_left=not is_exiting)

    @contextmanager
    def _unless_broken(self) -> Iterator[None]:
        """After one lost message, ranks could wait for each other in different calls. So this one leaves for good."""
        if self._break is not None:
            raise RankError(*self._break.args)
        try:
            yield
        except RankError as error:
            self._break = error
            with suppress(RankError):
                self._keys.put(f"presence.{self.rank}", self._presence._replace(has_left=True))
            raise

    def _say(self, **changes: Any) -> None:
        self._presence = self._presence._replace(**changes)
        self.put(f"presence.{self.rank}", self._presence)

    def _has_ended(self, presence: Presence | None) -> bool:
        return presence is not None and (presence.has_left or has_ended(presence.process, self._presence.process))

    # A store may outlive a job, and serve its restart. So each `Run` gets keys of its own, under a new prefix, and a
    # rank takes that prefix only as the answer to a question that it has just made up.

    def _ask_to_join(self) -> None:
        lobby = self._keys
        question = os.urandom(8).hex()
        lobby.put(f"question.{self.rank}", question)
        prefix = self.wait_for([0], lambda _: lobby.get(f"answer.{question}", str), "make the Run")[0]
        lobby.delete(f"question.{self.rank}")
        lobby.delete(f"answer.{question}")
        self._keys = lobby._replace(prefix=prefix)
        self._say()

    def _welcome_all(self) -> None:
        lobby = self._keys
        self._keys = lobby._replace(prefix=f"rlstash.{os.urandom(8).hex()}")
        self._say()
        answered = set()

        def has_joined(rank: int) -> Presence | None:
            question = lobby.get(f"question.{rank}", str)
            if question is not None and question not in answered:
                answered.add(question)
                lobby.put(f"answer.{question}", self._keys.prefix)
            return self.get(f"presence.{rank}", Presence)

        others = list(range(1, self.size))
        for rank in others:  # so that those who are there already need not wait for each other
            has_joined(rank)
        self.wait_for(others, has_joined, "make the Run")


class _Keys(NamedTuple):
    """The part of a mailbox under one prefix, with values of any plain type."""

    mailbox: Mailbox
    prefix: str

    def put(self, key: str, value: object) -> None:
        with _contact():
            self.mailbox.put(f"{self.prefix}.{key}", msgspec.msgpack.encode(value))

    def get(self, key: str, kind: type[T]) -> T | None:
        with _contact():
            data = self.mailbox.get(f"{self.prefix}.{key}")
        return None if data is None else msgspec.msgpack.decode(data, type=kind)

    def delete(self, key: str) -> None:
        with _contact():
            self.mailbox.delete(f"{self.prefix}.{key}")


class _Watch:
    """Decides when one wait is in vain."""

    def __init__(self, doing: str, patience: float) -> None:
        self.began = time.monotonic()
        self._doing = doing
        self._patience = patience
        self._last_signs: dict[int, tuple[Presence | None, float]] = {}
        self._has_remarked = False

    def check(self, awaited: Mapping[int, Presence | None], ended: set[int]) -> None:
        now = time.monotonic()
        silences = {}
        for rank, presence in awaited.items():
            last_presence, since = self._last_signs.setdefault(rank, (presence, self.began))
            if presence != last_presence:
                self._last_signs[rank] = presence, now
                since = now
            silences[rank] = now - since
            if presence is not None and presence.is_exiting and silences[rank] > _EXIT_SECONDS:
                ended = ended | {rank}
        if lost := [rank for rank in awaited if rank in ended]:
            raise RankError(
                f"Cannot {self._doing}: {named_ranks(lost)} ended, or closed the Run, before that was done."
            )
        if late := [rank for rank, seconds in silences.items() if seconds > self._patience]:
            raise RankError(
                f"Cannot {self._doing}: {named_ranks(late)} did not join in for {self._patience:g} s, the job's "
                "timeout. Every rank must make the same calls on a Run with `ranks`."
            )
        if silences and now - self.began > _REMARK_SECONDS and not self._has_remarked:
            self._has_remarked = True
            log.warning(
                "Waiting for %s to %s. Every rank must make the same calls.", named_ranks(list(awaited)), self._doing
            )


@contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise RankError(
            f"The other ranks cannot be reached. Rank 0 or the launcher may have ended: {reason}"
        ) from error
