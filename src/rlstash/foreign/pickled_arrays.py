"""The unpickler's rules for NumPy, JAX and joblib arrays. They avoid NumPy's `__setstate__`, which trusts its input."""

import math
import re
from typing import Any

import numpy as np

from rlstash.foreign.files import Stream
from rlstash.foreign.limits import check_depth
from rlstash.foreign.opcodes import Call
from rlstash.foreign.unpickle import INLINE, Unpickler, as_bytes, name_of, rule
from rlstash.foreign.values import checked_shape, named_dtype, short_name, view_bytes

_JOBLIB = ("joblib.numpy_pickle.NumpyArrayWrapper", "sklearn.externals.joblib.numpy_pickle.NumpyArrayWrapper")
_DTYPE_CODE = re.compile(r"[biufcSUVOMm]\d{1,9}")
_UNICODE_BYTES = 4  # of each character
_INNER_PICKLE_DEPTH = 5  # a pickle inside a pickle takes more of Python's stack than a level of data


@rule("numpy.dtype")
def _dtype(reader: Unpickler, call: Call) -> Any:
    code = call.args[0]  # such as "f4", or a class
    if name := name_of(code):
        if name not in ("numpy.record", "numpy.void"):
            return named_dtype(short_name(name))
    elif not _DTYPE_CODE.fullmatch(code):
        raise ValueError(f"{code[:40]!r} is not a dtype")
    _, byte_order, subarray, names, fields, size, _, _, *metadata = reader.build(call.state)
    if names is not None:
        return _record_dtype(names, fields, size)
    if subarray is not None:
        base, shape = subarray
        return np.dtype((_checked(base), checked_shape(shape)))
    if code[0] == "O":
        return np.dtype(object)
    return np.dtype(_full_code(code, size, metadata)).newbyteorder(byte_order)


def _record_dtype(names: Any, fields: Any, size: Any) -> Any:
    formats = []
    offsets = []
    for name in names:
        dtype, offset, *_title = fields[name]
        formats.append(_checked(dtype))
        offsets.append(offset)
    return np.dtype({"names": list(names), "formats": formats, "offsets": offsets, "itemsize": size})


def _full_code(code: str, size: int, metadata: list[Any]) -> str:
    """Add what only a dtype's state has: the unit of a time, or the length of a string."""
    kind = code[0]
    if kind in "Mm" and metadata:
        _, (unit, count, *_) = metadata[0]
        unit = as_bytes(unit).decode()
        return code if unit == "generic" else f"{code}[{count:d}{unit}]"
    if kind in "SUV" and size > 0:  # the number in the code has counted bytes in some versions
        length = size // _UNICODE_BYTES if kind == "U" else size
        return f"{kind}{length:d}"
    return code


@rule("numpy.core._internal._convert_to_stringdtype_kwargs")
def _string_dtype(reader: Unpickler, call: Call) -> Any:
    return np.dtype(object)


def _checked(dtype: Any) -> np.dtype[Any]:
    if not isinstance(dtype, np.dtype):
        raise ValueError(f"{type(dtype).__name__} is where a dtype should be")
    return dtype


def _array(reader: Unpickler, shape: Any, dtype: Any, fortran: Any, raw: Any) -> np.ndarray:
    shape = checked_shape(shape)
    dtype = _checked(dtype)
    if dtype.hasobject:
        if type(raw) is not list or len(raw) != math.prod(shape):
            raise ValueError(f"an object array of shape {shape} has the wrong number of items")
        reader.budget.spend(len(raw) * dtype.itemsize)
        flat = np.empty(len(raw), dtype)
        for index, item in enumerate(raw):
            flat[index] = item
        return flat.reshape(shape)
    if type(raw) is not bytearray:
        raw = as_bytes(raw)
    array = view_bytes(raw, dtype, shape, bool(fortran))
    reader.budget.spend(array.nbytes or array.size)
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))


@rule("numpy.core.multiarray._reconstruct")
def _reconstruct(reader: Unpickler, call: Call) -> Any:
    *_version, shape, dtype, fortran, raw = reader.build(call.state)
    return _array(reader, shape, dtype, fortran, raw)


@rule("numpy.ma.core._mareconstruct")
def _masked(reader: Unpickler, call: Call) -> Any:
    _, shape, dtype, fortran, raw, mask, _ = reader.build(call.state)
    if not _checked(dtype).names:  # the mask of records is left as its bytes
        mask = _array(reader, shape, np.dtype(bool), fortran, mask)
    data = _array(reader, shape, dtype, fortran, raw)
    return reader.stand_in("numpy.ma.MaskedArray", {"data": data, "mask": mask})


@rule("numpy.core.numeric._frombuffer")
def _frombuffer(reader: Unpickler, call: Call) -> Any:
    raw, dtype, shape, order, *more = reader.args(call)
    array = _array(reader, shape, dtype, order == "F", raw)
    axes = more[0] if more else None
    if order == "K" and axes is not None:
        return array.transpose(axes)
    return array


@rule("numpy.core.multiarray.scalar")
def _scalar(reader: Unpickler, call: Call) -> Any:
    dtype, raw = reader.args(call)
    if _checked(dtype).hasobject:
        return raw
    return _array(reader, (), dtype, fortran=False, raw=raw)[()]


@rule("jax._src.array._reconstruct_array", "jax._src.device_array.reconstruct_device_array")
@rule("jax.interpreters.xla.reconstruct_device_array", "dill._dill._create_array")
def _wrapped(reader: Unpickler, call: Call) -> Any:
    """These take the parts of a NumPy array's pickle as their arguments."""
    maker, args, state = call.args[:3]
    return reader.build(Call(maker, tuple(args), state=state))


def _joblib(reader: Unpickler, call: Call, stream: Stream) -> Any:
    """Read the array that follows its wrapper in the stream."""
    pairs = zip(call.state[::2], call.state[1::2], strict=True)
    fields = {key: reader.build(value) for key, value in pairs if type(key) is str and key != "subclass"}
    shape = checked_shape(fields["shape"])
    dtype = _checked(fields["dtype"])
    if dtype.hasobject:
        reader.budget.depth += _INNER_PICKLE_DEPTH
        check_depth(reader.budget.depth)
        array = reader.load(stream)
        reader.budget.depth -= _INNER_PICKLE_DEPTH
        return array
    if fields.get("numpy_array_alignment_bytes") is not None:
        (padding,) = reader.file.take(stream, 1)
        reader.file.take(stream, padding)
    raw = reader.file.take(stream, math.prod(shape) * dtype.itemsize)
    return _array(reader, shape, dtype, fields["order"] == "F", raw)


INLINE.update(dict.fromkeys(_JOBLIB, _joblib))
