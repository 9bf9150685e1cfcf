"""Checkpoints that lie inside others as bytes, such as the torch file in d3rlpy's pickle."""

import base64
import pickle
import re
from argparse import Namespace
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from rlstash.errors import UNREADABLE, warn
from rlstash.foreign.files import InputFile
from rlstash.foreign.limits import reading
from rlstash.foreign.result import FileReader, Foreign
from rlstash.foreign.signatures import kind_of
from rlstash.foreign.values import Lazy, Placeholder, attributes_of, holds_arrays, owned
from rlstash.text import quoted

_SHORTEST = 24  # bytes; no format holds an array in fewer
_SURE_KINDS = {"zip", "torch", "npy", "hdf5", "safetensors", "tar"}
_POSSIBLE_KINDS = {"pickle", "msgpack", "gzip", "zlib", "bz2", "xz"}  # any bytes may happen to start as these do
_PACKED_TEXT = re.compile(r"eJ[A-Za-z0-9+/]{30,}={0,2}")  # base64 of zlib, in which RLlib puts an npy file
_PLAIN = {type(None), bool, int, float}


def open_inside(result: Foreign, file: InputFile, read_file: FileReader) -> Foreign:
    """Put its data in the place of each bytes value that is a file with arrays. Any other stays as it is."""
    opener = _Opener(file, read_file)
    result.data = opener.visit(result.data, "")
    if opener.failures:
        first = next(iter(opener.failures.values()))
        warn(f"{file.where} holds files that are left as bytes, at {quoted(opener.failures)}: {first}")
    return result


def _is_blob(value: Any) -> bool:
    """Say whether this is bytes as h5py stores them."""
    if not isinstance(value, Lazy | np.ndarray | np.void):
        return False
    return value.shape == () and value.dtype.type is np.void and not value.dtype.names


class _Opener:
    def __init__(self, file: InputFile, read_file: FileReader) -> None:
        self.file = file
        self.read_file = read_file
        self.failures: dict[str, Exception] = {}  # by path
        self.seen: dict[int, tuple[Any, Any]] = {}  # by id: a value (which keeps its id taken), and what replaces it

    def visit(self, value: Any, path: str) -> Any:
        if id(value) not in self.seen:
            self.seen[id(value)] = value, value  # its contents may refer back to it
            self.seen[id(value)] = value, self._replacement(value, path)
        return self.seen[id(value)][1]

    def _replacement(self, value: Any, path: str) -> Any:
        if isinstance(value, bytes | bytearray):
            return self._opened(value, path, lambda: bytes(value))
        if _is_blob(value):
            return self._opened(value, path, lambda: owned(value).tobytes())
        if isinstance(value, str) and _PACKED_TEXT.fullmatch(value) and len(value) % 4 == 0:
            return self._opened(value, path, lambda: base64.b64decode(value))
        if type(value) is tuple:
            items = list(value)
            return tuple(items) if self._replace_in(items, path) else value
        if isinstance(value, Placeholder):
            self._replace_in(attributes_of(value), path)
        if isinstance(value, dict | list | deque):
            self._replace_in(value, path)
        elif isinstance(value, Namespace | SimpleNamespace):
            self._replace_in(vars(value), path)
        elif isinstance(value, np.ndarray) and value.dtype == object:
            self._replace_in(value.flat, path)
        return value

    def _replace_in(self, container: Any, path: str) -> bool:
        """Say whether anything was replaced."""
        changes = {}
        for key, item in container.items() if isinstance(container, dict) else enumerate(container):
            if type(item) in _PLAIN:
                continue
            new = self.visit(item, f"{path}/{key!s:.100}")
            if new is not item:
                changes[key] = new
        for key, new in changes.items():
            container[key] = new
        return bool(changes)

    def _opened(self, value: Any, path: str, content: Callable[[], bytes]) -> Any:
        raw = content()
        if len(raw) < _SHORTEST:
            return value
        kind = kind_of(raw)
        is_whole_pickle = kind == "pickle" and raw.startswith(pickle.PROTO) and raw.endswith(pickle.STOP)
        is_sure = kind in _SURE_KINDS or is_whole_pickle
        if not is_sure and kind not in _POSSIBLE_KINDS:
            return value
        if kind == "pickle" and not raw.startswith(pickle.PROTO) and not raw.endswith(pickle.STOP):
            return value
        where = f"{self.file.where}{path}"
        depth = self.file.budget.depth
        try:
            with reading(where):
                data = self.read_file(replace(self.file.holding(raw), where=where)).data
        except UNREADABLE as error:
            self.file.budget.depth = depth
            if is_sure:
                self.failures[path.lstrip("/")] = error
            return value
        return data if holds_arrays(data) else value
