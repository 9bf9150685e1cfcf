"""Reading any part of a checkpoint's blobs, whether their chunks are stored whole or as chains."""

from collections.abc import Callable
from operator import attrgetter

import numpy as np

from rlstash.containers import in_groups
from rlstash.errors import CorruptCheckpoint
from rlstash.storage import Storage
from rlstash.store.format import Contents, Record
from rlstash.store.reading import Damage, Fill, Request, Wanted, chunks_of, damaged, fetch, raw

_PATCHED_AT_ONCE = 512 << 20  # bytes of chunks; their patches are all in memory


def reader(
    storage: Storage, contents: Contents, where: str, on_damage: Callable[[list[Damage]], None] | None = None
) -> Fill:
    """Return a function that fills each (blob, offset, array) in a list, or raises `CorruptCheckpoint`."""
    packs = contents.pack_names()

    def fill(requests: list[Request]) -> None:
        wanted: list[Wanted] = []
        for index, start, array in requests:
            blob = blob_with(contents, index, start, array.nbytes, where)
            if array.nbytes:
                wanted += chunks_of(blob, where, start, raw(array).data)
        damage = _fetch_with_chains(storage, contents, wanted) if contents.chains else fetch(storage, packs, wanted)
        if damage:
            if on_damage is not None:
                on_damage(damage)
            raise damaged(where, damage)

    return fill


def blob_with(contents: Contents, index: int, start: int, size: int, where: str) -> Record:
    """Return a blob, or raise unless it has that range of bytes."""
    blobs = contents.blobs
    if not 0 <= index < len(blobs) or not 0 <= start <= blobs[index].size - size:
        raise CorruptCheckpoint(f"{where} is damaged: an array does not match the size of its stored bytes.")
    return blobs[index]


def _fetch_with_chains(storage: Storage, contents: Contents, wanted: list[Wanted]) -> list[Damage]:
    damage = fetch(storage, contents.pack_names(), [each for each in wanted if not contents.chain_of(each.chunk)])
    chained = [each for each in wanted if contents.chain_of(each.chunk)]
    for group in in_groups(chained, attrgetter("size"), _PATCHED_AT_ONCE):
        damage += _fetch_chained(storage, contents, group)
    return damage


def _fetch_chained(storage: Storage, contents: Contents, wanted: list[Wanted]) -> list[Damage]:
    from rlstash.store.patching import Patching, apply_patches  # here, to keep `import rlstash` quick

    bases = []
    jobs = []
    for each in wanted:
        chain = contents.chains[each.chunk.digest]
        is_whole = each.target is not None and len(each.target) == each.size
        data = np.asarray(each.target) if is_whole else np.empty(each.size, np.uint8)
        bases.append(Wanted(chain.base, each.size, each.path, data.data))
        jobs.append(Patching(each, data, chain.patches_from_base()))
    packs = contents.pack_names()
    damage = fetch(storage, packs, bases) or apply_patches(storage, packs, jobs)
    for each, data, _ in jobs:
        if each.target is not None and len(each.target) < each.size:
            each.target[:] = data[each.skip : each.skip + len(each.target)].data
    return damage
