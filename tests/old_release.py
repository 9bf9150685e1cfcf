"""A process of release 0.1, whose code comes from git's history, or one of today's code that is driven the same way."""

import io
import json
import os
import subprocess
import sys
import tarfile
import textwrap
from contextlib import contextmanager
from pathlib import Path

import pytest

import rlstash

RELEASE_0_1 = "666ff39"
_SERVER = """
import json, os, sys, warnings
import numpy as np
import rlstash

assert rlstash.__file__.startswith(sys.argv[1])
replies, sys.stdout = sys.stdout, sys.stderr


def tell(*message):
    print(json.dumps(message), file=replies, flush=True)


def pause():
    tell("paused", None)
    sys.stdin.readline()


while line := sys.stdin.readline():
    code, values = json.loads(line)
    globals().update(values, result=None)
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            exec(code)
        except BaseException as error:
            result = f"{type(error).__name__}: {error}"
    tell("done", [result, [str(each.message) for each in caught if each.category is not ResourceWarning]])
"""


class Process:
    def __init__(self, popen):
        self._popen = popen

    def run(self, code, on_pause=None, **values):
        """Run `code`, which has `values` as variables, and call `on_pause` whenever it calls `pause()`.

        Return its variable `result`, or else its error as text. A warning fails the test.
        """
        self._send([textwrap.dedent(code), values])
        while True:
            kind, reply = json.loads(self._popen.stdout.readline())
            if kind == "done":
                result, warnings = reply
                assert warnings == []
                return result
            try:
                on_pause()
            finally:
                self._send(None)

    def _send(self, message):
        print(json.dumps(message, default=str), file=self._popen.stdin, flush=True)


@contextmanager
def process_of(source):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(source), str(Path(__file__).parent)])}
    command = [sys.executable, "-c", _SERVER, source]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as popen:
        try:
            yield Process(popen)
        finally:
            popen.kill()


def todays_source():
    return Path(rlstash.__file__).parents[1]


@pytest.fixture(scope="session")
def released_source(tmp_path_factory):
    command = ["git", "-C", Path(__file__).parents[1], "archive", RELEASE_0_1, "src"]
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"git's history lacks release 0.1 ({RELEASE_0_1})")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        for member in filter(tarfile.TarInfo.isfile, files):
            path = folder / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(files.extractfile(member).read())
    return folder / "src"
