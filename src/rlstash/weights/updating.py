"""`Follower.update`: one checkpoint after another into an actor's model."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from rlstash import containers, sources, tree
from rlstash.errors import StateMismatch
from rlstash.readers import Reader, RunReader
from rlstash.store.catching_up import Shadows
from rlstash.text import quoted
from rlstash.threads import lazy
from rlstash.tree import releases
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.targets import adapter_of
from rlstash.weights import pretrained
from rlstash.weights.filled import Filled
from rlstash.weights.kinds import check_has_state, fill_table, holds_only_numpy, is_table
from rlstash.weights.load import Options, match, new_values
from rlstash.weights.pairing import Pairing
from rlstash.weights.stored import StoredWeights
from rlstash.weights.target import Leaf, overwrite, table_names

_BATCH_ELEMENTS = 8 << 20  # of weights that are in memory at once, beside the follower's copy
_MOST_BATCHES = 16
_MOST_TARGETS = 64  # that are remembered to have the newest checkpoint


class Updater:
    def __init__(self) -> None:
        self._shadows = Shadows()
        self._checkpoint: Reader | None = None
        self._filled: list[Filled] = []  # with that checkpoint
        self._warned: set[str] = set()  # of these differences between adapters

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
        if is_table(target) and holds_only_numpy(target) and not _has_same_arrays(target, reader, part):
            _check_part_is_known(reader, part)
            fill_table(target, reader, part)
            self._filled.append(Filled(target, part, {}))
        else:
            self._filled.append(Filled(target, part, _fill(target, reader, part, self._warned)))
        return True


class _OpenRun(RunReader):
    """It is read many times in a row, so it looks through its structure, and opens other ranks, only once."""

    def loader(self) -> Callable[[list[str]], list[Any]]:
        return self._loader

    def encoded(self) -> tuple[Any, tree.Fill]:
        return self._encoded

    @lazy
    def _encoded(self) -> tuple[Any, tree.Fill]:
        return super().encoded()

    @lazy
    def _loader(self) -> Callable[[list[str]], list[Any]]:
        return super().loader()


def _has_same_arrays(table: dict[Any, Any], reader: Reader, part: str | None) -> bool:
    """Then it may as well be weights by number, one set for each agent, and those are filled in place."""
    try:
        own, _, _ = match(table, reader, part, Options())
    except (StateMismatch, TypeError):
        return False
    return all(leaf.adapter for leaf in own.values())


def _check_part_is_known(reader: Reader, part: str | None) -> None:
    """A table takes any keys, so nothing else would show that it was given a whole state."""
    if part is None and not (reader.stored and reader.stored.is_published):
        raise StateMismatch(f"The target is a table, which any part of {reader.where} would fit. Name one with part=.")


@releases.explained()
def _fill(target: Any, reader: Reader, part: str | None, warned: set[str]) -> dict[str, Leaf]:
    """Put the weights in, and return those that the target had."""
    model, key = target, None
    try:
        own, stored, pairing = match(target, reader, part, Options(has_tables=bool(table_names(target))))
    except StateMismatch as error:
        error.add_note("update takes only part=. For the other options, use load_weights with the follower's poll().")
        key, model = _only_entry(target, error)
        try:
            own, stored, pairing = match(model, reader, part, Options())
        except (StateMismatch, TypeError):
            raise error from None
    _check_can_change(target, own)
    if not any(leaf.adapter for leaf in own.values()):
        _check_part_is_known(reader, part)
    for difference in pretrained.check_adapters(model, stored, pairing.found):
        if difference not in warned:
            pretrained.warn_of_scale(stored, difference)
            warned.add(difference)

    tables = _tables(model, stored)
    batches = _batches(own, stored, pairing)
    batch_of = {name: number for number, batch in enumerate(batches) for name in batch}

    @lru_cache(maxsize=1)
    def values_of(number: int) -> dict[str, Any]:
        found = {name: pairing.found[name] for name in batches[number]}
        return new_values(pairing._replace(found=found), own, stored, "error")[0]

    # All are read and checked before the target changes. They are then read again, from the follower's copy.
    for number in reversed(range(len(batches))):
        values_of(number)
    try:
        result = overwrite(model, batch_of, lambda name: values_of(batch_of[name])[name], tables)
        _put_back(target, result if model is target else {key: result})
    except BaseException as error:
        error.add_note("The target may now have some old weights and some new. The next update fills it anew.")
        raise
    return own


def _tables(target: Any, stored: StoredWeights) -> dict[str, Any]:
    """Read what is stored for the target's tables. Their keys come and go, so they cannot be filled by name."""
    found = {}
    for name in table_names(target):
        with suppress(KeyError):  # it holds the actor's own settings
            found[name] = stored.reader.load(f"{stored.part}/{name}")
    if misfits := [name for name, entries in found.items() if not isinstance(entries, dict)]:
        raise StateMismatch(f"The target has a dict at {quoted(misfits)}, but {stored.where} has not.")
    return found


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
