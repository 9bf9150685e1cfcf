"""Jobs of two ranks on gloo. Both ranks start each timed call together, and the slower one's time counts.

The ranks meet through a TCP store in a third process, as they do under torchrun.
"""

import os
import random
import shutil
import socket
import time
from collections import defaultdict
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import common
import rlstash
from common import Row, milliseconds

RANKS = 2
LOOPBACK = "127.0.0.1"
WARM_UP = 2
WIDTH = 513
LAYERS = 85  # with Adam's moments, 510 tensors and 269 MB
STEP_SECONDS = 0.01
STEPS_IN_A_WINDOW = 30


def job(work, *args):
    """Return what `work(*args)` returns on rank 0."""
    listener = socket.create_server((LOOPBACK, 0))  # left to itself, the store would listen on every interface
    port = listener.getsockname()[1]
    store = dist.TCPStore(LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(as_a_rank, (store.port, results, work, args), RANKS)
    return results.get()


def as_a_rank(rank, port, results, work, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # as torchrun has it
    torch.manual_seed(0)
    dist.init_process_group("gloo", store=dist.TCPStore(LOOPBACK, port), rank=rank, world_size=RANKS)
    result = work(*args)
    if rank == 0:
        results.put(result)
    dist.barrier()
    dist.destroy_process_group()


def slowest(*times):
    each = torch.tensor(times, dtype=torch.float64)
    dist.all_reduce(each, dist.ReduceOp.MAX)
    return each.tolist()


def network(layers):
    norm = partial(nn.LayerNorm, WIDTH, elementwise_affine=False)  # so that no gradient vanishes
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), norm()) for _ in range(layers)))


def update(model, optimizer):
    """Change every weight and every moment."""
    nn.functional.mse_loss(model(torch.randn(8, WIDTH)), torch.randn(8, WIDTH)).backward()
    optimizer.step()
    optimizer.zero_grad()  # or rlstash would store the gradients, which DCP does not


def in_turns(names, turn):
    """All ranks shuffle alike."""
    return random.Random(turn).sample(names, len(names))


# FSDP2 against DCP


def race_sharded(folder, rounds):
    model = network(LAYERS)
    for layer in model:
        fully_shard(layer)
    fully_shard(model)
    optimizer = torch.optim.Adam(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    group = dist.new_group(backend="gloo")  # DCP's background thread needs one of its own
    run = rlstash.Run(folder / "rlstash", ranks=True)

    def state_dicts():
        return {name: each.state_dict() for name, each in state.items()}

    def save_ours(step):
        run.save(step, state)
        return run.flush

    def save_theirs(step):
        return dcp.async_save(state_dicts(), checkpoint_id=folder / f"dcp {step}", process_group=group).result

    def restore_ours():
        rlstash.Run(folder / "rlstash", ranks=True).resume(state)

    def restore_theirs():
        dcp.load(state_dicts(), checkpoint_id=folder / f"dcp {WARM_UP + rounds - 1}")

    stall, durable, restore = (defaultdict(list) for _ in range(3))
    saves = {"rlstash": save_ours, "DCP": save_theirs}
    for step in range(WARM_UP + rounds):
        update(model, optimizer)
        for name in in_turns(list(saves), step):
            os.sync()
            dist.barrier()
            start = time.perf_counter()
            wait = saves[name](step)
            returned = time.perf_counter()
            wait()  # DCP syncs its files too
            stalled, took = slowest(returned - start, time.perf_counter() - start)
            stall[name].append(stalled * 1e3)
            durable[name].append(took * 1e3)
    run.close()

    restores = {"rlstash": restore_ours, "DCP": restore_theirs}
    for turn in range(WARM_UP + rounds):
        for name in in_turns(list(restores), turn):
            dist.barrier()
            restore[name] += slowest(milliseconds(restores[name]))
    return [{name: times[WARM_UP:] for name, times in each.items()} for each in (stall, durable, restore)]


def fsdp(folder):
    stall, durable, restore = job(race_sharded, folder, 7)
    what = "2 ranks, FSDP2, 269 MB"
    yield Row(f"{what}: stall", "ms", stall["rlstash"], "torch DCP", stall["DCP"], 0.5)
    yield Row(f"{what}: time to durable", "ms", durable["rlstash"], "torch DCP", durable["DCP"])
    yield Row(f"{what}: checked restore in place", "ms", restore["rlstash"], "torch DCP", restore["DCP"], 1)


# DDP against one process


def megabytes_written(folder, layers, saves=2):
    """Rank 0 also saves the same objects in a run of its own."""
    model = DistributedDataParallel(network(layers))
    optimizer = torch.optim.Adam(model.parameters())
    runs = {"joint": rlstash.Run(folder / "joint", ranks=True)}
    if dist.get_rank() == 0:
        runs["alone"] = rlstash.Run(folder / "alone", ranks=False)
    for step in range(saves):
        update(model, optimizer)
        for run in runs.values():
            run.save(step, {"model": model, "optimizer": optimizer})
            run.flush()
    for run in runs.values():
        run.close()
    return {name: [common.size_of(folder / name) / saves / 1e6] for name in runs}


def ddp(folder):
    for layers, size in ((LAYERS, "269 MB"), (2 * LAYERS, "538 MB, more than staging holds")):
        written = job(megabytes_written, folder / "runs", layers)
        shutil.rmtree(folder / "runs")
        figure = f"2 ranks, DDP and Adam, {size}: written per save"
        yield Row(figure, "MB", written["joint"], "itself in one process", written["alone"], 1.05)


# Agreeing on when to stop


def busy(count):
    """Plain Python holds the interpreter's lock, so any other thread's work shows in full."""
    total = 0
    for number in range(count):
        total += number * number


def milliseconds_per_step(location, ranks, count):
    """Time the turns of a new loop, without its start and its end."""
    with rlstash.Run(location, ranks=ranks) as run:
        for step in run.steps({"weights": torch.zeros(4)}, 10**9, every_seconds=3600):
            if step == WARM_UP:
                start = time.perf_counter()
            if step == WARM_UP + STEPS_IN_A_WINDOW:
                took = time.perf_counter() - start
                break
            busy(count)
            dist.all_reduce(torch.zeros(1))
    return took / STEPS_IN_A_WINDOW * 1e3


def race_steps(folder, windows):
    trial = 100_000
    (took,) = slowest(min(milliseconds(partial(busy, trial)) for _ in range(20)))
    count = round(trial * STEP_SECONDS * 1e3 / took)
    times = defaultdict(list)
    for window in range(windows):
        for ranks in in_turns([True, False], window):
            location = folder / ("joint" if ranks else f"rank {dist.get_rank()}") / str(window)
            times[ranks] += slowest(milliseconds_per_step(location, ranks, count))
    return times


def agreeing(folder):
    times = job(race_steps, folder, 40)
    figure = "2 ranks: a 10 ms step, agreeing on when to save and stop"
    yield Row(figure, "ms", times[True], "itself with `ranks=False`", times[False], 1.01)
