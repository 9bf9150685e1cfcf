"""A policy gradient in torch on a vector env. It uses only what every supported release has."""

import sys

import gymnasium as gym
import torch

import rlstash
from killed_programs import fingerprint

torch.manual_seed(0)
envs = gym.vector.SyncVectorEnv([lambda: gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))] * 2)
obs, _ = envs.reset(seed=0)
policy = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 2))
optimizer = torch.optim.Adam(policy.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
noise = torch.Generator().manual_seed(1)
for step in rlstash.Run(sys.argv[1]).loop(range(9), every=2):
    losses = []
    for _ in range(8):
        choice = torch.distributions.Categorical(logits=policy(torch.tensor(obs) + torch.rand(4, generator=noise)))
        action = choice.sample()
        obs, reward, *_ = envs.step(action.numpy())
        losses.append(-choice.log_prob(action) * torch.tensor(reward))
    optimizer.zero_grad()
    torch.stack(losses).mean().backward()
    optimizer.step()
    schedule.step()
    print(f"step {step}: {fingerprint(obs, *policy.parameters())}")
print(f"end: {fingerprint(*policy.parameters())}")
