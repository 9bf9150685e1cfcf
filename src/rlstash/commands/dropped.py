"""What the commands that read a whole state do about the parts that `Keep(drop=)` has cut out of it."""

from rlstash.errors import DroppedPart, warn
from rlstash.readers import Reader


def dropped_paths(reader: Reader, part: str | None) -> list[str]:
    """Return the dropped paths within a part. If nothing else is left, return none, so that a read raises."""
    if reader.stored is None or not reader.stored.head.dropped:
        return []
    outline = reader.outline(part)
    paths = [entry.path for entry in outline if entry.kind == "dropped"]
    return paths if len(paths) < len(outline) else []


def warn_of_dropped(reader: Reader, consequence: str) -> None:
    assert reader.stored is not None
    warn(str(DroppedPart.of(reader.stored.head.dropped, consequence, reader.where)))
