"""flashbax: its buffers lay their rows out as [envs, time, ...]."""

from typing import Any

from rlstash.tree.adapter import Adapter, Ring
from rlstash.tree.adapters import is_a, jax


class BufferState(jax.Pytree):
    """It has a cursor, which cannot tell a lap and a row from a row. So it takes a `ring` to spare the old rows."""

    def rings(self, obj: Any) -> list[Ring]:
        cursor = obj.write_index if hasattr(obj, "write_index") else obj.current_index
        batch_axes = len(getattr(cursor, "shape", ()))  # which `vmap` and `pmap` put in front
        return [Ring(obj.experience, added=None, axis=batch_axes + 1, cursor=cursor)]


def adapter_for(cls: type) -> Adapter | None:
    is_state = is_a(cls, "flashbax", "TrajectoryBufferState", "TrajectoryQueueState")
    return BufferState() if is_state and isinstance(jax.adapter_for(cls), jax.Pytree) else None
