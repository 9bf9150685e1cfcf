"""The files that `rlstash export` or `rlstash report` writes, in a folder or a bucket."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import numpy as np

from rlstash.errors import StorageError
from rlstash.storage import Folder, Storage, atomic, locate, locate_file


def output_file(file: str) -> AbstractContextManager[Path]:
    """Give a local path to write, which then takes the place of `file`, whole or not at all."""
    storage, name = locate_file(file)
    if isinstance(storage, Folder):
        return _in_folder(storage, name, file)
    return _in_bucket(storage, name, file)


@contextmanager
def output_folder(folder: str) -> Iterator[Callable[[str], AbstractContextManager[Path]]]:
    """Give an `output_file` for new names in a folder. If the block fails, those files go again, newest first."""
    storage = locate(folder)
    is_new = isinstance(storage, Folder) and not os.path.exists(storage.url)
    storage.prepare()
    written = []

    @contextmanager
    def new_file(name: str) -> Iterator[Path]:
        with output_file(f"{folder.rstrip('/')}/{name}") as path:
            yield path
        written.append(name)

    try:
        yield new_file
    except BaseException:
        with suppress(OSError, StorageError):  # the first error is the one to report
            for name in reversed(written):
                storage.delete(name)
            if is_new:
                os.rmdir(storage.url)
        raise


@contextmanager
def _in_folder(folder: Folder, name: str, file: str) -> Iterator[Path]:
    path = Path(os.path.realpath(os.path.join(folder.url, name)))
    if (path.exists() and not path.is_file()) or not path.parent.is_dir():
        raise StorageError(f"Cannot write {file!r}: give the name of an ordinary file in a folder that exists.")
    try:
        with atomic.replacing(str(path)) as temporary:
            yield Path(temporary)
    except OSError as error:
        raise StorageError(f"Cannot write {file!r}: {error.strerror or error}.") from error


@contextmanager
def _in_bucket(storage: Storage, name: str, file: str) -> Iterator[Path]:
    if not name or storage.exists(name):  # a bucket's files never change
        raise StorageError(f"Cannot write {file!r}: it exists, and nothing in a bucket is replaced. Give a new name.")
    with tempfile.TemporaryDirectory() as folder:
        staged = Path(folder, "staged")
        yield staged
        storage.create(name, [np.memmap(staged, mode="r").data] if staged.stat().st_size else [])
