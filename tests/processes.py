"""Running a script in a real process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

PRELUDE = "import os, signal, sys, time\nimport numpy as np\nimport rlstash\n"


def start(code, *args, **options):
    command = [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(code), *map(str, args)]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, env=environment, **pipes | options)


def finish(process, code=0):
    """Wait for the end, check the exit code, and return the lines printed."""
    out, err = process.communicate(timeout=120)
    assert process.returncode == code, err
    return out.splitlines()


def run(code, *args, exit=0):
    return finish(start(code, *args), exit)


def expect(process, line):
    got = process.stdout.readline().strip()
    assert got == line, got or process.stderr.read()
