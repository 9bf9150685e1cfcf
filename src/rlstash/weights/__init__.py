"""Weights by name, from any source into today's model. Start at `load.load_weights`."""

from rlstash.weights.load import load_weights, read
from rlstash.weights.policy import load_policy

__all__ = ["load_policy", "load_weights", "read"]
