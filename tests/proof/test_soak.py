import subprocess
import sys
from pathlib import Path


def test_a_short_soak():
    command = [sys.executable, Path(__file__).parents[1] / "soak.py", "25"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stderr) == (0, "")
    assert "soak: 25 kills of the trainer\n" in result.stdout
