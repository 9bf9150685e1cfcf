"""flashbax's buffer states, whose arrays are new objects at each step."""

import subprocess
import sys
from pathlib import Path

from jax_jobs import Call, JaxJobs

PROGRAM = Path(__file__).parent / "programs" / "flashbax_checks.py"


def test_a_save_writes_only_the_new_rows(tmp_path):
    """It has a process of its own, since other tests fork, which JAX's threads do not survive."""
    done = subprocess.run([sys.executable, PROGRAM, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_sharded_buffer_resumes_and_writes_only_the_new_rows(tmp_path):
    with JaxJobs() as jobs:
        jobs.run(Call(PROGRAM.with_name("flashbax_job.py"), "check", tmp_path), 2)
