"""The unpickler's rules for NumPy, JAX and joblib arrays. They avoid NumPy's `__setstate__`, which trusts its input."""

import math
import re
from typing import Any

import numpy as np

from rlstash.foreign.files import Stream
from rlstash.foreign.limits import check_depth
from rlstash.foreign.opcodes import Call
from rlstash.foreign.unpickle import INLINE, Unpickler, as_bytes, name_of, rule
from rlstash.foreign.values import checked_shape, named_dtype, view_bytes

_JOBLIB = ("joblib.numpy_pickle.NumpyArrayWrapper", "sklearn.externals.joblib.numpy_pickle.NumpyArrayWrapper")


@rule("numpy.dtype")
def _dtype(reader: Unpickler, call: Call) -> Any:
    code, name = call.args[0], name_of(call.args[0])
    if name and name not in ("numpy.record", "numpy.void"):
        return named_dtype(name.rpartition(".")[2])
    if not name and not re.fullmatch(r"[biufcSUVOMm]\d{1,9}", code):
        raise ValueError(f"{code[:40]!r} is not a dtype")
    _, order, subarray, names, fields, size, _, _, *extra = reader.build(call.state)
    if names is not None:
        layout = {"formats": [_checked(fields[n][0]) for n in names], "offsets": [fields[n][1] for n in names]}
        return np.dtype({"names": list(names), "itemsize": size, **layout})  # type: ignore[call-overload]
    if subarray is not None:
        return np.dtype((_checked(subarray[0]), checked_shape(subarray[1])))
    if code[0] in "Mm" and extra:
        unit, count = extra[0][1][:2]
        code += "" if as_bytes(unit) == b"generic" else f"[{count:d}{as_bytes(unit).decode()}]"
    elif code[0] in "SUV" and size > 0:  # the number in the code has counted bytes in some versions
        code = f"{code[0]}{size // 4 if code[0] == 'U' else size:d}"
    return np.dtype(object) if code[0] == "O" else np.dtype(code).newbyteorder(order)


@rule("numpy.core._internal._convert_to_stringdtype_kwargs")
def _string_dtype(reader: Unpickler, call: Call) -> Any:
    return np.dtype(object)


def _checked(dtype: Any) -> np.dtype[Any]:
    if not isinstance(dtype, np.dtype):
        raise ValueError(f"{type(dtype).__name__} is where a dtype should be")
    return dtype


def _array(reader: Unpickler, shape: Any, dtype: Any, fortran: Any, raw: Any) -> np.ndarray:
    shape, dtype = checked_shape(shape), _checked(dtype)
    if dtype.hasobject:
        if type(raw) is not list or len(raw) != math.prod(shape):
            raise ValueError(f"an object array of shape {shape} has the wrong number of items")
        reader.budget.spend(len(raw) * dtype.itemsize)
        flat = np.empty(len(raw), dtype)
        for index, item in enumerate(raw):
            flat[index] = item
        return flat.reshape(shape)
    array = view_bytes(raw if type(raw) is bytearray else as_bytes(raw), dtype, shape, bool(fortran))
    reader.budget.spend(array.nbytes or array.size)
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))


@rule("numpy.core.multiarray._reconstruct")
def _reconstruct(reader: Unpickler, call: Call) -> Any:
    return _array(reader, *reader.build(call.state)[-4:])


@rule("numpy.ma.core._mareconstruct")
def _masked(reader: Unpickler, call: Call) -> Any:
    _, shape, dtype, fortran, raw, mask, _ = reader.build(call.state)
    mask = mask if _checked(dtype).names else _array(reader, shape, np.dtype(bool), fortran, mask)
    return reader.stand_in("numpy.ma.MaskedArray", {"data": _array(reader, shape, dtype, fortran, raw), "mask": mask})


@rule("numpy.core.numeric._frombuffer")
def _frombuffer(reader: Unpickler, call: Call) -> Any:
    raw, dtype, shape, order, *axes = reader.args(call)
    array = _array(reader, shape, dtype, order == "F", raw)
    return array.transpose(axes[0]) if order == "K" and axes and axes[0] is not None else array


@rule("numpy.core.multiarray.scalar")
def _scalar(reader: Unpickler, call: Call) -> Any:
    dtype, raw = reader.args(call)
    return raw if _checked(dtype).hasobject else _array(reader, (), dtype, False, raw)[()]


@rule("jax._src.array._reconstruct_array", "jax._src.device_array.reconstruct_device_array")
@rule("jax.interpreters.xla.reconstruct_device_array", "dill._dill._create_array")
def _wrapped(reader: Unpickler, call: Call) -> Any:
    maker, args, state = call.args[:3]
    return reader.build(Call(maker, tuple(args), state=state))


def _joblib(reader: Unpickler, call: Call, stream: Stream) -> Any:
    """Read the array that follows its wrapper in the stream."""
    pairs = zip(call.state[::2], call.state[1::2], strict=True)
    fields = {key: reader.build(value) for key, value in pairs if type(key) is str and key != "subclass"}
    shape, dtype, file = checked_shape(fields["shape"]), _checked(fields["dtype"]), reader.file
    if dtype.hasobject:
        reader.budget.depth += 5  # this takes more of Python's stack than a level of data
        check_depth(reader.budget.depth)
        array = reader.load(stream)
        reader.budget.depth -= 5
        return array
    if fields.get("numpy_array_alignment_bytes") is not None:
        file.take(stream, file.take(stream, 1)[0])
    return _array(reader, shape, dtype, fields["order"] == "F", file.take(stream, math.prod(shape) * dtype.itemsize))


INLINE.update(dict.fromkeys(_JOBLIB, _joblib))
