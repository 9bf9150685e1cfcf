"""Whole training loops with full buffers: time per step when saving every 10 s, against never saving.

One process trains throughout, in windows of 10 s. A window opens with a contestant's save, or with none, and the
contestants take turns. So each save holds 30 s of new rows, and the machine's drift hits all alike.
"""

import os
import statistics
import sys
import time
from collections import defaultdict
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import common
import rlstash
from common import Row, milliseconds, number

SECONDS, ROUNDS = 10, 8
NEVER = "never saving"


class Done(Exception):
    pass


class Windows:
    """Call `tick` after each step. It saves when a window opens, and raises `Done` after the last."""

    def __init__(self, run, ours, peer, theirs):
        self.peer, self.per_step, self.stalls = peer, defaultdict(list), defaultdict(list)
        self.tick = self._ticks(run, {NEVER: lambda: None, "rlstash": ours, peer: theirs}).__next__

    def _ticks(self, run, saves):
        ours = saves["rlstash"]
        for _ in range(3):  # the first save writes everything, and the next learn which arrays change
            ours()
            for _ in range(50):
                yield
        for _ in range(ROUNDS):
            for name, save in saves.items():
                run.flush()
                os.sync()  # the peer's write-back is charged to nobody
                start, steps = time.perf_counter(), 0
                self.stalls[name].append(milliseconds(save))
                while (spent := time.perf_counter() - start) < SECONDS:
                    yield
                    steps += 1
                self.per_step[name].append(spent / steps * 1e3)
        raise Done

    def row(self, figure):
        rate = {name: number(1e3 / statistics.median(times)) for name, times in self.per_step.items()}
        stall = {name: number(statistics.median(times)) for name, times in self.stalls.items()}
        note = f"steps/s: rlstash {rate['rlstash']}, never {rate[NEVER]}, {self.peer} {rate[self.peer]}; "
        note += f"stall: rlstash {stall['rlstash']} ms, {self.peer} {stall[self.peer]} ms"
        return Row(f"{figure}: time per step", "ms", self.per_step["rlstash"], NEVER, self.per_step[NEVER], 1.02, note)


def atari(folder):
    """The example itself, with its loop's saves placed by the windows."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    import dqn_atari

    found = []

    def steps(run, state, stop, every):
        replay = state.replay
        replay.frame[:], replay.added = common.atari_frames()[: len(replay.frame)], len(replay.frame)
        arrays = {name: torch.as_tensor(array) for name, array in vars(replay).items()}

        def theirs():
            torch.save(
                [each.state_dict() for each in (state.model, state.target, state.optim)] + [arrays], folder / "t"
            )

        found.append(Windows(run, lambda: run.save(step, state), "torch.save", theirs))
        for step in range(replay.added, stop):
            yield step
            found[0].tick()

    with mock.patch.object(rlstash.Run, "steps", steps), suppress(Done), redirect_stdout(None):
        dqn_atari.main(dqn_atari.Args(str(folder / "run")))
    yield found[0].row("Atari DQN, 200,000 frames")


def sac(folder):
    from stable_baselines3 import SAC

    model, run = SAC("MlpPolicy", "HalfCheetah-v5", seed=0), rlstash.Run(folder / "run", keep=rlstash.Keep(last=3))
    buffer, rng = model.replay_buffer, np.random.default_rng(0)
    for array in (buffer.observations, buffer.next_observations, buffer.actions, buffer.rewards):
        array[:] = rng.uniform(-1, 1, array.shape)
    buffer.full = True

    class Windowed(rlstash.sb3.Resume):
        def _between_rollouts(self):
            more = super()._between_rollouts()
            windows.tick()
            return more

    def theirs():
        model.save(folder / "model")
        model.save_replay_buffer(folder / "buffer")

    callback = Windowed(run)
    windows = Windows(run, lambda: callback._save(last=False), "SB3's own", theirs)
    with suppress(Done):
        model.learn(10**7, callback=callback)
    yield windows.row("SB3 SAC, 1,000,000 transitions")
