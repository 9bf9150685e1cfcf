"""Checkpoints that other tools wrote, read without those tools and without running anything that they name."""

from rlstash.errors import CheckpointNotFound, warn
from rlstash.foreign import (  # noqa: F401 (the last two add rules)
    detect,
    dopamine,
    experiments,
    hugging_face,
    numbered,
    pickled_arrays,
    pickled_data,
)
from rlstash.foreign.folders import stored_folder
from rlstash.foreign.half_written import is_half_written
from rlstash.foreign.result import Foreign
from rlstash.foreign.values import Placeholder, type_name
from rlstash.storage import Storage
from rlstash.tree import pretrained

__all__ = ["Foreign", "Placeholder", "is_bare", "model_files", "read", "read_best", "side_files", "steps", "type_name"]


def read(storage: Storage, name: str, step: int | None = None) -> Foreign:
    """Open the file, folder or TensorFlow prefix `name`. `step` picks one of a folder's numbered checkpoints."""
    parent, _, base = name.rstrip("/").rpartition("/")
    folder = stored_folder(storage, parent)
    if _is_file(storage, name) and not numbered.BUNDLE_PART.search(base):  # the folder may be huge, or not listable
        result = detect.read_in_place(folder.getter(name), folder, step)
    elif base:
        result = detect.read_entry(folder, base, step)
    else:
        result = detect.read_folder(folder, step)
    if step is not None and result.step != step:
        holds = "has no step" if result.step is None else f"is of step {result.step}"
        raise CheckpointNotFound(f"{result.where} {holds}, so there is no step {step}. Open it without one.")
    return result


def read_best(storage: Storage, name: str) -> Foreign:
    """Open the checkpoint that its tool has marked as the best in the folder `name`."""
    folder = stored_folder(storage, name.rstrip("/"))
    if _is_file(storage, name):
        raise CheckpointNotFound(f"There is no rlstash run or pool at {folder.where!r}, but a file. It has no @best.")
    return detect.read_best(folder)


def steps(storage: Storage, name: str, explain: bool = False) -> list[int] | None:
    """Return the steps of a folder's complete checkpoints, ascending, or None if it is no folder of numbered ones.

    `explain` says why a Dopamine folder has none. A follower needs no such warning: the first may be on its way.
    """
    if _is_file(storage, name):
        return None
    folder = detect.descend(stored_folder(storage, name.rstrip("/")))
    if detect.whole_reader(folder):
        return None
    if numbered.is_dopamine(folder):
        complete = numbered.sentinels(folder)
        if explain and not complete:
            warn(dopamine.explain(folder))
        return complete
    series = experiments.series(folder, detect.read_file)
    if not series:
        return None
    found = list(series)
    while found and is_half_written(storage, folder, series[found[-1]]):
        found.pop()
    return found


def is_bare(storage: Storage, name: str) -> bool:
    """Say whether there is nothing at `name`, or a folder with no more than logs and temporary files."""
    return not _is_file(storage, name) and numbered.is_bare(stored_folder(storage, name.rstrip("/")))


def model_files(storage: Storage) -> list[str]:
    """Return the names at a storage's root that `from_pretrained` would take weights by."""
    folder = stored_folder(storage, "")
    return hugging_face.weight_files(folder) + [name for name in folder.names if name == pretrained.ADAPTER_CONFIG]


def has_weights(storage: Storage, name: str) -> bool:
    """Say whether it is a Hugging Face folder with more than configs and a tokenizer."""
    return not _is_file(storage, name) and bool(hugging_face.weight_files(stored_folder(storage, name)))


def side_files(storage: Storage, name: str) -> dict[str, bytes]:
    """Return the configs and the tokenizer in a Hugging Face folder. A single file is taken for its config."""
    if _is_file(storage, name):
        return {name if name == pretrained.ADAPTER_CONFIG else pretrained.CONFIG: storage.read(name)}
    return hugging_face.side_files(stored_folder(storage, name))


def _is_file(storage: Storage, name: str) -> bool:
    return bool(name) and not name.endswith("/") and storage.exists(name)
