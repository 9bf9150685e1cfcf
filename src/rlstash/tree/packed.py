"""A whole snapshot as one string of bytes, for state that crosses a pipe or is only compared."""

from typing import Any

import msgspec
import numpy as np

from rlstash.tree._capture import capture
from rlstash.tree._restore import restore

_WINDOW = 1 << 24


def pack(state: Any) -> bytes:
    structure, blobs = capture(state)
    return msgspec.msgpack.encode([structure, [_bytes(blob.data) for blob in blobs]])


def unpack(packed: bytes, target: Any) -> Any:
    """Fill `target` as `restore` does."""
    structure, blobs = msgspec.msgpack.decode(packed)

    def fill(requests: list[tuple[int, int, np.ndarray]]) -> None:
        for blob, start, array in requests:
            array.reshape(-1).view(np.uint8)[:] = np.frombuffer(blobs[blob], np.uint8, array.nbytes, start)

    return restore(structure, fill, target)


def _bytes(data: Any) -> bytes:
    if isinstance(data, np.ndarray):
        return data.tobytes()
    return b"".join(data.read(at, min(at + _WINDOW, data.nbytes)).tobytes() for at in range(0, data.nbytes, _WINDOW))
