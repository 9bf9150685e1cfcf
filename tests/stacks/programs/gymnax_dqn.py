"""Linear Q-learning in JAX, with gymnax's CartPole and a flashbax buffer."""

import sys

import flashbax
import gymnax
import jax
import jax.numpy as jnp

import rlstash
from killed_programs import fingerprint

env, settings = gymnax.make("CartPole-v1")
key = jax.random.key(0)
obs, env_state = env.reset(key, settings)
buffer = flashbax.make_item_buffer(max_length=6, min_length=1, sample_batch_size=4)
replay = buffer.init({"obs": obs, "action": jnp.int32(0), "reward": jnp.float32(0)})
weights = jnp.zeros((2, 4))


@jax.jit
def train(key, obs, env_state, replay, weights):
    key, act_key, step_key, sample_key = jax.random.split(key, 4)
    action = jax.random.categorical(act_key, weights @ obs)
    next_obs, env_state, reward, *_ = env.step(step_key, env_state, action, settings)
    replay = buffer.add(replay, {"obs": obs, "action": action, "reward": reward})
    batch = buffer.sample(replay, sample_key).experience

    def loss(weights):
        return (((weights[batch["action"]] * batch["obs"]).sum(1) - batch["reward"]) ** 2).mean()

    return key, next_obs, env_state, replay, weights - jax.grad(loss)(weights)


for step in rlstash.Run(sys.argv[1]).loop(range(9), every=2):
    key, obs, env_state, replay, weights = train(key, obs, env_state, replay, weights)
    print(f"step {step}: {fingerprint(obs, weights)}")
print(f"end: {fingerprint(*jax.tree.leaves(replay))}")
