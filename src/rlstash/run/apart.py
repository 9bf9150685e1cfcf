"""A run that one process of a job writes by itself, without having said so."""

from collections.abc import Iterator
from contextlib import contextmanager

from rlstash.errors import InexactWarning, WriterConflict, warn
from rlstash.ranks import job
from rlstash.store.stored import StoredCheckpoint

_JOB_SIZE = "job processes"  # among a checkpoint's versions
_ADVICE = (
    "For one checkpoint of the whole job, give every rank the same location, with rlstash.Run(..., ranks=True). If "
    "this process is to have a run of its own, say so with rlstash.Run(..., ranks=False)."
)


class Apart:
    """`ranks` is the `Run`'s argument."""

    def __init__(self, url: str, ranks: object) -> None:
        self._url = url
        self._is_unsaid = ranks is None
        self._is_meant = ranks is False
        self._has_warned = False

    def warn_once_in_a_job(self) -> None:
        if self._is_unsaid and not self._has_warned and (size := job.size()) > 1:
            self._has_warned = True
            warn(
                f"This process is one of {size} ranks, but the run {self._url!r} holds only its own state, so after a "
                f"kill the ranks may go on from different steps. {_ADVICE}",
                InexactWarning,
            )

    def facts(self) -> dict[str, str]:
        """Return what a save stores among its versions."""
        size = job.size() if self._is_unsaid else 1
        return {_JOB_SIZE: str(size)} if size > 1 else {}

    def warn_if_others_are_gone(self, checkpoint: StoredCheckpoint) -> None:
        before = checkpoint.body.versions.get(_JOB_SIZE)
        if before is not None and not self._is_meant and job.size() == 1:
            warn(
                f"{checkpoint.where} was saved by one of {before} ranks, and is resumed by a single process. What the "
                f"other ranks held, such as their envs and replay, is not in it. {_ADVICE}",
                InexactWarning,
            )

    @contextmanager
    def advising(self) -> Iterator[None]:
        try:
            yield
        except WriterConflict as error:
            if self._is_unsaid and job.size() > 1 and _ADVICE not in str(error):
                error.args = (f"{error} The other writer may be one of this job's {job.size()} ranks. {_ADVICE}",)
            raise
