"""torchdata's `StatefulDataLoader`.

Making one of its iterators draws from random generators. An unbroken run does that once in an epoch, so neither a save
nor the iterator that goes on after a restore may leave a trace in them.
"""

import itertools
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from rlstash.errors import InexactWarning, warn
from rlstash.tree import digests
from rlstash.tree.adapter import Adapter, attributes, set_attributes
from rlstash.tree.adapters import is_a
from rlstash.tree.general import OwnMethods
from rlstash.tree.generators import GlobalRandom
from rlstash.tree.registry import adapter_for as any_adapter_for

_GLOBAL = GlobalRandom()
_GENERATORS = torch.Generator, random.Random, np.random.Generator, np.random.RandomState
_SAMPLERS_GENERATOR = "sampler.generator"
_UNSAVED_ORDER = (
    "draws at random or changes as it is read, and has no state_dict, so the rest of this epoch may differ."
)

_abandoned: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()  # a loader's last iterator


class Loader(OwnMethods):
    skip = frozenset({"_iterator", "next_iter_state", "_initial_iter_for_state_dict", "_get_iterator"})

    def __init__(self) -> None:
        super().__init__("state_dict", "load_state_dict")

    def get(self, obj: Any) -> Any:
        if obj.next_iter_state is not None:  # nothing was taken since a restore
            return obj.next_iter_state
        return {} if obj._iterator is None else obj.state_dict()  # which would make an iterator

    def set(self, obj: Any, state: Any) -> None:
        """Nothing is made yet, since its data set and its generators may be restored after it."""
        iterator = obj._iterator
        obj.next_iter_state = None
        obj.load_state_dict(state)
        vars(obj).pop("_get_iterator", None)
        if not state:
            return
        obj._get_iterator = _NewIterator(obj, iterator)
        if iterator is not None:  # the script may hold it
            iterator._next_data = _OldIterator(obj, iterator)

    def left_out(self, obj: Any) -> dict[str, Any]:
        """The sampler of `shuffle=True` holds the data set too, which need not be stored."""
        parts = attributes(obj, self.skip)
        if type(obj.sampler).__module__.startswith("torchdata.") and hasattr(obj.sampler, "generator"):
            parts[_SAMPLERS_GENERATOR] = parts.pop("sampler").generator
            if getattr(obj.batch_sampler, "sampler", None) is obj.sampler:
                del parts["batch_sampler"]
        return parts

    def set_left_out(self, obj: Any, parts: dict[str, Any]) -> None:
        if _SAMPLERS_GENERATOR in parts:
            obj.sampler.generator = parts.pop(_SAMPLERS_GENERATOR)
        set_attributes(obj, parts)

    def why_inexact(self, obj: Any) -> str | None:
        if obj.num_workers and not getattr(obj, "in_order", True):
            return "has in_order=False, so the order of its batches is up to its workers"
        if _keeps_abandoning(obj):
            return (
                "gets a new iterator before the last one has ended, but a resume goes on with the last one. Keep one "
                "iterator for a whole epoch"
            )
        return None


def adapter_for(cls: type) -> Adapter | None:
    return Loader() if is_a(cls, "torchdata", "StatefulDataLoader") else None


def _keeps_abandoning(loader: Any) -> bool:
    """Once is no sign, since a script may save after its `break`."""
    if loader._iterator is None or loader._iterator._finished:
        return False
    if sys.getrefcount(loader._iterator) > 2:  # the loader's reference, and that call's
        return False
    earlier = _abandoned.get(loader)
    _abandoned[loader] = weakref.ref(loader._iterator)
    return earlier is not None and earlier() is not loader._iterator


# The first iterator after a restore


class _NewIterator:
    """Stands in once for the loader's `_get_iterator`."""

    def __init__(self, loader: Any, old: Any) -> None:
        self._loader = loader
        self._old = None if old is None else weakref.ref(old)

    def __call__(self) -> Any:
        loader = self._loader
        del loader._get_iterator
        if self._old is not None and (old := self._old()) is not None:
            vars(old).pop("_next_data", None)
        return _go_on(loader, loader._get_iterator)


class _OldIterator:
    """Stands in once for `_next_data` of an iterator from before the restore, and makes that anew in place."""

    def __init__(self, loader: Any, iterator: Any) -> None:
        self._loader = loader
        self._iterator = weakref.ref(iterator)

    def __call__(self) -> Any:
        loader = self._loader
        iterator: Any = self._iterator()
        del iterator._next_data
        del loader._get_iterator
        if loader.num_workers:
            iterator._shutdown_workers()
        loader._iterator = _go_on(loader, self._make_anew)
        loader.next_iter_state = None
        return iterator._next_data()

    def _make_anew(self) -> Any:
        iterator: Any = self._iterator()
        type(iterator).__init__(iterator, self._loader, self._loader.next_iter_state)
        return iterator


def _go_on(loader: Any, make: Callable[[], Any]) -> Any:
    """Return the iterator that `make` makes from the restored state."""
    state = loader.next_iter_state
    if not state:  # the script has loaded another since
        return make()
    is_within_an_epoch = not state["_iterator_finished"]
    is_read_again = is_within_an_epoch and _is_read_again(loader, state)
    if is_within_an_epoch and _shuffles_unsaved(loader):
        _warn(f"{type(_inner_sampler(loader)).__name__} {_UNSAVED_ORDER} Use shuffle=True, or a sampler of torchdata.")
    workers_go_on = loader.num_workers and (is_within_an_epoch or loader.persistent_workers)
    if workers_go_on and _reading_draws(loader):
        _warn(
            "workers draw from their global generators, which are not saved, so its next batches get other random "
            "numbers. Use num_workers=0, or seed each item by its index and the epoch."
        )
    with _generators_kept(loader):
        iterator = _read_again(loader, make) if is_read_again else make()
    _correct_count(iterator, state)
    return iterator


def _read_again(loader: Any, make: Callable[[], Any]) -> Any:
    """Make the iterator, and warn if the reading that this takes draws at random, or changes the data set."""
    before = digests.digest([loader.dataset, _GLOBAL.get(None)])
    own_generator = loader.generator
    loader.generator = own_generator or torch.Generator()  # for the iterator's seed, which is no draw of the data set's
    try:
        iterator = make()
    finally:
        loader.generator = own_generator
    if digests.digest([loader.dataset, _GLOBAL.get(None)]) != before:
        _warn(f"data set {_UNSAVED_ORDER} Give it state_dict and load_state_dict.")
    return iterator


def _warn(text: str) -> None:
    warn(f"A StatefulDataLoader's {text}", InexactWarning)


def _is_read_again(loader: Any, state: dict[str, Any]) -> bool:
    """Say whether torchdata finds the place in a stream by reading it from its start, in this process."""
    fetcher = state.get("fetcher_state")
    is_stateless = fetcher and fetcher["dataset_iter_state"] is None and not hasattr(loader.dataset, "state_dict")
    return bool(is_stateless and state["_num_yielded"])


def _correct_count(iterator: Any, state: dict[str, Any]) -> None:
    """torchdata counts the batches that it reads again twice, so the next restore would skip too many."""
    if "_snapshot" not in state:
        iterator._num_yielded = state["_num_yielded"]
        return
    excess = iterator._num_yielded - state["_snapshot"]["_snapshot_step"] - state["_steps_since_snapshot"]
    iterator._num_yielded -= excess
    iterator._snapshot["_snapshot_step"] -= excess


def _generators_of(loader: Any) -> list[Any]:
    holders = loader, loader.sampler, loader.batch_sampler, _inner_sampler(loader)
    return [each for holder in holders for each in attributes(holder).values() if isinstance(each, _GENERATORS)]


@contextmanager
def _generators_kept(loader: Any) -> Iterator[None]:
    global_states = _GLOBAL.get(None)
    states = [(each, any_adapter_for(type(each)).get(each)) for each in _generators_of(loader)]
    try:
        yield
    finally:
        _GLOBAL.set(None, global_states)
        for each, state in states:
            any_adapter_for(type(each)).set(each, state)


def _inner_sampler(loader: Any) -> Any:
    outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return getattr(outer, "sampler", outer)


def _shuffles_unsaved(loader: Any) -> bool:
    sampler = _inner_sampler(loader)
    if hasattr(sampler, "state_dict") or type(sampler).__module__.startswith("torchdata."):
        return False
    before = digests.digest([_GLOBAL.get(None), _generators_of(loader)])
    with _generators_kept(loader):
        indices = iter(sampler)
        next(indices, None)
        has_drawn = digests.digest([_GLOBAL.get(None), _generators_of(loader)]) != before
    return has_drawn and not hasattr(indices, "state_dict")


def _reading_draws(loader: Any) -> bool:
    """One more worker reads one batch, so that nothing changes in this process."""
    probe = _Probe(loader.collate_fn, loader.worker_init_fn)
    options = {"collate_fn": probe.collate, "worker_init_fn": probe.begin, "generator": torch.Generator()}
    options |= {"multiprocessing_context": loader.multiprocessing_context, "num_workers": 1, "prefetch_factor": 1}
    if isinstance(loader.dataset, torch.utils.data.IterableDataset):
        options["batch_size"] = loader.batch_size
    else:
        with _generators_kept(loader):
            first = list(itertools.islice(loader._index_sampler, 1))
        options |= {"batch_size": None, "sampler": first} if loader.batch_sampler is None else {"batch_sampler": first}
    return bool(next(iter(torch.utils.data.DataLoader(loader.dataset, **options)), False))


class _Probe:
    """In a worker: its batches say whether the global generators have moved."""

    def __init__(self, collate: Any, begin: Any) -> None:
        self._collate = collate
        self._begin = begin
        self._before: digests.Digest | None = None

    def begin(self, worker: int) -> None:
        if self._begin is not None:
            self._begin(worker)
        self._before = digests.digest(_GLOBAL.get(None))

    def collate(self, items: Any) -> bool:
        self._collate(items)
        return digests.digest(_GLOBAL.get(None)) != self._before
