"""Writing a safetensors file one array at a time. The library itself wants all of them in memory."""

import json
import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

# The format's code and the bytes of an element, by NumPy's name.
DTYPES = {
    "bool": ("BOOL", 1),
    **{f"int{bits}": (f"I{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (f"U{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (f"F{bits}", bits // 8) for bits in (16, 32, 64)},
    "bfloat16": ("BF16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "complex64": ("C64", 8),
}
_ALIGNMENT = 8


class Tensor(NamedTuple):
    """An array that is not read yet."""

    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    @property
    def itemsize(self) -> int:
        _, size = DTYPES[self.dtype]
        return size

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


def write(tensors: dict[str, Tensor], path: Path) -> None:
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # so that each is aligned, with no gaps
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name in names:
        tensor = tensors[name]
        code, _ = DTYPES[tensor.dtype]
        header[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": [start, start + tensor.nbytes]}
        start += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in names:
            file.write(_little_endian_bytes(tensors[name].read()).data)


def _little_endian_bytes(array: np.ndarray) -> np.ndarray:
    dtype = array.dtype.newbyteorder("<") if array.dtype.byteorder == ">" else None
    return np.require(array, dtype, "C").reshape(-1).view(np.uint8)
