"""Which chunks a save has to copy. Unless the state is small, all of this runs while the caller waits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from rlstash.errors import InexactWarning, warn
from rlstash.store.format import MAX_CHUNK, Chunk, Pack, Record
from rlstash.store.reading import raw
from rlstash.store.staging import Bytes, Staging, Windowed
from rlstash.threads import CORES, parallel

MIN_CHUNK = 8 << 10
_LIVE_SHARE = 0.55  # a pack with less than this in use is abandoned, which keeps the disk within 2x
_RECHECK_BYTES = 1 << 20  # of rows that a ring hint says are unchanged, per save, beside those being audited
_TAIL_BYTES = 32 << 10
_SMALL_BATCH = 1024  # blobs of one chunk are copied this many at a time
_SMALL_STATE = 4 << 20
_SCAN_BYTES = 4 << 20  # one thread's share at a time


class Blob(Protocol):
    @property
    def path(self) -> str: ...
    @property
    def data(self) -> NDArray[Any] | Windowed: ...
    @property
    def ring(self) -> tuple[int, int] | None: ...  # rows, and rows ever added


class _Copy(NamedTuple):
    path: str
    data: Bytes
    ring: None = None


class Ring(NamedTuple):
    rows: int
    added: int
    address: int  # another array at the same path has another history
    tail: bytes  # and so has one whose newest old rows differ, as after a restore in place


@dataclass
class Memory:
    """What the last commit left. A save may reuse its chunks and no others."""

    blobs: dict[str, Record] = field(default_factory=dict)
    rings: dict[str, Ring] = field(default_factory=dict)
    steady: set[str] = field(default_factory=set)  # blobs that mostly stay as they are
    chunks: dict[bytes, Chunk] = field(default_factory=dict)  # by digest
    packs: dict[int, Pack] = field(default_factory=dict)
    live: dict[int, int] = field(default_factory=dict)  # bytes in use, by pack
    residents: dict[int, list[tuple[str, int]]] = field(default_factory=dict)  # chunks of steady blobs, by pack
    abandoned: set[int] = field(default_factory=set)  # packs that are damaged or mostly dead
    audit: dict[Chunk, tuple[str, int]] = field(default_factory=dict)  # chunks that the next save rereads

    def mostly_dead(self, pack: int, dying: int = 0) -> bool:
        return self.live[pack] - dying < _LIVE_SHARE * self.packs[pack].size


class Plan(NamedTuple):
    path: str
    size: int
    chunk_size: int
    kept: Record | None = None  # gives the chunks that are not staged


@dataclass
class _Steady:
    """A blob that is compared where it lies, so that only its changes are copied."""

    index: int
    source: Bytes | Windowed
    old: Record
    hinted: set[int] | None  # the chunks that hold a ring's new rows
    wanted: set[int] = field(default_factory=set)


class Changes:
    """Stages what changed. Blobs that changed last time are copied unseen, since a copy costs no more than a hash."""

    def __init__(self, memory: Memory, wrong_hints: set[str], turn: int) -> None:
        self._paths: list[str] = []
        self._sizes: list[int] = []
        self._large: dict[int, Plan] = {}
        self.rings: dict[str, Ring] = {}
        self.abandoned = set(memory.abandoned)
        self._memory, self._wrong_hints, self._turn = memory, wrong_hints, turn

    def plan(self, blob: int) -> Plan:
        return self._large.get(blob) or Plan(self._paths[blob], self._sizes[blob], MIN_CHUNK)

    def plans(self) -> Iterable[Plan]:
        return map(self.plan, range(len(self._sizes)))

    def stage(self, blobs: Sequence[Blob], staging: Staging, trust_hints: bool) -> None:
        self._paths, arrays = [blob.path for blob in blobs], [blob.data for blob in blobs]
        self._sizes = sizes = [data.nbytes for data in arrays]
        small = [index for index, size in enumerate(sizes) if 0 < size <= MIN_CHUNK]
        for at in range(0, len(small), _SMALL_BATCH):
            batch = small[at : at + _SMALL_BATCH]
            staging.add_small([(i, 0, _bytes(arrays[i])) for i in batch], sum(map(sizes.__getitem__, batch)))
        large = [index for index, size in enumerate(sizes) if size > MIN_CHUNK]
        # About a thousand chunks in all: finer ones would save more bytes, but each costs time.
        coarsest, parts = sum(sizes) >> 10, min(256, max(2, 1024 // (1 + len(large))))
        steady: dict[str, _Steady] = {}
        for index in large:
            blob, path, data, size = blobs[index], self._paths[index], arrays[index], sizes[index]
            source = raw(data) if isinstance(data, np.ndarray) else data
            old = self._memory.blobs.get(path)
            chunk_size = _chunk_size(min(coarsest, size // (256 if blob.ring else parts)), old, size)
            hinted = self._hinted(blob, source, old) if blob.ring else None
            comparable = old is not None and old.chunk_size == chunk_size and path not in steady
            if old and comparable and (hinted is not None or path in self._memory.steady):
                self._large[index] = Plan(path, size, chunk_size, old)
                steady[path] = _Steady(index, source, old, hinted)
            else:
                self._large[index] = Plan(path, size, chunk_size)
                staging.add(index, source, chunk_size, 0, size)
        if steady:
            self._find_changes(list(steady.values()), trust_hints)
            self._add_upkeep(steady)
            for each in steady.values():
                step = each.old.chunk_size
                for first, end in _runs(each.wanted):
                    staging.add(each.index, each.source, step, first * step, min(end * step, each.source.nbytes))
        staging.copy()

    def _hinted(self, blob: Blob, source: Bytes | Windowed, old: Record | None) -> set[int] | None:
        if not blob.ring or blob.path in self._wrong_hints:
            return None
        address = source.ctypes.data if isinstance(source, np.ndarray) else 0
        now = self.rings[blob.path] = Ring(*blob.ring, address, _tail(source, *blob.ring))
        then = self._memory.rings.get(blob.path)
        if not old or not then or old.size != source.nbytes or (then.rows, then.address) != (now.rows, address):
            return None
        if now.added < then.added or then.tail != _tail(source, then.rows, then.added):
            return None
        # One more row at each end: buffers close the last episode late, and write the next observation early.
        row, step = old.size // now.rows, old.chunk_size
        start = max(0, then.added - 1) % now.rows
        stop = start + min(now.rows, now.added + 1 - max(0, then.added - 1))
        spans = [(start, min(stop, now.rows)), (0, max(0, stop - now.rows))]
        return {chunk for first, end in spans for chunk in range(first * row // step, -(-end * row // step))}

    def _find_changes(self, steady: list[_Steady], trust_hints: bool) -> None:
        budget = _RECHECK_BYTES // max(1, sum(each.hinted is not None for each in steady))
        looks = []
        audited: dict[str, list[int]] = {}
        for path, index in self._memory.audit.values():
            audited.setdefault(path, []).append(index)
        for each in steady:
            count = -(-each.source.nbytes // each.old.chunk_size)
            chunks: Sequence[int] = range(count)
            if each.hinted is not None and trust_hints:
                some = min(count, max(1, budget // each.old.chunk_size))
                due = {chunk % count for chunk in range(self._turn * some, (self._turn + 1) * some)}
                due.update(audited.get(each.old.path, ()))  # staging them would mend a wrong hint's rows unnoticed
                chunks = sorted(due - each.hinted)
                each.wanted |= each.hinted
            looks.append((each, chunks))
        _compare(looks)
        rings = [(each, each.hinted) for each in steady if each.hinted is not None]
        if trust_hints and any(each.wanted - hinted for each, hinted in rings):  # the others may share its `added`
            _compare([(each, range(len(each.old.chunks))) for each, _ in rings])
        for each, hinted in rings:
            if each.wanted - hinted:
                self._wrong_hints.add(each.old.path)
                warn(
                    f"Rows of {each.old.path!r} changed that its ring hint calls old, so the hint is dropped. This "
                    "save is exact, but those since the last full scan may hold stale rows. Make `added` count every "
                    "row written, and do not list arrays whose rows change later.",
                    InexactWarning,
                )

    def _add_upkeep(self, steady: dict[str, _Steady]) -> None:
        """Also stage the chunks that are due to be reread, and the survivors of abandoned packs."""
        dying: dict[int, int] = {}
        for each in steady.values():
            for index in each.wanted:
                if index < len(each.old.chunks) and (chunk := each.old.chunks[index]).length:
                    dying[chunk.pack] = dying.get(chunk.pack, 0) + chunk.length
        self.abandoned.update(pack for pack, size in dying.items() if self._memory.mostly_dead(pack, size))
        moving = [place for pack in self.abandoned for place in self._memory.residents.get(pack, ())]
        for path, index in (*moving, *self._memory.audit.values()):
            if (blob := steady.get(path)) and index * blob.old.chunk_size < blob.source.nbytes:
                blob.wanted.add(index)


def copy_if_small(blobs: Sequence[Blob]) -> Iterable[Blob] | None:
    """Copy a small state in one call, which is quicker than choosing what to copy. The copy is cut up when read."""
    arrays: list[Any] = [blob.data for blob in blobs if not blob.ring and isinstance(blob.data, np.ndarray)]
    sizes = [array.nbytes for array in arrays]
    if len(arrays) < len(blobs) or sum(sizes) > _SMALL_STATE:
        return None
    copy, paths = b"".join(arrays), [blob.path for blob in blobs]
    places = zip(paths, sizes, accumulate(sizes), strict=True)
    return (_Copy(path, np.frombuffer(copy, np.uint8, size, stop - size)) for path, size, stop in places)


def _bytes(data: NDArray[Any] | Windowed) -> bytes:
    return (data if isinstance(data, np.ndarray) else data.read(0, data.nbytes)).tobytes()


def _read(source: Bytes | Windowed, start: int, stop: int) -> memoryview:
    return (source[start:stop] if isinstance(source, np.ndarray) else source.read(start, stop)).data


def _tail(source: Bytes | Windowed, rows: int, added: int) -> bytes:
    """Hash the end of a ring's settled rows, which are all but the newest."""
    stop = ((added - 2) % rows + 1) * (source.nbytes // rows)
    return xxh3_128_digest(_read(source, max(0, stop - _TAIL_BYTES), stop))


def _chunk_size(ideal: int, old: Record | None, size: int) -> int:
    # A new size shares no chunk with the old one, so it has to be much better.
    if old and (old.size == size or old.chunk_size * 8 > min(ideal, MAX_CHUNK)):
        return old.chunk_size
    return min(MAX_CHUNK, max(MIN_CHUNK, 1 << max(0, ideal - 1).bit_length()))


def _compare(looks: list[tuple[_Steady, Sequence[int]]]) -> None:
    """Add to each blob's `wanted` those of the given chunks that differ from the last commit."""

    def scan(task: tuple[_Steady, Sequence[int]]) -> None:
        blob, indexes = task
        source, step, old, size = blob.source, blob.old.chunk_size, blob.old.chunks, blob.source.nbytes
        for first, end in _runs(indexes):
            start, stop = first * step, min(end * step, size)
            data = _read(source, start, stop)
            for index, at in enumerate(range(0, stop - start, step), first):
                if index >= len(old) or xxh3_128_digest(data[at : at + step]) != old[index].digest:
                    blob.wanted.add(index)

    shared, own, shared_bytes = [], [], 0
    for blob, chunks in looks:
        step = _SCAN_BYTES // blob.old.chunk_size
        tasks = [(blob, chunks[at : at + step]) for at in range(0, len(chunks), step)]
        # Hashing a small chunk holds the interpreter, and windows share one buffer.
        if isinstance(blob.source, np.ndarray) and blob.old.chunk_size >= 128 << 10:
            shared += tasks
            shared_bytes += len(chunks) * blob.old.chunk_size
        else:
            own += tasks
    parallel(scan, shared, min(CORES, shared_bytes // _SCAN_BYTES))
    parallel(scan, own, 1)


def _runs(indexes: Iterable[int]) -> list[list[int]]:
    """Return [first, end) for each run of consecutive numbers."""
    runs: list[list[int]] = []
    for index in sorted(indexes):
        if runs and runs[-1][1] == index:
            runs[-1][1] += 1
        else:
            runs.append([index, index + 1])
    return runs
