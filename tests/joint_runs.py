"""Small runs that several forked ranks have written, with each kind of value that a job has."""

from pathlib import Path

import numpy as np

import rlstash
from jobs import forked
from rlstash.tree.array_adapter import NUMPY
from rlstash.tree.sharded import Piece, Sharded

SIZE = 4000


def whole_at(step, rank, size=SIZE):
    """A rank's state as one process reads it. Nothing compresses."""

    def noise(*seed, shape=size):
        return np.random.default_rng(seed).random(shape)

    return {
        "model": {"shared": noise(0, step), "sharded": noise(1, step, shape=(5, size)), "frozen": noise(2)},
        "replay": {"own": noise(3, step, rank, shape=10 * size), "sharded": noise(4, step, shape=(7, size))},
        "envs": noise(5, step, rank),
        "rank": rank,
    }


def rows_of(whole, rank, ranks):
    rows = -(-len(whole) // ranks)
    start = min(rank * rows, len(whole))
    return Sharded(whole.dtype, whole.shape, [Piece((start, 0), whole[start : start + rows].copy(), NUMPY)])


def held_at(step, rank, ranks, size=SIZE):
    """The same state as that rank holds it."""
    state = whole_at(step, rank, size)
    for part in "model", "replay":
        state[part]["sharded"] = rows_of(state[part]["sharded"], rank, ranks)
    return state


def write_jointly(location, steps, ranks=3, state=held_at, **options):
    def work(group):
        with rlstash.Run(location, ranks=group, **options) as run:
            for step in steps:
                run.save(step, state(step, group.rank, ranks), metrics={"return": step % 4})

    forked(work, ranks)


def assert_all_ranks_read(location, step, ranks=3, parts=("model", "replay", "envs", "rank")):
    for rank in range(ranks):
        checkpoint = rlstash.open(location, step, rank=rank)
        for part in parts:
            np.testing.assert_equal(checkpoint.load(part), whole_at(step, rank)[part])


def place_on(location, step, rank, path):
    """The pack and offset of the first chunk of a rank's array, or of its piece of one."""
    contents = rlstash.open(location, step, rank=rank)._reader.stored.body.contents
    chunk = next(blob.chunks[0] for blob in contents.blobs if blob.path.startswith(path))
    return Path(location, contents.pack_names()[chunk.pack]), chunk.offset
