"""The programs that wrote v2/. Each is run again on its frozen run, and must go on as if it had never stopped.

Their arithmetic is exact, so the results do not depend on the processor. Change nothing that they store.
"""

import contextlib
import functools
import itertools
import os
import threading
from collections import OrderedDict, deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import ml_dtypes
import numpy as np

import rlstash

Transition = namedtuple("Transition", "obs next_obs action note")
ROWS = 600  # enough to go by columns


@dataclass
class Episode:
    rewards: list
    info: dict


class Agent:
    """Its own methods leave out most of what training changes."""

    def __init__(self):
        self.weights = np.zeros(4)
        self.visits = {}
        self.warming_up = True
        self.frozen = np.arange(3.0)

    def get_weights(self):
        return self.weights

    def set_weights(self, weights):
        self.weights[:] = weights

    def act(self):
        return len(self.visits)


class Buffer:
    def __init__(self):
        self.obs = np.zeros((3, 50, 2), np.float32)
        self.added = 0
        rlstash.ring(self, "obs", added="added", axis=1)


def explore():
    return 1


def exploit():
    return 2


def noise(seed, size):
    return np.random.RandomState(seed).randint(256, size=size, dtype=np.uint8)


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), ["core"])


def fresh_state(config):
    import jax

    agent = Agent()
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ["data"])
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    return SimpleNamespace(
        agent=agent,
        act=agent.act,
        policy=explore,
        config=config,
        buffer=Buffer(),
        transitions=deque(maxlen=ROWS),
        episodes=[],
        table={},
        named=OrderedDict(a=1),
        deep=nested(250),
        encoder=noise(0, 20_000),
        replay=np.zeros(20_000, np.uint8),
        placed=jax.device_put(np.zeros(2, np.float32), sharding),
    )


def train(state, step):
    state.agent.weights += 1
    state.agent.visits[step] = step
    vars(state.agent).pop("warming_up", None)
    state.agent.lock = threading.Lock()
    state.policy = exploit
    state.config["epsilon"] /= 2
    state.buffer.obs[:, state.buffer.added % 50] = step + 1
    state.buffer.added += 1
    frames = [np.full(2, number + step, np.float32) for number in range(ROWS + 1)]
    for number, (obs, next_obs) in enumerate(itertools.pairwise(frames)):
        state.transitions.append(Transition(obs, next_obs if number % 7 else None, number % 3, f"é{number % 5}"))
    state.episodes[:] = [Episode([step] * (number % 3), {"won": number % 2 == 0}) for number in range(ROWS)]
    state.table.update({(step, number): number / 2 for number in range(ROWS)})
    state.named.version = step
    state.replay[:] = noise(step + 1, 20_000)
    state.placed = state.placed + 1


def one_process(location, stop):
    """It has left-out parts, functions, ties, records, a ring along axis 1, a deep list, and a part to drop."""
    config = {"epsilon": 1.0, "seed": 1}
    state = fresh_state(config)
    keep = rlstash.Keep(last=2, every=2, drop=["replay"])
    with rlstash.Run(location, keep=keep, config=config) as run:
        for step in run.steps(state, stop, every=1):
            train(state, step)
    return state


def one_line(location, stop, logs):
    from torch.utils.tensorboard import SummaryWriter

    total = np.zeros(2)
    best = -1
    with SummaryWriter(logs) as writer, rlstash.Run(location) as run:
        for step in run.loop(range(stop), every=1):
            total += step
            best = max(best, step % 3)
            writer.add_scalar("total", total[0], step)
    return total.tolist(), best


def on_each_rank(rank, location, stop):
    """It has DDP, ZeRO's parts on other ranks, FSDP2's boxes, a tensor that awaits a reduction, and lent chunks."""
    import warnings

    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor import DTensor, Partial

    def layer():
        linear = torch.nn.Linear(2, 3)
        for parameter in linear.parameters():
            torch.nn.init.ones_(parameter)
        return linear

    warnings.filterwarnings("ignore", ".*was saved under other conditions")
    mesh = init_device_mesh("cpu", (2,))
    parallel = torch.nn.parallel.DistributedDataParallel(layer())
    sharded = fully_shard(layer(), mesh=mesh)
    state = {
        "parallel": parallel,
        "zero": ZeroRedundancyOptimizer(parallel.parameters(), torch.optim.SGD, lr=0.5, momentum=0.5),
        "sharded": sharded,
        "optimizer": torch.optim.SGD(sharded.parameters(), lr=0.5, momentum=0.5),
        "partial": DTensor.from_local(torch.zeros(2), mesh, [Partial()]),
        "own": np.zeros(2),
        "equal": noise(0, 10_000),
    }
    with rlstash.Run(location, ranks=True) as run:
        for step in run.steps(state, stop, every=1):
            for model, optimizer in (parallel, state["zero"]), (sharded, state["optimizer"]):
                optimizer.zero_grad()
                model(torch.full((2,), float(rank + step))).sum().backward()
                optimizer.step()
            state["partial"].to_local().add_(rank + 1)
            state["own"] += rank + 1
    return parallel.module.weight.tolist(), sharded.weight.full_tensor().tolist(), state["own"].tolist()


def weights_at(step):
    """One array changes a little in each step, one enough for a fresh base, and one not at all."""
    bits = {name: noise(seed, 8192).view(np.uint16) >> 2 for seed, name in enumerate(["slow", "fast", "frozen"])}
    for earlier in range(step):
        bits["slow"][earlier::500] += 1
        bits["fast"][np.random.RandomState(earlier).permutation(4096)[:100]] -= 1
    return {name: array.view(ml_dtypes.bfloat16) for name, array in bits.items()}


def publish(location, steps):
    with rlstash.Run(location, keep=rlstash.Keep(last=2, every=8)) as run:
        for step in steps:
            run.publish(step, weights_at(step))


def fill_pool(location):
    with rlstash.Pool(location) as pool:
        pool.add({"w": np.arange(3.0), "deep": nested(250)}, name="deep")
        pool.add({"w": np.arange(3.0)}, name="plain", parent="deep")
        pool.record(("deep", "plain"), (1, -1), games=2, symmetric=True)


def write(folder):
    """The record of how v2/ was made. A run holds the paths of its logs, so it was made in /tmp/v2."""
    from jobs import torch_job

    os.makedirs(folder)
    with contextlib.chdir(folder):
        for stop in 3, 5:  # the second start reuses the packs of the first
            one_process("run", stop)
        one_line("loop", 3, "logs")
        torch_job(on_each_rank, 2, os.path.abspath("job"), 2)
        publish("published", range(12))
        fill_pool("pool")
