"""Kill a trainer again and again beside live followers, an evaluator and `gc`: python tests/soak.py [KILLS]

It ends with an AssertionError unless nothing was lost and the disk stayed bounded, and else prints its counts.
"""

import multiprocessing
import random
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

import rlstash
from rlstash.storage import Folder
from rlstash.store.collection import gc
from rlstash.store.history import History
from rlstash.store.verify import verify

EVERY, KEEP, FOLLOWERS = 5, rlstash.Keep(last=2, best=1, by="score"), 2
SAVES_PER_LIFE, LAG = 8, 4  # with these, the evaluator's backlog has a bound
# What `KEEP` wants, two holds for each follower, and the backlog of this life and of one that never collected.
MOST_CHECKPOINTS = KEEP.last + KEEP.best + 2 * FOLLOWERS + 2 * (SAVES_PER_LIFE + LAG)
PATIENCE_SECONDS = 60


class Learner:
    """Weights that change at each step, and a ring buffer that gains a row. Each step depends on all before it."""

    def __init__(self):
        self.rng, self.added = np.random.default_rng(0), 0
        self.weights, self.rows = self.rng.random(8192, np.float32), np.zeros((256, 128))
        rlstash.ring(self, "rows", added="added")

    def train(self):
        self.rows[self.added % len(self.rows)] = self.rng.random(128)
        self.added += 1
        self.weights = self.weights[::-1] * np.float32(0.5) + np.float32(self.rng.choice(self.rows[:, 0]))
        self.weights[:128] += self.rows[(self.added - 1) % len(self.rows)]
        self.weights = np.roll(self.weights, 128)


def score(data):
    return float(xxh3_64_intdigest(data["weights"].tobytes() + data["rows"].tobytes()) >> 12)


class Unbroken:
    """The same training, never saved or stopped."""

    def __init__(self):
        self.learner, self.scores = Learner(), []

    def score(self, step):
        while len(self.scores) <= step:
            self.learner.train()
            self.scores.append(score(vars(self.learner)))
        return self.scores[step]


def trainer(path, tell, stop):
    state = {"learner": Learner()}
    tell(("starting", None))
    with rlstash.Run(path, keep=KEEP) as run:
        steps = run.steps(state, stop or sys.maxsize, every=EVERY)
        tell(("resumed", start := state["learner"].added))
        for step in steps:
            if step % EVERY == 1 and step > start:
                if step % 3:  # otherwise training goes on beside the commit
                    run.flush()
                tell(("flushed" if step % 3 else "saved", step - 1))
            if not stop and step >= start + SAVES_PER_LIFE * EVERY:
                signal.pause()
            state["learner"].train()


def follower(path, tell):
    for checkpoint in rlstash.follow(path):
        tell(("followed", (checkpoint.step, score(checkpoint.load("learner")))))


def evaluator(path, tell):
    def play(checkpoint):
        tell(("evaluated", (checkpoint.step, value := score(checkpoint.load("learner")))))
        return {"score": value}

    rlstash.evaluate(path, play)


def collector(path, tell):
    while not Path(path, "stop").exists():
        try:
            assert gc(Folder(path)).failures == []
            tell(("collected", None))
        except rlstash.WriterConflict:
            pass  # a writer was starting
        time.sleep(0.3)


def _child(role, path, pipe, *arguments):
    warnings.simplefilter("error")  # such as a gap in the evaluator's checkpoints, or damage
    role(path, pipe.send, *arguments)


class Soak:
    def __init__(self, path):
        self.path, self.random, self.unbroken = path, random.Random(0), Unbroken()
        self.context = multiprocessing.get_context("forkserver")  # a real process, without the time to import
        self.context.set_forkserver_preload(["rlstash", "numpy.random"])
        self.counts, self.pipes, self.history = Counter(), {}, History(Folder(path))
        self.owed, self.evaluated = -1, set()  # the highest step that was acknowledged, or that a reader was given
        self.heard, self.gap = 0, 0.01  # the trainer's messages in this life, and the usual time between two

    def start(self, role, *arguments):
        ours, theirs = self.context.Pipe(duplex=False)
        process = self.context.Process(target=_child, args=(role, self.path, theirs, *arguments), daemon=True)
        process.start()
        theirs.close()
        self.pipes[ours] = process
        process.expected = 0
        return process

    def listen(self, until):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not until():
            assert time.monotonic() < deadline, "Nothing moves any more."
            for pipe in wait(list(self.pipes), 0.1):
                try:
                    self.hear(*pipe.recv())
                except EOFError:
                    pipe.close()
                    (process := self.pipes.pop(pipe)).join()
                    assert process.exitcode == process.expected, f"A process ended with {process.exitcode}."

    def hear(self, what, detail):
        self.heard += what in ("starting", "resumed", "saved", "flushed")
        if what == "resumed":
            assert detail > self.owed_at_birth, f"It went on from {detail}, though step {self.owed_at_birth} was saved."
            self.counts["resumes, none behind what was flushed or followed"] += 1
        elif what == "flushed":
            self.owed = max(self.owed, detail)
            self.counts["saves flushed"] += 1
        elif what in ("followed", "evaluated"):
            step, value = detail
            assert value == self.unbroken.score(step), f"Step {step} is not that of an unbroken run."
            self.owed = max(self.owed, step)
            self.evaluated.update([step] if what == "evaluated" else [])
            self.counts[f"checkpoints {what}, each equal to an unbroken run's"] += 1
        elif what == "collected":
            self.counts["runs of gc"] += 1

    def kill(self, process):
        process.expected = -signal.SIGKILL
        process.kill()
        self.listen(lambda: process not in self.pipes.values())

    def live_and_die(self):
        self.owed_at_birth, self.heard = self.owed, 0
        process, messages = self.start(trainer, None), self.random.choice([1, 1, 2, 3, 4, 5, 6])
        self.listen(lambda: self.heard)
        began = time.monotonic()
        self.listen(lambda: self.heard >= messages)
        if messages > 1:
            self.gap += ((time.monotonic() - began) / (messages - 1) - self.gap) / 10
        time.sleep(self.random.uniform(0, 2 * self.gap))
        self.kill(process)
        self.counts["kills of the trainer"] += 1

    def inspect(self):
        """Count where the kill landed, and check the disk."""
        before, history = self.history, self.history.again()
        self.history, sizes = history, pack_sizes(self.path)
        newest, epoch = max(history.manifests, default=(0, 0)), history.last_claim
        if epoch > before.last_claim:
            fresh = {kind: [each for each in history.files[kind] if each not in before.files[kind]] for kind in KINDS}
            landed = {
                "between claim and base": epoch > history.epoch,
                "with packs but no manifest": any(tuple(map(int, name.split("-")[:2])) > newest for name in sizes),
                "with a manifest half published": any(".manifest." in each.name for each in fresh["tmp"]),
                "in mid-collection": any(each.id != (0, 0) for each in fresh["doom"]),
            }
            self.counts.update(f"kills {where}" for where, so in landed.items() if so)
        for name, value in ("checkpoints", len(history.manifests)), ("bytes in packs", sum(sizes.values())):
            self.counts[f"{name} at most"] = max(value, self.counts[f"{name} at most"])
        assert len(history.manifests) <= MOST_CHECKPOINTS
        assert sum(sizes.values()) <= MOST_CHECKPOINTS * (self.unbroken.learner.rows.nbytes + 40_000)

    def run(self, kills):
        followers = [self.start(follower) for _ in range(FOLLOWERS)]
        scorer, _ = self.start(evaluator), self.start(collector)
        # A backlog is held only once its follower has started.
        self.listen(lambda: History(Folder(self.path)).files["cursor"])
        for life in range(kills):
            self.live_and_die()
            if life % 20 == 5:
                self.kill(scorer)
                scorer = self.start(evaluator)
                self.counts["kills of the evaluator"] += 1
            self.inspect()
            self.listen(lambda: max(self.evaluated, default=0) >= self.newest_step() - LAG * EVERY)

        last = (self.newest_step() // EVERY + 3) * EVERY
        self.owed_at_birth = self.owed
        ending = {self.start(trainer, last + 1), scorer, *followers}
        self.listen(lambda: not ending.intersection(self.pipes.values()))
        Path(self.path, "stop").touch()
        self.listen(lambda: not self.pipes)
        self.conclude(last)

    def newest_step(self):
        return self.history.current[-1].number if self.history.current else 0

    def conclude(self, last):
        steps = range(0, last + 1, EVERY)
        assert self.evaluated == set(steps), f"Never evaluated: {sorted(set(steps) - self.evaluated)}"
        assert score(rlstash.open(self.path).load("learner")) == self.unbroken.score(last)
        best = max(steps, key=self.unbroken.score)
        assert rlstash.open(self.path, "best").step == best
        assert gc(Folder(self.path)).failures == []
        history = History(Folder(self.path))
        assert verify(history) == []
        assert {each.number for each in history.manifests.values()} == {best, *steps[-KEEP.last :]}
        needed = {Path(pack).name for each in history.manifests.values() for pack in history.head(each).packs}
        assert pack_sizes(self.path).keys() == needed
        self.counts["checkpoints committed, all of them evaluated"] = len(steps)
        self.counts["bytes in packs at the end"] = sum(pack_sizes(self.path).values())
        self.counts["control files at the end"] = len(Folder(self.path).list("control"))


KINDS = ("tmp", "doom")


def pack_sizes(path):
    sizes = {}
    for pack in Path(path).glob("packs/*"):
        try:
            sizes[pack.name] = pack.stat().st_size
        except FileNotFoundError:
            continue  # gc has just taken it
    return sizes


def main(kills=1000):
    with tempfile.TemporaryDirectory() as path:
        soak = Soak(path)
        try:
            soak.run(kills)
        finally:
            for process in soak.pipes.values():
                process.kill()
                process.join()
    for name, number in soak.counts.items():
        print(f"soak: {number:,} {name}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
