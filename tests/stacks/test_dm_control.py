import copy

import gymnasium as gym
import numpy as np
import pytest
import shimmy
from dm_control import manipulation, suite

import rlstash
from rlstash.gym import Resumable
from rlstash.tree.adapters.dm_control import Physics

IMPORTS = ["dm_control.suite", "dm_control.manipulation", "shimmy", "rlstash.gym"]


def save(folder, env):
    with rlstash.Run(folder) as run:
        run.save(0, {"env": env})


@pytest.mark.parametrize("kind", ["bare", "shimmy", "composer"])
def test_a_killed_run_is_exact(launcher, tmp_path, kind):
    launcher.assert_exact(tmp_path, "dm_control_reinforce.py", kind)


def play(env, steps):
    spec = env.action_spec()
    actions = np.random.default_rng(steps).uniform(spec.minimum, spec.maximum, (steps, *spec.shape))
    return [copy.deepcopy(env.step(action)[1:]) for action in actions]


@pytest.mark.parametrize(
    "task",
    [
        ("cheetah", "run"),
        ("quadruped", "fetch"),  # many contacts, and actuators that have a state
        ("cartpole", "swingup"),  # Runge-Kutta
        # These change the model at each reset.
        ("reacher", "hard"),
        ("point_mass", "hard"),
        ("swimmer", "swimmer6"),
        ("stacker", "stack_2"),
    ],
    ids="-".join,
)
def test_a_suite_task_plays_on_through_its_next_reset(task, tmp_path):
    env, other = (suite.load(*task, task_kwargs={"random": seed}) for seed in (0, 1))
    env.reset()
    env.reset()
    play(env, 40)
    play(other, 15)
    save(tmp_path, env)
    rlstash.open(tmp_path).restore({"env": other})
    for _ in range(2):
        np.testing.assert_equal(play(other, 30), play(env, 30))
        np.testing.assert_equal(other.reset().observation, env.reset().observation)


def test_a_checkpoint_of_get_state_alone_opens_and_warns(tmp_path, monkeypatch):
    env, other = (suite.load("cartpole", "swingup") for _ in range(2))
    env.reset()
    with monkeypatch.context() as patch:  # as rlstash 0.1 saved it
        for name in "info", "extra", "left_out":
            patch.setattr(Physics, name, lambda self, physics: None)
        save(tmp_path, env)
    with pytest.warns(rlstash.InexactWarning, match="only a part of dm_control's physics"):
        rlstash.open(tmp_path).restore({"env": other})
    np.testing.assert_array_equal(other.physics.get_state(), env.physics.get_state())


def test_through_shimmy_in_workers(tmp_path):
    def make():
        return Resumable(shimmy.DmControlCompatibilityV0(suite.load("reacher", "hard", {"time_limit": 0.2})))

    envs, others = (gym.vector.AsyncVectorEnv([make] * 2, context="fork") for _ in range(2))
    envs.reset(seed=0)
    for _ in range(15):
        envs.step(np.ones((2, 2)))
    save(tmp_path, envs)
    rlstash.open(tmp_path).restore({"env": others})
    for _ in range(15):
        np.testing.assert_equal(others.step(np.ones((2, 2)))[:4], envs.step(np.ones((2, 2)))[:4])
    envs.close()
    others.close()


def test_a_replay_of_a_later_episode_through_shimmy(tmp_path):
    """With its textures, the physics is too large to be copied at each reset. The task's generator lies beside it."""
    env, other = (Resumable(gym.make("dm_control/reacher-easy-v0"), method="replay") for _ in range(2))
    env.reset(seed=0)
    env.reset()
    env.step(np.ones(2))
    save(tmp_path, env)
    rlstash.open(tmp_path).restore({"env": other})
    np.testing.assert_equal([other.step(np.ones(2)), other.reset()], [env.step(np.ones(2)), env.reset()])


def test_composer_is_refused_by_name(tmp_path):
    env = manipulation.load("reach_site_features")
    advice = r"Resumable\(shimmy.DmControlCompatibilityV0\(env\)\)"
    with pytest.raises(rlstash.UnsupportedState, match=f"'env': a composer environment.*{advice}"):
        save(tmp_path, env)
    with pytest.raises(TypeError, match="DmControlCompatibilityV0"):
        Resumable(env)


class AroundComposer(gym.Env):
    """As agents' own code wraps it. The generator is the inner env's."""

    def __init__(self):
        self.inner = manipulation.load("lift_large_box_features", seed=0)

    def reset(self, *, seed=None, options=None):
        return dict(self.inner.reset().observation), {}

    def step(self, action):
        time_step = self.inner.step(action)
        return dict(time_step.observation), time_step.reward, False, time_step.last(), {}


def test_composer_in_an_env_of_ones_own(tmp_path):
    env, other = Resumable(AroundComposer()), Resumable(AroundComposer())
    push = np.full(9, 0.3)
    for _ in range(3):
        env.reset()
    env.step(push)
    save(tmp_path, env)
    rlstash.open(tmp_path).restore({"env": other})
    np.testing.assert_equal([other.step(push), other.reset()], [env.step(push), env.reset()])

    fresh = Resumable(AroundComposer(), method="fresh")
    rlstash.open(tmp_path).restore({"env": fresh})
    assert fresh.step(push)[1:4] == (0.0, False, True)
