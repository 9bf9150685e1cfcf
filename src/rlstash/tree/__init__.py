"""Objects to a plain structure plus blobs, and back. This layer knows no files."""

from rlstash.tree._capture import capture, capture_global_rng
from rlstash.tree._restore import IN_OWN_RUN, after_reading, load, loader, plain, restore, restore_plain
from rlstash.tree.checked_capture import checked_capture
from rlstash.tree.fresh import FreshState
from rlstash.tree.generators import global_rng
from rlstash.tree.memory import fill_from
from rlstash.tree.nodes import Blob, Fill, Snapshot, distrust, has_shards, joined
from rlstash.tree.paths import Entry, arrays, is_plain_dict, leaves, outline, select
from rlstash.tree.registry import register
from rlstash.tree.resumed_rings import resumed_rings
from rlstash.tree.rings import ring

__all__ = [
    "IN_OWN_RUN",
    "Blob",
    "Entry",
    "Fill",
    "FreshState",
    "Snapshot",
    "after_reading",
    "arrays",
    "capture",
    "capture_global_rng",
    "checked_capture",
    "distrust",
    "fill_from",
    "global_rng",
    "has_shards",
    "is_plain_dict",
    "joined",
    "leaves",
    "load",
    "loader",
    "outline",
    "plain",
    "register",
    "restore",
    "restore_plain",
    "resumed_rings",
    "ring",
    "select",
]
