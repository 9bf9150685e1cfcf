"""A whole snapshot as one string of bytes, for state that crosses a pipe or is only compared."""

import warnings
from typing import Any

import msgspec

from rlstash.errors import InexactWarning
from rlstash.tree._capture import capture
from rlstash.tree._restore import restore
from rlstash.tree.checked_capture import checked_capture
from rlstash.tree.fresh import FreshState
from rlstash.tree.generators import global_rng
from rlstash.tree.memory import fill_from, to_bytes


def inline(state: Any, fresh: FreshState | None = None) -> tuple[Any, list[bytes]]:
    """The structure, and a copy of each blob."""
    structure, blobs = capture(state) if fresh is None else checked_capture(state, fresh)
    return structure, [to_bytes(blob.data) for blob in blobs]


def in_passing() -> FreshState:
    """Nobody has seen this state when it was fresh, and a data set that it leaves out must not cross at every save."""
    return FreshState(stores_large=False)


def pack(state: Any, fresh: FreshState | None = None) -> bytes:
    return msgspec.msgpack.encode(inline(state, fresh))


def unpack(packed: bytes, target: Any, fresh: FreshState | None = None) -> Any:
    """Fill `target` as `restore` does."""
    structure, blobs = msgspec.msgpack.decode(packed)
    return restore(structure, fill_from(blobs), target, fresh=fresh)


def pack_worker(env: Any, _: None = None) -> bytes:
    """Return all that a worker process has: its env and its global generators."""
    return pack({"env": env, "rng": global_rng()}, in_passing())


def unpack_worker(env: Any, packed: bytes) -> list[str]:
    """Return the warnings, which the script's filters would not see in a worker."""
    with warnings.catch_warnings(record=True, action="always", category=InexactWarning) as caught:
        unpack(packed, {"env": env, "rng": global_rng()}, in_passing())
    return [str(each.message) for each in caught if issubclass(each.category, InexactWarning)]
