"""What `rlstash check` and the script that it starts tell each other, through files in the scratch folder.

A run is named here by its stand-in: see `storage/scratch.py`. Of a run with several ranks, the first tells how it goes.
"""

import os
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from rlstash.run.missing_variables import Observations

_PLAN = "plan"
_EVENTS = "events"


class Moment(NamedTuple):
    run: str
    step: int


class Plan(msgspec.Struct):
    """What one start of the command is to do.

    Attributes:
        saves: the steps to save, for each run. None in the first start, which chooses them as it goes.
        steps: how far the first start goes. None leaves that to the clock.
        late_turns: for the runs that end before that, a turn near the end for it to save, with the next.
        end: the save after which the script is stopped.
        kill: after the first save from here on, the script trains one more turn, which is lost, and is then killed.
        watched: the saves at which the script's variables are observed.
        scrambles: whether a watched resume is followed by seeding the global generators anew.
    """

    saves: dict[str, list[int]] | None = None
    steps: int | None = None
    late_turns: dict[str, int] = {}
    end: Moment | None = None
    kill: Moment | None = None
    watched: list[Moment] = []
    scrambles: bool = False


class Made(msgspec.Struct, tag=True):
    run: str


class Resumed(msgspec.Struct, tag=True):
    run: str


class Saved(msgspec.Struct, tag=True):
    """A save, by the plan or by the script's own call.

    Attributes:
        turn: counts the run's chances to save.
        done: the share of the first start that is behind it.
        is_chosen: whether the plan or the first start's schedule asked for it. If so, it is durable.
        records: how many values each recorded metric is the mean of.
    """

    moment: Moment
    turn: int
    done: float
    is_chosen: bool
    records: dict[str, int]


class LoopStarted(msgspec.Struct, tag=True):
    """A loop that rlstash drives has begun. `has_schedule` says whether it has `every` or `every_seconds`."""

    run: str
    has_schedule: bool


class LoopEnded(msgspec.Struct, tag=True):
    """Such a loop is over. After a `break` or an exit, no save tells how far it got."""

    run: str
    turn: int


class Crashed(msgspec.Struct, tag=True):
    """The script has an uncaught exception, which a pipe or a launcher may keep out of the exit code."""

    error: str


class Warned(msgspec.Struct, tag=True):
    category: str
    message: str


class Observed(msgspec.Struct, tag=True):
    rank: int
    observations: Observations


class Stopped(msgspec.Struct, tag=True):
    """A process waits to be killed, after the save at `moment`. `runs` are those that it or its fellow ranks made."""

    why: Literal["end", "kill"]
    moment: Moment
    runs: list[str]
    process_group: int


Event = Made | Resumed | Saved | LoopStarted | LoopEnded | Crashed | Warned | Observed | Stopped


def prepare(folder: Path, plan: Plan) -> None:
    """Leave the plan for the next start, and forget the last one's events."""
    (folder / _PLAN).write_bytes(msgspec.json.encode(plan))
    (folder / _EVENTS).write_bytes(b"")


def read_plan(folder: Path) -> Plan:
    return msgspec.json.decode((folder / _PLAN).read_bytes(), type=Plan)


def tell(folder: Path, event: Event) -> None:
    """Append it with one write, since the command may have several processes."""
    descriptor = os.open(folder / _EVENTS, os.O_WRONLY | os.O_APPEND)
    try:
        os.write(descriptor, msgspec.json.encode(event) + b"\n")
    finally:
        os.close(descriptor)


def read_events(folder: Path, offset: int) -> tuple[list[Event], int]:
    """Return those from this byte on, and where the next will begin."""
    with open(folder / _EVENTS, "rb") as file:
        file.seek(offset)
        whole_lines, newline, _ = file.read().rpartition(b"\n")
    events: list[Event] = [msgspec.json.decode(line, type=Event) for line in whole_lines.splitlines()]
    return events, offset + len(whole_lines) + len(newline)
