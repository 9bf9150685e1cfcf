"""What `torch.save` writes: zips, the legacy stream, the tars before it, and tensors in ordinary pickles."""

import math
import re
import struct
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rlstash.foreign.files import File, Stream
from rlstash.foreign.folders import Folder
from rlstash.foreign.opcodes import Call
from rlstash.foreign.unpickle import RULES, Unpickler, as_bytes, name_of, rule
from rlstash.foreign.values import Lazy, checked_shape, named_dtype, type_name, view_bytes

_MAGIC = 0x1950A86A20F9469CFC6C  # a legacy file starts with its pickle
SIGNATURE = rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a%b|L%dL" % (re.escape(_MAGIC.to_bytes(10, "little")), _MAGIC)
_DTYPES = {
    **{"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Untyped": "uint8"},
    **{"ComplexFloat": "complex64", "ComplexDouble": "complex128", "QInt8": "int8", "QUInt8": "uint8"},
    **{"QInt32": "int32", "QUInt4x2": "uint8", "QUInt2x4": "uint8"},
}


@dataclass(eq=False)
class _Storage(Lazy):
    users: int = 0  # how often the pickle names it, plus how many tensors are made of it
    swapped: bool = False

    @property
    def size(self) -> int:
        return self.shape[0] * self.dtype.itemsize

    def place(self, file: File, start: int) -> None:
        file.expect(start + self.size, "a tensor")
        self.read = lambda: _native(view_bytes(file.read_range(start, self.size), self.dtype, self.shape), self.swapped)


def _native(array: np.ndarray, swapped: bool) -> np.ndarray:
    return array.byteswap(inplace=True) if swapped else array


def _unplaced() -> None:
    raise ValueError("the bytes of a tensor are needed before their place in the file is known")


class _Reader(Unpickler):
    def __init__(self, file: File, big_endian: bool = False) -> None:
        super().__init__(file)
        self.storages: dict[str, _Storage] = {}
        self.persistent, self.swapped = self._persistent, big_endian == np.little_endian

    def storage(self, kind: Any, key: Any, count: Any) -> _Storage:
        if not isinstance(key, str | int):
            raise ValueError("a storage's key is neither text nor a number")
        dtype = named_dtype(_DTYPES[type_name(kind).rpartition(".")[2].lstrip("_").removesuffix("Storage")])
        if (key := str(key)) not in self.storages:
            self.storages[key] = _Storage(dtype, checked_shape([count]), _unplaced, swapped=self.swapped)
        self.storages[key].users += 1
        return self.storages[key]

    def _persistent(self, key: Any) -> Any:
        if key[0] == "module":
            return key[1]
        _, kind, name, _, count, *view = key
        storage = self.storage(kind, name, count)
        return _tensor(self, storage, view[0][1], [view[0][2]], [1]) if view and view[0] else storage


def _tensor(reader: Unpickler, storage: Any, offset: Any, size: Any, stride: Any, dtype: Any = None) -> Lazy:
    if not isinstance(storage, Lazy) or len(storage.shape) != 1:
        raise ValueError("a tensor has no storage")
    dtype = storage.dtype if dtype is None else dtype
    (offset,), shape = checked_shape([offset]), checked_shape(size)
    count, available = math.prod(shape), storage.shape[0] * storage.dtype.itemsize // dtype.itemsize
    strides = [checked_shape([step])[0] * (length > 1) for length, step in zip(shape, stride, strict=True)]
    if count and offset + sum((length - 1) * step for length, step in zip(shape, strides, strict=True)) >= available:
        raise ValueError(f"a tensor of shape {shape} reaches outside its storage")
    reader.budget.spend(count * dtype.itemsize)
    if isinstance(storage, _Storage):
        storage.users += 1

    def read(flat: np.ndarray) -> np.ndarray:
        if not count:
            return np.empty(shape, dtype)
        view = np.ndarray(
            shape, dtype, flat.view(np.uint8), offset * dtype.itemsize, [s * dtype.itemsize for s in strides]
        )
        alone = isinstance(storage, _Storage) and storage.users == 2  # named once and used once
        return view if alone and count == available and view.flags.c_contiguous else view.copy()

    return Lazy(dtype, shape, read, (storage,))


@rule("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")
def _rebuild_tensor(reader: Unpickler, call: Call) -> Any:
    args, dtype = reader.args(call), None
    if name_of(call.maker).endswith("v3"):
        dtype = named_dtype(type_name(args.pop(6)).removeprefix("torch."))
    tensor = _tensor(reader, args[0], args[1], args[2], args[3], dtype)
    for flag, apply in (("conj", np.conjugate), ("neg", np.negative)):
        if args[6:] and args[6] and args[6].get(flag):
            tensor = Lazy(tensor.dtype, tensor.shape, lambda array, f=apply: np.asarray(f(array)), (tensor,))
    return tensor


@rule("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state", "torch.nn.parameter.Parameter")
@rule("torch._utils._rebuild_device_tensor_from_numpy", "torch._utils._rebuild_device_tensor_from_cpu_tensor")
@rule("torch.autograd.variable.Variable", "torch.nn.parameter.Buffer")
def _unwrap(reader: Unpickler, call: Call) -> Any:
    return reader.build(call.args[0] if call.args else call.state[0])


@rule("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2")
def _subclass(reader: Unpickler, call: Call) -> Any:
    return reader.build(Call(call.args[0], tuple(call.args[2])))


@rule("torch.device")
def _device(reader: Unpickler, call: Call) -> Any:
    kind, *index = reader.args(call)
    return f"{kind:.40s}:{index[0]:d}" if index else f"{kind:.40s}"


@rule("torch.storage._load_from_bytes")
def _inline_storage(reader: Unpickler, call: Call) -> Any:
    data = as_bytes(call.args[0])
    reader.budget.spend(len(data))
    return read_legacy(reader.file.holding(data))


def _old_tensor(reader: Unpickler, call: Call) -> Any:
    """Before 0.3 a tensor was an object whose state is its storage, offset, size and stride."""
    return _tensor(reader, *reader.build(call.state)[:4])


RULES.update({f"torch{device}.{kind}Tensor": _old_tensor for kind in _DTYPES for device in ("", ".cuda")})


def read_archive(folder: Folder) -> Any:
    big_endian = "byteorder" in folder and folder.file("byteorder").read(100).strip() == b"big"
    reader = _Reader(folder.file("data.pkl"), big_endian)
    data, members = reader.load_file(), folder.folder("data")
    for key, storage in reader.storages.items():
        storage.place(members.file(key), 0)
    return data


def read_legacy(file: File) -> Any:
    file = file.seekable()
    reader = _Reader(file)
    with file.open() as stream:
        _, _, _, data, keys = [reader.load(stream) for _ in range(5)]
        for key in keys:
            _place_next(reader.storages.pop(str(key)), file, stream)
        if reader.storages:
            raise ValueError("the bytes of a tensor are not in it")
    return data


def _place_next(storage: _Storage, file: File, stream: Stream) -> None:
    if struct.unpack("<q", file.take(stream, 8)) != storage.shape:
        raise ValueError("a storage's length differs from the one that its pickle gives")
    storage.place(file, stream.tell())
    stream.seek(storage.size, 1)


def read_tar(folder: Folder) -> Any:
    """Before 0.1.8, storages, tensors and the object were three members of a tar."""
    objects: dict[int, Any] = {}
    reader = _Reader(file := folder.file("storages").seekable())
    with file.open() as stream:
        load = partial(reader.load, stream)
        for _ in range(load()):
            key, _, kind = load()
            (count,) = struct.unpack("<q", file.take(stream, 8))
            stream.seek(-8, 1)
            objects[key] = reader.storage(kind, key, count)
            _place_next(objects[key], file, stream)
        for key, root, offset, count in load():
            objects[key] = _tensor(reader, objects[root], offset, [count], [1])
    with (file := folder.file("tensors")).open() as stream:
        for _ in range(reader.load(stream)):
            key, storage, _ = reader.load(stream)
            (rank,) = struct.unpack("<i4x", file.take(stream, 8))
            *sizes, offset = np.frombuffer(file.take(stream, 16 * rank + 8), "<i8")
            objects[key] = _tensor(reader, objects[storage], offset, sizes[:rank], sizes[rank:])
    reader = _Reader(folder.file("pickle"))
    reader.persistent = lambda key: key[0] if type(key) is tuple else objects[int(key)]
    return reader.load_file()
