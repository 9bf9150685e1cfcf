"""Small runs to test with, and ways to look inside and damage them."""

from pathlib import Path

import numpy as np

import rlstash


def state_at(step, size=20_000):
    """Weights that differ at each step, beside a buffer that never does."""
    return {
        "weights": np.random.default_rng(step).random(size, np.float32),
        "buffer": np.random.default_rng(10**6).random(size),
        "step": step,
    }


def blank(size=20_000):
    return {"weights": np.zeros(size, np.float32), "buffer": np.zeros(size), "step": None}


def assert_is(state, step, size=20_000):
    expected = state_at(step, size)
    assert state.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_array_equal(state[name], value)


def write(location, steps, scores=None, **options):
    with rlstash.Run(location, **options) as run:
        for index, step in enumerate(steps):
            run.save(step, state_at(step), metrics=None if scores is None else {"return": scores[index]})


def steps_of(location):
    return [checkpoint.step for checkpoint in rlstash.checkpoints(location)]


def files(location):
    return {
        str(path.relative_to(location)): path.stat().st_size for path in Path(location).rglob("*") if path.is_file()
    }


def disk(location):
    return sum(files(location).values())


def manifest_of(location, step):
    return Path(location, rlstash.open(location, step)._reader.stored.manifest.name)


def place_of(location, step, path):
    """The pack and offset of an array's first stored chunk."""
    contents = rlstash.open(location, step)._reader.stored.body.contents
    chunk = next(chunk for blob in contents.blobs if blob.path == path for chunk in blob.chunks if chunk.length)
    return Path(location, next(pack.name for pack in contents.packs if pack.number == chunk.pack)), chunk.offset


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[:10])
