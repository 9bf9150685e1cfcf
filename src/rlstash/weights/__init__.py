"""Weights by name, from any source into today's model."""

from rlstash.weights.load import load_weights
from rlstash.weights.policy import load_policy
from rlstash.weights.stored import read

__all__ = ["load_policy", "load_weights", "read"]
