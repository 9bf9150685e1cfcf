"""An env whose objects come and go with its episodes resumes with no registration, wherever it runs."""

import gymnasium as gym
import numpy as np
import pytest

import rlstash
from rlstash.gym import Resumable


class Coin:
    def __init__(self, env):
        self.env = env
        self.worth = env.np_random.random()

    def reward(self):
        return self.worth * self.env.place


class Trap(Coin):
    def reward(self):
        return -self.worth


class Corridor(gym.Env):
    def __init__(self):
        self.action_space = gym.spaces.Discrete(2)
        self.observation_space = gym.spaces.Discrete(9)
        self.cells = []
        self.held = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        kinds = self.np_random.choice([Coin, Trap, None], 9)
        self.cells = [kind and kind(self) for kind in kinds]
        self.place = 0
        self.held = None
        return self.place, {}

    def step(self, action):
        self.place += 1
        if action and self.cells[self.place]:
            self.held = self.cells[self.place]
            self.cells[self.place] = None
        return self.place, self.held.reward() if self.held else 0.0, self.place == 8, False, {}


def in_sb3_workers():
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    return vec_env.SubprocVecEnv([Corridor] * 3, start_method="fork")


def started(envs, seed, steps):
    if hasattr(envs, "env_method"):
        envs.seed(seed)
        envs.reset()
    else:
        envs.reset(seed=seed)
    play(envs, steps)
    return envs


def play(envs, steps):
    return [envs.step(np.ones(3, int))[:3] for _ in range(steps)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: gym.vector.SyncVectorEnv([Corridor] * 3),
        lambda: gym.vector.SyncVectorEnv([lambda: Resumable(Corridor(), method="replay")] * 3),
        lambda: gym.vector.AsyncVectorEnv([lambda: Resumable(Corridor())] * 3, context="fork"),
        in_sb3_workers,
    ],
    ids=["here", "replayed", "in workers", "in sb3's workers"],
)
def test_a_resume_makes_and_drops_them_and_a_restore_does_not(make, tmp_path):
    envs = started(make(), 0, 22)
    other = started(make(), 10, 5)
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"envs": envs})
    with pytest.raises(rlstash.StateMismatch, match=r"Coin|Trap"):  # the file may be a stranger's
        rlstash.open(tmp_path).restore({"envs": other})
    with rlstash.Run(tmp_path) as run:
        run.resume({"envs": other})
    np.testing.assert_equal(play(other, 30), play(envs, 30))
    envs.close()
    other.close()
