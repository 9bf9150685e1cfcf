"""A linear policy, improved by random search, on a highway-env task."""

import sys

import gymnasium as gym
import highway_env
import numpy as np

import rlstash
from killed_programs import fingerprint

gym.register_envs(highway_env)
env = gym.make(sys.argv[2], config={"duration": 3, "vehicles_count": 5})
obs, _ = env.reset(seed=0)
rng = np.random.default_rng(0)
weights = np.zeros((env.action_space.n, obs.size))
for step in rlstash.Run(sys.argv[1]).loop(range(9), every=2):
    noise = rng.normal(size=weights.shape)
    obs, reward, terminated, truncated, _ = env.step(((weights + noise) @ obs.ravel()).argmax())
    weights += 0.1 * reward * noise
    if terminated or truncated:
        obs, _ = env.reset()
    print(f"step {step}: {fingerprint(obs, weights)}")
print(f"end: {fingerprint(weights)}")
