"""SAC with an explicit state, and a replay buffer in files that a killed process leaves behind."""

import sys

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer
from torchrl.envs import GymEnv, StepCounter, TransformedEnv
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

import rlstash
from killed_programs import fingerprint

torch.manual_seed(0)
env = TransformedEnv(GymEnv("Pendulum-v1"), StepCounter(7))
env.set_seed(0)
network = nn.Sequential(MLP(3, 2, num_cells=[8]), NormalParamExtractor())
actor = ProbabilisticActor(
    TensorDictModule(network, ["observation"], ["loc", "scale"]),
    in_keys=["loc", "scale"],
    spec=env.action_spec,
    distribution_class=TanhNormal,
)
loss = SACLoss(actor, ValueOperator(MLP(4, 1, num_cells=[8]), in_keys=["observation", "action"]))
updater = SoftUpdate(loss, eps=0.9)
optimizer = torch.optim.Adam(loss.parameters(), 1e-2)
collector = Collector(env, actor, frames_per_batch=5, init_random_frames=10)
buffer = TensorDictReplayBuffer(storage=LazyMemmapStorage(18, scratch_dir=sys.argv[1] + "-rows"), batch_size=8)

state = {"collector": collector, "buffer": buffer, "loss": loss, "updater": updater, "optimizer": optimizer}
for step, batch in zip(rlstash.Run(sys.argv[1]).steps(state, 7, every=1), collector, strict=False):
    buffer.extend(batch)
    if step > 1:
        losses = loss(buffer.sample())
        (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        updater.step()
        collector.update_policy_weights_()
    print(f"step {step}:", fingerprint(batch["action"], *loss.state_dict().values()))

print("end:", fingerprint(buffer[:]["observation"]), buffer.storage._storage["observation"].filename is not None)
