"""Choosing the reader: for a file by its content, and for a folder or an archive by what is in it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from rlstash.errors import CheckpointNotFound, CorruptCheckpoint, DamageWarning, StorageError, UnsupportedFormat, warn
from rlstash.foreign import (
    arrays,
    dcp,
    dopamine,
    embedded,
    experiments,
    hdf5,
    hugging_face,
    lerobot,
    numbered,
    nxdo,
    onnx,
    orbax,
    pytorch,
    rllib,
    stable_baselines,
    tf_bundle,
    trainers,
    trax,
)
from rlstash.foreign.archives import open_tar, open_zip
from rlstash.foreign.compression import CODECS
from rlstash.foreign.files import InputFile
from rlstash.foreign.folders import InputFolder
from rlstash.foreign.layouts import recognise
from rlstash.foreign.limits import reading
from rlstash.foreign.result import Foreign
from rlstash.foreign.signatures import other_archive, other_format, refusal, sniff, why_unreadable
from rlstash.foreign.unpickle import Unpickler
from rlstash.text import quoted

_EMPTY_FOLDER = InputFolder("its archive", "", lambda path: [], dict[str, InputFile]().__getitem__)
_MAX_SNIFFED = 20  # files of one folder
_USUAL_SUBFOLDERS = ("variables/", "pyt_save/")  # of a SavedModel, and of Spinning Up


# The formats that need nothing but the file, by the kind that `sniff` gives.
_READERS: dict[str, Callable[[InputFile], Foreign]] = {
    "safetensors": arrays.read_safetensors,
    "hdf5": hdf5.read_hdf5,
    "npy": arrays.read_npy_file,
    "torch": lambda file: recognise("torch", file, pytorch.read_legacy(file)),
    "msgpack": lambda file: recognise("flax", file, arrays.read_msgpack(file)),
}
_ARCHIVES = {"zip": open_zip, "tar": open_tar}


def read_file(file: InputFile, beside: InputFolder = _EMPTY_FOLDER, step: int | None = None) -> Foreign:
    """`beside` is the file's folder, for the formats that take several files."""
    with reading(file.where):
        kind = sniff(file)
        if kind in _READERS:
            return embedded.open_inside(_READERS[kind](file), file, read_file)
        if kind in CODECS:
            return read_file(file.decompressed(kind), beside, step)
        if kind in _ARCHIVES:
            return _read_archive(_ARCHIVES[kind](file), step)
        if kind == "pickle":
            return embedded.open_inside(_read_pickle(file, beside), file, read_file)
        if kind == "onnx":
            return onnx.read_model(file, beside)
        if kind == "index":
            return tf_bundle.read_bundle(file, beside)
        if kind == "pointer":
            return read_entry(beside, tf_bundle.pointed_at(file))
        if kind == "json":
            return arrays.read_headed_npy(file) or _read_json(file, beside)
        raise why_unreadable(file, kind)


def _read_json(file: InputFile, beside: InputFolder) -> Foreign:
    content = file.json()
    if nxdo.is_strategy(content):
        return nxdo.read_strategy(file, content, beside, read_file)
    if hugging_face.is_index(content):
        return hugging_face.read_index(file, content, beside, read_file)
    raise why_unreadable(file, "json")


def read_in_place(file: InputFile, folder: InputFolder, step: int | None) -> Foreign:
    """Like `read_file`, with what the file's name and the files around it say."""
    dcp.refuse_part(file, folder)
    result = read_file(file, folder, step)
    with reading(file.where):
        trainers.describe(result, folder, file.name)
    result.default_step(numbered.step_in(file.name))
    return result


def _read_pickle(file: InputFile, beside: InputFolder) -> Foreign:
    reader = Unpickler(file)
    values = reader.load_all()
    data = values[0] if len(values) == 1 else values
    trax.add_arrays(data, file, beside)
    return recognise("joblib" if reader.has_inline_arrays else "pickle", file, data)


def read_entry(folder: InputFolder, name: str, step: int | None = None) -> Foreign:
    """Read the file, subfolder or TensorFlow prefix `name`."""
    name = _listed_name(folder, name)
    if not name.endswith("/"):
        return read_in_place(folder.file(name), folder, step)
    result = read_folder(folder.folder(name), step)
    result.default_step(numbered.step_in(name))
    return result


def read_best(folder: InputFolder) -> Foreign:
    with reading(folder.where):
        folder = descend(folder)
        result = _read_checkpoint(folder, experiments.best(folder))
        stable_baselines.add_normalizer(result, folder, read_file)
        return result


def _read_checkpoint(folder: InputFolder, entry: experiments.Entry) -> Foreign:
    if isinstance(entry, dict):
        parts = {part: read_file(folder.file(name)) for part, name in entry.items()}
        first = next(iter(parts.values()))
        result = Foreign(first.format, folder.where, {part: each.data for part, each in parts.items()})
        trainers.describe_skrl(result, folder)
        return result
    subfolder, _, name = entry.partition("/")
    return read_entry(folder.folder(subfolder), name) if name else read_entry(folder, entry)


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
            result = replace(read(folder), where=folder.where)
            _warn_of_strays(folder, result)
            return result
        if numbered.is_dopamine(folder):
            return dopamine.read_iteration(folder, step, read_file)
        if series := experiments.series(folder, read_file):
            return _read_numbered(folder, series, step)
        if "checkpoint" in folder and sniff(folder.file("checkpoint")) == "pointer":
            return read_entry(folder, "checkpoint")
        return _read_only_entry(folder, step)


def descend(folder: InputFolder) -> InputFolder:
    """Go from an experiment's folder to that of its checkpoints."""
    if whole_reader(folder):
        return folder
    if numbered.series(folder) and "run_logs/" not in folder:  # ML-Agents puts Team1.onnx and Team2.onnx there
        return folder
    if "checkpoints/" in folder:
        return folder.folder("checkpoints")
    return experiments.checkpoints_in(folder) or folder


def whole_reader(folder: InputFolder) -> Callable[[InputFolder], Foreign] | None:
    """Return the reader for a folder whose files are the parts of one checkpoint."""
    if pytorch.is_archive(folder):
        return _read_torch_archive
    if pytorch.is_tar(folder):
        return lambda folder: recognise("torch", folder.file("pickle"), pytorch.read_tar(folder))
    if stable_baselines.is_sb2(folder):
        return stable_baselines.read_sb2
    if stable_baselines.is_sb3(folder):
        return partial(stable_baselines.read_sb3, read_file=read_file)
    if rllib.is_checkpoint(folder):
        return partial(rllib.read_folder, read_file=read_file)
    if read := lerobot.reader(folder):
        return lambda folder: read(folder, read_file)
    if hugging_face.is_model(folder):
        return partial(hugging_face.read_folder, read_file=read_file)
    if dcp.is_checkpoint(folder):
        return dcp.read_folder
    if orbax.is_checkpoint(folder):
        return partial(orbax.read_folder, read_file=read_file)
    return None


def _read_torch_archive(folder: InputFolder) -> Foreign:
    file = folder.file("data.pkl")
    return embedded.open_inside(recognise("torch", file, pytorch.read_archive(folder)), file, read_file)


def _read_archive(folder: InputFolder, step: int | None) -> Foreign:
    if all(name.endswith(".npy") for name in folder.members):
        result = arrays.read_npz(folder)
        any_file = next(iter(folder.members.values()), None)
        return embedded.open_inside(result, replace(any_file, where=folder.where), read_file) if any_file else result
    while len(folder.names) == 1 and folder.names[0].endswith("/"):  # torch names it after the file, whatever that was
        folder = replace(folder.folder(folder.names[0]), where=folder.where)
    if not whole_reader(folder) and (format := other_archive(folder)):
        raise refusal(folder.where, format)
    try:
        return read_folder(folder, step)
    except CheckpointNotFound as error:
        if step is not None:
            raise
        raise UnsupportedFormat(str(error)) from None


def _read_numbered(folder: InputFolder, series: dict[int, experiments.Entry], step: int | None) -> Foreign:
    if step is not None and step not in series:
        raise CheckpointNotFound(f"{folder.where} has no checkpoint {step}. Its steps are {quoted(series)}.")
    errors = []
    newest_first = list(reversed(series)) if step is None else [step]
    for number in newest_first:
        entry = series[number]
        if number != newest_first[-1] and _is_empty_folder(folder, entry):  # a save that has just begun
            continue
        try:
            result = _read_checkpoint(folder, entry)
        except CorruptCheckpoint as error:  # nothing marks these files complete, so the newest may be half written
            errors.append(error)
            continue
        if errors:
            warn(f"Using step {number}, since a newer one cannot be read: {errors[0]}", DamageWarning)
        if step is None and isinstance(entry, str):
            hugging_face.warn_of_final_model(folder, entry)
        result.step = number
        stable_baselines.add_normalizer(result, folder, read_file, step=number)
        return result
    raise errors[0]


def _is_empty_folder(folder: InputFolder, entry: experiments.Entry) -> bool:
    return isinstance(entry, str) and entry.endswith("/") and not folder.folder(entry).names


def _read_only_entry(folder: InputFolder, step: int | None) -> Foreign:
    """Read the one checkpoint in a folder, leaving aside logs and the like."""
    names = _likely_checkpoints(folder)
    if len(names) == 1:
        result = read_entry(folder, names[0], step)
        stable_baselines.add_normalizer(result, folder, read_file)
        _warn_of_others(folder, names[0], result)
        return result
    if not folder.names:
        raise CheckpointNotFound(f"{folder.where} is empty, or does not exist. Check the path.")
    what = "several things that may be checkpoints" if names else "no checkpoint"
    raise CheckpointNotFound(
        f"{folder.where} holds {what}: found {quoted(names or folder.names)}. Give the path of the one that you want."
    )


def _warn_of_others(folder: InputFolder, chosen: str, result: Foreign) -> None:
    """Name the files beside a folder's one checkpoint that hold state too, such as a replay buffer."""
    if chosen.endswith("/") or result.format == "trax":  # which has read those beside it
        return
    names = [name for name in numbered.candidates(folder) if name != chosen and not name.endswith("/")]
    if result.format == "sb3":
        names = [name for name in names if not stable_baselines.is_read_with_model(name)]
    if others := _holding_state(folder, names) + _holding_series(folder):
        warn(f"Of {folder.where}, only {chosen!r} is read, and not {quoted(others)}. Open a file by its own path.")


def _holding_series(folder: InputFolder) -> list[str]:
    """Return the subfolders that hold numbered checkpoints."""
    found = []
    for subfolder in folder.subfolders()[:_MAX_SNIFFED]:
        with suppress(StorageError):  # one that cannot be listed must not stop the read
            if numbered.series(subfolder):
                found.append(f"{subfolder.name}/")
    return found


def _warn_of_strays(folder: InputFolder, result: Foreign) -> None:
    """Name the files of state that a script has put into one of Orbax's or torch's folders."""
    if result.format not in ("orbax", "dcp"):
        return
    names = [name for name in numbered.candidates(folder) if not name.endswith(("/", ".distcp", ".metadata", ".ocdbt"))]
    if others := _holding_state(folder, names):
        warn(f"The checkpoint in {folder.where} is read without {quoted(others)}. Open a file by its own path.")


def _holding_state(folder: InputFolder, names: list[str]) -> list[str]:
    files = [folder.file(name) for name in names[:_MAX_SNIFFED] if name != "evaluations.npz"]  # which is a log
    return [file.name for file in files if sniff(file) not in (None, "json") or other_format(file)]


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
