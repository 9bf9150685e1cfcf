"""The hash that tells whether a policy is the one that a member already holds. It is stored, so it must not change."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import xxhash

from rlstash.tree.packed import pack


def digest(data: Any, ancestors: tuple[int, ...] = ()) -> bytes:
    """Hash plain data, whatever the kinds and the order of its mappings. `ancestors` are the ids of what holds it."""
    return xxhash.xxh3_128_digest(b"\0".join(_parts(data, ancestors)))


def _parts(data: Any, ancestors: tuple[int, ...]) -> list[bytes]:
    if id(data) in ancestors:
        return [b"cycle %d" % ancestors.index(id(data))]
    inner = partial(digest, ancestors=(*ancestors, id(data)))
    if isinstance(data, Mapping):
        return [b"map", *sorted(inner(key) + inner(value) for key, value in data.items())]
    if isinstance(data, set | frozenset):
        return [b"set", *sorted(map(inner, data))]
    if isinstance(data, np.ndarray) and not data.dtype.hasobject:
        return [repr((data.dtype, data.shape)).encode(), xxhash.xxh3_128_digest(data.tobytes())]
    if isinstance(data, list | tuple):
        return [b"list", *map(inner, data)]
    if _is_small_scalar(data):
        return [ascii(data).encode()]
    return [pack(data)]


def _is_small_scalar(data: Any) -> bool:
    if type(data) is int:
        return data.bit_length() < 64
    return data is None or type(data) in (str, float, bool)
