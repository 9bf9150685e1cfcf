"""A learner whose model, replay ring and random draws are all on CUDA. Its second argument is "real" or "stand-in"."""

import contextlib
import sys
from collections import deque

import torch
from torch import nn

import rlstash
from killed_programs import fingerprint
from stand_in_gpu import StandInGpu


class Replay:
    def __init__(self):
        self.obs = torch.zeros(40, 64, device="cuda")
        self.count = 0

    def add(self, rows):
        start = self.count % len(self.obs)
        self.obs[start : start + len(rows)] = rows
        self.count += len(rows)

    def sample(self):
        rows = torch.randint(min(self.count, len(self.obs)), (16,), device="cuda")
        return self.obs.index_select(0, rows)


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), nn.Dropout(0.2), nn.Tanh(), nn.Linear(32, 1)).to("cuda")
    optim = torch.optim.Adam(model.parameters())
    replay = rlstash.ring(Replay(), "obs", added="count")
    losses = deque(maxlen=3)
    obs = torch.zeros(8, 64)  # the first step moves it to the GPU

    for step in rlstash.Run(sys.argv[1]).loop(range(8), every=1):
        assert obs.is_cuda == (step > 0)
        obs = 0.9 * obs.to("cuda") + torch.randn(8, 64, device="cuda")
        replay.add(obs)
        loss = (model(replay.sample()) - torch.rand(())).square().mean()
        optim.zero_grad()
        loss.backward()
        optim.step()
        losses.append(loss.detach())
        print(f"step {step}:", fingerprint(torch.stack(list(losses)), obs))
    print("end:", fingerprint(*model.parameters(), replay.obs))


with StandInGpu() if sys.argv[2] == "stand-in" else contextlib.nullcontext():
    main()
