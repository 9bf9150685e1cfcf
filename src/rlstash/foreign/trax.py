"""From 2021, Trax's pickle has a gzip level where its arrays were, and the arrays are in files beside it."""

from typing import Any

from rlstash.foreign.arrays import read_npy_records
from rlstash.foreign.files import InputFile
from rlstash.foreign.folders import InputFolder
from rlstash.foreign.limits import reading
from rlstash.foreign.signatures import sniff
from rlstash.foreign.values import Lazy, named_dtype


def add_arrays(data: Any, file: InputFile, beside: InputFolder) -> None:
    """Put the arrays into `data`, if `file` is such a pickle."""
    if not isinstance(data, dict) or type(data.get("flat_weights")) is not int:
        return
    stem = file.name.removesuffix(".pkl")
    data["flat_weights"] = _read_arrays(beside.file(f"{stem}.weights.npy.gz"))
    tasks = sum(name.startswith(f"{stem}.opt_slots") for name in beside.names)
    data["slots_per_task"] = [_read_arrays(beside.file(f"{stem}.opt_slots{task}.npy.gz")) for task in range(tasks)]


def _read_arrays(file: InputFile) -> list[Any]:
    with reading(file.where):
        if sniff(file) == "gzip":
            file = file.decompressed("gzip")
        records = read_npy_records(file) if file.head(1) else []
    return [_as_bfloat16(record) if record.dtype == "uint16" else record for record in records]


def _as_bfloat16(bits: Lazy) -> Lazy:
    """npy has no bfloat16, so Trax writes it as uint16."""
    bfloat16 = named_dtype("bfloat16")
    return Lazy(bfloat16, bits.shape, lambda array: array.view(bfloat16), needs=(bits,))
