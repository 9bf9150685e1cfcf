"""The first save after a resume, against an ordinary one.

Two runs hold equal states, and take turns. One goes on unbroken. The other is closed before each save, and resumed by
a new `Run` into a blank state. Both then make the same change, so both saves have the same to write. Bytes are those
of all new files, and are averaged over the saves, since some of them also rewrite a mostly dead pack.
"""

import os
import statistics
from collections import defaultdict

import numpy as np

import common
import rlstash
from common import Row, milliseconds

WARM_UP = 2
WIDTH = 64


class Trainer:
    """A full buffer of floats, which do not compress, and 0.14 MB of weights. A turn renews 1% of the rows."""

    def __init__(self, rows, hint):
        self.obs = np.zeros((rows, WIDTH), np.float32)
        self.weights = np.zeros((128, 280), np.float32)
        self.added = 0
        if hint:
            rlstash.ring(self, "obs", added="added")

    def turn(self):
        rng = np.random.default_rng(self.added)
        count = len(self.obs) // 100
        start = self.added % len(self.obs)
        rng.random(dtype=np.float32, out=self.obs[start : start + count])
        rng.random(dtype=np.float32, out=self.weights)
        self.added += count


def open_run(place):
    return rlstash.Run(place, keep=rlstash.Keep(last=2))


def race(folder, rows, hint, rounds):
    """Return the stalls and the megabytes written, each by contestant."""
    stall, written = defaultdict(list), defaultdict(list)
    trainers = {name: Trainer(rows, hint) for name in ("unbroken", "resumed")}
    runs = {name: open_run(folder / name) for name in trainers}
    for name, trainer in trainers.items():
        runs[name].resume({"trainer": trainer})
        for _ in range(100):
            trainer.turn()
    for step in range(WARM_UP + rounds):
        if step >= WARM_UP:
            runs["resumed"].close()
            runs["resumed"], trainers["resumed"] = open_run(folder / "resumed"), Trainer(rows, hint)
            runs["resumed"].resume({"trainer": trainers["resumed"]})
        for name in sorted(runs, reverse=step % 2):
            trainers[name].turn()
            before = set(common.files(folder / name))
            os.sync()
            took = milliseconds(lambda: runs[name].save(step, {"trainer": trainers[name]}))  # noqa: B023
            runs[name].flush()
            if step >= WARM_UP:
                stall[name].append(took)
                written[name].append(sum(path.stat().st_size for path in set(common.files(folder / name)) - before))
    for run in runs.values():
        run.close()
    return stall, {name: [statistics.mean(sizes) / 1e6] for name, sizes in written.items()}


def restart(folder):
    def row(figure, unit, results, target):
        return Row(
            f"first save after a resume, {figure}",
            unit,
            results["resumed"],
            "itself, unbroken",
            results["unbroken"],
            target,
        )

    for rows, rounds in ((250_000, 9), (2_500_000, 5)):
        for hint in (False, True):
            stall, written = race(folder / f"{rows} {hint}", rows, hint, rounds)
            what = f"{rows * WIDTH * 4 // 10**6} MB" + (" with `ring`" if hint else "")
            yield row(f"{what}: written", "MB", written, 2)
            yield row(f"{what}: stall", "ms", stall, 2 if hint else None)
