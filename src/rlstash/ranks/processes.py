"""Telling that another rank's process has ended, if it ran on this host. Only Linux shows that."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_STATE, _START_TIME = 0, 19  # among the fields that follow a process's name


class Process(NamedTuple):
    host: str  # equal for processes that see the same pids; empty if unknown
    pid: int
    start_time: str  # since pids are reused


def this_process() -> Process:
    with suppress(OSError):
        host = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
        if os.readlink("/proc/self") == str(os.getpid()):  # or else /proc is that of another namespace
            return Process(host, os.getpid(), _status(os.getpid())[_START_TIME])
    return Process("", os.getpid(), "")


def has_ended(process: Process, own: Process) -> bool:
    if not own.host or process.host != own.host:
        return False
    try:
        status = _status(process.pid)
    except (FileNotFoundError, ProcessLookupError):
        return True
    except OSError:
        return False
    return status[_STATE] in ("Z", "X") or status[_START_TIME] != process.start_time


def _status(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
