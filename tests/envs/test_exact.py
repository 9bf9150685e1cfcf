"""Each kind of environment, saved in one instance and restored into another, plays the same next 200 steps."""

import pickle

import ale_py
import gymnasium as gym
import mujoco
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import rlstash
from gym_releases import BEFORE_1, FrameStack, StickyAction, autoreset, newest
from rlstash.gym import Resumable
from rlstash.gym.serialized import deserialize, serialize

gym.register_envs(ale_py)
LANDER = newest("LunarLander")
USUAL_MODE = "SameStep" if BEFORE_1 else "NextStep"


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.getbasetemp())  # MuJoCo logs its warnings to a file in the working folder


def kept(observation):
    return np.array(observation)  # a copy, also of the lazy frames that Gymnasium had before 1.0


class Player:
    """A loop and its variables. Its actions come from the action space, whose generator must be restored too."""

    def __init__(self, env):
        self.env, self.started, self.over = env, False, False

    def start(self, seed):
        self.env.action_space.seed(seed)
        self.started, self.over = True, False
        return kept(self.env.reset(seed=seed)[0])

    def step(self):
        if not self.started:
            return [self.start(3), False]
        seen = [kept(self.env.reset()[0])] if self.over else []
        obs, reward, terminated, truncated, info = self.env.step(self.env.action_space.sample())
        ended = bool(np.any(terminated | truncated))
        self.over = ended and np.ndim(terminated) == 0
        episode = [info["episode"][key] for key in "rl"] if "episode" in info else None
        return [*seen, kept(obs), reward, terminated, truncated, episode, ended]


def assert_resumes(make, folder):
    """Saves before the first reset, right after it, in mid-episode, as an episode ends, and in the next one."""
    player, trace, points = Player(make()), [], [0, 1, 8]
    with rlstash.Run(folder, global_rng=False) as run:
        while len(points) == 3 or len(trace) < points[-1] + 200:
            if len(points) == 3 and len(trace) > 8 and trace[-1][-1]:
                points += [len(trace), len(trace) + 12]
            if len(trace) in points:
                run.save(len(trace), {"player": player})
            trace.append(player.step())
    player.env.close()
    for point in points:
        other = Player(make())
        if point in (8, points[3]):  # not new: seeded otherwise, and at the end of an episode of its own
            other.start(99)
            while not other.step()[-1]:
                pass
        rlstash.open(folder, point).restore({"player": other})
        np.testing.assert_equal([other.step() for _ in range(200)], trace[point : point + 200], f"from step {point}")
        other.env.close()


def short(name, **kwargs):
    return gym.make(name, **{"max_episode_steps": 30} | kwargs)


def usual(env, is_in_vector=False):
    if not is_in_vector:
        env = wrappers.RecordEpisodeStatistics(env)
    elif not BEFORE_1:  # then it could not be both inside and outside a vector env
        env = wrappers.RecordEpisodeStatistics(env, stats_key="inner")
    env = wrappers.NormalizeReward(wrappers.NormalizeObservation(env))
    return FrameStack(env, 3)


@pytest.mark.parametrize(
    "name", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]
)
def test_classic_control(name, tmp_path):
    assert_resumes(lambda: usual(short(name)), tmp_path)


@pytest.mark.parametrize("name", ["FrozenLake", "Taxi", "Blackjack", "CliffWalking"])
def test_toy_text(name, tmp_path):
    assert_resumes(lambda: wrappers.RecordEpisodeStatistics(short(newest(name))), tmp_path)


@pytest.mark.parametrize("name", ["FrozenLake-v1", "CartPole-v1", "Blackjack-v1"])
def test_an_env_that_has_drawn_still_saves_and_draws(name, tmp_path):
    first, second = (gym.make(name, render_mode="rgb_array") for _ in range(2))
    first.reset(seed=0)
    picture = first.render()
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"env": first})
    for _ in range(2):  # the second time, the target has drawn too
        rlstash.open(tmp_path).restore({"env": second})
        np.testing.assert_array_equal(second.render(), picture)


@pytest.mark.parametrize(
    "name", [newest("Hopper"), newest("HalfCheetah"), newest("Reacher"), newest("Ant"), newest("Humanoid")]
)
def test_mujoco(name, tmp_path):
    assert_resumes(lambda: short(name), tmp_path)


class Randomised(gym.Wrapper):
    """Changes the model at each reset, holds a view of the data, and reads the last step's contacts."""

    def __init__(self, env):
        super().__init__(env)
        self.model, self.data = env.unwrapped.model, env.unwrapped.data
        self.height, self.torso = self.data.qpos[2:3], self.data.body("torso")

    def reset(self, **kwargs):
        result = self.env.reset(**kwargs)
        self.model.body_mass[1:] *= self.np_random.uniform(0.9, 1.1)
        self.model.geom_friction[:, 0] = self.np_random.uniform(0.5, 1.5)
        self.model.opt.gravity[2] = self.np_random.uniform(-30, -20)
        self.model.opt.timestep = self.np_random.uniform(0.009, 0.011)
        return result

    def step(self, action):
        felt, force = self.height[0] + self.torso.xpos[2] + self.data.contact.pos.sum(), np.zeros(6)
        for index in range(self.data.ncon):
            mujoco.mj_contactForce(self.model, self.data, index, force)
            felt += force.sum()
        obs, reward, *rest = self.env.step(action)
        return obs, reward + felt, *rest


def test_mujoco_with_domain_randomisation_views_and_contacts(tmp_path):
    def make():
        return Randomised(short(newest("Ant"), terminate_when_unhealthy=False))

    assert_resumes(make, tmp_path / "points")
    player, touching = Player(make()), 0
    for _ in range(25):
        player.step()
        other = Player(make())
        deserialize(serialize(player), other)
        touching += player.env.unwrapped.data.ncon > 0
        np.testing.assert_equal(other.step(), player.step())
    assert touching > 5


def test_going_back_to_fewer_contacts_warns_of_nothing(tmp_path):
    model = mujoco.MjModel.from_xml_string(
        '<mujoco><worldbody><geom type="plane" size="1 1 1"/>'
        '<body pos="0 0 .3" euler="20 10 0"><freejoint/><geom type="box" size=".1 .1 .1"/></body></worldbody></mujoco>'
    )
    state = {"model": model, "data": (data := mujoco.MjData(model))}
    while not data.ncon:
        mujoco.mj_step(model, data)
    with rlstash.Run(tmp_path) as run:
        run.save(0, state)
    forces = data.efc_force.copy()
    mujoco.mj_step(model, data, 2000)
    assert data.nefc > 2 * len(forces)
    rlstash.open(tmp_path).restore(state)
    np.testing.assert_array_equal(data.efc_force, forces)


def test_another_mujoco_model_is_refused(tmp_path):
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"data": gym.make(newest("Hopper")).unwrapped.data})
    with pytest.raises(rlstash.StateMismatch, match="MuJoCo model"):
        rlstash.open(tmp_path).restore({"data": gym.make(newest("Ant")).unwrapped.data})


def normalised(envs, mode):
    vector = wrappers if BEFORE_1 else wrappers.vector
    envs = vector.RecordEpisodeStatistics(envs)
    if mode != "NextStep" and not BEFORE_1:
        return envs
    return vector.NormalizeReward(vector.NormalizeObservation(envs))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_sync_vector(mode, tmp_path):
    options = autoreset(mode)
    assert_resumes(lambda: normalised(SyncVectorEnv([lambda: short("CartPole-v1")] * 3, **options), mode), tmp_path)


def test_native_vector(tmp_path):
    options = {"vectorization_mode": "custom"} if BEFORE_1 else {}
    assert_resumes(lambda: gym.make_vec("CartPole-v1", 3, **options), tmp_path)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_make_vec(mode, tmp_path):
    """Before 1.0, it gives other classes than those of `gymnasium.vector`."""
    options = {"wrappers": [Resumable], "vector_kwargs": {"context": "fork"} if mode == "async" else {}}
    assert_resumes(lambda: gym.make_vec("CartPole-v1", 2, mode, **options), tmp_path)


class GlobalNoise(gym.ObservationWrapper):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
        return super().reset(seed=seed, options=options)

    def observation(self, observation):
        return observation + np.float32(np.random.rand() / 100)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("CartPole-v1", USUAL_MODE, {}),
        ("CartPole-v1", USUAL_MODE, {"shared_memory": False}),
        ("CartPole-v1", "SameStep", {"copy": False}),
        (LANDER, USUAL_MODE, {}),
    ],
)
def test_async_vector_with_wrappers_outside_resumable(name, mode, options, tmp_path):
    options = options | autoreset(mode)

    def make():
        return wrappers.TimeLimit(usual(GlobalNoise(Resumable(gym.make(name))), is_in_vector=True), 15)

    assert_resumes(lambda: normalised(AsyncVectorEnv([make] * 2, context="fork", **options), mode), tmp_path)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_async_partial_reset_sees_the_restored_observations(shared_memory, tmp_path):
    options = {"context": "fork", "shared_memory": shared_memory} | autoreset("Disabled")
    first, second = (AsyncVectorEnv([lambda: Resumable(short("CartPole-v1"))] * 2, **options) for _ in range(2))
    first.reset(seed=0)
    first.step([0, 1])
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"envs": first})
    rlstash.open(tmp_path).restore({"envs": second})
    np.testing.assert_equal(*(envs.reset(options={"reset_mask": np.array([True, False])}) for envs in (first, second)))
    first.close()
    second.close()


@pytest.mark.parametrize(
    "make",
    [
        lambda: Resumable(gym.make(LANDER)),
        lambda: usual(Resumable(gym.make(LANDER, continuous=True, enable_wind=True))),
        lambda: Resumable(StickyAction(gym.make(LANDER), 0.3)),  # it draws on the env's generator
        lambda: wrappers.RenderCollection(Resumable(short(LANDER, render_mode="rgb_array")), pop_frames=True),
        lambda: SyncVectorEnv([lambda: Resumable(short(LANDER))] * 2),
    ],
    ids=["plain", "wind", "sticky", "drawn", "vector"],
)
def test_box2d(make, tmp_path):
    assert_resumes(make, tmp_path)


def breakout(**kwargs):
    return gym.make("ALE/Breakout-v5", **{"frameskip": 1, "max_num_frames_per_episode": 300} | kwargs)


def gymnasium_stack(env):
    return FrameStack(wrappers.AtariPreprocessing(env, frame_skip=2), 4)


def sb3_stack(env):
    atari_wrappers = pytest.importorskip("stable_baselines3.common.atari_wrappers")
    return atari_wrappers.AtariWrapper(env, frame_skip=2)  # no-ops, episodic life, fire on reset


@pytest.mark.parametrize(
    "make",
    [
        lambda: breakout(repeat_action_probability=0.0, max_num_frames_per_episode=60),
        lambda: gymnasium_stack(Resumable(breakout(max_num_frames_per_episode=100))),
        lambda: Resumable(sb3_stack(breakout())),
        lambda: sb3_stack(Resumable(breakout(frameskip=(1, 3)))),
    ],
    ids=["not sticky", "inside gymnasium's", "outside sb3's", "inside sb3's"],
)
def test_atari(make, tmp_path):
    assert_resumes(make, tmp_path)


def test_the_held_sticky_action_comes_back():
    """A saved emulator alone gets about one step in four of these wrong."""
    player, other = (Player(Resumable(gym.make("ALE/Pong-v5", frameskip=1, obs_type="ram"))) for _ in range(2))
    player.start(0)
    player.env.reset()  # replaying an unseeded reset need not load the game again
    for _ in range(80):
        player.step()
    for _ in range(16):
        deserialize(pickle.loads(pickle.dumps(serialize(player))), other)
        np.testing.assert_equal([other.step() for _ in range(3)], [player.step() for _ in range(3)])
        other.env.step(2)


@pytest.mark.parametrize("name", ["CartPole-v1", newest("LunarLanderContinuous"), "ALE/Pong-v5"])
def test_resumable_changes_nothing(name):
    bare, wrapped = Player(short(name)), Player(Resumable(short(name)))
    for _ in range(70):
        np.testing.assert_equal(wrapped.step(), bare.step())
        serialize(wrapped)


class Body:
    def __init__(self, place):
        self.place = place


class HomeMade(gym.Env):
    """Builds an object in `reset`, and has real state under names that Gymnasium's own use for drawing."""

    def __init__(self):
        self.action_space, self.observation_space = gym.spaces.Discrete(3), gym.spaces.Box(-99, 99, (), float)
        self.body = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.body, self.clock = Body(self.np_random.normal()), 0
        return np.array(self.body.place), {}

    def step(self, action):
        self.body.place += action - 1
        self.clock += 1
        return np.array(self.body.place), 1.0, self.clock == 20, False, {}


def test_an_object_that_reset_builds(tmp_path):
    assert_resumes(HomeMade, tmp_path)


@pytest.mark.parametrize("count", [1, 3])
def test_another_number_of_envs_is_named(tmp_path, count):
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"envs": gym.make_vec("CartPole-v1", 2, vectorization_mode="sync")})
    with pytest.raises(rlstash.StateMismatch, match=f"'envs': stored 2 environments, but the target has {count}"):
        rlstash.open(tmp_path).restore({"envs": gym.make_vec("CartPole-v1", count, vectorization_mode="sync")})
