"""A whole snapshot as one string of bytes, for state that crosses a pipe or is only compared."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import msgspec

from rlstash.errors import InexactWarning
from rlstash.tree._capture import capture
from rlstash.tree._restore import IN_OWN_RUN, restore
from rlstash.tree.checked_capture import checked_capture
from rlstash.tree.fresh import FreshState
from rlstash.tree.generators import global_rng
from rlstash.tree.memory import fill_from, to_bytes
from rlstash.tree.own_classes import OwnClasses
from rlstash.tree.survey import Survey


def inline(state: Any, fresh: FreshState | None = None) -> tuple[Any, list[bytes]]:
    """The structure, and a copy of each blob."""
    structure, blobs = capture(state) if fresh is None else checked_capture(state, fresh)
    return structure, [to_bytes(blob.data) for blob in blobs]


def in_passing() -> FreshState:
    """Nobody has seen this state when it was fresh, and a data set that it leaves out must not cross at every save."""
    return FreshState(stores_large=False)


def of_env(target: object) -> FreshState:
    """For restoring into an env that the fresh state's survey did not see: one in a worker, or one being replayed."""
    fresh = in_passing()
    fresh.is_episode = True
    fresh.own_classes = OwnClasses(Survey([target]).classes)
    return fresh


def pack(state: Any, fresh: FreshState | None = None) -> bytes:
    return msgspec.msgpack.encode(inline(state, fresh))


def unpack(packed: bytes, target: Any, fresh: FreshState | None = None, own_run: bool = False) -> Any:
    """Fill `target` as `restore` does."""
    structure, blobs = msgspec.msgpack.decode(packed)
    return restore(structure, fill_from(blobs), target, fresh=fresh, own_run=own_run)


def pack_worker(env: Any, _: None = None) -> bytes:
    """Return all that a worker process has: its env and its global generators."""
    return pack({"env": env, "rng": global_rng()}, in_passing())


def worker_unpacker() -> Callable[[Any, bytes], list[str]]:
    """Return the function by which a worker takes back what `pack_worker` gave, on the terms of this restore."""
    return functools.partial(_unpack_worker, own_run=IN_OWN_RUN.get())


def _unpack_worker(env: Any, packed: bytes, own_run: bool) -> list[str]:
    """Return the warnings, which the script's filters would not see in a worker."""
    with warnings.catch_warnings(record=True, action="always", category=InexactWarning) as caught:
        unpack(packed, {"env": env, "rng": global_rng()}, of_env(env), own_run)
    return [str(each.message) for each in caught if issubclass(each.category, InexactWarning)]
