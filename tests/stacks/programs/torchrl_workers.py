"""Collects in other processes, for as many batches as the third argument says. Each action is the policy's bias."""

import multiprocessing
import sys

import torch
from tensordict.nn import TensorDictModule
from torchrl import collectors, envs

import rlstash


def make_env():
    return envs.GymEnv("Pendulum-v1")


multiprocessing.set_start_method("fork", force=True)  # which spares each worker the imports
layer = torch.nn.Linear(3, 1).requires_grad_(False)
layer.weight.zero_()
layer.bias.zero_()
policy = TensorDictModule(layer, ["observation"], ["action"])
budget = {"frames_per_batch": 4, "total_frames": 4 * int(sys.argv[3])}
if sys.argv[2] == "ParallelEnv":
    collector = collectors.Collector(envs.ParallelEnv(2, make_env, mp_start_method="fork"), policy, **budget)
else:
    collector = getattr(collectors, sys.argv[2])([make_env, make_env], policy, **budget)

for i, batch in enumerate(rlstash.Run(sys.argv[1]).loop(collector, every=1)):
    print(f"step {i}:", batch["action"].mean().item())
    layer.bias += 1
    collector.update_policy_weights_()
print("end:", layer.bias.item())
collector.shutdown()
