"""The encoding of a tree, which docs/format-tree.md specifies.

A stored node is a scalar, or a list that starts with a tag. Only the captures and `records/` write these
lists. Everything else reads them through `Structure.read`, which checks a list and gives it named fields.
"""

import contextlib
import gc
import sys
import traceback
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from queue import LifoQueue, PriorityQueue, Queue
from types import ModuleType, NoneType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import msgspec
import numpy as np

from rlstash.errors import CorruptCheckpoint, Error, StateMismatch, UnsupportedFormat, UnsupportedState
from rlstash.tree.dtypes import DTypeCode, raw_dtype
from rlstash.tree.records.cells import CellMaker
from rlstash.tree.records.reader import ColumnReader
from rlstash.tree.records.streams import Fill as Fill

if TYPE_CHECKING:
    from rlstash.tree.shards.finding import OfRank
    from rlstash.tree.shards.reading import Shards

VERSION = 2  # the newest. A structure is written with the lowest that it needs.
# Deeper levels are walked in a later turn: a level takes up to three Python frames, and the default limit is 1,000.
MAX_DEPTH = 200
_LONGEST_PATH = 400
FIRST_VIRTUAL_BLOB = 1 << 61  # see shards/reading.py
_JOINED = "joined"  # a key that `joined` adds to a structure, and that is never stored

# The plain containers, by their tags.
QUEUES: dict[str, type] = {cls.__name__: cls for cls in (Queue, LifoQueue, PriorityQueue)}
SEQUENCES: dict[str, type] = {cls.__name__: cls for cls in (list, tuple, set, frozenset, deque)} | QUEUES
NAMESPACES: dict[str, type] = {cls.__name__: cls for cls in (SimpleNamespace, Namespace)}
MAPS: dict[str, type] = {cls.__name__: cls for cls in (dict, OrderedDict, Counter, defaultdict)} | NAMESPACES
FACTORIES = {cls.__name__: cls for cls in (int, float, bool, str, list, set, dict, deque, Counter)}  # of a defaultdict
_OWN_WORK = {"rlstash", "numpy", "ml_dtypes", "msgspec", *sys.stdlib_module_names}  # the packages that decoding runs
SCALARS = frozenset({NoneType, bool, int, float, str, bytes})

Scalar: TypeAlias = bool | int | float | str | bytes | None
Flags: TypeAlias = dict[str, Any]  # of an array

if TYPE_CHECKING:
    Encoded: TypeAlias = object  # a node that has yet to go through `Structure.read`
else:
    Encoded = Any  # which msgspec hands on without a look


class Blob(NamedTuple):
    path: str
    data: Any  # a live C-contiguous array, or a window onto one that is not
    ring: tuple[int, int | None] | None = None  # rows, and rows ever added if that is known
    twin: int | None = 0  # the lowest rank of the job that may have the same bytes at this path; None if no other has


class Snapshot(NamedTuple):
    structure: Any
    blobs: list[Blob]


class Node(msgspec.Struct, array_like=True, forbid_unknown_fields=True, eq=False):
    """The fields are in their stored order. Nodes compare by identity: one node stands for one object."""

    tag: str


class SequenceNode(Node):
    limit: int | None  # `maxlen` or `maxsize`
    items: list[Encoded]


class NamedTupleNode(Node):
    class_name: str
    items: list[Encoded]
    fields: list[str]


class ObjectArrayNode(Node):
    shape: tuple[int, ...]
    items: list[Encoded]


class MapNode(Node):
    factory: str | None  # of a defaultdict: one of `FACTORIES`, or "code"
    values: list[Encoded]
    keys: list[Encoded]
    attributes: Encoded = None  # of an OrderedDict or a Counter

    @classmethod
    def of(cls, entries: dict[str, Encoded]) -> "MapNode":
        return cls("dict", None, list(entries.values()), list(entries))


class ArrayNode(Node):
    blob: int
    dtype: DTypeCode
    shape: tuple[int, ...]
    flags: Flags


class ShardedNode(Node):
    """The boxes of an array that one rank held. `Structure.read` gives an `ArrayNode` of the whole."""

    dtype: DTypeCode
    shape: tuple[int, ...]
    flags: Flags
    group: str  # see `Sharded`
    boxes: list[tuple[tuple[int, ...], tuple[int, ...], int]]  # each one's start, shape and blob


class ElsewhereNode(Node):
    """A part of an object's state that another rank held. See `Structure.fetch`."""

    rank: int  # in the whole job
    path: str  # of the object
    part: str


class NumpyScalarNode(Node):
    dtype: DTypeCode
    data: bytes

    def value(self) -> Any:
        dtype = raw_dtype(self.dtype)
        if dtype.itemsize:
            return np.frombuffer(self.data, dtype, 1).copy()[0]
        return dtype.type("" if dtype.kind == "U" else b"")


class BytesNode(Node):
    blob: int
    length: int


class ValueNode(Node):
    kind: str  # see values.py
    simpler: Encoded


class EnumNode(Node):
    class_name: str
    member: str | None
    value: Encoded


class ObjectHeader(msgspec.Struct, rename={"class_name": "class"}):
    kind: str  # of its adapter
    class_name: str
    info: Any = None  # what `Adapter.info` gave


class ObjectNode(Node):
    header: ObjectHeader
    state: Encoded
    extra: Encoded
    left_out: Encoded = None


class LeftOutNode(Node):
    """What `Adapter.left_out` gave."""

    changed: Encoded  # a dict of the parts that training changed
    unchanged: dict[str, bytes]  # the digests of the others
    wiring: list[str]  # those of `changed` that point at other parts of the state
    removed: list[str]  # the parts that training deleted


class CodeNode(Node):
    type_name: str
    name: str | None = None  # see functions.py
    owner: Encoded = None  # of a bound method, if that is stored
    carried: bytes | None = None  # the digest of its closure, unless that is as the script made it


class UnsavedNode(Node):
    """Something among an object's left-out parts that cannot be stored."""

    type_name: str
    digest: bytes | None  # see `digests.of_unsavable`


class ReferenceNode(Node):
    location: str


class DroppedNode(Node):
    """Stands where `Keep(drop=)` has cut a part out."""

    part: str


class KeptNode(Node):
    """Stands where the target keeps its own value. It is never stored: `regrouping/` puts it in before a restore."""


class RecordsNode(Node):
    """A container whose children lie in columns. `Structure.read` gives the container, with `Cells` for its lists."""

    container: list[Any]  # its node, with no children
    columns: list[int]  # of its items or values, and of its keys
    span: tuple[int, int] | None = None  # for a container that lies in a column itself


ItemsNode: TypeAlias = SequenceNode | NamedTupleNode | ObjectArrayNode

_CLASSES: dict[str, type[Node]] = {
    **dict.fromkeys(SEQUENCES, SequenceNode),
    **dict.fromkeys(MAPS, MapNode),
    "namedtuple": NamedTupleNode,
    "objects": ObjectArrayNode,
    "array": ArrayNode,
    "sharded": ShardedNode,
    "elsewhere": ElsewhereNode,
    "scalar": NumpyScalarNode,
    "bytes": BytesNode,
    "value": ValueNode,
    "enum": EnumNode,
    "object": ObjectNode,
    "left out": LeftOutNode,
    "code": CodeNode,
    "unsaved": UnsavedNode,
    "reference": ReferenceNode,
    "dropped": DroppedNode,
    "records": RecordsNode,
}


def as_node(stored: list[Any]) -> Node:
    """Check a stored list that is no link, and name its fields."""
    return msgspec.convert(stored, _CLASSES[stored[0]])


class Structure:
    """A stored structure, which is not trusted: use it inside `distrust`.

    Attributes:
        fill: reads its blobs, and the arrays that lie in its columns.
    """

    def __init__(self, stored: Any, fill: Fill) -> None:
        version = stored["version"]
        if version > VERSION:
            raise UnsupportedFormat(f"the state tree has format {version}, newer than {VERSION}: upgrade rlstash")
        self.root: Encoded = stored["root"]
        self.ties = stored.get("ties")  # see ties.py
        self._shared = list(stored["shared"])
        self._shards: Shards | None = stored.get(_JOINED)
        if self._shards is None and has_shards(stored):
            self._shards = _new_shards(stored, fill)
            fill = self._shards.fill
        self.columns = ColumnReader(stored.get("columns", []), fill)
        self.cells = CellMaker(self.columns, self._shared)
        self.fill: Fill = self.columns.streams.fill
        self._nodes: dict[int, Node] = {}  # by the id of the stored list

    def read(self, encoded: Any) -> Node | Scalar:
        """Follow a link, and check the fields' types. The same stored node always gives the same `Node`."""
        if type(encoded) is not list:
            if type(encoded) in SCALARS or isinstance(encoded, Node):
                return encoded  # type: ignore[no-any-return]
            raise ValueError(f"a {type(encoded).__name__} is no node")
        if encoded[0] == "shared":
            _, index = encoded
            if index < 0:
                raise ValueError("bad link")
            encoded = self._shared[index]
            if self._shards is not None and encoded[0] == "sharded" and id(encoded) not in self._nodes:
                self._nodes[id(encoded)] = self._shards.as_array(index)
        node = self._nodes.get(id(encoded))
        if node is None:
            node = self._nodes[id(encoded)] = self.read_anew(encoded)
        return node

    def read_anew(self, encoded: list[Any]) -> Node:
        """Like `read`, for a node that is no link and need not outlive the call."""
        node = as_node(encoded)
        if type(node) is ShardedNode:
            raise ValueError("a sharded array has no name")
        if type(node) is not RecordsNode:
            return node
        container = as_node(node.container)
        children: Any = [self.cells.cells(column, node.span) for column in node.columns]
        if isinstance(container, MapNode):
            container.values, container.keys = children
        elif isinstance(container, SequenceNode | ObjectArrayNode):
            (container.items,) = children
        else:
            raise ValueError(f"a {container.tag} holds no records")
        return container

    @property
    def shards(self) -> "Shards":
        if self._shards is None:  # only the target has any
            self._shards = _new_shards({"shared": []}, self.fill)
        return self._shards

    def is_sharded(self, blob: int) -> bool:
        """Say whether an `ArrayNode` with this blob was stored in pieces."""
        return blob >= FIRST_VIRTUAL_BLOB and self._shards is not None and self._shards.is_sharded(blob)

    def real_blobs(self, blob: int, size: int) -> Sequence[int]:
        """Return this rank's own blobs that hold the bytes of an `ArrayNode` or a `BytesNode`."""
        if self._shards is not None and self._shards.is_virtual(blob):
            return self._shards.own_blobs(blob)
        return self.columns.streams.blobs(blob, size)

    def fetch(self, node: ElsewhereNode) -> Node | None:
        """Return the node that the other rank stored there, if any."""
        return self.shards.fetcher.fetch(node)

    def shared(self, number: int) -> Node:
        node = self.read(["shared", number])
        assert isinstance(node, Node)
        return node

    def read_map(self, encoded: Encoded) -> MapNode:
        node = self.read(encoded)
        if not isinstance(node, MapNode):
            raise ValueError("a dict is missing")
        return node

    def content(self, encoded: Encoded) -> Node | Scalar:
        """Like `read`, but an object gives way to its state, and another rank's part is fetched."""
        for _ in range(MAX_DEPTH):
            node = self.read(encoded)
            if type(node) is ElsewhereNode:
                with contextlib.suppress(StateMismatch):  # only a read of it fails, if no rank saved it
                    node = self.fetch(node) or MapNode.of({})
            if not isinstance(node, ObjectNode):
                return node
            encoded = node.state
        raise ValueError("objects nest too deep")


def has_shards(stored: object) -> bool:
    return isinstance(stored, dict) and ("sharded" in stored or "holders" in stored)


def joined(stored: Any, fill: Fill, rank: int, ranks: int, of_rank: "OfRank") -> tuple[Any, Fill]:
    """Return one rank's structure and reader of blobs, made to find the rest of each sharded array on the others."""
    with distrust():
        shards = _new_shards(stored, fill, rank, ranks, of_rank)
    return stored | {_JOINED: shards}, shards.fill


def _new_shards(*arguments: Any) -> "Shards":
    from rlstash.tree.shards.reading import Shards  # few states need it

    return Shards(*arguments)


def has_tag(encoded: Encoded, tag: str) -> bool:
    """Look at a stored node's own tag, which for a link is "shared"."""
    return type(encoded) is list and encoded[0] == tag


@contextlib.contextmanager
def distrust() -> Iterator[None]:
    """Report whatever a malformed structure causes as damage. A framework's own failure is none."""
    try:
        yield
    except Error:
        raise
    except RecursionError:
        raise UnsupportedState("the tree is too deep for this call stack: raise sys.setrecursionlimit") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, msgspec.ValidationError) as error:
        cause = f"{type(error).__name__}: {error}"
        # For damage, a resume would set every checkpoint aside.
        modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
        if any(module.startswith("rlstash.tree.adapters.") for module in modules):
            raise UnsupportedState(f"rlstash's code for a framework failed on this state ({cause})") from error
        if any(module.partition(".")[0] not in _OWN_WORK for module in modules):
            raise StateMismatch(f"a restored object's own code failed, as its __hash__ may ({cause})") from error
        raise CorruptCheckpoint(f"the state tree is malformed ({cause})") from error


class no_gc:
    """A walk makes many containers and no garbage. Collections would double its time on a long list of transitions."""

    def __enter__(self) -> None:
        self._was_enabled = gc.isenabled()
        gc.disable()

    def __exit__(self, *exception: object) -> None:
        if self._was_enabled:
            gc.enable()


def join(path: str, key: object) -> str:
    return f"{path}/{key}" if path else f"{key}"


def shortened(path: str) -> str:
    """Return a path without its middle if it is very long, as those in a deep graph are."""
    if len(path) <= _LONGEST_PATH:
        return path
    return f"{path[: _LONGEST_PATH // 4]}...{path[-_LONGEST_PATH // 4 :]}"


def show(path: str) -> str:
    return repr(path) if path else "the root"


def class_name(cls: type) -> str:
    """Return the name under which a class is stored."""
    return f"{getattr(cls, '__module__', '')}:{cls.__qualname__}"


def factory_name(factory: Any) -> str | None:
    """Return the name under which a defaultdict's factory is stored."""
    if not factory:
        return None
    return factory.__name__ if factory in FACTORIES.values() else "code"


def short_name(name: str) -> str:
    """Return the `__name__` in a stored class name."""
    qualname = name.rpartition(":")[2]
    return qualname.rpartition(".")[2]


def imported(name: str) -> Any:
    """Return what has this name if its module is imported already. It reads namespaces only, so no code runs."""
    module, _, qualname = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        if issubclass(type(found), type):
            namespace = type.__getattribute__(found, "__dict__")
        elif issubclass(type(found), ModuleType):
            namespace = object.__getattribute__(found, "__dict__")
        else:
            return None
        found = namespace.get(part)
    return found


def imported_class(name: str) -> type | None:
    found: type = imported(name)
    return found if issubclass(type(found), type) else None
