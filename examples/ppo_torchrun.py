"""PPO on CartPole under torchrun, with DDP, and envs on each rank. The `for` statement is all that it knows of rlstash.

    torchrun --nproc-per-node 2 examples/ppo_torchrun.py

Kill any rank at any moment and start the same command: the weights and the curves end as if nothing had happened.
To see that proved, put `rlstash check --` before it.
"""

import argparse
import hashlib
import time

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributions import Categorical
from torch.nn.parallel import DistributedDataParallel
from torch.utils.tensorboard import SummaryWriter

import rlstash

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--location", default="runs/ppo-torchrun", help="a folder or a bucket that all ranks see")
parser.add_argument("--tensorboard", default="runs/logs", help="for `tensorboard --logdir`")
parser.add_argument("--iterations", type=int, default=100, help="each is a rollout and an update")
parser.add_argument("--save-every", type=int, default=10)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--num-envs", type=int, default=4, help="on each rank")
parser.add_argument("--num-steps", type=int, default=128, help="of each env in a rollout")
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--minibatches", type=int, default=4)
parser.add_argument("--learning-rate", type=float, default=1e-3, help="falls linearly to 0")
parser.add_argument("--gamma", type=float, default=0.99)
parser.add_argument("--gae-lambda", type=float, default=0.95)
parser.add_argument("--clip", type=float, default=0.2)
args = parser.parse_args()


def network(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = network(2)
        self.critic = network(1)

    def forward(self, obs):
        return self.actor(obs), self.critic(obs)[..., 0]


def advantages_of(rewards, dones, values):
    """Generalised advantage estimation. `values` has one more row, for the state after the rollout."""
    advantages = torch.zeros_like(values)
    for t in reversed(range(len(rewards))):
        discount = args.gamma * (1 - dones[t])
        error = rewards[t] + discount * values[t + 1] - values[t]
        advantages[t] = error + discount * args.gae_lambda * advantages[t + 1]
    return advantages[:-1]


dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
seed = args.seed + 1000 * rank
torch.set_num_threads(1)
torch.manual_seed(seed)
envs = gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")] * args.num_envs, autoreset_mode="SameStep")
agent = DistributedDataParallel(Agent())  # it copies rank 0's weights to all, and averages the gradients
optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate)
writer = SummaryWriter(f"{args.tensorboard}/ppo-{args.seed}-{time.time_ns()}") if rank == 0 else None
obs = torch.from_numpy(envs.reset(seed=seed)[0])
running_returns = np.zeros(args.num_envs)
returns = []
env_steps = 0

iterations = range(1, args.iterations + 1)
for iteration in rlstash.Run(args.location, config=args, ranks=True).loop(iterations, every=args.save_every):
    rollout = []
    for _ in range(args.num_steps):
        with torch.no_grad():
            policy = Categorical(logits=agent.module.actor(obs))
        action = policy.sample()
        next_obs, reward, terminated, truncated, _ = envs.step(action.numpy())
        done = terminated | truncated
        rollout.append((obs, action, policy.log_prob(action), torch.tensor(reward).float(), torch.tensor(done).float()))
        obs = torch.from_numpy(next_obs)
        env_steps += args.num_envs * world_size
        running_returns += reward
        returns.extend(running_returns[done].tolist())
        running_returns[done] = 0

    observations, actions, log_probs, rewards, dones = map(torch.stack, zip(*rollout, strict=True))
    with torch.no_grad():
        values = agent.module.critic(torch.cat([observations, obs[None]]))[..., 0]
    advantages = advantages_of(rewards, dones, values)
    batch = [each.flatten(0, 1) for each in (observations, actions, log_probs, advantages, advantages + values[:-1])]

    optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - (iteration - 1) / args.iterations)
    for _ in range(args.epochs):
        for rows in torch.randperm(args.num_steps * args.num_envs).chunk(args.minibatches):
            seen, taken, old_log_prob, advantage, goal = (column[rows] for column in batch)
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            logits, value = agent(seen)
            policy = Categorical(logits=logits)
            ratio = (policy.log_prob(taken) - old_log_prob).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(1 - args.clip, 1 + args.clip) * advantage).mean()
            value_loss = nn.functional.mse_loss(value, goal)
            optimizer.zero_grad()
            (0.5 * value_loss - gain - 0.01 * policy.entropy().mean()).backward()
            optimizer.step()

    mean_return = torch.tensor(np.mean(returns[-20:] or [0.0]) / world_size)
    dist.all_reduce(mean_return)
    if rank == 0:
        writer.add_scalar("return", mean_return.item(), env_steps)
        writer.add_scalar("value loss", value_loss.item(), env_steps)
        print(f"iteration {iteration} return {mean_return:.0f}", flush=True)

if rank == 0:
    writer.close()
    weights = b"".join(tensor.numpy().tobytes() for tensor in agent.state_dict().values())
    print(f"digest {hashlib.sha256(weights).hexdigest()[:16]}")
dist.destroy_process_group()
