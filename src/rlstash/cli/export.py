"""`export`: its arguments and output. commands/exporting.py and exporting_folder.py do the work."""

import os
from pathlib import Path

from rlstash.cli import output
from rlstash.commands import exporting, exporting_folder
from rlstash.readers import Reader

_SUFFIXES = {".safetensors": "safetensors", ".npz": "npz", ".pt": "torch", ".pth": "torch"}


def format_of(file: str) -> str | None:
    return _SUFFIXES.get(Path(file).suffix.lower())


def is_folder(file: str) -> bool:
    return file.endswith(("/", os.sep)) or not Path(file).suffix or os.path.isdir(file)


def export_folder(checkpoint: Reader, part: str | None, folder: str, base: str | None) -> None:
    with output.progress("Exporting") as progress:
        exported = exporting_folder.export(checkpoint, part, folder, base, progress)
    which = f" of {exported.part!r}" if exported.part else ""
    output.say(f"Wrote {output.count(exported.arrays, 'array')}{which} to {folder}, {output.size(exported.size)}.")


def export(checkpoint: Reader, part: str | None, file: str, format: str) -> None:
    with output.progress("Exporting"):
        exported = exporting.export(checkpoint, part, file, format)
    stored = checkpoint.stored
    whose = f" of rank {stored.rank}" if stored and stored.ranks > 1 else ""
    output.say(f"Wrote {output.count(exported.arrays, 'array')}{whose} to {file}, {output.size(exported.size)}.")
