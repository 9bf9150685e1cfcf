"""Formats that hold little but arrays: npy, npz, safetensors and flax's msgpack."""

import ast
import json
import math
import re
import struct
from typing import Any

import msgspec
import numpy as np

from rlstash.foreign.files import File, Stream
from rlstash.foreign.folders import Folder
from rlstash.foreign.limits import OverLimit, check_depth
from rlstash.foreign.result import Foreign, described, fields
from rlstash.foreign.unpickle import Unpickler, loads
from rlstash.foreign.values import Lazy, checked_shape, lazy_range, named_dtype, owned, view_bytes

NPY_MAGIC = b"\x93NUMPY"
_MAX_NPY_HEADER = 100_000
_SAFETENSORS_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex", "BOOL": "bool"}


def read_npy(file: File) -> Any:
    """Return the first array of an npy file, having read only its header."""
    with file.open() as stream:
        return _npy_record(file, stream)[0]


def read_npy_records(file: File) -> list[Any]:
    """Return the arrays of a file that holds npy records in a row."""
    with file.open() as stream:
        first, end = _npy_record(file, stream)
        if end % (1 << 32) == file.size_hint:  # it is whole and alone, which is known without unpacking gigabytes
            return [first]
        stream.seek(end - 1)
        if not (after := stream.read(2)):
            raise EOFError("it ends in the middle of an array")
        if after[1:] != NPY_MAGIC[:1]:
            return [first]
    file, records = file.seekable(), [first]
    with file.open() as stream:
        while end < file.measure():
            stream.seek(end)
            file.budget.count(20)
            record, end = _npy_record(file, stream)
            records.append(record)
    return records


def _npy_record(file: File, stream: Stream) -> tuple[Any, int]:
    """Return the record at the stream's position, and where it ends."""
    start = file.take(stream, 8)
    if not start.startswith(NPY_MAGIC):
        raise ValueError("an array in it does not start as an npy record does")
    length = int.from_bytes(file.take(stream, 2 if start[6] == 1 else 4), "little")
    if length > _MAX_NPY_HEADER:
        raise OverLimit(f"an npy header is longer than the limit of {_MAX_NPY_HEADER:,} bytes")
    text = file.take(stream, length).decode("utf8" if start[6] == 3 else "latin1")
    header = _literal(re.sub(r"(?<=\d)L(?=[,)])", "", text))  # Python 2 marks long integers
    dtype, shape = np.lib.format.descr_to_dtype(header["descr"]), checked_shape(header["shape"])
    if dtype.hasobject:
        array = Unpickler(file).load(stream)
        boxed = isinstance(array, np.ndarray) and array.shape == () and array.dtype == object  # np.save of a dict
        return array[()] if boxed else array, stream.tell()
    array = lazy_range(file, stream.tell(), dtype, shape, bool(header["fortran_order"]))
    return array, stream.tell() + math.prod(shape) * dtype.itemsize


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text[:_MAX_NPY_HEADER].strip())
    except MemoryError:  # how Python's parser says that it is nested too deep
        raise ValueError("the description of an array is malformed") from None


def read_npz(folder: Folder) -> Foreign:
    data = npz_arrays(folder)
    result = described("npz", folder.where, data)
    if isinstance(pickled := data.get("policy_fn_and_args"), Lazy | bytes):
        raw = pickled if isinstance(pickled, bytes) else owned(pickled).tobytes()
        stored = fields(loads(folder.file("policy_fn_and_args.npy"), raw))
        result.config, result.weights = owned(fields(stored.get("args"))), ""
    return result


def npz_arrays(folder: Folder) -> dict[str, Any]:
    return {name.removesuffix(".npy"): read_npy(file) for name, file in folder.members.items()}


def read_safetensors(file: File) -> Foreign:
    file = file.seekable()
    with file.open() as stream:
        (length,) = struct.unpack("<Q", file.take(stream, 8))
        file.expect(8 + length, "its header")
        file.budget.count(length // 10)
        header = json.loads(file.take(stream, length))
    metadata, data = fields(header.pop("__metadata__", None)), {}
    for name, entry in header.items():
        dtype, shape = _safetensors_dtype(entry["dtype"]), checked_shape(entry["shape"])
        start, stop = entry["data_offsets"]
        if type(start) is not int or start < 0 or stop - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"the offsets of {name!r} do not fit its shape")
        data[name] = lazy_range(file, 8 + length + start, dtype, shape)
    result = described("safetensors", file.where, data)
    result.config = metadata
    if result.step is None and re.fullmatch(r"[0-9]{1,18}", step := str(metadata.get("step"))):
        result.step = int(step)
    return result


def _safetensors_dtype(code: str) -> np.dtype[Any]:
    kind, rest = re.findall(r"^([A-Z]*)(.*)", code)[0]
    suffix = {"8_E4M3": "fn", "8_E8M0": "fnu"}.get(rest, "")
    return named_dtype(_SAFETENSORS_KINDS[kind] + rest.lower() + suffix)


def read_msgpack(file: File) -> Any:
    def extension(code: int, payload: memoryview) -> Any:
        if code not in (1, 2, 3):
            raise ValueError(f"its msgpack has the unknown extension {code}")
        if code == 2:
            return complex(*msgspec.msgpack.decode(payload, type=tuple[float, float]))
        shape, name, raw = msgspec.msgpack.decode(payload, type=tuple[list[int], str, memoryview])
        array = view_bytes(raw, named_dtype(name), checked_shape(shape))
        return array if code == 1 else array[()]

    try:
        return _unpacked(file, msgspec.msgpack.decode(file.read(file.budget.max_text), ext_hook=extension), 0)
    except msgspec.DecodeError as error:
        if "truncated" in str(error):
            raise EOFError("its msgpack has no end") from None
        raise


def _unpacked(file: File, value: Any, depth: int) -> Any:
    """Rebuild the arrays that flax (when they are huge), RLlib and Dopamine spell as maps."""
    check_depth(depth)
    file.budget.count(1)
    if isinstance(value, list):
        return [_unpacked(file, item, depth + 1) for item in value]
    match value:
        case {"__msgpack_chunked_array__": _, "shape": dict(shape), "chunks": dict(chunks)}:
            flat = np.concatenate([chunks[str(index)] for index in range(len(chunks))])
            return flat.reshape([shape[str(index)] for index in range(len(shape))])
        case {b"nd": bool(is_array), b"type": str(code), b"data": bytes(raw)}:
            array = view_bytes(raw, np.dtype(code), checked_shape(value.get(b"shape", ())))
            return array if is_array else array[()]
        case {"dtype": str(text), "shape": list(shape), "data": bytes(raw)}:
            dtype = named_dtype(text) if text.isidentifier() else np.lib.format.descr_to_dtype(_literal(text))
            return view_bytes(raw, dtype, checked_shape(shape))  # always in C order, whatever "order" says
        case {"integer": str(digits)} if len(value) == 1 and digits.isdecimal():  # Dopamine's, beyond 64 bits
            return int(digits)
        case dict():
            return {key: _unpacked(file, item, depth + 1) for key, item in value.items()}
    return value
