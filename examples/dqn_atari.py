"""DQN on Atari. Kill it at any moment and start the same command: it ends with the same weights, bit for bit.

The replay buffer is marked with `rlstash.ring`, so a save looks only at the frames added since the last one.
"""

import argparse
import copy
import hashlib
import random
from dataclasses import dataclass, fields
from types import SimpleNamespace

import ale_py
import gymnasium as gym
import numpy as np
import torch
from torch import nn

import rlstash

STACK = 4  # frames in an observation


@dataclass
class Args:
    location: str = "runs/dqn-atari"  # a folder or a bucket's URL
    env_id: str = "ALE/Breakout-v5"
    steps: int = 1_000_000  # agent steps in all, of 4 frames each
    save_every: int = 10_000
    seed: int = 1
    buffer_size: int = 200_000  # 1.4 GB of frames
    learning_starts: int = 20_000
    train_every: int = 4
    target_every: int = 1_000  # steps between new target networks
    batch_size: int = 32
    learning_rate: float = 1e-4
    gamma: float = 0.99
    explore_steps: int = 100_000  # epsilon falls from 1 to 0.01 over these


class ReplayBuffer:
    """Keeps each frame once, and stacks frames when it samples. A row never changes until it is overwritten."""

    def __init__(self, size: int):
        self.frame = np.zeros((size, 84, 84), np.uint8)  # the newest one that the agent saw before it acted
        self.action = np.zeros(size, np.int64)
        self.reward = np.zeros(size, np.float32)
        self.done = np.zeros(size, np.bool_)
        self.added = 0  # rows ever written, not the cursor

    def add(self, frame, action, reward, done):
        row = self.added % len(self.frame)
        self.frame[row], self.action[row], self.reward[row], self.done[row] = frame, action, reward, done
        self.added += 1

    def sample(self, count: int):
        size = len(self.frame)
        picked = np.random.randint(max(self.added - size, 0) + STACK - 1, self.added - 1, count)
        window = (picked[:, None] + np.arange(1 - STACK, 2)) % size  # an observation's frames, and the next frame
        frames, rows = self.frame[window], picked % size
        for index in range(STACK - 1):  # the env pads an episode's start with zeros
            frames[self.done[window[:, index]], : index + 1] = 0
        batch = frames[:, :-1], self.action[rows], self.reward[rows], frames[:, 1:], self.done[rows]
        return [torch.from_numpy(column) for column in batch]


def make_env(env_id: str):
    gym.register_envs(ale_py)
    # With sticky actions, the emulator's saved state is not enough. Resumable replays the episode instead.
    env = rlstash.gym.Resumable(gym.make(env_id, frameskip=1))
    env = gym.wrappers.RecordEpisodeStatistics(gym.wrappers.AtariPreprocessing(env))
    return gym.wrappers.FrameStackObservation(env, STACK, padding_type="zero")


def make_model(actions: int):
    layers = nn.Conv2d(STACK, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3, 1)
    features = [part for layer in layers for part in (layer, nn.ReLU())]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, actions))


def update(state, args: Args):
    obs, action, reward, next_obs, done = state.replay.sample(args.batch_size)
    with torch.no_grad():
        goal = reward + args.gamma * ~done * state.target(next_obs / 255).amax(1)
    loss = nn.functional.smooth_l1_loss(state.model(obs / 255).gather(1, action[:, None])[:, 0], goal)
    loss.backward()
    state.optim.step()
    state.optim.zero_grad()


def main(args: Args):
    random.seed(args.seed)
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    env = make_env(args.env_id)
    env.action_space.seed(args.seed)
    model = make_model(int(env.action_space.n))

    # Everything that changes from step to step lives here. Local variables are not saved.
    state = SimpleNamespace(
        model=model,
        target=copy.deepcopy(model),
        optim=torch.optim.Adam(model.parameters(), args.learning_rate, fused=True),
        replay=rlstash.ring(ReplayBuffer(args.buffer_size), "frame", "action", "reward", "done", added="added"),
        env=env,
        obs=env.reset(seed=args.seed)[0],
    )
    run = rlstash.Run(args.location, keep=rlstash.Keep(last=3, best=1, by="return"), config=args)

    for step in run.steps(state, args.steps, every=args.save_every):
        if random.random() < max(0.01, 1 - step / args.explore_steps):
            action = env.action_space.sample()
        else:
            with torch.no_grad():
                action = int(model(torch.from_numpy(state.obs)[None] / 255).argmax())
        next_obs, reward, terminated, truncated, info = env.step(action)
        state.replay.add(state.obs[-1], action, np.sign(reward), terminated or truncated)
        state.obs = next_obs
        if terminated or truncated:
            run.record({"return": info["episode"]["r"]})
            print(f"step {step} return {info['episode']['r']:.0f}", flush=True)
            state.obs = env.reset()[0]
        if step >= args.learning_starts and step % args.train_every == 0:
            update(state, args)
        if step % args.target_every == 0:
            state.target.load_state_dict(model.state_dict())

    weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    print(f"digest {hashlib.sha256(weights).hexdigest()[:16]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for field in fields(Args):
        parser.add_argument("--" + field.name.replace("_", "-"), type=field.type, default=field.default)
    main(Args(**vars(parser.parse_args())))
