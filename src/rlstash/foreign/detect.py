"""Choosing the reader: for a file by its content, and for a folder or an archive by what is in it."""

import codecs
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rlstash.errors import CheckpointNotFound, CorruptCheckpoint, DamageWarning, UnsupportedFormat, warn
from rlstash.foreign import arrays, dopamine, hdf5, numbered, nxdo, pytorch, rllib, stable_baselines, tf_bundle
from rlstash.foreign.files import File
from rlstash.foreign.folders import Folder, open_tar, open_zip
from rlstash.foreign.layouts import recognise
from rlstash.foreign.limits import reading
from rlstash.foreign.result import Foreign, described
from rlstash.foreign.unpickle import Unpickler
from rlstash.foreign.values import Lazy, named_dtype

_SIGNATURES = {  # tried in order, on a file's first bytes
    "safetensors": rb'.{4}\0{4}\{\s*["}]',  # first, since the length before it can look like anything
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "gzip": rb"\x1f\x8b",
    "hdf5": rb"(.{512})?\x89HDF\r\n\x1a\n",
    "npy": re.escape(arrays.NPY_MAGIC),
    "torch": pytorch.SIGNATURE,
    "tar": rb".{257}ustar",
    "zlib": rb"x[\x01\x5e\x9c\xda]",
    "bz2": rb"BZh[1-9]1AY&SY",
    "xz": rb"\xfd7zXZ\0|\x5d\0\0..\xff{8}",
    "lfs": rb"version https://(git-lfs|hawser)",
    "html": rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--|error)",
    # Protocols 0 and 1 have no mark, so these are the ways that one can start.
    "pickle": rb"\x80[\x02-\x05]|\(*([ci][\w.]+\n[\w.]+\n|[}\]]q|[ILF]-?\d\S*\n[^\n]|S['\"]|V[^\n]*\np\d|N\.|\)\.)"
    rb"|\(+([dl][p.(SVI]|[KMJGUTX\x88\x89N)].*t)",
    # Inside any lists, and maps keyed by small numbers: a map with a text key, or one of flax's arrays.
    "msgpack": rb"([\x91-\x9f]|[\x81-\x8f][\0-\x7f])*"
    rb"(([\x81-\x8f]|\xde..|\xdf....)[\xa1-\xbf\xd9]|(\xd8|\xc7.|\xc8..|\xc9....)\x01\x93)",
    "json": rb'(\xef\xbb\xbf)?\s*\{\s*"',
    "pointer": rb"model_checkpoint_path:",
    "index": rb"\0\0[\x02-\x20]\x08",  # a TensorFlow index has its mark at the end, but this is its first entry
}
_STARTS = (b"PK\3\4", b"\x1f\x8b", b"\x89HDF\r\n\x1a\n", arrays.NPY_MAGIC, b"\x80\2", b"(dp", b"(lp", b"\0\0\6\x08")
_NOTHING = Folder("its archive", "", lambda path: [], dict[str, File]().__getitem__)


def sniff(file: File) -> str | None:
    head = file.head()
    kind = next((kind for kind, pattern in _SIGNATURES.items() if re.match(pattern, head, re.DOTALL)), None)
    return "index" if kind is None and file.seeks_fast and file.tail(8) == tf_bundle.MAGIC else kind


def read_file(file: File, beside: Folder = _NOTHING, step: int | None = None) -> Foreign:
    """`beside` is the file's folder, for the formats that take several files."""
    with reading(file.where):
        match kind := sniff(file):
            case "gzip" | "zlib" | "bz2" | "xz":
                return read_file(file.decompressed(kind), beside, step)
            case "zip" | "tar":
                return _read_archive(open_zip(file) if kind == "zip" else open_tar(file), step)
            case "safetensors":
                return arrays.read_safetensors(file)
            case "hdf5":
                return hdf5.read_hdf5(file)
            case "npy":
                records = arrays.read_npy_records(file)
                return described("npy", file.where, records[0] if len(records) == 1 else records)
            case "torch":
                return recognise("torch", file, pytorch.read_legacy(file))
            case "pickle":
                reader = Unpickler(file)
                data, *more = reader.load_all()
                data = [data, *more] if more else data
                _add_trax_arrays(data, file, beside)
                return recognise("joblib" if reader.has_inline_arrays else "pickle", file, data)
            case "msgpack":
                return recognise("flax", file, arrays.read_msgpack(file))
            case "index":
                return tf_bundle.read_bundle(file, beside)
            case "pointer":
                return read_entry(beside, _pointed_at(file))
            case "json" if isinstance((spec := file.json()).get("metadata"), dict) and "id" in spec:
                return nxdo.read_strategy(file, spec, beside, read_file)
        raise _unreadable(file, kind)


def read_entry(folder: Folder, name: str, step: int | None = None) -> Foreign:
    """Read the file, subfolder or TensorFlow prefix `name`."""
    prefix = numbered.BUNDLE_PART.sub("", name)
    if f"{prefix}.index" in folder and (name not in folder or prefix != name):
        name = f"{prefix}.index"
    elif name not in folder and f"{name}/" in folder:
        name += "/"
    elif name not in folder or re.search(r"\.data-\d+-of-\d+$", name):
        if any(each.startswith(f"{prefix}.data-") for each in folder.names):
            folder.file(f"{prefix}.index")  # says that it is missing
        longer = [each for each in folder.names if each.startswith(f"{name}.")]  # SB3 lets users leave out ".zip"
        advice = f"Did you mean {_some(longer)}?" if longer else "Check the path."
        raise CheckpointNotFound(f"There is no file or folder {folder.where}/{name}. {advice}")
    result = (
        read_folder(folder.folder(name), step) if name.endswith("/") else read_file(folder.file(name), folder, step)
    )
    return with_step(result, name)


def with_step(result: Foreign, name: str) -> Foreign:
    result.step = numbered.step_in(name) if result.step is None else result.step
    return result


def read_folder(folder: Folder, step: int | None = None) -> Foreign:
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


def descend(folder: Folder) -> Folder:
    """Go from an experiment's folder to that of its checkpoints."""
    inside = "checkpoints/" in folder and not whole_reader(folder) and not numbered.series(folder)
    return folder.folder("checkpoints") if inside else folder


def whole_reader(folder: Folder) -> Callable[[Folder], Foreign] | None:
    """Return the reader for a folder whose files are the parts of one checkpoint."""
    if "data.pkl" in folder and ("version" in folder or ".data/" in folder):
        return lambda folder: recognise("torch", folder.file("data.pkl"), pytorch.read_archive(folder))
    if all(name in folder for name in ("storages", "tensors", "pickle")):
        return lambda folder: recognise("torch", folder.file("pickle"), pytorch.read_tar(folder))
    if "data" in folder and ("parameter_list" in folder or "parameters" in folder):
        return stable_baselines.read_sb2
    if "_stable_baselines3_version" in folder or ("data" in folder and "policy.pth" in folder):
        return lambda folder: stable_baselines.read_sb3(folder, read_file)
    return (lambda folder: rllib.read_folder(folder, read_file)) if rllib.is_checkpoint(folder) else None


def _read_archive(folder: Folder, step: int | None) -> Foreign:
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


def _read_numbered(folder: Folder, series: dict[int, str], step: int | None) -> Foreign:
    if step is not None and step not in series:
        raise CheckpointNotFound(f"{folder.where} has no checkpoint {step}. Its steps are {_some(list(series))}.")
    errors = []
    for number in reversed(series) if step is None else [step]:
        try:
            result = read_entry(folder, series[number])
        except CorruptCheckpoint as error:  # nothing marks these files complete, so the newest may be half written
            errors.append(error)
            continue
        if errors:
            warn(f"Using step {number}, since a newer one cannot be read: {errors[0]}", DamageWarning)
        result.step = number
        return _with_normaliser(result, folder, f"_{number}_steps")
    raise errors[0]


def _read_only_entry(folder: Folder, step: int | None) -> Foreign:
    """Read the one checkpoint in a folder, leaving aside logs and the like."""
    names = numbered.candidates(folder)
    names = [name for name in names if not numbered.COMPANION.search(name)] or names
    files = [name for name in names if not name.endswith("/")]
    if len(names) > 1 and len(files) <= 20:
        files = [name for name in files if sniff(folder.file(name)) not in (None, "json")]
        usual = [name for name in names if name in ("variables/", "pyt_save/")]
        names = usual or files or [name for name in names if name.endswith("/")]
    if len(names) == 1:
        return _with_normaliser(read_entry(folder, names[0], step), folder, "")
    if not folder.names:
        raise CheckpointNotFound(f"{folder.where} is empty, or does not exist. Check the path.")
    raise CheckpointNotFound(
        f"{folder.where} holds {'several things that may be checkpoints' if names else 'no checkpoint'}: found "
        f"{_some(names or folder.names)}. Give the path of the one that you want."
    )


def _with_normaliser(result: Foreign, folder: Folder, mark: str) -> Foreign:
    """Add the `VecNormalize` that Stable-Baselines3's callback or zoo saved beside a model."""
    if result.format == "sb3" and "normalizer" not in result.data:
        for place in [folder] if mark else [folder, *folder.subfolders()]:
            for name in place.names:
                if re.search(rf"vec_?normalize{mark}\.pkl$", name, re.IGNORECASE):
                    result.data["normalizer"] = read_file(place.file(name)).data
                    return result
    return result


def _pointed_at(file: File) -> str:
    """Return the base name in TensorFlow's `checkpoint` file, whose paths are those of the training machine."""
    path = codecs.escape_decode(re.findall(rb'"([^\r\n]*)"', file.read(file.budget.max_text))[0])[0]
    return re.split(r"[/\\]", path.decode(errors="replace"))[-1]


def _add_trax_arrays(data: Any, file: File, beside: Folder) -> None:
    """From 2021, Trax keeps a gzip level where the arrays were, and the arrays in files beside the pickle."""

    def records(suffix: str) -> list[Any]:
        packed = beside.file(f"{stem}.{suffix}.npy.gz")
        with reading(packed.where):
            inner = packed.decompressed("gzip") if sniff(packed) == "gzip" else packed
            found = arrays.read_npy_records(inner) if inner.head(1) else []
        bfloat16 = named_dtype("bfloat16")
        return [Lazy(bfloat16, a.shape, lambda raw: raw.view(bfloat16), (a,)) if a.dtype == "u2" else a for a in found]

    if isinstance(data, dict) and type(data.get("flat_weights")) is int:
        stem = file.name.removesuffix(".pkl")
        data["flat_weights"] = records("weights")
        count = sum(name.startswith(f"{stem}.opt_slots") for name in beside.names)
        data["slots_per_task"] = [records(f"opt_slots{task}") for task in range(count)]


def _unreadable(file: File, kind: str | None) -> Exception:
    head, where = file.head(), file.where
    if not head:
        return CorruptCheckpoint(f"{where} is empty (0 bytes). If it is still being written, wait; else copy it again.")
    if kind == "lfs":
        return UnsupportedFormat(f"{where} is a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`.")
    if kind == "html":
        return UnsupportedFormat(
            f"{where} is an HTML or XML page, not a checkpoint: probably a server's error or sign-in page. "
            "Download it again, from the link to the raw file."
        )
    short = len(head) < 10 and kind is None and not re.fullmatch(rb"[ -~\s]{3,}", head)
    if (
        short
        or any(start.startswith(head) for start in _STARTS)
        or re.fullmatch(rb"\(+[dlci]?|c[a-z_]*[._][\w.]*\n?\w*", head)
    ):
        return EOFError(f"it holds only {len(head)} bytes")
    if not head.strip(b"\0"):
        return ValueError("it starts with nothing but zeros, as a crash or an unfinished download leaves a file")
    if head.startswith(b"\x04\x22\x4d\x18"):
        return UnsupportedFormat(f"{where} is compressed with LZ4. Unpack it first, with `lz4 -d`.")
    return UnsupportedFormat(
        f"{where} is {'JSON, but no strategy spec' if kind == 'json' else 'of an unknown format'}: it starts with "
        f"{head[:16]!r}. See docs/foreign.md for the formats that rlstash reads."
    )


def _some(items: list[Any]) -> str:
    return ", ".join(map(repr, items[:12])) + (f" and {len(items) - 12} more" if len(items) > 12 else "")
