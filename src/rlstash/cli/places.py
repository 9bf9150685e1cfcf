"""The runs and pools that arguments name."""

import os
from typing import TYPE_CHECKING

from rlstash.errors import CheckpointNotFound
from rlstash.storage import Location, locate
from rlstash.store import kind_at

if TYPE_CHECKING:
    from rlstash.pool import Pool


def kind(location: Location) -> str | None:
    """Return "run" or "pool" if the location itself is one."""
    return kind_at(locate(location))


def pool(location: Location) -> "Pool":
    from rlstash.pool import Pool

    found = kind(location)
    if found != "pool":
        advice = " It is a run: try `rlstash ls`." if found == "run" else ""
        raise CheckpointNotFound(f"There is no pool at {os.fspath(location)!r}.{advice}")
    return Pool(location, cache_bytes=0)
