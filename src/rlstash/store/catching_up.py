"""A follower's reads of one checkpoint after another, each of which fetches only what differs from the last."""

from collections import defaultdict

from rlstash.store.blobs import blob_with
from rlstash.store.format import Contents, count_chunks
from rlstash.store.patching import Patching, apply_patches
from rlstash.store.reading import Fill, Request, Wanted, raw
from rlstash.store.shadow import BlobKey, ShadowBlob, keys_of
from rlstash.store.stored import StoredCheckpoint


class Shadows:
    """All that has been read through it, as of the last checkpoint."""

    def __init__(self) -> None:
        self._by_rank: dict[int, dict[BlobKey, ShadowBlob]] = defaultdict(dict)

    def reading(self, checkpoint: StoredCheckpoint) -> StoredCheckpoint:
        """Return the checkpoint, made to read through this. It is good until the next call."""
        self._by_rank = defaultdict(dict, {rank: old for rank, old in self._by_rank.items() if rank < checkpoint.ranks})
        return checkpoint.with_reader(self._reader)

    def _reader(self, checkpoint: StoredCheckpoint, read: Fill) -> Fill:
        shadow = _RankShadow(self._by_rank[checkpoint.rank], checkpoint, read)
        shadow.follow_links()
        return shadow.fill


class _RankShadow:
    """One rank's share of a checkpoint. `read` fetches from the storage."""

    def __init__(self, blobs: dict[BlobKey, ShadowBlob], checkpoint: StoredCheckpoint, read: Fill) -> None:
        self._blobs = blobs
        self._storage = checkpoint.storage
        self._where = checkpoint.where
        self._contents: Contents = checkpoint.body.contents
        self._read = read
        self._keys = keys_of(blob.path for blob in self._contents.blobs)
        self._records = dict(zip(self._keys, self._contents.blobs, strict=True))
        for key, blob in list(blobs.items()):
            record = self._records.get(key)
            if record is None or not blob.fits(record.size, record.chunk_size):
                del blobs[key]

    def follow_links(self) -> None:
        """Patch all that can be, at one go. Where that fails, a chunk is read anew, which names any damage."""
        jobs = []
        places = []
        for key, blob in self._blobs.items():
            for index, (digest, chunk) in enumerate(zip(blob.digests, self._records[key].chunks, strict=False)):
                chain = self._contents.chain_of(chunk)
                if digest is None or digest == chunk.digest or chain is None:
                    continue
                if (patches := chain.patches_from(digest)) is not None:
                    data = blob.chunk(index)
                    jobs.append(Patching(Wanted(chunk, len(data), self._records[key].path), data, patches))
                    places.append((blob, index))
                    blob.digests[index] = None
        if not apply_patches(self._storage, self._contents.pack_names(), jobs):
            for (blob, index), job in zip(places, jobs, strict=True):
                blob.digests[index] = job.wanted.chunk.digest

    def fill(self, requests: list[Request]) -> None:
        stale = {}
        copies = []
        for number, start, array in requests:
            record = blob_with(self._contents, number, start, array.nbytes, self._where)
            if not array.nbytes:
                continue
            blob = self._blob(number)
            for index in range(start // blob.chunk_size, count_chunks(start + array.nbytes, blob.chunk_size)):
                if blob.digests[index] != record.chunks[index].digest:
                    blob.digests[index] = None
                    stale[number, index] = blob
            copies.append((raw(array), blob.data[start : start + array.nbytes]))
        self._read([(number, index * blob.chunk_size, blob.chunk(index)) for (number, index), blob in stale.items()])
        for (number, index), blob in stale.items():
            blob.digests[index] = self._contents.blobs[number].chunks[index].digest
        for target, source in copies:
            target[:] = source

    def _blob(self, number: int) -> ShadowBlob:
        key = self._keys[number]
        record = self._records[key]
        record.check_covered(self._where)
        if key not in self._blobs:
            self._blobs[key] = ShadowBlob(record.size, record.chunk_size)
        return self._blobs[key]
