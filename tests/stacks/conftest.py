"""Tests of other people's libraries. `make test-stacks` runs them, in the environment `libraries`."""

import os

import pytest

from killed_programs import Launcher

os.environ["MUJOCO_GL"] = "disable"


@pytest.fixture(scope="module")
def launcher(request):
    """Starts programs with the test file's `IMPORTS` loaded already, since they take longer than the training."""
    with Launcher(request.module.IMPORTS) as launcher:
        yield launcher
