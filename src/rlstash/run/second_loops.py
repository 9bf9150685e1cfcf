"""Noticing a second loop on one run. It would resume from the first one's checkpoint, and take those steps for done."""

import traceback
import weakref
from types import CodeType, FrameType
from typing import Any

from rlstash.errors import warn
from rlstash.run.checkpoint_manager import CheckpointManager
from rlstash.run.clocks import is_clock_reading
from rlstash.script import frames, kinds
from rlstash.script.scopes import Scope
from rlstash.tree import settings

_first_loops: weakref.WeakKeyDictionary[CheckpointManager, tuple[CodeType, int]] = weakref.WeakKeyDictionary()
_last_starts: dict[str, "LoopStart"] = {}  # by location


class LoopStart:
    """Make it before the resume, which changes the variables."""

    def __init__(self, manager: CheckpointManager, scope: Scope) -> None:
        self._url = manager.url
        # By identity, since a notebook's cell that runs again has other code that is equal.
        self._calls = [(id(frame.f_code), frame.f_code, line) for frame, line in traceback.walk_stack(scope.frame)]
        self._settings = _settings_of(scope.frame)
        place = scope.code, scope.head
        if _first_loops.setdefault(manager, place) != place and not scope.is_a_cell():
            self._warn()

    def check(self, is_done: bool) -> None:
        """Warn where `for seed in seeds:` around the loop gives each seed the results of the first."""
        last = _last_starts.get(self._url)
        _last_starts[self._url] = self
        if is_done and last is not None and last._calls == self._calls and last._settings != self._settings:
            self._warn()

    def _warn(self) -> None:
        warn(
            f"The run {self._url!r} has had a loop already. This one resumes from that one's checkpoint, and takes its "
            "steps for done. Put run.loop around the outermost loop, or give each a run of another name."
        )


def _settings_of(frame: FrameType) -> str:
    variables = frames.of_frame(frame)
    tables = [settings.entries(table) for value in variables.values() for table in kinds.settings_in(value)]
    return ascii([each for table in (variables, *tables) for each in table.values() if _is_a_setting(each)])


def _is_a_setting(value: Any) -> bool:
    is_small_number = type(value) in (bool, int, float) and abs(value) < 1e300
    return type(value) is str or (is_small_number and not is_clock_reading(value))
