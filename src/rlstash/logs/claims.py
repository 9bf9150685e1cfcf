"""Which log files are a run's own. Only those are ever cut, moved or deleted.

Claims are files in the run, apart from its checkpoints, since they must cover what was logged after the last one.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from rlstash.errors import CorruptCheckpoint
from rlstash.logs.files import identity_of, is_event_file
from rlstash.logs.record import Names
from rlstash.storage import Folder, Storage
from rlstash.store.format import decode, encode
from rlstash.text import encodable

_FOLDER = "rlstash-logs"


class _Stored(NamedTuple):
    """One file of claims. Paths are bytes, since they need not be UTF-8."""

    url: bytes
    rows: list[tuple[Literal["file", "folder"], bytes, str]]
    call: str = ""
    names: tuple[str, ...] = ()


class Claim(NamedTuple):
    """A file with a certain identity, or all event files under a folder whose names end in a certain mark."""

    kind: Literal["file", "folder"]
    path: Path
    proof: str  # the identity, or the mark

    def files(self) -> list[Path]:
        if self.kind == "folder":
            # `rglob` would raise if another rank removed an empty subfolder meanwhile.
            paths = [Path(folder, name) for folder, _, names in os.walk(self.path) for name in names]
            return [path for path in paths if is_event_file(path) and path.name.endswith(self.proof)]
        return [self.path] if identity_of(self.path) == self.proof else []


class Claims:
    """One rank's, of one run. It never sees another rank's, so it leaves their files alone.

    Attributes:
        call, names: are stored with each claim: the call that trains the run, and the writers that it had by then.
        calls_read, names_read: the same, from the last `read`.
    """

    def __init__(self, storage: Storage, rank: int) -> None:
        self._storage = storage
        self._folder = f"{_FOLDER}/{rank}" if rank else _FOLDER
        self._written: set[Claim] = set()
        self._files_read: list[str] = []
        self.call = ""
        self.names: Names = set()
        self.calls_read: set[str] = set()
        self.names_read: Names = set()

    def add(self, claims: Iterable[Claim]) -> str | None:
        """Return the name of the file that holds them, if any were new."""
        new = set(claims) - self._written
        if not new:
            return None
        rows = [(claim.kind, os.fsencode(claim.path), claim.proof) for claim in sorted(new)]
        stored = _Stored(os.fsencode(self._storage.url), rows, self.call, tuple(sorted(map(encodable, self.names))))
        name = f"{self._folder}/{os.urandom(8).hex()}"
        self._storage.create(name, [encode(stored)])
        self._written |= new
        return name

    @contextmanager
    def unless_it_fails(self, claims: list[Claim]) -> Iterator[None]:
        """Add these, and take them back if the block raises."""
        name = self.add(claims)
        try:
            yield
        except Exception:
            if name is not None:
                self._storage.delete(name)
                self._written.difference_update(claims)
            raise

    def plainly_exist(self) -> bool:
        """Say whether there are any, if that shows at no cost."""
        return isinstance(self._storage, Folder) and os.path.isdir(os.path.join(self._storage.url, self._folder))

    def read(self, problems: list[str]) -> set[Claim]:
        claims: set[Claim] = set()
        self.calls_read = set()
        self.names_read = set()
        entries = self._storage.list(self._folder)
        self._files_read = [f"{self._folder}/{name}" for name in entries if not name.endswith("/")]
        for name in self._files_read:
            if name.endswith(".tmp"):
                continue
            try:
                url, rows, call, names = decode(self._storage.read(name), _Stored, f"{self._storage.url}/{name}")
            except CorruptCheckpoint as error:
                problems.append(str(error))
                continue
            self.calls_read.add(call)
            self.names_read.update(names)
            for kind, path, proof in rows:
                places = own_places(Path(os.fsdecode(path)), os.fsdecode(url), self._storage.url)
                claims.update(Claim(kind, place, proof) for place in places)
        return claims

    def replace(self, claims: Iterable[Claim]) -> None:
        """Put these in the place of all that were read, so that claims do not pile up."""
        self._written.clear()
        self.add(claims)
        for name in self._files_read:
            self._storage.delete(name)
        self._files_read = []


def own_places(path: Path, url_then: str, url_now: str) -> list[Path]:
    """Return where a run's own log may be, now that the run is at `url_now`. A copy does not own the original's."""
    if url_then == url_now:
        return [path]
    if "://" in url_then or "://" in url_now:
        return []
    carried_along = Path(os.path.realpath(os.path.join(url_now, os.path.relpath(path, url_then))))
    if not os.path.exists(url_then) or os.path.samefile(url_then, url_now):  # it was moved, and not copied
        return [path, carried_along]
    return [] if carried_along == path else [carried_along]
