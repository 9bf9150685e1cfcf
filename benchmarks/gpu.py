"""Stalls of states that live on a GPU, beside `torch.save` and torch DCP. `device="cpu"` tries the code without one."""

from functools import partial

import torch

import common
import rlstash
import saves
from common import Row

RING_ROWS = 200_000


def _is_missing(device):
    return device == "cuda" and not torch.cuda.is_available()


def _skipped(figures):
    return [Row(figure, "", [], note="no CUDA device") for figure in figures]


def _race(folder, ours, tensors, change, rounds, device):
    def change_and_wait():  # so that no contestant is charged for the training step
        change()
        if device == "cuda":
            torch.cuda.synchronize()

    peers = saves.peers(lambda: tensors)
    theirs = {name: peers[name] for name in ("torch.save", "torch DCP")}
    return saves.race(folder, ours, theirs, change_and_wait, rounds)


def gpu_weights(folder, device="cuda"):
    states = {"GPU, small: stall": (common.small, 30), "GPU, dense: stall": (common.dense, 9)}
    if _is_missing(device):
        yield from _skipped(states)
        return
    for figure, (make, rounds) in states.items():
        state = {name: torch.from_numpy(array).to(device) for name, array in make().items()}
        train = partial(common.train, state)
        stall, _, _ = _race(folder / make.__name__, {"rlstash": state}, state, train, rounds, device)
        yield saves.row(figure, "ms", stall, None)


def gpu_replay(folder, device="cuda"):
    """The frames are noise, and 1% of them are new at each save."""
    figures = "GPU, replay: stall, no hint", "GPU, replay: stall with `ring`"
    if _is_missing(device):
        yield from _skipped(figures)
        return
    frames = torch.randint(256, (RING_ROWS, *common.FRAME), dtype=torch.uint8, device=device)
    state = {"frames": frames, "rewards": torch.rand(RING_ROWS, device=device), "added": torch.tensor([RING_ROWS])}
    hinted = rlstash.ring(dict(state), "frames", "rewards", added=lambda: int(state["added"]))

    def play():
        start = int(state["added"]) % RING_ROWS
        count = RING_ROWS // 100
        frames[start : start + count].random_(256)
        state["rewards"][start : start + count].uniform_()
        state["added"] += count

    stall, _, _ = _race(folder, {"rlstash": state, "rlstash ring": hinted}, state, play, 5, device)
    yield saves.row(figures[0], "ms", stall, None)
    yield saves.row(figures[1], "ms", stall, None, ours="rlstash ring")
