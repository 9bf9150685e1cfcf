"""Reading patches, applying them to chunks in memory, and checking what comes out."""

from operator import attrgetter
from typing import NamedTuple

from xxhash import xxh3_128_digest

from rlstash.containers import in_groups
from rlstash.storage import Storage
from rlstash.store.format import Chunk
from rlstash.store.patches import BadPatch, Patcher
from rlstash.store.reading import Damage, Stored, Wanted, as_it_is, fetch
from rlstash.store.staging import Bytes
from rlstash.threads import parallel

_SHARE_BYTES = 8 << 20  # of chunks, for one thread at a time
_MOST_PATCH_BYTES = 8  # for each byte of a chunk. They are all in memory at once, and a publish stays below 4.


class Patching(NamedTuple):
    wanted: Wanted  # the chunk that is to come out
    data: Bytes  # an earlier one, which is changed in place
    patches: list[Chunk]


def apply_patches(storage: Storage, packs: dict[int, str], jobs: list[Patching]) -> list[Damage]:
    """If there is any damage, what the jobs' data hold is unknown."""
    if too_large := [job for job in jobs if _patch_bytes(job) > _MOST_PATCH_BYTES * job.wanted.size]:
        return [Damage(job.wanted, "its manifest", "names patches that are too large for it") for job in too_large]
    stored: Stored = {}
    patches = [as_it_is(patch, job.wanted.path) for job in jobs for patch in job.patches]
    if damage := fetch(storage, packs, patches, stored):
        return damage

    def failures(share: list[Patching]) -> list[Patching]:
        patcher = Patcher()
        return [job for job in share if not _comes_out_right(job, stored, patcher)]

    shares = list(in_groups(jobs, attrgetter("wanted.size"), _SHARE_BYTES))
    for failed in parallel(failures, shares):
        for wanted, _, patches_of_chunk in failed:
            pack = packs.get(patches_of_chunk[-1].pack) if patches_of_chunk else None
            damage.append(Damage(wanted, pack or "its pack", "has a patch that does not lead to the stored checksum"))
    return damage


def _patch_bytes(job: Patching) -> int:
    return sum(patch.length for patch in job.patches)


def _comes_out_right(job: Patching, stored: Stored, patcher: Patcher) -> bool:
    try:
        for patch in job.patches:
            patcher.apply(stored[patch], job.data)
    except BadPatch:
        return False
    return xxh3_128_digest(job.data.data) == job.wanted.chunk.digest
