"""Real jax.distributed jobs on loopback. Each rank is a fork of a process that has done the imports."""

import faulthandler
import functools
import gc
import importlib
import json
import os
import pickle
import runpy
import signal
import socket
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

import processes
import rlstash

LOOPBACK = "127.0.0.1"
_RANK_SECONDS = 200  # after which a rank that hangs says where, and ends


class Outcome(NamedTuple):
    code: int
    result: object  # None unless the function returned
    lines: list
    stderr: str


class Call:
    """A function of a file, which each rank runs as its script."""

    def __init__(self, program, function, *args, **options):
        self.program = str(program)
        self.function = function
        self.args = args
        self.options = options

    def __call__(self):
        return runpy.run_path(self.program, run_name="__main__")[self.function](*self.args, **self.options)


class JaxJobs:
    """As in pytest, a StashWarning that nothing expects is an error."""

    def __init__(self, imports=()):
        code = f"import jax_jobs; jax_jobs.serve({['jax', *imports]!r})"
        self._server = processes.start(code, through=["env", "JAX_PLATFORMS=cpu"], stderr=None, start_new_session=True)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        os.killpg(self._server.pid, signal.SIGKILL)
        self._server.communicate()

    def run(self, call, size, devices=1):
        """Return what the call returns on each rank."""
        outcomes = self.outcomes(call, size, devices)
        assert not any(outcome.code for outcome in outcomes), described(outcomes)
        return [outcome.result for outcome in outcomes]

    def outcomes(self, call, size, devices=1, kills_survivors=False):
        """Return how each rank ended. A job of one process does without jax.distributed.

        Args:
            devices: how many each process has.
            kills_survivors: end the job once a rank has been killed, as a scheduler does.
        """
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "call").write_bytes(pickle.dumps(call))
            job = {"folder": folder, "size": size, "devices": devices, "port": _free_port()}
            print(json.dumps([job, kills_survivors]), file=self._server.stdin, flush=True)
            codes = json.loads(self._server.stdout.readline())
            return [_outcome(Path(folder, str(rank)), code) for rank, code in enumerate(codes)]


def described(outcomes):
    return "\n".join(f"rank {rank} ended with {each.code}:\n{each.stderr}" for rank, each in enumerate(outcomes))


def _free_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def _outcome(stem, code):
    result = stem.with_suffix(".result")
    lines = stem.with_suffix(".out").read_text().splitlines()
    stderr = stem.with_suffix(".err").read_text()
    return Outcome(code, pickle.loads(result.read_bytes()) if result.exists() else None, lines, stderr)


def serve(imports):
    for name in imports:
        importlib.import_module(name)
    assert not sys.modules["jax._src.xla_bridge"]._backends, "an import has started JAX's threads, so a fork could hang"
    gc.freeze()  # or each rank's exit would walk, and so copy, all that is imported
    for line in sys.stdin:
        job, kills_survivors = json.loads(line)
        ranks = []
        for rank in range(job["size"]):
            ranks.append(os.fork())
            if ranks[-1] == 0:
                return _become_rank(rank, **job)  # and end as a script does, through the exit handlers
        print(json.dumps(_exit_codes(ranks, kills_survivors)))


def _exit_codes(ranks, kills_survivors):
    codes = {}
    while len(codes) < len(ranks):
        pid, status = os.wait()
        codes[pid] = os.waitstatus_to_exitcode(status)
        if kills_survivors and codes[pid] == -signal.SIGKILL:
            for survivor in set(ranks) - set(codes):
                os.kill(survivor, signal.SIGKILL)
    return [codes[pid] for pid in ranks]


def _become_rank(rank, folder, size, devices, port):
    for number, suffix in (1, "out"), (2, "err"):
        os.dup2(os.open(f"{folder}/{rank}.{suffix}", os.O_WRONLY | os.O_CREAT), number)
    faulthandler.dump_traceback_later(_RANK_SECONDS, exit=True)
    np.random.seed()  # as in a new process
    warnings.simplefilter("error", rlstash.StashWarning)
    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={devices}"
    if size > 1:
        _join(rank, size, f"{LOOPBACK}:{port}")
    result = pickle.loads(Path(folder, "call").read_bytes())()
    Path(folder, f"{rank}.result").write_bytes(pickle.dumps(result))


def _join(rank, size, address):
    import jax
    from jax._src.lib import xla_client

    native = xla_client._xla
    # Gloo would listen on the address of the host's name.
    native.make_gloo_tcp_collectives = functools.partial(native.make_gloo_tcp_collectives, hostname=LOOPBACK)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    # With the first four arguments given, no release looks for a cluster.
    jax.distributed.initialize(address, size, rank, [0], coordinator_bind_address=address)
