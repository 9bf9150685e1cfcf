"""Whole training loops with full buffers: time per step when saving every 10 s, against never saving.

One process trains throughout, in windows of 10 s. A window opens with a contestant's save, or with none, and the
contestants take turns. So each save holds about 30 s of new rows, and the machine's drift hits all alike.

That drift is larger than what is to be measured. So the steps from a save until its commit has ended are also set
against those of the second that follows, which gives the time lost meanwhile, but none that is lost later.
"""

import os
import random
import statistics
import sys
import time
from bisect import bisect
from collections import defaultdict
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import common
import rlstash
from common import Row, milliseconds, number
from rlstash.run.run import manager_of

SECONDS = 10
ROUNDS = 8
CYCLE = 4  # the DQN trains on every fourth step, so steps are compared in fours
NEVER = "never saving"


class Done(Exception):
    pass


def committing(run):
    pending = manager_of(run).writer._pending
    return pending is not None and not pending.done()


class Windows:
    """Call `tick` after each step. It saves when a window opens, and raises `Done` after the last."""

    def __init__(self, run, ours, peer, theirs):
        self.peer = peer
        self.per_step = defaultdict(list)  # by contestant, in ms
        self.stalls = defaultdict(list)
        self.commits = []  # ms from each of our saves to the end of its commit
        self.lost = []  # the share of a window that each of them cost, in %
        self.tick = self._ticks(run, {NEVER: lambda: None, "rlstash": ours, peer: theirs}).__next__

    def _ticks(self, run, saves):
        ours = saves["rlstash"]
        for _ in range(3):  # the first save writes everything, and the next learn which arrays change
            ours()
            for _ in range(50):
                yield
        for turn in range(ROUNDS):
            for name, save in random.Random(turn).sample(list(saves.items()), len(saves)):
                run.flush()
                os.sync()  # the peer's write-back is charged to nobody
                ends = [0.0]  # of each step, in seconds into the window
                busy = 0  # how many steps began before our commit had ended
                start = time.perf_counter()
                self.stalls[name].append(milliseconds(save))
                while ends[-1] < SECONDS:
                    if name == "rlstash" and (len(ends) == 1 or committing(run)):
                        busy += 1
                    yield
                    ends.append(time.perf_counter() - start)
                self.per_step[name].append(ends[-1] / (len(ends) - 1) * 1e3)
                if busy:
                    self._note_loss(ends, busy)
        raise Done

    def _note_loss(self, ends, busy):
        self.commits.append(ends[busy] * 1e3)
        busy += -busy % CYCLE  # up to a whole cycle
        after = (bisect(ends, ends[busy] + 1) - busy) // CYCLE * CYCLE
        usual = (ends[busy + after] - ends[busy]) / after
        self.lost.append((ends[busy] - busy * usual) / SECONDS * 100)

    def rows(self, figure):
        rate = {name: number(1e3 / statistics.median(times)) for name, times in self.per_step.items()}
        stall = {name: number(statistics.median(times)) for name, times in self.stalls.items()}
        note = f"steps/s: rlstash {rate['rlstash']}, never {rate[NEVER]}, {self.peer} {rate[self.peer]}; "
        note += f"stall: rlstash {stall['rlstash']} ms, {self.peer} {stall[self.peer]} ms"
        yield Row(f"{figure}: time per step", "ms", self.per_step["rlstash"], NEVER, self.per_step[NEVER], 1.02, note)
        note = f"a save and its commit last at most {number(max(self.commits))} ms"
        yield Row(f"{figure}: time lost around saves", "%", self.lost, target=2, note=note)


def atari(folder):
    """The example itself, with its loop's saves placed by the windows."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    import dqn_atari

    found = []

    def steps(run, state, stop, every):
        replay = state.replay
        replay.frame[:] = common.atari_frames()[: len(replay.frame)]
        replay.added = len(replay.frame)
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
    yield from found[0].rows("Atari DQN, 200,000 frames")


def sac(folder):
    from stable_baselines3 import SAC

    from rlstash.sb3.learn import LearnCall

    model = SAC("MlpPolicy", "HalfCheetah-v5", seed=0)
    run = rlstash.Run(folder / "run", keep=rlstash.Keep(last=3))
    buffer = model.replay_buffer
    rng = np.random.default_rng(0)
    for array in (buffer.observations, buffer.next_observations, buffer.actions, buffer.rewards):
        array[:] = rng.uniform(-1, 1, array.shape)
    buffer.full = True

    calls = []

    class Windowed(LearnCall):
        def attach(self):
            calls.append(self)
            super().attach()

        def between_rollouts(self):
            more = super().between_rollouts()
            windows.tick()
            return more

    def theirs():
        model.save(folder / "model")
        model.save_replay_buffer(folder / "buffer")

    windows = Windows(run, lambda: calls[0].save(), "SB3's own", theirs)
    with mock.patch("rlstash.sb3.resume.LearnCall", Windowed), suppress(Done):
        model.learn(10**7, callback=rlstash.sb3.Resume(run))
    yield from windows.rows("SB3 SAC, 1,000,000 transitions")
