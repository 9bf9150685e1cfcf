"""Stall, time to durable, bytes and restore, beside the five peers.

The contestants take turns, so that a change in the machine's mood hits them alike. Each save begins after the last
has finished. Deleting the previous checkpoint is timed only where a row says so, and then for all.
"""

import copy
import logging
import os
import pickle
import random
import shutil
import statistics
import time
import warnings
from collections import defaultdict
from functools import partial

import gymnasium
import numpy as np
import orbax.checkpoint as ocp
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import common
import rlstash
from common import Row, against_best, milliseconds, number
from rlstash.threads import CORES, parallel

logging.getLogger("absl").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", "torch.distributed is")
WARM_UP = 2


def peers(arrays):
    """Each peer's `save(folder)`, which may return a function to wait with. `arrays()` gives the flat state."""
    orbax = ocp.StandardCheckpointer()

    def tensors(cache={}):  # noqa: B006 - a dict of arrays is wrapped once, so that no peer pays for it
        state = arrays()
        if cache.get("of") is not state:
            cache.update(of=state, value={name: torch.as_tensor(array) for name, array in state.items()})
        return cache["value"]

    def save_pickle(folder):
        with open(folder / "state", "wb") as file:
            pickle.dump(arrays(), file, protocol=5)

    def save_orbax(folder):
        orbax.save(folder / "state", arrays())
        return orbax.wait_until_finished

    return {
        "torch.save": lambda folder: torch.save(tensors(), folder / "state"),
        "safetensors": lambda folder: safetensors.torch.save_file(tensors(), folder / "state"),
        "pickle 5": save_pickle,
        "Orbax": save_orbax,
        "torch DCP": lambda folder: dcp.async_save(tensors(), checkpoint_id=folder / "state", no_dist=True).result,
    }


def race(folder, ours, theirs, change, rounds, replace=True, **options):
    """Return the stall, the time to durable, and megabytes written, by contestant.

    With `replace`, the time to durable includes deleting the previous checkpoint. Peers do that first, which is unsafe
    but quicker: they write to the memory and the blocks that were just freed. Without it, nobody deletes.
    """
    stall, durable, written = (defaultdict(list) for _ in range(3))
    runs = {name: rlstash.Run(folder / name, keep=rlstash.Keep() if replace else None, **options) for name in ours}
    for step in range(WARM_UP + rounds):
        change()
        names = [*ours, *theirs]
        random.Random(step).shuffle(names)  # who goes first finds the data in the caches, and who follows, the code
        for name in names:
            place, deleting = folder / name, 0
            if name in theirs:
                if replace:
                    deleting = milliseconds(partial(shutil.rmtree, place, ignore_errors=True))
                elif step:
                    place.rename(folder / f"{name} {step}")
                place.mkdir()
            before = set(common.files(place))
            os.sync()
            start = time.perf_counter()
            wait = theirs[name](place) if name in theirs else runs[name].save(step, ours[name]) or runs[name].flush
            returned = time.perf_counter()
            if wait:
                wait()
            if name in theirs:
                common.on_each([*place.rglob("*"), place], os.fsync)
            if step >= WARM_UP:
                durable[name].append((time.perf_counter() - start) * 1e3 + deleting)
                stall[name].append((returned - start) * 1e3)
                written[name].append(sum(path.stat().st_size for path in set(common.files(place)) - before) / 1e6)
    for run in runs.values():
        run.close()
    return stall, durable, written


def row(figure, unit, results, target, limit="", ours="rlstash"):
    theirs = {name: values for name, values in results.items() if not name.startswith("rlstash")}
    return against_best(figure, unit, results[ours], theirs, target, limit)


def copy_limit(arrays):
    pairs = [(array.copy(), array) for array in arrays]
    shares = [pairs[index::CORES] for index in range(CORES)]

    def copy_all(threads):
        return milliseconds(lambda: parallel(lambda share: [np.copyto(*pair) for pair in share], shares, threads))

    best = min(statistics.median(copy_all(threads) for _ in range(9)) for threads in (1, CORES))
    return f"limit: one memory copy {number(best)}"


def write_limit(folder, size):
    data, times = np.random.default_rng(0).bytes(size), []
    for turn in range(5):
        os.sync()
        with open(folder / f"raw {turn}", "wb", buffering=0) as file:
            times.append(milliseconds(lambda: (file.write(data), os.fsync(file.fileno()))))
    return f"limit: one raw write and fsync {number(statistics.median(times))}"


def small(folder):
    state = common.small()

    def alone(name, **options):  # in one race they would warm the caches for each other, as nobody does for a peer
        return race(folder / name, {"rlstash": state}, peers(lambda: state), lambda: common.train(state), 60, **options)

    yield row("small: stall", "ms", alone("usual")[0], 0.7, copy_limit(state.values()))
    yield row("small: stall with `global_rng=False`", "ms", alone("bare", global_rng=False)[0], None)


def dense(folder):
    state = common.dense()
    contest = {"rlstash": state}, peers(lambda: state), lambda: common.train(state), 9
    _, durable, _ = race(folder / "kept", *contest, replace=False)
    shutil.rmtree(folder / "kept")
    stall, replaced, _ = race(folder, *contest)
    yield row("dense: stall", "ms", stall, 0.5, copy_limit(sorted(state.values(), key=np.size)))
    yield row("dense: time to durable", "ms", durable, 1.2, write_limit(folder, 269_000_000))
    yield row("dense: that, and deleting the previous one", "ms", replaced, None)

    target = {name: np.ones_like(array) for name, array in state.items()}
    tensors = {name: torch.from_numpy(array) for name, array in target.items()}

    def restore_safetensors():
        for name, tensor in safetensors.torch.load_file(folder / "safetensors" / "state").items():
            tensors[name].copy_(tensor)

    ours, theirs = [], []
    for _ in range(15):
        theirs.append(milliseconds(restore_safetensors))
        ours.append(milliseconds(lambda: rlstash.open(folder / "rlstash").restore(target)))
    yield Row("dense: checked restore in place", "ms", ours, "safetensors, unchecked", theirs, 1.2)


def replay(folder):
    frames = common.atari_frames()
    state = common.replay(200_000, frames)
    ours = {"rlstash": state, "rlstash ring": common.hinted(state)}
    stall, _, written = race(folder, ours, peers(lambda: state), lambda: common.play(state, frames), 5)
    yield row("replay: stall, no hint", "ms", stall, 0.5)
    yield row("replay: stall with `ring`", "ms", stall, 1 / 30, copy_limit([frames[:1000]] * 2), "rlstash ring")
    yield row("replay: written per save", "MB", written, 1 / 20)


def capacity(folder):
    frames = common.atari_frames()
    states = {"rlstash 200k": common.replay(200_000, frames), "rlstash 1M": common.replay(1_000_000, frames)}
    ours = {name: common.hinted(state) for name, state in states.items()}
    stall, *_ = race(folder, ours, {}, lambda: [common.play(state, frames) for state in states.values()], 30)
    figure = "replay: stall with `ring` at 1,000,000 frames"
    yield Row(figure, "ms", stall["rlstash 1M"], "itself at 200,000", stall["rlstash 200k"], 1.1)


def mlp():
    return nn.Sequential(nn.Linear(17, 256), nn.Tanh(), *(nn.Linear(256, 256) for _ in range(2)), nn.Linear(256, 6))


def live_objects(model):
    """Return the model with its optimizer and an env."""
    env = gymnasium.make("CartPole-v1")
    env.reset(seed=0)
    return {"model": model, "optim": torch.optim.Adam(model.parameters()), "env": env}


def learn(model, optim):
    model(torch.randn(8, 17)).square().sum().backward()
    optim.step()
    optim.zero_grad()


def live_peers(model, optim):
    """They are timed with taking the state dicts, flattened where they need it. They do not get the env."""

    def flat():
        moments = optim.state_dict()["state"]
        tensors = model.state_dict() | {f"{at}.{key}": x for at, each in moments.items() for key, x in each.items()}
        return {name: tensor.numpy() for name, tensor in tensors.items()}

    theirs = peers(flat)
    theirs["torch.save"] = lambda place: torch.save([model.state_dict(), optim.state_dict()], place / "state")
    return theirs


def live_stalls(folder, model, rounds, without=()):
    state = live_objects(model)
    learner = model, state["optim"]
    theirs = {name: save for name, save in live_peers(*learner).items() if name not in without}
    stall, *_ = race(folder, {"rlstash": state}, theirs, partial(learn, *learner), rounds)
    return stall


def live(folder):
    yield row("torch module, Adam and env: stall", "ms", live_stalls(folder, mlp(), 30), 1.2)


def deep(folder):
    """Ten times the tensors of `live`, and ten times the bytes. Orbax and torch DCP, the slowest, are left out."""
    blocks = [nn.Sequential(nn.Linear(270, 270), nn.LayerNorm(270), nn.Tanh()) for _ in range(19)]
    model = nn.Sequential(nn.Linear(17, 270), *blocks, nn.Linear(270, 6))
    stall = live_stalls(folder, model, 15, without=("Orbax", "torch DCP"))
    yield row("the same, with ten times the layers: stall", "ms", stall, 1.2)


def leaves(folder):
    """Orbax and torch DCP are left out: they are the slowest with 36 arrays already."""
    state = common.weights([(16,)] * 10_000)
    theirs = {name: save for name, save in peers(lambda: state).items() if name not in ("Orbax", "torch DCP")}
    stall, *_ = race(folder, {"rlstash": state}, theirs, lambda: common.train(state), 15, replace=False)
    yield row("10,000 small leaves: stall", "ms", stall, None)


def swap(folder):
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), *(nn.Linear(256, 256) for _ in range(2)), nn.Linear(256, 8))
    with rlstash.Pool(folder / "pool") as pool:
        members, dicts = [], []
        for _ in range(4):
            nn.init.normal_(model[0].weight)
            members.append(pool.add(model))
            dicts.append(copy.deepcopy(model.state_dict()))
        slot, ours, theirs = pool.slot(model), [], []
        for _ in range(300):
            ours.append(milliseconds(lambda: [slot.load(member) for member in members]) / 4)
            theirs.append(milliseconds(lambda: [model.load_state_dict(each) for each in dicts]) / 4)
    limit = copy_limit([tensor.numpy() for tensor in dicts[0].values()])
    yield Row("opponent swap, 0.6 MB", "ms", ours, "load_state_dict", theirs, 0.6, limit)
