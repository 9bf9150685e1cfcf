"""What a save and a publish have in common, on their way from staging to packs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack, suppress
from itertools import compress
from typing import NamedTuple, Protocol

from rlstash.errors import StorageError
from rlstash.storage import Buffer, Storage
from rlstash.store.format import Contents, Pack
from rlstash.store.inputs import Blob
from rlstash.store.last_save import LastSave
from rlstash.store.new_packs import NewPack
from rlstash.store.staging import Staging
from rlstash.threads import parallel

FEW_PACKS = 4


class Hashed(NamedTuple):
    """Some chunks of one blob, which follow each other."""

    blob: int
    first: int
    digests: list[bytes]


class Partners(Protocol):
    """The other ranks of a joint save, which may have the same chunks."""

    def begin(self, blobs: Sequence[Blob]) -> None: ...

    def lent(self, batch: list[Hashed], batch_count: int | None, known: Container[bytes]) -> Container[bytes]:
        """Return the digests in a batch that another rank stores. The last batch comes with the count of all."""


class Outgoing(ABC):
    """One checkpoint's blobs, from `take` to `make_durable` or `discard`."""

    def __init__(self, storage: Storage, name_pack: Callable[[int], str]) -> None:
        self.storage = storage
        self.written: dict[int, Pack] = {}
        self.damaged: dict[int, str] = {}  # packs of the last commit that turned out bad
        self.staging: Staging | None = None  # it points back here, so it is let go as soon as it is done
        self._name_pack = name_pack
        self._unfinished: list[tuple[str, list[Buffer]]] = []  # the packs that are left to `make_durable`
        self._drafts = ExitStack()

    @abstractmethod
    def take(self, blobs: Sequence[Blob]) -> None:
        """Copy what is needed of `blobs`. The caller may change them once this returns."""

    @abstractmethod
    def write(self) -> Contents:
        """Start on the packs, and return where everything lies. Call `make_durable` before anything names them."""

    @abstractmethod
    def as_last_save(self, contents: Contents) -> LastSave:
        """Return what the next save builds on, once this one is committed."""

    def new_bytes(self) -> int:
        return sum(pack.size for pack in self.written.values())

    def make_durable(self) -> None:
        with self._drafts:
            while self._unfinished:
                self.storage.create(*self._unfinished.pop(0))

    def discard(self) -> None:
        """Free the space of a save that no manifest names."""
        if self.staging is not None:
            self.staging.close()
            self.staging = None
        self._drafts.close()
        for pack in self.written.values():
            with suppress(StorageError):  # collection tries again
                self.storage.delete(pack.name)

    def write_staged(self) -> None:
        assert self.staging is not None
        self.staging.write()
        self.staging = None

    def write_pack(self, pack: NewPack, at_once: bool) -> None:
        """One whose parts lie in a slab must be written `at_once`, since that is needed again."""
        name = self._name_pack(pack.number)
        self.written[pack.number] = Pack(name, pack.size, pack.number)
        parts = pack.parts()
        if at_once:
            self.storage.create(name, parts)
        else:
            self._drafts.enter_context(self.storage.writing_ahead(name, parts))
            self._unfinished.append((name, parts))

    def check_sizes(self, packs: list[Pack]) -> None:
        """A lost or cut file is found long before its chunks come up for rereading."""

        def is_cut(pack: Pack) -> bool:
            try:
                return self.storage.stat(pack.name).size < pack.size
            except FileNotFoundError:
                return True

        cut = parallel(is_cut, packs, self.storage.streams if len(packs) > FEW_PACKS else 1)
        for pack in compress(packs, cut):
            self.damaged[pack.number] = pack.name
