"""Going on from a resumed checkpoint's packs, as if this writer had saved it. See invariant 5 in docs/format.md."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from rlstash.errors import CorruptCheckpoint
from rlstash.store.changes import is_unchanged, ring_now
from rlstash.store.format import Base, Chunk, Contents, Head, Record, count_chunks
from rlstash.store.history import DELETE_MARKER, ControlFile, History, rank_of_pack, stem
from rlstash.store.inputs import Blob
from rlstash.store.last_save import LastSave, Ring
from rlstash.store.stored import StoredCheckpoint

_ANOTHER_CHUNK = Chunk(b"", 0, 0, 0)
_SMALL_RINGS_BYTES = 8 << 20  # in all; they take a millisecond or two to compare


def is_safe(history: History, resumed: ControlFile, epoch: int) -> bool:
    """Say whether every collection from before `epoch` spares the packs of `resumed`, however late it deletes.

    Each spares those of the newest checkpoint that it knew. So none may have known a newer one, or an epoch that
    had turned away from this one.
    """
    if resumed.id != max(history.manifests, default=None) or history.pinned(DELETE_MARKER, resumed.id):
        return False
    bases_between = [base for base in history.files["base"] if resumed.epoch < base.epoch < epoch]
    try:  # the last of them has asked the same of the others
        return not bases_between or history.read(bases_between[-1], Base).reuses == resumed.id
    except (CorruptCheckpoint, FileNotFoundError):
        return False


def as_last_save(resumed: StoredCheckpoint, rank: int | None = None) -> LastSave:
    """Return what the commit of `resumed` left its own writer, or one rank of several, as far as the manifest tells."""
    contents = resumed.body.contents
    if contents.chains:  # a save makes none, so it cannot keep these
        return LastSave()
    blobs_before = _blobs_before(resumed.head, contents)
    if rank is not None:
        contents = _own_share(contents, rank)
    # Each start takes up the checks that go round in turns at another place, or short lives would never get round.
    turn = max((pack.number for pack in contents.packs), default=0)
    before = LastSave(number=turn, blobs=blobs_before)
    last = before.followed_by(contents, [blob.path for blob in contents.blobs], rings={}, damaged_packs=())
    _audit_unread(last, _unread(contents, resumed.ranges_read))
    return last


def rings_as_saved(last: LastSave, rings: Iterable[tuple[Blob, bool]]) -> dict[str, Ring]:
    """Return those of the restored rings that hold what `last` does. Each comes with whether that is known already.

    The smallest are left to be compared by the next save: a script may relabel its rewards once it has resumed.
    """
    found = {}
    bytes_so_far = 0
    for blob, is_as_read in sorted(rings, key=lambda ring: ring[0].data.nbytes):
        bytes_so_far += blob.data.nbytes
        old = last.blobs.get(blob.path)
        if bytes_so_far <= _SMALL_RINGS_BYTES or old is None or old.size != blob.data.nbytes:
            continue
        if (is_as_read or is_unchanged(blob, old)) and (now := ring_now(blob)):
            found[blob.path] = now
    return found


def _own_share(contents: Contents, rank: int) -> Contents:
    """Take the chunks in other ranks' packs as lent. Only its writer can tell whether a pack is still worth keeping."""
    packs = [pack for pack in contents.packs if rank_of_pack(pack.name) == rank]
    own = {pack.number for pack in packs}
    blobs = []
    for blob in contents.blobs:
        chunks = [chunk if chunk.pack in own else Chunk(chunk.digest, 0, 0, 0) for chunk in blob.chunks]
        blobs.append(Record(blob.path, blob.size, blob.chunk_size, chunks))
    return Contents(packs, blobs)


def _blobs_before(head: Head, contents: Contents) -> dict[str, Record]:
    """Guess what the save before had, to tell buffers from weights: it had the chunks that this one did not write."""
    if head.previous is None or (head.previous[0] != head.id[0] and head.base.reuses is None):
        return {}  # it wrote everything, changed or not
    own_packs = {pack.number for pack in contents.packs if pack.name.startswith(f"packs/{stem(head.id)}-")}
    blobs = {}
    for blob in contents.blobs:
        chunks = [_ANOTHER_CHUNK if chunk.pack in own_packs else chunk for chunk in blob.chunks]
        blobs[blob.path] = Record(blob.path, blob.size, blob.chunk_size, chunks)
    return blobs


def _unread(contents: Contents, ranges_read: set[tuple[int, int, int]]) -> Iterator[tuple[Record, int]]:
    """Yield the blob and index of each stored chunk that no read has touched. One that was is checked whole."""
    read: dict[int, set[int]] = defaultdict(set)
    for number, start, stop in ranges_read:
        chunk_size = contents.blobs[number].chunk_size
        if start < stop:
            read[number].update(range(start // chunk_size, count_chunks(stop, chunk_size)))
    for number, blob in enumerate(contents.blobs):
        for index, chunk in enumerate(blob.chunks):
            if chunk.length and index not in read[number]:
                yield blob, index


def _audit_unread(last: LastSave, unread: Iterable[tuple[Record, int]]) -> None:
    """What the restore passed over is unchecked. So the next save stages all of it, and rereads what it would reuse."""
    for blob, index in unread:
        last.steady.discard(blob.path)
        last.audit.setdefault(blob.chunks[index], (blob.path, index))
