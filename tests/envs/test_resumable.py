"""What needs the wrapper, what cannot be exact, and how to go on."""

import copy
import itertools
import os
import pickle
import threading
from types import SimpleNamespace

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv

import rlstash
from gym_releases import BEFORE_1, newest
from rlstash.gym import Resumable

gym.register_envs(ale_py)
LANDER = newest("LunarLander")


def save(folder, env):
    with rlstash.Run(folder) as run:
        run.save(0, {"env": env})


def restore(folder, env):
    rlstash.open(folder).restore({"env": env})
    return env


class Simulator:
    """Stands for a native one: it cannot be saved."""

    def __init__(self):
        self.handle, self.place = threading.Lock(), 0.0


class Native(gym.Env):
    def __init__(self, noisy=False):
        self.action_space = gym.spaces.Dict(push=gym.spaces.Box(-1, 1, ()), gear=gym.spaces.Discrete(3))
        self.observation_space = gym.spaces.Dict(place=gym.spaces.Box(-np.inf, np.inf, (), float))
        self.simulator, self.noisy, self.episodes = Simulator(), noisy, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes += 1
        self.simulator.place = self.np_random.normal() + self.episodes + (options or {}).get("offset", 0)
        return {"place": np.array(self.simulator.place)}, {}

    def step(self, action):
        self.simulator.place += float(action["push"]) * action["gear"] + self.noisy * int.from_bytes(os.urandom(4))
        return {"place": np.array(self.simulator.place)}, 1.0, False, False, {}


class Enclosed(Native):
    """Its simulator is in a closure, where a save cannot even tell that there is one."""

    def __init__(self):
        super().__init__()
        simulator = vars(self).pop("simulator")
        self.find = lambda: simulator

    def __getattr__(self, name):
        if name != "simulator":
            raise AttributeError(name)
        return self.find()


def played(env, steps=5):
    env.reset(seed=0)
    env.reset(options={"offset": 7} if isinstance(env.unwrapped, Native) else None)
    env.action_space.seed(0)
    for _ in range(steps):
        env.step(env.action_space.sample())
    return env


def assert_same_future(first, second):
    for _ in range(2):
        for _ in range(20):
            np.testing.assert_equal(first.step(first.action_space.sample()), second.step(second.action_space.sample()))
        np.testing.assert_equal(first.reset(), second.reset())


@pytest.mark.parametrize(
    "make",
    [
        lambda: gym.make("ALE/Pong-v5"),
        lambda: gym.make(LANDER),
        lambda: gym.make_vec("ALE/Pong-v5", 1),
        lambda: AsyncVectorEnv([lambda: gym.make("CartPole-v1")], context="fork"),
        Native,
    ],
)
def test_without_the_wrapper_the_first_save_names_it(make, tmp_path):
    env = make()
    with pytest.raises(rlstash.UnsupportedState, match=r"rlstash\.gym\.Resumable"):
        save(tmp_path, env)
    assert rlstash.checkpoints(tmp_path) == []
    env.reset(seed=0)  # still usable
    env.close()


@pytest.mark.parametrize("make", [lambda: Resumable(Native()), lambda: Resumable(Enclosed(), method="replay")])
def test_a_users_simulator_is_replayed_and_can_be_saved_again(make, tmp_path):
    env = played(make())
    save(tmp_path / "a", env)
    second = restore(tmp_path / "a", make())
    for each in env, second:
        each.step(each.action_space.sample())
    save(tmp_path / "b", second)
    assert_same_future(env, restore(tmp_path / "b", make()))


class Counting(itertools.count, gym.Env):
    """Its state is in a C base class."""

    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.Discrete(99)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return next(self), 0.0, False, False, {}


def test_an_env_with_a_native_base_is_refused_by_a_loop_and_replayed_by_the_wrapper(tmp_path):
    def train(folder, env, stop):
        seen = []
        env.reset()
        for _ in rlstash.Run(folder).loop(range(stop), every=1):
            seen.append(env.step(0)[0])
        return seen

    with pytest.raises(rlstash.UnsupportedState, match=r"'env'.*rlstash\.gym\.Resumable\(env\)"):
        train(tmp_path / "bare", Counting(), 2)
    train(tmp_path / "wrapped", Resumable(Counting()), 2)
    assert train(tmp_path / "wrapped", Resumable(Counting()), 4) == [0, 1, 2, 3]


class OwnGenerator(Native):
    def __init__(self):
        super().__init__()
        self.simulator.terrain = SimpleNamespace(rng=np.random.RandomState(0))

    def reset(self, **kwargs):
        super().reset(**kwargs)
        self.simulator.place += self.simulator.terrain.rng.normal()
        return {"place": np.array(self.simulator.place)}, {}


def test_a_generator_inside_the_simulator_comes_back(tmp_path):
    env = played(Resumable(OwnGenerator()))
    save(tmp_path, env)
    assert_same_future(env, restore(tmp_path, Resumable(OwnGenerator())))


def test_writing_into_actions_and_observations_does_not_spoil_the_record(tmp_path):
    env, action = Resumable(gym.make(newest("LunarLanderContinuous"))), np.zeros(2, np.float32)
    env.reset(seed=0)
    for _ in range(10):
        action += 0.1
        env.step(action)[0][:] = 0
    env.action_space.seed(0)
    save(tmp_path, env)
    assert_same_future(env, restore(tmp_path, Resumable(gym.make(newest("LunarLanderContinuous")))))


def test_a_replay_that_ends_elsewhere_raises_and_the_same_checkpoint_serves_a_fresh_episode(tmp_path):
    env = played(Resumable(Native(noisy=True)))
    save(tmp_path, env)
    with pytest.raises(rlstash.StateMismatch, match=r'exact resume is not possible.*method="fresh"'):
        restore(tmp_path, Resumable(Native(noisy=True)))
    fresh = restore(tmp_path, Resumable(Native(noisy=True), method="fresh"))
    obs, *rest = fresh.step(fresh.action_space.sample())
    assert (obs["place"], rest) == (env.unwrapped.simulator.place, [0.0, False, True, {}])


@pytest.mark.parametrize("name", ["BipedalWalker-v3", newest("CarRacing")])
def test_what_cannot_be_exact_says_so_at_once(name, tmp_path):
    with pytest.raises(rlstash.UnsupportedState, match=r'exact resume is not possible.*method="fresh"'):
        Resumable(gym.make(name))
    with pytest.raises(rlstash.UnsupportedState, match=r'exact resume is not possible.*method="fresh"'):
        save(tmp_path, gym.make(name))


def test_a_fresh_episode_follows_on_from_the_stored_observation(tmp_path):
    def train(stop):
        env = gym.wrappers.NormalizeObservation(Resumable(gym.make("BipedalWalker-v3"), method="fresh"))
        env.obs_rms.update = lambda _: None
        env = gym.wrappers.RecordEpisodeStatistics(env)
        state = SimpleNamespace(env=env, obs=env.reset(seed=0)[0], rows=[])
        with rlstash.Run(tmp_path) as run:
            for _ in run.steps(state, stop):
                obs, reward, terminated, truncated, info = env.step(np.ones(4))
                state.rows.append((state.obs, reward, obs, terminated, truncated, info.get("episode", {}).get("l")))
                state.obs = env.reset()[0] if terminated or truncated else obs
        return state.rows

    train(5)
    rows = train(9)
    assert [row[4] for row in rows] == [False] * 5 + [True] + [False] * 3
    before, reward, after, terminated, _, length = rows[5]
    assert (reward, terminated, length) == (0.0, False, 6)
    np.testing.assert_array_equal(before, rows[4][2])
    np.testing.assert_array_equal(after, before)
    assert not np.array_equal(rows[6][0], rows[0][0])  # the generator went on, so this is not the first episode again


def test_a_fresh_episode_in_workers(tmp_path):
    first, second = (
        AsyncVectorEnv([lambda: Resumable(gym.make("BipedalWalker-v3"), method="fresh")] * 2, context="fork")
        for _ in range(2)
    )
    first.reset(seed=0)
    obs = first.step(np.ones((2, 4)))[0]
    save(tmp_path, first)
    after, _, _, truncated, info = restore(tmp_path, second).step(np.ones((2, 4)))
    np.testing.assert_array_equal(list(info["final_observation"]) if BEFORE_1 else after, obs)
    assert truncated.all()
    assert not any(second.step(np.ones((2, 4)))[3].any() for _ in range(3))
    first.close()
    second.close()


def test_a_checkpoint_with_no_episode_is_not_taken_for_an_exact_one(tmp_path):
    save(tmp_path, played(Resumable(gym.make(LANDER), method="fresh")))
    with pytest.raises(rlstash.StateMismatch, match="does not hold its episode"):
        restore(tmp_path, Resumable(gym.make(LANDER)))


def test_wrapping_in_mid_episode_is_refused_until_the_next_reset(tmp_path):
    env = Resumable(played(gym.make(LANDER)))
    with pytest.raises(rlstash.UnsupportedState, match="before the first reset"):
        save(tmp_path, env)
    env.reset()
    save(tmp_path, env)
    assert_same_future(env, restore(tmp_path, Resumable(gym.make(LANDER))))


def test_a_workers_refusal_reaches_the_parent_and_the_worker_lives(tmp_path):
    def make():
        env = gym.Wrapper(Resumable(gym.make("CartPole-v1")))
        env.lock = threading.Lock()
        return env

    envs = AsyncVectorEnv([make], context="fork")
    with pytest.raises(rlstash.UnsupportedState, match=r"worker 0.*lock"):
        save(tmp_path, envs)
    envs.reset(seed=0)
    envs.step_async([0])
    with pytest.raises(rlstash.UnsupportedState, match="step_wait"):
        save(tmp_path, envs)
    assert envs.step_wait()[1] == [1.0]
    envs.close()


def test_a_workers_warning_reaches_the_parent(tmp_path):
    def with_a_new_attribute():
        env = Resumable(gym.make("CartPole-v1"))
        env.unwrapped.wind = 3
        return env

    old = AsyncVectorEnv([lambda: Resumable(gym.make("CartPole-v1"))], context="fork")
    new = AsyncVectorEnv([with_a_new_attribute], context="fork")
    save(tmp_path, old)
    with pytest.warns(rlstash.InexactWarning, match="Worker 0.*wind"):
        restore(tmp_path, new)
    old.close()
    new.close()


def test_other_workers_than_those_saved_are_refused(tmp_path):
    one, two = (AsyncVectorEnv([lambda: Resumable(gym.make("CartPole-v1"))] * n, context="fork") for n in (1, 2))
    save(tmp_path, one)
    with pytest.raises(rlstash.StateMismatch, match=r"stored 1 environments.*has 2"):
        restore(tmp_path, two)
    one.close()
    two.close()


@pytest.mark.parametrize("name", ["CartPole-v1", LANDER])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env)), lambda e: e.spec.make()])
def test_a_copy_is_resumable_and_independent(name, clone, tmp_path):
    original = Resumable(gym.make(name, max_episode_steps=999))
    env = played(clone(original), 0)
    assert original.unwrapped._np_random is None
    save(tmp_path, env)
    other = restore(tmp_path, clone(original))
    np.testing.assert_equal(other.step(0), env.step(0))


def test_wrong_arguments():
    with pytest.raises(ValueError, match="method must be"):
        Resumable(gym.make("CartPole-v1"), method="exact")
    with pytest.raises(TypeError, match="wrap each environment"):
        Resumable(gym.make_vec("CartPole-v1", 2))
