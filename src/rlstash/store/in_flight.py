"""The saves of this process that are still being committed, so that it can wait for them before it ends."""

import logging
import os
from concurrent.futures import Future

log = logging.getLogger("rlstash")

_unreported: set[Future[None]] = set()  # saves in flight, and failures that nobody has been told of
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unreported.clear)


def add(commit: Future[None]) -> None:
    """Track a commit until it succeeds, or its failure is reported."""
    _unreported.add(commit)
    commit.add_done_callback(_forget_unless_failed)


def forget(commit: Future[None]) -> None:
    _unreported.discard(commit)


def join_all() -> None:
    """Wait for every save of this process, and log the failures."""
    for commit in list(_unreported):
        error = commit.exception()
        if error is not None:
            log.error("A checkpoint was not saved.", exc_info=error)
        forget(commit)


def _forget_unless_failed(commit: Future[None]) -> None:
    if commit.exception() is None:
        forget(commit)
