"""What a callback changed comes back, and what the script changed counts or is warned of."""

import itertools
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common import callbacks, noise, utils, vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

import rlstash
from rlstash.sb3 import Resume
from rlstash.sb3.state import TrainingState
from sb3_runs import HAS_N_STEP_RETURNS, digest, envs, newest, off_policy, small, small_ppo

HAS_SCHEDULE_CLASSES = hasattr(utils, "FloatSchedule")
NO_SCHEDULE_CLASSES = "before SB3 2.7, schedules are functions, which cannot be changed in place"
if HAS_SCHEDULE_CLASSES:
    ConstantSchedule, FloatSchedule, LinearSchedule = utils.ConstantSchedule, utils.FloatSchedule, utils.LinearSchedule
else:
    ConstantSchedule, FloatSchedule, LinearSchedule = utils.constant_fn, utils.get_schedule_fn, utils.get_linear_fn


class Act(callbacks.BaseCallback):
    """Changes the model once. The change is in no attribute, so it is no part of the state."""

    change = None

    def _on_step(self):
        if self.num_timesteps == 10:
            Act.change(self.model)
        return True


class Idle(callbacks.BaseCallback):
    def __init__(self, options):
        super().__init__()
        self.options = options

    def _on_step(self):
        return True


def learn(model, location, total, *others):
    with rlstash.Run(location) as run:
        return model.learn(total, [*others, Resume(run, every=32)])


def ppo(env=None, **options):
    return small_ppo(env, n_epochs=1, **options)


def dqn(**options):
    return DQN("MlpPolicy", envs("CartPole-v1"), **off_policy(**options))


def td3(count=1, **options):
    return TD3("MlpPolicy", envs("Pendulum-v1", count), **off_policy(**options))


def gaussian(sigma):
    return noise.NormalActionNoise(np.zeros(1), np.full(1, sigma))


def setting(**values):
    return lambda model: vars(model).update(values)


def set_rate(rate):
    def change(model):
        model.learning_rate = rate
        model._setup_lr_schedule()

    return change


def weaken_pushes(model):
    for env in model.env.envs:
        env.unwrapped.force_mag = 3.0


def shorten_horizon(model):
    model.gamma = model.rollout_buffer.gamma = model.rollout_buffer.gae_lambda = 0.5


CHANGES = {
    "rate": (ppo, set_rate(0.01)),
    "rate to a schedule": (ppo, set_rate(LinearSchedule(0.01, 0.0, 1.0))),
    "rate from a schedule": (lambda: ppo(learning_rate=LinearSchedule(0.1, 0.0, 1.0)), set_rate(0.01)),
    "rate from a function": (lambda: ppo(learning_rate=lambda left: 0.1 * left), set_rate(0.01)),
    "bare schedule": (ppo, setting(lr_schedule=ConstantSchedule(0.01))),
    "schedule in place": (ppo, lambda model: setattr(model.lr_schedule.value_schedule, "val", 0.01)),
    "clip": (ppo, setting(clip_range=FloatSchedule(1e-4), clip_range_vf=FloatSchedule(1e-4))),
    "no clip": (lambda: ppo(clip_range_vf=1e-4), setting(clip_range_vf=None)),
    "gamma": (ppo, shorten_horizon),
    "curriculum": (ppo, weaken_pushes),
    "exploration": (dqn, setting(exploration_schedule=FloatSchedule(LinearSchedule(1.0, 0.5, 1.0)))),
    "train_freq": (dqn, setting(train_freq=TrainFreq(2, TrainFrequencyUnit.STEP))),
    "new noise": (td3, setting(action_noise=gaussian(0.5))),
    "no noise": (lambda: td3(action_noise=gaussian(0.5)), setting(action_noise=None)),
    "other noise": (
        lambda: td3(action_noise=gaussian(0.5)),
        lambda model: setattr(model, "action_noise", noise.OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_a_callback_changed_comes_back(tmp_path, monkeypatch, name):
    if name == "schedule in place" and not HAS_SCHEDULE_CLASSES:
        pytest.skip(NO_SCHEDULE_CLASSES)
    make, change = CHANGES[name]
    monkeypatch.setattr(Act, "change", change)
    unbroken = digest(learn(make(), tmp_path, 64, Act()))
    with rlstash.Run(tmp_path) as run:
        run.rewind(rlstash.checkpoints(run)[0].step)
    assert digest(learn(make(), tmp_path, 64, Act())) == unbroken


def test_a_function_that_a_callback_put_in_is_warned_of(tmp_path, monkeypatch):
    monkeypatch.setattr(Act, "change", lambda model: setattr(model, "clip_range", lambda left: 0.01))
    learn(ppo(), tmp_path, 32, Act())
    with pytest.warns(rlstash.InexactWarning) as caught:
        learn(ppo(), tmp_path, 48, Act())
    (message,) = (str(each.message) for each in caught if "function in 'model/clip_range'" in str(each.message))
    assert f"{ConstantSchedule.__name__} or {LinearSchedule.__name__}" in message


@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_a_schedule_from_sb3s_older_functions_comes_back(tmp_path, monkeypatch):
    monkeypatch.setattr(Act, "change", setting(clip_range=utils.get_schedule_fn(utils.get_linear_fn(0.5, 0.0, 1.0))))
    learn(ppo(), tmp_path, 32, Act())
    assert learn(ppo(), tmp_path, 48, Act()).clip_range(0.5) == 0.25


@pytest.mark.skipif(not HAS_SCHEDULE_CLASSES, reason=NO_SCHEDULE_CLASSES)
def test_a_callbacks_own_schedule_comes_back(tmp_path):
    class Decay(Idle):
        def _on_rollout_end(self):
            self.options["rates"][0].val /= 2

    learn(ppo(), tmp_path, 32, Decay({"rates": [ConstantSchedule(8.0)]}))
    decay = Decay({"rates": [ConstantSchedule(8.0)]})
    learn(ppo(), tmp_path, 48, decay)
    assert decay.options["rates"][0].val == 1.0


def pendulum(subproc=False, **arguments):
    return ppo(envs("Pendulum-v1", subproc=subproc, env_kwargs=arguments))


def her(goals):
    buffer = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": {"n_sampled_goal": goals}}
    return DQN("MultiInputPolicy", BitFlippingEnv(4, max_steps=5), **buffer, **off_policy())


EDITS = {  # how to make the model from a value, two values, and where the value acts
    "train_freq": (lambda x: dqn(train_freq=x), 4, 2, lambda model: model.train_freq.frequency),
    "exploration": (lambda x: dqn(exploration_final_eps=x), 0.1, 0.2, lambda model: model.exploration_schedule(0)),
    "sigma": (lambda x: td3(2, action_noise=gaussian(x)), 0.1, 0.3, lambda m: m.action_noise.noises[1]._sigma[0]),
    "noise": (lambda x: td3(action_noise=x and gaussian(x)), None, 0.3, lambda model: model.action_noise._sigma[0]),
    "rate": (lambda x: ppo(learning_rate=x), 0.1, 0.2, lambda model: model.policy.optimizer.param_groups[0]["lr"]),
    "clip": (lambda x: ppo(clip_range=x), 0.1, 0.3, lambda model: model.clip_range(1)),
    "value clip": (lambda x: ppo(clip_range_vf=x), None, 0.3, lambda model: model.clip_range_vf(1)),
    "rate to a function": (
        lambda x: ppo(learning_rate=(lambda _: x) if x > 0.1 else 0.1),
        0.1,
        0.2,
        lambda model: model.lr_schedule(1),
    ),
    "gamma": (lambda x: ppo(gamma=x), 0.9, 0.5, lambda model: model.rollout_buffer.gamma),
    "n_steps": (lambda x: ppo(n_steps=x), 8, 16, lambda model: model.rollout_buffer.pos),
    "g": (lambda x: pendulum(g=x), 10.0, 3.0, lambda model: model.env.envs[1].unwrapped.g),
    "time limit": (
        lambda x: pendulum(max_episode_steps=x),
        9,
        30,
        lambda model: model.env.envs[0].env._max_episode_steps,
    ),
    "normalizer": (
        lambda x: ppo(vec_env.VecNormalize(envs("CartPole-v1"), clip_obs=x)),
        10.0,
        2.0,
        lambda model: model.env.clip_obs,
    ),
    "optimizer": (
        lambda x: ppo(policy_kwargs={"net_arch": [8], "optimizer_kwargs": {"weight_decay": x}}),
        0.0,
        0.5,
        lambda model: model.policy.optimizer.param_groups[0]["weight_decay"],
    ),
    "critic's optimizer": (
        lambda x: td3(policy_kwargs={"net_arch": [8], "optimizer_kwargs": {"betas": x}}),
        (0.9, 0.99),
        (0.5, 0.6),
        lambda model: model.critic.optimizer.param_groups[0]["betas"],
    ),
    "entropy": (
        lambda x: SAC("MlpPolicy", "Pendulum-v1", **off_policy(ent_coef=x)),
        0.25,
        0.5,
        lambda model: model.ent_coef_tensor.item(),
    ),
    "buffer": (her, 4, 1, lambda model: model.replay_buffer.n_sampled_goal),
    "buffer's gamma": (lambda x: dqn(n_steps=3, gamma=x), 0.9, 0.5, lambda model: model.replay_buffer.gamma),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_setting_counts_and_so_does_the_next_edit(tmp_path, name):
    if name == "buffer's gamma" and not HAS_N_STEP_RETURNS:
        pytest.skip("before SB3 2.7 there are no n-step returns, so no replay buffer has a gamma")
    make, old, new, read = EDITS[name]
    learn(make(old), tmp_path, 32)
    assert read(learn(make(new), tmp_path, 64)) == new
    assert read(learn(make(new), tmp_path, 96)) == new
    if name not in ("noise", "value clip", "rate to a function"):
        assert read(learn(make(old), tmp_path, 128)) == old


def test_a_callbacks_nested_settings_count_beside_its_state(tmp_path):
    class Count(Idle):
        def _on_rollout_end(self):
            self.options["seen"] += 1

    learn(ppo(), tmp_path, 32, Count({"seen": 0, "at": [1, 2], "limits": {"low": 1, "old": 0}}))
    count = Count({"seen": 0, "at": [1, 2, 3], "limits": {"low": 2, "new": {"x": 1}}})
    learn(ppo(), tmp_path, 48, count)
    assert count.options == {"seen": 3, "at": [1, 2, 3], "limits": {"low": 2, "new": {"x": 1}}}


def test_an_edit_of_what_training_changed_is_warned_of(tmp_path, monkeypatch):
    monkeypatch.setattr(Act, "change", setting(ent_coef=0.5))
    learn(ppo(ent_coef=0.1), tmp_path, 32, Act())
    with pytest.warns(rlstash.InexactWarning, match=r"'model/ent_coef' \(0.1 to 0.2\), which training has changed"):
        assert learn(ppo(ent_coef=0.2), tmp_path, 48, Act()).ent_coef == 0.5


def test_an_edit_in_a_worker_is_warned_of_at_each_resume(tmp_path):
    learn(pendulum(subproc=True), tmp_path, 16).env.close()
    learn(pendulum(subproc=True), tmp_path, 32).env.close()
    for total in 48, 64:
        with pytest.warns(rlstash.InexactWarning, match=r"workers/0/.*/g' \(10.0 to 3.0\)"):
            env = learn(pendulum(subproc=True, g=3.0), tmp_path, total).env
        assert env.get_attr("g") == [10.0, 10.0]
        env.close()


class Walker:
    def __init__(self):
        self.place = 0

    def move_to(self, place):
        self.place = place


class Field(gym.Env):
    """Two fields never start alike, since `random` counts."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (1,)), gym.spaces.Discrete(2)
    random = itertools.count()

    def __init__(self, size=3):
        self.size = size
        self.slope = 1.0
        drawn = self.draw()
        self.wind, self.rain = drawn, drawn + 1
        self.made = time.time_ns()
        self.walker = Walker()
        self.cells = np.zeros(size)
        self.notes = {}
        self.walls, pits = [], {}
        for index in range(size):
            self.walls.append(self.draw())
            pits[index] = self.draw()
        self.pits = pits

    def draw(self):
        return next(self.random)

    def reset(self, *, seed=None, options=None):
        self.goal = next(Field.random)
        self.cells[0] = self.goal
        self.notes["goal"] = self.goal
        self.walker.move_to(self.goal)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 0.0, False, False, {}


def test_what_differs_by_chance_is_no_edit_though_training_left_it_alone(tmp_path):
    class Draw(callbacks.BaseCallback):
        def __init__(self):
            super().__init__()
            self.offset = next(Field.random)

        def _on_training_start(self):
            self.first_weights = torch.cat([each.detach().flatten() for each in self.model.policy.parameters()])

        def _on_step(self):
            return True

    def train(total, seed):
        field, draw = Field(), Draw()
        learn(ppo(field, seed=seed, batch_size=8), tmp_path, total, draw)
        values = field.wind, field.rain, field.made, field.goal, field.cells[0], field.notes, field.walker.place
        return values, field.walls, field.pits, draw.offset, draw.first_weights.tolist()

    assert train(16, seed=1) == train(32, seed=2) == train(48, seed=None)


@pytest.mark.parametrize("name", ["FrozenLake", "Taxi", "Blackjack", "MountainCar", "Hopper"])
def test_an_unseeded_script_resumes_exactly_and_in_silence(tmp_path, name):
    def model():
        env = vec_env.DummyVecEnv([lambda: gym.wrappers.FlattenObservation(gym.make(newest(name)))] * 2)
        return ppo(vec_env.VecFrameStack(vec_env.VecNormalize(vec_env.VecMonitor(env)), 2), seed=None)

    unbroken = digest(learn(model(), tmp_path, 64))
    with rlstash.Run(tmp_path) as run:
        run.rewind(32)
    assert digest(learn(model(), tmp_path, 64)) == unbroken


def test_an_env_keeps_what_its_stored_state_depends_on_and_warns(tmp_path):
    def train(total, size=3, slope=1.0):
        field = Field(size)
        field.slope = slope
        learn(ppo(field, batch_size=8), tmp_path, total)
        return field.size, len(field.cells), field.slope

    train(16)
    with pytest.warns(rlstash.InexactWarning, match=r"size' \(3 to 5\)"):
        assert train(32, size=5) == (3, 3, 1.0)
    with pytest.warns(rlstash.InexactWarning, match=r"slope' \(1.0 to 2.0\)"):
        assert train(48, slope=2.0) == (3, 3, 1.0)


@pytest.mark.parametrize(("seed", "g"), [(None, 3.0), (2, 3.0), (1, 3.141592653589793)])
def test_an_argument_that_the_script_may_have_drawn_stays_as_stored(tmp_path, seed, g):
    learn(pendulum(), tmp_path, 16)
    with pytest.warns(rlstash.InexactWarning, match="/g'"):
        model = learn(ppo(envs("Pendulum-v1", env_kwargs={"g": g}), seed=seed), tmp_path, 32)
    assert model.env.get_attr("g") == [10.0, 10.0]


def test_an_argument_that_no_attribute_shows_is_warned_of(tmp_path):
    learn(ppo(envs("FrozenLake-v1", env_kwargs={"is_slippery": True})), tmp_path, 16)
    with pytest.warns(rlstash.InexactWarning, match="is_slippery"):
        learn(ppo(envs("FrozenLake-v1", env_kwargs={"is_slippery": False})), tmp_path, 32)


def test_a_checkpoint_without_first_values_resumes_by_its_list_of_settings(tmp_path, monkeypatch):
    build = TrainingState.build

    def as_before(self, *arguments):
        state = build(self, *arguments)
        state["callbacks"].note = None
        state["learn"] = {"callbacks": state["learn"]["callbacks"], "settings": ["model/gamma"], "earlier": {}}
        return state

    with monkeypatch.context() as patch:
        patch.setattr(TrainingState, "build", as_before)
        learn(ppo(gamma=0.9, ent_coef=0.1), tmp_path, 32)
    model = learn(ppo(gamma=0.5, ent_coef=0.2), tmp_path, 48)
    assert (model.gamma, model.rollout_buffer.gamma, model.ent_coef) == (0.5, 0.5, 0.1)


def test_check_resume_does_not_compare_first_values():
    def train(run):
        model = PPO("MlpPolicy", "CartPole-v1", **small(n_steps=8, batch_size=8, n_epochs=1))
        model.learn(16, [Idle({"began": time.time()}), Resume(run, every=8)])

    rlstash.check_resume(train)
