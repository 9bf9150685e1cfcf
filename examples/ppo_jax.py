"""PPO in JAX, with flax and optax. Kill it at any moment and start the same command: it ends with the same weights.

JAX's values are immutable, so the loop reads them from `state` and assigns the results back. The update donates its
buffers, which is safe right after a save.
"""

import argparse
import hashlib
from dataclasses import dataclass, fields
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState

import rlstash


@dataclass(frozen=True)
class Args:
    location: str = "runs/ppo-jax"  # a folder or a bucket's URL
    env_id: str = "CartPole-v1"  # one with discrete actions
    updates: int = 100  # rollouts in all
    save_every: int = 10
    seed: int = 1
    envs: int = 8
    rollout: int = 64  # steps of each env
    epochs: int = 4
    minibatches: int = 4
    learning_rate: float = 2e-3  # falls linearly to zero
    gamma: float = 0.98
    gae_lambda: float = 0.9
    clip: float = 0.2


class ActorCritic(nn.Module):
    actions: int

    @nn.compact
    def __call__(self, obs):
        logits = nn.Dense(self.actions, kernel_init=nn.initializers.zeros)(nn.tanh(nn.Dense(64)(obs)))
        return nn.log_softmax(logits), nn.Dense(1)(nn.tanh(nn.Dense(64)(obs)))[..., 0]


@jax.jit
def act(train: TrainState, key, obs):
    key, draw = jax.random.split(key)
    return key, jax.random.categorical(draw, train.apply_fn(train.params, obs)[0])


def collect(state, run: rlstash.Run, args: Args):
    """Return a rollout as arrays of (steps, envs, ...)."""
    rows = []
    for _ in range(args.rollout):
        state.key, action = act(state.train, state.key, state.obs)
        obs, reward, terminated, truncated, info = state.envs.step(np.asarray(action))
        done, reached = terminated | truncated, obs.copy()
        state.running += reward
        for index in np.flatnonzero(done):  # `obs` already belongs to that env's next episode
            reached[index] = info["final_obs"][index]
            run.record({"return": state.running[index]})
            state.returns.append(state.running[index])
            state.running[index] = 0
        rows.append((state.obs, action, reward, reached, terminated, done))
        state.obs = obs
    return [np.stack(column) for column in zip(*rows, strict=True)]


@partial(jax.jit, static_argnames="args", donate_argnames=("train", "key"))
def update(train: TrainState, key, rollout, args: Args):
    obs, action, reward, reached, terminated, done = rollout

    def judge(params, obs, action):
        logs, value = train.apply_fn(params, obs)
        return jnp.take_along_axis(logs, action[..., None], -1)[..., 0], value

    def look_back(later, row):
        error, done = row
        advantage = error + args.gamma * args.gae_lambda * ~done * later
        return advantage, advantage

    def loss(params, obs, action, old_log, advantage, goal):
        log, value = judge(params, obs, action)
        ratio, advantage = jnp.exp(log - old_log), (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = jnp.minimum(ratio * advantage, ratio.clip(1 - args.clip, 1 + args.clip) * advantage)
        return 0.5 * ((value - goal) ** 2).mean() - gain.mean()

    def descend(train, rows):
        return train.apply_gradients(grads=jax.grad(loss)(train.params, *(column[rows] for column in batch))), None

    old_log, value = judge(train.params, obs, action)
    error = reward + args.gamma * ~terminated * train.apply_fn(train.params, reached)[1] - value
    advantage = jax.lax.scan(look_back, jnp.zeros(args.envs), (error, done), reverse=True)[1]
    batch = [x.reshape(-1, *x.shape[2:]) for x in (obs, action, old_log, advantage, advantage + value)]
    key, shuffle = jax.random.split(key)
    order = jax.random.permutation(shuffle, jnp.tile(jnp.arange(done.size), (args.epochs, 1)), 1, independent=True)
    return jax.lax.scan(descend, train, order.reshape(args.epochs * args.minibatches, -1))[0], key


def main(args: Args):
    envs = gym.vector.SyncVectorEnv([lambda: gym.make(args.env_id)] * args.envs, autoreset_mode="SameStep")
    obs, _ = envs.reset(seed=args.seed)
    model = ActorCritic(int(envs.single_action_space.n))
    optim = optax.adam(optax.linear_schedule(args.learning_rate, 0, args.updates * args.epochs * args.minibatches))

    @jax.jit
    def begin():
        key, init = jax.random.split(jax.random.key(args.seed))
        return TrainState.create(apply_fn=model.apply, params=model.init(init, obs), tx=optim), key

    # Everything that changes from update to update lives here. Local variables are not saved.
    state = SimpleNamespace(envs=envs, obs=obs, running=np.zeros(args.envs), returns=[])
    state.train, state.key = begin()
    run = rlstash.Run(args.location, keep=rlstash.Keep(last=3, best=1, by="return"), config=args)

    for step in run.steps(state, args.updates, every=args.save_every):
        rollout = collect(state, run, args)
        state.train, state.key = update(state.train, state.key, rollout, args)
        if state.returns:
            print(f"step {step} return {np.mean(state.returns[-10:]):.0f}", flush=True)

    weights = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(state.train.params))
    print(f"digest {hashlib.sha256(weights).hexdigest()[:16]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for field in fields(Args):
        parser.add_argument("--" + field.name.replace("_", "-"), type=field.type, default=field.default)
    main(Args(**vars(parser.parse_args())))
