"""NumPy's dtypes as they are stored."""

import functools
from typing import Any

import numpy as np

from rlstash.errors import UnsupportedState

DType = np.dtype[Any]
DTypeCode = str | dict[str, Any]

_KINDS = "biufcmMSUVO"
_USER_DEFINED = 2  # a value of `dtype.isbuiltin`


def is_extension(dtype: DType) -> bool:
    """Say whether another package defines the dtype, as ml_dtypes does bfloat16."""
    return dtype.isbuiltin == _USER_DEFINED


def encode_dtype(dtype: DType) -> DTypeCode:
    if dtype.subdtype:
        return {"base": encode_dtype(dtype.base), "shape": list(dtype.shape)}
    if dtype.names is not None and dtype.fields is not None:
        fields = []
        for name in dtype.names:
            field_dtype, *offset_and_title = dtype.fields[name]
            fields.append([name, encode_dtype(field_dtype), *offset_and_title])
        return {"fields": fields, "itemsize": dtype.itemsize, "aligned": dtype.isalignedstruct}
    if dtype.type.__module__ == "ml_dtypes":
        return dtype.name
    if is_extension(dtype) or dtype.kind not in _KINDS:
        raise UnsupportedState(f"the dtype {dtype} has no stored form. Convert it with astype")
    return dtype.str


def decode_dtype(code: DTypeCode) -> DType:
    if isinstance(code, str):
        return _simple_dtype(code)
    if "base" in code:
        return np.dtype((decode_dtype(code["base"]), tuple(code["shape"])))
    spec: Any = {"names": [], "formats": [], "offsets": [], "titles": []}
    for name, field_code, offset, *title in code["fields"]:
        spec["names"].append(name)
        spec["formats"].append(decode_dtype(field_code))
        spec["offsets"].append(offset)
        spec["titles"].append(title[0] if title else None)
    dtype: DType = np.dtype(spec | {"itemsize": code["itemsize"], "aligned": code["aligned"]})
    return dtype


def raw_dtype(code: DTypeCode) -> DType:
    """Return a dtype that stored bytes may be read as: never one that holds pointers."""
    dtype = decode_dtype(code)
    if dtype.hasobject or dtype.subdtype:
        raise ValueError(f"bytes cannot be read as {dtype}")
    return dtype


@functools.lru_cache(maxsize=256)
def _simple_dtype(code: str) -> DType:
    has_byte_order = code.startswith(("<", ">", "|"))
    if has_byte_order and code[1] in _KINDS and "," not in code:
        return np.dtype(code)
    import ml_dtypes

    scalar = vars(ml_dtypes)[code]
    if not issubclass(scalar, np.generic):
        raise ValueError(f"bad dtype {code!r}")
    dtype: DType = np.dtype(scalar)
    return dtype
