"""HDF5, plain or in deepdish's layout. It goes through h5py, since PyTables unpickles what it reads."""

import itertools
import math
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from rlstash.errors import CorruptCheckpoint, UnsupportedFormat, import_extra
from rlstash.foreign.files import InputFile
from rlstash.foreign.layouts import recognise
from rlstash.foreign.limits import check_depth
from rlstash.foreign.result import Foreign, find_step
from rlstash.foreign.unpickle import loads
from rlstash.foreign.values import TYPE, Lazy, Placeholder, checked_shape, type_name, view_bytes

_BOOKKEEPING = re.compile(r"CLASS|TITLE|VERSION|FLAVOR|PSEUDOATOM|PYTABLES_FORMAT_VERSION|FILTERS|DEEPDISH_IO.*")
_LAZY_FROM = 1 << 20  # bytes; a smaller dataset costs less to read than to open the file again for
_SMALLEST_FILE = 800  # bytes; an empty one takes this many
_HOPS_PER_LEVEL = 2  # a soft link is one hop, and its target another


def read_hdf5(file: InputFile) -> Foreign:
    reader = _Hdf5Reader(file.seekable())
    with reader.open() as root:
        data = reader.root(root)
    result = recognise("deepdish" if reader.is_deepdish else "hdf5", file, data)
    result.config = {**reader.attributes, **result.config}
    result.default_step(find_step(reader.attributes))
    return result


class _Hdf5Reader:
    def __init__(self, file: InputFile) -> None:
        self.file = file
        self.h5py = import_extra("h5py", "hdf5")
        self.is_deepdish = False
        self.is_python2 = False  # deepdish wrote it under Python 2, whose text is bytes
        self.attributes: dict[str, Any] = {}  # of a plain file, by path
        # Links make shared nodes and cycles. By a node's id: its value, and how many values that holds.
        self.seen: dict[Any, tuple[Any, int]] = {}

    @contextmanager
    def open(self) -> Iterator[Any]:
        with self.file.open() as stream:
            try:
                with self.h5py.File(stream, "r") as root:
                    yield root["/"]
            except RecursionError:
                raise
            except (OSError, RuntimeError) as error:
                if "truncated" in str(error) or self.file.measure() < _SMALLEST_FILE:
                    raise EOFError("it is shorter than its HDF5 header says") from error
                if isinstance(error, OSError):
                    raise
                raise ValueError(error) from None

    def refusal(self, name: str) -> UnsupportedFormat:
        return UnsupportedFormat(
            f"Refusing to read {self.file.where}: {name!r} leads to another file (an external link, or external or "
            "virtual storage). Copy the data into one file, for example with h5repack."
        )

    def root(self, root: Any) -> Any:
        self.is_deepdish = "DEEPDISH_IO_VERSION" in root.attrs
        self.is_python2 = self.is_deepdish and isinstance(self.attribute(root, "TITLE"), bytes)
        data = self.node(root, depth=0)
        if "DEEPDISH_IO_DEEPDISH_IO_UNPACK" in root.attrs:
            return data["data"]
        if "DEEPDISH_IO_ROOT_IS_SNS" in root.attrs:
            return SimpleNamespace(**data)
        return data

    def node(self, node: Any, depth: int) -> Any:
        budget = self.file.budget
        if node is None:
            return None
        if node.id in self.seen:
            value, size = self.seen[node.id]
            budget.count(size)
            return value
        before = budget.nodes
        budget.count(1)
        check_depth(depth)
        attributes = {name: self.attribute(node, name) for name in node.attrs}
        if not self.is_deepdish:
            self.note_attributes(node.name, attributes)
        if isinstance(node, self.h5py.Group):
            value = self.group(node, attributes, depth)
        elif isinstance(node, self.h5py.Dataset):
            value = self.dataset(node, attributes)
        else:
            value = node.dtype.str  # a named type
        self.seen[node.id] = (value, budget.nodes - before)
        return value

    def note_attributes(self, path: str, attributes: dict[str, Any]) -> None:
        for name, value in _without_bookkeeping(attributes).items():
            self.attributes[f"{path}/{name}".lstrip("/")] = value

    def group(self, group: Any, attributes: dict[str, Any], depth: int) -> Any:
        """deepdish names the Python type in the title, and keeps small entries as attributes."""
        kind = ""
        entries: dict[Any, Any] = {}
        if self.is_deepdish:
            kind, _, _ = _text(attributes.get("TITLE")).partition(":")
            entries = _without_bookkeeping(attributes)
        containers: dict[str, Any] = {"list": [], "tuple": [], "SimpleNamespace": SimpleNamespace()}
        container = containers.get(kind, entries)
        self.seen[group.id] = (container, 1)  # before it is filled, so that its contents may refer back to it
        for name in group:
            value = self.node(self.follow(group, [name]), depth + 1)
            if self.is_deepdish and name.startswith("__pair"):  # a key that is no valid name
                entries[value["key"]] = value["value"]
            else:
                entries[name] = value
        return _finished_group(kind, container, entries)

    def follow(self, node: Any, path: list[str]) -> Any:
        """Go down a path one link at a time, since a soft link may lead through an external one."""
        for hops in itertools.count():
            check_depth(hops // _HOPS_PER_LEVEL)
            if not path:
                return node
            name, *path = path
            link = node.get(name, getlink=True)
            if isinstance(link, self.h5py.ExternalLink):
                raise self.refusal(name)
            if isinstance(link, self.h5py.SoftLink):
                if link.path.startswith("/"):
                    node = node.file["/"]
                path = [part for part in link.path.split("/") if part not in ("", ".")] + path
            elif link is None:
                return None  # a dangling link
            else:
                node = node[name]

    def attribute(self, node: Any, name: str) -> Any:
        if name not in node.attrs:
            return None
        stored = node.attrs.get_id(name)
        stored_type = stored.get_type()
        self.file.budget.count(1)
        self.file.budget.spend(math.prod(stored.shape or ()) * stored_type.get_size())
        if stored.shape is None:
            return self.empty_attribute(stored_type)
        value = node.attrs[name]
        if self.is_bool(stored_type):
            return value.astype(bool) if stored.shape else bool(value)
        if isinstance(value, bytes):
            return self.bytes_attribute(name, value, self.is_utf8(stored_type))
        if type(value) in (np.int64, np.float64, np.complex128):
            return value.item()
        return self.plain(value)

    def empty_attribute(self, stored_type: Any) -> str | bytes | None:
        if stored_type.get_class() != self.h5py.h5t.STRING:
            return None
        return "" if self.is_utf8(stored_type) or self.is_python2 else b""

    def bytes_attribute(self, name: str, value: bytes, is_utf8: bool) -> Any:
        is_binary = self.is_deepdish and not is_utf8
        if is_binary and value.endswith(pickle.STOP) and not _BOOKKEEPING.fullmatch(name):
            with suppress(CorruptCheckpoint):  # PyTables pickles what it cannot store; else it is just a sentence
                return self.plain(loads(self.file, bytes(value)))
        if not is_binary or self.is_python2:
            with suppress(UnicodeDecodeError):
                return value.decode()
        return bytes(value)

    def is_bool(self, stored_type: Any) -> bool:
        """PyTables stores a bool as one byte of bits."""
        return bool(stored_type.get_class() == self.h5py.h5t.BITFIELD and stored_type.get_size() == 1)

    def is_utf8(self, stored_type: Any) -> bool:
        h5t = self.h5py.h5t
        return bool(stored_type.get_class() == h5t.STRING and stored_type.get_cset() == h5t.CSET_UTF8)

    def dataset(self, dataset: Any, attributes: dict[str, Any]) -> Any:
        self.check_readable(dataset)
        if dataset.shape is None:
            return None
        shape = checked_shape(dataset.shape)
        size = math.prod(shape) * dataset.dtype.itemsize
        self.file.budget.spend(size)
        self.file.budget.check(math.prod(dataset.chunks or ()) * dataset.dtype.itemsize)
        if dataset.dtype.hasobject:
            self.file.budget.count(math.prod(shape))
        # PyTables and deepdish say in attributes what else an array stands for.
        if _text(attributes.get("PSEUDOATOM")) == "object" and shape == (1,):
            value = loads(self.file, dataset[0].tobytes())
            return value["obj"] if type_name(value).endswith(".ForcePickle") else value
        if "zeroarray_dtype" in attributes:  # an empty array, whose shape is the content
            return view_bytes(b"", np.dtype(_text(attributes["zeroarray_dtype"])), checked_shape(dataset[()]))
        if _text(attributes.get("strtype")) == "unicode":
            return dataset[()].view(f"<U{int(attributes['itemsize'])}")
        return self.array(dataset, shape, size)

    def check_readable(self, dataset: Any) -> None:
        settings = dataset.id.get_create_plist()
        if dataset.is_virtual or settings.get_external_count():
            raise self.refusal(dataset.name)
        if self.missing_filters(settings):
            import_extra("hdf5plugin", "hdf5")  # which adds filters
        if missing := self.missing_filters(settings):
            raise UnsupportedFormat(f"{self.file.where} needs the HDF5 filters {missing}. Repack it with h5repack.")

    def missing_filters(self, settings: Any) -> list[int]:
        filters = map(settings.get_filter, range(settings.get_nfilters()))
        return [number for number, *_ in filters if not self.h5py.h5z.filter_avail(number)]

    def array(self, dataset: Any, shape: tuple[int, ...], size: int) -> Any:
        dtype = np.dtype(bool) if self.is_bool(dataset.id.get_type()) else dataset.dtype
        if size < _LAZY_FROM or dtype.hasobject or dtype.subdtype:
            array = dataset[...]
            return self.plain(array if dtype == dataset.dtype else array.astype(dtype))
        name = dataset.name

        def read() -> Any:
            with self.open() as root:
                return root[name][...].astype(dtype, copy=False)

        return Lazy(dtype, shape, read)

    def plain(self, value: Any) -> Any:
        """Drop what ties a value to h5py: references to nodes, and its notes on dtypes."""
        if isinstance(value, self.h5py.Reference):
            return Placeholder({TYPE: "h5py.Reference"})
        if isinstance(value, np.ndarray) and value.dtype == object:
            result = np.empty(value.shape, object)
            for index, item in np.ndenumerate(value):
                result[index] = self.plain(item)
            return result if result.shape else result[()]
        if isinstance(value, np.ndarray) and value.dtype.metadata:
            return value.view(value.dtype.str)
        return value


def _finished_group(kind: str, container: Any, entries: dict[Any, Any]) -> Any:
    if kind in ("list", "tuple"):
        container.extend(entries[f"i{index}"] for index in range(len(entries)))
        return tuple(container) if kind == "tuple" else container
    if kind == "SimpleNamespace":
        vars(container).update(entries)
        return container
    if kind == "sparse":
        return Placeholder({**entries, TYPE: f"scipy.sparse.{_text(entries.get('format'))}_matrix"})
    if kind == "nonetype":
        return None
    return entries


def _without_bookkeeping(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if not _BOOKKEEPING.fullmatch(name)}


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode("latin1")
    return value if isinstance(value, str) else ""
