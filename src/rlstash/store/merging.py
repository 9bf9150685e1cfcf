"""Making one checkpoint of what several ranks have written."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from rlstash.errors import CorruptCheckpoint
from rlstash.store.format import Chain, Chunk, Contents, Pack, Record
from rlstash.store.reading import zeros_digest

_Places = dict[bytes, tuple[Chunk, Chain | None, dict[int, Pack]]]  # by digest, with the packs of the rank that has it


def with_lent_placed(
    ranks: list[Contents], predecessor: Callable[[], list[Contents]]
) -> tuple[list[Contents], set[bytes]]:
    """Give each lent chunk its place in another rank's pack, so that each rank's contents stand on their own.

    `predecessor` gives those of the checkpoint before. A chunk is found there if its twin no longer has it. The
    digests of those are returned too: no rank checks them any more, so the borrowers have to write their own.
    """
    lent = [set(_lent_digests(contents)) for contents in ranks]
    wanted: set[bytes] = set().union(*lent)
    places = _find(wanted, ranks)
    unowned = wanted - places.keys()
    if unowned:
        places |= _find(unowned, predecessor())
    if len(places) < len(wanted):
        raise CorruptCheckpoint("Some bytes that the ranks had in common are lost. The next save writes all anew.")
    return [_placed(contents, digests, places) for contents, digests in zip(ranks, lent, strict=True)], unowned


def pooled(ranks: Iterable[Mapping[str, tuple[float, int]]]) -> dict[str, float]:
    """Return each metric's mean over all values that any rank has recorded. Each gives its own mean and count."""
    by_name = defaultdict(list)
    for metrics in ranks:
        for name, mean_and_count in metrics.items():
            by_name[name].append(mean_and_count)
    return {name: _mean(found) for name, found in by_name.items()}


def _mean(means_and_counts: list[tuple[float, int]]) -> float:
    first, _ = means_and_counts[0]
    if all(mean == first for mean, _ in means_and_counts):  # which rounding must not change
        return first
    total = sum(mean * count for mean, count in means_and_counts)
    return total / sum(count for _, count in means_and_counts)


def _lent_digests(contents: Contents) -> Iterator[bytes]:
    for blob in contents.blobs:
        for index, chunk in enumerate(blob.chunks):
            if not (chunk.length or contents.chain_of(chunk)) and chunk.digest != zeros_digest(blob.size_of(index)):
                yield chunk.digest


def _find(wanted: set[bytes], ranks: list[Contents]) -> _Places:
    places: _Places = {}
    for contents in ranks:
        if len(places) == len(wanted):
            break
        packs = {pack.number: pack for pack in contents.packs}
        for blob in contents.blobs:
            for chunk in blob.chunks:
                if chunk.digest in wanted and (chunk.length or contents.chain_of(chunk)):
                    places.setdefault(chunk.digest, (chunk, contents.chain_of(chunk), packs))
    return places


def _placed(contents: Contents, lent: set[bytes], places: _Places) -> Contents:
    if not lent:
        return contents
    packs = {pack.name: pack for pack in contents.packs}
    numbers = {pack.number for pack in contents.packs}

    def borrowed(lenders_packs: dict[int, Pack], chunk: Chunk) -> Chunk:
        if not chunk.length:
            return chunk
        pack = lenders_packs[chunk.pack]
        if pack.name not in packs:
            number = pack.number if pack.number not in numbers else max(numbers) + 1  # after a change of ranks
            numbers.add(number)
            packs[pack.name] = Pack(pack.name, pack.size, number)
        number = packs[pack.name].number
        return chunk if number == chunk.pack else Chunk(chunk.digest, number, chunk.offset, chunk.length)

    chunks = {}
    chains = dict(contents.chains)
    for digest in lent:
        chunk, chain, lenders_packs = places[digest]
        chunks[digest] = borrowed(lenders_packs, chunk)
        if chain is not None:
            chains[digest] = chain.moved(partial(borrowed, lenders_packs))
    blobs = []
    for blob in contents.blobs:
        placed = [chunk if chunk.length else chunks.get(chunk.digest, chunk) for chunk in blob.chunks]
        blobs.append(Record(blob.path, blob.size, blob.chunk_size, placed))
    return Contents(sorted(packs.values(), key=lambda pack: pack.number), blobs, chains)
