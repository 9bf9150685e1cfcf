"""Swapping members into a live model."""

import operator
import sys
from collections.abc import Mapping
from functools import partial
from types import FunctionType, MethodType, NoneType
from typing import Any

import xxhash

from rlstash import sources, tree, weights
from rlstash.checkpoint import checkpoint_of
from rlstash.errors import StateMismatch, about
from rlstash.pool import arguments
from rlstash.pool.core import PoolCore
from rlstash.pool.member import Member, entry_of, member_named, member_reader
from rlstash.readers import MemoryReader, Reader, TreeReader


def check_has_state(policy: Any) -> None:
    stateless = (NoneType, int, float, bytes, type, FunctionType, MethodType, partial, Slot)
    if isinstance(policy, stateless) or hasattr(policy, "__rlstash_reference__"):
        raise TypeError(
            f"A policy is a module, a pytree, a table or another object with state, not {policy!r:.80}. "
            "Code is never stored: for a scripted player, add its settings, or an empty dict."
        )


class Slot:
    """A model that only plays, and the member that is in it."""

    def __init__(self, core: PoolCore, target: Any) -> None:
        if sources.is_source(target):
            raise TypeError(f"A slot's target is a live model to load members into, not {target!r}.")
        check_has_state(target)
        torch = sys.modules.get("torch")
        self.member: Member | None = None
        self._core = core
        self._target = target
        self._is_module = torch is not None and isinstance(target, torch.nn.Module)
        self._is_table = is_table(target)
        self._tensors: _Tensors | None = None

    def load(self, member: Member | str) -> Any:
        """Put a member into the target, and return the target; or its successor, where it is immutable, as in JAX."""
        if not isinstance(member, Member):
            member = member_named(self._core, arguments.name(member))
        if self._tensors is not None and not self._tensors.in_place():
            self.member = self._tensors = None
        if member != self.member:
            (self._load_module if self._is_module else self._load_other)(member)
            self.member = member
        return self._target

    def _load_module(self, member: Member) -> None:
        """`load_weights` settles names and types once. What it leaves in the module is cached, for a plain copy."""
        cache, tensors = self._core.cache, self._tensors
        if tensors is not None and (cached := cache.get((entry_of(member).key, tensors.layout))):
            tensors.copy(tensors.views, cached)
            return
        weights.load_weights(
            self._target, checkpoint_of(member_reader(member, keep=tensors is not None and not tensors.views))
        )
        if tensors is None or not tensors.in_place():
            tensors = self._tensors = _Tensors(self._target)
        if tensors.views and tensors.size <= cache.limit:
            copies = [view.to("cpu", copy=True) for view in tensors.views]
            cache.put((entry_of(member).key, tensors.layout), copies, tensors.size)

    def _load_other(self, member: Member) -> None:
        source, target = member_reader(member), self._target
        if self._is_table:
            if not isinstance(entries := source.load(), dict):
                raise StateMismatch(
                    f"{source.where} holds a {type(entries).__name__}, but the slot's target is a dict."
                )
            target.clear()
            target.update(entries)
        elif hasattr(target, "set_weights") or (isinstance(target, Mapping | list | tuple) and _only_arrays(source)):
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
    if isinstance(data := source.load(), dict) and source.encoded()[0]["root"][0] == "dict":  # as a source gives it
        with about(source.where):
            return tree.restore_plain(data, target)
    raise mismatch


def _resume(slot: Slot, name: str | None) -> None:
    slot.member = None
    if name is not None:
        slot.load(name)


tree.register(Slot, get=lambda slot: slot.member and slot.member.name, set=_resume)


def _only_arrays(source: Reader) -> bool:
    return all(entry.blob is not None for entry in source.outline())


def is_table(value: Any) -> bool:
    return isinstance(value, dict) and not (_has_arrays(value) and all(isinstance(key, str) for key in value))


def _has_arrays(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_has_arrays, value.values() if isinstance(value, Mapping) else value))
    return bool(getattr(value, "shape", ())) or hasattr(value, "state_dict")


class _Tensors:
    """Views of a torch module's tensors, and the means to tell that they still are."""

    def __init__(self, module: Any) -> None:
        torch, state = sys.modules["torch"], module.state_dict(keep_vars=True)
        self.copy = torch._foreach_copy_
        self._tables = [
            table for each in module.modules() for table in (each._modules, each._parameters, each._buffers)
        ]
        self._held = self._found()
        own = set(map(id, self._held))
        ordinary = all(
            id(tensor) in own
            and type(tensor) in (torch.Tensor, torch.nn.Parameter)
            and tensor.layout == torch.strided
            and not tensor.is_quantized
            for tensor in state.values()
        ) and not any(_loads_itself(each, torch.nn.Module) for each in module.modules())
        state = state if ordinary else {}  # without views, every load takes the long way
        self._tensors = list(state.values())
        self.views = [tensor.detach() for tensor in self._tensors]  # which also keep their addresses from being reused
        self._address = torch.Tensor.data_ptr
        self._addresses = list(map(self._address, self._tensors))
        self.size = sum(view.nbytes + 300 for view in self.views)  # with torch's own objects
        layout = [(name, tensor.shape, tensor.dtype) for name, tensor in state.items()]
        self.layout = xxhash.xxh3_128_digest(ascii(layout).encode())

    def _found(self) -> list[Any]:
        return [value for table in self._tables for value in table.values()]

    def in_place(self) -> bool:
        found = self._found()
        return (
            len(found) == len(self._held)
            and all(map(operator.is_, found, self._held))
            and list(map(self._address, self._tensors)) == self._addresses
        )


def _loads_itself(module: Any, base: Any) -> bool:
    """Tell whether loading may do more than copy. Torch's own layers only convert old state dicts."""
    methods = (type(module).load_state_dict, type(module)._load_from_state_dict)
    hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return bool(hooks) or not all(method.__module__.startswith("torch.") for method in methods)
