"""Box2D, whose worlds cannot be read or rebuilt: its contact caches are out of Python's reach."""

from rlstash.tree.adapter import Adapter
from rlstash.tree.general import Refuse


def adapter_for(cls: type) -> Adapter | None:
    return Refuse("a Box2D world cannot be saved, only replayed. Wrap the environment in rlstash.gym.Resumable(env)")
