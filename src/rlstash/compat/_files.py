"""How the drop-ins write and read their pickles."""

import io
import logging
import os
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import numpy as np

from rlstash.errors import StorageError
from rlstash.foreign.files import File, stored_file
from rlstash.foreign.limits import reading
from rlstash.foreign.opcodes import Call
from rlstash.foreign.unpickle import Unpickler, state_parts
from rlstash.foreign.values import Lazy, owned
from rlstash.storage import Folder, Storage
from rlstash.storage.folder import sync_file, sync_folder
from rlstash.tree.nodes import imported_class
from rlstash.tree.registry import _registered

log = logging.getLogger("rlstash")
_FRAMEWORKS = ("dopamine.", "flax.", "optax.", "tensor2tensor.", "trax.")
_RECORDS = ("FrozenDict", "History")  # with named tuples, the frameworks' classes that only hold data


def write(storage: Storage, name: str, dump: Callable[[IO[bytes]], object]) -> None:
    """Write a file that appears whole, replaces any old one, and is durable on return."""
    if not isinstance(storage, Folder):
        dump(buffer := io.BytesIO())
        storage.delete(name)
        storage.create(name, [buffer.getbuffer()])
        return
    for litter in storage.list():  # of a writer that was killed
        if re.fullmatch(rf"\.{re.escape(name)}\.[0-9a-f]{{12}}\.tmp", litter):
            remove(storage, litter)
    # The leading dot keeps it out of the patterns that Dopamine and Trax look for.
    path, temporary = (os.path.join(storage.url, each) for each in (name, f".{name}.{os.urandom(6).hex()}.tmp"))
    try:
        make_folder(storage.url)
        with open(temporary, "xb") as file:
            dump(file)
            file.flush()
            sync_file(file.fileno())
        os.replace(temporary, path)
        sync_folder(storage.url)
    except OSError as error:
        raise StorageError(
            f"Cannot write {path!r}: {error.strerror or error}. Older checkpoints are intact."
        ) from error
    finally:
        with suppress(OSError):
            os.unlink(temporary)


def make_folder(path: str) -> None:
    if not os.path.isdir(path):
        if (parent := os.path.dirname(path)) != path:
            make_folder(parent)
        os.makedirs(path, exist_ok=True)
        with suppress(PermissionError):  # a parent that may be entered but not read
            sync_folder(parent)


def remove(storage: Storage, name: str) -> None:
    try:
        storage.delete(name, durable=True)
    except StorageError as error:  # training goes on
        log.warning("Unable to remove %s: %s", name, error)


def load(storage: Storage, name: str, trust: bool) -> tuple[Any, list[str]]:
    """Return a pickle's data, and the names of what became placeholders in it."""
    file = stored_file(storage, name)
    if trust:
        with file.opener() as stream:
            try:
                return pickle.load(stream, encoding="latin1"), []
            except (EOFError, pickle.UnpicklingError) as error:
                with reading(file.where):
                    raise EOFError(f"its pickle is not whole ({error})") from error
    reader = _Rebuilder(file)
    return reader.load_file(), sorted(reader.unknown)


class _Rebuilder(Unpickler):
    """The inert unpickler, which also makes instances of the classes that the user has registered."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        known = list(_registered)
        for cls in known:  # grows as it goes
            known += type.__subclasses__(cls)
        self.classes: dict[str, Any] = {f"{cls.__module__}.{cls.__qualname__}": cls for cls in known}

    def permitted(self, name: str) -> Any:
        if name not in self.classes and name.startswith(_FRAMEWORKS):
            cls = imported_class(":".join(name.rsplit(".", 1)))
            if cls and (cls.__name__ in _RECORDS or (issubclass(cls, tuple) and hasattr(cls, "_fields"))):
                return cls
        return self.classes.get(name)

    def named(self, name: str) -> Any:
        return self.permitted(name) or super().named(name)

    def instance(self, name: str, made: Call, node: Call) -> Any:
        if cls := self.permitted(name):
            return self.rebuild(cls, made, node)
        value = super().instance(name, made, node)
        if isinstance(value, Lazy) and name.startswith("torch._"):
            return self.tensor(owned(value))
        return value.copy("K") if isinstance(value, np.ndarray) else value  # it was a view of the pickle's bytes

    def tensor(self, array: np.ndarray) -> Any:
        if (torch := sys.modules.get("torch")) is None:
            self.unknown.add("torch.Tensor")
            return array
        if array.dtype.type.__module__ != "numpy":  # such as bfloat16, which torch takes only as integers
            return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
        return torch.from_numpy(array)

    def rebuild(self, cls: Any, made: Call, node: Call) -> Any:
        args, kwargs = self.args(made), self.build(made.kwargs) or {}
        result = self.keep(node, cls.__new__(cls, *args, **kwargs) if made.bare else cls(*args))
        for item in made.items:
            result.append(self.build(item))
        self.fill(result, made.pairs)
        state = self.build(made.state)
        if state is not None and hasattr(cls, "__setstate__"):
            result.__setstate__(state)
        elif state is not None:
            fields, slots = (*state_parts(state), None)[:2]
            if fields:
                vars(result).update(fields)
            for name, value in (slots or {}).items():
                object.__setattr__(result, name, value)
        return result
