"""What a start tells the user: whether it resumed, and whether the next start will find the run."""

import os
import re
import sys
import time
from datetime import UTC, datetime, timedelta

from rlstash.errors import warn
from rlstash.ranks.team import Team
from rlstash.text import by_ranks, encodable

_QUIET = "RLSTASH_QUIET"
_RECENT_MINUTES = 15  # a script may name its run, and then take this long to build its envs
_EPOCH_SECONDS = re.compile(r"(?<!\d)(\d{10})(?:\d{3}){0,3}(?!\d)")
_DATES = "%Y%m%d", "%y%m%d", "%m%d", "%d%m", "%m%d%Y", "%d%m%Y", "%m%d%y", "%d%m%y", "%b%d", "%d%b", "%b%d%Y", "%d%b%Y"


def announce(url: str, ranks: Team, resumed_step: int | None, remarks: list[str]) -> None:
    """Print the line with which a loop or a callback starts. The first rank does so for all."""
    remarks_by_rank = ranks.gather("announce the start", list(map(encodable, remarks)))
    if ranks.rank or os.environ.get(_QUIET, "0") not in ("", "0") or sys.stderr is None:
        return
    if resumed_step is None:
        line = f"rlstash: {url!r} has no checkpoint, so it begins anew"
    else:
        line = f"rlstash: resumed {url!r} from step {resumed_step}"
    line += f", on {ranks.size} ranks." if ranks.size > 1 else "."
    sys.stderr.write(" ".join([line, *by_ranks(remarks_by_rank)]) + "\n")
    sys.stderr.flush()


def warn_if_named_by_time(url: str) -> None:
    if holds_present_time(url):
        warn(
            f"The name of the new run {url!r} holds the present time. If the script makes it from the clock, the next "
            "start will not find this run, and will begin anew. Name it by what stays the same, such as env and seed."
        )


def holds_present_time(url: str) -> bool:
    for seconds in _EPOCH_SECONDS.findall(url):
        if abs(time.time() - int(seconds)) <= 60 * _RECENT_MINUTES:
            return True
    squeezed = re.sub(r"(?<=\d)[hT](?=\d)|[\W_]", "", url)
    last_name = re.sub(r"[-._]", "", url.rstrip("/").rpartition("/")[2])
    for now in (datetime.now(), datetime.now(UTC)):
        if f"{now:%Y%m%d}" in last_name or re.search(rf"(?<!\d){now:%H}([-:_])\d\d\1\d\d(?!\d)", url):
            return True
        moments = [now - timedelta(minutes=ago) for ago in range(_RECENT_MINUTES + 1)]
        if any(moment.strftime(f"{date}%H%M") in squeezed for moment in moments for date in _DATES):
            return True
    return False
