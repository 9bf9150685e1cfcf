"""What kind of file this is, told by its first bytes, and what to say of one that is no checkpoint."""

import re

from rlstash.errors import CorruptCheckpoint, UnsupportedFormat
from rlstash.foreign import arrays, pytorch, tf_table
from rlstash.foreign.files import InputFile
from rlstash.foreign.folders import InputFolder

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
    "json": rb'(\xef\xbb\xbf)?\s*\{(\s*"|\}\r?\n)',
    "pointer": rb"model_checkpoint_path:",
    "onnx": rb"\x08[\x02-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]",  # its version, and the tag of a later field
    "index": rb"\0\0[\x02-\x20]\x08",  # a TensorFlow index has its mark at the end, but this is its first entry
}
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
# A file that ends within one of these is cut off.
_STARTS = (b"PK\3\4", b"\x1f\x8b", _HDF5_MAGIC, arrays.NPY_MAGIC, b"\x80\2", b"(dp", b"(lp", b"\0\0\6\x08")
_START_OF_TEXT_PICKLE = rb"\(+[dlci]?|c[a-z_]*[._][\w.]*\n?\w*"
_LARGEST_USER_BLOCK = 1 << 16
_SHORTEST = 10  # bytes; anything shorter that is no text is taken to be cut off
_TEXT = rb"[ -~\s]{3,}"
_NOT_READ = {  # by their first bytes
    "a GGUF model": rb"GGUF",
    "a GGML model": rb"lmgg|fmgg|tjgg",
    "a TensorFlow Lite model": rb".{4}TFL3",
    "an ExecuTorch program": rb".{4}ET\d\d",
    "an ONNX Runtime model (.ort)": rb".{4}ORTM",
    "a TensorRT engine": rb"[fp]trt",
    "a TensorBoard log": rb".{12}\x09.{8}.{0,12}brain\.Event",
    "a Parquet table": rb"PAR1",
    "an Arrow or Feather table": rb"ARROW1|FEA1|\xff{4}.{2}\0\0\x10\0\0\0",
    "an Avro table": rb"Obj\x01",
    "a MATLAB file": rb"MATLAB 5\.0",
    "a NetCDF 3 file": rb"CDF[\x01\x02\x05]",
    "an SQLite database": rb"SQLite format 3\0",
    "a compressed file of joblib before 0.10": rb"ZF0x",
    "an image or a video": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|.{4}ftyp|RIFF",
    "a PDF document": rb"%PDF-",
    "compressed with LZ4": rb"\x04\x22\x4d\x18",
    "compressed with Zstandard": rb"\x28\xb5\x2f\xfd",
    "a 7-Zip archive": rb"7z\xbc\xaf\x27\x1c",
    "a RAR archive": rb"Rar!\x1a\x07",
}
_ARCHIVES_NOT_READ = {  # by their members
    "a torch.export archive": ("archive_format",),
    "an early torch.export archive": ("serialized_exported_program.json",),
    "a torch.package archive": (".data/",),
    "a skops archive": ("schema.json",),
}
_ADVICE = {
    "compressed with LZ4": "Unpack it first, with `lz4 -d`.",
    "compressed with Zstandard": "Unpack it first, with `zstd -d`.",
    "a 7-Zip archive": "Unpack it first.",
    "a RAR archive": "Unpack it first.",
    "a torch.export archive": "Save `torch.export.load(path).state_dict` with `torch.save`.",
}


def sniff(file: InputFile) -> str | None:
    """Return the file's kind: a key of `_SIGNATURES`."""
    kind = kind_of(file.head())
    if kind is None and file.seeks_fast and file.tail(len(tf_table.MAGIC)) == tf_table.MAGIC:
        return "index"
    if kind is None and file.seeks_fast and _is_hdf5_further_on(file):
        return "hdf5"
    return kind


def _is_hdf5_further_on(file: InputFile) -> bool:
    """It may start with a block of the user's own, whose size is a power of two."""
    head = file.head(_LARGEST_USER_BLOCK + len(_HDF5_MAGIC))
    return any(head.startswith(_HDF5_MAGIC, 1 << power) for power in range(10, _LARGEST_USER_BLOCK.bit_length()))


def kind_of(head: bytes) -> str | None:
    for kind, pattern in _SIGNATURES.items():
        if re.match(pattern, head, re.DOTALL):
            return None if kind in ("pickle", "zlib") and _is_prose(head) else kind
    return None


def _is_prose(head: bytes) -> bool:
    """Text can start as those formats do. A text pickle soon notes a value in its memo, or else is very short."""
    is_lines = re.fullmatch(rb"([ -~\t\r]*\n){3,}[ -~]*|x\^[ -~\s]*", head) is not None
    return is_lines and not re.search(rb"p\d+\r?\n|[Rbsat]\.$|\n\(", head)


def other_format(file: InputFile) -> str | None:
    """Name the format of a file that has no reader, if it is a well-known one."""
    head = file.head()
    return next((name for name, pattern in _NOT_READ.items() if re.match(pattern, head, re.DOTALL)), None)


def other_archive(folder: InputFolder) -> str | None:
    """Like `other_format`, for what an archive holds."""
    for name, members in _ARCHIVES_NOT_READ.items():
        if all(member in folder for member in members):
            return name
    return None


def refusal(where: str, format: str) -> UnsupportedFormat:
    advice = _ADVICE.get(format, "rlstash's manual lists the formats that it reads.")
    return UnsupportedFormat(f"{where} is {format}, which rlstash does not read. {advice}")


def why_unreadable(file: InputFile, kind: str | None) -> Exception:
    """Return the error for a file that has no reader. Raise it inside `limits.reading`, which names the file."""
    head = file.head()
    where = file.where
    if not head:
        return CorruptCheckpoint(f"{where} is empty (0 bytes). If it is still being written, wait; else copy it again.")
    if kind == "lfs":
        return UnsupportedFormat(f"{where} is a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`.")
    if kind == "html":
        return UnsupportedFormat(
            f"{where} is an HTML or XML page, not a checkpoint: probably a server's error or sign-in page. "
            "Download it again, from the link to the raw file."
        )
    if format := other_format(file):
        return refusal(where, format)
    if _is_cut_off(head, kind):
        return EOFError(f"it holds only {len(head)} bytes")
    if not head.strip(b"\0"):
        return ValueError("it starts with nothing but zeros, as a crash or an unfinished download leaves a file")
    what = "JSON, but no strategy spec or index of shards" if kind == "json" else "of an unknown format"
    return UnsupportedFormat(
        f"{where} is {what}: it starts with {head[:16]!r}. rlstash's manual lists the formats that it reads."
    )


def _is_cut_off(head: bytes, kind: str | None) -> bool:
    if kind is None and len(head) < _SHORTEST and not re.fullmatch(_TEXT, head):
        return True
    if any(start.startswith(head) for start in _STARTS):
        return True
    return re.fullmatch(_START_OF_TEXT_PICKLE, head) is not None
