"""tensordict's containers and tensorclasses, whose `state_dict` needs a target that has the same shape already."""

from collections.abc import Iterator
from typing import Any

import tensordict
import torch

from rlstash.tree.adapter import Adapter, Extra, Framework, Saved
from rlstash.tree.adapters.torch.modules import Module
from rlstash.tree.general import STATE_DICT, Code, DictSubclass

# What a container works out for itself.
CACHES = frozenset({"_cache", "_last_op", "_locked_schema", "__lock_parents_weakrefs"})


class Entries(DictSubclass):
    """A `TensorDict` is stored as a dict, with its batch size and the like on the side."""

    kind = "tensordict.TensorDict"
    former = STATE_DICT
    rebuilds = True

    def __init__(self) -> None:
        super().__init__(dict)
        self.skip = CACHES

    def new(self, cls: Any, info: Any) -> Any:
        obj = object.__new__(cls)
        tensordict.TensorDict.__init__(obj)
        return obj

    def check(self, obj: Any, saved: Saved) -> Iterator[str]:
        joined = [key for key in saved.keys if "." in str(key) and key not in obj._tensordict]
        if joined and not saved.name:
            yield f"stored a state_dict, which joins nested keys as in {joined[0]!r}. Save the TensorDict itself"

    def get(self, obj: Any) -> dict[Any, Any]:
        return dict(obj._tensordict)

    def extra(self, obj: Any) -> Extra:
        return {"batch_size": obj.batch_size, "names": obj._td_dim_names, "device": obj.device, "locked": obj.is_locked}

    def set(self, obj: Any, state: Any) -> None:
        if not _are_same(obj._tensordict, state):
            vars(obj).pop("_consolidated", None)  # the one block of memory that the old entries lay in
        obj._tensordict = type(obj._tensordict)(state)

    def set_extra(self, obj: Any, extra: Extra) -> None:
        obj._batch_size = extra["batch_size"]
        obj._td_dim_names = extra["names"]
        obj._device = _device_in_use(obj, extra["device"])
        obj._is_locked = extra["locked"]

    def done(self, obj: Any) -> None:
        _renew_lock(obj)


class Holder(Adapter):
    """A lazy stack or a tensorclass, whose attributes hold `TensorDict`s."""

    former = STATE_DICT
    rebuilds = True
    skip = CACHES

    def done(self, obj: Any) -> None:
        if isinstance(obj, tensordict.LazyStackedTensorDict):
            _renew_lock(obj)


class Parameters(Module):
    """A `TensorDictParams` holds each tensor twice: as a module does, and in a `TensorDict`."""

    skip = CACHES | {"_param_td", "_leaf_counts"}


def _are_same(own: dict[str, Any], stored: dict[str, Any]) -> bool:
    return own.keys() == stored.keys() and all(own[key] is stored[key] for key in own)


def _device_in_use(obj: Any, stored: Any) -> Any:
    """The entries of a container that was on a GPU may have come back on another device."""
    if stored is None:
        return None
    return next((entry.device for entry in obj._tensordict.values() if torch.is_tensor(entry)), stored)


def _renew_lock(obj: Any) -> None:
    """A locked container caches what it knows of its entries."""
    for name in "_cache", "_locked_schema":
        vars(obj).pop(name, None)
    if obj._is_locked:
        obj._propagate_lock(is_compiling=False)


class Tensorclasses(Framework):
    related_packages = ("pyvers",)  # it wraps the functions that depend on a release, also TorchRL's

    def owns(self, cls: type) -> bool:
        return getattr(cls, "_is_tensorclass", False) is True  # the decorator adds no base class

    def adapter_for(self, cls: type) -> Adapter | None:
        if cls.__module__.startswith("pyvers."):
            return Code()
        return Holder() if self.owns(cls) else None


FRAMEWORK = Tensorclasses()


def adapter_for(cls: type) -> Adapter | None:
    if issubclass(cls, tensordict.TensorDictParams):
        return Parameters(cls)
    if issubclass(cls, tensordict.TensorDict):
        return Entries()
    if issubclass(cls, tensordict.LazyStackedTensorDict):
        return Holder()
    return FRAMEWORK.adapter_for(cls)
