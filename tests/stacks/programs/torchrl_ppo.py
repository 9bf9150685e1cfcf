"""PPO, with the collector as the loop's items. The second argument says how the environments are batched."""

import sys

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import rlstash
from killed_programs import fingerprint


def make_env():
    return envs.GymEnv("Pendulum-v1")


torch.manual_seed(0)
base = make_env() if sys.argv[2] == "single" else getattr(envs, sys.argv[2])(2, make_env)
transforms = envs.ObservationNorm(in_keys=["observation"]), envs.StepCounter(7), envs.RewardSum()
env = envs.TransformedEnv(base, envs.Compose(*transforms))
env.set_seed(0)
env.transform[0].init_stats(8, reduce_dim=tuple(range(env.ndim + 1)), cat_dim=0)

network = nn.Sequential(MLP(out_features=2, num_cells=[8]), NormalParamExtractor())
actor = ProbabilisticActor(
    TensorDictModule(network, ["observation"], ["loc", "scale"]),
    in_keys=["loc", "scale"],
    spec=env.action_spec,
    distribution_class=TanhNormal,
    return_log_prob=True,
)
critic = ValueOperator(MLP(out_features=1, num_cells=[8]), in_keys=["observation"])
critic(actor(env.reset()))

collector = Collector(env, actor, frames_per_batch=12, total_frames=72)
buffer = ReplayBuffer(storage=LazyTensorStorage(12), sampler=SamplerWithoutReplacement(), batch_size=6)
advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic, average_gae=True)
loss = ClipPPOLoss(actor, critic)
optimizer = torch.optim.Adam(loss.parameters(), 1e-2)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(collector))
returns = []

for i, batch in enumerate(rlstash.Run(sys.argv[1]).loop(collector, every=2)):
    advantage(batch)
    buffer.extend(batch.reshape(-1))
    for minibatch in buffer:
        losses = loss(minibatch)
        (losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]).backward()
        optimizer.step()
        optimizer.zero_grad()
    schedule.step()
    returns.append(batch["next", "episode_reward"].mean().item())
    print(f"step {i}:", fingerprint(batch["observation"], batch["collector", "traj_ids"], *loss.parameters()))

print("end:", fingerprint(returns, *loss.parameters()))
collector.shutdown()
