"""Writing a run."""

from rlstash.run.run import Run

__all__ = ["Run"]
