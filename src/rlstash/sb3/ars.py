"""sb3-contrib's ARS. It has no `collect_rollouts` or `train`: `_do_one_update` plays its episodes and updates it."""

from typing import Any

import numpy as np

from rlstash.tree.adapters import is_a


def is_ars(model: Any) -> bool:
    return is_a(type(model), "sb3_contrib", "ARS")


def share_weights(model: Any) -> None:
    """Make the policy's parameters views of the model's vector. Each update does, so a checkpoint has them so."""
    vector = model.weights.cpu()
    if np.array_equal(model.policy.parameters_to_vector(), vector):
        model.policy.load_from_vector(vector)
