"""The encoding of a tree, which docs/format-tree.md specifies. A node is a scalar, or a list that starts with a tag."""

import contextlib
import functools
import gc
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from queue import LifoQueue, PriorityQueue, Queue
from types import NoneType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from rlstash.errors import CorruptCheckpoint, Error, UnsupportedFormat, UnsupportedState

VERSION = 1
MAX_DEPTH = 200  # a level takes up to three Python frames, and the default limit is 1,000

Fill = Callable[[list[tuple[int, int, np.ndarray]]], None]


class Blob(NamedTuple):
    path: str
    data: Any  # a live C-contiguous array, or a window onto one that is not
    ring: tuple[int, int] | None = None  # rows, and rows ever added


class Snapshot(NamedTuple):
    structure: Any
    blobs: list[Blob]


QUEUES: dict[str, Any] = {cls.__name__: cls for cls in (Queue, LifoQueue, PriorityQueue)}
SEQUENCES: dict[str, Any] = {cls.__name__: cls for cls in (list, tuple, set, frozenset, deque)} | QUEUES
SPACES: dict[str, Any] = {cls.__name__: cls for cls in (SimpleNamespace, Namespace)}
MAPS: dict[str, Any] = {cls.__name__: cls for cls in (dict, OrderedDict, Counter, defaultdict)} | SPACES
FACTORIES = {cls.__name__: cls for cls in (int, float, bool, str, list, set, dict, deque, Counter)}  # of a defaultdict
SCALARS = frozenset({NoneType, bool, int, float, str, bytes})

_FIELDS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(SEQUENCES, ((int, NoneType), list)),
    **dict.fromkeys(MAPS, ((str, NoneType), list, list)),
    "namedtuple": (str, list, list),
    "objects": (list, list),
    "array": (int, (str, dict), list, dict),
    "scalar": ((str, dict), bytes),
    "bytes": (int, int),
    "value": (str, object),
    "enum": (str, (str, NoneType), object),
    "object": (dict, object, object),
    "code": (str,),
    "reference": (str,),
}


class Reader:
    """A stored structure, which is not trusted."""

    def __init__(self, structure: Any) -> None:
        version = structure["version"]
        if version > VERSION:
            raise UnsupportedFormat(f"the state tree has format {version}, newer than {VERSION}: upgrade rlstash")
        self.root, self.shared = structure["root"], structure["shared"]

    def resolve(self, node: Any) -> tuple[str, Any]:
        """The tag ("" for a scalar) and the node, with a link followed and the fields' types checked."""
        if type(node) in SCALARS:
            return "", node
        if node[0] == "shared" and node[1] >= 0:
            node = self.shared[node[1]]
        fields = _FIELDS[node[0]]
        if len(node) != len(fields) + 1 or not all(map(isinstance, node[1:], fields)):
            raise ValueError(f"bad {node[0]} node")
        return node[0], node


@contextlib.contextmanager
def distrust() -> Iterator[None]:
    """Report whatever a malformed structure causes as damage."""
    try:
        yield
    except Error:
        raise
    except RecursionError:
        raise UnsupportedState("the tree is too deep for this call stack: raise sys.setrecursionlimit") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise CorruptCheckpoint(f"the state tree is malformed ({type(error).__name__}: {error})") from error


class no_gc:
    """A walk makes many containers and no garbage. Collections would double its time on a long list of transitions."""

    def __enter__(self) -> None:
        self._enabled = gc.isenabled()
        gc.disable()

    def __exit__(self, *exception: object) -> None:
        if self._enabled:
            gc.enable()


def join(path: str, key: Any) -> str:
    return f"{path}/{key}" if path else f"{key}"


def show(path: str) -> str:
    return repr(path) if path else "the root"


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def short_name(name: str) -> str:
    return name.rpartition(":")[2].rpartition(".")[2]


def imported_class(name: str) -> type | None:
    """The class of this name if its module is imported already. It reads namespaces only, so no code runs."""
    module, _, qualname = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        if not issubclass(type(found), (type, type(sys))):
            return None
        base = type if issubclass(type(found), type) else object
        found = base.__getattribute__(found, "__dict__").get(part)
    return found if issubclass(type(found), type) else None


def encode_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype:
        return {"base": encode_dtype(dtype.base), "shape": list(dtype.shape)}
    if dtype.names is not None and dtype.fields is not None:
        fields = [[name, encode_dtype(dtype.fields[name][0]), *dtype.fields[name][1:]] for name in dtype.names]
        return {"fields": fields, "itemsize": dtype.itemsize, "aligned": dtype.isalignedstruct}
    if dtype.type.__module__ == "ml_dtypes":
        return dtype.name
    if dtype.isbuiltin == 2 or dtype.kind not in "biufcmMSUVO":
        raise UnsupportedState(f"the dtype {dtype} has no stored form. Convert it with astype")
    return dtype.str


def decode_dtype(code: Any) -> np.dtype[Any]:
    if isinstance(code, str):
        return _simple_dtype(code)
    if "base" in code:
        return np.dtype((decode_dtype(code["base"]), tuple(code["shape"])))
    fields = code["fields"]
    spec: Any = {
        "names": [field[0] for field in fields],
        "formats": [decode_dtype(field[1]) for field in fields],
        "offsets": [field[2] for field in fields],
        "titles": [field[3] if len(field) > 3 else None for field in fields],
        "itemsize": code["itemsize"],
        "aligned": code["aligned"],
    }
    dtype: np.dtype[Any] = np.dtype(spec)
    return dtype


@functools.lru_cache(maxsize=256)
def _simple_dtype(code: str) -> np.dtype[Any]:
    if code[0] in "<>|" and code[1] in "biufcmMSUVO" and "," not in code:
        return np.dtype(code)
    import ml_dtypes

    scalar = vars(ml_dtypes)[code]
    if not issubclass(scalar, np.generic):
        raise ValueError(f"bad dtype {code!r}")
    dtype: np.dtype[Any] = np.dtype(scalar)
    return dtype


def raw_dtype(code: Any) -> np.dtype[Any]:
    """A dtype that stored bytes may be read as: never one that holds pointers."""
    dtype = decode_dtype(code)
    if dtype.hasobject or dtype.subdtype:
        raise ValueError(f"bytes cannot be read as {dtype}")
    return dtype
