"""What the commands that read a whole state do about the parts that `Keep(drop=)` has cut out of it."""

from rlstash.errors import DroppedPart, warn
from rlstash.readers import Reader


def paths_to_skip(reader: Reader, part: str | None, consequence: str) -> list[str]:
    """Return the dropped paths within a part, and warn of them. If nothing else is left, return none: a read raises."""
    if reader.stored is None or not reader.stored.head.dropped:
        return []
    outline = reader.outline(part)
    paths = [entry.path for entry in outline if entry.kind == "dropped"]
    if not paths or len(paths) == len(outline):
        return []
    warn(str(DroppedPart.of(reader.stored.head.dropped, consequence, reader.where)))
    return paths
