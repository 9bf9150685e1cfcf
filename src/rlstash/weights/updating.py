"""`Follower.update`: one checkpoint after another into an actor's model."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache
from typing import Any

from rlstash import containers, sources, tree
from rlstash.errors import StateMismatch
from rlstash.readers import Reader, RunReader
from rlstash.store.catching_up import Shadows
from rlstash.threads import lazy
from rlstash.tree import releases
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.nodes import SCALARS
from rlstash.tree.targets import adapter_of
from rlstash.weights.kinds import check_has_state, fill_table, is_table
from rlstash.weights.load import Options, match, new_values
from rlstash.weights.pairing import Pairing
from rlstash.weights.stored import StoredWeights
from rlstash.weights.target import Leaf, overwrite

_BATCH_ELEMENTS = 8 << 20  # of weights that are in memory at once, beside the follower's copy
_MOST_BATCHES = 16
_MOST_TARGETS = 64  # that are remembered to have the newest checkpoint


class Updater:
    def __init__(self) -> None:
        self._shadows = Shadows()
        self._checkpoint: Reader | None = None
        self._filled: list[_Filled] = []  # with that checkpoint

    def update(self, target: Any, checkpoint: Reader, part: str | None) -> bool:
        """Say whether the target had to be filled."""
        if checkpoint is not self._checkpoint:
            self._checkpoint = checkpoint
            self._filled = []
        if any(each.is_of(target, part) for each in self._filled):
            return False
        if sources.is_source(target):
            raise TypeError(f"The target of an update is a live model, not {target!r}.")
        check_has_state(target)
        reader = _OpenRun(self._shadows.reading(checkpoint.stored)) if checkpoint.stored else checkpoint
        self._filled = [each for each in self._filled[-_MOST_TARGETS:] if not each.overlaps(target)]
        if is_table(target):
            _check_is_whole_table(reader, part)
            fill_table(target, reader, part)
        else:
            _fill(target, reader, part)
        self._filled.append(_Filled(target, part))
        return True


class _OpenRun(RunReader):
    """It is read many times in a row, and opens the other ranks only once."""

    def encoded(self) -> tuple[Any, tree.Fill]:
        return self._encoded

    @lazy
    def _encoded(self) -> tuple[Any, tree.Fill]:
        return super().encoded()


def _check_is_whole_table(reader: Reader, part: str | None) -> None:
    """A table takes any keys, so nothing else would show that it was given a whole state."""
    if part is None and not (reader.stored and reader.stored.is_published):
        raise StateMismatch(f"The target is a table, which any part of {reader.where} would fit. Name one with part=.")


@releases.explained()
def _fill(target: Any, reader: Reader, part: str | None) -> None:
    """Read and check all the weights. Only then read them again, from the follower's copy, and put them in."""
    model, key = target, None
    try:
        own, stored, pairing = match(target, reader, part, Options())
    except StateMismatch as error:
        error.add_note("update takes only part=. For the other options, use load_weights with the follower's poll().")
        key, model = _only_entry(target, error)
        try:
            own, stored, pairing = match(model, reader, part, Options())
        except (StateMismatch, TypeError):
            raise error from None
    _check_can_change(target, own)

    batches = _batches(own, stored, pairing)
    batch_of = {name: number for number, batch in enumerate(batches) for name in batch}

    @lru_cache(maxsize=1)
    def values_of(number: int) -> dict[str, Any]:
        found = {name: pairing.found[name] for name in batches[number]}
        return new_values(pairing._replace(found=found), own, stored, "error")[0]

    for number in reversed(range(len(batches))):
        values_of(number)
    try:
        result = overwrite(model, batch_of, lambda name: values_of(batch_of[name])[name])
        _put_back(target, result if model is target else {key: result})
    except BaseException as error:
        error.add_note("The target may now have some old weights and some new. The next update fills it anew.")
        raise


def _only_entry(target: Any, error: Exception) -> tuple[Any, Any]:
    """Return the key and the value of a dict that serves only to hold an immutable model, or raise `error`."""
    if not isinstance(target, dict) or len(target) != 1:
        raise error
    return next(iter(target.items()))


def _check_can_change(target: Any, own: dict[str, Leaf]) -> None:
    adapter = adapter_of(target)
    if isinstance(adapter, ArrayAdapter):
        is_immutable = not adapter.writable(target)
    elif isinstance(target, tuple):
        is_immutable = any(leaf.adapter is None or leaf.adapter.immutable for leaf in own.values())
    else:
        is_immutable = adapter is not None and adapter.immutable
    if is_immutable:
        raise TypeError(
            f"update changes its target in place, which this {type(target).__name__} does not allow. Keep it in a "
            'dict, as in actor = {"policy": policy}, pass that, and use actor["policy"].'
        )


def _put_back(target: Any, result: Any) -> None:
    """Give the caller's own dict or list the entries that had to be made anew."""
    if result is not target:
        for key, value in containers.children(result) or ():
            target[key] = value


def _batches(own: dict[str, Leaf], stored: StoredWeights, pairing: Pairing) -> list[list[str]]:
    """Group the target's names. Those of a tied weight stay together, and one will do if they are stored as one."""
    weights: dict[Hashable, dict[Hashable, str]] = defaultdict(dict)
    for name, old in pairing.found.items():
        entry = stored.entries[old]
        weights[own[name].identity or name].setdefault(entry.path if entry.blob is None else entry.blob, name)

    def size_of(names: dict[Hashable, str]) -> int:
        return sum(math.prod(stored.shape(pairing.found[name])) for name in names.values())

    limit = max(_BATCH_ELEMENTS, sum(map(size_of, weights.values())) // _MOST_BATCHES)
    groups = containers.in_groups(weights.values(), size_of, limit)
    return [[name for names in group for name in names.values()] for group in groups]


class _Filled:
    """A target, known by the models and arrays in it: an actor may build the dict around them anew for each call."""

    def __init__(self, target: Any, part: str | None) -> None:
        self._part = part
        self._table = target if is_table(target) else None
        self._contents = [] if self._table is not None else list(map(_reference, _contents(target)))

    def is_of(self, target: Any, part: str | None) -> bool:
        if part != self._part or self._table is not None:
            return part == self._part and target is self._table
        return [id(each()) for each in self._contents] == list(map(id, _contents(target)))

    def overlaps(self, target: Any) -> bool:
        if self._table is not None:
            return target is self._table
        return not {id(each()) for each in self._contents}.isdisjoint(map(id, _contents(target)))


def _contents(value: Any, above: tuple[int, ...] = ()) -> Iterator[Any]:
    children = containers.children(value)
    if children is None and type(value) not in SCALARS:
        yield value
    if id(value) not in above:
        for _, child in children or ():
            yield from _contents(child, (*above, id(value)))


def _reference(value: Any) -> Callable[[], Any]:
    """It must not keep alive the arrays that a JAX actor has replaced."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value
