"""Requests and time per save and per load on MinIO, beside a plain upload and download of a torch.save file.

    python benchmarks/bucket.py

MinIO runs on loopback and counts the requests itself. So there is no latency, and it shares the cores with the client.
"""

import argparse
import io
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
import torch
from obstore.store import S3Store

import rlstash

KEY, SECRET, BUCKET = "dummy-key-id", "dummy-secret-key", "benchmark"


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as reply:
        return reply.read().decode()


def find_minio():
    tools = Path(__file__).parents[1] / ".tools" / "minio" / "bin"
    return shutil.which("minio", path=f"{tools}{os.pathsep}{os.environ['PATH']}")


@contextmanager
def minio(program):
    """Run MinIO with one bucket, and point the AWS variables at it alone."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET, AWS_CONFIG_FILE=os.devnull)
    os.environ.update(AWS_ENDPOINT_URL=f"http://{address}", AWS_ALLOW_HTTP="true", NO_PROXY="127.0.0.1")
    with tempfile.TemporaryDirectory() as home:
        settings = {"HOME": home, "MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
        settings |= {"MINIO_PROMETHEUS_AUTH_TYPE": "public"}
        command = [program, "server", f"{home}/data", "--address", address, "--quiet"]
        server = subprocess.Popen(command, env=settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            for _ in range(300):
                with suppress(OSError):
                    fetch(f"http://{address}/minio/health/cluster")
                    break
                time.sleep(0.1)
            else:
                sys.exit("MinIO did not start.")
            boto3.client("s3", region_name="us-east-1").create_bucket(Bucket=BUCKET)
            yield
        finally:
            server.kill()
            server.wait()


def served():
    """MinIO's own totals: requests, and bytes both ways."""
    time.sleep(0.05)  # it counts a request after it has answered
    metrics = fetch(f"{os.environ['AWS_ENDPOINT_URL']}/minio/metrics/v3/api/requests")
    return [
        sum(map(float, re.findall(rf'^minio_api_requests_{name}{{.*type="s3".*}} (\S+)$', metrics, re.MULTILINE)))
        for name in ("total", r"traffic_\w+_bytes")
    ]


def measure(action, repeats, before=lambda: None):
    """Return the median requests, MB and milliseconds of `action`, after a first call that is not counted."""
    samples = []
    for _ in range(repeats + 1):
        before()
        (requests, traffic), start = served(), time.perf_counter()
        action()
        seconds, after = time.perf_counter() - start, served()
        samples.append((after[0] - requests, (after[1] - traffic) / 1e6, seconds * 1e3))
    requests, megabytes, milliseconds = (statistics.median(column) for column in zip(*samples[1:], strict=True))
    return f"{requests:.0f} | {megabytes:.1f} | {milliseconds:.0f}"


def dense(scale):
    """A network and Adam's two moments, all changed at every save."""
    parts = ("policy", "first_moment", "second_moment")
    state = {part: {f"layer{n}": torch.randn(int(2**18 * scale)) for n in range(32)} for part in parts}

    def change():
        for part in parts:
            for tensor in state[part].values():
                tensor.add_(0.001)

    return state, change


def replay(scale):
    """A small network, and a buffer of which 1% is new at every save. Its rows are noise, which does not compress."""
    rows = int(50_000 * scale)
    state = {"policy": {"weight": torch.randn(2**18)}, "obs": torch.randn(rows, 512), "added": 0}

    def change():
        state["policy"]["weight"].add_(0.001)
        start = state["added"] % rows
        state["obs"][start : start + rows // 100].normal_()
        state["added"] += rows // 100

    return state, change


def compare(name, state, change, repeats):
    location, steps, store = f"s3://{BUCKET}/{name}", iter(range(repeats + 1)), S3Store(BUCKET)

    def save():
        run.save(next(steps), state)
        run.flush()

    def upload():
        torch.save(state, file := io.BytesIO())
        store.put(f"{name}.pt", file.getbuffer())

    def download():
        return torch.load(io.BytesIO(store.get(f"{name}.pt").bytes()), weights_only=True)

    with rlstash.Run(location, keep=rlstash.Keep(last=2)) as run:
        saved = measure(save, repeats, change)
    for key, array in rlstash.open(location).load("policy").items():
        assert (array == state["policy"][key].numpy()).all()
    uploaded = measure(upload, repeats, change)
    label = f"{name}, {store.head(f'{name}.pt')['size'] / 1e6:.0f} MB"
    print(f"| {label} | save, until durable | {saved} | {uploaded} |", flush=True)
    downloaded = measure(download, repeats)
    for operation, part in (("open and load", None), ("open and load the policy", "policy")):
        loaded = measure(lambda part=part: rlstash.open(location).load(part), repeats)
        print(f"| {label} | {operation} | {loaded} | {downloaded} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0, help="the size of the states; 1 is about 100 MB each")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if not (program := find_minio()):
        print("MinIO is not installed: micromamba create -y -p .tools/minio -c conda-forge minio-server")
        return
    torch.manual_seed(0)
    with minio(program):
        print("| State | Operation | Requests | MB | ms | torch.save: requests | MB | ms |")
        print("|---|---|--:|--:|--:|--:|--:|--:|")
        for workload in (dense, replay):
            compare(workload.__name__, *workload(args.scale), args.repeats)
    print(f"\nMedians of {args.repeats}, after one that is not counted. Saves include collection under Keep(last=2).")


if __name__ == "__main__":
    main()
