"""RLlib's algorithms, on the new API stack."""

import re

import pytest

from servers import private_ray

IMPORTS = ["torch._dynamo", "ray.rllib.algorithms.dqn", "ray.rllib.algorithms.ppo"]
PROGRAM = "rllib_algorithm.py"


@pytest.fixture(scope="module", autouse=True)
def node():
    """RLlib needs a cluster even with no remote part, and would start one for each program."""
    with private_ray() as patch:
        from ray.cluster_utils import Cluster

        nodes = Cluster()
        try:
            nodes.add_node(num_cpus=1, include_dashboard=False, node_ip_address="127.0.0.1")
            patch.setenv("RAY_ADDRESS", nodes.address)
            yield
        finally:
            nodes.shutdown()


@pytest.mark.parametrize("setup", ["dqn", "two agents"])
def test_an_algorithm_in_one_process_is_exact(launcher, tmp_path, setup):
    launcher.assert_exact(tmp_path, PROGRAM, setup, kills=[3])


def test_remote_env_runners_are_named_and_the_rest_comes_back(launcher, tmp_path):
    warning = r"'algo' has parts in other processes.*env runners' envs.*use config\.env_runners\(num_env_runners=0\)"
    # In training, a remote runner's filter may lag behind the local one's, which is the one that is saved.
    killed = launcher.run(PROGRAM, tmp_path, "remote", kill_at=3, warns=warning)
    assert re.search(f"InexactWarning: {warning}", killed.stderr)
    resumed = launcher.run(PROGRAM, tmp_path, "remote", "remote runner", warns=warning)
    assert resumed.code == 0, resumed.stderr
    assert list(resumed.lines) == ["step 3", "step 4", "end"]
    assert resumed.lines["step 3"] == killed.lines["step 3"]  # which is printed before that step's training
