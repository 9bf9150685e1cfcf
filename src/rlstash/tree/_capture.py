"""From live objects to a structure and blobs. This runs while training waits, so the common cases are inlined."""

import dataclasses
from collections.abc import Callable
from functools import partial
from types import NoneType
from typing import Any

import numpy as np

from rlstash.errors import InexactWarning, UnsupportedState, warn
from rlstash.tree import memory, rings
from rlstash.tree.adapter import HINT, Adapter, Code, Value
from rlstash.tree.generators import GlobalRandom, global_rng, pack_globals, read_globals
from rlstash.tree.memory import NUMPY, Arrays, Window
from rlstash.tree.nodes import (
    FACTORIES,
    MAPS,
    MAX_DEPTH,
    QUEUES,
    SCALARS,
    SEQUENCES,
    SPACES,
    VERSION,
    Blob,
    Snapshot,
    class_name,
    encode_dtype,
    join,
    show,
)
from rlstash.tree.registry import adapter_for, data_tag, handlers, is_registered
from rlstash.tree.values import VALUES, value_kind

INLINE_BYTES = 16 << 10
_LOW, _HIGH = -(1 << 63), 1 << 64
_AS_IS = frozenset({NoneType, bool, float})
_TEXT = frozenset({str})
_dtype_codes: dict[np.dtype[Any], str] = {}


def capture(state: Any, *, playing: bool = False) -> Snapshot:
    """The structure of `state`, and its arrays, uncopied. `playing` leaves out gradients and modules' modes."""
    walk = _Capture(playing)
    try:
        root = walk.node(state, "")
    except RecursionError:
        raise UnsupportedState("the state is too deep for this call stack: flatten it into lists") from None
    if walk.has_views:
        walk.note_views()
    walk.note_rings()
    shared = []
    for index, node in walk.shared.values():
        shared.append(node[:])
        node[:] = "shared", index
    return Snapshot({"version": VERSION, "root": root, "shared": shared}, walk.blobs)


def capture_global_rng() -> Snapshot:
    """Like `capture(global_rng())`, but in the usual case it only copies, and a function gives the structure later."""
    python, numpy, torch = read_globals()
    if numpy["bit_generator"] != "MT19937":
        structure, blobs = capture(global_rng())
        return Snapshot(structure, [Blob(f"(global rng)/{blob.path}", blob.data) for blob in blobs])

    def later() -> dict[str, Any]:
        info = {"kind": GlobalRandom.kind, "class": class_name(type(global_rng()))}
        root = ["object", info, _of_scalars(pack_globals(python, numpy, torch)), None]
        return {"version": VERSION, "root": root, "shared": []}

    return Snapshot(later, [])


def _of_scalars(state: Any) -> Any:
    if type(state) is dict:
        return ["dict", None, [*map(_of_scalars, state.values())], [*state]]
    return ["list", None, state] if type(state) is list else state


class _Capture:
    def __init__(self, playing: bool) -> None:
        self.playing = playing
        self.blobs: list[Blob] = []
        self.met: dict[int, tuple[list[Any], Any]] = {}  # holds each object, so that its id is not used again
        self.shared: dict[int, tuple[int, list[Any]]] = {}
        self.rings: list[tuple[Any, int]] = []
        self.has_views = False
        self.depth = 0
        self.holder: tuple[Any, str] | None = None  # the nearest live object above, and its path

    def node(self, value: Any, path: str) -> Any:
        if id(value) in self.met:
            return self.link(value)
        return (handlers.get(type(value)) or _handler(type(value)))(self, value, path)

    def link(self, value: Any) -> Any:
        return ["shared", self.shared.setdefault(id(value), (len(self.shared), self.met[id(value)][0]))[0]]

    def children(self, keys: Any, values: Any, path: str) -> list[Any]:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise UnsupportedState(f"cannot save {path[:80]!r}...: it nests too deep. Keep long chains in a list")
        nodes: list[Any] = []
        met, blobs, ndarray, new = self.met, self.blobs, np.ndarray, tuple.__new__
        prefix = path and path + "/"
        for key, value in zip(keys, values, strict=False):
            cls = type(value)
            if cls in _AS_IS or (cls is int and _LOW <= value < _HIGH) or (cls is str and value.isascii()):
                nodes.append(value)
            elif id(value) in met:
                nodes.append(self.link(value))
            elif cls is ndarray and value.flags.c_contiguous and (code := _dtype_codes.get(value.dtype)):
                node = ["array", len(blobs), code, [*value.shape], {}]
                name = f"{prefix}{key}"
                blobs.append(new(Blob, (name if name.isascii() else _text(name), value, None)))
                met[id(value)] = node, value
                nodes.append(node)
                if value.base is not None:
                    self.has_views = True
            else:
                nodes.append((handlers.get(cls) or _handler(cls))(self, value, f"{prefix}{key}"))
        self.depth -= 1
        return nodes

    def refuse(self, path: str, why: str) -> UnsupportedState:
        if self.holder and path != self.holder[1]:
            obj, above = self.holder
            name = path[len(above) :].lstrip("/").removeprefix("~/").partition("/")[0]
            obj, name = _owner(obj, name)
            why += f". If it holds no state, leave it out: rlstash.register({type(obj).__name__}, skip=[{name!r}])"
        around = [adapter_for(type(obj)) for node, obj in self.met.values() if node[0] == "object" and node[2] is None]
        why += next((each.advice for each in around if hasattr(each, "advice") and "Resumable" not in why), "")
        return UnsupportedState(f"cannot save {show(path)}: {why}")

    def scalar(self, value: Any, path: str) -> Any:
        if type(value) is bytes and len(value) > INLINE_BYTES:
            self.blobs.append(Blob(_text(path), np.frombuffer(value, np.uint8)))
            return ["bytes", len(self.blobs) - 1, len(value)]
        if (type(value) is int and not _LOW <= value < _HIGH) or (type(value) is str and _text(value) != value):
            return self.value(type(value).__name__, value, path)
        return value

    def value(self, kind: str, value: Any, path: str) -> Any:
        node = ["value", kind, self.node(VALUES[kind][0](value), path)]
        if kind in ("bytearray", "array"):
            self.met[id(value)] = node, value
        return node

    def numpy_scalar(self, value: Any, path: str) -> Any:
        return ["scalar", _dtype_codes.get(value.dtype) or self.dtype(value.dtype, path), value.tobytes()]

    def enum(self, value: Any, path: str) -> Any:
        simple = value.value if type(value.value) in SCALARS else None
        return ["enum", class_name(type(value)), value.name, self.scalar(simple, path)]

    def code(self, value: Any, path: str) -> Any:
        return ["code", type(value).__name__]

    def reference(self, value: Any, path: str) -> Any:
        return ["reference", _text(value.__rlstash_reference__())]

    def sequence(self, value: Any, path: str) -> Any:
        tag, limit = type(value).__name__, getattr(value, "maxlen", None)
        if tag in QUEUES:
            with value.mutex:
                limit, items = value.maxsize, list(value.queue)
        else:
            items = list(value)
        node = [tag, limit, items]
        flat = _flat(items)
        if not (flat and tag == "tuple"):
            self.met[id(value)] = node, value
        if not flat:
            node[2] = nodes = self.children(range(len(items)), items, path)
            if type(nodes[-1]) is list and nodes[-1][0] == "object" and tag != "tuple":
                _warn_if_lost(items[-1], tag, path)
        return node

    def mapping(self, value: Any, path: str) -> Any:
        tag = type(value).__name__
        node: list[Any] = [tag, None, None, None]
        self.met[id(value)] = node, value
        if tag in SPACES:
            value = vars(value)
        elif tag == "defaultdict" and (factory := value.default_factory):
            node[1] = factory.__name__ if factory in FACTORIES.values() else "code"
        if HINT in value:
            value = {key: item for key, item in value.items() if key != HINT}
        node[3] = keys = [*value]
        if _flat(keys):
            node[2] = self.children(keys, [*value.values()], path)
        else:
            node[2] = self.children(map(_label, keys), [*value.values()], path)
            node[3] = self.children(map("<key {}>".format, range(len(keys))), keys, path)
        return node

    def namedtuple(self, value: Any, path: str) -> Any:
        node = ["namedtuple", class_name(type(value)), None, list(value._fields)]
        self.met[id(value)] = node, value
        node[2] = self.children(value._fields, tuple.__iter__(value), path)
        return node

    def object(self, adapter: Adapter, obj: Any, path: str) -> Any:
        info = {"kind": adapter.kind, "class": class_name(type(obj))}
        node = ["object", info, None, None]
        if not isinstance(adapter, Value):
            self.met[id(obj)] = node, obj
        try:
            state, extra, more = adapter.get(obj), adapter.extra(obj), adapter.info(obj)
            self.rings += adapter.rings(obj)
        except UnsupportedState as error:
            raise self.refuse(path, str(error)) from error
        except RecursionError:
            raise
        except Exception as error:
            raise self.refuse(path, f"reading this {type(obj).__name__} raised {error!r}") from error
        if state is obj:
            raise self.refuse(path, f"this {type(obj).__name__} gave itself as its state. Return plain data")
        if more is not None:
            info["info"] = more
        above, self.holder = self.holder, None if adapter.kind == "registered" else (obj, path)
        self.depth += 1
        node[2] = (
            self.mapping(state, path) if type(state) is dict and id(state) not in self.met else self.node(state, path)
        )
        if extra and self.playing and adapter.kind == "torch.Module":
            extra = {name: value for name, value in extra.items() if name.rpartition(".")[2] != "training"}
        if extra:
            node[3] = self.mapping(extra, join(path, "~"))
        self.depth -= 1
        self.holder = above
        return node

    def dtype(self, dtype: np.dtype[Any], path: str) -> Any:
        try:
            if dtype.hasobject:
                raise UnsupportedState(f"the dtype {dtype} points to Python objects. Use dtype=object, or plain fields")
            code = encode_dtype(dtype)
        except UnsupportedState as error:
            raise self.refuse(path, str(error)) from None
        if isinstance(code, str):
            _dtype_codes[dtype] = code
        return code

    def array(self, arrays: Arrays, array: Any, path: str) -> Any:
        if arrays.kind == "numpy" and array.dtype.kind == "O":
            node: list[Any] = ["objects", list(array.shape), None]
            self.met[id(array)] = node, array
            node[2] = self.children(range(array.size), array.flat, path)
            return node
        try:
            flags, dtype, data = arrays.flags(array), arrays.dtype(array), arrays.host(array)
        except (UnsupportedState, RuntimeError, TypeError) as error:
            raise self.refuse(path, str(error)) from error
        code, shape = _dtype_codes.get(dtype) or self.dtype(dtype, path), arrays.shape(array)
        if data is None or not data.flags.c_contiguous:
            span = arrays.span(array) if data is None else NUMPY.span(data)
            axes = memory.dense_axes(span, shape, dtype.itemsize) if span else None
            if axes and axes != sorted(axes):
                flags["axes"] = axes
            if data is None:
                data = Window(array.permute(axes) if "axes" in flags else array, arrays)
            elif axes:
                data = data.transpose(axes)
            else:
                data = data.copy() if data.nbytes <= memory.SMALL else Window(data)
        node = ["array", len(self.blobs), code, [*shape], flags]
        self.blobs.append(tuple.__new__(Blob, (_text(path), data, None)))
        self.met[id(array)] = node, array
        self.has_views = True
        if self.playing:
            flags.pop("parameter", None)
            flags.pop("requires_grad", None)
        elif (grad := arrays.grad(array)) is not None:
            flags["grad"] = self.node(grad, join(path, "~grad"))
        return node

    def arrays(self) -> list[tuple[list[Any], Any]]:
        return [entry for entry in self.met.values() if entry[0][0] == "array"]

    def note_views(self) -> None:
        """Record which arrays share memory, and how, so that a restore can tell views from mere aliases."""
        items: Any = [(adapter_for(type(array)), array, node) for node, array in self.arrays()]
        for group in memory.overlaps(items):
            first = min(node[1] for _, node in group)
            for span, node in group:
                node[4]["view"] = [first, span.address - group[0][0].low, span.strides]

    def note_rings(self) -> None:
        for value, added in self.rings:
            for array in rings.leaves(value):
                self.mark(array, partial(int, added))
        for array, hint, obj in rings.marked(lambda key: self.met.get(key, (None, None))[1]):
            self.mark(array, partial(hint.added, obj))

    def mark(self, array: Any, added: Callable[[], int]) -> None:
        entry = self.met.get(id(array))
        if entry is None and (span := _span(array)):  # a state_dict may give another view of the same memory
            same = (entry for entry in self.arrays() if entry[1].shape == array.shape and _span(entry[1]) == span)
            entry = next(same, None)
        if entry is not None and entry[0][0] == "array" and len(array):
            node = entry[0]
            path, data, _ = self.blobs[node[1]]
            if axes := node[4].pop("axes", None):  # rows must be contiguous in the blob
                data = (
                    Window(entry[1], data.arrays) if type(data) is Window else Window(data.transpose(np.argsort(axes)))
                )
            self.blobs[node[1]] = Blob(path, data, (len(array), added()))


def _handler(cls: type) -> Any:
    tag = data_tag(cls)
    handler: Any
    if tag in SEQUENCES or tag in MAPS:
        handler = _Capture.sequence if tag in SEQUENCES else _Capture.mapping
    elif tag == "value":
        handler = _with(_Capture.value, value_kind(cls))
    elif tag is not None:
        handler = getattr(_Capture, {"": "scalar", "scalar": "numpy_scalar"}.get(tag, tag))
    elif hasattr(cls, "__rlstash_reference__"):
        handler = _Capture.reference
    elif isinstance(adapter := adapter_for(cls), Code):
        handler = _Capture.code
    else:
        handler = _with(_Capture.array if isinstance(adapter, Arrays) else _Capture.object, adapter)
    handlers[cls] = handler
    return handler


def _with(method: Any, first: Any) -> Any:
    return lambda walk, value, path: method(walk, first, value, path)


def _span(array: Any) -> memory.Span | None:
    arrays = adapter_for(type(array))
    return arrays.span(array) if isinstance(arrays, Arrays) else None


def _flat(items: list[Any]) -> bool:
    """Whether the items can be stored as they are, judged without a Python loop."""
    kinds = set(map(type, items))
    if kinds == _TEXT:
        return "".join(items).isascii()
    return kinds <= _AS_IS or (kinds == {int} and min(items) >= _LOW and max(items) < _HIGH)


def _text(text: str) -> str:
    """`text` without lone surrogates, which UTF-8 cannot hold."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def _label(key: Any) -> Any:
    if type(key) is int and key.bit_length() > 1024:
        return hex(key)  # Python refuses to print huge integers in decimal
    return key if data_tag(type(key)) is not None else f"<{type(key).__name__}>"


def _owner(obj: Any, name: str) -> tuple[Any, str]:
    """The object that holds the attribute, where a dotted name leads into a submodule."""
    *parents, last = name.split(".")
    for parent in parents:
        if not hasattr(obj, parent):
            return obj, name
        obj = getattr(obj, parent)
    return obj, last


def _warn_if_lost(item: Any, tag: str, path: str) -> None:
    """Records pile up as a run goes, so a fresh target will lack them: say so now, and not at the resume."""
    cls = type(item)
    if not (adapter_for(cls).rebuilds or is_registered(cls)) and (tag != "list" or dataclasses.is_dataclass(cls)):
        warn(
            f"{show(path)} holds {cls.__name__} instances. They are saved, but a resume can rebuild those that a "
            f"fresh state lacks only with your permission: call rlstash.register({cls.__name__}).",
            InexactWarning,
        )
