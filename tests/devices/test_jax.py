"""JAX chooses its devices once in a process, so these checks have one of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).parent / "programs" / "jax_checks.py"
NO_SUCH_PLATFORM = 77


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_arrays_on_devices(tmp_path, platform):
    """An array on two CPU devices takes the path of one on a GPU."""
    environment = os.environ | {
        "JAX_PLATFORMS": platform,
        "XLA_FLAGS": "--xla_force_host_platform_device_count=2",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    done = subprocess.run([sys.executable, PROGRAM, tmp_path], env=environment, capture_output=True, text=True)
    if done.returncode == NO_SUCH_PLATFORM and platform != "cpu":
        pytest.skip("this JAX was built without CUDA")
    assert done.returncode == 0, done.stderr
