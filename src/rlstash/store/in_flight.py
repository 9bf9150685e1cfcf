"""The saves of this process that are still being committed, so that it can wait for them before it ends."""

import logging
import os
from concurrent.futures import Future

from rlstash import exiting

log = logging.getLogger("rlstash")

_unreported: set[Future[None]] = set()  # saves in flight, and failures that nobody has been told of
_last_saves: dict[Future[None], str] = {}  # each run's last, with its URL, until it succeeds or its failure is raised
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unreported.clear)
    os.register_at_fork(after_in_child=_last_saves.clear)


def add(commit: Future[None], url: str) -> None:
    """Track a commit to the run at `url` until it succeeds, or its failure is raised."""
    for earlier, earlier_url in _last_saves.copy().items():
        if earlier_url == url:
            _last_saves.pop(earlier, None)
    _last_saves[commit] = url
    _unreported.add(commit)
    commit.add_done_callback(_forget_unless_failed)
    if exiting.has_begun():  # our own exit handler may have had its turn
        join_at_exit()


def forget(commit: Future[None]) -> None:
    _unreported.discard(commit)
    _last_saves.pop(commit, None)


def join_all() -> None:
    """Wait for every save of this process, and log the failures."""
    for commit in list(_unreported):
        error = commit.exception()
        if error is not None:
            log.error("A checkpoint was not saved.", exc_info=error)
        _unreported.discard(commit)


def join_at_exit() -> None:
    """`join_all`, and fail the process if some run's last save has failed and no caller was told."""
    with exiting.errors_set_exit_code():
        join_all()
        if any(commit.exception() is not None for commit in list(_last_saves)):
            exiting.set_exit_code(1)


def _forget_unless_failed(commit: Future[None]) -> None:
    if commit.exception() is None:
        forget(commit)
