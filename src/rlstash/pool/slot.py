"""Swapping members into a live model."""

from collections.abc import Mapping
from typing import Any

from rlstash import sources, tree, weights
from rlstash.checkpoint import checkpoint_of
from rlstash.errors import StateMismatch, about
from rlstash.pool import arguments
from rlstash.pool.core import PoolCore
from rlstash.pool.member import Member, entry_of, member_named, member_reader
from rlstash.readers import MemoryReader, Reader, TreeReader
from rlstash.tree.placement import Swapper
from rlstash.tree.registry import built_in_adapter
from rlstash.weights.kinds import check_has_state, fill_table, is_table, refuse_as_policy


class Slot:
    """A model that only plays, and the member that is in it.

    Attributes:
        member: the one that was loaded last, or None.
    """

    def __init__(self, core: PoolCore, target: Any) -> None:
        if sources.is_source(target):
            raise TypeError(f"A slot's target is a live model to load members into, not {target!r}.")
        check_has_state(target)
        self.member: Member | None = None
        self._core = core
        self._target = target
        self._adapter = built_in_adapter(type(target))  # a model stays one, however `register` has it saved
        self._is_table = is_table(target)
        self._swapper: Swapper | None = None  # for a model, once it has had a member

    def load(self, member: Member | str) -> Any:
        """Put a member into the target, and return the target; or its successor, where it is immutable, as in JAX.

        Example:
            opponent = slot.load("gen-3")
        """
        if not isinstance(member, Member):
            member = member_named(self._core, arguments.name(member))
        if self._swapper is not None and not self._swapper.is_current():
            self._swapper = None
            self.member = None
        if member == self.member:
            return self._target
        if self._adapter.is_model:
            self._load_model(member)
        elif self._is_table:
            fill_table(self._target, member_reader(member))
        else:
            self._load_other(member_reader(member))
        self.member = member
        return self._target

    def _load_model(self, member: Member) -> None:
        """`load_weights` settles names and types once. What it leaves in the model is cached, for a plain copy."""
        cache = self._core.cache
        key = entry_of(member).key
        swapper = self._swapper
        if swapper is not None and (copies := cache.get((key, swapper.layout))):
            swapper.put(copies)
            return
        never_swaps = swapper is not None and not swapper.can_swap  # then the member is cached as it is stored
        source = checkpoint_of(member_reader(member, keep=never_swaps))
        self._target = weights.load_weights(self._target, source).target
        if swapper is None or not swapper.is_current():
            swapper = self._swapper = Swapper(self._adapter.weight_views(self._target))
        if swapper.can_swap and swapper.size <= cache.limit:
            cache.put((key, swapper.layout), swapper.copies(), swapper.size)

    def _load_other(self, source: TreeReader) -> None:
        target = self._target
        if hasattr(target, "set_weights") or (isinstance(target, Mapping | list | tuple) and _only_arrays(source)):
            self._target = weights.load_weights(target, checkpoint_of(source)).target
        else:
            self.member = None  # a restore that fails can leave the target partly filled
            self._target = _restore(source, target)


def _restore(source: TreeReader, target: Any) -> Any:
    try:
        return source.restore(target)
    except StateMismatch as error:
        mismatch = error
    if _only_arrays(source) or _only_arrays(MemoryReader(target, "the slot's target")):  # one side is named weights
        return weights.load_weights(target, checkpoint_of(source)).target
    structure, _ = source.encoded()
    if tree.is_plain_dict(structure):  # as a source gives it
        data = source.load()
        with about(source.where):
            return tree.restore_plain(data, target)
    raise mismatch


def _resume(slot: Slot, name: str | None) -> None:
    slot.member = None
    if name is not None:
        slot.load(name)


refuse_as_policy(Slot)
tree.register(Slot, get=lambda slot: slot.member and slot.member.name, set=_resume)


def _only_arrays(source: Reader) -> bool:
    return all(entry.blob is not None for entry in source.outline())
