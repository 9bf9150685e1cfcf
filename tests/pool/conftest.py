import itertools
import subprocess
import sys
import textwrap

import pytest

import rlstash

PRELUDE = """
import json, os, signal, sys, time, warnings
import numpy as np
import rlstash

warnings.simplefilter("error", rlstash.StashWarning)
LOCATION, *ARGS = sys.argv[1:]

def die():
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "pool"


@pytest.fixture
def pool(folder):
    with rlstash.Pool(folder) as pool:
        yield pool


@pytest.fixture
def start(tmp_path, folder):
    """Start a program in a new process. It finds the pool at LOCATION, and further arguments in ARGS."""
    started, numbers = [], itertools.count()

    def start(code, *args, location=folder):
        script = tmp_path / f"program_{next(numbers)}.py"
        script.write_text(PRELUDE + textwrap.dedent(code))
        command = [sys.executable, script, location, *map(str, args)]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        with process:
            pass


@pytest.fixture
def run(start):
    """Run such a program to its end, and return what it printed."""

    def run(code, *args, status=0, **options):
        process = start(code, *args, **options)
        output, _ = process.communicate()
        assert process.returncode == status
        return output

    return run


@pytest.fixture
def flip():
    def flip(path):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)

    return flip
