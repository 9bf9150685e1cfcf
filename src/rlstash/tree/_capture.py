"""From live objects to a structure and blobs. This is the one file that writes nodes; nodes.py names their fields.

It runs while training waits, so nodes are bare lists, and the common cases are inlined.
"""

import dataclasses
import enum
from collections.abc import Callable, Iterable
from functools import partial
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from rlstash.errors import InexactWarning, UnsupportedState, warn
from rlstash.text import encodable
from rlstash.tree import memory, rings
from rlstash.tree.adapter import HINT, Adapter, Extra
from rlstash.tree.array_adapter import NUMPY, ArrayAdapter, overlaps
from rlstash.tree.dtypes import DType, DTypeCode, encode_dtype
from rlstash.tree.general import Code, Value
from rlstash.tree.generators import GlobalRandom, global_rng, pack_globals, read_globals
from rlstash.tree.memory import Window
from rlstash.tree.nodes import (
    FACTORIES,
    MAPS,
    MAX_DEPTH,
    NAMESPACES,
    QUEUES,
    SCALARS,
    SEQUENCES,
    VERSION,
    Blob,
    Encoded,
    Flags,
    Snapshot,
    class_name,
    has_tag,
    join,
    show,
)
from rlstash.tree.registry import adapter_for, data_tag, handlers, is_registered
from rlstash.tree.spans import Span, dense_axes
from rlstash.tree.values import MUTABLE_VALUES, VALUES, value_kind

INLINE_BYTES = 16 << 10
_LOW = -(1 << 63)  # MessagePack's integers
_HIGH = 1 << 64
_LONGEST_DECIMAL = 1024  # bits
_AS_IS = frozenset({NoneType, bool, float})
_TEXT = frozenset({str})
_dtype_codes: dict[DType, str] = {}

Handler = Callable[["_Capture", Any, str], Encoded]


def capture(state: object, *, playing: bool = False) -> Snapshot:
    """Return the structure of `state`, and its arrays, uncopied. `playing` leaves out gradients and modules' modes."""
    walk = _Capture(playing)
    try:
        root = walk.node(state, "")
    except RecursionError:
        raise UnsupportedState("the state is too deep for this call stack: flatten it into lists") from None
    if walk.may_have_views:
        walk.note_views()
    walk.note_rings()
    shared = []
    for index, node in walk.shared.values():
        shared.append(node.copy())
        node[:] = "shared", index  # the place where it was first met becomes a link too
    return Snapshot({"version": VERSION, "root": root, "shared": shared}, walk.blobs)


def capture_global_rng() -> Snapshot:
    """Like `capture(global_rng())`, but in the usual case it only copies, and a function gives the structure later."""
    states = read_globals()
    if not states.has_default_numpy():
        structure, blobs = capture(global_rng())
        return Snapshot(structure, [Blob(f"(global rng)/{blob.path}", blob.data) for blob in blobs])

    def later() -> dict[str, object]:
        header = {"kind": GlobalRandom.kind, "class": class_name(type(global_rng()))}
        root = ["object", header, _of_scalars(pack_globals(states)), None]
        return {"version": VERSION, "root": root, "shared": []}

    return Snapshot(later, [])


def _of_scalars(state: object) -> Encoded:
    if type(state) is dict:
        return ["dict", None, [*map(_of_scalars, state.values())], [*state]]
    if type(state) is list:
        return ["list", None, state]
    return state


class _Met(NamedTuple):
    """An array that has been captured."""

    array: Any
    blob: int
    flags: Flags  # of its node


class _Capture:
    """One walk. Most methods take a value and its path, and return its node.

    A node is remembered in `met` before its children are walked, so that a cycle becomes a link.
    """

    def __init__(self, playing: bool) -> None:
        self.playing = playing
        self.blobs: list[Blob] = []
        # By each object's id: its node, and the object itself, so that the id is not used again.
        self.met: dict[int, tuple[list[Any], Any]] = {}
        self.shared: dict[int, tuple[int, list[Any]]] = {}  # by the id of each object met twice: its number and node
        self.rings: list[tuple[Any, int]] = []
        self.may_have_views = False
        self.depth = 0
        self.above: list[tuple[Adapter, object, str]] = []  # the live objects around this place, with their paths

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
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise UnsupportedState(f"cannot save {path[:80]!r}...: it nests too deep. Keep long chains in a list")
        met = self.met
        blobs = self.blobs
        ndarray = np.ndarray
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
                blobs.append(new_tuple(Blob, (name if name.isascii() else encodable(name), value, None)))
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
        return ["scalar", _dtype_codes.get(value.dtype) or self.dtype(value.dtype, path), value.tobytes()]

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
        if _need_no_nodes(items):
            node = [tag, limit, items]
            if tag != "tuple":
                self.met[id(value)] = node, value
            return node
        nodes: list[Encoded] = []
        node = [tag, limit, nodes]
        self.met[id(value)] = node, value
        self.add_children(nodes, range(len(items)), items, path)
        if tag != "tuple" and has_tag(nodes[-1], "object"):
            _warn_if_lost(items[-1], tag, path)
        return node

    def mapping(self, value: Any, path: str) -> Encoded:
        tag = type(value).__name__
        entries = vars(value) if tag in NAMESPACES else value
        if HINT in entries:
            entries = {key: item for key, item in entries.items() if key != HINT}
        keys = [*entries]
        factory = _factory_name(value.default_factory) if tag == "defaultdict" else None
        value_nodes: list[Encoded] = []
        key_nodes: list[Encoded] = keys if _need_no_nodes(keys) else []
        node = [tag, factory, value_nodes, key_nodes]
        self.met[id(value)] = node, value
        if key_nodes is keys:
            self.add_children(value_nodes, keys, [*entries.values()], path)
        else:
            self.add_children(value_nodes, map(_label, keys), [*entries.values()], path)
            self.add_children(key_nodes, map("<key {}>".format, range(len(keys))), keys, path)
        return node

    def namedtuple(self, value: Any, path: str) -> Encoded:
        nodes: list[Encoded] = []
        node = ["namedtuple", class_name(type(value)), nodes, list(value._fields)]
        self.met[id(value)] = node, value
        self.add_children(nodes, value._fields, tuple.__iter__(value), path)
        return node

    def live_object(self, adapter: Adapter, obj: object, path: str) -> Encoded:
        header = {"kind": adapter.kind, "class": class_name(type(obj))}
        node: list[Any] = ["object", header]  # its state and its extra follow
        if not isinstance(adapter, Value):
            self.met[id(obj)] = node, obj
        state, extra, info = self.ask(adapter, obj, path)
        if info is not None:
            header["info"] = info
        if extra and self.playing:
            extra = adapter.extra_for_playing(extra)
        self.above.append((adapter, obj, path))
        self.depth += 1
        if type(state) is dict and id(state) not in self.met:
            node.append(self.mapping(state, path))  # saves a frame
        else:
            node.append(self.node(state, path))
        node.append(self.mapping(extra, join(path, "~")) if extra else None)
        self.depth -= 1
        self.above.pop()
        return node

    def ask(self, adapter: Adapter, obj: object, path: str) -> tuple[Any, Extra | None, Any]:
        """Return an object's state, extra and info."""
        try:
            state = adapter.get(obj)
            extra = adapter.extra(obj)
            info = adapter.info(obj)
            self.rings += adapter.rings(obj)
        except UnsupportedState as error:
            raise self.refuse(path, str(error), adapter) from error
        except RecursionError:
            raise
        except Exception as error:
            raise self.refuse(path, f"reading this {type(obj).__name__} raised {error!r}", adapter) from error
        if state is obj:
            raise self.refuse(path, f"this {type(obj).__name__} gave itself as its state. Return plain data", adapter)
        return state, extra, info

    def refuse(self, path: str, why: str, failed: Adapter | None = None) -> UnsupportedState:
        """Return the error for a value that cannot be saved, with the remedies that the objects around it offer."""
        if self.above:
            why += _how_to_skip(*self.above[-1], path)
        around = [adapter for adapter, _, _ in self.above]
        if failed is not None:
            around.append(failed)
        advice = filter(None, [adapter.advice(why) for adapter in around])
        return UnsupportedState(f"cannot save {show(path)}: {why}{next(advice, '')}")

    def dtype(self, dtype: DType, path: str) -> DTypeCode:
        if dtype.hasobject:
            raise self.refuse(path, f"the dtype {dtype} points to Python objects. Use dtype=object, or plain fields")
        try:
            code = encode_dtype(dtype)
        except UnsupportedState as error:
            raise self.refuse(path, str(error)) from None
        if isinstance(code, str):
            _dtype_codes[dtype] = code
        return code

    def array(self, adapter: ArrayAdapter, array: Any, path: str) -> Encoded:
        if adapter.holds_objects(array):
            return self.object_array(array, path)
        try:
            flags = adapter.flags(array)
            dtype = adapter.dtype(array)
            host = adapter.host(array)
        except (UnsupportedState, RuntimeError, TypeError) as error:
            raise self.refuse(path, str(error)) from error
        code = _dtype_codes.get(dtype) or self.dtype(dtype, path)
        contiguous = host is not None and host.flags.c_contiguous
        data = host if contiguous else _in_stored_order(adapter, array, host, flags)
        node = ["array", len(self.blobs), code, [*adapter.shape(array)], flags]
        self.blobs.append(tuple.__new__(Blob, (encodable(path), data, None)))
        self.met[id(array)] = node, array
        self.may_have_views = True
        if self.playing:
            for name in adapter.training_flags:
                flags.pop(name, None)
        elif (grad := adapter.grad(array)) is not None:
            flags["grad"] = self.node(grad, join(path, "~grad"))
        return node

    def object_array(self, array: np.ndarray, path: str) -> Encoded:
        nodes: list[Encoded] = []
        node = ["objects", list(array.shape), nodes]
        self.met[id(array)] = node, array
        self.add_children(nodes, range(array.size), array.flat, path)
        return node

    def array_nodes(self) -> list[tuple[list[Any], Any]]:
        """Return (node, array) for each array."""
        return [(node, value) for node, value in self.met.values() if has_tag(node, "array")]

    def note_views(self) -> None:
        """Record which arrays share memory, and how, so that a restore can tell views from mere aliases."""
        items: list[Any] = [(adapter_for(type(array)), array, (node, array)) for node, array in self.array_nodes()]
        for group in overlaps(items):
            members = [(span, _met_array(node, array)) for span, (node, array) in group]
            first_blob = min(met.blob for _, met in members)
            lowest = min(span.low for span, _ in members)
            for span, met in members:
                met.flags["view"] = [first_blob, span.address - lowest, span.strides]

    def note_rings(self) -> None:
        for value, added in self.rings:
            for array in rings.leaves(value):
                self.mark_ring(array, partial(int, added))
        for array, hint, obj in rings.marked(self.met_object):
            self.mark_ring(array, partial(hint.added, obj))

    def met_object(self, key: int) -> object:
        _, value = self.met.get(key, (None, None))
        return value

    def mark_ring(self, array: Any, added: Callable[[], int]) -> None:
        met = self.find_array(array)
        if met is None or not len(array):
            return
        path, data, _ = self.blobs[met.blob]
        if axes := met.flags.pop("axes", None):  # rows must be contiguous in the blob
            if isinstance(data, Window):
                data = Window(met.array, data.adapter)
            else:
                data = Window(data.transpose(np.argsort(axes)))
        self.blobs[met.blob] = Blob(path, data, (len(array), added()))

    def find_array(self, array: Any) -> _Met | None:
        if id(array) in self.met:
            node, _ = self.met[id(array)]
            return _met_array(node, array) if has_tag(node, "array") else None
        if span := _span(array):  # a state_dict may give another view of the same memory
            for node, other in self.array_nodes():
                if other.shape == array.shape and _span(other) == span:
                    return _met_array(node, other)
        return None


def _met_array(node: list[Any], array: object) -> _Met:
    _tag, blob, _dtype, _shape, flags = node
    return _Met(array, blob, flags)


_BY_TAG: dict[str, Handler] = {
    **dict.fromkeys(SEQUENCES, _Capture.sequence),
    **dict.fromkeys(MAPS, _Capture.mapping),
    "": _Capture.scalar,
    "scalar": _Capture.numpy_scalar,
    "enum": _Capture.enum_member,
    "namedtuple": _Capture.namedtuple,
}


def _handler(cls: type) -> Handler:
    """Choose the method for a class's instances, and remember it."""
    tag = data_tag(cls)
    if tag == "value":
        handler = _with(_Capture.value, value_kind(cls))
    elif tag is not None:
        handler = _BY_TAG[tag]
    elif hasattr(cls, "__rlstash_reference__"):
        handler = _Capture.reference
    elif isinstance(adapter := adapter_for(cls), Code):
        handler = _Capture.code
    elif isinstance(adapter, ArrayAdapter):
        handler = _with(_Capture.array, adapter)
    else:
        handler = _with(_Capture.live_object, adapter)
    handlers[cls] = handler
    return handler


def _with(method: Callable[[_Capture, Any, Any, str], Encoded], first: object) -> Handler:
    return lambda walk, value, path: method(walk, first, value, path)


def _in_stored_order(adapter: ArrayAdapter, array: Any, host: np.ndarray | None, flags: Flags) -> np.ndarray | Window:
    """Return the blob's data for an array that is on a device or not C-contiguous. Its order goes into `flags`."""
    span = adapter.span(array) if host is None else NUMPY.span(host)
    axes = dense_axes(span, adapter.shape(array), adapter.dtype(array).itemsize) if span else None
    if axes and axes != sorted(axes):
        flags["axes"] = axes
    if host is None:
        if "axes" in flags:
            array = adapter.transposed(array, flags["axes"])
        return Window(array, adapter)
    if axes:
        return host.transpose(axes)
    return host.copy() if host.nbytes <= memory.SMALL else Window(host)


def _span(array: object) -> Span | None:
    adapter = adapter_for(type(array))
    return adapter.span(array) if isinstance(adapter, ArrayAdapter) else None


def _need_no_nodes(items: list[Any]) -> bool:
    """Say whether the items can be stored as they are, judged without a Python loop."""
    types = set(map(type, items))
    if types == _TEXT:
        return "".join(items).isascii()
    return types <= _AS_IS or (types == {int} and min(items) >= _LOW and max(items) < _HIGH)


def _factory_name(factory: Any) -> str | None:
    if not factory:
        return None
    return factory.__name__ if factory in FACTORIES.values() else "code"


def _label(key: object) -> object:
    if type(key) is int and key.bit_length() > _LONGEST_DECIMAL:
        return hex(key)  # Python refuses to print huge integers in decimal
    return key if data_tag(type(key)) is not None else f"<{type(key).__name__}>"


def _how_to_skip(adapter: Adapter, holder: object, holder_path: str, path: str) -> str:
    """Return the advice to leave out the attribute of `holder` that `path` leads into."""
    if path == holder_path or not adapter.suggests_skip:
        return ""
    within = path[len(holder_path) :].lstrip("/").removeprefix("~/")
    owner, name = _owner(holder, within.partition("/")[0])
    return f". If it holds no state, leave it out: rlstash.register({type(owner).__name__}, skip=[{name!r}])"


def _owner(obj: object, name: str) -> tuple[object, str]:
    """Return the object that holds the attribute, and its name there, where a dotted name leads into a submodule."""
    *parents, last = name.split(".")
    for parent in parents:
        if not hasattr(obj, parent):
            return obj, name
        obj = getattr(obj, parent)
    return obj, last


def _warn_if_lost(item: object, tag: str, path: str) -> None:
    """Records pile up as a run goes, so a fresh target will lack them: say so now, and not at the resume."""
    cls = type(item)
    if adapter_for(cls).rebuilds or is_registered(cls):
        return
    if tag != "list" or dataclasses.is_dataclass(cls):
        warn(
            f"{show(path)} holds {cls.__name__} instances. They are saved, but a resume can rebuild those that a "
            f"fresh state lacks only with your permission: call rlstash.register({cls.__name__}).",
            InexactWarning,
        )
