"""What a steady save and a resume cost a job of simulated ranks, counted in bytes and requests."""

import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np

import rlstash
import simulated
from rlstash.storage import Folder
from rlstash.store.history import History

REQUESTS = "create", "read", "read_into", "stat", "list", "delete"  # each is one request to a bucket
SHARED_ARRAYS = 100
OWN_ARRAYS = 100


class Costs(NamedTuple):
    manifest_bytes: int
    save_requests: Counter
    messages: int  # that a save puts into the job's key-value store
    save_seconds: float
    resume_requests: int
    resume_bytes: int  # of the manifest, for each rank


def state_at(rank, step):
    """Each array is one chunk, and new at each step: as replicated weights are, and as a rank's shards are."""
    shared = np.random.default_rng([step]).random((SHARED_ARRAYS, 16))
    own = np.random.default_rng([step, rank + 1]).random((OWN_ARRAYS, 16))
    return {
        "shared": {f"layer{index}": row.copy() for index, row in enumerate(shared)},
        "own": {f"layer{index}": row.copy() for index, row in enumerate(own)},
        "rng": np.random.default_rng([step, rank]),
    }


@contextmanager
def counted():
    """Count the calls that reach a folder, and under "manifest bytes" what they read of manifests."""
    counts, turn, inside = Counter(), threading.Lock(), threading.local()

    def counting(name, method):
        def call(self, *args, **options):
            if getattr(inside, "is_set", False):
                return method(self, *args, **options)
            inside.is_set = True
            result = b""
            try:
                result = method(self, *args, **options)
                return result
            finally:
                inside.is_set = False
                with turn:
                    counts[name] += 1
                    if name == "read" and args[0].endswith(".manifest"):
                        counts["manifest bytes"] += len(result)

        return call

    with ExitStack() as patches:
        for name in REQUESTS:
            patches.enter_context(mock.patch.object(Folder, name, counting(name, getattr(Folder, name))))
        yield counts


def costs(folder, size):
    groups = simulated.groups(size, patience=3600)

    def on_all(work):
        return simulated.without_errors(simulated.on_all(work, range(size)))

    def open_runs():
        keep = rlstash.Keep(last=1)
        return on_all(lambda rank: rlstash.Run(folder, ranks=groups[rank], keep=keep, global_rng=False))

    def save(step):
        on_all(lambda rank: (runs[rank].save(step, state_at(rank, step)), runs[rank].flush()))

    def resume(rank):
        state, _ = runs[rank].resume(state_at(rank, 0))
        assert np.array_equal(state["own"]["layer7"], state_at(rank, 1)["own"]["layer7"])
        assert np.array_equal(state["shared"]["layer7"], state_at(rank, 1)["shared"]["layer7"])

    runs = open_runs()
    on_all(lambda rank: runs[rank].resume(state_at(rank, 0)))
    save(0)
    puts_before = sum(group.mailbox.calls["put"] for group in groups)
    began = time.perf_counter()
    with counted() as saving:
        save(1)
    seconds = time.perf_counter() - began
    messages = sum(group.mailbox.calls["put"] for group in groups) - puts_before
    on_all(lambda rank: runs[rank].close())

    runs = open_runs()
    with counted() as resuming:
        on_all(resume)
    on_all(lambda rank: runs[rank].close())

    storage = Folder(str(folder))
    manifest_bytes = storage.stat(History(storage).current[-1].name).size
    del saving["manifest bytes"]
    resume_bytes = resuming.pop("manifest bytes") // size
    return Costs(manifest_bytes, saving, messages, seconds, resuming.total(), resume_bytes)
