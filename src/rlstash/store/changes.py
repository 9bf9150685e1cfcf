"""Which chunks a save has to copy. Unless the state is small, all of this runs while the caller waits."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from rlstash.errors import InexactWarning, warn
from rlstash.store.chunk_sizes import ChunkSizes, SizesForAllRanks
from rlstash.store.format import Record, count_chunks
from rlstash.store.inputs import Blob, Copied, Live
from rlstash.store.last_save import MIN_CHUNK, LastSave, Ring
from rlstash.store.reading import raw
from rlstash.store.staging import Bytes, Staging, Windowed, read_windows
from rlstash.threads import CORES, parallel

_RECHECK_BYTES = 1 << 20  # of rows that a ring hint says are unchanged, per save, beside those being audited
_LARGE_RINGS_BYTES = 1 << 20
_TAIL_BYTES = 32 << 10
_SMALL_BATCH = 1024  # blobs of one chunk are copied this many at a time
_SCAN_BYTES = 4 << 20  # one thread's share at a time
_PARALLEL_CHUNK = 128 << 10  # hashing a smaller one holds the interpreter


class Layout(NamedTuple):
    """How a blob of more than the smallest chunk is cut."""

    chunk_size: int
    kept: Record | None = None  # gives the chunks that are not staged


@dataclass
class _Steady:
    """A blob that is compared where it lies, so that only its changes are copied."""

    index: int
    source: Bytes | Windowed
    old: Record
    hinted: set[int] | None  # the chunks that hold a ring's new rows
    wanted: set[int] = field(default_factory=set)  # the chunks to copy

    def all_chunks(self) -> range:
        return range(count_chunks(self.source.nbytes, self.old.chunk_size))

    def range_of(self, first: int, end: int) -> tuple[Bytes | Windowed, int, int]:
        """Return where a run of chunks lies."""
        return self.source, first * self.old.chunk_size, min(end * self.old.chunk_size, self.source.nbytes)

    def may_have_moved(self) -> bool:
        """With nothing in common, it may be another item of a list that has shifted, whose bytes live on elsewhere."""
        return self.hinted is None and len(self.wanted) == len(self.all_chunks())

    def belies_hint(self) -> bool:
        return self.hinted is not None and not self.wanted <= self.hinted


_Scan = tuple[_Steady, Sequence[int]]  # a blob, and those of its chunks that are to be compared


class Changes:
    """Stages what changed. Blobs that changed last time are copied unseen, since a copy costs no more than a hash."""

    def __init__(self, last: LastSave, wrong_hints: set[str], is_joint: bool) -> None:
        self.paths: list[str] = []
        self.sizes: list[int] = []
        self.large: dict[int, Layout] = {}  # by index; each of the other blobs is one chunk, and always staged
        self.rings: dict[str, Ring] = {}
        self.large_rings: set[str] = set()  # the paths of all rings, if together they are worth packs of their own
        self.damaged = set(last.damaged)  # packs
        self.abandoned: set[int] = set()  # those, and the ones that are not worth their space
        self._last = last
        self._wrong_hints = wrong_hints
        self._is_joint = is_joint

    def stage(self, blobs: Live | Copied, staging: Staging, trust_hints: bool) -> None:
        self.paths = blobs.paths
        self.sizes = blobs.sizes
        self.abandoned = self.damaged | self._last.mostly_dead
        self._stage_small(blobs, staging)
        steady = self._stage_large(blobs, staging)
        if steady:
            self._find_changes(list(steady.values()), trust_hints)
            self._add_upkeep(steady)
        for blob in steady.values():
            for first, end in _runs(blob.wanted):
                source, start, stop = blob.range_of(first, end)
                staging.add(blob.index, source, blob.old.chunk_size, start, stop)
        staging.copy()

    def _stage_small(self, blobs: Live | Copied, staging: Staging) -> None:
        small = [index for index, size in enumerate(self.sizes) if 0 < size <= MIN_CHUNK]
        for start in range(0, len(small), _SMALL_BATCH):
            batch = small[start : start + _SMALL_BATCH]
            staging.add_small(batch, [self.sizes[index] for index in batch], blobs.joined(batch))

    def _stage_large(self, blobs: Live | Copied, staging: Staging) -> dict[str, _Steady]:
        """Stage those that are copied whole, and return the others by path."""
        large = {index: blobs.blob(index) for index, size in enumerate(self.sizes) if size > MIN_CHUNK}
        ring_sizes = {blob.path: self.sizes[index] for index, blob in large.items() if blob.ring}
        if sum(ring_sizes.values()) >= _LARGE_RINGS_BYTES:
            self.large_rings = set(ring_sizes)
        total_bytes = sum(self.sizes)
        chunk_sizes = (
            SizesForAllRanks(self._last) if self._is_joint else ChunkSizes(self._last, total_bytes, len(large))
        )
        steady: dict[str, _Steady] = {}
        for index, blob in large.items():
            size = self.sizes[index]
            source = _source(blob.data)
            old = self._last.blobs.get(blob.path)
            chunk_size = chunk_sizes.choose(blob, size, old)
            hinted = self._hinted(blob, old)
            stays = hinted is not None or blob.path in self._last.steady
            if stays and old and old.chunk_size == chunk_size and blob.path not in steady:
                self.large[index] = Layout(chunk_size, old)
                steady[blob.path] = _Steady(index, source, old, hinted)
            else:
                self.large[index] = Layout(chunk_size)
                staging.add(index, source, chunk_size, 0, size)
        return steady

    def _hinted(self, blob: Blob, old: Record | None) -> set[int] | None:
        """Return the chunks that hold a ring's new rows, or None if its hint cannot be used this time."""
        now = None if blob.path in self._wrong_hints else ring_now(blob)
        if now is None:
            return None
        self.rings[blob.path] = now
        source = _source(blob.data)
        then = self._last.rings.get(blob.path)
        if old is None or then is None or old.size != source.nbytes or not _goes_on(then, now, source):
            return None
        if self._last.is_just_restored and now.added == then.added:  # a script that resumes, edits and saves
            return None
        return _chunks_of_new_rows(then, now, old)

    def _find_changes(self, steady: list[_Steady], trust_hints: bool) -> None:
        rings = [blob for blob in steady if blob.hinted is not None]
        scans: list[_Scan] = []
        for blob in steady:
            if blob.hinted is None or not trust_hints:
                scans.append((blob, blob.all_chunks()))
            else:
                blob.wanted |= blob.hinted
                scans.append((blob, sorted(self._due_for_recheck(blob, _RECHECK_BYTES // len(rings)) - blob.hinted)))
        _compare(scans)
        if any(map(_Steady.belies_hint, rings)):
            if trust_hints:  # the others may share its `added`
                _compare([(blob, blob.all_chunks()) for blob in rings])
            if not self._last.is_just_restored:  # an edit at the start has left no save stale, and need not recur
                for blob in filter(_Steady.belies_hint, rings):
                    self._drop_hint(blob.old.path)

    def _due_for_recheck(self, ring: _Steady, budget: int) -> set[int]:
        """Return this save's turn of a ring's chunks, which are compared even if its hint calls them old."""
        count = len(ring.all_chunks())
        per_save = min(count, max(1, budget // ring.old.chunk_size))
        first = self._last.number * per_save
        due = {chunk % count for chunk in range(first, first + per_save)}
        # Audited chunks are staged anyway, which would mend a wrong hint's rows unnoticed.
        due.update(self._last.audit_by_path.get(ring.old.path, ()))
        return due

    def _drop_hint(self, path: str) -> None:
        self._wrong_hints.add(path)
        warn(
            f"Rows of {path!r} changed that its ring hint calls old, so the hint is dropped. This save is exact, but "
            "those since the last full scan may hold stale rows. Make `added` count every row written along "
            "`axis`, and do not list arrays whose rows change later.",
            InexactWarning,
        )

    def _add_upkeep(self, steady: dict[str, _Steady]) -> None:
        """Also stage the chunks that are due to be reread, and those that are still in use in abandoned packs."""
        self._abandon_dying_packs(blob for blob in steady.values() if not blob.may_have_moved())
        moving = [place for pack in self.abandoned for place in self._last.residents.get(pack, ())]
        for path, index in (*moving, *self._last.unowned, *self._last.audit.values()):
            blob = steady.get(path)
            if blob is not None and index * blob.old.chunk_size < blob.source.nbytes:
                blob.wanted.add(index)

    def _abandon_dying_packs(self, steady: Iterable[_Steady]) -> None:
        dying_bytes: dict[int, int] = defaultdict(int)
        for blob in steady:
            old = blob.old.chunks
            for index in blob.wanted:
                if index < len(old) and old[index].length:
                    dying_bytes[old[index].pack] += old[index].length
        self.abandoned.update(pack for pack, size in dying_bytes.items() if self._last.is_mostly_dead(pack, size))
        self.abandoned -= self._last.left_to_die(self.abandoned - self.damaged, self.large_rings, dying_bytes)


def ring_now(blob: Blob) -> Ring | None:
    """Return where a ring stands, or None if the blob is none, or has no count."""
    rows, added = blob.ring or (0, None)
    if added is None:
        return None
    source = _source(blob.data)
    memory = source.ctypes.data if isinstance(source, np.ndarray) else source.identity()
    return Ring(rows, added, memory, _tail(source, rows, added))


def is_unchanged(blob: Blob, old: Record) -> bool:
    """Compare all of a blob with a record of its size."""
    steady = _Steady(0, _source(blob.data), old, hinted=None)
    _compare([(steady, steady.all_chunks())])
    return not steady.wanted


def _source(data: NDArray[Any] | Windowed) -> Bytes | Windowed:
    return raw(data) if isinstance(data, np.ndarray) else data


def _read(ranges: list[tuple[Bytes | Windowed, int, int]]) -> Iterator[memoryview]:
    """Yield the bytes of each (source, start, stop), which are good until the next is asked for."""
    windows = [(source, start, stop) for source, start, stop in ranges if not isinstance(source, np.ndarray)]
    from_windows = read_windows(windows)
    for source, start, stop in ranges:
        yield (source[start:stop] if isinstance(source, np.ndarray) else next(from_windows)).data


def _tail(source: Bytes | Windowed, rows: int, added: int) -> bytes:
    """Hash the end of a ring's finished rows, which are all but the newest."""
    last_finished_row = (added - 2) % rows
    stop = (last_finished_row + 1) * (source.nbytes // rows)
    return xxh3_128_digest(next(_read([(source, max(0, stop - _TAIL_BYTES), stop)])))


def _goes_on(then: Ring, now: Ring, source: Bytes | Windowed) -> bool:
    """Say whether this is the ring of the last save, with only rows added."""
    if (then.rows, then.memory) != (now.rows, now.memory) or now.added < then.added:
        return False
    return then.tail == _tail(source, then.rows, then.added)


def _chunks_of_new_rows(then: Ring, now: Ring, old: Record) -> set[int]:
    # One more row at each end: buffers close the last episode late, and write the next observation early.
    first_write = max(0, then.added - 1)
    row_count = min(now.rows, now.added + 1 - first_write)
    start = first_write % now.rows
    stop = start + row_count
    before_wrapping = start, min(stop, now.rows)
    after_wrapping = 0, max(0, stop - now.rows)
    row_bytes = old.size // now.rows
    chunks: set[int] = set()
    for first, end in before_wrapping, after_wrapping:
        chunks.update(range(first * row_bytes // old.chunk_size, count_chunks(end * row_bytes, old.chunk_size)))
    return chunks


def _compare(scans: list[_Scan]) -> None:
    """Add to each blob's `wanted` those of the given chunks that differ from the last commit."""
    in_parallel: list[_Scan] = []
    in_this_thread: list[_Scan] = []
    parallel_bytes = 0
    for blob, chunks in scans:
        step = _SCAN_BYTES // blob.old.chunk_size
        shares = [(blob, chunks[start : start + step]) for start in range(0, len(chunks), step)]
        if isinstance(blob.source, np.ndarray) and blob.old.chunk_size >= _PARALLEL_CHUNK:  # windows share one buffer
            in_parallel += shares
            parallel_bytes += len(chunks) * blob.old.chunk_size
        else:
            in_this_thread += shares
    parallel(_scan, [[share] for share in in_parallel], min(CORES, parallel_bytes // _SCAN_BYTES))
    _scan(in_this_thread)


def _scan(shares: list[_Scan]) -> None:
    runs = [(blob, first, end) for blob, indexes in shares for first, end in _runs(indexes)]
    all_data = _read([blob.range_of(first, end) for blob, first, end in runs])
    for (blob, first, _), data in zip(runs, all_data, strict=True):
        step = blob.old.chunk_size
        old = blob.old.chunks
        for index, start in enumerate(range(0, len(data), step), first):
            if index >= len(old) or xxh3_128_digest(data[start : start + step]) != old[index].digest:
                blob.wanted.add(index)


def _runs(indexes: Iterable[int]) -> Iterator[tuple[int, int]]:
    """Yield the first number, and one past the last, of each run of consecutive numbers."""
    first = end = -1
    for index in sorted(indexes):
        if index != end:
            if first < end:
                yield first, end
            first = index
        end = index + 1
    if first < end:
        yield first, end
