"""Formats that hold little but arrays: npy, npz, safetensors and flax's msgpack."""

import ast
import json
import math
import re
import struct
from typing import Any

import msgspec
import numpy as np

from rlstash.foreign.files import InputFile, Stream
from rlstash.foreign.folders import InputFolder
from rlstash.foreign.limits import NotRead, OverLimit, check_depth
from rlstash.foreign.result import Foreign, described, fields, find_step
from rlstash.foreign.unpickle import Unpickler, loads
from rlstash.foreign.values import TYPE, Lazy, Placeholder, checked_shape, lazy_range, named_dtype, owned, view_bytes

NPY_MAGIC = b"\x93NUMPY"
_MAX_NPY_HEADER = 100_000
_NPY_HEADER_COST = 20  # in values
_SAFETENSORS_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex", "BOOL": "bool"}
_SAFETENSORS_SUFFIXES = {"8_E4M3": "fn", "8_E8M0": "fnu"}  # which ml_dtypes' names have
_SAFETENSORS_PACKED = ("F4", "F6_E2M3", "F6_E3M2")
_SAFETENSORS_START = struct.Struct("<Q")  # the length of the header
_JSON_BYTES_PER_VALUE = 10
_FLAX_ARRAY, _FLAX_COMPLEX, _FLAX_SCALAR = 1, 2, 3  # its extensions of msgpack
_ORBAX_TUPLE = 4  # which Orbax adds to those


def read_npy(file: InputFile) -> Any:
    """Return the first array of an npy file, having read only its header."""
    with file.open() as stream:
        array, _ = _npy_record(file, stream)
        return array


def read_npy_records(file: InputFile) -> list[Any]:
    """Return the arrays of a file that holds npy records in a row."""
    with file.open() as stream:
        first, end = _npy_record(file, stream)
        if end % (1 << 32) == file.size_hint:  # it is whole and alone, which is known without unpacking gigabytes
            return [first]
        stream.seek(end - 1)
        if not stream.read(1):
            raise EOFError("it ends in the middle of an array")
        if not stream.read(1):
            return [first]
    file = file.seekable()
    records = [first]
    with file.open() as stream:
        while end < file.measure():
            stream.seek(end)
            is_record = NPY_MAGIC.startswith(stream.read(len(NPY_MAGIC)))
            stream.seek(end)
            if not is_record:
                file.warn_of_rest(stream)
                break
            file.budget.count(_NPY_HEADER_COST)
            record, end = _npy_record(file, stream)
            records.append(record)
    return records


def read_npy_file(file: InputFile) -> Foreign:
    records = read_npy_records(file)
    return described("npy", file.where, records[0] if len(records) == 1 else records)


def read_headed_npy(file: InputFile) -> Foreign | None:
    """Read a line of JSON and then npy records, as Equinox's users save a model. Return None for any other file."""
    with file.open() as stream:
        line = stream.readline(_MAX_NPY_HEADER)
        if not line.endswith(b"\n") or stream.read(1) != NPY_MAGIC[:1]:
            return None
    settings = fields(json.loads(line))
    records = read_npy_records(file.after(len(line)))
    return Foreign("npy", file.where, records, step=find_step(settings), config=settings)


def _npy_record(file: InputFile, stream: Stream) -> tuple[Any, int]:
    """Return the record at the stream's position, and where it ends."""
    header = _npy_header(file, stream)
    dtype = np.lib.format.descr_to_dtype(header["descr"])
    shape = checked_shape(header["shape"])
    if dtype.hasobject:
        value = Unpickler(file).load(stream)
        if isinstance(value, np.ndarray) and value.shape == () and value.dtype == object:  # np.save of a dict
            value = value[()]
        return value, stream.tell()
    start = stream.tell()
    array = lazy_range(file, start, dtype, shape, fortran=bool(header["fortran_order"]))
    return array, start + math.prod(shape) * dtype.itemsize


def _npy_header(file: InputFile, stream: Stream) -> Any:
    magic, major_version = struct.unpack("6sBx", file.take(stream, 8))
    if magic != NPY_MAGIC:
        raise ValueError("an array in it does not start as an npy record does")
    length = int.from_bytes(file.take(stream, 2 if major_version == 1 else 4), "little")
    if length > _MAX_NPY_HEADER:
        raise OverLimit(f"an npy header is longer than the limit of {_MAX_NPY_HEADER:,} bytes")
    text = file.take(stream, length).decode("utf8" if major_version == 3 else "latin1")
    return _literal(re.sub(r"(?<=\d)L(?=[,)])", "", text))  # Python 2 marks long integers


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text[:_MAX_NPY_HEADER].strip())
    except MemoryError:  # how Python's parser says that it is nested too deep
        raise ValueError("the description of an array is malformed") from None


def read_npz(folder: InputFolder) -> Foreign:
    data = npz_arrays(folder)
    result = described("npz", folder.where, data)
    pickled = data.get("policy_fn_and_args")
    if isinstance(pickled, Lazy | bytes):
        raw = pickled if isinstance(pickled, bytes) else owned(pickled).tobytes()
        stored = fields(loads(folder.file("policy_fn_and_args.npy"), raw))
        result.config = owned(fields(stored.get("args")))
        result.weights = ""  # the whole file
    return result


def npz_arrays(folder: InputFolder) -> dict[str, Any]:
    return {name.removesuffix(".npy"): read_npy(file) for name, file in folder.members.items()}


def read_safetensors(file: InputFile) -> Foreign:
    file = file.seekable()
    with file.open() as stream:
        (length,) = _SAFETENSORS_START.unpack(file.take(stream, _SAFETENSORS_START.size))
        header_end = _SAFETENSORS_START.size + length
        file.expect(header_end, "its header")
        file.budget.count(length // _JSON_BYTES_PER_VALUE)
        header = json.loads(file.take(stream, length))
    metadata = fields(header.pop("__metadata__", None))
    data = {}
    for name, entry in header.items():
        if entry["dtype"] in _SAFETENSORS_PACKED:
            raise NotRead(f"{name!r} has the dtype {entry['dtype']}, whose items are smaller than a byte")
        dtype = _safetensors_dtype(entry["dtype"])
        shape = checked_shape(entry["shape"])
        start, stop = entry["data_offsets"]
        if type(start) is not int or start < 0 or stop - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"the offsets of {name!r} do not fit its shape")
        data[name] = lazy_range(file, header_end + start, dtype, shape)
    result = described("safetensors", file.where, data)
    result.config = metadata
    step = str(metadata.get("step"))
    if re.fullmatch(r"[0-9]{1,18}", step):
        result.default_step(int(step))
    return result


def _safetensors_dtype(code: str) -> np.dtype[Any]:
    """Return the dtype for a code such as F32, BF16 or F8_E4M3."""
    kind, bits = re.findall(r"^([A-Z]*)(.*)", code)[0]
    if kind not in _SAFETENSORS_KINDS:
        raise NotRead(f"it holds arrays of the dtype {code:.20}")
    return named_dtype(_SAFETENSORS_KINDS[kind] + bits.lower() + _SAFETENSORS_SUFFIXES.get(bits, ""))


def read_msgpack(file: InputFile) -> Any:
    try:
        data = msgspec.msgpack.decode(file.read(file.budget.max_text), ext_hook=_flax_extension)
    except msgspec.DecodeError as error:
        if "truncated" in str(error):
            raise EOFError("its msgpack has no end") from None
        # Its first bytes are no sure mark.
        raise NotRead(f"it starts as msgpack does, but is of another format, or is not intact ({error})") from None
    return _with_arrays(file, data, depth=0)


def _flax_extension(code: int, payload: memoryview) -> Any:
    if code == _FLAX_COMPLEX:
        return complex(*msgspec.msgpack.decode(payload, type=tuple[float, float]))
    if code == _ORBAX_TUPLE:
        return msgspec.msgpack.decode(payload, ext_hook=_flax_extension)
    if code not in (_FLAX_ARRAY, _FLAX_SCALAR):
        return Placeholder({TYPE: "msgpack.ExtType", "code": code, "data": bytes(payload)})
    shape, name, raw = msgspec.msgpack.decode(payload, type=tuple[list[int], str, memoryview])
    array = view_bytes(raw, named_dtype(name), checked_shape(shape))
    return array if code == _FLAX_ARRAY else array[()]


def _with_arrays(file: InputFile, value: Any, depth: int) -> Any:
    check_depth(depth)
    file.budget.count(1)
    if isinstance(value, list):
        return [_with_arrays(file, item, depth + 1) for item in value]
    if type(value) is not dict:
        return value
    rebuilt = _from_map(value)
    if rebuilt is not None:
        return rebuilt
    return {key: _with_arrays(file, item, depth + 1) for key, item in value.items()}


def _from_map(entries: dict[Any, Any]) -> Any:
    """Rebuild an array or a number that its writer spells as a map. Return None for an ordinary map."""
    match entries:
        case {"__msgpack_chunked_array__": _, "shape": dict(shape), "chunks": dict(chunks)}:  # flax's, if huge
            return np.concatenate(_flax_list(chunks)).reshape(_flax_list(shape))
        case {b"nd": bool(is_array), b"type": str(code), b"data": bytes(raw)}:  # RLlib's
            array = view_bytes(raw, np.dtype(code), checked_shape(entries.get(b"shape", ())))
            return array if is_array else array[()]
        case {"dtype": str(text), "shape": list(shape), "data": bytes(raw)}:  # Dopamine's
            dtype = named_dtype(text) if text.isidentifier() else np.lib.format.descr_to_dtype(_literal(text))
            return view_bytes(raw, dtype, checked_shape(shape))  # always in C order, whatever "order" says
        case {"integer": str(digits)} if len(entries) == 1 and digits.isdecimal():  # Dopamine's, beyond 64 bits
            return int(digits)
    return None


def _flax_list(entries: dict[str, Any]) -> list[Any]:
    """flax spells a list as a map from "0", "1" and so on."""
    return [entries[str(index)] for index in range(len(entries))]
