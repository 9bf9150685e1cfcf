"""Jobs of torch processes that are killed, signalled and damaged, against the unbroken run.

Each rank has its own env, replay and generators. A fault comes at the Nth event of some kind, never by the clock.
"""

import itertools
import os
import random
import signal
import warnings
from collections import deque
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import rlstash
from jobs import Died, torch_job
from rlstash.storage.folder import Folder

SOAK = bool(os.environ.get("RLSTASH_SOAK"))
ENDLESS = 10**6
EVENTS = "step", "update", "before a file", "after a file", "read"


class Fault(NamedTuple):
    rank: int
    event: str
    count: int
    signal: int = signal.SIGKILL


class Trigger:
    def __init__(self, fault):
        self.fault = fault
        self.counter = itertools.count(1)

    def __rlstash_reference__(self):
        return "no part of the state"

    def note(self, event):
        if self.fault and event == self.fault.event and next(self.counter) == self.fault.count:
            os.kill(os.getpid(), self.fault.signal)

    def watch_storage(self):
        create, read_into = Folder.create, Folder.read_into

        def noted_create(*args, **options):
            self.note("before a file")
            create(*args, **options)
            self.note("after a file")

        def noted_read(*args):
            self.note("read")
            return read_into(*args)

        Folder.create, Folder.read_into = noted_create, noted_read


def with_zero(net):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = nn.parallel.DistributedDataParallel(net)
    return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)


def with_fsdp(net):
    from torch.distributed.fsdp import fully_shard

    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    fully_shard(net[0], mesh=mesh)
    return fully_shard(net, mesh=mesh), torch.optim.Adam(net.parameters(), lr=0.01)


def train(rank, folder, parallel, steps, seed, *fault):
    """Q-learning. Return the first step that it took, and all that it ends with."""
    trigger = Trigger(Fault(*fault) if fault and Fault(*fault).rank == rank else None)
    trigger.watch_storage()
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(4, 25), nn.Tanh(), nn.Dropout(0.1), nn.Linear(25, 2))
    model, optimizer = globals()[parallel](net)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    torch.manual_seed(seed + rank)
    random.seed(seed + rank)
    rng = np.random.default_rng(seed + rank)
    env = gym.make("CartPole-v1")
    obs, _ = env.reset(seed=seed + rank)
    replay = deque(maxlen=30)
    losses = []
    run = rlstash.Run(folder, ranks=True, keep=rlstash.Keep(last=3))
    for step in run.loop(range(steps), every=2):
        trigger.note("step")
        os.environ.setdefault("FIRST_STEP", str(step))  # out of the loop's sight
        for _ in range(4):
            with torch.no_grad():
                greedy = int(model(torch.as_tensor(obs)).argmax())
            action = int(rng.integers(2)) if random.random() < 0.3 else greedy
            after, reward, ended, cut_off, _ = env.step(action)
            replay.append((obs, action, reward * (not ended)))
            obs = env.reset()[0] if ended or cut_off else after
        batch = [replay[index] for index in rng.integers(len(replay), size=8)]
        observations, actions, rewards = (torch.as_tensor(np.array(column)) for column in zip(*batch, strict=True))
        loss = (model(observations)[range(8), actions] - rewards).square().mean()
        optimizer.zero_grad()
        loss.backward()
        trigger.note("update")
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    weights = [getattr(each, "_local_tensor", each).tolist() for each in model.state_dict().values()]
    draws = rng.random(), random.random(), torch.rand(1).item(), env.reset()[0].tolist()
    return int(os.environ["FIRST_STEP"]), (weights, losses, obs.tolist(), [each[1] for each in replay], draws)


def train_after_damage(rank, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", rlstash.DamageWarning)
        result = train(rank, *args)
    assert any(each.category is rlstash.DamageWarning for each in caught)
    return result


def damage_newest_pack(folder, rank):
    packs = [pack for pack in (folder / "packs").iterdir() if pack.name.endswith(f"-rank{rank}.pack")]
    pack = max(packs)
    pack.chmod(0o644)
    pack.write_bytes(bytes(byte ^ 0xFF for byte in pack.read_bytes()))


def kills(draws, size):
    """The first is always in the middle of a save."""
    for event in ["after a file", *draws.choices(EVENTS, k=25 if SOAK else 1)]:
        yield Fault(draws.randrange(size), event, 1 if event == "read" else draws.randint(1, 6))


JOBS = [("with_zero", 3), ("with_fsdp", 2)] + [("with_zero", 2), ("with_fsdp", 3)] * SOAK


@pytest.mark.parametrize(("parallel", "size"), JOBS)
def test_a_job_matches_the_unbroken_run_after_a_signal_kills_and_damage(tmp_path, parallel, size):
    if parallel == "with_fsdp":
        pytest.importorskip("torch.distributed.fsdp._fully_shard")
    draws = random.Random(f"{parallel} {size}")
    folder = tmp_path / "broken"

    stop = Fault(draws.randrange(size), "step", 4, signal.SIGTERM)
    assert torch_job(train, size, folder, parallel, ENDLESS, 0, *stop, may_die=True) == [-signal.SIGTERM] * size
    assert rlstash.open(folder).step >= 3

    # Every later start builds other weights, envs and generators, so only a whole resume can match.
    for kill in kills(draws, size):
        results = torch_job(train, size, folder, parallel, ENDLESS, 100, *kill, may_die=True)
        assert all(isinstance(result, Died) for result in results)
        assert results[kill.rank] == -signal.SIGKILL, kill

    newest = rlstash.open(folder).step
    steps = newest + 6
    resumed = torch_job(train, size, folder, parallel, steps, 200)
    unbroken = [outcome for _, outcome in torch_job(train, size, tmp_path / "unbroken", parallel, steps, 0)]
    assert resumed == [(newest + 1, outcome) for outcome in unbroken]

    damage_newest_pack(folder, draws.randrange(1, size))
    starts, outcomes = zip(*torch_job(train_after_damage, size, folder, parallel, steps, 300), strict=True)
    assert len(set(starts)) == 1
    assert starts[0] > newest
    assert list(outcomes) == unbroken
