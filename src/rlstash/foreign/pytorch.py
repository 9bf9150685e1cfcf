"""What `torch.save` writes: zips, the legacy stream, the tars before it, and tensors in ordinary pickles."""

import io
import math
import re
import struct
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlstash.errors import warn
from rlstash.foreign.files import InputFile, Stream
from rlstash.foreign.folders import InputFolder
from rlstash.foreign.limits import NotRead
from rlstash.foreign.opcodes import Call
from rlstash.foreign.unpickle import RULES, Unpickler, as_bytes, name_of, rule
from rlstash.foreign.values import (
    Lazy,
    attributes_of,
    checked_shape,
    holds_arrays,
    named_dtype,
    short_name,
    type_name,
    view_bytes,
)

_MAGIC = 0x1950A86A20F9469CFC6C  # a legacy file starts with its pickle
SIGNATURE = rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a%b|L%dL" % (re.escape(_MAGIC.to_bytes(10, "little")), _MAGIC)
# By the name of the storage's class, as in FloatStorage.
_DTYPES = {
    **{"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Untyped": "uint8"},
    **{"ComplexFloat": "complex64", "ComplexDouble": "complex128", "QInt8": "int8", "QUInt8": "uint8"},
    **{"QInt32": "int32", "QUInt4x2": "uint8", "QUInt2x4": "uint8"},
}
_COUNT_SIZE = 8  # bytes of a length, a stride or an offset in the older formats
_RANK = struct.Struct("<i4x")
_DTYPE_ARGUMENT = 6  # of _rebuild_tensor_v3; without it, the arguments are those of v2
_MAX_BYTEORDER_SIZE = 100


@dataclass(eq=False)
class _Storage(Lazy):
    """The flat array that tensors are views of. Its place in the file is known only once the pickle is read."""

    mentions: int = 0  # how often the pickle names it
    tensors: int = 0  # how many are made of it
    swapped: bool = False  # its byte order is not this machine's

    @property
    def size(self) -> int:
        return self.shape[0] * self.dtype.itemsize

    def place(self, file: InputFile, start: int) -> None:
        def read() -> np.ndarray:
            array = view_bytes(file.read_range(start, self.size), self.dtype, self.shape)
            return array.byteswap(inplace=True) if self.swapped else array

        file.expect(start + self.size, "a tensor")
        self.read = read


def _unplaced() -> None:
    raise ValueError("the bytes of a tensor are needed before their place in the file is known")


class _TorchUnpickler(Unpickler):
    def __init__(self, file: InputFile, big_endian: bool = False) -> None:
        super().__init__(file)
        self.storages: dict[str, _Storage] = {}
        self.persistent = self._persistent
        self.swapped = big_endian != (sys.byteorder == "big")

    def storage(self, cls: Any, key: Any, count: Any) -> _Storage:
        if not isinstance(key, str | int):
            raise ValueError("a storage's key is neither text nor a number")
        key = str(key)
        kind = short_name(type_name(cls)).lstrip("_").removesuffix("Storage")
        if kind not in _DTYPES and type_name(cls).endswith("Storage"):
            raise NotRead(f"it holds tensors of a {type_name(cls)}")
        dtype = named_dtype(_DTYPES[kind])
        if key not in self.storages:
            self.storages[key] = _Storage(dtype, checked_shape([count]), _unplaced, swapped=self.swapped)
        self.storages[key].mentions += 1
        return self.storages[key]

    def _persistent(self, reference: Any) -> Any:
        kind, cls, *details = reference
        if kind == "module":
            return cls
        key, _device, count, *legacy = details
        storage = self.storage(cls, key, count)
        view = legacy[0] if legacy else None  # old versions had storages that were parts of others
        if not view:
            return storage
        _, offset, length = view
        return _tensor(self, storage, offset, [length], [1])


def _tensor(reader: Unpickler, storage: Any, offset: Any, size: Any, stride: Any, dtype: Any = None) -> Lazy:
    """Return a view of `storage`. `offset` and `stride` count items."""
    if not isinstance(storage, Lazy) or len(storage.shape) != 1:
        raise ValueError("a tensor has no storage")
    if dtype is None:
        dtype = storage.dtype
    offset = _checked_count(offset)
    shape = checked_shape(size)
    count = math.prod(shape)
    available = storage.shape[0] * storage.dtype.itemsize // dtype.itemsize
    last = offset  # the position of the last item
    byte_strides = []
    for length, step in zip(shape, map(_checked_count, stride), strict=True):
        last += (length - 1) * step
        byte_strides.append(step * dtype.itemsize if length > 1 else 0)
    if count and last >= available:
        raise ValueError(f"a tensor of shape {shape} reaches outside its storage")
    reader.budget.spend(count * dtype.itemsize)
    if isinstance(storage, _Storage):
        storage.tensors += 1

    def read(flat: np.ndarray) -> np.ndarray:
        if not count:
            return np.empty(shape, dtype)
        view = np.ndarray(shape, dtype, flat.view(np.uint8), offset * dtype.itemsize, byte_strides)
        if _is_unshared(storage) and count == available and view.flags.c_contiguous:
            return view
        return view.copy()

    return Lazy(dtype, shape, read, needs=(storage,))


def _checked_count(value: Any) -> int:
    (count,) = checked_shape([value])
    return count


def _is_unshared(storage: Lazy) -> bool:
    return isinstance(storage, _Storage) and storage.mentions == 1 and storage.tensors == 1


def _mapped(function: np.ufunc, tensor: Lazy) -> Lazy:
    return Lazy(tensor.dtype, tensor.shape, lambda array: np.asarray(function(array)), needs=(tensor,))


@rule("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")
def _rebuild_tensor(reader: Unpickler, call: Call) -> Any:
    args = reader.args(call)
    dtype = None
    if name_of(call.maker).endswith("v3"):
        try:
            dtype = named_dtype(type_name(args.pop(_DTYPE_ARGUMENT)).removeprefix("torch."))
        except NotRead:  # NumPy has no such dtype, so a placeholder gives its bytes
            return NotImplemented
    storage, offset, size, stride, *optional = args
    tensor = _tensor(reader, storage, offset, size, stride, dtype)
    match optional:
        case [_requires_grad, _hooks, pending, *_] if pending:  # what torch has noted, and not yet done to the bytes
            if pending.get("conj"):
                tensor = _mapped(np.conjugate, tensor)
            if pending.get("neg"):
                tensor = _mapped(np.negative, tensor)
    return tensor


@rule("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state", "torch.nn.parameter.Parameter")
@rule("torch._utils._rebuild_device_tensor_from_numpy", "torch._utils._rebuild_device_tensor_from_cpu_tensor")
@rule("torch.autograd.variable.Variable", "torch.nn.parameter.Buffer")
def _unwrap(reader: Unpickler, call: Call) -> Any:
    """The tensor is the first argument, or in old versions the first item of the state."""
    return reader.build(call.args[0] if call.args else call.state[0])


@rule("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2")
def _subclass(reader: Unpickler, call: Call) -> Any:
    maker, _cls, args, *_ = call.args
    return reader.build(Call(maker, tuple(args)))


@rule("torch.device")
def _device(reader: Unpickler, call: Call) -> Any:
    kind, *index = reader.args(call)
    return f"{kind:.40s}:{index[0]:d}" if index else f"{kind:.40s}"


@rule("torch.storage._load_from_bytes")
def _inline_storage(reader: Unpickler, call: Call) -> Any:
    data = as_bytes(reader.build(call.args[0]))
    reader.budget.spend(len(data))
    return read_legacy(reader.file.holding(data))


def _old_tensor(reader: Unpickler, call: Call) -> Any:
    """Before 0.3 a tensor was an object whose state is its storage, offset, size and stride."""
    storage, offset, size, stride = reader.build(call.state)[:4]
    return _tensor(reader, storage, offset, size, stride)


RULES.update({f"torch{device}.{kind}Tensor": _old_tensor for kind in _DTYPES for device in ("", ".cuda")})


def is_archive(folder: InputFolder) -> bool:
    return "data.pkl" in folder and ("version" in folder or ".data/" in folder)


def read_archive(folder: InputFolder) -> Any:
    big_endian = "byteorder" in folder and folder.file("byteorder").read(_MAX_BYTEORDER_SIZE).strip() == b"big"
    data = _read_member(folder, "data", big_endian)
    if "constants.pkl" in folder and "constants/" in folder:
        _add_constants(data, _read_member(folder, "constants", big_endian), folder)
    return data


def _read_member(folder: InputFolder, stem: str, big_endian: bool) -> Any:
    """Read a pickle whose storages are in the folder of the same name."""
    reader = _TorchUnpickler(folder.file(f"{stem}.pkl"), big_endian)
    data = reader.load_file()
    members = folder.folder(stem)
    for key, storage in reader.storages.items():
        storage.place(members.file(key), 0)
    return data


def _add_constants(module: Any, constants: Any, folder: InputFolder) -> None:
    """TorchScript keeps the tensors in its code apart. Those of a frozen module are all its weights."""
    if not holds_arrays(module):
        module.update({f"CONSTANTS.c{index}": value for index, value in enumerate(constants)})
        return
    attributes_of(module)["CONSTANTS"] = constants  # as entries, they would fit no model
    warn(f"{folder.where} has tensors in its TorchScript code, which are not among its weights: see load().CONSTANTS.")


def read_legacy(file: InputFile) -> Any:
    """The format before zips: five pickles, and then the bytes of each storage."""
    file = file.seekable()
    reader = _TorchUnpickler(file)
    with file.open() as stream:
        _magic, _version, _system, data, keys = [reader.load(stream) for _ in range(5)]
        for key in keys:
            storage = reader.storages.pop(str(key))
            _place_here(storage, _read_count(file, stream), file, stream)
        if reader.storages:
            raise ValueError("the bytes of a tensor are not in it")
        file.warn_of_rest(stream)
    return data


def _read_count(file: InputFile, stream: Stream) -> int:
    return int.from_bytes(file.take(stream, _COUNT_SIZE), "little", signed=True)


def _place_here(storage: _Storage, count: int, file: InputFile, stream: Stream) -> None:
    """Note that the storage's `count` items come next, and skip them."""
    if storage.shape != (count,):
        raise ValueError("a storage's length differs from the one that its pickle gives")
    storage.place(file, stream.tell())
    stream.seek(storage.size, io.SEEK_CUR)


def is_tar(folder: InputFolder) -> bool:
    return all(name in folder for name in ("storages", "tensors", "pickle"))


def read_tar(folder: InputFolder) -> Any:
    """Before 0.1.8, storages, tensors and the object were three members of a tar."""
    reader = _TorchUnpickler(folder.file("storages").seekable())
    objects = _tar_storages(reader)
    _add_tar_tensors(objects, reader, folder.file("tensors"))

    def persistent(reference: Any) -> Any:
        if type(reference) is tuple:  # a module's class, with its source
            return reference[0]
        return objects[int(reference)]

    reader = _TorchUnpickler(folder.file("pickle"))
    reader.persistent = persistent
    return reader.load_file()


def _tar_storages(reader: _TorchUnpickler) -> dict[int, Lazy]:
    storages: dict[int, Lazy] = {}
    with reader.file.open() as stream:
        for _ in range(reader.load(stream)):
            key, _device, cls = reader.load(stream)
            count = _read_count(reader.file, stream)
            storage = reader.storage(cls, key, count)
            _place_here(storage, count, reader.file, stream)
            storages[key] = storage
        for key, whole, offset, count in reader.load(stream):  # those that are parts of others
            storages[key] = _tensor(reader, storages[whole], offset, [count], [1])
    return storages


def _add_tar_tensors(objects: dict[int, Lazy], reader: Unpickler, file: InputFile) -> None:
    with file.open() as stream:
        for _ in range(reader.load(stream)):
            key, storage_key, _cls = reader.load(stream)
            (rank,) = _RANK.unpack(file.take(stream, _RANK.size))
            size = np.frombuffer(file.take(stream, rank * _COUNT_SIZE), "<i8")
            stride = np.frombuffer(file.take(stream, rank * _COUNT_SIZE), "<i8")
            offset = _read_count(file, stream)
            objects[key] = _tensor(reader, objects[storage_key], offset, size, stride)
