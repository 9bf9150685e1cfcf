import json
import shutil
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common import callbacks, vec_env
from stable_baselines3.common.envs import FakeImageEnv, IdentityEnvMultiBinary, IdentityEnvMultiDiscrete
from stable_baselines3.common.torch_layers import FlattenExtractor

import rlstash
from rlstash.cli import main
from rlstash.sb3 import Resume, load_policy
from rlstash.tree import registry
from sb3_runs import SETUPS, envs, off_policy, small_ppo


def both(model, folder, total=0):
    """The model as a run, and as SB3's own zip with any normaliser in the zoo's place."""
    with rlstash.Run(folder / "run") as run:
        model.learn(total, Resume(run))
    model.save(folder / "Env-v0.zip")
    if normalizer := model.get_vec_normalize_env():
        (folder / "Env-v0").mkdir()
        normalizer.save(folder / "Env-v0" / "vecnormalize.pkl")
    return folder / "run", folder / "Env-v0.zip"


def moved(path, folder):
    """A zip after `rlstash cp`, as a pool's member, and as a member that was added from the copy."""
    assert main(["cp", str(path), str(folder / "copy")]) == 0
    with rlstash.Pool(folder / "pool") as pool:
        pool.add(path, name="zip")
        return folder / "copy", f"{folder}/pool@zip", pool.add(folder / "copy", part="policy")


def act(policy, observation):
    return policy.predict(observation, deterministic=True)[0]


def score(policy, name, seed=0):
    env, total, done = gym.make(name), 0.0, False
    observation, _ = env.reset(seed=seed)
    while not done:
        observation, reward, terminated, truncated, _ = env.step(act(policy, observation))
        total, done = total + reward, terminated or truncated
    return total


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


MODELS = {
    "a2c": lambda folder: SETUPS["a2c"](folder)[0],
    "td3": lambda folder: SETUPS["td3"](folder)[0],
    "her": lambda folder: SETUPS["her"](folder)[0],
    "sac": lambda _: SAC("MlpPolicy", vec_env.VecNormalize(envs("Pendulum-v1")), use_sde=True, **off_policy()),
    "gsde": lambda _: small_ppo(envs("Pendulum-v1"), use_sde=True, policy_kwargs={"activation_fn": torch.nn.ELU}),
    "cnn": lambda _: DQN("CnnPolicy", FakeImageEnv(screen_height=36, screen_width=40, n_channels=3), **off_policy()),
    "multi-discrete": lambda _: small_ppo(envs(lambda: IdentityEnvMultiDiscrete(3))),
    "multi-binary": lambda _: small_ppo(envs(lambda: IdentityEnvMultiBinary(3))),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_acts_as_the_model_does(name, tmp_path):
    model = MODELS[name](tmp_path)
    sources, normalizer = both(model, tmp_path, 24), model.get_vec_normalize_env()
    space = (normalizer.venv if normalizer else model.env.unwrapped).observation_space
    space.seed(0)
    for source in sources:
        before = torch.get_rng_state()
        policy = load_policy(source)
        assert torch.equal(torch.get_rng_state(), before)
        for raw in (space.sample() for _ in range(10)):
            assert np.array_equal(act(policy, raw), act(model, normalizer.normalize_obs(raw) if normalizer else raw))
        assert policy.predict(raw)[0] in model.action_space


@pytest.mark.parametrize("name", MODELS)
def test_a_zip_acts_the_same_as_a_copy_and_as_a_member(name, tmp_path):
    model = MODELS[name](tmp_path)
    model.save(tmp_path / "model.zip")
    model.observation_space.seed(0)
    observations = [model.observation_space.sample() for _ in range(10)]
    for source in moved(tmp_path / "model.zip", tmp_path):
        policy = load_policy(source, normalizer=False)
        assert all(np.array_equal(act(policy, each), act(model, each)) for each in observations)


def test_a_normaliser_that_lay_beside_a_zip_is_asked_for_after_the_move(tmp_path):
    env, raw = vec_env.VecNormalize(envs("Pendulum-v1")), np.float32([0.5, 0.5, 1])
    model = small_ppo(env)
    _, path = both(model, tmp_path, 32)
    expected = act(model, env.normalize_obs(raw))
    for source in moved(path, tmp_path):
        with pytest.warns(rlstash.StashWarning, match="trained with VecNormalize.*normalizer="):
            load_policy(source)
        assert act(load_policy(source, normalizer=tmp_path / "Env-v0/vecnormalize.pkl"), raw) == expected


@pytest.mark.parametrize("part", [None, "policy"])
def test_a_member_from_a_run_acts_as_the_run_does_with_its_normaliser(part, tmp_path):
    env = vec_env.VecNormalize(envs("Pendulum-v1"))
    model = SAC("MlpPolicy", env, **off_policy())
    raw = np.float32([0.5, 0.5, 1])
    run, _ = both(model, tmp_path, 24)
    with rlstash.Pool(tmp_path / "pool") as pool:
        member = pool.add(run, part=part, name="first")
        for source in member, f"{tmp_path}/pool@first", pool.add(member, name="second"):
            assert act(load_policy(source), raw) == act(model, env.normalize_obs(raw))
            assert act(load_policy(source, normalizer=False), raw) == act(model, raw)


def test_a_member_from_a_live_policy_needs_the_recipe_among_its_parts(tmp_path):
    model, raw = small_ppo(envs("Pendulum-v1")), np.float32([1, 0, 1])
    run, _ = both(model, tmp_path)
    with rlstash.Pool(tmp_path / "pool") as pool:
        whole = pool.add({part: rlstash.open(run).load(part) for part in ("policy", "recipe")})
        assert act(load_policy(whole), raw) == act(model, raw)
        with pytest.raises(rlstash.UnsupportedFormat, match=r"neither from a run.*nor from a zip.*load_weights"):
            load_policy(pool.add(model.policy))


@pytest.mark.parametrize("stack_outside", [True, False])
def test_stacked_frames_of_a_bare_env_give_what_the_training_env_gives(stack_outside, tmp_path):
    def make():
        return envs("Pendulum-v1", env_kwargs={"max_episode_steps": 5})

    def wrap(env):
        if stack_outside:
            return vec_env.VecFrameStack(vec_env.VecNormalize(env), 3)
        return vec_env.VecNormalize(vec_env.VecFrameStack(env, 3))

    model = small_ppo(wrap(make()))
    policy = load_policy(both(model, tmp_path, 32)[0])
    model.get_vec_normalize_env().training = False
    bare = vec_env.VecFrameStack(make(), 3)
    model.env.seed(1)
    seen, raw = model.env.reset(), bare.reset()
    for _ in range(12):
        actions = act(model, seen)
        assert np.array_equal(act(policy, raw), actions)
        seen, raw = model.env.step(actions)[0], bare.step(actions)[0]
    with pytest.raises(ValueError, match=r"shape \(9,\)"):
        policy.predict(raw[:, :3])


def test_each_checkpoint_has_its_own_normaliser_and_only_the_policy_is_read(tmp_path, monkeypatch):
    env = vec_env.VecNormalize(envs("Pendulum-v1"))
    model = SAC("MlpPolicy", env, **off_policy() | {"buffer_size": 100_000})
    raw, expected = np.float32([0.5, 0.5, 1]), {}
    with rlstash.Run(tmp_path) as run:
        for total in 16, 32:
            expected[total] = act(model.learn(total, Resume(run)), env.normalize_obs(raw))
    sizes, reader = [], rlstash.store.stored.reader

    def counting(*args):
        return lambda requests: (sizes.extend(each[2].nbytes for each in requests), reader(*args)(requests))

    monkeypatch.setattr(rlstash.store.stored, "reader", counting)
    for step, action in expected.items():
        assert act(load_policy(f"{tmp_path}@{step}"), raw) == action
        assert act(load_policy(f"{tmp_path}@{step}", normalizer=False), raw) != action
    assert 0 < sum(sizes) < 10_000


def test_where_a_zips_normaliser_comes_from(tmp_path):
    env, raw = vec_env.VecNormalize(envs("Pendulum-v1")), np.float32([0.5, 0.5, 1])
    model = small_ppo(env).learn(32, callbacks.CheckpointCallback(8, tmp_path, save_vecnormalize=True))
    for step in 16, 32:
        saved = vec_env.VecNormalize.load(tmp_path / f"rl_model_vecnormalize_{step}_steps.pkl", envs("Pendulum-v1"))
        path = tmp_path / f"rl_model_{step}_steps.zip"
        assert act(load_policy(path), raw) == act(PPO.load(path), saved.normalize_obs(raw))

    path, expected = tmp_path / "model.zip", act(model, env.normalize_obs(raw))
    model.save(path)
    env.save(tmp_path / "stats")
    with pytest.warns(rlstash.StashWarning, match="trained with VecNormalize.*normalizer="):
        assert act(load_policy(path), raw) != expected
    assert act(load_policy(path, normalizer=tmp_path / "stats"), raw) == expected
    shutil.copy(tmp_path / "stats", tmp_path / "vec_normalize.pkl")
    assert act(load_policy(path), raw) == expected

    vec_env.VecNormalize(envs("CartPole-v1")).save(tmp_path / "other")
    with pytest.raises(rlstash.StateMismatch, match="other is not for this policy's observations"):
        load_policy(path, normalizer=tmp_path / "other")
    with pytest.raises(rlstash.UnsupportedFormat, match="holds no VecNormalize"):
        load_policy(path, normalizer=path)


class Doubled(FlattenExtractor):
    def forward(self, observations):
        return 2 * observations


def test_a_class_of_the_users_own_must_be_passed_or_registered(tmp_path, monkeypatch):
    class Local(Doubled):  # cloudpickle stores such a class by value
        pass

    monkeypatch.setattr(registry, "_registered", {})
    model, raw = (
        small_ppo(envs("Pendulum-v1"), policy_kwargs={"features_extractor_class": Local}),
        np.float32([1, 0, 1]),
    )
    sources = both(model, tmp_path)
    sources += moved(sources[1], tmp_path)
    for source in sources:
        with pytest.raises(rlstash.UnsupportedState, match=r"Local.*features_extractor_class=\.\.\."):
            load_policy(source)
        assert act(load_policy(source, features_extractor_class=Local), raw) == act(model, raw)
    rlstash.register(Local)
    assert [act(load_policy(source), raw) for source in sources] == [act(model, raw)] * 5


@pytest.mark.parametrize("name", ["torch.hub.load", "torch.nn.DataParallel", "stable_baselines3.PPO", "other.Tanh"])
def test_a_stored_name_reaches_nothing_beyond_the_known_classes(name, tmp_path):
    def change(members):
        data = json.loads(members["data"]) | {"policy_kwargs": {"activation_fn": {"__type__": name}}}
        members["data"] = json.dumps(data)

    small_ppo().save(tmp_path / "model.zip")
    rewrite(tmp_path / "model.zip", change)
    with pytest.raises(rlstash.UnsupportedState, match=f"activation_fn is '{name}'"):
        load_policy(tmp_path / "model.zip")


def test_layers_that_old_versions_shared(tmp_path):
    model = small_ppo(envs("Pendulum-v1"), policy_kwargs={"net_arch": {"pi": [8, 4], "vf": [8]}})
    weights = {name: x for name, x in model.policy.state_dict().items() if "mlp_extractor.value_net" not in name}
    old = {
        k.replace("policy_net.0", "shared_net.0").replace("policy_net.2", "policy_net.0"): weights[k] for k in weights
    }
    torch.save(old, tmp_path / "policy.pth")
    model.policy_kwargs = {"net_arch": [8, {"pi": [4], "vf": []}], "sde_net_arch": None}
    model.save(tmp_path / "model.zip")
    rewrite(
        tmp_path / "model.zip", lambda members: members.update({"policy.pth": (tmp_path / "policy.pth").read_bytes()})
    )
    raw = np.float32([1, 0, 1])
    assert act(load_policy(tmp_path / "model.zip"), raw) == act(model, raw)


def test_other_sources_and_wrong_arguments_are_refused(tmp_path):
    with rlstash.Run(tmp_path / "plain") as run:
        run.save(0, {"policy": torch.nn.Linear(1, 1)})
    with pytest.raises(rlstash.UnsupportedFormat, match=r"plain@0 .*load_weights"):
        load_policy(tmp_path / "plain")
    source = both(small_ppo(), tmp_path)[0]
    with pytest.raises(rlstash.StateMismatch, match=r"run@0.*(?s:.*)policy_net\.0\.weight"):
        load_policy(source, net_arch=[3])
    with pytest.raises(rlstash.StateMismatch, match="no_such_option"):
        load_policy(source, no_such_option=1)


@pytest.mark.parametrize(
    ("path", "env", "least"),
    [
        ("zoo-ppo-cartpole", "CartPole-v1", 500),
        ("zoo-ppo-cartpole/CartPole-v1.zip", "CartPole-v1", 500),
        ("zoo-a2c-2020/CartPole-v1.zip", "CartPole-v1", 500),
        ("zoo-a2c-2021/CartPole-v1.zip", "CartPole-v1", 500),
        ("imitation-ppo/model.zip", "CartPole-v1", 500),
        ("zoo-sac-pendulum/Pendulum-v1.zip", "Pendulum-v1", -300),
    ],
)
def test_other_peoples_policies_play_well(samples, path, env, least):
    assert score(load_policy(samples / "sb3" / path), env) >= least


def test_other_peoples_normaliser(samples):
    model, stats = samples / "sb3/imitation-ppo/model.zip", samples / "sb3/imitation-vecnormalize/vec_normalize.pkl"
    moments, raw = rlstash.open(stats).load("obs_rms"), np.random.default_rng(0).normal(0, 0.05, (50, 4))
    normalised = np.clip((raw - moments["mean"]) / np.sqrt(moments["var"] + 1e-8), -10, 10)
    actions = act(load_policy(model, normalizer=stats), raw)
    assert np.array_equal(actions, act(load_policy(model), normalised))
    assert not np.array_equal(actions, act(load_policy(model), raw))
