"""A linear Gaussian policy learns on a dm_control task. Arguments: the run's folder, a way to make the env."""

import sys

import numpy as np
import shimmy
from dm_control import manipulation, suite
from dm_control.suite.wrappers import action_noise, action_scale

import rlstash
from killed_programs import fingerprint

folder, kind = sys.argv[1:]
if kind == "composer":
    env = rlstash.gym.Resumable(shimmy.DmControlCompatibilityV0(manipulation.load("reach_site_features")))
else:
    env = suite.load("finger", "turn_hard", task_kwargs={"random": 0, "time_limit": 0.5})  # `reset` moves its target
    env = action_noise.Wrapper(action_scale.Wrapper(env, -1.0, 1.0), scale=0.1)
    if kind == "shimmy":
        env = shimmy.DmControlCompatibilityV0(env)


def flat(observation):
    return np.concatenate([np.ravel(part) for part in observation.values()])


def step(action):
    if kind == "bare":
        time_step = env.step(action)  # after the last step of an episode, it resets
        return flat(time_step.observation), time_step.reward or 0.0
    observation, reward, terminated, truncated, _ = env.step(action)
    if terminated or truncated or rng.random() < 0.04:
        observation, _ = env.reset()
    return flat(observation), reward


rng = np.random.default_rng(0)
obs = flat(env.reset().observation if kind == "bare" else env.reset(seed=0)[0])
weights = np.zeros((env.action_spec().shape[0] if kind == "bare" else env.action_space.shape[0], len(obs)))

for update in rlstash.Run(folder).loop(range(9), every=1):
    gradient = np.zeros_like(weights)
    for _ in range(10):
        noise = rng.normal(0, 0.3, len(weights))
        next_obs, reward = step(np.clip(weights @ obs + noise, -0.6, 0.6))
        gradient += (reward - 0.1) * np.outer(noise, obs)
        obs = next_obs
    weights += 1e-3 * gradient
    print(f"step {update}:", fingerprint(obs, weights))
print("end:", fingerprint(weights))
