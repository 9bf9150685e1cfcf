"""HDF5, plain or in deepdish's layout. It goes through h5py, since PyTables unpickles what it reads."""

import itertools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from rlstash.errors import CorruptCheckpoint, UnsupportedFormat, import_extra
from rlstash.foreign.files import File
from rlstash.foreign.layouts import recognise
from rlstash.foreign.limits import check_depth
from rlstash.foreign.result import Foreign, find_step
from rlstash.foreign.unpickle import loads
from rlstash.foreign.values import TYPE, Lazy, Placeholder, checked_shape, type_name, view_bytes

_BOOKKEEPING = re.compile(r"CLASS|TITLE|VERSION|FLAVOR|PSEUDOATOM|PYTABLES_FORMAT_VERSION|FILTERS|DEEPDISH_IO.*")
_LAZY_FROM = 1 << 20  # bytes; a smaller dataset costs less to read than to open the file again for


def read_hdf5(file: File) -> Foreign:
    reader = _Reader(file.seekable())
    with reader.open() as root:
        reader.deepdish = "DEEPDISH_IO_VERSION" in root.attrs
        reader.python2 = reader.deepdish and isinstance(reader.attribute(root, "TITLE"), bytes)
        data = reader.node(root, 0)
        if "DEEPDISH_IO_DEEPDISH_IO_UNPACK" in root.attrs:
            data = data["data"]
        elif "DEEPDISH_IO_ROOT_IS_SNS" in root.attrs:
            data = SimpleNamespace(**data)
    result = recognise("deepdish" if reader.deepdish else "hdf5", file, data)
    result.config = {**reader.attributes, **result.config}
    result.step = find_step(reader.attributes) if result.step is None else result.step
    return result


class _Reader:
    def __init__(self, file: File) -> None:
        self.file, self.h5py = file, import_extra("h5py", "hdf5")
        self.deepdish = self.python2 = False
        self.attributes: dict[str, Any] = {}  # of a plain file, by path
        self.seen: dict[Any, tuple[Any, int]] = {}  # links make shared nodes and cycles

    @contextmanager
    def open(self) -> Iterator[Any]:
        with self.file.open() as stream:
            try:
                with self.h5py.File(stream, "r") as root:
                    yield root["/"]
            except RecursionError:
                raise
            except (OSError, RuntimeError) as error:
                if "truncated" in str(error) or self.file.measure() < 800:  # less than an empty file takes
                    raise EOFError("it is shorter than its HDF5 header says") from error
                raise error if isinstance(error, OSError) else ValueError(error) from None

    def refusal(self, name: str) -> UnsupportedFormat:
        return UnsupportedFormat(
            f"Refusing to read {self.file.where}: {name!r} leads to another file (an external link, or external or "
            "virtual storage). Copy the data into one file, for example with h5repack."
        )

    def node(self, node: Any, depth: int) -> Any:
        budget = self.file.budget
        if node is None:
            return None
        if node.id in self.seen:
            budget.count(self.seen[node.id][1])
            return self.seen[node.id][0]
        before = budget.nodes
        budget.count(1)
        check_depth(depth)
        attributes = {name: self.attribute(node, name) for name in node.attrs}
        own = {name: value for name, value in attributes.items() if not _BOOKKEEPING.fullmatch(name)}
        if not self.deepdish:
            self.attributes.update({f"{node.name}/{name}".lstrip("/"): value for name, value in own.items()})
        if isinstance(node, self.h5py.Group):
            value = self.group(
                node, _text(attributes.get("TITLE")) * self.deepdish, own if self.deepdish else {}, depth
            )
        else:
            value = self.dataset(node, attributes) if isinstance(node, self.h5py.Dataset) else node.dtype.str
        self.seen[node.id] = value, budget.nodes - before
        return value

    def group(self, group: Any, title: str, entries: dict[Any, Any], depth: int) -> Any:
        kind = title.partition(":")[0]
        result: Any = {"list": [], "tuple": [], "SimpleNamespace": SimpleNamespace()}.get(kind, entries)
        self.seen[group.id] = result, 1
        for name in group:
            value = self.node(self.follow(group, [name]), depth + 1)
            if self.deepdish and name.startswith("__pair"):
                name, value = value["key"], value["value"]
            entries[name] = value
        if kind in ("list", "tuple"):
            result.extend(entries[f"i{index}"] for index in range(len(entries)))
        elif kind == "SimpleNamespace":
            vars(result).update(entries)
        elif kind == "sparse":
            return Placeholder({**entries, TYPE: f"scipy.sparse.{_text(entries.get('format'))}_matrix"})
        return None if kind == "nonetype" else tuple(result) if kind == "tuple" else result

    def follow(self, node: Any, path: list[str]) -> Any:
        """Go down a path one link at a time, since a soft link may lead through an external one."""
        for hops in itertools.count():
            check_depth(hops // 2)
            if not path:
                return node
            name, *path = path
            link = node.get(name, getlink=True)
            if isinstance(link, self.h5py.ExternalLink):
                raise self.refusal(name)
            if isinstance(link, self.h5py.SoftLink):
                node = node.file["/"] if link.path.startswith("/") else node
                path = [part for part in link.path.split("/") if part not in ("", ".")] + path
            elif link is None:
                return None  # a dangling link
            else:
                node = node[name]

    def attribute(self, node: Any, name: str) -> Any:
        if name not in node.attrs:
            return None
        stored = node.attrs.get_id(name)
        kind, h5t = stored.get_type(), self.h5py.h5t
        self.file.budget.count(1)
        self.file.budget.spend(math.prod(stored.shape or ()) * kind.get_size())
        is_text = kind.get_class() == h5t.STRING and kind.get_cset() == h5t.CSET_UTF8
        if stored.shape is None:
            return ("" if is_text or self.python2 else b"") if kind.get_class() == h5t.STRING else None
        value = node.attrs[name]
        if kind.get_class() == h5t.BITFIELD and kind.get_size() == 1:
            return value.astype(bool) if stored.shape else bool(value)
        if not isinstance(value, bytes):
            return value.item() if type(value) in (np.int64, np.float64, np.complex128) else self.plain(value)
        if self.deepdish and not is_text and value.endswith(b".") and not _BOOKKEEPING.fullmatch(name):
            with suppress(CorruptCheckpoint):  # PyTables pickles what it cannot store; else it is just a sentence
                return self.plain(loads(self.file, bytes(value)))
        with suppress(UnicodeDecodeError):
            if is_text or self.python2 or not self.deepdish:
                return value.decode()
        return bytes(value)

    def dataset(self, dataset: Any, attributes: dict[str, Any]) -> Any:
        settings = dataset.id.get_create_plist()
        if dataset.is_virtual or settings.get_external_count():
            raise self.refusal(dataset.name)
        filters = [settings.get_filter(index)[0] for index in range(settings.get_nfilters())]
        if not all(map(self.h5py.h5z.filter_avail, filters)):
            import_extra("hdf5plugin", "hdf5")
        if missing := [number for number in filters if not self.h5py.h5z.filter_avail(number)]:
            raise UnsupportedFormat(f"{self.file.where} needs the HDF5 filters {missing}. Repack it with h5repack.")
        if dataset.shape is None:
            return None
        shape, name = checked_shape(dataset.shape), dataset.name
        size = math.prod(shape) * dataset.dtype.itemsize
        self.file.budget.spend(size)
        self.file.budget.check(math.prod(dataset.chunks or ()) * dataset.dtype.itemsize)
        kind = dataset.id.get_type()
        dtype = np.dtype(bool) if kind.get_class() == self.h5py.h5t.BITFIELD and kind.get_size() == 1 else dataset.dtype
        if dtype.hasobject:
            self.file.budget.count(math.prod(shape))
        if _text(attributes.get("PSEUDOATOM")) == "object" and shape == (1,):
            value = loads(self.file, dataset[0].tobytes())
            return value["obj"] if type_name(value).endswith(".ForcePickle") else value
        if "zeroarray_dtype" in attributes:
            return view_bytes(b"", np.dtype(_text(attributes["zeroarray_dtype"])), checked_shape(dataset[()]))
        if _text(attributes.get("strtype")) == "unicode":
            return dataset[()].view(f"<U{int(attributes['itemsize'])}")
        if size < _LAZY_FROM or dtype.hasobject or dtype.subdtype:
            return self.plain(dataset[...] if dtype == dataset.dtype else dataset[...].astype(dtype))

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
        return value.view(value.dtype.str) if isinstance(value, np.ndarray) and value.dtype.metadata else value


def _text(value: Any) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else value if isinstance(value, str) else ""
