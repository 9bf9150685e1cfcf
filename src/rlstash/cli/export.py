"""`export`: its arguments and output. commands/exporting.py does the work."""

from pathlib import Path

from rlstash.cli import output
from rlstash.commands import exporting
from rlstash.readers import Reader

_SUFFIXES = {".safetensors": "safetensors", ".npz": "npz", ".pt": "torch", ".pth": "torch"}


def format_of(file: str) -> str | None:
    return _SUFFIXES.get(Path(file).suffix.lower())


def export(checkpoint: Reader, part: str | None, file: str, format: str) -> None:
    with output.progress("Exporting"):
        exported = exporting.export(checkpoint, part, file, format)
    stored = checkpoint.stored
    whose = f" of rank {stored.rank}" if stored and stored.ranks > 1 else ""
    output.say(f"Wrote {output.count(exported.arrays, 'array')}{whose} to {file}, {output.size(exported.size)}.")
