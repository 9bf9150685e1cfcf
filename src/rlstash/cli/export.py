"""`export`: a checkpoint's arrays as one flat file."""

import os
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from rlstash import tree
from rlstash.cli import output
from rlstash.errors import StateMismatch, StorageError, UnsupportedState, warn
from rlstash.readers import Reader
from rlstash.storage import Folder, locate_file

Arrays = dict[str, np.ndarray]

_SUFFIXES = {".safetensors": "safetensors", ".npz": "npz", ".pt": "torch", ".pth": "torch"}
_TENSORS = {"bool", "float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2", "complex64"}
_TENSORS |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


def format_of(file: str) -> str | None:
    return _SUFFIXES.get(Path(file).suffix.lower())


def export(checkpoint: Reader, part: str | None, file: str, format: str) -> None:
    if os.path.realpath(os.path.expanduser(file)) == os.path.realpath(checkpoint.where):
        raise ValueError(f"{file!r} is the source itself. Export to another file.")
    with output.progress("Exporting"), replacing(file) as path:
        arrays = tree.arrays(checkpoint.load(part))
        if not arrays:
            raise StateMismatch(f"{checkpoint.where} holds no arrays there. `rlstash show` lists what it holds.")
        alone = (part or "array").strip("/").rpartition("/")[2]
        arrays = _fitting({name or alone: array for name, array in arrays.items()}, format)
        {"safetensors": _safetensors, "npz": _npz, "torch": _torch}[format](arrays, path)
        size = path.stat().st_size
    output.say(f"Wrote {output.count(len(arrays), 'array')} to {file}, {output.size(size)}.")


@contextmanager
def replacing(file: str) -> Iterator[Path]:
    """Yield a path to write, which then takes the place of `file`, whole or not at all."""
    storage, name = locate_file(file)
    if not isinstance(storage, Folder):
        if not name or storage.exists(name):  # a bucket's files never change
            raise StorageError(
                f"Cannot write {file!r}: it exists, and nothing in a bucket is replaced. Give a new name."
            )
        with tempfile.TemporaryDirectory() as folder:
            yield (staged := Path(folder, "staged"))
            storage.create(name, [np.memmap(staged, mode="r").data])
        return
    final = Path(os.path.realpath(os.path.join(storage.url, name)))
    if (final.exists() and not final.is_file()) or not final.parent.is_dir():
        raise StorageError(f"Cannot write {file!r}: give the name of an ordinary file in a folder that exists.")
    temporary = final.with_name(f".rlstash-{os.urandom(6).hex()}.tmp")
    try:
        temporary.touch()
        mode = (final if final.exists() else temporary).stat().st_mode
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.chmod(mode)  # safetensors makes its files private
        temporary.replace(final)
    except OSError as error:
        raise StorageError(f"Cannot write {file!r}: {error.strerror or error}.") from error
    finally:
        temporary.unlink(missing_ok=True)


def _fitting(arrays: Arrays, format: str) -> Arrays:
    """Leave out, with a warning, what the format has no dtype for, such as a string that lies beside the weights."""
    known = _TENSORS | {"complex128"} if format == "torch" else _TENSORS
    fits = {n: a for n, a in arrays.items() if (not a.dtype.hasobject if format == "npz" else a.dtype.name in known)}
    if others := [f"{name!r} ({array.dtype})" for name, array in arrays.items() if name not in fits]:
        message = f"The {format} format cannot hold {', '.join(others[:10])}{', ...' * (len(others) > 10)}."
        if not fits:
            raise UnsupportedState(f"{message} Choose another --part or format.")
        warn(f"{message} Left out: {output.count(len(others), 'array')}.")
    for name in fits if format != "torch" else ():
        if name == "__metadata__" or "\0" in name or name.encode(errors="replace").decode() != name:
            raise UnsupportedState(f"The {format} format cannot hold the name {name!r}. Export to a torch file.")
    if format == "npz":
        return fits
    return {
        name: np.require(a, None if a.dtype.isnative else a.dtype.newbyteorder("="), "C") for name, a in fits.items()
    }


def _safetensors(arrays: Arrays, path: Path) -> None:
    from safetensors.numpy import save_file

    save_file(arrays, path)


def _npz(arrays: Arrays, path: Path) -> None:
    """`np.savez` would take an array named "file" for its own argument."""
    if foreign := {name for name, array in arrays.items() if array.dtype.isbuiltin == 2}:
        kinds = ", ".join(sorted({arrays[name].dtype.name for name in foreign}))
        warn(f"npz has no {kinds}, so those arrays are widened to float32, which is exact.")
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(np.float32) if name in foreign else array, allow_pickle=False)


def _torch(arrays: Arrays, path: Path) -> None:
    try:
        import torch
    except ImportError:
        raise ImportError("Writing a torch file needs torch. Install it, or export to .safetensors.") from None
    from rlstash.tree.adapters.torch import _tensor

    with path.open("wb") as stream:
        torch.save({name: _tensor(array) for name, array in arrays.items()}, stream)
