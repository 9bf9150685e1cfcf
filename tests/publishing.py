"""Weights of which few change in a step, and ways to look at what publishing them costs."""

from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np

import rlstash
from rlstash.storage import Folder

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
SHAPES = {"wide": (700, 1000), "narrow": (300, 40), "bias": (40,)}  # the first is two chunks


class Learner:
    """Float32 masters that move so little that about one in a hundred changes in bfloat16."""

    def __init__(self, shapes=SHAPES, seed=0):
        self.rng = np.random.default_rng(seed)
        self.weights = {name: self.rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}

    def step(self, rate=2e-5, only=None):
        for name in only or self.weights:
            self.weights[name] += rate * (self.rng.random(self.weights[name].shape, np.float32) - 0.5)
        return self.weights

    def cast(self):
        return {name: value.astype(BFLOAT16) for name, value in self.weights.items()}

    def blank(self, dtype=BFLOAT16):
        return {name: np.zeros(value.shape, dtype) for name, value in self.weights.items()}

    @property
    def nbytes(self):
        return 2 * sum(value.size for value in self.weights.values())

    def publish(self, run, *steps, **options):
        for step in steps:
            run.publish(step, self.step(**options), dtype="bfloat16")
        run.flush()


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        found = np.asarray(actual[name])
        assert (found.dtype, found.shape) == (value.dtype, value.shape), name
        assert found.tobytes() == value.tobytes(), name


def contents_of(location, step=None):
    return rlstash.open(location, step)._reader.stored.body.contents


def link_of(location, step, number=-1):
    """The pack and offset of one patch in the chain of the first array's first chunk."""
    contents = contents_of(location, step)
    patch = contents.chain_of(contents.blobs[0].chunks[0]).links[number].patch
    return Path(location, contents.pack_names()[patch.pack]), patch.offset


@contextmanager
def pack_reads():
    """Give a list of the sizes of all reads from a folder's packs."""
    sizes = []
    read_into = Folder.read_into

    def counting(self, name, start, targets):
        sizes.append(sum(map(len, targets)))
        return read_into(self, name, start, targets)

    with mock.patch.object(Folder, "read_into", counting):
        yield sizes
