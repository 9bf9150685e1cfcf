"""What `rlstash export` does for a folder: a model as `from_pretrained` loads it, written one array at a time."""

from functools import partial

from rlstash.commands import Progress, exported_model, no_progress, safetensors_file
from rlstash.commands.exporting import Exported
from rlstash.commands.output_file import output_folder
from rlstash.commands.safetensors_file import Tensor
from rlstash.errors import StorageError, UnsupportedState
from rlstash.readers import Reader
from rlstash.storage import locate
from rlstash.store import kind_at
from rlstash.text import quoted
from rlstash.weights.stored import Entries

SHARD_BYTES = 2_000_000_000  # a bucket takes a file in one request, of 5 GB at most

Shard = dict[str, Tensor]


def export(
    checkpoint: Reader, part: str | None, folder: str, base: str | None, progress: Progress = no_progress
) -> Exported:
    """The index, or the only file of weights, comes last. Until then no tool takes the folder for a model."""
    model = exported_model.choose(checkpoint, part, base)
    tensors = _tensors(checkpoint, model.weights)
    shards = {"adapter_model.safetensors": tensors} if model.is_adapter else _in_shards(tensors)
    _check_is_free(folder, [*model.files, *shards])
    size = 0
    with output_folder(folder) as new_file:
        for name, content in model.files.items():
            with new_file(name) as path:
                size += path.write_bytes(content)
        for done, (name, shard) in enumerate(shards.items()):
            progress(done, len(shards))
            with new_file(name) as path:
                safetensors_file.write(shard, path)
                size += path.stat().st_size
        if len(shards) > 1:
            with new_file("model.safetensors.index.json") as path:
                size += path.write_bytes(_index(shards))
    return Exported(len(tensors), size, model.part)


def _tensors(checkpoint: Reader, weights: Entries) -> Shard:
    unfit = [name for name, entry in weights.items() if entry.kind not in safetensors_file.DTYPES]
    if unfit:
        raise UnsupportedState(f"The safetensors format has no dtype for {quoted(unfit)}. Export to a torch file.")
    return {
        name: Tensor(entry.kind, entry.shape or (), partial(checkpoint.load, entry.path))
        for name, entry in weights.items()
    }


def _in_shards(tensors: Shard) -> dict[str, Shard]:
    shards: list[Shard] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    if len(shards) == 1:
        return {"model.safetensors": tensors}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def _index(shards: dict[str, Shard]) -> bytes:
    total = sum(tensor.nbytes for shard in shards.values() for tensor in shard.values())
    places = {name: file for file, shard in shards.items() for name in shard}
    return exported_model.json_file({"metadata": {"total_size": total}, "weight_map": places})


def _check_is_free(folder: str, names: list[str]) -> None:
    """Another model's files could be loaded in place of the new ones."""
    from rlstash import foreign  # slow to import

    storage = locate(folder)
    if kind := kind_at(storage):
        raise StorageError(f"Cannot write to {folder!r}: it is a {kind}. Give a new folder.")
    if taken := sorted({*foreign.model_files(storage), *set(names).intersection(storage.list())}):
        raise StorageError(f"Cannot write to {folder!r}: it has {quoted(taken)}. Remove those, or give a new folder.")
