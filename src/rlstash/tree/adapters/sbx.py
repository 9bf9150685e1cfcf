"""SBX's policies: torch modules with no parameters, whose weights lie in flax train states."""

from collections.abc import Iterator
from typing import Any

import jax
from flax.training.train_state import TrainState
from sbx.common.policies import BaseJaxPolicy

from rlstash.tree.adapter import Adapter, Saved, WeightViews
from rlstash.tree.adapters.torch.modules import Module

_WEIGHT_FIELDS = ("params", "target_params", "batch_stats")


class Policy(Module):
    """Its state is the weights, named as "actor_state.params.Dense_0.bias". The whole train states are on the side."""

    def get_weights(self, obj: Any) -> Any:
        leaves, _ = jax.tree_util.tree_flatten_with_path(_weights(obj))
        # A batch norm's counters are plain numbers until the first update.
        return {".".join(str(step.key) for step in path): jax.numpy.asarray(leaf) for path, leaf in leaves}

    def set_weights(self, obj: Any, old: Any, new: Any) -> None:
        self.set(obj, new)

    def set(self, obj: Any, state: Any) -> None:
        leaves = self.get_weights(obj) | state
        weights = jax.tree_util.tree_structure(_weights(obj)).unflatten(leaves.values())
        for name, fields in weights.items():
            setattr(obj, name, getattr(obj, name).replace(**fields))

    def expected(self, obj: Any, state: dict[Any, Any], keys: list[Any]) -> dict[Any, Any]:
        return state if keys else {}  # an older checkpoint has only what is on the side

    def check(self, obj: Any, saved: Saved) -> Iterator[str]:
        if not saved.keys and any(saved.extra(name) is None for name in _weights(obj)):
            yield "no weights are stored for this policy"

    def weight_views(self, obj: Any) -> WeightViews:
        return Adapter().weight_views(obj)  # none, since JAX's arrays cannot be written to


def _weights(policy: Any) -> dict[str, dict[str, Any]]:
    """Return the fields that hold weights, for each of the policy's train states."""
    weights = {}
    for name, value in vars(policy).items():
        if isinstance(value, TrainState):
            weights[name] = {field: getattr(value, field) for field in _WEIGHT_FIELDS if hasattr(value, field)}
    return weights


def adapter_for(cls: type) -> Adapter | None:
    return Policy(cls) if issubclass(cls, BaseJaxPolicy) else None
