"""The zarr arrays in one of Orbax's folders, plain or in an OCDBT store, read through tensorstore.

No spec is ever taken from a file. tensorstore gets the folder itself if that is on disk, where it refuses a path with
`..` in it, and else a copy in memory. So it has no driver with which to reach the network.
"""

import json
import math
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from rlstash.errors import CorruptCheckpoint, StorageError, import_extra
from rlstash.foreign import named_files, numbered
from rlstash.foreign.folders import InputFolder
from rlstash.foreign.values import Lazy, checked_shape, named_dtype

MANIFEST = "manifest.ocdbt"
_DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3"}  # by the file that describes an array
_ZSTD_WEIGHT = 10  # zstd shrinks the zeros of an unfilled replay buffer far more than deflate does
_CACHE_BYTES = 1 << 20  # for OCDBT's index

_T = TypeVar("_T")
_first_user: int | None = None  # the process in which tensorstore has started its threads


class ZarrArrays:
    """`has_every_chunk` says that the writer stored even the chunks that are all zeros."""

    def __init__(self, folder: InputFolder, has_every_chunk: bool) -> None:
        self._ts = import_extra("tensorstore", "orbax")
        _check_process(folder)
        self._folder = folder
        self._has_every_chunk = has_every_chunk
        self._is_ocdbt = MANIFEST in folder
        paths = list(named_files.paths_under(folder))
        self._budget = named_files.shared_budget(folder, paths, _ZSTD_WEIGHT)
        self._context = self._ts.Context({"cache_pool#index": {"total_bytes_limit": _CACHE_BYTES}})
        self._identity = self._identify()
        self._lock = threading.Lock()
        if folder.on_disk:
            self._base = {"driver": "file", "path": f"{folder.where}/"}
            self._uncopied = set()
        else:
            self._base = {"driver": "memory", "path": "copy/"}
            self._uncopied = set(paths)
        self._files = self._ts.KvStore.open(self._base, context=self._context).result()
        self._copy(lambda path: path == MANIFEST or (self._is_ocdbt and path.startswith("d/")))  # the index

    def array(self, name: str) -> Lazy:
        """Return the array of that name, having read only its description."""
        named_files.checked_parts(name)
        driver, description = self._describe(name)
        shape = checked_shape(description["shape"])
        if driver == "zarr":
            chunk = description["chunks"]
            is_complete = self._has_every_chunk or description["fill_value"] is None
        else:
            chunk = description["chunk_grid"]["configuration"]["chunk_shape"]
            is_complete = self._has_every_chunk
        # Left to itself, tensorstore gives zeros for a chunk that is lost.
        spec = {"driver": driver, "kvstore": self._store(f"{name}/"), "fill_missing_data_reads": not is_complete}

        def opened() -> Any:
            return self._ts.open(spec, read=True, open=True, context=self._context).result()

        dtype = named_dtype(self._attempt(name, opened).dtype.name)
        chunk = checked_shape(chunk)
        counts = [-(-size // step) for size, step in zip(shape, chunk, strict=True)]
        self._budget.count(math.prod(counts))
        self._budget.spend(math.prod(counts) * math.prod(chunk) * dtype.itemsize)

        def read() -> np.ndarray:
            _check_process(self._folder)
            self._copy(lambda path: path.startswith(f"{name}/"))
            try:
                array = self._attempt(name, lambda: opened().read().result())
            finally:
                self._check_unchanged()
            return np.asarray(array).view(dtype)

        return Lazy(dtype, shape, read)

    def _describe(self, name: str) -> tuple[str, Any]:
        def read(key: str) -> Any:
            store = self._ts.KvStore.open(self._store(""), context=self._context).result()
            return store.read(key).result()

        for file, driver in _DRIVERS.items():
            key = f"{name}/{file}"
            self._copy(key.__eq__)
            found = self._attempt(name, read, key)
            if found.state == "value":
                return driver, json.loads(found.value)
        has_lost_manifest = not self._is_ocdbt and any(each.startswith("ocdbt.") for each in self._folder.names)
        raise self._folder.incomplete(MANIFEST if has_lost_manifest else name)

    def _store(self, path: str) -> dict[str, Any]:
        if self._is_ocdbt:
            return {"driver": "ocdbt", "base": self._base, "path": path, "cache_pool": "cache_pool#index"}
        return self._base | {"path": self._base["path"] + path}

    def _attempt(self, name: str, action: Callable[..., _T], *args: Any) -> _T:
        """Only tensorstore knows which of OCDBT's files a value lies in, so all are copied once it misses one."""
        may_lack_files = self._is_ocdbt and bool(self._uncopied)
        try:
            return action(*args)
        except ValueError as error:
            cause = str(error).partition(" [")[0]  # its spec and its source lines follow
        if may_lack_files:
            self._copy(lambda path: True)
            return self._attempt(name, action, *args)
        if cause.startswith(("PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "UNAVAILABLE")):
            raise StorageError(f"Cannot read {self._folder.where}: {cause}. Check its file system, then try again.")
        raise ValueError(f"{name!r} cannot be read ({cause})")

    def _copy(self, is_wanted: Callable[[str], bool]) -> None:
        with self._lock:
            for path in list(filter(is_wanted, self._uncopied)):
                self._files.write(path, self._folder.getter(self._folder.path + path).read()).result()
                self._uncopied.remove(path)

    def _identify(self) -> tuple[int, int] | None:
        """Orbax overwrites a checkpoint by putting a new folder in its place."""
        marks = [name for name in (numbered.ORBAX_TREE, "checkpoint") if name in self._folder]
        if not self._folder.on_disk or not marks:
            return None
        found = os.stat(f"{self._folder.where}/{marks[0]}")
        return found.st_ino, found.st_mtime_ns

    def _check_unchanged(self) -> None:
        if self._identify() != self._identity:
            raise CorruptCheckpoint(
                f"{self._folder.where} has changed since it was opened. Open it again once it is written."
            )


def _check_process(folder: InputFolder) -> None:
    """tensorstore aborts a forked process that uses it after its parent has."""
    global _first_user
    if _first_user is None:
        _first_user = os.getpid()
    if _first_user != os.getpid():
        raise StorageError(
            f"Cannot read {folder.where} in this process: tensorstore does not work after a fork from a process that "
            'has used it. Load the arrays before the fork, or start processes with the "spawn" method.'
        )
