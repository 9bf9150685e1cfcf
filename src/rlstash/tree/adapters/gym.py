"""The vector environments of gym, which came before Gymnasium. Its single environments are plain Python."""

from rlstash.tree.adapter import Adapter
from rlstash.tree.adapters import is_a
from rlstash.tree.general import Refuse


class SyncVector(Adapter):
    skip = frozenset({"_actions"})  # a spent iterator over the last step's actions


class AsyncVector(Refuse):
    suggests_skip = False


def adapter_for(cls: type) -> Adapter | None:
    if is_a(cls, "gym", "AsyncVectorEnv"):
        return AsyncVector(
            "the workers of gym's AsyncVectorEnv cannot be saved. Use gym.vector.SyncVectorEnv, or Gymnasium 0.29 or "
            "later with rlstash.gym.Resumable"
        )
    return SyncVector() if is_a(cls, "gym", "SyncVectorEnv") else None
