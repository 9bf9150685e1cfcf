"""A state as a plain value that shares nothing with it, to be kept for later or sent through a pipe."""

from typing import Any

import msgspec
import numpy as np

from rlstash import tree
from rlstash.tree.packed import inline, of_env

Serialized = dict[str, Any]  # "structure": bytes, and "arrays": an array of bytes


def serialize(state: Any, fresh: tree.FreshState | None = None) -> Serialized:
    """The arrays are joined into one, largest first, so that those which stay the same are not written again."""
    structure, blobs = inline([state], fresh)
    starts = [0] * len(blobs)
    raw = bytearray()
    for index in sorted(range(len(blobs)), key=lambda index: -len(blobs[index])):
        starts[index] = len(raw)
        raw += blobs[index]
    return {"structure": msgspec.msgpack.encode([structure, starts]), "arrays": np.frombuffer(raw, np.uint8)}


def deserialize(value: Serialized, target: Any = None, own_run: bool = False) -> Any:
    """Restore what `serialize` gave, into a target that was built the same way if there is one. Return the result."""
    structure, starts = msgspec.msgpack.decode(value["structure"])
    raw = np.frombuffer(value["arrays"], np.uint8)
    fill = tree.fill_from([raw[start:] for start in starts])
    (state,) = tree.restore(structure, fill, [target], fresh=of_env(target), own_run=own_run)
    return state
