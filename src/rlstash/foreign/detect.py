"""Choosing the reader: for a file by its content, and for a folder or an archive by what is in it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from rlstash.errors import CheckpointNotFound, CorruptCheckpoint, DamageWarning, UnsupportedFormat, warn
from rlstash.foreign import (
    arrays,
    dopamine,
    hdf5,
    hugging_face,
    numbered,
    nxdo,
    pytorch,
    rllib,
    stable_baselines,
    tf_bundle,
    trax,
)
from rlstash.foreign.archives import open_tar, open_zip
from rlstash.foreign.compression import CODECS
from rlstash.foreign.files import InputFile
from rlstash.foreign.folders import InputFolder
from rlstash.foreign.layouts import recognise
from rlstash.foreign.limits import reading
from rlstash.foreign.result import Foreign, described
from rlstash.foreign.signatures import sniff, why_unreadable
from rlstash.foreign.unpickle import Unpickler
from rlstash.text import quoted

_EMPTY_FOLDER = InputFolder("its archive", "", lambda path: [], dict[str, InputFile]().__getitem__)
_MAX_SNIFFED = 20  # files of one folder
_USUAL_SUBFOLDERS = ("variables/", "pyt_save/")  # of a SavedModel, and of Spinning Up


def _read_npy(file: InputFile) -> Foreign:
    records = arrays.read_npy_records(file)
    return described("npy", file.where, records[0] if len(records) == 1 else records)


# The formats that need nothing but the file, by the kind that `sniff` gives.
_READERS: dict[str, Callable[[InputFile], Foreign]] = {
    "safetensors": arrays.read_safetensors,
    "hdf5": hdf5.read_hdf5,
    "npy": _read_npy,
    "torch": lambda file: recognise("torch", file, pytorch.read_legacy(file)),
    "msgpack": lambda file: recognise("flax", file, arrays.read_msgpack(file)),
}
_ARCHIVES = {"zip": open_zip, "tar": open_tar}


def read_file(file: InputFile, beside: InputFolder = _EMPTY_FOLDER, step: int | None = None) -> Foreign:
    """`beside` is the file's folder, for the formats that take several files."""
    with reading(file.where):
        kind = sniff(file)
        if kind in _READERS:
            return _READERS[kind](file)
        if kind in CODECS:
            return read_file(file.decompressed(kind), beside, step)
        if kind in _ARCHIVES:
            return _read_archive(_ARCHIVES[kind](file), step)
        if kind == "pickle":
            return _read_pickle(file, beside)
        if kind == "index":
            return tf_bundle.read_bundle(file, beside)
        if kind == "pointer":
            return read_entry(beside, tf_bundle.pointed_at(file))
        if kind == "json" and nxdo.is_strategy(content := file.json()):
            return nxdo.read_strategy(file, content, beside, read_file)
        if kind == "json" and hugging_face.is_index(content):
            return hugging_face.read_index(file, content, beside, read_file)
        raise why_unreadable(file, kind)


def _read_pickle(file: InputFile, beside: InputFolder) -> Foreign:
    reader = Unpickler(file)
    values = reader.load_all()
    data = values[0] if len(values) == 1 else values
    trax.add_arrays(data, file, beside)
    return recognise("joblib" if reader.has_inline_arrays else "pickle", file, data)


def read_entry(folder: InputFolder, name: str, step: int | None = None) -> Foreign:
    """Read the file, subfolder or TensorFlow prefix `name`."""
    name = _listed_name(folder, name)
    if name.endswith("/"):
        result = read_folder(folder.folder(name), step)
    else:
        result = read_file(folder.file(name), folder, step)
    result.default_step(numbered.step_in(name))
    return result


def _listed_name(folder: InputFolder, name: str) -> str:
    """Return the one of `folder.names` that `name` means. A TensorFlow prefix, shard or graph means its index."""
    prefix = numbered.BUNDLE_PART.sub("", name)
    is_bundle_part = prefix != name
    index = f"{prefix}.index"
    if index in folder and (is_bundle_part or name not in folder):
        return index
    if name in folder:
        if not numbered.SHARD.search(name):
            return name
    elif f"{name}/" in folder:
        return f"{name}/"
    if any(each.startswith(f"{prefix}.data-") for each in folder.names):
        raise folder.incomplete(index)
    raise _not_found(folder, name)


def _not_found(folder: InputFolder, name: str) -> CheckpointNotFound:
    longer = [each for each in folder.names if each.startswith(f"{name}.")]  # SB3 lets users leave out ".zip"
    advice = f"Did you mean {quoted(longer)}?" if longer else "Check the path."
    return CheckpointNotFound(f"There is no file or folder {folder.where}/{name}. {advice}")


def read_folder(folder: InputFolder, step: int | None = None) -> Foreign:
    with reading(folder.where):
        folder = descend(folder)
        if read := whole_reader(folder):
            return replace(read(folder), where=folder.where)
        if numbered.is_dopamine(folder):
            return dopamine.read_iteration(folder, step, read_file)
        if series := numbered.series(folder):
            return _read_numbered(folder, series, step)
        if "checkpoint" in folder and sniff(folder.file("checkpoint")) == "pointer":
            return read_entry(folder, "checkpoint")
        return _read_only_entry(folder, step)


def descend(folder: InputFolder) -> InputFolder:
    """Go from an experiment's folder to that of its checkpoints."""
    if "checkpoints/" in folder and not whole_reader(folder) and not numbered.series(folder):
        return folder.folder("checkpoints")
    return folder


def whole_reader(folder: InputFolder) -> Callable[[InputFolder], Foreign] | None:
    """Return the reader for a folder whose files are the parts of one checkpoint."""
    if pytorch.is_archive(folder):
        return lambda folder: recognise("torch", folder.file("data.pkl"), pytorch.read_archive(folder))
    if pytorch.is_tar(folder):
        return lambda folder: recognise("torch", folder.file("pickle"), pytorch.read_tar(folder))
    if stable_baselines.is_sb2(folder):
        return stable_baselines.read_sb2
    if stable_baselines.is_sb3(folder):
        return partial(stable_baselines.read_sb3, read_file=read_file)
    if rllib.is_checkpoint(folder):
        return partial(rllib.read_folder, read_file=read_file)
    if hugging_face.is_model(folder):
        return partial(hugging_face.read_folder, read_file=read_file)
    return None


def _read_archive(folder: InputFolder, step: int | None) -> Foreign:
    if all(name.endswith(".npy") for name in folder.members):
        return arrays.read_npz(folder)
    while len(folder.names) == 1 and folder.names[0].endswith("/"):  # torch names it after the file, whatever that was
        folder = replace(folder.folder(folder.names[0]), where=folder.where)
    try:
        return read_folder(folder, step)
    except CheckpointNotFound as error:
        if step is not None:
            raise
        raise UnsupportedFormat(str(error)) from None


def _read_numbered(folder: InputFolder, series: dict[int, str], step: int | None) -> Foreign:
    if step is not None and step not in series:
        raise CheckpointNotFound(f"{folder.where} has no checkpoint {step}. Its steps are {quoted(series)}.")
    errors = []
    newest_first = list(reversed(series)) if step is None else [step]
    for number in newest_first:
        try:
            result = read_entry(folder, series[number])
        except CorruptCheckpoint as error:  # nothing marks these files complete, so the newest may be half written
            errors.append(error)
            continue
        if errors:
            warn(f"Using step {number}, since a newer one cannot be read: {errors[0]}", DamageWarning)
        if step is None:
            hugging_face.warn_of_final_model(folder, series[number])
        result.step = number
        stable_baselines.add_normalizer(result, folder, read_file, step=number)
        return result
    raise errors[0]


def _read_only_entry(folder: InputFolder, step: int | None) -> Foreign:
    """Read the one checkpoint in a folder, leaving aside logs and the like."""
    names = _likely_checkpoints(folder)
    if len(names) == 1:
        result = read_entry(folder, names[0], step)
        stable_baselines.add_normalizer(result, folder, read_file)
        return result
    if not folder.names:
        raise CheckpointNotFound(f"{folder.where} is empty, or does not exist. Check the path.")
    what = "several things that may be checkpoints" if names else "no checkpoint"
    raise CheckpointNotFound(
        f"{folder.where} holds {what}: found {quoted(names or folder.names)}. Give the path of the one that you want."
    )


def _likely_checkpoints(folder: InputFolder) -> list[str]:
    """Narrow a folder's entries down: by name, and if several are left, by their first bytes."""
    names = numbered.without_companions(numbered.candidates(folder))
    files = [name for name in names if not name.endswith("/")]
    if len(names) <= 1 or len(files) > _MAX_SNIFFED:
        return names
    readable = [name for name in files if sniff(folder.file(name)) not in (None, "json")]
    return _usual_subfolders(names) or readable or _subfolders(names)


def _usual_subfolders(names: list[str]) -> list[str]:
    return [name for name in names if name in _USUAL_SUBFOLDERS]


def _subfolders(names: list[str]) -> list[str]:
    return [name for name in names if name.endswith("/")]
