import copy
import itertools
import linecache
import pickle
import re
import signal
import time
import warnings
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common import callbacks, vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import FlattenExtractor

import rlstash
from rlstash.checkpoint import reader_of
from rlstash.sb3 import Resume
from sb3_runs import Anneal, digest, envs, newest, off_policy, small_ppo


class Crash(Exception):
    pass


def at(step, action):
    """A callback that is a plain function, and so has no state."""
    return callbacks.ConvertCallback(lambda names, _: action() if names["self"].num_timesteps == step else True)


def crash():
    raise Crash


def ppo(env=None, **options):
    return small_ppo(env, n_epochs=1, **options)


def steps(location):
    return [each.step for each in rlstash.checkpoints(location)]


def handlers():
    return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]


@pytest.fixture
def run(tmp_path):
    with rlstash.Run(tmp_path / "run") as run:
        yield run


def test_saves_follow_each_multiple_and_the_end_and_hold_what_users_look_for(run):
    model = ppo().learn(100, Resume(run, every=40))
    assert steps(run) == [48, 80, 112]
    newest = rlstash.open(run)
    assert newest.metrics == {"return": np.mean([episode["r"] for episode in model.ep_info_buffer])}
    assert [each.step for each in rlstash.follow(run, timeout=None)] == [112]  # it ends, since the run is finished
    weights = model.policy.state_dict()
    assert newest.load("policy").keys() == weights.keys()
    assert np.array_equal(newest.arrays()["policy/action_net.weight"], weights["action_net.weight"])
    other = ppo(seed=2).policy
    rlstash.load_weights(other, run)
    assert all(torch.equal(tensor, weights[name]) for name, tensor in other.state_dict().items())


def test_saves_by_the_clock(run):
    ppo().learn(48, Resume(run, every_seconds=1e-9))
    assert steps(run) == [16, 32, 48]


def test_a_finished_run_does_nothing_and_a_larger_total_goes_on(run):
    first = digest(ppo().learn(64, [Resume(run), at(None, crash)]))
    assert digest(ppo(seed=5).learn(64, [Resume(run), at(66, crash)])) == first
    assert steps(run) == [64]
    assert digest(ppo(seed=5).learn(128, [Resume(run), at(2, crash)])) == digest(ppo().learn(128))
    assert steps(run) == [64, 128]


def test_the_same_model_and_callback_go_on_after_an_exception(run):
    model, resume, before = ppo(), Resume(run, every=16), handlers()
    names = set(vars(ppo().learn(0)))
    with pytest.raises(Crash):
        model.learn(96, [resume, at(40, crash)])
    assert (handlers(), set(vars(model)), steps(run)) == (before, names, [16, 32])
    assert digest(model.learn(96, [resume, at(None, crash)])) == digest(ppo().learn(96))
    assert (handlers(), set(vars(model))) == (before, names)


@pytest.mark.parametrize("method", ["_on_training_start", "_on_rollout_end", "_on_training_end", "train"])
def test_a_failure_anywhere_leaves_no_handler_and_a_later_learn_alone(run, method):
    model, other, before = ppo(), at(None, crash), handlers()
    setattr(model if method == "train" else other, method, crash)
    with pytest.raises(Crash):
        model.learn(32, [Resume(run), other])
    assert handlers() == before
    if method == "train":
        assert vars(model).pop("train") is crash
    saved = steps(run)
    assert model.learn(64).num_timesteps == 64
    assert steps(run) == saved
    assert "collect_rollouts" not in vars(model)


def test_a_callback_that_stops_mid_rollout_saves_nothing_half_done(run):
    ppo().learn(96, [at(40, lambda: False), Resume(run, every=16)])
    assert steps(run) == [16, 32]
    assert digest(ppo().learn(96, [at(None, crash), Resume(run)])) == digest(ppo().learn(96))


def test_the_users_own_handler_runs_after_the_save_and_may_let_training_go_on(run):
    seen = []
    previous = signal.signal(signal.SIGUSR1, lambda *_: seen.append(steps(run)))
    try:
        ppo().learn(64, [Resume(run), at(20, lambda: signal.raise_signal(signal.SIGUSR1) or True)])
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (seen, steps(run)) == ([[32]], [32, 64])


def test_an_earlier_failure_does_not_cost_the_last_save(run, monkeypatch):
    def fail_once(save):
        monkeypatch.undo()
        raise rlstash.StorageError("The disk is full.")

    monkeypatch.setattr("rlstash.store.packing.Save.write", fail_once)
    with pytest.raises(rlstash.StorageError, match="Step 48 was not saved"):
        ppo().learn(64, [Resume(run, every=48), at(60, lambda: steps(run) == [])])
    assert steps(run) == [64]


@pytest.mark.parametrize("failing_step", [40, 50, 90])
def test_a_script_of_several_learn_calls(tmp_path, failing_step, monkeypatch):
    commit = rlstash.store.writer.Writer._commit

    def slowly(writer, manifest, staged):  # still in flight when the script starts again, as in a notebook
        time.sleep(0.5 * (manifest.number == 64))
        return commit(writer, manifest, staged)

    monkeypatch.setattr(rlstash.store.writer.Writer, "_commit", slowly)

    def script(step, resume=lambda: [Resume(rlstash.Run(tmp_path), every=16)]):
        model = ppo(learning_rate=lambda left: 0.01 * left)
        for lesson in range(3):
            model.learn(40, [*resume(), at(step, crash)], reset_num_timesteps=False)
            model.gamma /= 2
            model.set_env(vec_env.VecNormalize(envs("CartPole-v1")) if lesson else envs("CartPole-v1"))
        return model.num_timesteps, digest(model)

    with pytest.raises(Crash):
        script(failing_step + 20)
    assert script(None) == script(None) == script(None, list)


def test_settings_come_from_the_script_and_what_training_changed_from_the_checkpoint(run, tmp_path):
    def judge(name):
        return callbacks.EvalCallback(envs("CartPole-v1", 1), None, None, 1, 10, tmp_path / name, verbose=0)

    first = ppo(gamma=0.9).learn(32, [Resume(run), judge("old"), Anneal()])
    model, second = ppo(gamma=0.5, learning_rate=0.125), judge("new")
    model.learn(32, [Resume(run), second, Anneal()])
    assert (model.gamma, model.lr_schedule(1), model.ent_coef) == (0.5, 0.125, first.ent_coef)
    assert (second.log_path, second.evaluations_timesteps) == (str(tmp_path / "new" / "evaluations"), [20])
    with pytest.warns(rlstash.InexactWarning, match="callbacks differ.*Anneal, ConvertCallback, EvalCallback"):
        ppo().learn(48, [Resume(run), at(2, crash)])


def test_a_warning_from_inside_learn_points_at_the_users_call(tmp_path):
    with rlstash.Run(tmp_path, config={"lr": 1}) as run:
        ppo().learn(16, [Resume(run), Anneal()])
    model = ppo()
    with rlstash.Run(tmp_path, config={"lr": 2}) as run, warnings.catch_warnings(record=True, action="always") as seen:
        model.learn(32, Resume(run))
    places = [(each.category, each.filename, linecache.getline(each.filename, each.lineno).strip()) for each in seen]
    call = __file__, "model.learn(32, Resume(run))"
    assert places == [(rlstash.StashWarning, *call), (rlstash.InexactWarning, *call)]


def test_the_callbacks_are_stored_under_the_class_name_that_earlier_runs_have(run):
    ppo().learn(16, Resume(run))
    structure, _ = reader_of(rlstash.open(run)).encoded()
    assert re.findall(r"rlstash\.[\w.]+:\w+", repr(structure)) == ["rlstash.sb3.resume:Callbacks"]


def test_a_callback_may_hold_the_model_and_the_locals_and_be_dropped_later(run):
    class Watcher(callbacks.BaseCallback):
        def _on_training_start(self):
            self.watched, self.names, self.rewards = self.model, self.locals, []

        def _on_step(self):
            self.rewards.append(self.names["rewards"].sum())
            return True

    ppo().learn(32, [Watcher(), Resume(run)])
    watcher = Watcher()
    assert digest(ppo().learn(64, [watcher, Resume(run)])) == digest(ppo().learn(64))
    assert len(watcher.rewards) == 32
    with pytest.warns(rlstash.InexactWarning, match="callbacks differ.*Watcher"):
        resumed = digest(ppo(seed=9).learn(96, Resume(run)))
    assert resumed == digest(ppo().learn(96))


def test_warm_starts(run, tmp_path):
    parent = ppo().learn(32, Resume(run))
    fork = ppo(seed=7).learn(64, Resume(rlstash.Run(tmp_path / "fork"), every=16, warm_start=run))
    assert (digest(fork), steps(tmp_path / "fork")) == (digest(ppo().learn(64)), [48, 64])

    parent.save(tmp_path / "parent.zip")
    with pytest.raises(rlstash.StateMismatch, match=r"parent\.zip was not saved by Resume.*load_weights"):
        ppo().learn(16, Resume(rlstash.Run(tmp_path / "tuned"), warm_start=tmp_path / "parent.zip"))
    start = lambda state: rlstash.load_weights(state["policy"], tmp_path / "parent.zip")  # noqa: E731
    tuned = ppo(seed=7, learning_rate=0.0).learn(16, Resume(rlstash.Run(tmp_path / "tuned"), warm_start=start))
    assert steps(tmp_path / "tuned") == [16]
    assert torch.equal(tuned.policy.action_net.weight, parent.policy.action_net.weight)


def test_saving_pickling_and_copying_during_training_carry_nothing_of_rlstash(run, tmp_path):
    model, copies = DQN("MlpPolicy", envs("CartPole-v1"), **off_policy()), []
    model.set_logger(Logger(None, []))

    def save():
        model.save(tmp_path / "model.zip")
        model.save_replay_buffer(tmp_path / "buffer.pkl")
        copies.extend([copy.deepcopy(model), copy.copy(model)])
        return True

    model.learn(40, [Resume(run), at(30, save)])
    assert b"rlstash" not in (tmp_path / "buffer.pkl").read_bytes()
    assert b"collect_rollouts" not in zipfile.ZipFile(tmp_path / "model.zip").read("data")
    assert pickle.loads((tmp_path / "buffer.pkl").read_bytes()).pos == 14
    assert DQN.load(tmp_path / "model.zip").num_timesteps == 30
    assert vars(copies[0]).keys() == vars(copies[1]).keys() == vars(model).keys()
    assert copies[0].learn(8).num_timesteps == 8
    assert (model.num_timesteps, steps(run)) == (40, [40])


class Noise(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (4096,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return self.np_random.random(4096, np.float32), 0.0, False, False, {}


def test_a_save_hints_at_the_buffers_new_rows_across_laps_and_outside_edits(run, monkeypatch):
    model, rings, buffers = DQN("MlpPolicy", Noise(), **off_policy() | {"learning_starts": 10**6}), [], []
    save = rlstash.store.writer.Writer.save

    def spy(self, step, trees, *args, **kwargs):
        rings.extend(blob.ring for blob in trees["state"].blobs if blob.path == "replay_buffer/observations")
        buffers.append(model.replay_buffer.observations.copy())
        save(self, step, trees, *args, **kwargs)

    monkeypatch.setattr(rlstash.store.writer.Writer, "save", spy)
    model.learn(340, [Resume(run, every=68), at(150, lambda: model.replay_buffer.reset() or True)])
    assert {rows for rows, _ in rings} == {64}
    changes = np.diff([added for _, added in rings])
    assert [changes[0], changes[1] < 0, *changes[2:]] == [68, True, 68, 68]
    for checkpoint, rows in zip(rlstash.checkpoints(run), buffers, strict=True):
        assert np.array_equal(checkpoint.load("replay_buffer/observations"), rows)


def test_the_first_save_after_a_resume_writes_only_new_and_edited_rows(tmp_path):
    def edit(names, _):
        if names["self"].num_timesteps == 802:
            names["self"].replay_buffer.observations[700] = 7
        return True

    def learn(total):
        model = DQN("MlpPolicy", Noise(), **off_policy() | {"learning_starts": 10**6, "buffer_size": 1000})
        with rlstash.Run(tmp_path) as run, pytest.raises(Crash):  # the last save would scan
            model.learn(2000, [Resume(run, every=total), at(total + 1, crash), callbacks.ConvertCallback(edit)])
        return rlstash.open(tmp_path)

    first = learn(800)
    second = learn(808)
    rows = second.load("replay_buffer/observations")
    assert reader_of(second).stored.head.new_bytes < rows.nbytes / 20
    assert np.array_equal(rows[:700], first.load("replay_buffer/observations")[:700])
    assert (rows[700] == 7).all()
    assert rows.any(axis=(1, 2)).sum() == 808


class Normed(FlattenExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.flatten = torch.nn.Sequential(torch.nn.BatchNorm1d(space.shape[0]), torch.nn.Dropout(0.1))


def test_check_resume_passes_a_correct_training_with_batch_norm_and_a_monitor():
    options = off_policy() | {"policy_kwargs": {"net_arch": [4], "features_extractor_class": Normed}}

    def train(run):
        env = envs("Pendulum-v1", env_kwargs={"max_episode_steps": 5})
        SAC("MlpPolicy", env, ent_coef=0.1, **options).learn(36, Resume(run, every=12))

    rlstash.check_resume(train)


def test_check_resume_finds_a_generator_that_a_schedule_hides():
    def train(run):
        rng = np.random.default_rng(0)
        ppo(learning_rate=lambda _: 0.01 * rng.random()).learn(48, Resume(run, every=16))

    with (
        pytest.warns(rlstash.InexactWarning, match="'model/learning_rate' had other values in its closure"),
        pytest.raises(rlstash.StateMismatch, match=r"step 32, in 'policy/.*forgotten generator: 'rng'"),
    ):
        rlstash.check_resume(train)


def test_workers_that_start_afresh_need_no_wrapper(run):
    def model():
        return ppo(vec_env.SubprocVecEnv([lambda: gym.make("CartPole-v1")]), batch_size=8)

    expected = digest(ppo(vec_env.DummyVecEnv([lambda: gym.make("CartPole-v1")]), batch_size=8).learn(48))
    trained = model().learn(24, Resume(run))
    trained.learn(48, Resume(run))  # this resets the env, so only a restore in the worker can undo it
    trained.env.close()
    assert digest(trained) == expected


def test_a_native_simulator_in_a_worker_names_the_wrapper_and_leaves_the_workers_alive(run):
    env = envs(newest("LunarLander"), subproc=True)
    with pytest.raises(rlstash.UnsupportedState, match=r"'env'.*worker 0.*rlstash\.gym\.Resumable"):
        ppo(env).learn(16, Resume(run))
    assert env.reset().shape == (2, 8)
    assert [name for names in env.env_method("__dir__") for name in names if "rlstash" in name] == []
    env.close()


@pytest.mark.parametrize("methods", [["train"], ["dump_logs", "_dump_logs"]])
def test_a_release_that_lacks_a_method_to_hook_is_named(run, monkeypatch, methods):
    model = ppo()
    for cls, name in itertools.product(type(model).__mro__, methods):
        if name in vars(cls):
            monkeypatch.delattr(cls, name)
    before = set(vars(model))
    with pytest.raises(rlstash.UnsupportedState, match=rf"stable_baselines3 \d.* lacks .*PPO\.{methods[0]}.*Upgrade"):
        model.learn(16, Resume(run))
    assert set(vars(model)) - before <= {"_logger"}


def test_a_learn_that_goes_around_collect_rollouts_is_refused_at_its_first_step(run):
    class OwnLoop(PPO):
        def learn(self, total_timesteps, callback):
            total_timesteps, callback = self._setup_learn(total_timesteps, callback)
            callback.on_training_start(locals(), globals())
            PPO.collect_rollouts(self, self.env, callback, self.rollout_buffer, self.n_steps)

    model = OwnLoop("MlpPolicy", "CartPole-v1")
    with pytest.raises(TypeError, match=r"OwnLoop\.learn takes steps without calling self\.collect_rollouts"):
        model.learn(16, Resume(run))
    assert model.num_timesteps == 1


def test_what_does_not_fit_is_named(run, tmp_path):
    ppo().learn(16, Resume(run))
    with pytest.raises(rlstash.StateMismatch, match="'env': stored 2 envs, but the target has 4"):
        ppo(envs("CartPole-v1", 4)).learn(64, Resume(run))
    with pytest.raises(rlstash.StateMismatch, match=r"policy/action_net\.weight"):
        PPO("MlpPolicy", envs("CartPole-v1")).learn(64, Resume(run))
    other = rlstash.Run(tmp_path / "dqn")
    DQN("MlpPolicy", "CartPole-v1", **off_policy()).learn(4, Resume(other))
    with pytest.raises(rlstash.StateMismatch, match="stored 64 rows of 1 envs, but the target's buffer has 99 of 1"):
        DQN("MlpPolicy", "CartPole-v1", **off_policy(buffer_size=99)).learn(8, Resume(other))
    with pytest.raises(ValueError, match="one Resume"):
        ppo().learn(64, [Resume(run), Resume(run)])
    with pytest.raises(TypeError, match="takes a Run"):
        Resume(7)
    with pytest.raises(ValueError, match="every"):
        Resume(run, every=0)
    writer = Anneal()
    with (tmp_path / "log").open("w") as writer.log, pytest.raises(rlstash.UnsupportedState, match=r"skip=\['log'\]"):
        ppo().learn(16, [Resume(rlstash.Run(tmp_path / "other")), writer])
    assert steps(run) == [16]
