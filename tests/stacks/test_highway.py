import pytest

IMPORTS = ["highway_env"]


@pytest.mark.parametrize("task", ["highway-fast-v0", "intersection-v0"])
def test_traffic_that_a_fresh_env_lacks_is_rebuilt(launcher, tmp_path, task):
    launcher.assert_exact(tmp_path, "highway.py", task)
