"""Each limit in docs/foreign.md, from both sides."""

import gzip
import lzma
import pickle
import struct
import sys
from collections import OrderedDict
from types import SimpleNamespace

import h5py
import msgspec
import numpy as np
import pytest
import torch

import rlstash
from foreign_files import W, npy, npy_header, torch_bytes, write
from rlstash.foreign.limits import Budget


@pytest.fixture
def opened(tmp_path):
    return lambda data: rlstash.open(write(tmp_path, {"file": data}))


def refused():
    return pytest.raises(rlstash.UnsupportedFormat, match="limit")


def nest(leaf, levels, wrap=lambda value: {"a": value}):
    for _ in range(levels):
        leaf = wrap(leaf)
    return leaf


def test_nesting(opened, tmp_path):
    for data in (pickle.dumps(nest(W, 200)), pickle.dumps(nest(W, 200), 0), torch_bytes(nest(torch.ones(1), 200))):
        assert list(opened(data).arrays()) == ["/".join("a" * 200)]
    for wrap in (lambda value: OrderedDict(a=value), lambda value: SimpleNamespace(a=value)):
        assert len(opened(nest(W, 100, wrap)).arrays()) == 1
    for encode, most in ((msgspec.msgpack.encode, 200), (pickle.dumps, 210)):
        assert opened(encode(nest(1, most))).load() == nest(1, most)
        with refused():
            opened(encode(nest(1, most + 1)))
    with h5py.File(tmp_path / "deep", "w") as file:
        file["/".join("a" * 200)] = W
    assert len(rlstash.open(tmp_path / "deep").arrays()) == 1


def test_layers(opened):
    assert opened(nest(pickle.dumps(7), 8, gzip.compress)).load() == 7
    with refused():
        opened(nest(pickle.dumps(7), 9, gzip.compress))


def test_the_memory_for_xz(opened):
    def with_dictionary(size):
        return b"]" + struct.pack("<I", size) + lzma.compress(npy(W), lzma.FORMAT_ALONE, preset=0)[5:]

    assert opened(with_dictionary(192 << 20)).load().shape == W.shape
    with refused():
        opened(with_dictionary(384 << 20))


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize("kind", [list, tuple])
def test_values_are_counted_once(opened, monkeypatch, kind, protocol):
    """The same count at a small limit. The next test has the real one."""
    real = Budget.__init__

    def small(budget, stored):
        real(budget, stored)
        budget.max_nodes = 5000

    monkeypatch.setattr(Budget, "__init__", small)
    assert len(opened(pickle.dumps(kind(map(str, range(4999))), protocol)).load()) == 4999
    with refused():
        opened(pickle.dumps(kind(map(str, range(5000))), protocol))


def test_values(opened):
    def shared(rows):
        return pickle.dumps([[0] * 999] * rows)

    most = 3_000_000 + 10 * len(shared(3080))
    assert 3080_000 < most < 3090_000
    assert len(opened(shared(3080)).load()) == 3080
    with refused():
        opened(shared(3090))


def test_bytes(opened):
    """Only the header is there, so a file within the limit is found to be cut off."""

    def claiming(size):
        return gzip.compress(npy_header((size,)), 0)

    most = (1 << 30) + 4000 * len(claiming(1 << 30))
    with pytest.raises(rlstash.CorruptCheckpoint, match="cut off"):
        opened(claiming(most))
    with refused():
        opened(claiming(most + 1))
    assert [Budget(size << 30).max_bytes >> 30 for size in (1, 16, 20)] == [64, 64, 80]


def test_the_size_of_msgpack(opened):
    def packed(size):
        return gzip.compress(msgspec.msgpack.encode({"a": bytes(size)}))

    assert 32_500_000 < 30_000_000 + 100 * len(packed(33_000_000)) < 33_500_000
    assert len(opened(packed(32_500_000)).load("a")) == 32_500_000
    with refused():
        opened(packed(34_000_000))


def test_keys_of_one_hash_and_axes(opened):
    def colliding(count):
        return dict.fromkeys(range(0, count * sys.hash_info.modulus, sys.hash_info.modulus))

    assert len(opened(colliding(1000)).load()) == 1000
    with refused():
        opened(colliding(1001))
    assert opened(npy(np.ones((1,) * 32))).load().ndim == 32
    with refused():
        opened(npy_header((1,) * 33) + b"x")
