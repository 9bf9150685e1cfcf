import copy
import gc
import pickle
import tracemalloc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from rlstash import tree
from rlstash.errors import StateMismatch
from rlstash.tree import memory
from tree_helpers import Stored, again


def test_blobs_are_the_live_memory_and_are_read_in_one_batch():
    state = {"c": np.ones((2, 3)), "f": np.asfortranarray(np.arange(6.0).reshape(2, 3))}
    stored = Stored(state)
    assert all(np.shares_memory(blob.data, state[blob.path]) for blob in stored.blobs)
    target = {name: np.zeros_like(array) for name, array in state.items()}
    held = dict(target)
    stored.restore(target)
    assert all(target[name] is held[name] and np.array_equal(held[name], state[name]) for name in state)
    assert len(stored.batches) == 1


@pytest.mark.parametrize(
    "target",
    [np.zeros((2, 2), np.float32), np.zeros(4), np.zeros((2, 2), order="F"), np.broadcast_to(0.0, (2, 2)),
     np.frombuffer(bytes(32)).reshape(2, 2), np.lib.stride_tricks.as_strided(np.zeros(3), (2, 2), (8, 8))],
)  # fmt: skip
def test_an_array_that_cannot_take_the_data_is_replaced(target):
    back = again(np.arange(4.0).reshape(2, 2), target)
    assert back.tolist() == [[0, 1], [2, 3]]
    assert back.flags.c_contiguous
    assert not target.any()


def test_a_constant_in_two_roles_is_left_alone():
    padding = np.zeros(2)
    back = again([np.ones(2), np.full(2, 2.0), np.zeros(2)], [padding] * 3)
    assert [row[0] for row in back] == [1, 2, 0]
    assert not padding.any()


def views(flat, at=0):
    return [flat[at : at + 4].reshape(2, 2), flat, flat[1::2]]


def test_views_stay_views():
    flat = np.zeros(8)
    back = again(views(np.arange(8.0)), views(flat))
    assert back[1] is flat
    flat += 1
    assert (back[0].tolist(), back[2].tolist()) == ([[1, 2], [3, 4]], [2, 4, 6, 8])


@pytest.mark.parametrize("target", [None, views(np.zeros(8))])
def test_views_that_moved_or_are_new_are_made_again(target):
    back = again(views(np.arange(8.0), at=3), target)
    back[1] += 1
    assert (back[0].tolist(), back[1].tolist()) == ([[4, 5], [6, 7]], list(range(1, 9)))


def test_an_overlap_that_was_not_saved_is_undone():
    flat = np.zeros(8)
    back = again([np.ones((2, 2)), np.arange(8.0), np.full(4, 5.0)], views(flat))
    assert back[1] is flat
    assert (back[0].sum(), flat.tolist(), back[2].sum()) == (4, list(range(8)), 20)


@pytest.mark.parametrize("cut", [np.s_[::2], np.s_[:, 1:, ::-3], np.s_[..., 0]])
def test_windows(monkeypatch, cut):
    monkeypatch.setattr(memory, "SMALL", 0)
    monkeypatch.setattr(memory, "WINDOW", 100)
    source, whole = np.arange(5 * 7 * 9).reshape(5, 7, 9)[cut], np.zeros((5, 7, 9), int)
    window = tree.capture(source).blobs[0].data
    for start, stop in (0, source.nbytes), (3, 5), (13, 201):
        assert window.read(start, stop).tobytes() == source.tobytes()[start:stop]
    again(source, whole[cut])
    assert np.array_equal(whole[cut], source)
    assert whole.sum() == source.sum()


def test_big_arrays_need_no_temporary(monkeypatch):
    monkeypatch.setattr(memory, "WINDOW", 1 << 20)

    def make(value):
        return [np.full((4000, 2000), value, np.uint8, order) for order in "CF"] + [
            np.full(16_000_000, value, np.uint8)[::2]
        ]

    source, target = make(1), make(0)
    stored = Stored(source)
    tracemalloc.start()
    try:
        tree.capture(source)
        stored.restore(target)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 << 20
    assert all(array.all() for array in target)


class Buffer:
    def __init__(self, rows=8):
        self.obs, self.more, self.priority = np.zeros((rows, 2)), {"a": np.zeros(rows)}, np.zeros(rows)
        self.count = 11

    def total(self):
        return self.count


class Slotted:
    __slots__ = ("count", "more", "obs", "priority")
    __init__, total = Buffer.__init__, Buffer.total


class WithMethods(Buffer):
    def state_dict(self):
        return {"obs": self.obs[:], "more": self.more, "priority": self.priority}

    def load_state_dict(self, state):
        vars(self).update(state)


def hints(state):
    return {blob.path: blob.ring for blob in tree.capture(state).blobs if blob.ring}


@pytest.mark.parametrize(
    "make", [Buffer, Slotted, WithMethods, lambda: vars(Buffer()), lambda: SimpleNamespace(**vars(Buffer()))]
)
def test_ring(make):
    buffer = make()
    assert tree.ring(buffer, "obs", "more", added="count") is buffer
    assert hints({"b": buffer}) == {"b/obs": (8, 11), "b/more/a": (8, 11)}
    twin = copy.deepcopy(buffer)
    assert tree.plain(pickle.loads(pickle.dumps(buffer))).keys() == tree.plain(make()).keys()
    assert hints(twin) == {}
    again(twin, buffer)
    assert len(hints(buffer)) == 2
    obs = weakref.ref(buffer["obs"] if isinstance(buffer, dict) else buffer.obs)
    del buffer
    gc.collect()
    assert obs() is None


@pytest.mark.parametrize(
    "added", [lambda b: "total", lambda b: b.total, lambda b: Buffer.total, lambda b: lambda: b.count]
)
def test_ways_to_count(added):
    buffer = Buffer()
    tree.ring(buffer, "obs", added=added(buffer))
    buffer.count = np.array(20)
    assert hints(buffer) == {"obs": (8, 20)}
    assert list(tree.plain(pickle.loads(pickle.dumps(buffer)))) == ["obs", "more", "priority", "count"]
    alive = weakref.ref(buffer)
    del buffer
    gc.collect()
    assert alive() is None


def test_a_ring_may_be_made_late_and_in_any_layout():
    buffer = Buffer()
    buffer.obs = None
    tree.ring(buffer, "obs", added="count")
    buffer.obs = np.asfortranarray(np.arange(6).reshape(3, 2))
    stored = Stored(buffer)
    assert (stored.blobs[0].ring, stored.bytes[0]) == ((3, 11), np.arange(6).tobytes())


def test_a_ring_of_another_size_is_a_mismatch():
    with pytest.raises(StateMismatch, match=r"'x/obs': stored float64 \(8, 2\), but the target has float64 \(9, 2\)"):
        again(Buffer(), tree.ring(Buffer(9), "obs", added="count"))


@pytest.mark.parametrize(
    ("names", "added"),
    [((), "count"), (("nope",), "count"), (("count",), "count"), ((3,), "count"), (("obs",), "nope"), (("obs",), 3),
     (("obs",), "obs"), (("obs",), lambda buffer: -1)],
)  # fmt: skip
def test_bad_rings_fail_at_once(names, added):
    with pytest.raises((TypeError, ValueError)):
        tree.ring(Buffer(), *names, added=added)
