"""Storing once what is equal on several ranks. A rank leaves a chunk to its twin if that has hashed the same bytes.

Such a chunk is *lent*. It has only its digest, until `merging.py` gives it the twin's place.
"""

import itertools
import threading
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from rlstash.ranks.calls import Call
from rlstash.store.inputs import Blob
from rlstash.store.outgoing import Hashed
from rlstash.text import encodable
from rlstash.threads import lazy

_Offer = tuple[int, int, list[bytes]]  # a blob's key, the index of a chunk, and the digests from there on


class _Message(NamedTuple):
    offers: list[_Offer]  # of one batch
    batch_count: int | None  # if that is the last


class Lending:
    """One rank's side of one save. A twin never waits for those that it lends to, and is always the lower rank."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._rank = call.link.rank
        self._blobs: list[tuple[str, int, int | None]] = []  # each one's path, size and twin in the whole job
        self._twins: dict[int, _Twin] = {}
        self._message_numbers = itertools.count()
        self._sending = threading.Lock()
        self._receiving = threading.Lock()

    def begin(self, blobs: Sequence[Blob]) -> None:
        self._blobs = [(blob.path, blob.data.nbytes, blob.twin) for blob in blobs]

    def lent(self, batch: list[Hashed], batch_count: int | None, known: Container[bytes]) -> Container[bytes]:
        by_twin: dict[int | None, list[_Offer]] = defaultdict(list)
        for blob, first, digests in batch:
            by_twin[self._twin_ranks[blob]].append((self._keys[blob], first, digests))
        by_twin.pop(None, None)
        self._offer(by_twin.pop(self._rank, []), batch_count)

        lent: set[bytes] = set()
        with self._receiving:
            for rank, wanted in by_twin.items():
                assert rank is not None
                if rank not in self._twins:
                    self._twins[rank] = _Twin(self._call, rank)
                lent |= self._twins[rank].having(wanted, known)
        return lent

    def _offer(self, offers: list[_Offer], batch_count: int | None) -> None:
        with self._sending:
            number = next(self._message_numbers)
            if number == 0:  # every rank says so, since a rank with another state may take this one for its twin
                self._call.send("blobs", self._offered_keys)
            if self._offered_keys:
                self._call.send(f"digests.{number}", _Message(offers, batch_count))

    @lazy
    def _keys(self) -> list[int]:
        """What matches a blob with its twin's."""
        return [xxh3_64_intdigest(encodable(path).encode(), seed=size) for path, size, _ in self._blobs]

    @lazy
    def _offered_keys(self) -> list[int]:
        return [key for key, twin in zip(self._keys, self._twin_ranks, strict=True) if twin == self._rank]

    @lazy
    def _twin_ranks(self) -> list[int | None]:
        members = self._call.link.members[: self._rank + 1]
        ranks: dict[int | None, int] = {member: rank for rank, member in enumerate(members)}
        ranks.setdefault(0, 0)  # most blobs name the job's first rank, which a group may lack
        return [ranks.get(twin) for _, _, twin in self._blobs]


class _Twin:
    """What one rank has hashed so far."""

    def __init__(self, call: Call, rank: int) -> None:
        self._call = call
        self._rank = rank
        self._blobs = set(call.receive(rank, "blobs", list[int]))
        self._digests: dict[tuple[int, int], bytes] = {}  # by a blob's key and a chunk's index
        self._messages_read = 0
        self._message_count: int | None = None

    def having(self, wanted: list[_Offer], known: Container[bytes]) -> set[bytes]:
        """Return the digests that it has in the same places. It waits only until the twin has come as far."""
        same = set()
        for key, first, digests in wanted:
            if key in self._blobs:
                for index, digest in enumerate(digests, first):
                    if digest not in known and self._digest_at(key, index) == digest:
                        same.add(digest)
        return same

    def _digest_at(self, key: int, index: int) -> bytes | None:
        while (key, index) not in self._digests and self._messages_read != self._message_count:
            offers, count = self._call.receive(self._rank, f"digests.{self._messages_read}", _Message)
            self._messages_read += 1
            self._message_count = count or self._message_count
            for offered, first, digests in offers:
                self._digests.update(((offered, at), digest) for at, digest in enumerate(digests, first))
        return self._digests.get((key, index))
