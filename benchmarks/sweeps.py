"""`rlstash ls` on 1,000 runs, in a folder and on MinIO, from the start of the process to its end."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import rlstash
from common import Row, files, milliseconds
from rlstash.threads import parallel

RUNS = 1000
REPEATS = 3


def write_runs(folder):
    """Ten environments, twenty learning rates and five seeds. Each run keeps its newest checkpoint and its best."""
    rng = np.random.default_rng(0)
    for index in range(RUNS):
        env, rate, seed = f"Env{index // 100}-v1", (1 + index // 5 % 20) / 10_000, index % 5
        name = f"{env}/lr{rate}/seed{seed}"
        config = {"env_id": env, "lr": rate, "seed": seed, "run_name": name} | {f"other{n}": n for n in range(30)}
        with rlstash.Run(folder / name, config=config, keep=rlstash.Keep(last=1, best=1, by="return")) as run:
            for step, share in (1000, 0.3), (2000, 1.0), (3000, 0.8):
                score = share * rate * 1e5 + rng.normal(0, 5)
                run.save(step, {"weights": rng.random(100)}, metrics={"return": score})
            run.finish()


def seconds_to_list(location):
    def ls():
        command = [sys.executable, "-m", "rlstash", "ls", str(location)]
        listed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        assert f"{RUNS:,} finished" in listed

    return [milliseconds(ls) / 1e3 for _ in range(REPEATS)]


def sweep(folder):
    write_runs(folder)
    yield Row(f"`ls` of {RUNS:,} runs in a folder", "s", seconds_to_list(folder), target=5)
    yield on_minio(folder)


def on_minio(folder):
    from obstore.store import S3Store

    from bucket import BUCKET, minio, served

    figure = f"`ls` of {RUNS:,} runs on MinIO"
    tools = Path(__file__).parents[1] / ".tools" / "minio" / "bin"
    if not (program := shutil.which("minio", path=f"{tools}{os.pathsep}{os.environ['PATH']}")):
        return Row(figure, "s", [], note="MinIO is not installed")
    with minio(program):
        store = S3Store(BUCKET)
        parallel(lambda path: store.put(f"runs/{path.relative_to(folder)}", path.read_bytes()), files(folder), 8)
        before, _ = served()
        seconds = seconds_to_list(f"s3://{BUCKET}/runs")
        after, _ = served()
    note = f"{(after - before) / REPEATS:,.0f} requests; the server shares the cores"
    return Row(figure, "s", seconds, target=5, note=note)
