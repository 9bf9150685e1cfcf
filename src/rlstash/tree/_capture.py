"""From live objects to a structure and blobs. See nodes.py for the encoding.

It runs while training waits, so nodes are bare lists, and the common cases are inlined.
"""

import enum
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from rlstash.errors import UnsupportedState
from rlstash.text import encodable
from rlstash.tree import foresight, memory, releases, rings
from rlstash.tree.adapter import HINT, Adapter, Extra, Ring
from rlstash.tree.array_adapter import NUMPY, ArrayAdapter, Bounds
from rlstash.tree.array_notes import ArrayNotes
from rlstash.tree.dtypes import DType, DTypeCode, encode_dtype
from rlstash.tree.elsewhere import Elsewhere
from rlstash.tree.general import Code, Value
from rlstash.tree.generators import GlobalRandom, global_rng, pack_globals, read_globals
from rlstash.tree.memory import Window
from rlstash.tree.nodes import (
    MAPS,
    MAX_DEPTH,
    NAMESPACES,
    QUEUES,
    SCALARS,
    SEQUENCES,
    Blob,
    Encoded,
    Flags,
    Snapshot,
    class_name,
    factory_name,
    has_tag,
    join,
    shortened,
)
from rlstash.tree.refusals import Holder, Refusals
from rlstash.tree.registry import adapter_for, data_tag, handlers, key_label
from rlstash.tree.sharded import Piece, Sharded
from rlstash.tree.spans import block_at, dense_axes, text_of
from rlstash.tree.values import MUTABLE_VALUES, VALUES, value_kind

INLINE_BYTES = 16 << 10
_LOW = -(1 << 63)  # MessagePack's integers
_HIGH = 1 << 64
_AS_IS = frozenset({NoneType, bool, float})
LOWEST_ID = 1 << 20
_MOST_GETTERS = 10_000
_FEWEST_RECORDS = 8  # or episodes of them
_TEXT = frozenset({str})
_dtype_codes: dict[DType, str] = {}

Handler = Callable[["Capture", Any, str], Encoded]


def capture(state: object, *, playing: bool = False) -> Snapshot:
    """Return the structure of `state`, and its arrays, uncopied. `playing` leaves out gradients and modules' modes."""
    return Capture(playing).snapshot(state)


def capture_global_rng() -> Snapshot:
    """Like `capture(global_rng())`, but in the usual case it only copies, and a function gives the structure later."""
    try:
        states = read_globals()
    except Exception as error:
        releases.explain(error)
        raise
    if not states.has_default_numpy():
        structure, blobs = capture(global_rng())
        return Snapshot(structure, [Blob(f"(global rng)/{blob.path}", blob.data) for blob in blobs])

    def later() -> dict[str, object]:
        header = {"kind": GlobalRandom.kind, "class": class_name(type(global_rng()))}
        root = ["object", header, _of_scalars(pack_globals(states)), None]
        return {"version": 1, "root": root, "shared": []}

    return Snapshot(later, [])


def _of_scalars(state: object) -> Encoded:
    if type(state) is dict:
        return ["dict", None, [*map(_of_scalars, state.values())], [*state]]
    if type(state) is list:
        return ["list", None, state]
    return state


class _Deeper(NamedTuple):
    """Children that lie too deep for this turn of the walk."""

    nodes: list[Encoded]
    labels: list[object]
    values: list[Any]
    path: str
    getters: int  # how many objects above them made their state with code of their own


class Capture:
    """One walk. Most methods take a value and its path, and return its node.

    A node is remembered in `met` before its children are walked, so that a cycle becomes a link. The methods that do
    nothing are for `CheckedCapture`.
    """

    inlined: Any = np.ndarray  # the class of the arrays that `add_children` handles itself

    def __init__(self, playing: bool) -> None:
        self.playing = playing
        self.blobs: list[Blob] = []
        # By each object's id: its node, and the object itself, so that the id is not used again.
        self.met: dict[int, tuple[list[Any], Any]] = {}
        self.shared: dict[int, tuple[int, list[Any]]] = {}  # by the id of each object met twice: its number and node
        self.sharded: dict[str, int] = {}  # the number of each sharded array's shared node, by its name
        self.holders: dict[str, list[int]] = {}  # by path: this rank, and the number of each such object's shared node
        self.rings: list[Ring] = []
        self.may_have_views = False
        self.usual_bounds: dict[int, Bounds] = {}  # by id; see `ArrayAdapter.usual`
        self.memory_maps: list[Any] = []
        self.depth = 0
        self.above: list[Holder] = []
        self.deeper: list[_Deeper] = []
        self.getters = 0  # above the start of this turn
        self.refusals = Refusals()
        self.version = 1
        self.to_drop: list[str] = []  # the names in `Keep.drop`, as prefixes

    def snapshot(self, state: object) -> Snapshot:
        try:
            root = self.whole(state)
        except RecursionError:
            raise UnsupportedState("the state is too deep for this call stack: raise sys.setrecursionlimit") from None
        except Exception as error:
            releases.explain(error)
            raise
        shared = []
        for index, node in self.shared.values():
            shared.append(node.copy())
            node[:] = "shared", index  # the place where it was first met becomes a link too
        structure = {"version": self.version, "root": root, "shared": shared}
        if self.sharded:
            structure["sharded"] = self.sharded
        if self.holders:
            structure["holders"] = self.holders
        return Snapshot(structure, self.blobs)

    def whole(self, state: object) -> Encoded:
        root = self.node(state, "")
        self.walk_deeper()
        self.refusals.raise_if_any()
        self.add_the_rest(state)
        notes = ArrayNotes(self.met, self.blobs)
        if self.may_have_views:
            self.note_views(notes)
        if (self.rings or rings.are_any_marked()) and notes.note_rings(self.rings):
            self.version = 2  # an older reader would give the right values, but leave them in the stored order
        return root

    def add_the_rest(self, state: object) -> None:
        pass

    def note_views(self, notes: ArrayNotes) -> None:
        notes.note_views(self.usual_bounds, offsets=False)

    def walk_deeper(self) -> None:
        """Each child becomes a shared node, so that the structure nests no deeper than `MAX_DEPTH` either."""
        while self.deeper:
            nodes, labels, values, path, self.getters = self.deeper.pop()
            if self.getters > _MOST_GETTERS:
                raise UnsupportedState(f"cannot save {path[:80]!r}...: its state makes new objects without end")
            self.version = 2
            self.add_children(nodes, labels, values, shortened(path))
            for value in values:
                if id(value) in self.met:
                    self.link(value)

    def node(self, value: object, path: str) -> Encoded:
        if id(value) in self.met:
            return self.link(value)
        handler = handlers.get(type(value)) or _handler(type(value))
        return handler(self, value, path)

    def link(self, value: object) -> Encoded:
        node, _ = self.met[id(value)]
        index, _ = self.shared.setdefault(id(value), (len(self.shared), node))
        return ["shared", index]

    def add_children(self, nodes: list[Encoded], labels: Iterable[object], values: Iterable[Any], path: str) -> None:
        """The hot loop. It handles scalars and ordinary NumPy arrays itself, and looks nothing up twice."""
        if self.depth >= MAX_DEPTH:
            getters = self.getters + sum(adapter.opaque for adapter, _, _ in self.above)
            self.deeper.append(_Deeper(nodes, list(labels), list(values), path, getters))
            return
        self.depth += 1
        met = self.met
        blobs = self.blobs
        ndarray = self.inlined
        new_tuple = tuple.__new__
        prefix = f"{path}/" if path else ""
        for label, value in zip(labels, values, strict=False):
            cls = type(value)
            if cls in _AS_IS or (cls is int and _LOW <= value < _HIGH) or (cls is str and value.isascii()):
                nodes.append(value)
            elif id(value) in met:
                nodes.append(self.link(value))
            elif cls is ndarray and value.flags.c_contiguous and (code := _dtype_codes.get(value.dtype)):
                node = ["array", len(blobs), code, [*value.shape], {}]
                name = f"{prefix}{label}"
                blobs.append(new_tuple(Blob, (name if name.isascii() else encodable(name), value, None, 0)))
                met[id(value)] = node, value
                nodes.append(node)
                if value.base is not None:
                    self.may_have_views = True
            else:
                handler = handlers.get(cls) or _handler(cls)
                nodes.append(handler(self, value, f"{prefix}{label}"))
        self.depth -= 1

    def scalar(self, value: object, path: str) -> Encoded:
        if type(value) is bytes and len(value) > INLINE_BYTES:
            node = ["bytes", len(self.blobs), len(value)]
            self.blobs.append(Blob(encodable(path), np.frombuffer(value, np.uint8)))
            return node
        if type(value) is int and not _LOW <= value < _HIGH:
            return self.value("int", value, path)
        if type(value) is str and encodable(value) != value:
            return self.value("str", value, path)
        return value

    def value(self, kind: str, value: object, path: str) -> Encoded:
        node = ["value", kind, self.node(VALUES[kind].simplify(value), path)]
        if kind in MUTABLE_VALUES:
            self.met[id(value)] = node, value
        return node

    def numpy_scalar(self, value: np.generic, path: str) -> Encoded:
        try:
            return ["scalar", _dtype_codes.get(value.dtype) or _dtype_code(value.dtype), value.tobytes()]
        except UnsupportedState as error:
            return self.refuse(value, path, error)

    def enum_member(self, member: enum.Enum, path: str) -> Encoded:
        value = member.value if type(member.value) in SCALARS else None
        return ["enum", class_name(type(member)), member.name, self.scalar(value, path)]

    def code(self, value: object, path: str) -> Encoded:
        return ["code", type(value).__name__]

    def reference(self, value: Any, path: str) -> Encoded:
        return ["reference", encodable(value.__rlstash_reference__())]

    def sequence(self, value: Any, path: str) -> Encoded:
        tag = type(value).__name__
        if tag in QUEUES:
            with value.mutex:
                limit = value.maxsize
                items = list(value.queue)
        else:
            limit = getattr(value, "maxlen", None)
            items = list(value)
        is_mutable = tag not in ("tuple", "frozenset")
        if (
            len(items) >= _FEWEST_RECORDS
            and is_mutable
            and (node := self.records(value, [tag, limit, []], items, path))
        ):
            return node
        if _need_no_nodes(items):
            node = [tag, limit, items]
            if tag != "tuple":
                self.met[id(value)] = node, value
            return node
        nodes: list[Encoded] = []
        node = [tag, limit, nodes]
        self.met[id(value)] = node, value
        self.add_children(nodes, range(len(items)), items, path)
        if tag != "tuple" and nodes and has_tag(nodes[-1], "object"):
            self.note_records(items[-1], tag, path)
        return node

    def records(
        self, container: Any, empty: list[Any], items: list[Any], path: str, keys: list[Any] | None = None
    ) -> list[Any] | None:
        """Return the container's node, if its children go by columns. `empty` is the node that it has without any."""
        return None

    def note_records(self, item: object, tag: str, path: str) -> None:
        foresight.warn_of_records(item, tag, path)

    def mapping(self, value: Any, path: str) -> Encoded:
        tag = type(value).__name__
        # Keys and values come from one copy, which is made in one go: another thread may be changing the dict.
        if tag == "OrderedDict":
            entries = _copy_in_order(value)
        else:
            entries = dict.copy(vars(value) if tag in NAMESPACES else value)
        entries.pop(HINT, None)
        keys = [*entries]
        factory = factory_name(value.default_factory) if tag == "defaultdict" else None
        values = [*entries.values()]
        if len(keys) >= _FEWEST_RECORDS and (node := self.records(value, [tag, factory, [], []], values, path, keys)):
            return node
        value_nodes: list[Encoded] = []
        key_nodes: list[Encoded] = keys if _need_no_nodes(keys) else []
        node = [tag, factory, value_nodes, key_nodes]
        self.met[id(value)] = node, value
        if key_nodes is keys:
            if not (self.to_drop and self.add_kept_first(value_nodes, keys, values, path)):
                self.add_children(value_nodes, keys, values, path)
            if keys and type(keys[0]) is int and keys[0] > LOWEST_ID:
                self.note_large_keys(node, value, path)
        else:
            self.add_children(value_nodes, map(key_label, keys), values, path)
            self.add_children(key_nodes, map("<key {}>".format, range(len(keys))), keys, path)
        if tag in ("OrderedDict", "Counter") and vars(value):
            self.add_attributes(node, value, path)
        return node

    def add_kept_first(self, nodes: list[Encoded], keys: list[Any], values: list[Any], path: str) -> bool:
        """If the dict leads to a part in `Keep.drop`, add its children, and say so."""
        return False

    def note_large_keys(self, node: list[Any], table: object, path: str) -> None:
        pass

    def note_graph(self, array: Any, path: str) -> None:
        pass

    def add_attributes(self, node: list[Any], table: object, path: str) -> None:
        pass

    def namedtuple(self, value: Any, path: str) -> Encoded:
        nodes: list[Encoded] = []
        node = ["namedtuple", class_name(type(value)), nodes, list(value._fields)]
        self.met[id(value)] = node, value
        self.add_children(nodes, value._fields, tuple.__iter__(value), path)
        return node

    def live_object(self, adapter: Adapter, obj: object, path: str) -> Encoded:
        header = {"kind": adapter.kind, "class": class_name(type(obj))}
        node: list[Any] = ["object", header]  # its state and its extra follow
        try:
            state, extra, info = self.ask(adapter, obj)
        except UnsupportedState as error:
            return self.refuse(obj, path, error, adapter)
        if not isinstance(adapter, Value):
            self.met[id(obj)] = node, obj
            self.note_object(adapter, obj, node, path)
        if info is not None:
            header["info"] = info
        if extra and self.playing:
            extra = adapter.extra_for_playing(extra)
        self.above.append(tuple.__new__(Holder, (adapter, obj, path)))
        self.depth += 1
        if type(state) is dict and id(state) not in self.met:
            node.append(self.mapping(state, path))  # saves a frame
        else:
            node.append(self.node(state, path))
        node.append(self.mapping(extra, join(path, "~")) if extra else None)
        self.depth -= 1
        self.above.pop()
        return node

    def holder(self, adapter: Adapter, obj: object, path: str) -> Encoded:
        """For an object whose state has parts on other ranks. Those find its node by its path."""
        node: Any = self.live_object(adapter, obj, path)
        if has_tag(node, "object") and adapter.holder:
            rank, whole_class = adapter.holder(obj)
            node[1]["class"] = class_name(whole_class)
            link: Any = self.link(obj)
            self.holders[encodable(path)] = [rank, link[1]]
        return node

    def elsewhere(self, value: Elsewhere, path: str) -> Encoded:
        _, _, holder_path = self.above[-1]
        self.version = 2
        return ["elsewhere", value.rank, encodable(holder_path), path.removeprefix(holder_path).strip("/")]

    def note_object(self, adapter: Adapter, obj: object, node: list[Any], path: str) -> None:
        pass

    def ask(self, adapter: Adapter, obj: object) -> tuple[Any, Extra | None, Any]:
        """Return an object's state, extra and info."""
        try:
            state = adapter.get(obj)
            extra = adapter.extra(obj)
            info = adapter.info(obj)
            self.rings += adapter.rings(obj)
        except (UnsupportedState, RecursionError):
            raise
        except Exception as error:
            raise UnsupportedState(f"reading this {type(obj).__name__} raised {error!r}") from error
        if state is obj:
            raise UnsupportedState(f"this {type(obj).__name__} gave itself as its state. Return plain data")
        return state, extra, info

    def refuse(self, value: object, path: str, error: Exception, adapter: Adapter | None = None) -> Encoded:
        """Note a value that cannot be saved, and go on, so that one error can list them all."""
        self.refusals.add(value, path, error, self.above, adapter)
        return None

    def array(self, adapter: ArrayAdapter, array: Any, path: str) -> Encoded:
        """A short cut, which gives the same node as `any_array`."""
        try:
            usual = None if self.playing else adapter.usual(array)
        except (RuntimeError, TypeError):  # `any_array` says what is wrong
            usual = None
        if usual is None:
            return self.any_array(adapter, array, path)
        host, address, flags, grad = usual
        code = _dtype_codes.get(host.dtype) or _dtype_code(host.dtype)
        node = ["array", len(self.blobs), code, [*host.shape], flags]
        self.blobs.append(tuple.__new__(Blob, (path if path.isascii() else encodable(path), host, None, 0)))
        self.met[id(array)] = node, array
        self.usual_bounds[id(array)] = address, address + host.nbytes
        self.may_have_views = True
        if grad is not None:
            flags["grad"] = self.node(grad, join(path, "~grad"))
        return node

    def any_array(self, adapter: ArrayAdapter, array: Any, path: str) -> Encoded:
        if adapter.holds_objects(array):
            return self.object_array(array, path)
        try:
            flags = adapter.flags(array)
            sharded = adapter.sharded(array)
            host = adapter.host(array) if sharded is None else None
            dtype = adapter.dtype(array) if host is None else host.dtype
            code = _dtype_codes.get(dtype) or _dtype_code(dtype)
        except (UnsupportedState, RuntimeError, TypeError) as error:
            return self.refuse(array, path, error)
        if sharded is not None:
            flags |= sharded.flags
            node = self.sharded_array(array, sharded, code, flags, path)
        else:
            contiguous = host is not None and host.flags.c_contiguous
            data = host if contiguous else _in_stored_order(adapter, array, host, flags)
            shape = adapter.shape(array) if host is None else host.shape
            node = ["array", len(self.blobs), code, [*shape], flags]
            self.blobs.append(tuple.__new__(Blob, (encodable(path), data, None, 0)))
            self.met[id(array)] = node, array
        self.may_have_views = True
        if type(array) is np.memmap:
            self.memory_maps.append(array)
        if self.playing:
            for name in adapter.training_flags:
                flags.pop(name, None)
        elif (grad := adapter.grad(array)) is not None:
            flags["grad"] = self.node(grad, join(path, "~grad"))
        elif adapter.is_computed(array):
            self.note_graph(array, path)
        return node

    def sharded_array(self, array: Any, sharded: Sharded, code: DTypeCode, flags: Flags, path: str) -> list[Any]:
        """Its node is always a shared one, so that another rank finds it by its name, with no walk."""
        name = encodable(path)
        while name in self.sharded:  # keys with slashes can spell one path twice
            name += "'"
        boxes = []
        for piece in sharded.pieces:
            shape = piece.adapter.shape(piece.array)
            if 0 not in shape:
                boxes.append([[*piece.start], [*shape], len(self.blobs)])
                self.blobs.append(Blob(name + _text_of_box(piece.start, shape), _in_c_order(piece), None, piece.twin))
        node = ["sharded", code, [*sharded.shape], flags, sharded.group, boxes]
        self.met[id(array)] = node, array
        self.sharded[name] = len(self.shared)
        self.link(array)
        self.version = 2
        return node

    def object_array(self, array: np.ndarray, path: str) -> Encoded:
        items = list(array.flat)
        if node := self.records(array, ["objects", list(array.shape), []], items, path):
            return node
        nodes: list[Encoded] = []
        node = ["objects", list(array.shape), nodes]
        self.met[id(array)] = node, array
        self.add_children(nodes, range(array.size), items, path)
        return node


_BY_TAG: dict[str, Handler] = {
    **dict.fromkeys(SEQUENCES, Capture.sequence),
    **dict.fromkeys(MAPS, Capture.mapping),
    "": Capture.scalar,
    "scalar": Capture.numpy_scalar,
    "enum": Capture.enum_member,
    "namedtuple": Capture.namedtuple,
}


def _handler(cls: type) -> Handler:
    """Choose the method for a class's instances, and remember it."""
    tag = data_tag(cls)
    if tag == "value":
        handler = _with(Capture.value, value_kind(cls))
    elif tag is not None:
        handler = _BY_TAG[tag]
    elif hasattr(cls, "__rlstash_reference__"):
        handler = Capture.reference
    elif cls is Elsewhere:
        handler = Capture.elsewhere
    elif isinstance(adapter := adapter_for(cls), Code):
        handler = _code
    elif isinstance(adapter, ArrayAdapter):
        handler = _with(Capture.array, adapter)
    else:
        handler = _with(Capture.holder if adapter.holder else Capture.live_object, adapter)
    handlers[cls] = handler
    return handler


def _code(walk: Capture, value: object, path: str) -> Encoded:
    return walk.code(value, path)


def _with(method: Callable[[Capture, Any, Any, str], Encoded], first: object) -> Handler:
    return lambda walk, value, path: method(walk, first, value, path)


def _copy_in_order(table: OrderedDict[Any, Any]) -> dict[Any, Any]:
    try:
        return dict(list(table.items()))
    except (RuntimeError, KeyError) as error:  # a key's own `__hash__` let another thread in
        raise UnsupportedState("another thread changed an OrderedDict during the save. Hold its lock") from error


def _dtype_code(dtype: DType) -> DTypeCode:
    if dtype.hasobject:
        raise UnsupportedState(f"the dtype {dtype} points to Python objects. Use dtype=object, or plain fields")
    code = encode_dtype(dtype)
    if isinstance(code, str):
        _dtype_codes[dtype] = code
    return code


def _in_stored_order(adapter: ArrayAdapter, array: Any, host: np.ndarray | None, flags: Flags) -> np.ndarray | Window:
    """Return the blob's data for an array that is on a device or not C-contiguous. Its order goes into `flags`."""
    span = adapter.span(array) if host is None else NUMPY.span(host)
    axes = dense_axes(span, adapter.shape(array), adapter.dtype(array).itemsize) if span else None
    if axes and axes != sorted(axes):
        flags["axes"] = axes
    if host is None:
        return Window(array, adapter, flags.get("axes"))
    if axes:
        return host.transpose(axes)
    return host.copy() if host.nbytes <= memory.SMALL else Window(host)


@functools.lru_cache(maxsize=1024)  # a model has many tensors, and few shapes
def _text_of_box(corner: tuple[int, ...], shape: tuple[int, ...]) -> str:
    return text_of(block_at(corner, shape))


def _in_c_order(piece: Piece) -> np.ndarray | Window:
    host = piece.adapter.host(piece.array)
    if host is None:
        return Window(piece.array, piece.adapter)
    return host if host.flags.c_contiguous else Window(host)


def _need_no_nodes(items: list[Any]) -> bool:
    """Say whether the items can be stored as they are, judged without a Python loop."""
    types = set(map(type, items))
    if types == _TEXT:
        return "".join(items).isascii()
    return types <= _AS_IS or (types == {int} and min(items) >= _LOW and max(items) < _HIGH)
