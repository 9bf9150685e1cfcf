"""Reading a run while others change it.

A listing is no snapshot. It may name a file that is deleted before it is read. It may miss both the old checkpoint and
the new one that replaces it. And a run that is being created looks like a folder of unknown files.
"""

from collections.abc import Callable
from typing import TypeVar

from rlstash.errors import UNREADABLE, CheckpointNotFound

T = TypeVar("T")

_ATTEMPTS = 20


class StaleListing(Exception):
    """The location has changed since it was listed. It never leaves `despite_races`."""


def despite_races(attempt: Callable[[], T], where: object) -> T:
    """Call `attempt`, which lists `where` afresh, until it has an outcome that no race explains.

    A `StaleListing` starts it again. An error that says "absent" or "unreadable" is believed the second time.
    """
    failed_before = False
    for _ in range(_ATTEMPTS):
        try:
            return attempt()
        except StaleListing:
            continue
        except UNREADABLE:
            if failed_before:
                raise
            failed_before = True
    raise CheckpointNotFound(
        f"The Keep rule of {str(where)!r} deletes checkpoints faster than they can be read. "
        "Tag one, or use rlstash.follow, which holds each one while you use it. Both need write access."
    )
