"""What the kinds of logs of one run share: where they may be, and what went wrong."""

import os
import re
from pathlib import Path

from rlstash.logs import summary_writer
from rlstash.logs.claims import Claim, Claims
from rlstash.logs.record import Names
from rlstash.storage import Storage


class Site:
    """One rank's, of one run.

    Attributes:
        scratch: if set, the script is on trial: its logs go here, and no earlier process's are touched.
        problems: sentences for the next warning.
        vacated: folders that files have left, to be removed if they are empty.
    """

    def __init__(self, storage: Storage, rank: int) -> None:
        self.url = storage.url
        self.rank = rank
        self.claims = Claims(storage, rank)
        self.scratch: Path | None = None
        self.problems: list[str] = []
        self.vacated: set[Path] = set()

    def scratch_for(self, folder: Path, names: Names) -> Path | None:
        """Return where a log should go in place of `folder`, or None if it may stay."""
        if self._may_touch(folder):
            return None
        assert self.scratch is not None
        return Path(os.path.realpath(self.scratch)) / re.sub(r"\W+", "_", min(names).strip("/") or "log")

    def own_claims(self) -> set[Claim]:
        return {claim for claim in self.claims.read(self.problems) if self._may_touch(claim.path)}

    def own_files(self) -> set[Path]:
        return files_of(self.own_claims())

    def _may_touch(self, path: Path) -> bool:
        return self.scratch is None or path.is_relative_to(os.path.realpath(self.scratch))


def files_of(claims: set[Claim]) -> set[Path]:
    """Leave out those that a writer of this process has open."""
    return {path for claim in claims for path in claim.files()} - summary_writer.open_marked_files()
