"""Rows of the results table, and the states that are measured."""

import os
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import rlstash

FRAME = (84, 84)
CACHE = Path(__file__).parents[1] / ".tools" / "breakout-frames"


@dataclass
class Row:
    """`ours` and `theirs` are repeated measurements. `target` bounds their medians' ratio, or `ours` if it is alone."""

    figure: str
    unit: str
    ours: list
    peer: str = ""
    theirs: list | None = None
    target: float | None = None
    note: str = ""

    @property
    def value(self):
        return statistics.median(self.ours) / (statistics.median(self.theirs) if self.theirs else 1)


def against_best(figure, unit, ours, peers, target, limit=""):
    best = min(peers, key=lambda name: statistics.median(peers[name]))
    others = [f"{name} {number(statistics.median(values))}" for name, values in peers.items() if name != best]
    return Row(figure, unit, ours, best, peers[best], target, "; ".join(filter(None, [", ".join(others), limit])))


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def milliseconds(function):
    start = time.perf_counter()
    function()
    return (time.perf_counter() - start) * 1e3


def files(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file()]


def size_of(folder):
    return sum(path.stat().st_size for path in files(folder))


def on_each(paths, action):
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        action(descriptor)
        os.close(descriptor)


def weights(shapes):
    rng = np.random.default_rng(0)
    return {f"layer{index}": rng.standard_normal(shape, np.float32) for index, shape in enumerate(shapes)}


def small():
    """An actor and a critic, with Adam's two moments: 36 arrays, 1.7 MB."""
    return weights([(256, 17), (256,), (256, 256), (256,), (6, 256), (6,)] * 6)


def dense():
    """512 arrays, 269 MB."""
    return weights([(512, 512), (512,)] * 256)


def train(state):
    for array in state.values():
        array += 1e-3


def atari_frames(count=220_000):
    """Frames of Breakout under random play, four emulator frames apart. They are made once, and kept."""
    if not rlstash.checkpoints(CACHE):
        import ale_py
        import cv2

        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        ale, rng, frames = ale_py.ALEInterface(), np.random.default_rng(0), np.empty((count, *FRAME), np.uint8)
        ale.setInt("random_seed", 0)
        ale.setInt("frame_skip", 4)
        ale.loadROM(ale_py.roms.get_rom_path("breakout"))
        actions = ale.getMinimalActionSet()
        for frame in frames:
            ale.act(actions[rng.integers(len(actions))])
            frame[:] = cv2.resize(ale.getScreenGrayscale(), FRAME, interpolation=cv2.INTER_AREA)
            if ale.game_over():
                ale.reset_game()
        with rlstash.Run(CACHE) as run:
            run.save(0, {"frames": frames})
    return rlstash.open(CACHE).load("frames")


def replay(rows, frames=None):
    """A buffer that is full of `frames`, which repeat if it is larger; without them, an empty one."""
    state = {
        "frames": np.zeros((rows, *FRAME), np.uint8),
        "actions": np.zeros(rows, np.int32),
        "rewards": np.zeros(rows, np.float32),
        "dones": np.zeros(rows, np.uint8),
        "added": np.zeros(1, np.int64),
    }
    for _ in range(0, rows if frames is not None else 0, 2000):
        play(state, frames)
    return state


def play(state, frames, count=2000):
    added = int(state["added"][0])
    rng, start = np.random.default_rng(added), added % len(state["frames"])
    rows = slice(start, start + count)
    state["frames"][rows] = frames[added % len(frames) :][:count]
    state["actions"][rows] = rng.integers(4, size=count)
    state["rewards"][rows], state["dones"][rows] = rng.random((2, count)) < 0.005
    state["added"] += count


def hinted(state):
    """The same arrays in another dict, with a ring hint."""
    state = dict(state)
    return rlstash.ring(state, "frames", "actions", "rewards", "dones", added=lambda *_: int(state["added"][0]))
