"""Each example, killed with `kill -9` and started with the same command, ends as its unbroken run does."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import processes
import rlstash

EXAMPLES = Path(__file__).parents[2] / "examples"
BUDGETS = {
    "dqn_atari": "--steps 700 --save-every 60 --buffer-size 200 --learning-starts 40 --train-every 20 "
    "--target-every 100 --batch-size 4 --explore-steps 1400",
    "ppo_jax": "--updates 30 --save-every 3",
}


@pytest.mark.parametrize(("name", "kill_at"), [("dqn_atari", 250), ("ppo_jax", 10)])
def test_a_killed_run_ends_where_an_unbroken_one_does(name, kill_at, tmp_path):
    def command(folder):
        return [sys.executable, EXAMPLES / f"{name}.py", "--location", tmp_path / folder, *BUDGETS[name].split()]

    unbroken = subprocess.check_output(command("unbroken"), text=True).splitlines()
    step = next(step for line in unbroken if (step := int(line.split()[1])) >= kill_at)
    processes.kill_at(f"step {step} ", *command("killed")[1:])
    saved = rlstash.open(tmp_path / "killed").step
    assert 0 < saved < rlstash.open(tmp_path / "unbroken").step

    result = subprocess.run(command("killed"), capture_output=True, text=True, check=True)
    assert "Warning" not in result.stderr
    assert unbroken[-1].startswith("digest ")
    assert result.stdout.splitlines() == [x for x in unbroken[:-1] if int(x.split()[1]) > saved] + unbroken[-1:]
    np.testing.assert_equal(*(rlstash.open(tmp_path / folder).arrays() for folder in ("killed", "unbroken")))
    if name == "ppo_jax":
        assert float(unbroken[-2].split()[-1]) > 100  # random play scores about 22


def test_the_atari_buffer_gives_back_the_stacks_that_the_env_gave():
    example = runpy.run_path(str(EXAMPLES / "dqn_atari.py"))
    env, buffer, seen = example["make_env"]("ALE/Breakout-v5"), example["ReplayBuffer"](30), []
    obs = env.reset(seed=0)[0]
    for step in range(45):  # past the end of the ring, with an episode of two steps among the others
        next_obs, done = env.step(1)[0], step in (19, 21, 35)
        buffer.add(obs[-1], step, 0, done)  # the action names the step
        seen.append((obs, next_obs))
        obs = env.reset()[0] if done else next_obs
    np.random.seed(0)
    batch = [column.numpy() for column in buffer.sample(200)]
    assert set(batch[1]) == set(range(18, 44))
    for obs, step, _, next_obs, done in zip(*batch, strict=True):
        assert np.array_equal(obs, seen[step][0])
        assert done or np.array_equal(next_obs, seen[step][1])
