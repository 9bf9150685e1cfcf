"""Training programs that are run unbroken, and again with `kill -9`.

A program takes its run's folder as its first argument. It prints "step N: ..." in each step, and "end: ..." at last.
"""

import gc
import hashlib
import importlib
import json
import os
import re
import runpy
import signal
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

import processes
import rlstash
from rlstash.store import in_flight

PROGRAMS = Path(__file__).parent / "stacks" / "programs"


def fingerprint(*arrays):
    """A short text that changes with any bit of the arrays, tensors or numbers."""
    digest = hashlib.sha256()
    for array in arrays:
        if hasattr(array, "detach"):
            array = array.detach().cpu()
        assert np.asarray(array).dtype != object, array
        digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()[:16]


class Outcome(NamedTuple):
    code: int
    lines: dict  # what follows "step N" or "end", by that label
    stderr: str


class Launcher:
    """Two processes that have done the imports and nothing else. Each start of a program is a fork of one, in turn.

    They hash text differently, as any two starts do.
    """

    def __init__(self, imports):
        code = f"import killed_programs; killed_programs.serve({list(imports)!r})"
        self._servers = [
            processes.start(code, through=["env", f"PYTHONHASHSEED={seed}"], stderr=None, start_new_session=True)
            for seed in (1, 2)
        ]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for server in self._servers:
            os.killpg(server.pid, signal.SIGKILL)
            server.communicate()

    def run(self, program, *args, kill_at=None, warns=None):
        """Run a file of `PROGRAMS`, or any path. A StashWarning is an error, unless it matches `warns`."""
        self._servers.reverse()
        server = self._servers[0]
        with tempfile.TemporaryDirectory() as folder:
            argv = [str(PROGRAMS / program), *map(str, args)]
            request = {"argv": argv, "folder": folder, "kill_at": kill_at, "warns": warns}
            print(json.dumps(request), file=server.stdin, flush=True)
            reply = next(line for line in server.stdout if line.startswith("exit code "))
            printed, stderr = Path(folder, "stdout").read_text(), Path(folder, "stderr").read_text()
        assert not re.search(r"^rlstash\.errors\.\w+Warning: ", stderr, re.MULTILINE), stderr
        lines = dict(re.findall(r"^(step \d+|end): (.*)$", printed, re.MULTILINE))
        return Outcome(int(reply.split()[-1]), lines, stderr)

    def assert_exact(self, folder, program, *args, kills=(3, 6), warns=None):
        """Kill it after it has printed each of these steps. Every start must print what the unbroken run does."""
        unbroken = self.run(program, folder / "unbroken", *args, warns=warns)
        assert unbroken.code == 0, unbroken.stderr
        assert "end" in unbroken.lines
        first_step = next(iter(unbroken.lines))

        for start, kill_at in enumerate([*kills, None]):
            outcome = self.run(program, folder / "killed", *args, kill_at=kill_at, warns=warns)
            assert outcome.code == (0 if kill_at is None else -signal.SIGKILL), outcome.stderr
            assert (first_step in outcome.lines) == (start == 0), "it began anew"
            assert outcome.lines == {label: unbroken.lines.get(label) for label in outcome.lines}
        assert "end" in outcome.lines


def serve(imports):
    for name in imports:
        importlib.import_module(name)
    jax_has_started = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)
    assert not jax_has_started, "one of the imports starts JAX's threads, so a fork could hang"
    gc.freeze()  # or each program's exit would walk, and so copy, all that is imported
    for line in sys.stdin:
        child = os.fork()
        if child == 0:
            return _become_program(**json.loads(line))
        _, status = os.waitpid(child, 0)
        print("\nexit code", os.waitstatus_to_exitcode(status))


def _become_program(argv, folder, kill_at, warns):
    os.chdir(folder)
    for number, name in (1, "stdout"), (2, "stderr"):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), number)
    np.random.seed()  # as in a new process
    warnings.simplefilter("error", rlstash.StashWarning)
    if warns is not None:
        warnings.filterwarnings("always", f"(?s).*(?:{warns})", rlstash.StashWarning)

    def print_and_die(*words, **options):
        print(*words, **options)
        if words and str(words[0]).startswith(f"step {kill_at}:"):
            in_flight.join_all()  # so that what survives is the same each time
            os.kill(os.getpid(), signal.SIGKILL)

    sys.argv = argv
    runpy.run_path(argv[0], {"print": print_and_die}, run_name="__main__")
