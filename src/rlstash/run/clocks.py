"""Telling a recent reading of a clock, which differs at each start, from a number that counts."""

import time
from datetime import datetime

_RECENT_SECONDS = 3600
_TICKS_IN_A_SECOND = 1, 10**3, 10**6, 10**9
# Each with its earliest likely reading. Some count from the machine's start, and any small number would pass for one.
_CLOCKS = {clock: max(clock() - 60, clock() / 2) for clock in (time.time, time.monotonic, time.perf_counter)}


def is_clock_reading(value: object) -> bool:
    if isinstance(value, datetime):
        return 0 <= (datetime.now(value.tzinfo) - value).total_seconds() < _RECENT_SECONDS
    if type(value) is int:
        now = time.time()
        return any((now - _RECENT_SECONDS) * unit < value <= now * unit for unit in _TICKS_IN_A_SECOND)
    if type(value) is not float or value == round(value, 4):
        return False
    return any(max(earliest, clock() - _RECENT_SECONDS) < value <= clock() for clock, earliest in _CLOCKS.items())
