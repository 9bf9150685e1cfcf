"""A linear policy learns CartPole on an envpool. Arguments: the run's folder, the flavour, and what to do with it."""

import sys

import envpool
import numpy as np

import rlstash
from killed_programs import fingerprint

folder, flavour, way = sys.argv[1:]
envs = envpool.make("CartPole-v1", flavour, num_envs=4, seed=1)
if way == "wrap":
    envs = rlstash.gym.Resumable(envs)

rng = np.random.default_rng(0)
weights = np.zeros(4)
obs = envs.reset().observation.obs if flavour == "dm" else envs.reset()[0]

for update in rlstash.Run(folder).loop(range(9), every=1, skip=["envs"] if way == "skip" else []):
    for _ in range(15):
        chance = 1 / (1 + np.exp(-obs @ weights))
        actions = (rng.random(4) < chance).astype(int)
        answer = envs.step(actions)
        has_fallen = answer.last() if flavour == "dm" else answer[2]
        weights -= 0.5 * (has_fallen * (actions - chance)) @ obs
        obs = answer.observation.obs if flavour == "dm" else answer[0]
    print(f"step {update}:", fingerprint(obs, weights))
print("end:", fingerprint(weights))
