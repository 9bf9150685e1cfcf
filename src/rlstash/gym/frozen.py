"""A state as a plain value that shares nothing with it, to be kept for later or sent through a pipe."""

from typing import Any

import msgspec
import numpy as np

from rlstash import tree
from rlstash.tree.memory import fill_from
from rlstash.tree.packed import inline


def freeze(state: Any) -> dict[str, Any]:
    """The arrays are joined into one, largest first, so that those which stay the same are not written again."""
    structure, blobs = inline([state])
    starts, raw = [0] * len(blobs), bytearray()
    for index in sorted(range(len(blobs)), key=lambda index: -len(blobs[index])):
        starts[index] = len(raw)
        raw += blobs[index]
    return {"structure": msgspec.msgpack.encode([structure, starts]), "arrays": np.frombuffer(raw, np.uint8)}


def thaw(target: Any, value: dict[str, Any]) -> Any:
    """Restore what `freeze` gave into a target that was built the same way, and return the result."""
    structure, starts = msgspec.msgpack.decode(value["structure"])
    raw = np.frombuffer(value["arrays"], np.uint8)
    return tree.restore(structure, fill_from([raw[start:] for start in starts]), [target])[0]
