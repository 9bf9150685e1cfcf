"""torch's distributed checkpoints: a pickled `.metadata`, and `.distcp` files with a `torch.save` of each chunk."""

import io
import math
import re
from bisect import bisect_left
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import zstandard

from rlstash.errors import UnsupportedFormat
from rlstash.foreign import named_files, pytorch
from rlstash.foreign.archives import open_zip
from rlstash.foreign.files import InputFile
from rlstash.foreign.folders import InputFolder
from rlstash.foreign.limits import Budget, reading
from rlstash.foreign.nesting import nested
from rlstash.foreign.result import Foreign, described
from rlstash.foreign.signatures import sniff
from rlstash.foreign.unpickle import Unpickler
from rlstash.foreign.values import Lazy, checked_shape, named_dtype, owned, short_name, type_name
from rlstash.tree.spans import block_at

_METADATA = ".metadata"
_RANKS_METADATA = re.compile(r"__\d+\.metadata")  # of a save with use_collectives=False
_ZSTD = "stream.zstd/1"
_PIECE = 4 << 20

_Shape = tuple[int, ...]


class _Item(NamedTuple):
    """The bytes of one chunk, or of one value that is no tensor."""

    file: InputFile
    start: int
    size: int
    is_compressed: bool

    def load(self, budget: Budget) -> Any:
        with reading(self.file.where):
            raw = self.file.read_range(self.start, self.size).tobytes()
            if self.is_compressed:
                raw = _decompressed(raw, budget)
            archive = open_zip(replace(self.file.holding(raw), budget=budget))
            (root,) = archive.subfolders()
            return pytorch.read_archive(root)


class _Chunk(NamedTuple):
    offsets: _Shape
    shape: _Shape
    item: _Item

    @property
    def box(self) -> tuple[slice, ...]:
        return block_at(self.offsets, self.shape)


class _MetadataUnpickler(Unpickler):
    """Keeps the key of each item, which is an object, as its name and its offsets."""

    def key(self, value: Any, index: int) -> Any:
        if short_name(type_name(value)) != "MetadataIndex":
            return super().key(value, index)
        offsets = value.get("offset")
        return str(value["fqn"]), None if offsets is None else checked_shape(offsets)


def is_checkpoint(folder: InputFolder) -> bool:
    """Say whether the folder is one, whole or not."""
    if any(name.endswith(".distcp") for name in folder.names):
        return True
    return _METADATA in folder and b"torch.distributed." in folder.file(_METADATA).head()


def is_unfinished(folder: InputFolder) -> bool:
    """The metadata is written last."""
    return not _metadata_names(folder) and is_checkpoint(folder)


def refuse_part(file: InputFile, folder: InputFolder) -> None:
    """A `.distcp` file is several zips end to end, which would be taken for one that is damaged."""
    if file.name.endswith(".distcp") and sniff(file) != "safetensors":
        raise UnsupportedFormat(
            f"{file.where} is one rank's part of a distributed checkpoint of torch. Open its folder, {folder.where}."
        )


def _metadata_names(folder: InputFolder) -> list[str]:
    return [_METADATA] if _METADATA in folder else list(filter(_RANKS_METADATA.fullmatch, folder.names))


def read_folder(folder: InputFolder) -> Foreign:
    name, *others = _metadata_names(folder) or [_METADATA]
    if others:
        raise UnsupportedFormat(
            f"{folder.where} is a distributed checkpoint of torch that each rank saved for itself, with "
            "use_collectives=False. Load it with torch, and save it again without that argument."
        )
    file = folder.file(name)
    with reading(file.where):
        metadata = _MetadataUnpickler(file).load_file()
        items, budget = _items(folder, metadata["storage_data"])
        paths = metadata.get("planner_data")
        if not isinstance(paths, dict):  # its planner did not flatten
            paths = {}
        entries = []
        for name, entry in metadata["state_dict_metadata"].items():
            path = paths.get(name, [name])
            if "chunks" in entry:
                entries.append((path, _tensor(name, entry, items, budget)))
            else:
                entries.append((path, _item(items, name, None).load(budget)))
        return described("dcp", folder.where, nested(entries, budget))


def _items(folder: InputFolder, places: dict[Any, Any]) -> tuple[dict[Any, _Item], Budget]:
    """Return the items by name and offsets, and the budget of all the files."""
    paths = {place["relative_path"] for place in places.values()}
    files = {path: named_files.file_at(folder, path).seekable() for path in sorted(paths)}
    for file in files.values():
        if sniff(file) == "safetensors":
            raise UnsupportedFormat(
                f"{folder.where} is a distributed checkpoint of torch in safetensors files. Open each by its own path."
            )
    items = {}
    for key, place in places.items():
        file = files[place["relative_path"]]
        start, size = checked_shape([place["offset"]]) + checked_shape([place["length"]])
        transforms = list(place.get("transform_descriptors") or ())
        if transforms not in ([], [_ZSTD]):
            raise UnsupportedFormat(f"{folder.where} was saved through {transforms}, which rlstash cannot undo.")
        with reading(file.where):
            file.expect(start + size, repr(key[0]))
        items[key] = _Item(file, start, size, is_compressed=bool(transforms))
    return items, named_files.shared_budget(folder, {"/".join(named_files.checked_parts(path)) for path in paths})


def _item(items: dict[Any, _Item], name: str, offsets: _Shape | None) -> _Item:
    if (name, offsets) not in items:
        raise ValueError(f"it does not say where {name!r} is stored")
    return items[name, offsets]


def _tensor(name: str, entry: Any, items: dict[Any, _Item], budget: Budget) -> Lazy:
    properties = entry["properties"]
    stored_dtype = properties["dtype"] if "dtype" in properties else properties["state"][0]
    dtype = named_dtype(type_name(stored_dtype).removeprefix("torch."))
    shape = checked_shape(entry["size"])
    budget.spend(math.prod(shape) * dtype.itemsize)
    chunks = []
    for chunk in entry["chunks"]:
        offsets = checked_shape(chunk["offsets"])
        sizes = checked_shape(chunk["sizes"])
        if math.prod(sizes):  # a rank's share of a short tensor may be empty
            chunks.append(_Chunk(offsets, sizes, _item(items, name, offsets)))
    _check_cover(name, shape, chunks, budget)

    def read() -> np.ndarray:
        if len(chunks) == 1:
            return _read_chunk(name, chunks[0], dtype)
        result = np.empty(shape, dtype)
        for chunk in chunks:
            result[chunk.box] = _read_chunk(name, chunk, dtype)
        return result

    return Lazy(dtype, shape, read)


def _check_cover(name: str, shape: _Shape, chunks: list[_Chunk], budget: Budget) -> None:
    """Cut the tensor at every edge of a chunk, and raise unless each cell lies in just one chunk."""
    boxes = [chunk.box for chunk in chunks]
    if any(side.stop > size for box in boxes for side, size in zip(box, shape, strict=True)):
        raise ValueError(f"a chunk of {name!r} reaches outside its shape {shape}")
    edges = [
        sorted({0, size, *(box[axis].start for box in boxes), *(box[axis].stop for box in boxes)})
        for axis, size in enumerate(shape)
    ]
    cells = [len(along) - 1 for along in edges]
    budget.count(math.prod(cells))
    covered = np.zeros(cells, bool)
    for box in boxes:
        region = tuple(
            slice(bisect_left(along, side.start), bisect_left(along, side.stop))
            for along, side in zip(edges, box, strict=True)
        )
        if covered[region].any():
            raise ValueError(f"chunks of {name!r} overlap")
        covered[region] = True
    if not covered.all():
        raise ValueError(f"no chunk covers a part of {name!r}")


def _read_chunk(name: str, chunk: _Chunk, dtype: np.dtype[Any]) -> np.ndarray:
    # A budget of its own, since an array may be read any number of times. Zeros may have shrunk to next to nothing.
    budget = Budget(max(chunk.item.size, math.prod(chunk.shape) * dtype.itemsize))
    tensor = chunk.item.load(budget)
    if not isinstance(tensor, Lazy) or (tensor.shape, tensor.dtype) != (chunk.shape, dtype):
        raise ValueError(f"a chunk of {name!r} is not the {dtype} tensor of shape {chunk.shape} that it should be")
    array: np.ndarray = owned(tensor)
    return array


def _decompressed(raw: bytes, budget: Budget) -> bytes:
    result = io.BytesIO()
    try:
        with zstandard.ZstdDecompressor().stream_reader(raw, read_across_frames=True) as stream:
            while piece := stream.read(_PIECE):
                budget.spend(len(piece))
                result.write(piece)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
    return result.getvalue()
