"""The stall of `loop` and `steps` after a resume, for the live objects of saves.py and against the same peers.

A loop saves between two turns, so the peers take their turns in its body.
"""

import os
import random
import shutil
import time
import weakref
from collections import defaultdict

import common
import rlstash
from saves import WARM_UP, learn, live_objects, live_peers, mlp, row

ROUNDS = 30


class Contest:
    """Times the gaps between a loop's turns, and the peers around them, in a shuffled order as in `saves.race`."""

    def __init__(self, folder, run, theirs):
        self.folder = folder
        self.run = run
        self.theirs = theirs
        self.stall = defaultdict(list)
        self.waiting = []  # the peers whose turn comes after the loop's save
        self.start = None

    def before_save(self, step):
        names = ["rlstash", *self.theirs]
        random.Random(step).shuffle(names)
        own = names.index("rlstash")
        for name in names[:own]:
            self.time_peer(name)
        self.waiting = names[own + 1 :]
        common.files(self.folder / "rlstash")
        os.sync()
        self.start = time.perf_counter()

    def after_save(self):
        if self.start is not None:
            self.stall["rlstash"].append((time.perf_counter() - self.start) * 1e3)
        self.run.flush()
        for name in self.waiting:
            self.time_peer(name)

    def time_peer(self, name):
        place = self.folder / name
        shutil.rmtree(place, ignore_errors=True)
        place.mkdir()
        os.sync()
        start = time.perf_counter()
        wait = self.theirs[name](place)
        self.stall[name].append((time.perf_counter() - start) * 1e3)
        if wait:
            wait()
        common.on_each([*place.rglob("*"), place], os.fsync)


def with_loop(run, contest, stop, model, optim, env):
    for step in run.loop(range(stop), every=1):
        contest.after_save()
        learn(model, optim)
        env.reset()
        contest.before_save(step)


def with_steps(run, contest, stop, **state):
    for step in run.steps(state, stop, every=1):
        contest.after_save()
        learn(state["model"], state["optim"])
        state["env"].reset()
        contest.before_save(step)


def stalls(folder, train):
    for stop in 1, 2 + WARM_UP + ROUNDS:  # the first start only leaves a checkpoint to resume from
        state = live_objects(mlp())
        with rlstash.Run(folder / "rlstash", keep=rlstash.Keep()) as run:
            contest = Contest(folder, run, live_peers(state["model"], state["optim"]))
            train(run, weakref.proxy(contest), stop, **state)  # or `loop` would save what the peers keep, too
    assert list(rlstash.open(folder / "rlstash").load()) == list(state)
    return {name: times[WARM_UP:] for name, times in contest.stall.items()}


def resumed(folder):
    yield row("torch module, Adam and env, in `loop`: stall", "ms", stalls(folder / "loop", with_loop), None)
    yield row("torch module, Adam and env, in `steps`: stall", "ms", stalls(folder / "steps", with_steps), None)
