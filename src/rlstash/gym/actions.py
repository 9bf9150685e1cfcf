"""An action as a small value for MessagePack, and back."""

from typing import Any

import numpy as np

from rlstash.gym.serialized import deserialize, serialize
from rlstash.tree.dtypes import raw_dtype


def encode_action(action: Any) -> Any:
    """Keep the exact type, which can decide how an environment rounds."""
    if type(action) is int:
        return action
    is_array = type(action) is np.ndarray
    if (is_array or isinstance(action, np.generic)) and action.dtype.kind in "biuf":
        shape = action.shape if is_array else None
        return action.dtype.str, shape, action.tobytes()
    value = serialize(action)
    return value | {"arrays": value["arrays"].tobytes()}


def decode_action(code: Any) -> Any:
    if isinstance(code, int):
        return code
    if not isinstance(code, list | tuple):
        return deserialize(code)
    dtype, shape, raw = code
    array = np.frombuffer(raw, raw_dtype(dtype)).copy()
    return array[0] if shape is None else array.reshape(shape)
