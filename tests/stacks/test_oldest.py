"""Whole scripts on the oldest releases. `make test-stacks` runs this file in the environment `oldest`."""

import importlib.metadata

import pytest

from rlstash.tree.releases import OLDEST

IMPORTS = ["torch._dynamo", "flax.training.train_state", "gymnasium"]


@pytest.mark.parametrize(("package", "release"), OLDEST.items())
def test_these_are_the_releases_that_errors_name(package, release):
    assert f"{importlib.metadata.version(package)}.".startswith(f"{release}.")


@pytest.mark.parametrize("program", ["plain_torch.py", "plain_jax.py"])
def test_a_killed_script_goes_on_exactly(launcher, tmp_path, program):
    launcher.assert_exact(tmp_path, program)
