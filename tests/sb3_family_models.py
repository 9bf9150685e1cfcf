"""Small models of sb3-contrib and SBX. Each function returns one, and the timesteps of about eight rollouts."""

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecNormalize

import rlstash
from killed_programs import fingerprint


def envs(name):
    return VecNormalize(make_vec_env(name, 2, seed=1, env_kwargs={"max_episode_steps": 11}))


def on_policy(**policy_kwargs):
    return {"n_steps": 8, "batch_size": 8, "seed": 1, "policy_kwargs": {"net_arch": [8], **policy_kwargs}}


def off_policy(**policy_kwargs):
    options = {"learning_starts": 16, "buffer_size": 64, "batch_size": 8, "train_freq": 8, "gradient_steps": 2}
    return options | {"seed": 1, "policy_kwargs": {"net_arch": [8], **policy_kwargs}}


class Masked(gym.Wrapper):
    """It forbids one action at random."""

    def action_masks(self):
        return np.arange(self.action_space.n) != self.np_random.integers(self.action_space.n)


def contrib_recurrent_ppo():
    from sb3_contrib import RecurrentPPO

    return RecurrentPPO("MlpLstmPolicy", envs("Pendulum-v1"), n_epochs=1, **on_policy(lstm_hidden_size=4)), 128


def contrib_maskable_ppo():
    from sb3_contrib import MaskablePPO

    env = envs(lambda **options: Masked(gym.make("Acrobot-v1", **options)))
    return MaskablePPO("MlpPolicy", env, n_epochs=2, **on_policy()), 128


def contrib_trpo():
    from sb3_contrib import TRPO

    return TRPO("MlpPolicy", envs("Pendulum-v1"), n_critic_updates=2, **on_policy()), 128


def contrib_tqc():
    from sb3_contrib import TQC

    return TQC("MlpPolicy", envs("Pendulum-v1"), use_sde=True, **off_policy(n_quantiles=5)), 128


def contrib_crossq():
    from sb3_contrib import CrossQ

    return CrossQ("MlpPolicy", envs("Pendulum-v1"), **off_policy(renorm_warmup_steps=6)), 128


def contrib_qrdqn():
    from sb3_contrib import QRDQN

    exploration = {"exploration_fraction": 0.9, "target_update_interval": 20}
    return QRDQN("MlpPolicy", envs("CartPole-v1"), **exploration, **off_policy(n_quantiles=5)), 128


def contrib_ars():
    from sb3_contrib import ARS

    return ARS("LinearPolicy", envs("Pendulum-v1"), n_delta=2, delta_std=lambda left: 0.1 * left, seed=1), 8 * 88


def sbx_ppo():
    from sbx import PPO

    return PPO("MlpPolicy", envs("CartPole-v1"), n_epochs=2, target_kl=0.01, **on_policy()), 128


def sbx_sac():
    from sbx import SAC

    return SAC("MlpPolicy", envs("Pendulum-v1"), learning_rate=lambda left: 0.01 * left, **off_policy()), 128


def sbx_droq():
    from sbx import SAC

    options = off_policy(dropout_rate=0.1, layer_norm=True)
    return SAC("SimbaPolicy", envs("Pendulum-v1"), policy_delay=2, param_resets=[40], use_sde=True, **options), 128


def sbx_dqn():
    from flax import linen
    from sbx import DQN

    exploration = {"exploration_fraction": 0.9, "target_update_interval": 20}
    return DQN("MlpPolicy", envs("CartPole-v1"), **exploration, **off_policy(activation_fn=linen.elu)), 128


def sbx_tqc():
    from sbx import TQC

    return TQC("MlpPolicy", envs("Pendulum-v1"), **off_policy(n_quantiles=5)), 128


def sbx_td3():
    from sbx import TD3

    noise = OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))
    return TD3("MlpPolicy", envs("Pendulum-v1"), action_noise=noise, **off_policy()), 128


def sbx_ddpg():
    from sbx import DDPG

    return DDPG("MlpPolicy", envs("Pendulum-v1"), **off_policy()), 128


def sbx_crossq():
    from sbx import CrossQ

    return CrossQ("MlpPolicy", envs("Pendulum-v1"), **off_policy(renorm_warmup_steps=6)), 128


MODELS = {name: make for name, make in dict(globals()).items() if name.startswith(("contrib_", "sbx_"))}


def weights_of(model):
    """A torch policy's `state_dict`, or the weights in SBX's train states."""
    train_states = [value for name, value in sorted(vars(model.policy).items()) if name.endswith("_state")]
    if not train_states:
        return list(model.policy.state_dict().values())
    import jax

    fields = "params", "target_params", "batch_stats"
    return jax.tree.leaves([getattr(each, field, None) for each in train_states for field in fields])


def saved_every_way(model, total, folder):
    """Train it. Return its run, its own zip with the normaliser beside it, and a pool's member from the run."""
    model.learn(total, callback=rlstash.sb3.Resume(folder / "run"))
    model.save(folder / "model.zip")
    model.env.save(folder / "vecnormalize.pkl")
    with rlstash.Pool(folder / "pool") as pool:
        pool.add(folder / "run", name="run")
    return [folder / "run", folder / "model.zip", f"{folder}/pool@run"]


def observations(model):
    return np.random.default_rng(0).normal(size=(30, *model.observation_space.shape)).astype(np.float32)


def act(policy, observation):
    actions, _ = policy.predict(observation, deterministic=True)
    return actions.tolist()


def assert_loads_from_everywhere(name, folder):
    model, total = MODELS[name]()
    sources = saved_every_way(model, total // 4, folder)
    raw = observations(model)
    normalised = model.env.normalize_obs(raw)
    expected = act(model, normalised)
    for source in sources:
        assert act(rlstash.sb3.load_policy(source), raw) == expected

    with rlstash.Pool(folder / "pool") as pool:
        from_zip = pool.add(folder / "model.zip")
        assert act(rlstash.sb3.load_policy(from_zip, normalizer=folder / "vecnormalize.pkl"), raw) == expected
        for source in [*sources, from_zip, pool.add(model.policy)]:
            other, _ = MODELS[name]()
            assert fingerprint(*weights_of(other)) != fingerprint(*weights_of(model))
            rlstash.load_weights(other.policy, source)
            assert fingerprint(*weights_of(other)) == fingerprint(*weights_of(model))
            assert act(other, normalised) == expected
