"""Weights by name, from any source into today's model. Start at `load.load_weights`."""

from rlstash.weights.load import Report, load_weights, read
from rlstash.weights.policy import load_policy
from rlstash.weights.pretrained import config_for_copy

__all__ = ["Report", "config_for_copy", "load_policy", "load_weights", "read"]
