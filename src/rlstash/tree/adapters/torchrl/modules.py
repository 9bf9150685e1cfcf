"""Networks, losses and transforms: torch modules, with parts that are spent or that come with the first call."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch

from rlstash.tree.adapter import Extra
from rlstash.tree.adapters.torch.modules import Module
from rlstash.tree.adapters.torchrl import counters


class Network(Module):
    skip = frozenset({"_activation_kwargs_iter", "_layer_kwargs_iter", "_norm_kwargs_iter"})  # the constructor's


class Loss(Module):
    skip = frozenset({"_cache"})
    late_parts = "_value_estimator", "_target_entropy", "target_entropy_buffer"

    def make_late_part(self, obj: Any, name: str) -> None:
        getattr(obj, "value_estimator" if name == "_value_estimator" else "target_entropy")  # which makes it


class Transform(Module):
    """A buffer may get its shape and its dtype from the first observation. Until then it counts as unset."""

    skip = frozenset({"_parent", "lock"})  # the first is a cached copy of the environment

    def get(self, obj: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):  # VecNorm's, that it has no statistics yet
            state = super().get(obj)
        return {name: value for name, value in state.items() if not _is_lazy_buffer(value)}

    def extra(self, obj: Any) -> Extra:
        return counters.as_values(super().extra(obj) or {})

    def set_extra(self, obj: Any, extra: Extra) -> None:
        super().set_extra(obj, counters.put_back(super().extra(obj) or {}, extra))

    def unset_buffers(self, obj: Any) -> Iterator[tuple[str, dict[str, Any], str]]:
        for prefix, module in self.modules(obj):
            for name, value in list(module._buffers.items()):
                if value is None or _is_lazy_buffer(value):
                    yield prefix + name, module._buffers, name

    def set(self, obj: Any, state: Any) -> None:
        for full_name, buffers, name in self.unset_buffers(obj):
            if full_name in state:
                buffers[name] = state[full_name]
        with warnings.catch_warnings(action="ignore"):  # VecNorm's, that no other process shares its statistics
            obj.load_state_dict(state, strict=False)


def _is_lazy_buffer(value: object) -> bool:
    return isinstance(value, torch.nn.parameter.UninitializedBuffer)
