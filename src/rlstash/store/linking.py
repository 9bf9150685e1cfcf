"""How a publish stores one chunk: as it was, with one more link in its chain, or whole.

A late reader applies every patch since the base, so these are merged into one at intervals. One that keeps up needs
only the newest links, so those stay for a while after a merge, and after a fresh base too.
"""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace
from xxhash import xxh3_128_digest

from rlstash.store.format import SHORT_DIGEST, Chain, Chunk, Link
from rlstash.store.patches import Patcher
from rlstash.store.reading import Stored
from rlstash.store.staging import Bytes

MERGE_EVERY = 8  # publishes
_SMALLEST_PATCHED = 2048  # bytes; for less, the links would take more of the manifest than they save

# As shares of the chunk's size:
_LARGEST_PATCH = 1 / 4
_LARGEST_MERGED = 1 / 16
_LONGEST_CHAIN = 1 / 2  # all the patches since the base


class Change(NamedTuple):
    """A chunk that the last publish had too."""

    old: Chain  # one that was stored whole is a base with no links
    old_digest: bytes
    old_data: Bytes
    new_digest: bytes
    new_data: Bytes
    width: int  # of its items


class Linker:
    """For one thread.

    Args:
        store_link, store_merged: give a patch its place.
        is_usable: says whether a base or a patch of the last publish may be built on.
        to_merge: the patches since each chunk's base, if this publish merges them.
    """

    def __init__(
        self,
        store_link: Callable[[bytes], Chunk],
        store_merged: Callable[[bytes], Chunk],
        is_usable: Callable[[Chunk], bool],
        to_merge: Stored | None,
    ) -> None:
        self._store_link = store_link
        self._store_merged = store_merged
        self._is_usable = is_usable
        self._to_merge = to_merge
        self._patcher = Patcher()

    def next_chain(self, change: Change, store_whole: Callable[[], Chunk]) -> Chain:
        """`store_whole` may overwrite the new data."""
        old = change.old
        size = len(change.new_data)
        new_links: tuple[Link, ...] = ()
        if change.new_digest != change.old_digest:
            patch = self._patch(change.old_data, change, _LARGEST_PATCH)
            if patch is None:
                return Chain(store_whole())
            new_links = (Link(change.old_digest[:SHORT_DIGEST], self._store_link(patch)),)
        if not all(map(self._is_usable, (old.base, *old.patches()))):
            return _led_to(store_whole(), new_links)

        chain = replace(old, links=old.links + new_links)
        since_merge = chain.links[chain.first :]
        if self._to_merge is None:
            is_too_long = sum(patch.length for patch in chain.patches_from_base()) > _LONGEST_CHAIN * size
            return _led_to(store_whole(), since_merge) if is_too_long else chain
        if not since_merge:
            return Chain(chain.base, chain.merged)
        merged = self._merged(change, self._to_merge)
        if merged is None:
            return _led_to(store_whole(), since_merge)
        return Chain(chain.base, self._store_merged(merged), since_merge, len(since_merge))

    def _merged(self, change: Change, stored: Stored) -> bytes | None:
        """Going backwards gives the base again, which is neither kept nor read."""
        base = change.old_data.copy()
        for patch in change.old.patches_from_base():
            self._patcher.apply(stored[patch], base, backwards=True)
        if xxh3_128_digest(base.data) != change.old.base.digest:
            return None
        return self._patch(base, change, _LARGEST_MERGED)

    def _patch(self, earlier: Bytes, change: Change, share: float) -> bytes | None:
        if len(earlier) < _SMALLEST_PATCHED:
            return None
        return self._patcher.make(earlier, change.new_data, change.width, share * len(earlier))


def _led_to(base: Chunk, links: tuple[Link, ...]) -> Chain:
    return Chain(base, None, links, len(links))
