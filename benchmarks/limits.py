"""Followers, memory, disk, the cost over many saves, an idle turn, the import and a cold start."""

import compileall
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import common
import rlstash
from common import Row, milliseconds, number


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *args).result()


def _follower(folder):
    arrivals = {checkpoint.step: time.time() for checkpoint in rlstash.follow(folder / "busy")}
    idle = []
    for _ in range(5):
        start = time.process_time()
        list(rlstash.follow(folder / "idle", timeout=2))
        idle.append((time.process_time() - start) / 2 * 100)
    return arrivals, idle


def follow(folder):
    state, durable = common.small(), {}
    rlstash.Run(folder / "idle").resume({})
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        follower = executor.submit(_follower, folder)
        with rlstash.Run(folder / "busy") as run:
            for step in range(130):
                common.train(state)
                run.save(step, state)
                run.flush()
                durable[step] = time.time()
                time.sleep(random.uniform(0.03, 0.09))
            run.finish()
        arrivals, idle = follower.result()
    delays = [(arrivals[step] - durable[step]) * 1e3 for step in range(30, 130) if step in arrivals]
    note = f"{len(delays)} of 100 steps seen"
    yield Row("follow: from durable to the follower's loop", "ms", delays, target=10, note=note)
    yield Row("follow: idle CPU", "%", idle, target=1)


def megabytes_added(action):
    """The rise of the peak resident size, on Linux."""
    Path("/proc/self/clear_refs").write_text("5")
    before = _peak()
    action()
    return (_peak() - before) / 1e6


def _peak():
    return 1024 * next(int(line.split()[1]) for line in Path("/proc/self/status").open() if line.startswith("VmHWM"))


def _memory(folder, compresses):
    rng = np.random.default_rng(0)
    frames = common.atari_frames() if compresses else rng.integers(256, size=(220_000, *common.FRAME), dtype=np.uint8)
    state = common.replay(1_000_000, frames)

    def save_twice():
        with rlstash.Run(folder, keep=rlstash.Keep(last=1)) as run:
            run.save(0, state)
            common.play(state, frames)
            run.save(1, state)

    return megabytes_added(save_twice), megabytes_added(lambda: rlstash.open(folder).restore(state))


def _first_step(folder):
    state = common.hinted(common.replay(1_000_000))
    start = time.time()
    step = next(rlstash.Run(folder).steps(state, 10))
    assert step == 2
    assert state["frames"][-1].any()
    return time.time(), time.time() - start


def huge(folder):
    for name, compresses in (("7 GB of Atari frames", True), ("7 GB of noise", False)):
        place = folder / "run"
        saving, restoring = in_new_process(_memory, place, compresses)
        yield Row(f"{name}: memory added by saves", "MB", [saving], target=600, note=f"by a restore: {restoring:.0f}")
        times = []
        for _ in range(3):
            common.on_each(common.files(place), lambda file: os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED))
            start = time.time()
            times.append(in_new_process(_first_step, place)[0] - start)
        touch = milliseconds(lambda: np.empty(7_056_000_000, np.uint8).fill(1)) / 1e3
        note = f"{number(common.size_of(place) / 1e6)} MB on disk; one thread fills that much new memory in {touch:.1f}"
        yield Row(f"{name}: process start to first step, cold cache", "s", times, note=note)
        shutil.rmtree(place)


def arrays(folder):
    rng = np.random.default_rng(0)
    state = {"frames": {f"frame{index}": rng.random(875) for index in range(100_000)}, "buffer": rng.random(50_000_000)}

    def save_and_resume():
        with rlstash.Run(folder, keep=rlstash.Keep(last=1)) as run:
            run.resume(state)
            run.save(0, state)
            common.train(state["frames"])
            state["buffer"] += 1
            run.save(1, state)
            run.resume(state)
            state["buffer"] += 1
            run.save(2, state)

    figure = "100,000 arrays of 7 kB and one of 400 MB: memory added by two saves, a resume and a third save"
    yield Row(figure, "MB", [megabytes_added(save_and_resume)], target=600)


def many(folder):
    """10,000 saves of weights and a ring that laps many times. A young run saves beside the old one at the end."""
    rng = np.random.default_rng(0)

    def saver(name):
        state = {"weights": rng.random(20_000), "buffer": rng.random((1000, 256))}
        run = rlstash.Run(folder / name, keep=rlstash.Keep(last=3))
        for step in range(10**6):
            state["weights"] += 1
            state["buffer"][step * 10 % 1000 :][:10] = rng.random((10, 256))
            yield milliseconds(lambda: run.save(step, state) or run.flush())  # noqa: B023

    old, young, ratios = saver("old"), saver("young"), []
    for step in range(10_000):
        next(old)
        if step % 47 == 0:
            blobs = [
                blob for each in rlstash.checkpoints(folder / "old") for blob in each._reader.stored.body.contents.blobs
            ]
            needed = {chunk.digest: chunk.length for blob in blobs for chunk in blob.chunks}
            ratios.append(common.size_of(folder / "old") / sum(needed.values()))
    late, early = zip(*((next(old), next(young)) for _ in range(200)), strict=True)
    yield Row("save and flush, after 10,000 saves", "ms", list(late), "saves 10 to 200", list(early[10:]), 1.1)
    yield Row("disk over bytes needed, the worst in 10,000 saves", "x", [max(ratios)], target=2)


def turn(folder):
    """What the loop itself adds to a turn in which no save is due."""
    count = 200_000

    def microseconds(items):
        for step in items:
            if step == 1:  # the resume and the first save are over
                start = time.perf_counter()
            elif step == count:
                return (time.perf_counter() - start) / count * 1e6
        raise AssertionError("the loop ended early")

    looped, stepped = [], []
    for trial in range(9):
        looped.append(microseconds(rlstash.Run(folder / f"loop-{trial}").loop(range(count + 2), every_seconds=600)))
        stepped.append(microseconds(rlstash.Run(folder / f"steps-{trial}").steps({}, count + 2, every_seconds=600)))
    yield Row("`loop`: a turn without a save", "µs", looped, target=3, note=f"`steps` {number(np.median(stepped))}")


def importing(folder):
    compileall.compile_dir(Path(rlstash.__file__).parent, quiet=1)  # as an installer does
    code = "import numpy, time; start = time.perf_counter(); import rlstash; print((time.perf_counter() - start) * 1e3)"
    times = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(11)]
    yield Row("import rlstash, after numpy", "ms", times, target=100)
