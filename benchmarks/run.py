"""Run the benchmarks, each in its own process, and print one Markdown table.

Usage: python benchmarks/run.py [NAME ...] [--chart FILE]. It needs Linux, 12 GB of memory and 20 GB of disk under
the current folder, and a machine that is doing nothing else.
"""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from common import number
from limits import in_new_process

BENCHMARKS = {
    **dict.fromkeys(["small", "dense", "replay", "capacity", "live", "deep", "leaves", "swap"], "saves"),
    "resumed": "loops",
    **dict.fromkeys(["small_durable", "leaves_durable"], "durable"),
    **dict.fromkeys(["follow", "huge", "arrays", "many", "turn", "importing"], "limits"),
    **dict.fromkeys(["transitions", "q_table"], "records"),
    "restart": "restarts",
    "axis": "rings",
    "kept": "kept",
    "sweep": "sweeps",
    "drop": "milestones",
    **dict.fromkeys(["fsdp", "ddp", "agreeing"], "ranks"),
    "publishing": "publishing",
    **dict.fromkeys(["atari", "sac"], "training"),
    **dict.fromkeys(["gpu_weights", "gpu_replay"], "gpu"),
}


def measure(name):
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as folder:
        return list(getattr(importlib.import_module(BENCHMARKS[name]), name)(Path(folder).resolve()))


def spread(values, unit):
    low, high = np.percentile(values, [25, 75])
    return f"{number(statistics.median(values))} {unit}" + (f" ({number(low)}-{number(high)})" if values[1:] else "")


def line(row):
    if not row.ours:
        return f"| {row.figure} | skipped | | | | {row.note} |"
    peer = f"{row.peer} {spread(row.theirs, row.unit)}" if row.theirs else ""
    ratio = "" if not row.theirs else f"{row.value:.2f}x" if row.value > 0.1 else f"1/{1 / row.value:.0f}"
    if row.target is None:
        target = ""
    else:
        bound = f"{row.target:g}x" if row.target > 0.1 else f"1/{1 / row.target:.0f}"
        target = (bound if row.theirs else f"{row.target:g} {row.unit}") + (
            "" if row.value <= row.target else " MISSED"
        )
    return f"| {row.figure} | {spread(row.ours, row.unit)} | {peer} | {ratio} | {target} | {row.note} |"


def chart(rows, path):
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.theirs and not row.peer.startswith(("itself", "saves", "never"))][::-1]
    figure = Figure((8, 0.36 * len(rows) + 1.1), layout="constrained")
    axes = figure.subplots()
    labels = [f"{row.figure.replace('`', '')}  ({row.value:.2g})" for row in rows]
    axes.barh(labels, [row.value - 1 for row in rows], left=1, height=0.6)
    targets = [(row.target, index) for index, row in enumerate(rows) if row.target]
    axes.scatter(*zip(*targets, strict=True), marker="|", s=250, color="darkorange", label="target", zorder=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="rlstash / best peer (left is better)")
    axes.legend(loc="lower left")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of: {', '.join(BENCHMARKS)}, bucket")
    parser.add_argument("--chart", help="draw the ratios in this PNG file")
    args = parser.parse_args()
    if unknown := set(args.names) - {*BENCHMARKS, "bucket"}:
        parser.error(f"unknown benchmarks: {', '.join(sorted(unknown))}")
    os.environ.update(JAX_PLATFORMS="cpu", NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true", RLSTASH_QUIET="1")
    print("| Figure | rlstash: median (quartiles) | Best peer | Ratio | Target | Other peers; the machine's limit |")
    print("|---|---|---|---|---|---|", flush=True)
    rows = []
    for name in [name for name in args.names or BENCHMARKS if name in BENCHMARKS]:
        for row in in_new_process(measure, name):
            rows.append(row)
            print(line(row), flush=True)
    if args.chart:
        chart(rows, args.chart)
    if not args.names or "bucket" in args.names:
        print(flush=True)
        subprocess.run([sys.executable, Path(__file__).with_name("bucket.py")], check=True)


if __name__ == "__main__":
    main()
