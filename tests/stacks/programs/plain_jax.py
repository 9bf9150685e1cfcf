"""A value function in flax, on Pendulum. It uses only what every supported release has."""

import sys

import gymnasium as gym
import jax
import optax
from flax import linen
from flax.training.train_state import TrainState

import rlstash
from killed_programs import fingerprint

env = gym.make("Pendulum-v1", max_episode_steps=4)
obs, _ = env.reset(seed=0)
env.action_space.seed(0)
key = jax.random.key(0)
critic = linen.Dense(1)
train = TrainState.create(apply_fn=critic.apply, params=critic.init(key, obs), tx=optax.adam(0.1))


@jax.jit
def learn(train, key, obs, reward):
    key, noise_key = jax.random.split(key)
    noisy = obs + jax.random.normal(noise_key, obs.shape)
    grads = jax.grad(lambda params: (train.apply_fn(params, noisy)[0] - reward) ** 2)(train.params)
    return train.apply_gradients(grads=grads), key


for step in rlstash.Run(sys.argv[1]).loop(range(9), every=2):
    obs, reward, _, truncated, _ = env.step(env.action_space.sample())
    train, key = learn(train, key, obs, reward)
    if truncated:
        obs, _ = env.reset()
    print(f"step {step}: {fingerprint(*jax.tree.leaves(train))}")
print(f"end: {fingerprint(obs)}")
