"""The place in the training data.

A loader's iterator cannot be saved, and has always fetched ahead. So a resume makes a new one, and takes from it the
batches that were trained on. The global generators are set as they were wherever that bears on what comes next.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import torch
from torch.utils.data import DataLoader, IterableDataset

from rlstash.tree import digests
from rlstash.tree.generators import GlobalRandom

_GLOBAL = GlobalRandom()
_MARKED_FETCHES = 2  # the last one fetched ahead, and the one before it made the batch that is compared

Generators = dict[str, Any]


class Position(msgspec.Struct):
    """It counts micro-batches, but for `updates`."""

    earlier_epochs: list[int] = []  # how many each took
    batches: int = 0  # in the present epoch
    updates: int = 0  # the optimizer's steps in the present epoch
    has_memory: bool = False  # the data of one epoch depends on what was read in earlier ones
    marks: list[tuple[int, int, Generators]] = []  # the global generators, before an epoch's batch was fetched
    last_batch: bytes | None = None  # its digest

    @property
    def epoch(self) -> int:
        return len(self.earlier_epochs)


class Feed:
    """Hands the trainer its batches, and knows how far they have come."""

    def __init__(self, loader: Any) -> None:
        self.position = Position(has_memory=bool(getattr(loader, "persistent_workers", False)))
        self.resumed_iterator: Iterator[Any] | None = None  # in place of the trainer's own, for the rest of an epoch
        self._loader = loader

    def begin_epoch(self) -> None:
        """Call it before the iterator is made. The first epoch's mark stays, since it seeds persistent workers."""
        position = self.position
        position.marks = position.marks[:1] if position.epoch else []
        self._mark(_GLOBAL.get(None))

    def fetch(self, get_batch_samples: Callable[..., Any], iterator: Iterator[Any], *args: Any) -> Any:
        """Call the trainer's method, which gives one step's batches, and how many items they have."""
        position = self.position
        generators = _GLOBAL.get(None)
        fetched = get_batch_samples(iterator if self.resumed_iterator is None else self.resumed_iterator, *args)
        if batches := fetched[0]:
            if position.batches:
                self._mark(generators)
            position.batches += len(batches)
            position.updates += 1
            position.last_batch = digests.digest(batches[-1]).value  # now, since training may change it
        return fetched

    def end_epoch(self) -> None:
        position = self.position
        position.earlier_epochs.append(position.batches)
        position.batches = position.updates = 0
        self.resumed_iterator = None

    def is_exhausted(self) -> bool:
        """Say whether the epoch has had its last batch."""
        if hasattr(self._loader, "end_of_dataloader"):  # accelerate's loaders know it for a stream too
            return self.position.batches > 0 and bool(self._loader.end_of_dataloader)
        return not _is_stream(self._loader) and self.position.batches >= len(self._loader)

    def _mark(self, generators: Generators) -> None:
        position = self.position
        starts = [mark for mark in position.marks if mark[1] == 0]
        fetches = [mark for mark in position.marks if mark[1] > 0]
        fetches.append((position.epoch, position.batches, generators))
        position.marks = starts + fetches[-_MARKED_FETCHES:]

    # Resuming

    def go_to(self, position: Position) -> bool:
        """Read up to there, and say whether the data is as it was. The global generators are left as they are."""
        self.position = position
        self.resumed_iterator = None
        generators = _GLOBAL.get(None)
        last_batch = None
        for epoch, batches in enumerate(position.earlier_epochs):
            has_the_last_batch = epoch == position.epoch - 1 and not position.batches
            if position.has_memory or has_the_last_batch:
                _, last_batch = self._read(epoch, batches)
            else:
                self._draw_order(epoch)
        if position.batches:
            self.resumed_iterator, last_batch = self._read(position.epoch, position.batches)
        _GLOBAL.set(None, generators)
        return last_batch == position.last_batch

    def _read(self, epoch: int, batches: int) -> tuple[Iterator[Any], bytes | None]:
        """Return the iterator, and the digest of the last batch that it gave."""
        marks = {batch: generators for marked, batch, generators in self.position.marks if marked == epoch}
        self._set_epoch(epoch)
        if 0 in marks:
            _GLOBAL.set(None, copy.deepcopy(marks.pop(0)))
        iterator = iter(self._loader)
        batch = None
        for index in range(batches):
            if index in marks:
                _GLOBAL.set(None, copy.deepcopy(marks[index]))
            batch = next(iterator, None)
        return iterator, digests.digest(batch).value

    def _draw_order(self, epoch: int) -> None:
        """A sampler's own generator may go on from epoch to epoch. This reads no data."""
        if not _is_stream(self._loader):
            self._set_epoch(epoch)
            sampler = getattr(self._loader, "batch_sampler", None) or getattr(self._loader, "sampler", ())
            for _ in itertools.islice(sampler, self.position.earlier_epochs[epoch] + 1):
                pass

    def _set_epoch(self, epoch: int) -> None:
        """As the trainer does, which also reaches the batch sampler that accelerate has wrapped."""
        wrapper = getattr(self._loader, "batch_sampler", None)
        for each in self._loader, getattr(wrapper, "batch_sampler", None):
            if set_epoch := getattr(each, "set_epoch", None):
                set_epoch(epoch)


def empty_loader() -> Any:
    """Its generator keeps it from drawing from the global one."""
    return DataLoader([], generator=torch.Generator())


def _is_stream(loader: Any) -> bool:
    return isinstance(getattr(loader, "dataset", None), IterableDataset)
