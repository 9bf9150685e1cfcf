"""flashbax's buffer states, whose arrays are new objects at each step."""

import subprocess
import sys
from pathlib import Path

PROGRAM = Path(__file__).parent / "programs" / "flashbax_checks.py"


def test_a_save_writes_only_the_new_rows(tmp_path):
    """It has a process of its own, since other tests fork, which JAX's threads do not survive."""
    done = subprocess.run([sys.executable, PROGRAM, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
