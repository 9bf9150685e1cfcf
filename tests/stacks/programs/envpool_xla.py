"""Steps an envpool through `xla()`, in a loop that never names the pool."""

import sys

import envpool
import numpy as np

import rlstash

envs = envpool.make("CartPole-v1", "gymnasium", num_envs=2)
handle, _, _, step_envs = envs.xla()
obs, _ = envs.reset()

for _ in rlstash.Run(sys.argv[1]).loop(range(3), every=1):
    handle, (obs, *_) = step_envs(handle, np.int32(obs[:, 2] > 0))
