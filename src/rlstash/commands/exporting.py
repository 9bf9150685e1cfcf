"""What `rlstash export` does: a checkpoint's arrays as one flat file."""

import os
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlstash import tree
from rlstash.commands import safetensors_file
from rlstash.commands.dropped import dropped_paths, warn_of_dropped
from rlstash.commands.output_file import output_file
from rlstash.errors import StateMismatch, UnsupportedState, about, warn
from rlstash.readers import Reader
from rlstash.text import encodable, listed
from rlstash.tree.dtypes import is_extension

Arrays = dict[str, np.ndarray]

_DTYPES = {"safetensors": {*safetensors_file.DTYPES}, "torch": {*safetensors_file.DTYPES, "complex128"}}


class Exported(NamedTuple):
    arrays: int
    size: int  # of the files, in bytes
    part: str = ""  # the model that was chosen for a folder


def export(checkpoint: Reader, part: str | None, file: str, format: str) -> Exported:
    """Write the arrays of `part` to `file`, whose `format` is "safetensors", "npz" or "torch"."""
    if os.path.realpath(os.path.expanduser(file)) == os.path.realpath(checkpoint.where):
        raise ValueError(f"{file!r} is the source itself. Export to another file.")
    with output_file(file) as path:
        arrays = _those_that_fit(_named_arrays(checkpoint, part), format)
        if format != "torch":
            _check_names(arrays, format)
        _WRITERS[format](arrays, path)
        return Exported(len(arrays), path.stat().st_size)


def _named_arrays(checkpoint: Reader, part: str | None) -> Arrays:
    if dropped_paths(checkpoint, part) and (encoded := checkpoint.encoded()):
        warn_of_dropped(checkpoint, "The rest is exported.")
        with about(checkpoint.where):
            data = tree.load(*encoded, part, allow_dropped=True)
    else:
        data = checkpoint.load(part)
    arrays = tree.arrays(data)
    if not arrays:
        raise StateMismatch(f"{checkpoint.where} holds no arrays there. `rlstash show` lists what it holds.")
    # A part that is itself an array has an empty path.
    own_name = (part or "array").strip("/").rpartition("/")[2]
    return {name or own_name: array for name, array in arrays.items()}


def _those_that_fit(arrays: Arrays, format: str) -> Arrays:
    """Leave out, with a warning, what the format has no dtype for, such as a string that lies beside the weights."""
    fitting = {name: array for name, array in arrays.items() if _has_dtype(format, array.dtype)}
    left_out = [f"{name!r} ({array.dtype})" for name, array in arrays.items() if name not in fitting]
    if left_out:
        message = f"The {format} format cannot hold {listed(left_out)}."
        if not fitting:
            raise UnsupportedState(f"{message} Choose another --part or format.")
        noun = "array" if len(left_out) == 1 else "arrays"
        warn(f"{message} Left out: {len(left_out):,} {noun}.")
    return fitting


def _has_dtype(format: str, dtype: np.dtype) -> bool:
    if format == "npz":
        return not dtype.hasobject
    return dtype.name in _DTYPES[format]


def _check_names(arrays: Arrays, format: str) -> None:
    for name in arrays:
        if name == "__metadata__" or "\0" in name or encodable(name) != name:
            raise UnsupportedState(f"The {format} format cannot hold the name {name!r}. Export to a torch file.")


def _native_and_contiguous(array: np.ndarray) -> np.ndarray:
    dtype = None if array.dtype.isnative else array.dtype.newbyteorder("=")
    return np.require(array, dtype, "C")


def _write_safetensors(arrays: Arrays, path: Path) -> None:
    from safetensors.numpy import save_file

    save_file({name: _native_and_contiguous(array) for name, array in arrays.items()}, path)


def _write_npz(arrays: Arrays, path: Path) -> None:
    """`np.savez` would take an array named "file" for its own argument."""
    widened = {name for name, array in arrays.items() if is_extension(array.dtype)}
    if widened:
        dtypes = sorted({arrays[name].dtype.name for name in widened})
        warn(f"npz has no {listed(dtypes)}, so those arrays are widened to float32, which is exact.")
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(np.float32) if name in widened else array, allow_pickle=False)


def _write_torch(arrays: Arrays, path: Path) -> None:
    try:
        import torch
    except ImportError:
        raise ImportError("Writing a torch file needs torch. Install it, or export to .safetensors.") from None
    from rlstash.tree.adapters.torch.tensors import as_tensor

    tensors = {name: as_tensor(_native_and_contiguous(array)) for name, array in arrays.items()}
    with path.open("wb") as stream:
        torch.save(tensors, stream)


_WRITERS = {"safetensors": _write_safetensors, "npz": _write_npz, "torch": _write_torch}
