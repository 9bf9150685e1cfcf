"""Running a script in a real process. As in pytest's own, a StashWarning that the test does not expect is an error."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

PRELUDE = """\
import os, signal, sys, time, warnings
import numpy as np
import rlstash
warnings.simplefilter("error", rlstash.StashWarning)
"""


def start(code, *args, warns=None, through=(), **options):
    """Start `code`. A StashWarning whose text matches the pattern `warns` is printed, and not raised.

    `through` is a command that runs Python, such as `unshare`.
    """
    prelude = PRELUDE
    if warns is not None:
        prelude += f"warnings.filterwarnings('always', {f'.*(?:{warns})'!r}, rlstash.StashWarning)\n"
    command = [*through, sys.executable, "-u", "-c", prelude + textwrap.dedent(code), *map(str, args)]
    folders = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, env=environment, **pipes | options)


def finish(process, code=0, warns=None):
    """Wait for the end, check the exit code and the warnings, and return the lines printed."""
    out, err = process.communicate(timeout=120)
    assert process.returncode == code, err
    # One that is raised in a thread, in a child or at exit leaves the exit code as it is.
    assert not re.search(r"^rlstash\.errors\.\w+Warning: ", err or "", re.MULTILINE), err
    if warns is not None:
        assert re.search(f"Warning: .*(?:{warns})", err), f"No warning matches {warns!r}: {err}"
    return out.splitlines()


def run(code, *args, exit=0, warns=None):
    return finish(start(code, *args, warns=warns), exit, warns)


def expect(process, line):
    got = process.stdout.readline().strip()
    assert got == line, got or process.stderr.read()


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def kill_at(pattern, script, *args, settled=False):
    """Run a script until it prints a line that matches, `kill -9` it there, and return that line.

    The process sends the signal itself, since one from outside could come after its end. With `settled`, it first waits
    for its background writes, so that what survives is the same each time.
    """
    code = f"""
        import builtins, re, runpy
        from rlstash.pool import outbox
        from rlstash.store import in_flight

        def say_and_die(*words, say=print, **options):
            say(*words, **options)
            if words and re.match({pattern!r}, str(words[0])):
                if {settled}:
                    in_flight.join_all()
                    outbox._flush_all()
                os.kill(os.getpid(), signal.SIGKILL)

        builtins.print = say_and_die
        del sys.argv[0]
        runpy.run_path(sys.argv[0], run_name="__main__")
    """
    return next(line for line in run(code, script, *args, exit=-signal.SIGKILL) if re.match(pattern, line))
