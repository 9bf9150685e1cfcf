import copy

import gymnasium as gym
import numpy as np
import pytest
from minigrid import wrappers

import rlstash
from rlstash.gym import Resumable

IMPORTS = ["minigrid", "rlstash.gym"]


@pytest.mark.parametrize(
    "args",
    [
        ("MiniGrid-DoorKey-6x6-v0", "sync", "bare"),
        ("MiniGrid-KeyCorridorS3R2-v0", "sync", "replay"),
        ("BabyAI-PutNextLocalS5N3-v0", "async", "auto"),
    ],
    ids=" ".join,
)
def test_a_killed_run_is_exact(launcher, tmp_path, args):
    launcher.assert_exact(tmp_path, "minigrid_q_learning.py", *args)


def play(env, steps):
    seen = []
    for action in np.random.default_rng(steps).choice([0, 1, 2, 2, 3, 3, 4, 5], steps):
        obs, reward, terminated, truncated, _ = env.step(int(action))
        seen.append(copy.deepcopy((obs, reward, terminated, truncated)))
        if terminated or truncated:
            seen.append(env.reset()[0])
    return seen


def assert_restores(make, folder):
    env, other = make(), make()
    env.reset(seed=0)
    other.reset(seed=1)
    play(env, 55)
    play(other, 12)
    with rlstash.Run(folder) as run:
        run.save(0, {"env": env})
    rlstash.open(folder).restore({"env": other})
    np.testing.assert_equal(play(other, 50), play(env, 50))


@pytest.mark.parametrize("method", [None, "auto", "replay"])
@pytest.mark.parametrize(
    "name",
    [
        "MiniGrid-Dynamic-Obstacles-8x8-v0",
        "MiniGrid-MultiRoom-N4-S5-v0",
        "MiniGrid-ObstructedMaze-1Dlhb-v0",
        "BabyAI-MiniBossLevel-v0",
    ],
)
def test_another_layout_gives_way(name, method, tmp_path):
    def make():
        env = gym.make(name, max_steps=30)
        return Resumable(env, method=method) if method else env

    assert_restores(make, tmp_path)


@pytest.mark.parametrize(
    "wrapper",
    [
        wrappers.ReseedWrapper,
        wrappers.RGBImgPartialObsWrapper,
        wrappers.OneHotPartialObsWrapper,
        wrappers.FlatObsWrapper,
        wrappers.DictObservationSpaceWrapper,
        wrappers.SymbolicObsWrapper,
        wrappers.DirectionObsWrapper,
    ],
)
def test_wrappers(wrapper, tmp_path):
    assert_restores(lambda: wrapper(gym.make("MiniGrid-DoorKey-5x5-v0", max_steps=30)), tmp_path)
