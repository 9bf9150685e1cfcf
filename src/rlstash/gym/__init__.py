"""Exact resume for Gymnasium environments whose state is out of reach: native simulators and worker processes."""

from rlstash.tree import releases

with releases.explained():
    from rlstash.gym.wrapper import Resumable

__all__ = ["Resumable"]
